"""The one attack loop: a batch from its clean examples to its checked result.

The attack queries a surrogate, which is usually the target model's own fast form. Whenever a query looks successful,
the target model is asked in float32, and only what it confirms is kept as the best so far.

Reading a value from a GPU makes the host wait (a host sync). So on a GPU several steps are taken between syncs, and
their queries are judged together afterwards, with the same result.

For a rule that `refills`, a search holds several batches of examples and attacks one batch of them at a time.
"""

import math
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypedDict, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from skelbbc.attacks.engine.eot import Averaging
from skelbbc.attacks.engine.goals import Goal
from skelbbc.attacks.engine.result import AttackResult
from skelbbc.attacks.engine.rule import Access, Oracle, Rule, State, Task
from skelbbc.core.capabilities import is_randomized
from skelbbc.core.errors import DataError, SkelbbcError
from skelbbc.core.examples import Batch, Examples
from skelbbc.core.generators import PerExampleGenerator
from skelbbc.core.mask_cache import MaskCache
from skelbbc.core.metadata import using_metadata
from skelbbc.core.models import call, check_logits
from skelbbc.core.norms import select
from skelbbc.core.precision import full_precision

STEPS_BETWEEN_SYNCS = {"cuda": 10}  # by kind of device; EoT divides it, as each step then makes several queries

POOL = 8  # the batches that a search holds for a rule that refills

_ALL = slice(None)
_DRAWS = 5  # a point must fool a randomised model on so many draws before the search takes it
# Rounding can put a nearest adversarial example back on the correct side of the boundary. So it must win by a fraction
# of the largest logit, and if it does not, its perturbation is lengthened by each of these factors in turn.
_CLEARANCE, _EXTENSIONS = 1e-5, (1.001, 1.01, 1.1)


@dataclass(frozen=True)
class Setup:
    """What all batches of one call share. Both models are frozen."""

    rule: Rule
    target_model: nn.Module  # the real model, which alone decides on success
    surrogate: nn.Module  # answers the attack's queries: the target model's fast form, or another model
    transfer: bool  # the surrogate is another model, so its logits say nothing of the target model's
    goal: Goal
    references: Examples | None
    seed: int
    batch_size: int | None = None  # the most examples in one pass; without it, all of a search's
    sieve: nn.Module | None = None  # in a transfer, the target model's fast form, which finds the points worth judging

    def steps_between_syncs(self, device: torch.device) -> int:
        """How many steps may be taken before their queries are judged, or 0 if each must be judged at once."""
        rule = self.rule
        if not rule.defers or rule.minimal or rule.queries or self.transfer or is_randomized(self.target_model):
            return 0
        return math.ceil(STEPS_BETWEEN_SYNCS.get(device.type, 0) / rule.eot)


class _Query(NamedTuple):
    """A query that is yet to be counted and judged."""

    step: int
    points: Tensor
    loss: Tensor  # infinite where the point does not meet the goal
    non_finite: Tensor


class Answer(NamedTuple):
    """What the surrogate said of these rows of the batch."""

    rows: Tensor
    points: Tensor
    logits: Tensor
    keys: Tensor  # of the generator that a randomised surrogate drew from

    def of(self, chosen: Tensor) -> "Answer":
        return Answer(*(column[chosen] for column in self))


class BestSoFar(TypedDict):
    """What the search has found out, with one row for each example of the batch. Checkpoints hold these keys."""

    point: Tensor  # the best confirmed adversarial example; without one, the clean example or the last point tried
    found: Tensor  # whether `point` is confirmed
    loss: Tensor  # the target model's at `point`, or infinity until one is found
    steps: Tensor  # that led to `point`
    queries: Tensor
    stalled: Tensor
    non_finite: Tensor


class _Spent(SkelbbcError):
    """The query limit is reached."""


