"""APGD with a budget of its own for each example, so that one batch can try many budgets."""

from dataclasses import dataclass, field, fields, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from skelbbc.attacks.apgd import APGD
from skelbbc.attacks.engine.rule import Oracle, State, Task
from skelbbc.core.examples import Examples
from skelbbc.core.generators import PerExampleGenerator
from skelbbc.core.metadata import Metadata
from skelbbc.core.norms import per_example
from skelbbc.core.threats import Threat

_FRACTION = "budget fraction"


class WithMetadata(Examples):
    """The same examples, with one more piece of metadata that an attack reads."""

    def __init__(self, examples: Examples, name: str, values: Tensor) -> None:
        self.examples, self.name, self.values = examples, name, values
        self.ids, self.labels = examples.ids, examples.labels

    def read(self, rows: NDArray[np.int64]) -> Tensor:
        return self.examples.read(rows)

    def extras(self, rows: NDArray[np.int64]) -> Metadata:
        return {**self.examples.extras(rows), self.name: self.values[rows].float()}


class WithBudgets(WithMetadata):
    """The same examples. Each may use its fraction of the budget of an `IndividualAPGD` or a `ScreeningPGD`."""

    def __init__(self, examples: Examples, fractions: Tensor) -> None:
        super().__init__(examples, _FRACTION, fractions)


@dataclass(frozen=True)
class _Shrunk(Threat):
    """A ball that is scaled for each example."""

    ball: Threat = field(kw_only=True)
    fractions: Tensor = field(kw_only=True)  # they broadcast against the examples

    @property
    def scale(self) -> Any:
        return self.ball.scale * self.fractions

    def steepest(self, gradient: Tensor) -> Tensor:
        return self.ball.steepest(gradient)

    def _norm(self, change: Tensor) -> Tensor:
        return self.ball._norm(change)

    def _clip(self, change: Tensor) -> Tensor:
        return self.fractions * self.ball._clip(change / self.fractions)

    def _draw(self, like: Tensor, streams: PerExampleGenerator) -> Tensor:
        return self.ball._draw(like, streams)


def ball_of(ball: Threat, task: Task) -> Threat:
    """`ball`, scaled for each of the task's examples if they are `WithBudgets`."""
    if _FRACTION not in task.extras:
        return ball
    return _Shrunk(ball.eps, ball=ball, fractions=per_example(task.extras[_FRACTION], task.clean))


@dataclass(frozen=True, kw_only=True)
class IndividualAPGD(APGD):
    """For examples that are `WithBudgets`. Its threat is the largest ball, in any norm but L0."""

    name = "apgd-individual"

    @classmethod
    def like(cls, attack: APGD) -> "IndividualAPGD":
        return cls(**_settings(attack))

    def _within(self, task: Task) -> APGD:
        return task.cached("individual", lambda: replace(APGD(**_settings(self)), threat=ball_of(self.ball, task)))

    def start(self, model: Oracle, task: Task) -> State:
        return self._within(task).start(model, task)

    def step(self, model: Oracle, task: Task, state: State) -> State:
        return self._within(task).step(model, task, state)


def _settings(attack: APGD) -> dict[str, Any]:
    return {each.name: getattr(attack, each.name) for each in fields(APGD)}
