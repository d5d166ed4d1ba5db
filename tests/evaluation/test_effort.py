"""Dropping and sampling save passes, change no verdict on an honest model, and give way to full effort on others."""

from dataclasses import replace

import pytest
import torch
from helpers.small_task import DOMAIN, TEST, TRAIN, alarms, split, trained
from helpers.toys import Wrapped, linear, reach
from torch import nn

import skelbbc
from skelbbc.attacks import L1, PGD, Linf, ResultFolder
from skelbbc.core.black_box import BlackBox
from skelbbc.core.examples import TensorExamples
from skelbbc.evaluation import SUITES, Suite
from skelbbc.evaluation.effort import fixed_sample
from skelbbc.evaluation.worst_case import Storage
from skelbbc.viz.tables.evaluation import notes

FULL = Suite("full", steps=20, short=20, queries=40, eot=2, rivals=2, details=False)
SAVING = replace(FULL, sample=12, audit=4)
pytestmark = pytest.mark.slow


def evaluate(model, examples, suite, domain=DOMAIN, **options):
    return skelbbc.evaluation.evaluate(model, examples, domain, suite=suite, batch_size=100, **options)


def test_the_standard_suite_breaks_what_the_thorough_one_does_in_far_fewer_passes():
    examples, model = split(400, 4), trained(True)
    suites = [replace(SUITES[name], details=False, queries=100) for name in ("standard", "thorough")]

    standard, thorough = (evaluate(model, examples, suite, train=TRAIN, threat=Linf(0.005)) for suite in suites)

    effort = standard.metrics["effort"]
    assert (standard.accuracy <= thorough.accuracy).all() and 0.5 < thorough.accuracy.mean() < 0.95
    assert (effort["sample"], effort["audited"], effort["full_effort"]) == (48, 16, None)
    assert 5 * effort["passes"] < thorough.metrics["effort"]["passes"]
    assert alarms(standard.metrics) == {}
    said = " ".join(notes({"models": {"m": standard.metrics}}))
    assert "sample of 48" in said and f"{effort['dropped']} clips" in said and "random 16" in said


def test_what_is_measured_on_the_sample_is_exact_for_a_linear_model(domain):
    model, eps = linear(3), 0.04
    clips = torch.randn(60, 2, 6, 5, 3)
    examples, distances = TensorExamples(clips, model(clips).argmax(1)), reach(model, clips, 1)
    sample, suite = fixed_sample(examples, 20), replace(SAVING, sample=20, short=50, details=True, stress=True)

    found = evaluate(model, examples, suite, domain, threat=Linf(eps))

    metrics, robust = found.metrics, distances > eps
    assert torch.equal(found.accuracy, robust.double()) and metrics["effort"]["dropped"] > 10
    unseen = {row["name"]: row for row in metrics["unseen"]}
    assert {row["count"] for row in unseen.values()} == {20}
    assert 0 < unseen["double"]["accuracy"] == (distances[sample] > 2 * eps).double().mean()
    assert unseen["l2"]["accuracy"] == (reach(model, clips, 2)[sample] > domain.threat("l2").eps).double().mean()

    def expected(budget):
        """Each of the two groups of the sample stands for its group of the whole."""
        return sum(
            float(group.double().mean() * (distances[sample & group] > budget).double().mean())
            for group in (robust, ~robust)
        )

    assert expected(eps) == pytest.approx(metrics["robust_accuracy"])
    for x, y in zip(*metrics["curves"]["budget"].values(), strict=True):
        assert expected(x) - 1e-9 <= y <= expected(x / 1.03) + 1e-9
    taken = [row["robust_false_alarms"] for row in metrics["per_class"]]
    thorough = evaluate(model, examples, replace(suite, audit=0, stress=False), domain, threat=Linf(eps)).metrics
    assert taken == [row["robust_false_alarms"] for row in thorough["per_class"]]


def test_the_sample_keeps_the_classes_proportions_in_any_order_and_grows_with_the_test_set():
    labels = (torch.arange(500) % 10 == 0).long()
    examples = TensorExamples(torch.zeros(500, 1), labels)
    shuffled = examples.subset(torch.randperm(500).numpy())
    sample = fixed_sample(examples, 60)

    assert labels[sample].bincount().tolist() == [54, 6]
    assert set(examples.ids[sample]) == set(shuffled.ids[fixed_sample(shuffled, 60)])
    assert [int(fixed_sample(examples, least).sum()) for least in (20, 900, None)] == [50, 500, 500]


def with_a_pit(model, marked, sign):
    """Smooth, and honest about its gradient: the marked clips are lost where one coordinate has moved by over 4 mm,
    which lies on no line between classes, and which nothing points to. `sign` gives the direction for each clip."""
    clean, labels = TEST.inputs[marked], TEST.labels[marked]

    def forward(x):
        gaps = (x[:, None] - clean).abs().flatten(2).amax(2)
        nearest = gaps.argmin(1)
        moved = sign[marked][nearest] * (x - clean[nearest])[:, 0, 0, 0, 0]
        lost = (gaps.amin(1) < 0.00501) & (moved > 0.004) & ((x - clean[nearest]).abs().flatten(1).median(1)[0] > 0.002)
        return model(x) - 100 * lost[:, None] * torch.eye(3)[labels[nearest]]

    return Wrapped(forward)


