"""The bracket, on a linear model whose exact certificate is known."""

import pytest
import torch
from helpers.toys import linear, reach
from torch import nn

import skelbbc
from skelbbc.attacks import L2, Linf
from skelbbc.core.examples import TensorExamples
from skelbbc.evaluation import Suite, verdict
from skelbbc.evaluation.bracket import BrokenCertificate
from skelbbc.viz.tables.evaluation import render_table

pytestmark = pytest.mark.slow
EPS = 0.03
SUITES = [Suite("s", 10, 10, 10, 1, rivals=2, details=False, **more) for more in ({}, {"sample": 8, "audit": 4})]


class Proving(nn.Module):
    """It claims `claim` times the true radius. With `hidden`, no attack gets its gradient."""

    def __init__(self, claim, hidden=False):
        super().__init__()
        self.inner, self.claim, self.hidden = linear(3), claim, hidden

    def forward(self, clips):
        return torch.from_numpy(self.inner(clips).detach().numpy()) if self.hidden else self.inner(clips)

    def covers(self, threat):
        return threat.norm == "linf"

    def certified_radius(self, clips, threat, threshold=None):
        return self.claim * reach(self.inner, clips, 1).double()

    def certified(self, clips, threat, threshold=None):
        return self.certified_radius(clips, threat) >= threat.eps


@pytest.fixture
def examples():
    model = linear(3)
    clips = torch.randn(80, 2, 6, 5, 3)
    labels = model(clips).argmax(1)
    return TensorExamples(clips, torch.where(torch.arange(80) < 5, (labels + 1) % 3, labels))


def within(examples, eps):
    return int((reach(linear(3), examples.inputs, 1) >= eps)[5:].sum())


@pytest.mark.parametrize("suite", SUITES)
def test_the_bracket_holds_the_truth_and_only_a_sample_of_the_certified_is_attacked(domain, examples, suite):
    found = skelbbc.evaluation.evaluate(Proving(0.8), examples, domain, threat=Linf(EPS), suite=suite)

    metrics, certified = found.metrics, within(examples, EPS / 0.8)
    assert metrics["certified_accuracy"] == certified / 80 < metrics["robust_accuracy"] == within(examples, EPS) / 80
    assert sum(row["certified_recall"] * row["count"] for row in metrics["per_class"]) == pytest.approx(certified)
    assert metrics["certificates_checked"] == 16 < certified
    assert 16 < metrics["attacks"][0]["attacked"] <= 75 - certified + 16
    document = {"models": {"m": metrics}, "threat": {"text": "t", "norm": "linf", "eps": EPS}, "suite": "s"}
    assert f"{certified / 80:.1%}" in render_table(document, "markdown") and "certified" in repr(found)
    assert "certified_accuracy" in render_table(document, "csv")


@pytest.mark.parametrize("suite", SUITES)
def test_a_broken_certificate_is_an_error(domain, examples, suite):
    with pytest.raises(BrokenCertificate, match=r"unsound.*such as '\d+' by APGD"):
        skelbbc.evaluation.evaluate(Proving(5), examples, domain, threat=Linf(EPS), suite=suite)


def test_the_lower_end_needs_no_gradients_and_passes_a_gate_that_the_upper_end_cannot(domain, examples):
    metrics = skelbbc.evaluation.evaluate(
        Proving(0.8, True), examples, domain, threat=Linf(EPS), suite=SUITES[1]
    ).metrics

    lower = within(examples, EPS / 0.8) / 80
    assert metrics["certified_accuracy"] == lower < metrics["robust_accuracy"] and not metrics["reliable"]
    gates = verdict.check_gates([(None, lower), (None, lower + 0.01)], {"m": metrics})
    assert [gate["passed"] for gate in gates] == [True, False]


def test_a_threat_that_the_certificate_does_not_cover_has_no_lower_end(domain, examples):
    metrics = skelbbc.evaluation.evaluate(Proving(1), examples, domain, threat=L2(0.2), suite=SUITES[0]).metrics
    assert "certified_accuracy" not in metrics and metrics["attacks"][0]["attacked"] == 75
