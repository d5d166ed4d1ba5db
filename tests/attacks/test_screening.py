"""The screening attack against a linear model's closed form, and the engine's refilling of batches."""

from dataclasses import replace

import pytest
import torch
from helpers.toys import Wrapped, linear, reach

from skelbbc.attacks import L2, AttackResult, Linf
from skelbbc.attacks.per_example_apgd import WithBudgets, WithMetadata
from skelbbc.attacks.screening import WARM_START, ScreeningPGD, progress
from skelbbc.core.checkpoint import Checkpoint
from skelbbc.core.examples import TensorExamples


@pytest.mark.parametrize(("threat", "dual"), [(Linf(0.05), 1), (L2(0.3), 2)])
def test_it_breaks_exactly_the_examples_within_reach_and_spends_little_on_far_ones(domain, clips, threat, dual):
    model = linear(4)
    labels, distances = model(clips).argmax(1), reach(model, clips, dual)
    attack = ScreeningPGD(domain, threat=threat, rivals=3)

    result = attack(model, clips, labels)
    far = replace(attack, threat=replace(threat, eps=float(distances.min()) / 10))(model, clips, labels)

    assert 0 < result.success.sum() < len(clips)
    assert torch.equal(result.success, distances < threat.eps)
    held = ~result.success
    lost = progress(model(result.adversarial), model(clips), labels)
    torch.testing.assert_close(lost[held], (threat.eps / distances)[held].float(), atol=0.05, rtol=0)
    assert far.queries.tolist() == [2 * 4] * len(clips)


def test_no_scaling_of_the_logits_changes_its_effort(domain, clips):
    model, attack = linear(2), ScreeningPGD(domain, threat=Linf(0.03), rivals=1)
    labels = model(clips).argmax(1)
    plain, scaled = (attack(Wrapped(lambda x, k=k: k * model(x)), clips, labels).queries for k in (1, 1024))
    assert torch.equal(plain, scaled) and len(plain.unique()) > 2


def test_batches_stay_full_and_the_result_is_that_of_one_large_batch(domain, clips):
    model, sizes = linear(4), []

    def counting(points):
        sizes.append((points.requires_grad, len(points)))
        return model(points)

    attack, labels = ScreeningPGD(domain, threat=Linf(0.03), rivals=3), model(clips).argmax(1)
    whole, refilled = attack(model, clips, labels), attack(Wrapped(counting), clips, labels, batch_size=4)

    for column in ("success", "queries", "steps", "adversarial"):
        torch.testing.assert_close(getattr(refilled, column), getattr(whole, column))
    passes = [size for gradient, size in sizes if gradient]
    assert max(size for _, size in sizes) == 4
    assert passes == sorted(passes, reverse=True) and len(whole.queries.unique()) > 4


def test_a_refilled_search_resumes_where_it_stopped(domain, clips, tmp_path, monkeypatch):
    model, calls = linear(4), []
    attack, examples = ScreeningPGD(domain, threat=Linf(0.03), rivals=3), TensorExamples(clips, model(clips).argmax(1))
    monkeypatch.setattr(Checkpoint, "offer", lambda self, snapshot: self.save(snapshot()))

    def run(stop):
        def forward(points):
            calls.append(points.requires_grad)
            if sum(calls) == stop:
                raise ZeroDivisionError
            return model(points)

        calls.clear()
        attack.stream(Wrapped(forward), examples, (parts := []).append, batch_size=4, checkpoint=tmp_path / "saved.pt")
        return AttackResult.join(parts), sum(calls)

    whole, passes = run(-1)
    with pytest.raises(ZeroDivisionError):
        run(20)
    resumed, rest = run(-1)

    assert rest == passes - 19
    assert torch.equal(resumed.adversarial, whole.adversarial) and torch.equal(resumed.steps, whole.steps)


def test_each_example_keeps_to_its_own_budget_and_a_warm_start_is_its_second_query(domain, clips):
    model, attack = linear(2), ScreeningPGD(domain, threat=Linf(1.0))
    examples, distances = TensorExamples(clips, model(clips).argmax(1)), reach(model, clips, 1)
    enough = torch.arange(len(clips)) % 2 == 0
    budgeted = WithBudgets(examples, distances * torch.where(enough, 1.02, 0.98))
    cold = attack(model, budgeted)
    assert torch.equal(cold.success, enough)

    no_gradient = Wrapped(lambda x: model(x.detach() + 0 * x))
    warm = attack(no_gradient, WithMetadata(budgeted, WARM_START, 3 * (cold.adversarial - clips)))
    assert torch.equal(warm.success, enough) and (warm.queries[enough] == 2).all()
    assert attack(no_gradient, budgeted).stalled.all()
