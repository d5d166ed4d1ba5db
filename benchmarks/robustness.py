"""The robustness benchmark: a record in `results/` for each dataset, backbone, defence and seed.

python benchmarks/robustness.py                                         # every row that has no record yet
python benchmarks/robustness.py --data utd-mhad --defense pgd-at        # a new row, with three seeds
python benchmarks/robustness.py --list

Repeat a command to resume it. Several copies can run at once, and then share the work.
"""

import argparse
import logging
import sys
from collections.abc import Sequence
from itertools import product
from pathlib import Path

import filelock
import records
import torch
from robustness_row import NO_DEFENSE, Job, Protocol, measure

from skelbbc import classifiers
from skelbbc.core.errors import SkelbbcError

PROTOCOLS = {
    each.data: each
    for each in (
        Protocol("utd-mhad", frames=60, size="small", defenses={"trades": {"epochs": "80"}}),
        Protocol("nw-ucla", frames=30, size="small", victim={"epochs": "80"}, defenses={"trades": {"epochs": "60"}}),
        Protocol("msrc-12", frames=30, size="tiny", limit=600, victim={"epochs": "20"}),
    )
}
BACKBONE, OTHER_BACKBONES = "stgcn", ("sgn", "ctrgcn", "msg3d")
DEFENSES = NO_DEFENSE, "bbc", "trades", "purifier", "certified-guard"
SEEDS = 0, 1, 2


def whole_benchmark() -> list[Job]:
    cells = [(protocol, BACKBONE, seed) for seed in SEEDS for protocol in PROTOCOLS.values()]
    cells += [(PROTOCOLS["utd-mhad"], backbone, SEEDS[0]) for backbone in OTHER_BACKBONES]
    return [Job(protocol, backbone, defense, seed) for protocol, backbone, seed in cells for defense in DEFENSES]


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


if __name__ == "__main__":
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%X", level=logging.INFO)
    main()
