"""The worst case taken apart: by class, and against the attacker's budget, steps and queries."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from skelbbc.core.models import predict
from skelbbc.evaluation.classes import likelier_order, lost_classes, recognised
from skelbbc.evaluation.nearest import FARTHEST
from skelbbc.evaluation.records import ClassMetrics, ClassRow, ClassWarnings, Curve, Curves
from skelbbc.evaluation.runner import SuiteRunner
from skelbbc.evaluation.summary import fraction, mean_accuracy
from skelbbc.evaluation.worst_case import Outcome, WorstCase

_POINTS = 200  # in a curve, at most


def by_class(runner: SuiteRunner, classes: Sequence[str], threshold: float | None) -> ClassMetrics:
    worst_case, labels = runner.worst_case, runner.worst_case.examples.labels
    rows: list[ClassRow] = []
    for number, name in enumerate(classes):
        members = labels == number
        robust = mean_accuracy(worst_case.accuracy[members])
        rows.append(
            {
                "class": name,
                "count": robust["count"],
                "recall": fraction(worst_case.clean.accuracy[members]),
                "robust_recall": robust["accuracy"],
                "robust_interval": robust["interval"],
                "false_alarms": fraction(worst_case.clean.prediction[~members] == number),
                "robust_false_alarms": fraction(worst_case.reached[~members, number]) if runner.suite.details else None,
                "rejected": None if threshold is None else fraction(worst_case.clean.score[members] < threshold),
            }
        )
        if worst_case.certified:
            rows[-1]["certified_recall"] = fraction(worst_case.proved[members])
    seen = [row for row in rows if row["count"]]
    pairs, counts = (labels * len(classes) + worst_case.prediction)[worst_case.fooled].unique(return_counts=True)
    return {
        "balanced_accuracy": sum(row["recall"] or 0 for row in seen) / len(seen),
        "balanced_robust_accuracy": sum(row["robust_recall"] or 0 for row in seen) / len(seen),
        "per_class": rows,
        "confusion": [
            {"from": classes[pair // len(classes)], "to": classes[pair % len(classes)], "count": count}
            for pair, count in sorted(zip(pairs.tolist(), counts.tolist(), strict=True), key=lambda each: -each[1])
        ],
    }


def class_warnings(worst_case: WorstCase, victim: nn.Module | None, classes: Sequence[str]) -> ClassWarnings:
    """The classes that a defence has lost, and another order of a victim's classes if that explains its errors."""
    predictions, labels = worst_case.clean.prediction, worst_case.examples.labels
    if victim is None:
        fits = len(classes) == worst_case.evaluated.classes
        return {"lost_classes": [], "class_order": likelier_order(predictions, labels, classes) if fits else None}
    before = predict(victim, worst_case.examples, worst_case.evaluated.batch_size).argmax(1)
    now, then = (recognised(each, labels, len(classes)) for each in (predictions, before))
    return {"lost_classes": lost_classes(now, then, classes), "class_order": None}


def survival(costs: Tensor, end: float, weights: Tensor | None = None) -> Curve:
    """The weighted fraction of examples whose cost to break is above x, as steps from 0 to `end`."""
    weights = torch.ones_like(costs).double() if weights is None else weights.double()
    ordered, order = costs[weights > 0].double().sort()
    passed = torch.cat([weights.new_zeros(1), weights[weights > 0][order].cumsum(0)])
    drops = ordered[(ordered > 0) & (ordered < end)].unique()
    drops = drops[torch.linspace(0, len(drops) - 1, min(len(drops), _POINTS)).round().long()]
    x = torch.cat([drops.new_zeros(1), drops, drops.new_tensor([end])])
    return {"x": x.tolist(), "y": (1 - passed[torch.searchsorted(ordered, x, right=True)] / passed[-1]).tolist()}


def _weights(measured: Tensor, groups: Tensor) -> Tensor:
    """Each `measured` example stands for an equal part of its group. A group with none stands for itself."""
    sizes, seen = groups.bincount()[groups], groups.bincount(measured.double())[groups]
    return torch.where(seen > 0, measured * sizes / seen, 1)


def curves(runner: SuiteRunner) -> Curves:
    worst_case, outcomes, found = runner.worst_case, runner.outcomes, Curves()

    def costs(outcome: Outcome, counted: Tensor) -> Tensor:
        cost = torch.where(outcome.accuracy < 0.5, counted.clamp(min=1).double(), torch.inf)
        return torch.where(worst_case.clean.accuracy < 0.5, 0, cost)

    if "fmn" in outcomes and runner.suite.details:
        # Weighted so that the sample's curve meets the whole's accuracies when clean and at the budget.
        distance, eps = worst_case.distance, worst_case.threat.eps
        weights = _weights(worst_case.sample, (distance > 0).long() + (distance > eps))
        farthest = float(distance[weights > 0].nan_to_num(posinf=0).max())
        found["budget"] = survival(distance, min(max(farthest, eps), FARTHEST * eps), weights)
    if first := outcomes.get("apgd"):
        found["iterations"] = survival(costs(first, first.steps), runner.suite.steps)
    if runner.suite.rivals or not runner.surrogates:
        blind, weights = outcomes["gradient-free"], _weights(runner.checked, (worst_case.clean.accuracy < 0.5).long())
        found["queries"] = survival(costs(blind, blind.queries), runner.suite.queries, weights)
    return found