class Search:
    """Steps the examples that are not yet broken, and keeps for each the best confirmed point of any query."""

    def __init__(self, setup: Setup, batch: Batch, ids: NDArray[np.str_]) -> None:
        self.setup, self.ids, self.extras = setup, ids, batch.extras
        clean, labels = batch.inputs, batch.labels
        setup.rule.domain.check(clean)
        streams = PerExampleGenerator.of(ids, setup.seed, clean.device)
        self.clean_logits = self._verdict_on_all(clean, streams.fold_in("clean"))
        check_logits(self.clean_logits, labels)
        if not (finite := self.clean_logits.isfinite().all(1)).all():
            raise DataError(f"The model gives NaN or infinity for the clean example {ids[int(finite.int().argmin())]}.")
        setup.rule.check(setup.goal, self.clean_logits.shape[1])
        targets = setup.goal.aim(self.clean_logits, labels, streams.fold_in("target"))
        known = Task(clean, labels, targets, streams, setup.goal, setup.references, extras=batch.extras)
        self.whole = replace(known, classes=self.clean_logits.shape[1])

        self.stops = setup.goal.stops or setup.rule.minimal
        self.nearest = setup.rule.minimal and setup.rule.threat is None  # within a budget, any success will do
        self.step = 0
        found = self._confirmed(clean, self.whole.met(self.clean_logits), torch.arange(len(ids), device=clean.device))
        self.best: BestSoFar = {
            "point": clean.clone(),
            "found": found,
            "loss": torch.where(found, self.whole.loss(self.clean_logits), torch.inf),
            "steps": torch.zeros_like(labels),
            "queries": torch.zeros_like(labels),
            "stalled": torch.zeros_like(found),
            "non_finite": torch.zeros_like(found),
        }
        self.state: State = {}
        self._pending: list[_Query] | None = None  # only between host syncs, so no checkpoint needs it
        self._masks: MaskCache | None = None  # likewise, as the active examples change at a host sync
        self._latest: Answer | None = None
        self.last_answers: list[Answer] = []  # the last that each example got
        rows = (~(found & self.stops) & (targets != labels)).nonzero().squeeze(1)
        self.places = setup.batch_size or len(ids)
        self.waiting, self.entered = rows[self.places :], torch.zeros_like(labels)  # the step at which each came in
        self._activate(rows[: self.places])

    def _activate(self, rows: Tensor) -> None:
        self.active, self.task = rows, self.whole[rows]
        self._streams = self.task.streams.fold_in("attack")

    def snapshot(self) -> dict[str, object]:
        """For a checkpoint, in which the best so far has the key `ledger`."""
        parts = {"ledger": self.best, "state": self.state, "active": self.active}
        parts |= {"waiting": self.waiting, "entered": self.entered}
        return {"ids": self.ids.tolist(), "step": self.step, **parts}

    def restore(self, saved: Mapping[str, Any]) -> None:
        device = self.whole.clean.device
        self.step = saved["step"]
        best, self.state = ({k: v.to(device) for k, v in saved[part].items()} for part in ("ledger", "state"))
        self.best = cast(BestSoFar, best)
        if "waiting" in saved:
            self.waiting, self.entered = saved["waiting"].to(device), saved["entered"].to(device)
        self._activate(saved["active"].to(device))

    def run(self, after_step: Callable[[], None]) -> AttackResult:
        while len(self.active):
            try:
                self._advance()
            except _Spent:
                self.state = self.state or {"current": self.task.clean}
                self._retire(torch.ones_like(self.active, dtype=torch.bool))
            self._refill()
            after_step()
        return self._conclude()

    @property
    def remaining(self) -> float:
        """The examples that are still under attack, each counted by the fraction of its work that may be left."""
        rule = self.setup.rule
        spent = int(self.best["queries"].max()) / rule.queries if rule.queries else 0
        return len(self.waiting) + len(self.active) * (1 - max(self.step / (rule.steps * rule.restarts), spent))

    def _refill(self) -> None:
        """Give the places of the examples that have left to those that wait."""
        if not len(rows := self.waiting[: max(0, self.places - len(self.active))]):
            return
        staying, self.waiting, self.entered[rows] = self.active, self.waiting[len(rows) :], self.step
        self._activate(rows)
        fresh = self.setup.rule.start(*self._turn("start"))
        self.state = {name: torch.cat([self.state[name], value]) for name, value in fresh.items()}
        self._activate(torch.cat([staying, rows]))

    def _advance(self) -> None:
        rule = self.setup.rule
        restart, step = divmod(self.step, rule.steps)
        if step == 0:
            self.state = rule.start(*self._turn(f"start {restart}" if restart else "start"))
        if not self._finished().all():
            self._take_steps()
        over = self.step == (restart + 1) * rule.steps
        idle = self.state.get("done", torch.zeros_like(self.active, dtype=torch.bool)) | over
        if restart + 1 == rule.restarts:
            self._retire(self._finished() | idle)
        elif (self._finished() | idle).all():
            self._judge_last(~self._finished())
            self._retire(self._finished())
            self.step = (restart + 1) * rule.steps
        else:
            self._retire(self._finished())

    def _take_steps(self) -> None:
        """The steps up to the next host sync: one, or several in which nothing is read from the device.

        A run's first step is taken alone: what holds for the clean example, such as that a person is quite still, may
        not hold for later points.
        """
        rule, states = self.setup.rule, []
        step, deferred = self.step % rule.steps, self.setup.steps_between_syncs(self.active.device)
        self._pending, self._masks = ([], MaskCache(self.setup.surrogate)) if deferred else (None, None)
        for _ in range(min(deferred, rule.steps - step) if deferred and step else 1):
            self.state = rule.step(*self._turn(self.step), self.state)
            self.step += 1
            states.append(self.state)
        pending, self._pending, self._masks = self._pending, None, None
        if pending:
            self._rewind(states)
            self._catch_up([query for query in pending if query.step < self.step])

    def _rewind(self, states: list[State]) -> None:
        """Go back to the first step after which a rule's `done` would have dropped an example, or ended the run."""
        if "done" not in self.state:
            return
        rule, done = self.setup.rule, torch.stack([state["done"] for state in states])
        ends = (done.any(1) if self.step > (rule.restarts - 1) * rule.steps else done.all(1)).tolist()
        if any(ends):
            last = ends.index(True)
            self.state, self.step = states[last], self.step - len(states) + last + 1

    def _catch_up(self, queries: list[_Query]) -> None:
        """Judge each example's first candidate, or its best if the goal goes on, and the next whenever one is refused.
        An example's queries count up to the step at which it finished."""
        best, active = self.best, self.active
        numbers, *columns = zip(*queries, strict=True)
        steps, (points, losses, non_finite) = active.new_tensor(numbers), map(torch.stack, columns)
        while len(rows := (left := (losses < best["loss"][active]) & ~self._finished()).any(0).nonzero()[:, 0]):
            chosen = (left.int().argmax(0) if self.stops else losses.argmin(0))[rows]
            self._consider(points[chosen, rows], active[rows], steps[chosen])
            losses[chosen, rows] = torch.inf
        counted = ~self._finished() | (steps[:, None] <= best["steps"][active])
        best["queries"][active] += counted.sum(0)
        best["non_finite"][active] |= (non_finite & counted).any(0)

    def _finished(self) -> Tensor:
        return self.best["found"][self.active] & self.stops

    def _turn(self, purpose: int | str) -> tuple[Oracle, Task]:
        rule, (restart, step) = self.setup.rule, divmod(self.step, self.setup.rule.steps)
        task = replace(self.task, streams=self._streams.fold_in(purpose), step=step, restart=restart)
        parts = (
            self._ask_surrogate,
            rule.access,
            is_randomized(self.setup.surrogate),
            self._observe,
            self.setup.surrogate,
        )
        return Oracle(*parts) if rule.eot == 1 else Averaging(*parts, task=task, draws=rule.eot), task

    def _ask_surrogate(self, points: Tensor) -> Tensor:
        surrogate, limit = self.setup.surrogate, self.setup.rule.queries
        if points.shape != self.task.clean.shape:
            raise DataError(f"A query needs one point for each example: {self.task.clean.shape}, not {points.shape}.")
        if limit is not None and self.best["queries"][self.active[0]] >= limit:  # all active ones have made as many
            raise _Spent
        exact = self.setup.rule.access < Access.GRADIENTS  # differences between scores drown in coarser rounding
        streams = self._draws("guide", self.active) if is_randomized(surrogate) else self.task.streams
        with (
            using_metadata(self.extras, self.active),
            nullcontext() if self._masks is None else self._masks.one_call(),
            full_precision(points.device) if exact else nullcontext(),
        ):
            logits: Tensor = call(surrogate, points, streams)
        self._latest = Answer(self.active, points.detach(), logits.detach(), streams.keys)
        return logits

    def _draws(self, purpose: str, rows: Tensor) -> PerExampleGenerator:
        """The generator for a randomised model, new at each query. `purpose` seeds it, so its text must stay."""
        return PerExampleGenerator(self.whole.streams.keys[rows] + self.best["queries"][rows]).fold_in(purpose)

    def _confirmed(self, points: Tensor, met: Tensor, rows: Tensor) -> Tensor:
        """Of the points that `met` the goal, those that do so on further draws too, if the model is randomised."""
        for draw in range(1, _DRAWS if is_randomized(self.setup.target_model) else 0):
            if met.any():
                task = self.whole[rows[met]]
                logits = self._verdict(points[met], task.streams.fold_in(self.step).fold_in(draw), rows[met])
                met = met.masked_scatter(met, task.met(logits))
        return met

    @torch.no_grad()
    def _verdict(self, points: Tensor, streams: PerExampleGenerator, rows: Tensor | slice = _ALL) -> Tensor:
        with full_precision(points.device), using_metadata(self.extras, rows):
            return call(self.setup.target_model, points, streams).float()

    def _verdict_on_all(self, points: Tensor, streams: PerExampleGenerator) -> Tensor:
        size = self.setup.batch_size or len(points)
        if size >= len(points):
            return self._verdict(points, streams)
        passes = torch.arange(len(points), device=points.device).split(size)
        return torch.cat([self._verdict(points[rows], streams[rows], rows) for rows in passes])

    def _observe(self, points: Tensor, logits: Tensor, finite: Tensor | None) -> None:
        task, non_finite = self.task, ~(logits.isfinite().all(1) & (True if finite is None else finite))
        if self._pending is not None:
            loss = task.loss(logits).masked_fill(~task.met(logits), torch.inf).nan_to_num(torch.inf, torch.inf)
            self._pending.append(_Query(self.step, points, loss, non_finite))
            return
        self.best["queries"][self.active] += 1
        self.best["non_finite"][self.active] |= non_finite
        if self.nearest:
            return
        promising = task.met(logits) & (task.loss(logits) < self.best["loss"][self.active])
        promising |= self.setup.transfer and not self.setup.rule.trusts_surrogate
        if self.setup.rule.minimal:
            promising &= self.setup.rule.allows(points, task.clean)
        if self.setup.sieve is not None and promising.any():
            kept = self._sifted(self.setup.sieve, points[promising], self.active[promising])
            promising = promising.masked_scatter(promising, kept)
        if promising.any():
            self._consider(points[promising], self.active[promising])

    @torch.no_grad()
    def _sifted(self, sieve: nn.Module, points: Tensor, rows: Tensor) -> Tensor:
        """Marks the points that meet the goal on the target model's fast form, or on which that model may fail."""
        task, usable = self.whole[rows], points.isfinite()
        points = self.setup.rule.confine(torch.where(usable, points, task.clean), task.clean)
        with full_precision(points.device), using_metadata(self.extras, rows):
            logits = call(sieve, points, task.streams).float()
        return task.met(logits) | ~(logits.isfinite().all(1) & usable.flatten(1).all(1))

    def _consider(self, points: Tensor, rows: Tensor, steps: Tensor | None = None) -> Tensor:
        """Keep the points that beat their example's best on the target model. Returns them as they were judged.

        `steps` are those at which they were met, if that was not now.
        """
        task, best = self.whole[rows], self.best
        usable = points.isfinite()
        points = self.setup.rule.confine(torch.where(usable, points, task.clean), task.clean)
        logits = self._verdict(points, self._draws("judge", rows), rows)
        finite, loss = logits.isfinite().all(1), task.loss(logits)
        if self.nearest:
            top = logits.argmax(1, keepdim=True)
            logits = logits.scatter_add(1, top, -_CLEARANCE * logits.nan_to_num(0, 0, 0).abs().amax(1, keepdim=True))
        best["non_finite"][rows] |= ~(finite & usable.flatten(1).all(1))
        settled = best["found"][rows] & (self.stops | (loss >= best["loss"][rows]))
        better = self._confirmed(points, task.met(logits) & finite & ~settled, rows)
        self._keep(rows, better, points, steps)
        best["loss"][rows] = torch.where(better, loss, best["loss"][rows])
        best["found"][rows] |= better
        return points

    def _keep(self, rows: Tensor, where: Tensor, points: Tensor, steps: Tensor | None = None) -> None:
        best = self.best
        best["point"][rows] = select(where, points, best["point"][rows])
        taken = self.step - self.entered[rows] if steps is None else steps
        best["steps"][rows] = torch.where(where, taken, best["steps"][rows])

    def _retire(self, leaving: Tensor) -> None:
        """Judge the last point of the examples that leave, and go on with the others."""
        if not leaving.any():
            return
        self._judge_last(leaving & ~self._finished())
        if self._latest is not None:
            self.last_answers.append(self._latest.of(leaving))
            self._latest = self._latest.of(~leaving)
        self.state = {name: value[~leaving] for name, value in self.state.items()}
        self._activate(self.active[~leaving])

    def _judge_last(self, chosen: Tensor) -> None:
        if not chosen.any():
            return
        rows, points = self.active[chosen], self.state["current"][chosen]
        if "stalled" in self.state:
            self.best["stalled"][rows] = self.state["stalled"][chosen]
        judged = self._consider(points, rows)
        self._keep(rows, ~self.best["found"][rows], judged)
        for factor in _EXTENSIONS if self.nearest else ():
            if (missed := ~self.best["found"][rows]).any():
                self._consider(self.whole.clean[rows].lerp(points, factor)[missed], rows[missed])

    def _conclude(self) -> AttackResult:
        """The final check. A randomised model gets the draw of the clean examples, which the search has not used: with
        another, an example that the attack left alone would have two chances to fail."""
        rule, task, best = self.setup.rule, self.whole, self.best
        points = best["point"]
        logits = self._verdict_on_all(points, task.streams.fold_in("clean"))
        success = task.met(logits) & logits.isfinite().all(1) & rule.allows(points, task.clean)
        columns = {
            "labels": task.labels,
            "targets": task.targets,
            "adversarial": points,
            "success": success,
            "clean_prediction": self.clean_logits.argmax(1),
            "clean_confidence": self.clean_logits.softmax(1).amax(1),
            "prediction": logits.argmax(1),
            "confidence": logits.softmax(1).amax(1),
            "stalled": best["stalled"] & ~success,
            "steps": best["steps"],
            "queries": best["queries"],
            "non_finite": best["non_finite"],
        }
        sizes = {name: size.cpu() for name, size in rule.domain.sizes(points, task.clean).items()}
        return AttackResult(ids=self.ids, sizes=sizes, **{name: column.cpu() for name, column in columns.items()})
