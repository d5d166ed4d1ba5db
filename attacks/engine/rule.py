"""What an attack is, and what it is given: an update rule, a task, and an oracle in place of the model."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field, replace
from enum import IntEnum
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor, nn

from skelbbc.attacks.engine.goals import FirstError, Goal, Loss
from skelbbc.core.domain import Domain
from skelbbc.core.errors import NoGradient, UsageError
from skelbbc.core.examples import Examples
from skelbbc.core.generators import PerExampleGenerator
from skelbbc.core.metadata import Metadata
from skelbbc.core.threats import Restriction, Threat

T = TypeVar("T")

State = dict[str, Tensor]
"""An attack's memory: tensors with one row per example. The engine reads three keys: `current`, the search point;
`stalled`, true where the attack is getting no signal; and `done`, true where further steps are useless."""


class Access(IntEnum):
    """What an attacker sees of the model. Each level includes those below it.

    An attack declares its level as the class attribute `access`, and its `Oracle` refuses anything more.

    Example:
        >>> skelbbc.attacks.Square.access.name, Access.SCORES < Access.GRADIENTS
        ('SCORES', True)
    """

    LABELS = 1
    SCORES = 2
    GRADIENTS = 3


@dataclass(frozen=True)
class Task:
    """The examples that are still under attack, as an attack's `start` and `step` get them.

    Args:
        clean: The clean examples.
        labels: Their true classes.
        targets: The class that each should get, or −1 for none in particular.
        streams: The per-example generator, which gives other numbers at every step.
        goal: What counts as success.
        references: Other examples, to start from or to imitate.
        cache: What `cached` has derived from the fields above. It is emptied whenever examples drop out.
        step: The number of this step within its run, from 0.
        restart: The number of this run, from 0.
        extras: The examples' metadata, such as keypoint scores.
        classes: The number of the model's classes. It is 0 in adversarial training.

    Example:
        >>> from skelbbc.core.generators import PerExampleGenerator
        >>> clean, labels, targets = torch.zeros(2, 1, 4, 4), torch.tensor([0, 1]), torch.tensor([-1, -1])
        >>> task = Task(clean, labels, targets, PerExampleGenerator.fresh(clean), skelbbc.attacks.FirstError())
        >>> logits = torch.tensor([[3.0, 1.0], [3.0, 1.0]])
        >>> task.loss(logits), task.met(logits)
        (tensor([ 2., -2.]), tensor([False,  True]))
    """

    clean: Tensor
    labels: Tensor
    targets: Tensor
    streams: PerExampleGenerator
    goal: Goal
    references: Examples | None = None
    cache: dict[str, Any] = field(default_factory=dict)
    step: int = 0
    restart: int = 0
    extras: Metadata = field(default_factory=dict)
    classes: int = 0

    def loss(self, logits: Tensor, form: Loss = "margin") -> Tensor:
        """Per example, lower when nearer to the goal."""
        return self.goal.loss(logits, self.labels, self.targets, form)

    def met(self, logits: Tensor) -> Tensor:
        """For each example, whether these logits meet the goal."""
        return self.goal.met(logits, self.labels, self.targets)

    def cached(self, name: str, make: Callable[[], T]) -> T:
        """`make()`, computed once for as long as the same examples are under attack."""
        if name not in self.cache:
            self.cache[name] = make()
        value: T = self.cache[name]
        return value

    def __getitem__(self, rows: Tensor) -> "Task":
        return replace(
            self,
            clean=self.clean[rows],
            labels=self.labels[rows],
            targets=self.targets[rows],
            streams=self.streams[rows],
            cache={},
            extras={name: values[rows] for name, values in self.extras.items()},
        )


@dataclass(frozen=True)
class Oracle:
    """What an attack gets in place of the model. It answers queries about one point for each example of the task.

    Args:
        model: Gives the logits of a batch of points.
        access: The most that the attack may ask for.
        randomized: Whether the model's answers vary from query to query.
        observe: Is told of every query: the points, their logits, and whether their gradients were finite.
        module: The module that `model` calls, for `bare`.

    Example:
        >>> oracle, points = Oracle(lambda points: 2 * points), torch.tensor([[1.0, 3.0]])
        >>> oracle.labels(points), oracle.gradient(lambda logits: logits[:, 0], points)
        (tensor([1]), tensor([[2., 0.]]))
    """

    model: Callable[[Tensor], Tensor]
    access: Access = Access.GRADIENTS
    randomized: bool = False
    observe: Callable[[Tensor, Tensor, Tensor | None], None] = lambda points, logits, finite: None
    module: nn.Module | None = None

    def bare(self) -> nn.Module:
        """For another library's attack, which chooses its own batches. Its queries are neither counted nor observed."""
        self._require(Access.GRADIENTS)
        if self.module is None:
            raise UsageError("This attack needs the model itself, so it cannot serve in training.")
        return self.module

    def labels(self, points: Tensor) -> Tensor:
        return self._query(points).argmax(1)

    def logits(self, points: Tensor) -> Tensor:
        self._require(Access.SCORES)
        return self._query(points)

    def gradient(self, loss: Callable[[Tensor], Tensor], points: Tensor) -> Tensor:
        """Of `loss(logits)`, one value per example. Entries that are not finite are reported, and come back as zero."""
        return self.logits_and_gradient(loss, points)[1]

    def logits_and_gradient(self, loss: Callable[[Tensor], Tensor], points: Tensor) -> tuple[Tensor, Tensor]:
        self._require(Access.GRADIENTS)
        with torch.enable_grad():
            points = points.detach().requires_grad_()
            logits = self.model(points)
            if not logits.requires_grad:
                raise NoGradient("This attack needs gradients, but the model's output is detached from its input.")
            (gradient,) = torch.autograd.grad(loss(logits).sum(), points)
        self.observe(points.detach(), logits.detach(), gradient.isfinite().flatten(1).all(1))
        return logits.detach(), gradient.nan_to_num(0, 0, 0)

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
    """An attack's settings and its update. Every attack is one, and takes these settings.

    To attack a model, call an `Attack`. Adversarial training calls `perturb`, which runs the update alone.

    Args:
        domain: The kind of data, such as a store's `.domain`.
        threat: The threat model, such as `Linf("5mm")`. Without one, an attack that needs a budget takes the domain's
            default, and the others are unbounded.
        restriction: A further limit, such as a `MotionRestriction` to some joints.
        steps: The most updates in each run. Attacks that see only scores or labels end with their `queries` instead.
        restarts: The number of runs in all. An example that one run breaks needs no more.
        eot: The number of draws that each gradient is averaged over (expectation over transformation).
        queries: The most model calls for one example, or `None` for no limit.

    Example:
        >>> attack = skelbbc.attacks.PGD(skelbbc.image.ImageDomain(), threat=skelbbc.attacks.Linf(0.25), restarts=3)
        >>> isinstance(attack, Rule), attack.steps, attack.restarts
        (True, 100, 3)
        >>> attack.confine(torch.tensor([[0.0, 1.0]]), clean=torch.tensor([[0.5, 0.5]]))
        tensor([[0.2500, 0.7500]])
    """

    name: ClassVar[str]
    version: ClassVar[int] = 1  # raise it when results change, so that stored ones are not reused
    access: ClassVar[Access] = Access.GRADIENTS
    minimal: ClassVar[bool] = False  # it seeks the nearest adversarial example, and keeps its best in `current`
    # Set `defers` to let the engine judge queries some steps later, which saves host syncs on a GPU. Each step must
    # then make at least one query, leave the queried points unchanged afterwards, keep the same persons present as in
    # the clean example, and return a new state.
    defers: ClassVar[bool] = False
    # Set `refills` to keep batches full: when examples drop out, others take their places. Each example must then count
    # its steps in its own state and end by `done`, in one run, and `start` must make no query.
    refills: ClassVar[bool] = False
    # A transfer asks the target model about every query. With `trusts_surrogate`, only about those that fool the
    # surrogate, and the last.
    trusts_surrogate: ClassVar[bool] = False
    external: ClassVar[bool] = False  # another library runs it whole: its own steps and EoT, and no count of queries

    domain: Domain
    _: KW_ONLY
    threat: Threat | None = None
    restriction: Restriction | None = None
    steps: int = 100
    restarts: int = 1
    eot: int = 1
    queries: int | None = None

    @property
    def goal(self) -> Goal:
        return FirstError()

    def check(self, goal: Goal, classes: int) -> None:
        """Raise `UsageError` if these settings cannot serve this goal."""
        goal.check(classes)
        for name in ("steps", "restarts", "eot", "queries"):
            if (count := getattr(self, name)) is not None and count < 1:
                raise UsageError(f"The setting {name} must be 1 or more, not {count}.")
        if self.eot > 1 and self.access is not Access.GRADIENTS:
            raise UsageError(f"EoT averages gradients, and {self.name} takes none.")
        if self.minimal and (self.restarts > 1 or not goal.stops):
            raise UsageError(
                f"{self.name} seeks the nearest adversarial example in one run: no restarts, no confident errors."
            )

    def start(self, model: Oracle, task: Task) -> State:
        """The first state of a run. It must hold `current`, the point that the search starts from."""
        return {"current": task.clean}

    @abstractmethod
    def step(self, model: Oracle, task: Task, state: State) -> State:
        """The next state. Leave the given tensors as they are."""

    def perturb(
        self, model: Callable[[Tensor], Tensor], clean: Tensor, labels: Tensor, streams: PerExampleGenerator
    ) -> Tensor:
        """One run of every step, with no stopping and no checks, for training. `model` is frozen."""
        oracle, task = Oracle(model, self.access), Task(clean, labels, torch.full_like(labels, -1), streams, self.goal)
        state = self.start(oracle, task)
        for step in range(self.steps):
            state = self.step(oracle, replace(task, streams=streams.fold_in(step), step=step), state)
        return state["current"]

    def confine(self, moved: Tensor, clean: Tensor) -> Tensor:
        """Bring a point into the domain's valid set, the budget and the restriction."""

        def project(points: Tensor) -> Tensor:
            points = self.domain.constrain(points, clean)
            if self.restriction is not None:
                points = torch.where(self.restriction.movable(clean), points, clean)
            return points if self.threat is None else self.threat.project(points, clean)

        return project(moved) if self.restriction is None else self.restriction.tighten(project(moved), clean, project)

    def allows(self, moved: Tensor, clean: Tensor) -> Tensor:
        """For each example, whether its point is within the budget and the restriction."""
        allowed = torch.ones(len(moved), dtype=torch.bool, device=moved.device)
        for limit in (self.threat, self.restriction):
            allowed &= True if limit is None else limit.allows(moved, clean)
        return allowed

    def free(self, task: Task) -> Tensor:
        """1 on the coordinates that may move, and 0 on the others."""

        def make() -> Tensor:
            free = self.domain.constrain_gradient(torch.ones_like(task.clean), task.clean)
            return free if self.restriction is None else free * self.restriction.movable(task.clean)

        return task.cached("free", make)
