"""Check a GPU within 8 minutes: the CUDA tests, the main commands at small scale, and the benchmarks. Linux only.

python benchmarks/gpu.py [--out gpu.json] [--minutes 8] [--only NAME...] [--device cpu]

It needs the `test` extra, and neither a network nor a dataset. `--device cpu` rehearses it, with tiny victims.
"""

import argparse
import contextlib
import json
import os
import platform
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, NotRequired, TypedDict

import numpy as np
import torch
import workloads
from all import PARTS, arguments_of
from timing import hardware

import skelbbc
from skelbbc import datasets
from skelbbc.core.files import Format
from skelbbc.datasets.catalog.synthetic.generator import CLASSES
from skelbbc.motion import NTU

HERE = Path(__file__).resolve().parent
FORMAT = Format("gpu check", 1)
MARGIN = 0.05  # of the time, for this script's own start and for ending a step
GRACE = 3  # seconds in which an interrupted step can say how far it got
KEPT = 20_000  # characters of a step's output


class Step(NamedTuple):
    """A process of its own, as a CUDA error spoils all that follows it in one."""

    name: str
    share: float  # of the time, relative to the other steps
    arguments: Sequence[str]  # of Python


class Outcome(TypedDict):
    name: str
    command: str
    status: str  # passed, failed, timed out, or not run
    seconds: NotRequired[float]
    exit_status: NotRequired[int]
    stdout: NotRequired[str]
    stderr: NotRequired[str]
    models: NotRequired[dict[str, dict[str, float]]]  # the plain numbers of a command's document


def steps(device: str) -> list[Step]:
    """Compiling may take minutes, so the steps that do it come last, and get the time that the others have left."""
    on_gpu = device != "cpu"
    size = "--size full --epochs 12 --iterations 2" if on_gpu else "--size tiny --epochs 3 --iterations 1 --heads 1"
    job = f"--run run --device {device} --json"
    few = f"--limit {26 if on_gpu else 4} {job}"

    def command(name: str, share: float, line: str) -> Step:
        return Step(name, share, ["-m", "skelbbc", *line.split()])

    parts = {name: part for name, part in PARTS.items() if part.takes_device}
    tests = ["-m", "pytest", str(HERE.parent / "tests"), "-m", "cuda", "-v", "--tb=short", "-n", "4"]
    tests += ["--basetemp", "pytest"]  # or it would end by clearing away what earlier runs have left
    return [
        command("train", 90, f"train --classifier msg3d --data synthetic-ntu.h5 {size} --no-compile {job}"),
        command("basar", 35, f"attack basar --queries 200 {few}"),
        command("render", 15, "render --run run --limit 1 --json"),
        command("evaluate", 45, f"evaluate --suite quick --model victim --no-compile {few}"),
        *(
            Step(name, 130 / len(parts), [str(HERE / part.script), *arguments_of(part, device, not on_gpu, True)])
            for name, part in parts.items()
        ),
        command("compile", 30, f"attack pgd --steps 10 --model victim {few}"),
        Step("tests", 110, tests),
    ]


