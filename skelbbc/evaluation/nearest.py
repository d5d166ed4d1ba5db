"""Each example's nearest adversarial example, for the curve of accuracy against budget."""

from dataclasses import replace

import torch
from torch import Tensor

from skelbbc.attacks import APGD
from skelbbc.attacks.per_example_apgd import IndividualAPGD
from skelbbc.evaluation.runner import SuiteRunner

FARTHEST = 10  # times the budget, at which the curve ends
_NEAREST = 0.02  # times the budget: what is broken within this is searched no further
_ROUNDS, _UNSETTLED = 12, 0.005  # it ends after so many rounds, or with this fraction of the examples left


def find_nearest(runner: SuiteRunner) -> Tensor:
    """Attack each example of the sample in full just below its nearest adversarial example, until it withstands that.

    The nearest distances go into the worst case's `distance`. Gives the budget that each example withstood.
    """
    with runner.worst_case.stage("Accuracy against budget"):
        return _narrow(runner)


def _narrow(runner: SuiteRunner) -> Tensor:
    """The steps down grow for as long as an example is broken, and then the gap is halved."""
    worst_case, eps = runner.worst_case, runner.worst_case.threat.eps
    withstood = worst_case.robust.double() * eps
    if "fmn" not in runner.outcomes:
        return withstood
    resolution = 0.1 if worst_case.evaluated.randomized else runner.suite.resolution
    top, steps = FARTHEST * eps, torch.full_like(withstood, resolution)
    widest = replace(worst_case.threat, eps=top)
    for _ in range(_ROUNDS):
        nearest = worst_case.distance.clone()
        withstood = torch.where(withstood < nearest, withstood, 0)
        unsettled = (withstood < top) & (withstood < nearest * (1 - 1.01 * resolution)) & (nearest > _NEAREST * eps)
        unsettled &= worst_case.sample
        if unsettled[worst_case.sample].double().mean() <= _UNSETTLED:
            break
        below = torch.maximum(nearest * torch.exp(-steps), (withstood * nearest).sqrt())
        fractions = (torch.where(nearest > top, top, below) / top).round(decimals=5)  # as they are part of a key
        budgets = top * fractions
        for title, attack, surrogate in runner.in_full(widest):
            left = unsettled & (worst_case.distance > budgets * 1.001)
            title += ", near the nearest adversarial examples"
            each = IndividualAPGD.like(attack) if isinstance(attack, APGD) else attack
            runner.run("nearest", title, each, left, surrogate=surrogate, fractions=fractions, warm=budgets)
        held = unsettled & (worst_case.distance > budgets * 1.001)
        withstood, steps = torch.where(held, budgets, withstood), torch.where(held | (nearest > top), steps, 3 * steps)
    return withstood
