"""The one attack loop: a batch from its clean examples to its checked result."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from skelbbc.attacks.goals import Goal
from skelbbc.attacks.result import AttackResult
from skelbbc.attacks.rule import Oracle, Rule, State, Task
from skelbbc.core.errors import DataError
from skelbbc.core.examples import Batch, Examples
from skelbbc.core.extras import beside
from skelbbc.core.models import check_logits, full_precision
from skelbbc.core.norms import per_example
from skelbbc.core.streams import Streams

_ALL = slice(None)


@dataclass(frozen=True)
class Setup:
    """What all batches of one call share. Both models are frozen."""

    rule: Rule
    judge: nn.Module  # the real model, which alone decides on success
    guide: nn.Module  # answers the attack's queries: the judge's fast form, or a surrogate
    transfer: bool  # the guide is a surrogate, so its logits say nothing of the judge's
    goal: Goal
    references: Examples | None
    seed: int


def _is_randomized(model: nn.Module) -> bool:
    return bool(getattr(model, "randomized", False))


def _logits(model: nn.Module, points: Tensor, streams: Streams) -> Tensor:
    logits: Tensor = model(points, streams) if _is_randomized(model) else model(points)
    return logits


class Search:
    """Steps the examples that still stand, and keeps the best confirmed adversary that any query has met."""

    def __init__(self, setup: Setup, batch: Batch, ids: NDArray[np.str_]) -> None:
        self.setup, self.ids, self.extras = setup, ids, batch.extras
        clean, labels = batch.inputs, batch.labels
        setup.rule.domain.check(clean)
        streams = Streams.of(ids, setup.seed, clean.device)
        self.clean_logits = self._verdict(clean, streams.branch("clean"))
        check_logits(self.clean_logits, labels)
        if not (finite := self.clean_logits.isfinite().all(1)).all():
            raise DataError(f"The model gives NaN or infinity for the clean example {ids[int(finite.int().argmin())]}.")
        classes = self.clean_logits.shape[1]
        setup.goal.check(classes)
        targets = setup.goal.targets(labels, classes, streams.branch("target"))
        self.whole = Task(clean, labels, targets, streams, setup.goal, setup.references)

        found = setup.goal.met(self.clean_logits, labels, targets)
        self.ledger = {
            "point": clean.clone(),
            "found": found,
            "loss": torch.where(found, setup.goal.loss(self.clean_logits, labels, targets), torch.inf),
            **{name: torch.zeros_like(labels) for name in ("steps", "queries")},
            **{name: torch.zeros_like(found) for name in ("stalled", "non_finite")},
        }
        self.step = 0
        self.state: State = {}
        self._activate((~(found & setup.goal.stops) & (targets != labels)).nonzero().squeeze(1))

    def _activate(self, rows: Tensor) -> None:
        self.active, self.task = rows, self.whole[rows]

    def snapshot(self) -> dict[str, Any]:
        parts = {"ledger": self.ledger, "state": self.state, "active": self.active}
        return {"ids": self.ids.tolist(), "step": self.step, **parts}

    def restore(self, saved: dict[str, Any]) -> None:
        device = self.whole.clean.device
        self.step = saved["step"]
        self.ledger, self.state = ({k: v.to(device) for k, v in saved[part].items()} for part in ("ledger", "state"))
        self._activate(saved["active"].to(device))

    def run(self, after_step: Callable[[], None]) -> AttackResult:
        rule, guide = self.setup.rule, self.setup.guide
        oracle = Oracle(self._ask_guide, rule.access, _is_randomized(guide), self._observe)
        if len(self.active) and not self.state:
            self.state = rule.start(oracle, self._task_for("start"))
        while len(self.active) and self.step < rule.steps:
            self.state = rule.step(oracle, self._task_for(self.step), self.state)
            self.step += 1
            finished = self.ledger["found"][self.active] & self.setup.goal.stops
            self._retire(finished | self.state.get("done", False) | (self.step == rule.steps))
            after_step()
        return self._conclude()

    def _task_for(self, purpose: int | str) -> Task:
        return replace(self.task, streams=self.task.streams.branch("attack").branch(purpose))

    def _ask_guide(self, points: Tensor) -> Tensor:
        guide = self.setup.guide
        with beside(self.extras, self.active):
            return guide(points, self._draws("guide", self.active)) if _is_randomized(guide) else guide(points)

    def _draws(self, purpose: str, rows: Tensor) -> Streams:
        """Streams for a randomised model, which differ from query to query."""
        return Streams(self.whole.streams.keys[rows] + self.ledger["queries"][rows]).branch(purpose)

    @torch.no_grad()
    def _verdict(self, points: Tensor, streams: Streams, rows: Tensor | slice = _ALL) -> Tensor:
        with full_precision(points.device), beside(self.extras, rows):
            return _logits(self.setup.judge, points, streams).float()

    def _observe(self, points: Tensor, logits: Tensor, finite: Tensor | None) -> None:
        task = self.task
        self.ledger["queries"][self.active] += 1
        self.ledger["non_finite"][self.active] |= ~(logits.isfinite().all(1) & (True if finite is None else finite))
        promising = task.goal.met(logits, task.labels, task.targets) | self.setup.transfer
        if promising.any():
            self._consider(points[promising], self.active[promising])

    def _consider(self, points: Tensor, rows: Tensor) -> Tensor:
        """Keep the points that beat their example's best on the real model. Returns them as they were judged."""
        task, ledger = self.whole[rows], self.ledger
        usable = points.isfinite()
        points = self.setup.rule.confine(torch.where(usable, points, task.clean), task.clean)
        logits = self._verdict(points, self._draws("judge", rows), rows)
        finite, loss = logits.isfinite().all(1), task.goal.loss(logits, task.labels, task.targets)
        ledger["non_finite"][rows] |= ~(finite & usable.flatten(1).all(1))
        settled = ledger["found"][rows] & (task.goal.stops | (loss >= ledger["loss"][rows]))
        better = task.goal.met(logits, task.labels, task.targets) & finite & ~settled
        self._keep(rows, better, points)
        ledger["loss"][rows] = torch.where(better, loss, ledger["loss"][rows])
        ledger["found"][rows] |= better
        return points

    def _keep(self, rows: Tensor, where: Tensor, points: Tensor) -> None:
        ledger = self.ledger
        ledger["point"][rows] = torch.where(per_example(where, points), points, ledger["point"][rows])
        ledger["steps"][rows] = torch.where(where, self.step, ledger["steps"][rows])

    def _retire(self, leaving: Tensor) -> None:
        """Judge the last point of the examples that leave, and go on with the others."""
        if not leaving.any():
            return
        unsettled = leaving & ~(self.ledger["found"][self.active] & self.setup.goal.stops)
        if unsettled.any():
            rows = self.active[unsettled]
            last = self._consider(self.state["current"][unsettled], rows)
            self._keep(rows, ~self.ledger["found"][rows], last)
            if "stalled" in self.state:
                self.ledger["stalled"][rows] = self.state["stalled"][unsettled]
        self.state = {name: value[~leaving] for name, value in self.state.items()}
        self._activate(self.active[~leaving])

    def _conclude(self) -> AttackResult:
        """The final check. A randomised model gets a draw that the search has not seen."""
        rule, task, ledger = self.setup.rule, self.whole, self.ledger
        points = ledger["point"]
        logits = self._verdict(points, task.streams.branch("final"))
        success = task.goal.met(logits, task.labels, task.targets) & logits.isfinite().all(1)
        if rule.threat is not None:
            success &= rule.threat.allows(points, task.clean)
        columns = {
            "labels": task.labels,
            "targets": task.targets,
            "adversarial": points,
            "success": success,
            "clean_prediction": self.clean_logits.argmax(1),
            "clean_confidence": self.clean_logits.softmax(1).amax(1),
            "prediction": logits.argmax(1),
            "confidence": logits.softmax(1).amax(1),
            "stalled": ledger["stalled"] & ~success,
            **{name: ledger[name] for name in ("steps", "queries", "non_finite")},
        }
        sizes = {name: size.cpu() for name, size in rule.domain.sizes(points, task.clean).items()}
        return AttackResult(ids=self.ids, sizes=sizes, **{name: column.cpu() for name, column in columns.items()})
