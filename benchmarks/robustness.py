"""The robustness benchmark: a record in `results/` for each dataset, backbone, defence and seed.

python benchmarks/robustness.py                                         # every row that has no record yet
python benchmarks/robustness.py --data utd-mhad --defense pgd-at        # a new row, with three seeds
python benchmarks/robustness.py --list

Each new record also updates the tables of the README and the manual. Repeat a command to resume it.
Several copies can run at once, and then share the work.
"""

import argparse
import sys
from collections.abc import Sequence
from itertools import product
from pathlib import Path

import filelock
import records
import tables
import torch
from robustness_plan import BACKBONE, DEFENSES, PROTOCOLS, SEEDS, whole_benchmark
from robustness_row import NO_DEFENSE, Job, measure

from skelbbc import classifiers
from skelbbc.core import progress
from skelbbc.core.errors import SkelbbcError


def chosen_jobs(options: argparse.Namespace) -> list[Job]:
    if not (options.data or options.classifier or options.defense or options.seed):
        return whole_benchmark()
    choices = options.data or PROTOCOLS, options.classifier or [BACKBONE], options.seed or SEEDS
    return [
        Job(PROTOCOLS[data], backbone, defense, seed)
        for data, backbone, seed in product(*choices)
        for defense in options.defense or DEFENSES
    ]


def run_job(job: Job, options: argparse.Namespace) -> None:
    """Unless it has a record, or another copy of this command is at it."""
    options.runs.mkdir(parents=True, exist_ok=True)
    path = options.results / f"{job.name}.json"
    try:
        lock = filelock.FileLock(options.runs / f".{job.name}.lock").acquire(timeout=0)
    except filelock.Timeout:
        return
    with lock:
        if not path.exists():
            records.write(path, measure(job, options.runs, options.device))
            print(f"Wrote {path}", flush=True)
            if options.results == records.RESULTS:
                tables.update()


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", nargs="+", choices=PROTOCOLS, help="prepared under these names")
    parser.add_argument("--classifier", nargs="+", choices=classifiers.CLASSIFIERS)
    parser.add_argument("--defense", nargs="+", help=f"as `skelbbc compare` takes them; `{NO_DEFENSE}` is the victim")
    parser.add_argument("--seed", nargs="+", type=int)
    parser.add_argument("--list", action="store_true", help="only name the rows that have no record")
    parser.add_argument("--runs", type=Path, default=Path("runs/benchmark"), help="for the models and their attacks")
    parser.add_argument("--results", type=Path, default=records.RESULTS)
    parser.add_argument("--device", type=torch.device, default="cpu")
    options = parser.parse_args(arguments)
    try:
        for job in [job for job in chosen_jobs(options) if not (options.results / f"{job.name}.json").exists()]:
            print(job.name) if options.list else run_job(job, options)
    except SkelbbcError as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        sys.exit("Interrupted. Repeat the command to go on.")


if __name__ == "__main__":
    with progress.shown():
        main()
