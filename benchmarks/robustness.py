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
from robustness_row import NO_DEFENSE, Job, Protocol, measure

from skelbbc import classifiers, defenses
from skelbbc.core import progress
from skelbbc.core.errors import DataError, SkelbbcError, UsageError
from skelbbc.runs.experiments import spec
from skelbbc.runs.run import VICTIM


def chosen_jobs(options: argparse.Namespace) -> list[Job]:
    if not (options.data or options.classifier or options.defense or options.seed):
        return whole_benchmark()
    choices = options.data or PROTOCOLS, options.classifier or [BACKBONE], options.seed or SEEDS
    return [
        Job(PROTOCOLS[data], backbone, defense, seed)
        for data, backbone, seed in product(*choices)
        for defense in defenses_in(options.defense or DEFENSES)
    ]


def defenses_in(words: Sequence[str]) -> list[str]:
    """One for each row. A defence may not take the name, and so the records, of another."""
    parsed = spec.parse_defenses([word for word in words if word not in (NO_DEFENSE, VICTIM)])
    for each in parsed:
        if each.name in (NO_DEFENSE, *defenses.DEFENSES) and (each.text != each.name or each.own):
            raise UsageError(f"'{each.name}' is the name of a built-in row. Give another, as in {each.text},name=mine.")
    return [NO_DEFENSE] * any(word in (NO_DEFENSE, VICTIM) for word in words) + [each.word() for each in parsed]


def check_comparable(protocol: Protocol, results: Path) -> None:
    """Refuse other test clips than the records have, before any training. Note the groups of new ones."""
    clips, groups = protocol.clips_and_groups()
    if any(row["data"] == protocol.data and row["clips"] != clips for row in records.rows(results)):
        raise DataError(
            f"Your {protocol.data} has other test clips than the records in {results}, so its rows cannot join them. "
            "Give --results a folder of its own."
        )
    records.write_groups(results, clips, groups)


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
        jobs, recorded = chosen_jobs(options), set(map(tables.name_of, records.rows(options.results)))
        missing = [job for job in jobs if job.name not in recorded]
        progress.log.info("%d of these %d rows have a record already.", len(jobs) - len(missing), len(jobs))
        if options.list:
            print(*(f"{job.name}\n" for job in missing), sep="", end="")
            return
        if missing and records.provenance()["commit"].endswith("+changes"):
            progress.log.warning("Some Python files are not committed. The records will say so, and fail the tests.")
        for protocol in {job.protocol.data: job.protocol for job in missing}.values():
            check_comparable(protocol, options.results)
        for job in missing:
            run_job(job, options)
    except SkelbbcError as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        sys.exit("Interrupted. Repeat the command to go on.")


if __name__ == "__main__":
    with progress.shown():
        main()
