"""The updates of the transfer attacks, and that a blind attack learns nothing from its target."""

import numpy as np
import pytest
import torch
from helpers.attack_cases import make, posterior
from helpers.toys import Wrapped, linear
from torch import nn

from skelbbc import DataError, ImageDomain, UsageError
from skelbbc.attacks import ATTACKS, MIFGSM, TASAR, Ensemble, SmoothFGSM, Target, blind_transfer
from skelbbc.core.examples import TensorExamples
from skelbbc.core.generators import PerExampleGenerator
from skelbbc.core.sghmc import SGHMC
from skelbbc.defenses import InputNoise, fit_head_posterior
from skelbbc.motion.autoregression import autoregression


def curved(seed=1):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Flatten(), nn.Linear(180, 16), nn.Tanh(), nn.Linear(16, 3))


def crafted(attack, surrogate, clips, labels):
    return blind_transfer(attack, surrogate, (clips, labels), surrogate=surrogate).adversarial


def rise(logits_of, points, labels, clean):
    """The cross-entropy's gradient, for those who are present."""
    points = points.detach().requires_grad_()
    loss = nn.functional.cross_entropy(logits_of(points), labels, reduction="sum")
    return torch.autograd.grad(loss, points)[0] * (clean != 0)


def over_magnitude(values):
    return values / values.abs().mean((1, 2, 3, 4), keepdim=True)


@pytest.mark.parametrize("name", [name for name in ATTACKS if name not in ("frame", "autoattack")])
def test_a_blind_target_sees_the_clean_clips_and_the_final_ones_and_changes_nothing(domain, clips, name):
    surrogate, other, seen = linear(3), linear(3, seed=2), []
    data, attack = (clips[8:16], surrogate(clips[8:16]).argmax(1)), make(name, domain, queries=12)
    references = clips, surrogate(clips).argmax(1)
    watched = Wrapped(lambda points: seen.append(points) or other(points))

    result = blind_transfer(attack, watched, data, surrogate=surrogate, references=references)

    assert not any(points.requires_grad for points in seen)
    assert torch.equal(torch.cat(seen), torch.cat([data[0], result.adversarial]))
    assert torch.equal(result.success, other(result.adversarial).argmax(1) != data[1])
    assert not torch.equal(result.adversarial, data[0])
    again = blind_transfer(attack, surrogate, data, surrogate=surrogate, references=references)
    assert torch.equal(again.adversarial, result.adversarial)


def test_a_blind_attack_goes_on_after_the_surrogate_is_fooled(domain, clips):
    model, attack = linear(2), MIFGSM(domain, eps=0.3, steps=10, stride=0.1)
    labels = model(clips).argmax(1)
    labels[0] = 1 - labels[0]  # wrong already, which the target may not be
    normal = (model[1].weight[0] - model[1].weight[1]).view(2, 6, 5, 3)
    corner = clips + 0.3 * normal.sign() * (2 * labels - 1).view(-1, 1, 1, 1, 1) * (clips != 0)

    result = blind_transfer(attack, model, (clips, labels), surrogate=model)

    assert attack(model, clips, labels).queries.median() < 5
    assert (result.queries == 10).all()
    torch.testing.assert_close(result.adversarial, corner, atol=1e-5, rtol=0)


def test_a_blind_attack_keeps_its_goal_and_takes_a_target_without_gradients(domain, clips):
    model = linear(3)
    weights, labels = model[1].weight.detach().numpy(), model(clips).argmax(1)

    def black_box(points):
        return np.asarray(points).reshape(len(points), -1) @ weights.T

    result = blind_transfer(MIFGSM(domain, eps=0.5), black_box, (clips, labels), surrogate=model, goal=Target(1))

    assert torch.equal(result.success, labels != 1)
    assert (model(result.adversarial).argmax(1) == 1).all()


