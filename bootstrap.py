"""Sets skelbbc up in ./.venv (or $SKELBBC_VENV), with nothing but Python, then runs the demo or the tests."""

import argparse
import hashlib
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent
TORCH = "torch==2.13.0"  # the version that the tests run on; the package accepts 2.6 and later
CPU_BUILDS = "https://download.pytorch.org/whl/cpu"


def succeeds(*command: object, quiet: bool = False) -> bool:
    return subprocess.run([str(part) for part in command], capture_output=quiet).returncode == 0


def torch_attempts(system: str, has_gpu: bool) -> "list[list[str]]":
    """Arguments for `pip install`, best first. On Linux the default build of torch brings gigabytes of CUDA."""
    if has_gpu or system != "linux":
        return []
    return [[f"{TORCH}+cpu"], ["--no-deps", "--index-url", CPU_BUILDS, f"{TORCH}+cpu"]]


def install(venv: Path, extras: str) -> Path:
    """Returns the environment's Python. Does nothing if this checkout is installed there already."""
    python = venv / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    recipe = b"".join((ROOT / name).read_bytes() for name in ("pyproject.toml", "setup.py"))
    stamp = venv / f"skelbbc-{extras}-{hashlib.sha256(recipe + bytes(ROOT)).hexdigest()[:12]}"
    if stamp.exists() or (extras == "test" and stamp.with_name(stamp.name.replace("test", "dev", 1)).exists()):
        return python
    print(f"Installing into {venv}", file=sys.stderr)
    pip = python, "-m", "pip", "install", "--quiet"
    has_pip = python.exists() and succeeds(python, "-m", "pip", "--version", quiet=True)
    if not has_pip and not succeeds(sys.executable, "-m", "venv", venv):
        sys.exit("Cannot make a virtual environment. On Debian and Ubuntu, install python3-venv.")
    if not succeeds(python, "-m", "pip", "show", "torch", quiet=True):
        attempts = torch_attempts(sys.platform, has_gpu=shutil.which("nvidia-smi") is not None)
        if attempts and not any(succeeds(*pip, *arguments, quiet=True) for arguments in attempts):
            print("Found no CPU build of torch; taking the default one, which is several GB.", file=sys.stderr)
    if not succeeds(*pip, "--editable", f"{ROOT}[{extras}]" if extras else ROOT):
        sys.exit("The installation failed; pip says why above.")
    stamp.touch()
    return python


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other arguments go to `skelbbc demo` or to pytest.")
    parser.add_argument("action", choices=["install", "demo", "test"])
    parser.add_argument("--extras", default="", help="extras to install, such as dev")
    arguments, others = parser.parse_known_args()
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("skelbbc needs Python 3.11 or later.")
    if sys.platform == "darwin" and platform.machine() == "x86_64":
        sys.exit("torch has no recent build for Intel Macs. On Apple silicon, use a Python that is built for arm64.")
    venv = Path(os.environ.get("SKELBBC_VENV", ROOT / ".venv")).absolute()
    python = install(venv, arguments.extras or ("test" if arguments.action == "test" else ""))
    if arguments.action == "demo":
        return subprocess.run([python.with_name("skelbbc"), "demo", *others]).returncode
    if arguments.action == "test":
        command = [str(python), "-m", "pytest", "-n", "auto", "--maxprocesses", "4", "--dist", "loadfile", *others]
        return subprocess.run(command, cwd=ROOT, env=os.environ | {"OMP_NUM_THREADS": "1"}).returncode
    print(f"Installed. The command is {python.with_name('skelbbc')}", file=sys.stderr)
    return 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
