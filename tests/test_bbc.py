import copy
import dataclasses
import signal

import pytest
import torch
from torch import nn

from skelbbc.classifiers import STGCN
from skelbbc.core.errors import UsageError
from skelbbc.core.examples import TensorExamples
from skelbbc.core.models import accuracy, freeze
from skelbbc.defenses import BBC, BBCSettings
from skelbbc.defenses.bbc.heads import Heads
from skelbbc.defenses.bbc.objective import BBCObjective

QUICK = {"iterations": 3, "heads": 2, "batch_size": 6, "negative_steps": 2, "adversary_steps": 2, "sghmc_steps": 4}


@pytest.fixture
def victim():
    torch.manual_seed(0)
    return nn.Sequential(nn.Flatten(), nn.Linear(120, 7), nn.BatchNorm1d(7), nn.Dropout(), nn.Linear(7, 3))


@pytest.fixture
def examples(victim):
    clips = torch.randn(48, 2, 4, 5, 3)
    clips[::2, 1] = 0
    return TensorExamples(clips, freeze(victim)(clips).argmax(1))


def objective_for(victim, domain, **changes):
    settings = BBCSettings(**changes)
    return BBCObjective(freeze(victim), Heads(3, 3, settings), domain, settings, examples=50)


def head_logits(weights, head, logits, recipe):
    first, second = nn.Linear(3, 3), nn.Linear(3, 3)
    for layer, name in ((first, "first"), (second, "second")):
        layer.load_state_dict({"weight": weights[name][head].T, "bias": weights[f"{name}_bias"][head, 0]})
    layers = (first, nn.ReLU(), second) if recipe == "paper" else (nn.ReLU(), first, second, nn.ReLU())
    return logits + nn.Sequential(*layers)(logits)


def random_weights():
    return {name: torch.randn_like(value) for name, value in Heads(3, 3, BBCSettings()).state_dict().items()}


@pytest.mark.parametrize("recipe", ["paper", "authors"])
def test_the_prediction_is_the_recipes_ensemble_of_plain_heads(domain, victim, examples, recipe):
    weights, logits = random_weights(), freeze(victim)(examples.inputs)
    each = torch.stack([head_logits(weights, head, logits, recipe) for head in range(5)])
    defended = BBC(victim, domain, BBCSettings.recipe(recipe)).load_weights(weights)

    expected = each.softmax(-1).mean(0).log() if recipe == "paper" else each.sum(0)
    torch.testing.assert_close(defended(examples.inputs), expected)
    torch.testing.assert_close(freeze(defended)(examples.inputs), expected)


@pytest.mark.parametrize(("negative_term", "adversary_term"), [("mean", "logit"), ("logsumexp", "ce")])
def test_the_loss_is_the_three_terms_and_the_guards(domain, victim, negative_term, adversary_term):
    weighted = {"clean_weight": 0.7, "negative_weight": 0.3, "adversary_weight": 0.2, "correction_penalty": 0.1}
    objective = objective_for(
        victim, domain, negative_term=negative_term, adversary_term=adversary_term, prior_scale=2, **weighted
    )
    weights, samples, labels = random_weights(), torch.randn(3, 5, 4, 3), torch.randint(3, (5, 4))
    objective.heads.load_state_dict(weights)

    expected = sum(value.square().sum() for value in weights.values()) / (2 * 2**2 / 3) / 50
    for head, y in enumerate(labels):
        clean, negative, adversary = each = head_logits(weights, head, samples[:, head], "paper")
        second = (
            (clean - negative).mean()
            if negative_term == "mean"
            else (clean.exp().sum(1) / negative.exp().sum(1)).log().mean()
        )
        third = (adversary if adversary_term == "logit" else adversary.log_softmax(1))[range(4), y].mean()
        expected -= 0.7 * clean.log_softmax(1)[range(4), y].mean() + 0.3 * second + 0.2 * third
        expected += 0.1 * (each - samples[:, head]).square().sum(-1).mean()

    torch.testing.assert_close(objective.loss(labels, *((logits, logits) for logits in samples)), expected)


def test_adversaries_are_near_varied_and_held_by_the_distance(domain, victim, examples):
    clean, labels = examples.inputs, examples.labels
    held, free = (objective_for(victim, domain, distance_weight=weight, max_drift=1) for weight in (1e4, 0))

    first, second = (held.sample_adversaries(0, clean, labels) for _ in range(2))

    distance = domain.distance(clean)
    assert distance(first).mean() < 0.3 * distance(free.sample_adversaries(0, clean, labels)).mean()
    assert (domain.sizes(first, clean)["rms"] < 0.1).all()
    assert (domain.sizes(first, second)["rms"] > 0.7 * domain.sizes(first, clean)["rms"]).all()
    assert not first[clean == 0].any()


def test_chains_climb_their_own_logit_or_a_random_one(domain, victim, examples):
    def gain(adversary_class):
        sampler = objective_for(
            victim,
            domain,
            adversary_class=adversary_class,
            distance_weight=0,
            adversary_rate=0.1,
            start_radius=0,
            adversary_noise=0,
        )
        moved = sampler.sample_adversaries(0, examples.inputs, examples.labels)
        return (sampler.victim(moved) - sampler.victim(examples.inputs))[range(48), examples.labels]

    assert (gain("own") > 0).all()
    assert (gain("random") < 0).any()


