"""The curve, the unseen threats and the metrics of each class are attacked as hard as the worst case."""

import bisect
from dataclasses import replace

import pytest
import torch
from helpers.small_task import DOMAIN, TEST, TRAIN, VAL, trained
from helpers.toys import linear, reach

import skelbbc
from skelbbc.attacks import Linf
from skelbbc.core.examples import TensorExamples
from skelbbc.core.models import Defense
from skelbbc.defenses import Purifier, PurifierSettings
from skelbbc.evaluation import Suite
from skelbbc.evaluation.classes import likelier_order, lost_classes
from skelbbc.image import ImageDomain

SUITE = Suite("short", steps=30, short=15, queries=5, eot=1, rivals=2)


def at(curve, budget):
    return curve["y"][bisect.bisect_right(curve["x"], budget) - 1]


@pytest.mark.slow
def test_no_point_of_the_purifiers_curve_lies_above_an_evaluation_at_that_budget():
    purifier = Purifier(trained(), DOMAIN, PurifierSettings(width=16, epochs=12)).fit(TRAIN)

    def metrics(eps, suite=SUITE):
        return skelbbc.evaluate(purifier, TEST, threat=Linf(eps), suite=suite, train=TRAIN, batch_size=100).metrics

    curve = metrics(0.01)["curves"]["budget"]

    budgets = [curve["x"][len(curve["x"]) * n // 6] for n in (1, 3, 5)]
    found = [metrics(eps, replace(SUITE, details=False))["robust_accuracy"] for eps in budgets]
    assert found[0] - found[-1] > 0.3
    for eps, accuracy in zip(budgets, found, strict=True):
        assert at(curve, eps) <= accuracy + 0.03 + 1e-9


class _Misleading(torch.autograd.Function):
    @staticmethod
    def forward(context, logits):
        return logits.clone()

    @staticmethod
    def backward(context, gradient):
        return -gradient


class Masked(Defense):
    """Only its part shows the way."""

    def forward(self, clips):
        return _Misleading.apply(self.inner(clips))

    def parts(self):
        return {"the inner model": self.inner}


@pytest.mark.slow
def test_every_metric_of_a_linear_model_is_exact_though_only_a_part_gives_its_gradient(domain, clips):
    model, eps = linear(4), 0.04
    masked = Masked(linear(4, seed=5))
    masked.inner = model
    logits, distances = model(clips).detach(), reach(model, clips, 1)
    labels = logits.argmax(1)
    examples, suite = TensorExamples(clips, labels), replace(SUITE, rivals=3, short=20, stress=True)

    metrics = skelbbc.evaluate(masked, examples, domain, threat=Linf(eps), suite=suite, val=examples, tpr=0.5).metrics

    for x, y in zip(*metrics["curves"]["budget"].values(), strict=True):
        assert (distances > x).double().mean() <= y + 1e-9 <= (distances > x / 1.03).double().mean() + 2e-9
    unseen = {row["name"]: row["accuracy"] for row in metrics["unseen"]}
    frames = torch.zeros_like(clips).index_fill(2, torch.tensor([3]), 1) * (clips != 0)
    assert 0 < unseen["double"] == (distances > 2 * eps).double().mean()
    assert unseen["frames"] == (reach(model, clips, 1, frames) > 4 * eps).double().mean() < 1
    assert unseen["l2"] <= (reach(model, clips, 2) > 0.18).double().mean() < 1

    # The most confident error is at least as confident as the corner of the box that favours a class over the label.
    weights = model[1].weight.detach()
    corners = (
        clips.flatten(1)[:, None] + eps * (weights - weights[labels, None]).sign() * (clips != 0).flatten(1)[:, None]
    )
    there = (corners @ weights.T).softmax(2)
    taken = (there.argmax(2) == torch.arange(4)) & (labels[:, None] != torch.arange(4))
    accepted = (taken & (there.amax(2) >= metrics["rejection"]["threshold"])).any(1)
    assert accepted.any() and metrics["rejection"]["fpr"] >= accepted.sum() / (distances < eps).sum() - 1e-6
    assert taken.sum() > (distances < eps).sum()
    for number, row in enumerate(metrics["per_class"]):
        assert row["robust_false_alarms"] >= taken[labels != number, number].double().mean()


@pytest.mark.slow
def test_a_confident_error_near_the_clean_example_is_found_though_all_further_ones_are_unsure():
    class Calibrated(torch.nn.Module):
        def forward(self, images):
            way = (images.mean((1, 2, 3)) - 0.5) / 0.1  # as a fraction of the budget
            lead = torch.where(way.abs() > 0.2, 0.05, 6 * (-((way - 0.1) / 0.04).square()).exp() - 3)
            return torch.stack([0 * lead, lead + 0.2 * (way.abs() <= 0.2)], 1)

    images = TensorExamples(torch.full((4, 3, 16, 16), 0.5), torch.zeros(4).long())
    suite = replace(SUITE, details=False)

    metrics = skelbbc.evaluate(Calibrated(), images, ImageDomain(), threat=Linf(0.1), suite=suite, val=images).metrics

    assert metrics["rejection"]["robust_error"] == 1


@pytest.mark.slow
def test_a_defence_that_has_lost_a_class_is_named():
    class NeverLast(Defense):
        def forward(self, clips):
            return self.victim(clips) - torch.tensor([0, 0, 100])

    options = {"suite": Suite("s", 1, 1, 1, 1, details=False), "classes": ["a", "b", "fall"], "val": VAL}
    assert skelbbc.evaluate(NeverLast(trained()), TEST, DOMAIN, **options).metrics["lost_classes"] == ["fall"]
    assert lost_classes([50, 0], [50, 1], ["ok", "fall"]) == ["fall"]
    assert lost_classes([0, 2, 9], [1, 2, 0], "abc") == []


@pytest.mark.parametrize("seed", range(20))
def test_another_order_of_classes_is_found_when_it_explains_the_errors_and_only_then(seed):
    torch.manual_seed(seed)
    names, labels = [str(n) for n in range(12)], torch.arange(96) % 12
    meant = torch.where(torch.rand(96) < 0.75, labels, torch.randint(12, (96,)))
    as_text = torch.tensor([sorted(names).index(name) for name in names])

    assert likelier_order(as_text[meant], labels, names) == sorted(names)
    assert likelier_order(11 - labels, labels, names) == names[::-1]
    assert likelier_order(1 - labels % 2, labels % 2, ["fall", "ok"]) == ["ok", "fall"]
    for useless in (meant, torch.randint(12, (96,)), torch.full((96,), seed % 12)):
        assert likelier_order(useless, labels, names) is None
