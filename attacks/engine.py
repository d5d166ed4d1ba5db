"""Runs an attack over any number of examples: batching, progress and checkpoints."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor, nn

from skelbbc.attacks.goals import Goal
from skelbbc.attacks.result import AttackResult
from skelbbc.attacks.rule import Rule
from skelbbc.attacks.search import Search, Setup
from skelbbc.core.checkpoint import Checkpoint
from skelbbc.core.errors import DataError, UsageError
from skelbbc.core.examples import Examples, TensorExamples
from skelbbc.core.extras import Extras
from skelbbc.core.models import device_of, freeze
from skelbbc.core.progress import track
from skelbbc.core.settings import values_of

BATCH_SIZE = 32


@dataclass(frozen=True)
class Attack(Rule):
    """A rule that can be called on a model. Subclass it, and write `step`."""

    def __call__(
        self,
        model: nn.Module,
        inputs: Tensor,
        labels: Tensor,
        *,
        ids: Sequence[str] | None = None,
        extras: Extras | None = None,
        seed: int = 0,
        batch_size: int = BATCH_SIZE,
        surrogate: nn.Module | None = None,
        references: Examples | None = None,
        goal: Goal | None = None,
    ) -> AttackResult:
        """Attack examples in memory. Neither they nor the models are changed.

        Random choices follow `seed` and each example's id, which is its position unless `ids` are given. With a
        `surrogate`, the attack queries that model, and `model` only gives the verdict. `extras` are a batch's, for a
        model that reads them.
        """
        if not len(inputs):
            raise DataError("There are no examples to attack.")
        parts: list[AttackResult] = []
        self.stream(
            model,
            TensorExamples(inputs, labels, ids, extras),
            parts.append,
            seed=seed,
            batch_size=batch_size,
            surrogate=surrogate,
            references=references,
            goal=goal,
        )
        return AttackResult.join(parts)

    def stream(
        self,
        model: nn.Module,
        examples: Examples,
        deliver: Callable[[AttackResult], None],
        *,
        seed: int = 0,
        batch_size: int = BATCH_SIZE,
        surrogate: nn.Module | None = None,
        references: Examples | None = None,
        goal: Goal | None = None,
        checkpoint: Path | None = None,
        title: str = "Attacking",
    ) -> None:
        """Pass each batch's result to `deliver`, so that memory does not grow with the number of examples.

        `checkpoint` keeps the batch in progress. To resume, call again with the examples that were not delivered.
        """
        if batch_size < 1:
            raise UsageError(f"The batch size must be 1 or more, not {batch_size}.")
        guide, judge = freeze(model if surrogate is None else surrogate), freeze(model, fold=False)
        setup = Setup(self, judge, guide, surrogate is not None, goal or self.goal, references, seed)
        device, saver = device_of(model), Checkpoint(checkpoint)
        saved = saver.load()

        with track(title, len(examples)) as report:
            for start in range(0, len(examples), batch_size):
                rows = np.arange(start, min(start + batch_size, len(examples)))
                search = Search(setup, examples.batch(rows).to(device), examples.ids[rows])
                if saved and saved["ids"] == search.ids.tolist():
                    search.restore(saved)

                def after_step(search: Search = search, end: int = start + len(rows)) -> None:
                    report(end - len(search.active) * (1 - search.step / self.steps), "")
                    saver.offer(search.snapshot)

                with saver.catching_signals():
                    deliver(search.run(after_step))
        saver.clear()

    def describe(self) -> dict[str, Any]:
        """All of the attack that its results depend on, as JSON data."""
        threat = None if self.threat is None else {"norm": type(self.threat).__name__.lower(), **asdict(self.threat)}
        return {"name": self.name, "version": self.version, "settings": values_of(self), "threat": threat}
