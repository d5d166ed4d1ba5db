"""Which of a run's evaluated models to ship."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from skelbbc.evaluation.comparison import LEVEL, sign_test
from skelbbc.evaluation.records import Metrics


@dataclass(frozen=True)
class Candidate:
    """One model, evaluated on the same examples as the others."""

    name: str
    metrics: Metrics
    accuracy: Tensor  # each example's, in the worst case
    randomized: bool = False

    @property
    def clean(self) -> float:
        return self.metrics["clean_accuracy"]

    @property
    def certified(self) -> float | None:
        return self.metrics.get("certified_accuracy")

    @property
    def trusted(self) -> float | None:
        """The worst case if it is reliable, or else what is certified, if anything is."""
        return self.metrics["robust_accuracy"] if self.metrics["reliable"] else self.certified

    @property
    def is_robust(self) -> bool:
        """Whether it can be trusted to keep most of what it gets right, also when rare classes count as much."""
        balanced = 2 * self.metrics["balanced_robust_accuracy"] > self.metrics["balanced_accuracy"]
        return balanced and 2 * (self.trusted or 0) > self.clean


def is_clearly_above(higher: float, lower: float, count: int) -> bool:
    """Whether a sign test shows it for two accuracies on `count` examples, however those pair up."""
    wins, losses = round(count * min(higher, 1 - lower)), round(count * min(lower, 1 - higher))
    return wins > losses and sign_test(torch.tensor([1] * wins + [-1] * losses)) < LEVEL


def is_more_robust(model: Candidate, other: Candidate) -> bool:
    """Whether the sample shows it. An unreliable figure is too high, if anything, so it counts only for `other`."""
    if not model.metrics["reliable"]:
        return is_clearly_above(model.certified or 0, other.metrics["robust_accuracy"], model.metrics["count"])
    signs = (model.accuracy - other.accuracy).round()
    return bool(signs.sum() > 0) and sign_test(signs) < LEVEL


def _merit(model: Candidate) -> float:
    """A point of clean accuracy counts as much as a point in the worst case."""
    return model.clean + (model.trusted or 0)


def is_eligible(defense: Candidate) -> bool:
    return defense.trusted is not None and not defense.metrics.get("lost_classes")


def improves_on(defense: Candidate, victim: Candidate) -> bool:
    """If the victim's figure cannot be trusted, a robust model whose figure can is an improvement."""
    if victim.trusted is None:
        return defense.is_robust or is_more_robust(defense, victim)
    return is_more_robust(defense, victim) and is_ahead(defense, victim)


def is_ahead(defense: Candidate, victim: Candidate) -> bool:
    """Whether its figures are better, be that by chance."""
    return is_eligible(defense) and (defense.trusted or 0) > (victim.trusted or 0) and _merit(defense) > _merit(victim)


def best_defenses(defenses: Sequence[Candidate], victim: Candidate | None) -> list[Candidate]:
    """The best that improves on the victim, and those that the sample cannot tell from it. The one to ship is first.

    Among those, one that is mostly certified goes first, and then one that can be exported.
    """
    better = [each for each in defenses if is_eligible(each) and (victim is None or improves_on(each, victim))]
    if not better:
        return []
    better = [each for each in better if each.is_robust] or better
    best = max(better, key=_merit)
    close = [
        each
        for each in better
        if not is_more_robust(best, each) and not is_clearly_above(best.clean, each.clean, best.metrics["count"])
    ]
    return sorted(close, key=lambda each: (2 * (each.certified or 0) <= each.clean, each.randomized, -_merit(each)))
