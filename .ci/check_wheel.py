"""Builds a wheel, checks its content, and runs it outside the checkout with this Python's dependencies."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import venv
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
INSTALLED_AS = {"skelbbc": "skelbbc"} | {
    name: f"skelbbc/{name}" for name in ("attacks", "classifiers", "datasets", "viz")
}
JOB = "train --data synthetic --frames 8 --classifier sgn --size tiny --epochs 1 --defense none --json"
PIP = sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"


def run(*command: object, folder: Path) -> str:
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    environment["SKELBBC_DATA"] = str(folder / "data")
    words = [str(part) for part in command]
    job = subprocess.run(words, cwd=folder, env=environment, capture_output=True, text=True)
    if job.returncode:
        sys.exit(f"{job.stdout}{job.stderr}`{' '.join(words)}` ended with status {job.returncode}.")
    return job.stdout


def copy_checkout(source: Path) -> None:
    """Without what earlier builds have left, which setuptools would pack again."""
    leftovers = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info")

    def ignored(folder: str, names: list[str]) -> set[str]:
        return leftovers(folder, names) | ({"build", "dist", "runs"} if Path(folder) == ROOT else set())

    shutil.copytree(ROOT, source, ignore=ignored)


def check_content(wheel: Path, source: Path) -> int:
    """The wheel must hold each file of the five folders inside `skelbbc`, and nothing else."""
    expected = {
        f"{package}/{path.relative_to(source / folder).as_posix()}"
        for folder, package in INSTALLED_AS.items()
        for path in (source / folder).rglob("*")
        if path.is_file() and "__pycache__" not in path.parts
    }
    with zipfile.ZipFile(wheel) as archive:
        found = {name for name in archive.namelist() if not name.partition("/")[0].endswith(".dist-info")}
    faults = [f"lacks {name}" for name in sorted(expected - found)]
    faults += [f"should not hold {name}" for name in sorted(found - expected)]
    if faults:
        sys.exit(f"{wheel.name} {', '.join(faults)}. See the packages and package_data in setup.py.")
    return len(found)


def install(wheel: Path, home: Path) -> Path:
    """The new environment borrows our packages by their path, which leaves out an editable skelbbc's import hook."""
    venv.create(home, symlinks=True)
    run(*PIP, "--python", home / "bin/python", "install", "--no-deps", "--no-index", wheel, folder=home)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(home)}))
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib") + "\n")
    return home / "bin/skelbbc"


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        copy_checkout(folder / "source")
        run(*PIP, "wheel", "--no-deps", folder / "source", folder=folder)
        (wheel,) = folder.glob("*.whl")
        count = check_content(wheel, folder / "source")
        shutil.rmtree(folder / "source")
        command = install(wheel, folder / "venv")
        trained = json.loads(run(command, *JOB.split(), folder=folder))["models"]["victim"]
    print(f"{wheel.name} holds all {count} files; its victim classified {trained['count']} synthetic clips.")


if __name__ == "__main__":
    main()
