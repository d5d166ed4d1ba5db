"""What the standard suite saves against the thorough one, and how many examples it leaves that the other breaks.

python benchmarks/evaluation.py RUN|synthetic [--models victim bbc] [--limit N] [--survivors] [--device cuda]
"""

import argparse
import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
import workloads
from timing import hardware, timed
from torch import nn

from skelbbc import runs
from skelbbc.core.domain import Domain
from skelbbc.core.examples import Examples
from skelbbc.core.models import fast_path
from skelbbc.evaluation import SUITES, Suite, evaluate


class Job(NamedTuple):
    name: str
    model: nn.Module
    domain: Domain
    train: Examples
    test: Examples


def jobs(options: argparse.Namespace) -> Iterator[Job]:
    if options.run == "synthetic":
        train, test = workloads.clips(128), workloads.clips(options.limit or 200, seed=1)
        model = workloads.trained(train, options.epochs, options.device)
        yield Job("tiny stgcn, synthetic clips", model, workloads.DOMAIN, train, test)
        return
    store = runs.Run(options.run).data()
    for name in options.models:
        model = runs.load_model(options.run, name, device=str(options.device))
        yield Job(name, model, store.domain, store.split("train"), store.split("test").limit(options.limit))


def compare(job: Job, standard: Suite, thorough: Suite, survivors: bool) -> list[str]:
    """With `survivors`, the thorough suite attacks only what the standard one left, and only for the worst case."""
    run = partial(evaluate, job.model, domain=job.domain, train=job.train)
    if survivors:
        standard, thorough = (replace(suite, details=False, stress=False) for suite in (standard, thorough))
    saving, seconds = timed(partial(run, job.test, suite=standard))
    left, passes = saving.accuracy > 0, saving.metrics["effort"]["passes"]
    cells = [job.name, f"{len(left)}", f"{int(left.sum())}", "0", f"{passes:,}", "-", f"{seconds:.0f}", "-"]
    if survivors and left.any():
        full = run(job.test.subset(left.nonzero()[:, 0].numpy()), suite=thorough)
        cells[3] = f"{int((full.accuracy == 0).sum())}"
    elif not survivors:
        full, full_seconds = timed(partial(run, job.test, suite=thorough))
        cells[3] = f"{int((left & (full.accuracy == 0)).sum())}"
        cells[5], cells[7] = f"{full.metrics['effort']['passes'] / passes:.1f}", f"{full_seconds / seconds:.1f}"
    return [*cells, saving.metrics["effort"]["full_effort"] or "no"]


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("run", help="a run's folder, or the word synthetic")
    parser.add_argument("--models", nargs="+", default=["victim"])
    parser.add_argument("--limit", type=int, help="test examples; the savings grow with their number")
    parser.add_argument("--survivors", action="store_true", help="only check the worst case, which is much quicker")
    parser.add_argument("--shorten", type=int, default=1, help="divides the steps and queries of both suites")
    parser.add_argument("--epochs", type=int, default=12, help="of the victim for synthetic clips")
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--no-compile", action="store_true")
    options = parser.parse_args(arguments)
    standard, thorough = (
        replace(suite, **{key: -(-getattr(suite, key) // options.shorten) for key in ("steps", "short", "queries")})
        for suite in (SUITES["standard"], SUITES["thorough"])
    )
    print(f"{hardware(options.device)}; each ratio is the thorough suite's figure over the standard one's\n")
    print("| Model | Examples | Robust | Missed | Passes | Ratio | Seconds | Ratio | Went on at full effort |")
    print("|---" * 9 + "|")
    logging.disable(logging.WARNING)
    try:
        with fast_path(compile=not options.no_compile):
            for job in jobs(options):
                print(f"| {' | '.join(compare(job, standard, thorough, options.survivors))} |", flush=True)
    finally:
        logging.disable(logging.NOTSET)


if __name__ == "__main__":
    main()
