"""What holds for every attack."""

import copy
from dataclasses import replace

import pytest
import torch
from helpers.attack_cases import BOX, make
from helpers.toys import Wrapped, assert_same, linear
from torch import nn

from skelbbc.attacks import ATTACKS, L0, L1, L2, Access, AttackResult, AuthorsCIASA, Linf, Target
from skelbbc.core.domain import Domain
from skelbbc.core.examples import TensorExamples
from skelbbc.motion import MotionRestriction
from skelbbc.motion.kinematics import bone_lengths

FOR_MOTION = [name for name in ATTACKS if name not in ("frame", "autoattack")]
NAMES = [*FOR_MOTION, "authors-ciasa"]
GENERIC = [
    name for name in FOR_MOTION if name not in ("smart", "ciasa", "basar", "bone-length", "tasar", "smooth-fgsm")
]
every = pytest.mark.parametrize("name", NAMES)


def references(model, shape=(2, 6, 5, 3)):
    others = torch.randn(30, *shape, generator=torch.Generator().manual_seed(5)).to(next(model.parameters()))
    return TensorExamples(others, model(others).argmax(1))


@every
@pytest.mark.parametrize("classes", [2, 3])
def test_results_are_valid_and_nothing_is_touched(domain, clips, name, classes):
    model = nn.Sequential(linear(classes), nn.BatchNorm1d(classes), nn.Dropout()).train()
    before, attack = copy.deepcopy(model).eval(), make(name, domain, classes)
    clips = domain.constrain(clips + torch.tensor([-0.5, 0, 3]), clips)
    model[1].running_mean = before[1].running_mean = model[0](clips).mean(0).detach()
    kept, labels = clips.clone(), before(clips).argmax(1)

    with torch.no_grad():
        result = attack(model, clips, labels, references=references(before))

    assert result.success.any()
    assert torch.equal(result.success, before(result.adversarial).argmax(1) != labels)
    assert all(values.isfinite().all() for values in (result.adversarial, *result.sizes.values()))
    assert attack.threat is None or (result.adversarial.double() - clips.double()).abs().max() <= BOX.eps
    assert not result.adversarial[clips == 0].any()
    assert torch.equal(clips, kept)
    assert model.training
    assert all(weight.grad is None for weight in model.parameters())
    torch.testing.assert_close(model.state_dict(), before.state_dict(), atol=0, rtol=0)


@pytest.mark.slow
@every
def test_results_are_the_same_at_any_batch_size_and_no_call_exceeds_it(domain, clips, name):
    model, clips, sizes = linear(3).double(), clips.double()[9:15], []
    watched = Wrapped(lambda clips: sizes.append(len(clips)) or model(clips))
    attack, labels, others = make(name, domain), model(clips).argmax(1), references(model)

    whole = attack(model, clips, labels, references=others)

    for size in (1, 4):
        assert_same(attack(watched, clips, labels, references=others, batch_size=size), whole, atol=1e-6, rtol=0)
        assert max(sizes) == size


@every
def test_examples_that_are_wrong_already_have_size_zero(domain, clips, name):
    model = linear(2)
    result = make(name, domain)(model, clips, model(clips).argmin(1), references=references(model))

    assert torch.equal(result.adversarial, clips)
    assert result.success.all()
    assert not result.queries.any()


@every
def test_queries_are_counted_and_limited(domain, clips, name):
    """The attack queries the folded form, and the engine checks on the model itself."""
    model, asked = linear(3), []
    model.folded = lambda: Wrapped(lambda clips: asked.append((len(clips), clips.requires_grad)) or linear(3)(clips))
    attack = make(name, domain, queries=7)

    result = attack(model, clips, model(clips).argmax(1), references=references(model))

    assert result.queries.sum() == sum(count for count, _ in asked)
    assert result.queries.max() == {"fgsm": 1, "ciasa": 6}.get(name, 7)
    assert any(with_gradient for _, with_gradient in asked) == (attack.access is Access.GRADIENTS)


@pytest.mark.parametrize("name", [name for name, kind in ATTACKS.items() if kind.access is Access.LABELS])
def test_a_label_only_attack_does_the_same_without_scores(domain, clips, name):
    model = linear(3)
    hard = Wrapped(lambda clips: nn.functional.one_hot(model(clips).argmax(1), 3).float())
    labels, attack = model(clips).argmax(1), make(name, domain)

    first, second = (attack(each, clips, labels, references=references(model)) for each in (model, hard))

    assert first.success.all()
    torch.testing.assert_close(first.adversarial, second.adversarial, atol=1e-3, rtol=0)


@every
def test_a_constant_model_is_reported_as_untested(domain, clips, name):
    constant = Wrapped(lambda clips: 0 * clips.flatten(1)[:, :2] + torch.tensor([1.0, 0]))
    result = make(name, domain, classes=2)(constant, clips[:3], torch.zeros(3).long(), references=references(linear(2)))

    assert not result.success.any()
    assert result.stalled.all()


