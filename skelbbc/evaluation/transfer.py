"""How often examples that were crafted on a surrogate fool a target model."""

from collections.abc import Iterable
from typing import TypedDict

import torch

from skelbbc.attacks import AttackResult, FirstError
from skelbbc.attacks.blind import BlindTarget
from skelbbc.evaluation.records import Interval
from skelbbc.evaluation.summary import fraction, mean_accuracy


class TransferRates(TypedDict):
    """A rate is None if its count is 0."""

    success: float | None  # the fraction of `count` that the target model now gets wrong
    count: int  # the examples that it had right when they were clean
    interval: Interval | None  # Wilson's, at 95%
    published_success: float | None  # the same of `published_count`, so its clean errors count as successes
    published_count: int  # the examples that the surrogate had right
    stalled: int  # of `count`, those that withstood an attack which had no signal to follow
    non_finite: int  # the examples for which either model gave NaN or infinity


def transfer_rates(crafted: Iterable[AttackResult], target: BlindTarget) -> TransferRates:
    """Show the target model each part of an attack's results on its surrogate."""
    columns = []
    for part in crafted:
        shown = target.show(part, FirstError())
        columns.append(torch.stack([shown.success, shown.correct, part.correct, shown.stalled, shown.non_finite]))
    wrong, target_right, surrogate_right, stalled, non_finite = torch.cat(columns, 1)
    ours = mean_accuracy(wrong[target_right])
    return {
        "success": ours["accuracy"],
        "count": ours["count"],
        "interval": ours["interval"],
        "published_success": fraction(wrong[surrogate_right]),
        "published_count": int(surrogate_right.sum()),
        "stalled": int(stalled[target_right].sum()),
        "non_finite": int(non_finite.sum()),
    }
