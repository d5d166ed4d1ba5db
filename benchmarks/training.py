"""Time a step of training a victim and of TRADES, against the same in float32 and with no fast path.

python benchmarks/training.py [--device cuda] [--backbone stgcn ...] [--size small] [--batch-size 32] [--cpu-time]
"""

import argparse
import copy
from collections.abc import Sequence
from functools import partial

import torch
import workloads
from timing import hardware, race
from torch import nn
from workloads import DOMAIN, MIXES

from skelbbc import classifiers
from skelbbc.core.examples import Examples
from skelbbc.core.models import fast_path
from skelbbc.defenses import TRADES
from skelbbc.training import TrainingSettings, train_classifier
from skelbbc.training.precision import training_precision

_LONG_JOB = 10_000  # steps. The precision is the one that such a job would choose.


def train(kind: str, model: nn.Module, examples: Examples, steps: int, precision: str, fast: bool) -> None:
    settings = TrainingSettings(epochs=steps, batch_size=len(examples), precision=precision)
    with fast_path(enabled=fast):
        if kind == "TRADES":
            TRADES(DOMAIN).fit(copy.deepcopy(model), examples, settings)
        else:
            train_classifier(copy.deepcopy(model), DOMAIN, examples, settings=settings)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--backbone", nargs="+", choices=list(classifiers.CLASSIFIERS), default=["stgcn"])
    parser.add_argument("--size", choices=classifiers.SIZES, default="small")
    parser.add_argument("--persons", nargs="+", type=int, choices=list(MIXES), default=list(MIXES))
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--cpu-time", action="store_true", help="for one thread of a machine that has other work")
    options = parser.parse_args(arguments)

    print(f"{hardware(options.device)}, torch {torch.__version__}")
    print(f"Batches of {options.batch_size} synthetic clips; {options.steps} steps, median of {options.repeats}\n")
    print(
        "| Training | Victim | Clips | Default precision | Plain (ms a step) | Default | Ratio |\n" + "|---" * 7 + "|"
    )
    for backbone in options.backbone:
        for persons in options.persons:
            examples = workloads.clips(options.batch_size, persons)
            model = workloads.untrained(backbone, options.size, examples, options.device)
            chosen = training_precision(TrainingSettings(), model, examples, _LONG_JOB, None, "Training")
            precision = str(chosen).removeprefix("torch.")
            for kind in ("victim", "TRADES"):
                job = partial(train, kind, model, examples, options.steps)
                jobs = partial(job, "float32", False), partial(job, precision, True)
                slow, quick = (
                    ms / options.steps for ms in race(jobs, options.repeats, options.device, options.cpu_time)
                )
                case = f"{kind} | {options.size} {backbone} | {MIXES[persons]} | {precision}"
                print(f"| {case} | {slow:.0f} | {quick:.0f} | {slow / quick:.2f} |", flush=True)


if __name__ == "__main__":
    main()