@pytest.mark.parametrize("name", [name for name in NAMES if ATTACKS.get(name, AuthorsCIASA).access is Access.GRADIENTS])
def test_nan_gradients_are_counted(domain, clips, name):
    model = linear(3)
    fragile = Wrapped(lambda x: model(x) + (x[:, 1, 0] * x[:, 1, 0]).sum((1, 2)).sqrt()[:, None])

    result = make(name, domain)(fragile, clips, model(clips).argmax(1))

    assert result.adversarial.isfinite().all()
    assert result.non_finite.tolist() == [True] * 12 + [False] * 12


@every
def test_a_target_is_reached(domain, clips, name):
    model = linear(3)
    labels, attack = model(clips).argmax(1), make(name, domain, **{"loss": "margin"} if name == "apgd" else {})

    result = attack(model, clips, labels, goal=Target(1), references=references(model))

    assert result.success.any()
    assert torch.equal(result.success, (model(result.adversarial).argmax(1) == 1) & (labels != 1))


@pytest.mark.parametrize("name", [name for name in NAMES if name != "bone-length"])
def test_masks_and_the_bone_cap_hold(domain, clips, name):
    model, limits = linear(3), MotionRestriction(domain.skeleton, joints=(0, 2, 3), frames=(1, 2, 5), bone_cap=0.03)
    attack = make(name, domain, restriction=limits, queries=10)

    moved = attack(model, clips, model(clips).argmax(1), references=references(model)).adversarial

    changed = moved != clips
    assert changed.any()
    assert not changed[:, :, [0, 3, 4]].any()
    assert not changed[:, :, :, [1, 4]].any()
    before, after = bone_lengths(clips, domain.skeleton), bone_lengths(moved, domain.skeleton)
    assert ((after - before).abs() <= 0.03 * before + 1e-5).all()


@pytest.mark.parametrize("name", ["fgsm", "pgd", "apgd", "geometry", "random", "smart"])
@pytest.mark.parametrize(("threat", "order"), [(Linf(1e-4), torch.inf), (L2(1e-3), 2), (L1(1e-2), 1), (L0(3, 0.1), 0)])
def test_a_tiny_budget_holds_at_four_metres_in_every_norm(domain, clips, name, threat, order):
    model, far = linear(3), domain.constrain(clips + torch.tensor([-2.0, 0, 4]), clips)
    attack = make(name, domain, threat=threat, queries=4)

    result = attack(model, far, model(far).argmax(1), references=references(model))

    sizes = (result.adversarial.double() - far.double()).flatten(1).norm(order, dim=1)
    assert 0.3 * threat.eps < sizes.max() <= threat.eps * (1 + 1e-9)


class Pictures(Domain):
    """No more than the contract demands."""

    unit = 0.25
    check = distance = noise = augment = describe = lambda *_: None

    def constrain(self, moved, clean):
        return moved.clamp(0, 1)

    def sizes(self, moved, clean):
        return {}


@pytest.mark.parametrize("name", GENERIC)
def test_generic_attacks_need_only_the_domain_contract(name):
    pictures, model, domain = torch.rand(24, 3, 6, 10), linear(3), Pictures()
    centred = nn.Sequential(Wrapped(lambda x: x - 0.5), model)
    attack = make(name, domain, threat=domain.threat(eps="16/255"))

    result = attack(centred, pictures, centred(pictures).argmax(1), references=references(centred, (3, 6, 10)))

    assert result.success.any()
    assert (result.adversarial - pictures).abs().max() <= 16 / 255
    assert 0 <= result.adversarial.min() <= result.adversarial.max() <= 1


@every
def test_an_interrupted_attack_resumes_to_the_same_result(domain, clips, name, tmp_path, monkeypatch):
    monkeypatch.setenv("SKELBBC_CHECKPOINT_SECONDS", "0")
    model, calls, parts = linear(3), [], []
    attack = make(name, domain, **{"steps": 3} if name == "fgsm" else {})
    attack = replace(attack, threat=attack.threat and Linf(0.02), queries=20)
    examples, others = TensorExamples(clips[:6], model(clips[:6]).argmax(1)), references(model)

    def failing(clips):
        calls.append(1)
        if len(calls) == {"query-limited": 12, "fmn": 6, "apgd": 4, "simple": 4}.get(name, 3):
            raise KeyboardInterrupt
        return linear(3)(clips)

    expected = attack(model, examples.inputs, examples.labels, references=others)
    model.folded = lambda: Wrapped(failing)
    with pytest.raises(KeyboardInterrupt):
        attack.stream(model, examples, parts.append, references=others, checkpoint=tmp_path / "saved")
    assert (tmp_path / "saved").exists()
    attack.stream(model, examples, parts.append, references=others, checkpoint=tmp_path / "saved")

    assert_same(AttackResult.join(parts), expected, atol=0, rtol=0)


@pytest.mark.parametrize("error", [MemoryError(), torch.OutOfMemoryError("CUDA out of memory.")])
def test_the_batch_is_halved_when_memory_runs_out(domain, clips, error):
    model, clips = linear(3).double(), clips.double()

    def small(clips):
        if len(clips) > 5 and clips.requires_grad:
            raise error
        return model(clips)

    attack, labels = make("pgd", domain), model(clips).argmax(1)
    assert_same(attack(Wrapped(small), clips, labels), attack(model, clips, labels))
