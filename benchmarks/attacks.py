"""The attack engine's speed and memory, on a run's victim.

python benchmarks/attacks.py RUN [smart basar memory] [--limit 96]
"""

import argparse
import resource
import time
from typing import Any

import numpy as np
import torch
from timing import hardware
from torch import Tensor, nn

from skelbbc import runs
from skelbbc.attacks import BASAR, FGSM, SMART, Oracle, Task
from skelbbc.attacks.engine import BATCH_SIZE
from skelbbc.core.examples import Batch
from skelbbc.core.models import freeze
from skelbbc.core.streams import Streams


def keeping_every_clip(attack: SMART, model: nn.Module, batch: Batch) -> int:
    """The same update on the whole batch, until all of it has been fooled. Gives the number that stand."""
    fooled = torch.zeros_like(batch.labels, dtype=torch.bool)
    oracle = Oracle(model, observe=lambda _, logits, __: fooled.logical_or_(logits.argmax(1) != batch.labels))
    task = Task(batch.inputs, batch.labels, -torch.ones_like(batch.labels), Streams(batch.labels), attack.goal)
    state = attack.start(oracle, task)
    for _ in range(attack.steps):
        state = attack.step(oracle, task, state)
        if fooled.all():
            break
    return int((~fooled).sum())


class Timed(nn.Module):
    """Adds up the time of a model's calls, in all its copies."""

    def __init__(self, model: nn.Module, note: Any) -> None:
        super().__init__()
        self.model, self.note = model, note

    def folded(self) -> "Timed":
        return Timed(freeze(self.model), self.note)

    def forward(self, clips: Tensor) -> Any:
        start, logits = time.perf_counter(), self.model(clips)
        self.note(time.perf_counter() - start)
        return logits


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("run")
    parser.add_argument("names", nargs="*", default=["smart", "basar", "memory"])
    parser.add_argument("--limit", type=int, default=96)
    options = parser.parse_args()
    run = runs.Run(options.run)
    store, model = run.data(), runs.load_model(run)
    test, domain = store.split("test").limit(options.limit), store.domain
    print(f"{hardware()}; {len(test)} test clips in batches of {BATCH_SIZE}")

    if "memory" in options.names:
        for count in (320, 6400):
            FGSM(domain).stream(model, test.subset(np.arange(count) % len(test)), lambda _: None)
            print(f"FGSM on {count} clips: peak {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:.0f} MB")
    if "smart" in options.names:
        attack, plain, seconds, standing = SMART(domain), freeze(model, fold=False), np.zeros(2), np.zeros(2, int)
        for batch in test.batches(BATCH_SIZE):
            start, ours = time.perf_counter(), int(attack(model, batch.inputs, batch.labels).robust.sum())
            middle, theirs = time.perf_counter(), keeping_every_clip(attack, plain, batch)
            seconds, standing = (
                seconds + np.diff([start, middle, time.perf_counter()]),
                standing + np.array([ours, theirs]),
            )
        print(f"SMART: {seconds[0]:.1f} s with {standing[0]} standing; keeping every clip, ", end="")
        print(f"{seconds[1]:.1f} s with {standing[1]}. Ratio {seconds[1] / seconds[0]:.2f}")
    if "basar" in options.names:
        inside: list[float] = []
        batch = next(test.batches(len(test)))
        batch = batch[model(batch.inputs).argmax(1) == batch.labels][:BATCH_SIZE]
        start, timed = time.perf_counter(), Timed(model, lambda seconds: inside.append(seconds))
        BASAR(domain, queries=1000)(timed, batch.inputs, batch.labels, references=store.split("train"))
        whole = time.perf_counter() - start
        print(
            f"BASAR, 1000 queries of {len(batch.labels)} clips: {whole:.1f} s, {sum(inside) / whole:.1%} in the model"
        )


if __name__ == "__main__":
    main()
