"""Print every speed ratio for this machine. It needs no run and no dataset: all clips are synthetic.

python benchmarks/all.py [--device cuda] [--only NAME...] [--quick] [--no-compile]
"""

import argparse
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple


class Part(NamedTuple):
    """A script of this folder, and its arguments in each case."""

    script: str
    cpu: str
    cuda: str
    quick: str  # these follow the others, and override them
    takes_device: bool = True
    compiles: bool = True


PARTS = {
    "distance": Part("distance.py", "", "--batch-size 32 256 8192 --repeats 30", "--repeats 10", compiles=False),
    "fast-path": Part(
        "fast_path.py", "--batch-size 10 --repeats 3", "--batch-size 60", "--size small --batch-size 10 --repeats 3"
    ),
    "fast-path-small": Part("fast_path.py", "--size small", "--size small --batch-size 60", "--mix ntu --repeats 1"),
    "custom-models": Part("custom_models.py", "", "", "--repeats 3", takes_device=False, compiles=False),
    "training": Part("training.py", "", "--size full --steps 10", "--persons 1 --repeats 1", compiles=False),
    "bbc": Part("bbc.py", "", "--size small full --persons 2", "--size tiny --persons 1 --repeats 1"),
    "attacks": Part("attacks.py", *["synthetic smart basar --limit 32 --steps 300"] * 2, "--limit 8 --steps 100"),
    "throughput": Part(
        "throughput.py", "--batch-size 10 --steps 3", "--batch-size 32 256", "--size small --batch-size 10 --steps 3"
    ),
    "loaders": Part("loaders.py", "", "", "--files 20 --repeats 3", takes_device=False, compiles=False),
}


def arguments_of(part: Part, device: str, quick: bool, no_compile: bool) -> list[str]:
    return [
        *(part.cuda if device.startswith("cuda") else part.cpu).split(),
        *part.quick.split() * quick,
        *["--device", device] * part.takes_device,
        *["--no-compile"] * (no_compile and part.compiles),
    ]


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--only", nargs="+", choices=list(PARTS), default=list(PARTS))
    parser.add_argument("--quick", action="store_true", help="smaller victims and fewer repeats, so rougher figures")
    parser.add_argument("--no-compile", action="store_true", help="on CUDA, skip torch.compile, which takes minutes")
    options, failed = parser.parse_args(arguments), []
    for name in options.only:
        part, start = PARTS[name], time.perf_counter()
        given = arguments_of(part, options.device, options.quick, options.no_compile)
        print(f"## {name}: python benchmarks/{' '.join([part.script, *given])}\n", flush=True)
        # Each has a process of its own, as a CUDA error spoils all that follows it in one.
        status = subprocess.run([sys.executable, Path(__file__).parent / part.script, *given]).returncode
        failed += [name] * bool(status)
        print(f"\n{'Failed after' if status else 'Took'} {time.perf_counter() - start:.0f} s\n", flush=True)
    if failed:
        sys.exit(f"These parts failed: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