def against_the_gradient():
    """For each clip, the direction of its first coordinate that raises its lead over both other classes, or 0."""
    clips = TEST.inputs.clone().requires_grad_()
    logits = trained(True)(clips)
    leads = [logits.gather(1, TEST.labels[:, None]) - logits.gather(1, (TEST.labels[:, None] + k) % 3) for k in (1, 2)]
    first, second = (torch.autograd.grad(lead.sum(), clips, retain_graph=True)[0][:, 0, 0, 0, 0] for lead in leads)
    return (first.sign() + second.sign()) / 2


def test_a_broken_example_in_the_audit_or_the_sample_switches_the_dropping_off():
    model = with_a_pit(trained(True), torch.ones(100).bool(), against_the_gradient())

    saving, full = (evaluate(model, TEST, suite, threat=Linf(0.005)) for suite in (SAVING, FULL))

    effort = saving.metrics["effort"]
    assert "screening had dropped" in effort["full_effort"] and (effort["dropped"], effort["checked"]) == (0, 100)
    assert (saving.accuracy <= full.accuracy).all()
    assert full.accuracy.mean() < evaluate(trained(True), TEST, SAVING, threat=Linf(0.005)).accuracy.mean() - 0.2
    assert "full effort" in " ".join(notes({"models": {"m": saving.metrics}}))


def test_a_stored_adversarial_example_of_a_dropped_clip_switches_it_off_too(tmp_path):
    honest, threat, sign = trained(True), Linf(0.005), against_the_gradient()
    logits = honest(TEST.inputs).detach()
    lead = logits.gather(1, TEST.labels[:, None])[:, 0] - logits.topk(2).values[:, 1]
    row = int((lead * sign.abs() * ~fixed_sample(TEST, 12)).argmax())
    model = with_a_pit(honest, torch.arange(100) == row, sign)
    before = evaluate(model, TEST, replace(SAVING, audit=1), threat=threat)

    result = PGD(DOMAIN, threat=threat, steps=1)(model, TEST.subset([row]))
    result.adversarial[:] = TEST.inputs[row] + 0.0045 * sign[row]
    result.prediction[:] = model(result.adversarial).argmax(1)
    (stored := ResultFolder(tmp_path / "stored")).add(result)
    stored.finish({"attack": {"name": "pgd"}})
    after = evaluate(model, TEST, replace(SAVING, audit=1), threat=threat, storage=Storage(tmp_path, earlier=[stored]))

    assert (before.metrics["effort"]["full_effort"], before.accuracy[row]) == (None, 1)
    assert "broke 1 of" in after.metrics["effort"]["full_effort"] and after.accuracy[row] == 0


@pytest.mark.parametrize(
    ("trick", "check"),
    [(lambda z: 1000 * z, "dead gradients"), (lambda z: z.softmax(1), "output"), (lambda z: 0 * z + 1, "dead")],
)
def test_an_alarm_means_full_effort(trick, check):
    metrics = evaluate(Wrapped(lambda x: trick(trained()(x))), TEST, SAVING).metrics
    assert check in metrics["effort"]["full_effort"] and metrics["effort"]["dropped"] == 0
    assert "screening" not in {row["name"] for row in metrics["attacks"]}


def test_an_alarm_that_only_the_attacks_raise_means_full_effort_too():
    retrained = evaluate(trained(), TEST, replace(SAVING, steps=1), threat=Linf(0.02)).metrics
    assert "converged" in retrained["effort"]["full_effort"] and retrained["effort"]["checked"] == 100


def test_nothing_is_dropped_from_the_worst_case_in_a_sparse_norm():
    effort = evaluate(trained(True), TEST, SAVING, threat=L1(0.02)).metrics["effort"]
    assert (effort["dropped"], effort["full_effort"]) == (0, None)


def test_a_model_of_labels_alone_is_also_attacked_through_a_substitute():
    model, threat, suite = trained(), Linf(0.03), replace(FULL, short=10, queries=5)
    labels_only = BlackBox(lambda clips: 10.0 * nn.functional.one_hot(model(torch.as_tensor(clips)).argmax(1), 3))

    found, known = (evaluate(each, TEST.limit(30), suite, train=TRAIN, threat=threat) for each in (labels_only, model))

    rows = {row["name"]: row for row in found.metrics["attacks"]}
    assert rows["substitute"]["broken"] > 2 and not found.metrics["reliable"]
    assert (found.accuracy >= known.accuracy).all()
    assert "substitute" not in {row["name"] for row in known.metrics["attacks"]}