def test_the_noise_of_a_randomised_target_does_not_pass_for_transfer(domain, clips):
    noisy = Ensemble([InputNoise(linear(3), domain, InputNoise.Settings(sigma="1m"))])
    labels = linear(3)(clips).argmax(1)

    result = blind_transfer(MIFGSM(domain, eps=0.0, steps=1), noisy, (clips, labels), surrogate=linear(3))

    assert 0 < result.correct.sum() < len(clips)
    assert not result.success[result.correct].any()


@pytest.mark.parametrize("settings", [{"momentum": 0}, {"momentum": 1}, {"momentum": 0.5, "mig": True}])
def test_mi_fgsm_takes_the_published_steps(domain, clips, settings):
    model, clips = curved().double(), clips.double()
    labels, point, velocity = model(clips).argmax(1), clips, 0
    for _ in range(5):
        fractions = [0.25, 0.5, 0.75, 1] if "mig" in settings else [1]
        gradient = sum(rise(model, fraction * point, labels, clips) for fraction in fractions)
        velocity = settings["momentum"] * velocity + over_magnitude(gradient)
        point = (point + 0.2 * velocity.sign()).clamp(clips - 0.5, clips + 0.5)

    attack = MIFGSM(domain, eps=0.5, steps=5, stride=0.4, loss="ce", mig_points=4, **settings)

    torch.testing.assert_close(crafted(attack, model, clips, labels), point)


def test_dim_transforms_what_the_surrogate_sees_but_not_the_example(domain, clips):
    model, seen = linear(3), []
    watched = Wrapped(lambda points: seen.append(points.detach()) or model(points))
    labels, attack = model(clips).argmax(1), MIFGSM(domain, eps=1e-3, steps=1, dim=True, dim_chance=0.5)

    moved = attack.perturb(watched, clips, labels, PerExampleGenerator.fresh(clips))

    assert 4 < (seen[0] != clips).flatten(1).any(1).sum() < 20
    assert not seen[0][:12, 1].any()
    assert (moved - clips).abs().max() == pytest.approx(1e-3 * attack.stride, rel=0.01)


def test_dim_shrinks_an_image_by_up_to_a_tenth_and_keeps_all_of_it():
    images = torch.ones(50, 1, 40, 60)
    areas = ImageDomain().diversify(images, PerExampleGenerator.fresh(images)).mean((1, 2, 3))
    assert 0.8 < areas.min() < 0.84 < 0.96 < areas.max() <= 1


def test_autoregressions_recover_their_coefficients_and_stop_at_absences():
    times = torch.arange(40.0).double()
    rates = 0.95 + 0.002 * times
    clips = torch.zeros(1, 2, 40, 1, 2).double()
    clips[0, 0, :, 0, 0], clips[0, 0, :, 0, 1] = rates.cumprod(0), (0.6 * times).sin()
    clips[0, 1, :20] = 3.0  # at rest, and then gone

    (a,), (b, c) = autoregression(clips, 1, 0.1), autoregression(clips, 2, 0.1)

    torch.testing.assert_close(a[0, 0, 1:, 0, 0], rates[1:], atol=1e-4, rtol=0)
    assert (b[0, 0, 2:, 0, 1] - 2 * np.cos(0.6)).abs().max() < 1e-3
    assert (c[0, 0, 2:, 0, 1] + 1).abs().max() < 1e-3
    assert ((b + c)[0, 1, 2:20] - 1).abs().max() < 1e-3
    assert not a[0, 1, 20:].any()
    assert not autoregression(clips[:, :, :2], 2, 0.1).any()