def write_data(path: Path, count: int) -> None:
    """Synthetic actions in the shape of NTU's: 25 joints, 60 frames, and a second person in every fifth clip."""
    examples, splits = workloads.clips(count, persons=2), ["train"] * 6 + ["val", "test"]
    clips = (
        datasets.Clip(f"{n:04}", joints.numpy(), int(label), "", splits[n // len(CLASSES) % 8], 60, np.zeros(3))
        for n, (joints, label) in enumerate(zip(examples.inputs, examples.labels, strict=True))
    )
    datasets.write_store(path, datasets.Description("synthetic-ntu", CLASSES, NTU, 30, [], synthetic=True), clips)


def planned(step: Step) -> Outcome:
    return {"name": step.name, "command": shlex.join(["python", *step.arguments]), "status": "not run"}


def end(process: subprocess.Popen[bytes]) -> None:
    """Interrupt it, and then kill it with all that it started."""
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.send_signal(signal.SIGINT)
        process.wait(GRACE)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def run(step: Step, seconds: float, folder: Path) -> Outcome:
    outcome, start, files = planned(step), time.monotonic(), (folder / "stdout", folder / "stderr")
    settings = os.environ | {"SKELBBC_DATA": str(folder / "data"), "HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
    with files[0].open("wb") as out, files[1].open("wb") as errors:
        command = [sys.executable, *step.arguments]
        process = subprocess.Popen(command, cwd=folder, env=settings, stdout=out, stderr=errors, start_new_session=True)
        try:
            outcome["status"] = "failed" if process.wait(seconds) else "passed"
        except subprocess.TimeoutExpired:
            outcome["status"] = "timed out"
        finally:
            end(process)
    stdout, stderr = (file.read_text("utf-8", "replace") for file in files)
    outcome |= {"seconds": round(time.monotonic() - start, 1), "exit_status": process.returncode}
    if outcome["status"] == "passed" and "--json" in step.arguments:
        outcome["models"] = {
            name: {key: value for key, value in figures.items() if isinstance(value, int | float)}
            for name, figures in json.loads(stdout).get("models", {}).items()
        }
        stdout = ""
    return outcome | {"stdout": stdout[-KEPT:], "stderr": stderr[-KEPT:]}


def run_all(chosen: Sequence[Step], seconds: float, folder: Path, out: Path, about: dict[str, object]) -> list[Outcome]:
    """A step may use its share of `seconds`, and what earlier ones left. `out` is written anew after each."""
    outcomes, deadline, total = list(map(planned, chosen)), time.monotonic(), sum(step.share for step in chosen)
    FORMAT.write_json(out, about | {"steps": outcomes})
    for number, step in enumerate(chosen):
        deadline += seconds * step.share / total
        print(f"{step.name}: ", end="", flush=True)
        outcomes[number] = outcome = run(step, deadline - time.monotonic(), folder)
        print(f"{outcome['status']} after {outcome['seconds']:.0f} s", flush=True)
        FORMAT.write_json(out, about | {"steps": outcomes})
    return outcomes


def main(arguments: Sequence[str] | None = None) -> None:
    start, names = time.monotonic(), [step.name for step in steps("cuda")]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, default=Path("gpu.json"))
    parser.add_argument("--minutes", type=float, default=8, help="for all the steps together")
    parser.add_argument("--only", nargs="+", choices=names, default=names, help="the commands need `train`")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="CUDA_VISIBLE_DEVICES picks the card")
    options = parser.parse_args(arguments)
    on_gpu = options.device == "cuda"
    if on_gpu and not torch.cuda.is_available():
        cause = "sees no GPU" if torch.version.cuda else "is built without CUDA"
        sys.exit(f"There is no GPU to check: torch {torch.__version__} {cause}. `--device cpu` rehearses the steps.")
    about: dict[str, object] = {
        "card": hardware(torch.device("cuda")) if on_gpu else None,
        "cpu": hardware(),
        "versions": {"skelbbc": skelbbc.__version__, "python": platform.python_version(), "torch": torch.__version__},
        "cuda": torch.version.cuda,
        "data": "synthetic",
    }
    print(about["card"] or f"A rehearsal with no GPU, on {about['cpu']}", flush=True)

    chosen = [step for step in steps(options.device) if step.name in options.only]
    with tempfile.TemporaryDirectory() as scratch:
        write_data(Path(scratch, "synthetic-ntu.h5"), len(CLASSES) * (64 if on_gpu else 8))
        seconds = 60 * options.minutes * (1 - MARGIN) - (time.monotonic() - start)
        outcomes = run_all(chosen, seconds, Path(scratch), options.out, about)
    print(f"Wrote {options.out}")
    if failed := [outcome["name"] for outcome in outcomes if outcome["status"] != "passed"]:
        sys.exit(f"These steps failed or ran out of time: {', '.join(failed)}. {options.out} has their output.")


if __name__ == "__main__":
    main()