@pytest.mark.parametrize(("restart", "persists"), [(0.0, True), (1.0, False)])
def test_negative_chains_climb_the_energy_and_persist_unless_they_restart(domain, victim, examples, restart, persists):
    sampler = objective_for(victim, domain, restart=restart, buffer=48, negative_rate=0.5, negative_noise=0.01)
    energies = [sampler.victim(sampler.sample_negatives(0, examples.inputs)).logsumexp(1).mean() for _ in range(6)]

    start = sampler.victim(domain.noise(examples.inputs)).logsumexp(1).mean()
    assert energies[0] > start
    assert (energies[-1] - start > 3 * (energies[0] - start)) == persists


def test_the_victim_stays_bit_identical(domain, examples):
    victim = STGCN(domain.skeleton, 3, size="tiny").train()
    before = copy.deepcopy(victim.state_dict())

    defended = BBC(victim, domain, BBCSettings(features="latent", **QUICK)).train().fit(examples, examples)
    defended.train()(examples.inputs).sum().backward()

    for each in (victim, defended.victim):
        torch.testing.assert_close(each.state_dict(), before, atol=0, rtol=0)
        assert all(weight.grad is None for weight in each.parameters())
    assert victim.training


OPTIONS = {
    "heads": 1,
    "head": "authors",
    "features": "latent",
    "ensemble": "logits",
    "iterations": 2,
    "batch_size": 5,
    "augment": False,
    "clean_weight": 0,
    "negative_weight": 0,
    "adversary_weight": 0,
    "follow": "ensemble",
    "negative_term": "logsumexp",
    "negative_steps": 0,
    "negative_rate": 0.001,
    "negative_noise": 0.3,
    "buffer": 0,
    "restart": 0.9,
    "adversary_term": "ce",
    "adversary_class": "random",
    "adversary_steps": 0,
    "adversary_rate": 0.1,
    "adversary_noise": 2,
    "start_radius": 1,
    "distance": "authors",
    "distance_weight": 0,
    "sghmc_steps": 1,
    "sghmc_lr": 0.1,
    "friction": 1,
    "burn_in": 1,
    "max_drift": 1,
    "correction_penalty": 0,
    "prior_scale": 0.1,
}


@pytest.mark.parametrize(
    "name", [field.name for field in dataclasses.fields(BBCSettings) if field.name != "perception"]
)
def test_every_setting_of_motion_has_an_effect(domain, victim, examples, name):
    def outputs(**changes):
        return BBC(victim, domain, BBCSettings(**QUICK | changes)).fit(examples)(examples.inputs)

    changed, usual = outputs(**{name: OPTIONS[name]}), outputs()
    assert changed.isfinite().all()
    assert not torch.equal(changed, usual)


def test_heads_correct_a_victim_that_confuses_its_classes(domain, victim, examples):
    renamed = torch.utils.data.TensorDataset(
        examples.inputs.repeat(20, 1, 1, 1, 1), (examples.labels.repeat(20) + 1) % 3
    )
    settings = {"iterations": 20, "batch_size": 48, "sghmc_steps": 30, "augment": False, "negative_weight": 0}

    defended = BBC(victim, domain, BBCSettings(**QUICK | settings)).fit(renamed)

    assert accuracy(defended, TensorExamples(*renamed.tensors)) > 0.8


def test_the_penalty_keeps_the_unbounded_terms_from_running_away(domain, victim, examples):
    def correction(penalty):
        settings = QUICK | {"iterations": 20, "sghmc_steps": 30, "correction_penalty": penalty}
        defended = BBC(victim, domain, BBCSettings(**settings)).fit(examples)
        return defended.heads(defended.victim(examples.inputs)).abs().max()

    assert correction(0.25) < 10 < 50 < correction(0)


def test_fitting_resumes_exactly_and_keeps_to_its_batch_size(domain, victim, examples, tmp_path):
    def fit(**options):
        return BBC(victim, domain, BBCSettings(**QUICK)).fit(examples, examples, **options).weights()

    def watch(_, given):
        sizes.append(len(given[0]))
        if len(sizes) == 50:
            signal.raise_signal(signal.SIGINT)

    expected, sizes = fit(), []
    victim.register_forward_pre_hook(watch)
    with pytest.raises(KeyboardInterrupt):
        fit(checkpoint=tmp_path / "state")

    torch.testing.assert_close(fit(checkpoint=tmp_path / "state"), expected, atol=0, rtol=0)
    assert max(sizes) == 6
    assert not torch.equal(fit(seed=1)["first"], expected["first"])


def test_misuse_is_explained(domain, victim, examples):
    with pytest.raises(UsageError, match="no heads yet"):
        BBC(victim, domain)(examples.inputs)
    with pytest.raises(UsageError, match="heads must be above 0"):
        BBCSettings(heads=0)
    with pytest.raises(UsageError, match="latent features of Flatten"):
        BBC(nn.Flatten(), domain, BBCSettings(features="latent")).fit(examples)