def test_tasar_takes_the_published_steps(domain, clips):
    model, clips, heads = curved().double(), clips.double(), posterior(3, deviation=0.3)
    labels, point, summed = model(clips).argmax(1), clips, 0
    (a,), (b, c) = (autoregression(clips, order, 0.1) for order in (1, 2))
    for step in range(3):
        bayesian = sum(
            rise(lambda x, n=n, step=step: heads.drawn_logits(model(x), 2, 1.5, step)[n], point, labels, clips)
            for n in range(4)
        )
        plain = rise(lambda x: heads.mean_logits(model(x)).mean(0), point, labels, clips)
        passed = plain.clone()
        for t in range(5):
            passed[:, :, t] += a[:, :, t + 1] * plain[:, :, t + 1]
        for t in range(4):
            passed[:, :, t] += (a[:, :, t + 1] * b[:, :, t + 2] + c[:, :, t + 2]) * plain[:, :, t + 2]
        summed = summed + passed
        up = 0.8 * over_magnitude(bayesian) + 0.2 * over_magnitude(summed)
        point = (point + 0.1 * up).clamp(clips - 0.5, clips + 0.5)

    attack = TASAR(domain, eps=0.5, steps=3, stride=0.2, draws=2, posterior=heads)

    torch.testing.assert_close(crafted(attack, model, clips, labels), point)


def test_tasar_refuses_to_run_without_its_heads_or_with_another_models(domain, clips):
    labels = linear(3)(clips).argmax(1)
    with pytest.raises(UsageError, match="fit_head_posterior"):
        TASAR(domain)(linear(3), clips, labels)
    with pytest.raises(DataError, match="fitted on 4 classes"):
        TASAR(domain, posterior=posterior(4))(linear(3), clips, labels)


def test_the_posterior_has_the_moments_of_the_samplers_later_steps(domain, clips, monkeypatch):
    visited, step = [], SGHMC.step
    monkeypatch.setattr(SGHMC, "step", lambda it: visited.append(it.param_groups[0]["params"][0].clone()) or step(it))
    model = linear(3)

    heads = fit_head_posterior(model, domain, TensorExamples(clips, model(clips).argmax(1)), heads=2, iterations=4)

    later = torch.stack(visited[len(visited) // 2 :]).detach()
    torch.testing.assert_close(heads.weights()["mean.first"], later.mean(0))
    torch.testing.assert_close(heads.weights()["deviation.first"], later.std(0, correction=0))
    first, second = (heads.drawn_logits(model(clips), 5, 1.5, key) for key in (0, 1))
    assert first.shape == (10, 24, 3)
    assert not torch.allclose(first, second)


def test_smoothing_reaches_the_frames_that_a_surrogate_skips(domain, clips):
    every_third = Wrapped(lambda points: points[:, :, ::3].sum((1, 2, 3, 4))[:, None] * torch.tensor([1.0, 0]))
    labels = torch.zeros(24).long()

    plain = crafted(MIFGSM(domain, eps=0.1), every_third, clips, labels) - clips
    smooth = crafted(SmoothFGSM(domain, eps=0.1, window=0.9, dim=False), every_third, clips, labels) - clips

    assert not plain[:, :, 1].any()
    torch.testing.assert_close(smooth, -0.1 * (clips != 0), atol=1e-5, rtol=0)


def test_smoothing_reaches_the_neighbours_of_a_joint_and_no_other(domain, clips):
    joint_c = Wrapped(lambda points: points[:, :, :, 2].sum((1, 2, 3))[:, None] * torch.tensor([1.0, 0]))

    change = crafted(SmoothFGSM(domain, eps=0.1, dim=False), joint_c, clips, torch.zeros(24).long()) - clips

    assert change.any((0, 1, 2, 4)).tolist() == [False, True, True, True, False]


def test_an_ensemble_has_the_mean_logits_and_folds_its_members(clips):
    first, second = linear(3), linear(3, seed=2)
    first.folded = lambda: Wrapped(lambda points: torch.zeros(len(points), 3))

    torch.testing.assert_close(Ensemble([first, second])(clips), (first(clips) + second(clips)) / 2)
    torch.testing.assert_close(Ensemble([first, second]).folded()(clips), second(clips) / 2)
    with pytest.raises(DataError, match="one shape"):
        Ensemble([first, linear(4)])(clips)
