"""What an attack is, and what it is given: an update rule, a task, and an oracle in place of the model."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field, replace
from enum import IntEnum
from typing import Any, ClassVar

import torch
from torch import Tensor

from skelbbc.attacks.goals import FirstError, Goal
from skelbbc.core.domain import Domain
from skelbbc.core.errors import UsageError
from skelbbc.core.examples import Examples
from skelbbc.core.streams import Streams
from skelbbc.core.threats import Threat

State = dict[str, Tensor]
"""An attack's memory: tensors with one row per example. The engine reads three keys: `current`, the search point;
`stalled`, true where the attack is getting no signal; and `done`, true where further steps are useless."""


class Access(IntEnum):
    """What an attacker sees of the model. Each level includes those below it."""

    LABELS = 1
    SCORES = 2
    GRADIENTS = 3


@dataclass(frozen=True)
class Task:
    """The examples that are still under attack."""

    clean: Tensor
    labels: Tensor
    targets: Tensor
    streams: Streams  # fresh at every step
    goal: Goal
    references: Examples | None = None  # other examples, to start from or to imitate
    cache: dict[str, Any] = field(default_factory=dict)  # for what derives from the above; emptied when examples drop

    def __getitem__(self, rows: Tensor) -> "Task":
        return replace(
            self,
            clean=self.clean[rows],
            labels=self.labels[rows],
            targets=self.targets[rows],
            streams=self.streams[rows],
            cache={},
        )


@dataclass(frozen=True)
class Oracle:
    """Answers queries about one point for each example of the task.

    `Oracle(freeze(model))` is all that adversarial training needs. The engine adds `observe`, which is told of every
    query: the points, their logits, and whether their gradients were finite.
    """

    model: Callable[[Tensor], Tensor]
    access: Access = Access.GRADIENTS
    randomized: bool = False
    observe: Callable[[Tensor, Tensor, Tensor | None], None] = lambda points, logits, finite: None

    def labels(self, points: Tensor) -> Tensor:
        return self._query(points).argmax(1)

    def logits(self, points: Tensor) -> Tensor:
        self._require(Access.SCORES)
        return self._query(points)

    def gradient(self, loss: Callable[[Tensor], Tensor], points: Tensor) -> Tensor:
        """Of `loss(logits)`, one value per example. Entries that are not finite are reported, and come back as zero."""
        self._require(Access.GRADIENTS)
        with torch.enable_grad():
            points = points.detach().requires_grad_()
            logits = self.model(points)
            if not logits.requires_grad:
                raise UsageError("This attack needs gradients, but the model's output is detached from its input.")
            (gradient,) = torch.autograd.grad(loss(logits).sum(), points)
        self.observe(points.detach(), logits.detach(), gradient.isfinite().flatten(1).all(1))
        return gradient.nan_to_num(0, 0, 0)

    @torch.no_grad()
    def _query(self, points: Tensor) -> Tensor:
        logits = self.model(points)
        self.observe(points, logits, None)
        return logits

    def _require(self, needed: Access) -> None:
        if self.access < needed:
            raise UsageError(
                f"An attack that declares access to {self.access.name.lower()} asked for {needed.name.lower()}."
            )


@dataclass(frozen=True)
class Rule(ABC):
    """An attack's settings and its update."""

    name: ClassVar[str]
    version: ClassVar[int] = 1  # raise it when results change, so that stored ones are not reused
    access: ClassVar[Access] = Access.GRADIENTS

    domain: Domain
    _: KW_ONLY
    threat: Threat | None = None
    steps: int = 100

    @property
    def goal(self) -> Goal:
        return FirstError()

    def start(self, model: Oracle, task: Task) -> State:
        return {"current": task.clean}

    @abstractmethod
    def step(self, model: Oracle, task: Task, state: State) -> State:
        """The next state. Leave the given tensors as they are."""

    def confine(self, moved: Tensor, clean: Tensor) -> Tensor:
        """Bring a point into the domain's valid set and the budget."""
        valid = self.domain.constrain(moved, clean)
        return valid if self.threat is None else self.threat.project(valid, clean)
