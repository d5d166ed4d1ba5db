"""The certified guard's rule, its choice of τ, and where its certificate does and does not apply."""

import copy
import functools
import itertools

import pytest
import torch
from helpers.toys import Wrapped
from torch import nn

import skelbbc
from skelbbc import defenses as d
from skelbbc.attacks import PGD
from skelbbc.core.capabilities import has_certificate
from skelbbc.core.errors import UsageError
from skelbbc.core.examples import TensorExamples
from skelbbc.core.generators import PerExampleGenerator
from skelbbc.core.rejection import Rejecting
from skelbbc.core.threats import L0, L1, L2, Linf
from skelbbc.defenses.certified.shortlist import shortlisted, smallest_tau
from skelbbc.image import ImageDomain
from skelbbc.motion import MotionDomain, Skeleton

DOMAIN = MotionDomain(Skeleton("chain", ("a", "b", "c"), (-1, 0, 1), center=1, trunk=(0, 1)), 300, "px")
THREAT = Linf("4px")


def swings(count, seed):
    """In 2-D. The class is the joint that swings most, and a second person stands by for half of some clips."""
    random, labels = torch.Generator().manual_seed(seed), torch.arange(count) % 3
    sizes = 25 * torch.rand(count, 3, generator=random) + 25 * nn.functional.one_hot(labels)
    clips = torch.randn(count, 2, 12, 3, 2, generator=random) + 400
    clips[..., 1] += torch.tensor([0, 150, 300])
    clips[:, 0, :, :, 0] += sizes[:, None] * torch.linspace(0, 6, 12).sin()[:, None]
    clips[::2, 1], clips[:, 1, 6:] = 0, 0
    return clips, labels


TRAIN, VAL, (CLIPS, LABELS) = swings(96, 0), swings(30, 1), swings(60, 2)


def oracle():
    return Wrapped(lambda clips: clips[:, 0, :, :, 0].std(1))


@functools.cache
def weights():
    settings = d.CertifiedGuardSettings(width=12, epochs=40, lr=0.03, eps="4px")
    return d.CertifiedGuard(oracle(), DOMAIN, settings).fit(TRAIN, VAL).weights()


def guard(victim=None, tau=0.5):
    made = d.CertifiedGuard(victim or oracle(), DOMAIN, d.CertifiedGuardSettings(width=12)).load_weights(weights())
    made.tau = tau
    return made


@pytest.mark.parametrize("tau", [0, 0.5, 1.5, 1e30])
def test_the_largest_output_is_the_victims_choice_from_the_shortlist(tau):
    """Halves make many ties, which go to the small network and then to the first class."""
    small, victim = torch.randint(-3, 4, (2, 400, 5)) / 2
    victim[torch.rand(400, 5) < 0.2] = torch.inf
    victim[torch.rand(400, 5) < 0.2] = -torch.inf
    expected = [
        max((k for k in range(5) if max(z) - z[k] <= tau), key=lambda k: (v[k], z[k]))
        for z, v in zip(small.tolist(), victim.tolist(), strict=True)
    ]

    logits = shortlisted(small, victim, torch.tensor(float(tau)))

    assert logits.argmax(1).tolist() == expected and logits.isfinite().all() and ((logits >= 0).sum(1) == 1).all()


def test_a_gradient_leads_to_the_network_that_stands_in_the_way():
    """Class 1 is off the shortlist where the victim prefers it, and on it where the victim does not."""
    small = torch.tensor([[2.0, 0.0], [2.0, 1.5]], requires_grad=True)
    victim = torch.tensor([[0.0, 20.0], [20.0, 0.0]], requires_grad=True)
    logits = shortlisted(small, victim, torch.tensor(1.0))
    (logits[:, 1] - logits[:, 0]).sum().backward()

    assert small.grad.sign().tolist() == [[-1, 1], [0, 0]] and victim.grad.sign().tolist() == [[0, 0], [-1, 1]]


def test_the_outputs_do_not_jump_where_the_answer_changes():
    start, end = 2 * torch.randn(2, 2, 20, 1, 5)
    small, victim = torch.lerp(start, end, torch.linspace(0, 1, 1000)[:, None]).flatten(1, 2)

    logits = shortlisted(small, victim, torch.tensor(1.0)).view(20, 1000, 5)

    assert logits.argmax(2).diff(dim=1).count_nonzero() > 10 and logits.diff(dim=1).abs().max() < 0.03


@pytest.mark.parametrize(("misled", "warned"), [(0, False), (2, True), (6, False)])
def test_a_tau_that_rests_on_a_few_clips_gets_a_warning(caplog, misled, warned):
    """The validation labels are the victim's answers, which differ from the small network's on `misled` clips."""
    model = guard(tau=0)
    answers = model(CLIPS).argmax(1)
    answers[:misled] = (answers[:misled] + 1) % 3
    model.victim = Wrapped(
        lambda clips: torch.eye(3)[answers][torch.cdist(clips.flatten(1), CLIPS.flatten(1)).argmin(1)]
    )

    model._choose_tau(TensorExamples(CLIPS, answers))

    assert (model.tau > 0, "rests on very few clips" in caplog.text) == (misled > 0, warned)


def test_tau_is_the_smallest_that_keeps_both_accuracies():
    """The victim is always right. The small network errs by 0.27 in the large class, and by 1.12 in the rare one."""
    labels = torch.tensor([0] * 98 + [1] * 2)
    victim = nn.functional.one_hot(labels).float()
    small = 5 * victim
    small[:3, 1], small[99, 0] = 5.27, 6.12

    assert [smallest_tau(small, victim, labels, loss) for loss in (0, 1, 25, 27)] == [1.15, 1.15, 0.3, 0]


@pytest.mark.slow
@pytest.mark.parametrize("threat", [THREAT, L2("15px")], ids=["linf", "l2"])
def test_a_malicious_victim_changes_no_certified_answer_under_attack(threat):
    """It knows the attack's point, and tries every class with every kind of number."""
    honest = guard()
    certified, answers = honest.certified(CLIPS, threat), honest(CLIPS).argmax(1)
    leader = honest.network(CLIPS).argmax(1)
    adversarial = PGD(DOMAIN, threat=threat, steps=20).perturb(
        honest.network, CLIPS, leader, PerExampleGenerator.fresh(CLIPS)
    )
    changed = torch.zeros(len(CLIPS), dtype=torch.bool)
    for wanted, (high, low) in itertools.product(range(3), [(1, 0), (torch.inf, -torch.inf), (3e38, torch.nan)]):
        scores = torch.where(torch.arange(3) == wanted, high, low)
        hostile = guard(Wrapped(lambda clips, scores=scores: scores + 0 * clips.zero_().sum((1, 2, 3, 4))[:, None]))
        changed |= hostile(adversarial.clone()).argmax(1) != answers

    assert certified.sum() > 15 and changed.sum() > 3 and not (certified & changed).any()
    assert torch.equal(honest.certified_radius(CLIPS, threat) >= threat.eps, certified)


@pytest.mark.slow
def test_with_a_threshold_a_certified_answer_is_never_rejected_either():
    model = guard(Wrapped(lambda clips: -oracle()(clips)))  # a contrary victim makes it least confident
    threshold = float(model(CLIPS).softmax(1).amax(1).detach().quantile(0.3))
    plain, accepted = model.certified(CLIPS, THREAT), model.certified(CLIPS, THREAT, threshold)
    answers, streams = model(CLIPS).argmax(1), PerExampleGenerator.fresh(CLIPS)
    adversarial = PGD(DOMAIN, threat=THREAT, steps=20).perturb(model, CLIPS, answers, streams)

    kept = Rejecting(model, threshold)(adversarial).argmax(1) == answers

    assert accepted.any() and kept[accepted].all() and not kept[plain].all()
    assert torch.equal(model.certified_radius(CLIPS, THREAT, threshold) >= THREAT.eps, accepted)


@pytest.mark.slow
def test_the_small_network_stays_in_float32_under_autocast():
    model = guard(tau=0)
    with torch.autocast("cpu", torch.bfloat16):
        logits, coarse = model(CLIPS), model.network(CLIPS)

    assert torch.equal(logits, model(CLIPS)) and (coarse - model.network(CLIPS)).abs().max() > 0.01


class Forwarding(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def __getattr__(self, name):
        return super().__getattr__(name) if name == "inner" else getattr(self.inner, name)


@pytest.mark.slow
def test_whatever_could_change_the_answer_voids_the_certificate():
    def subclass(**members):
        model = guard()
        model.__class__ = type("Mine", (d.CertifiedGuard,), members)
        return model

    hooked, inner_hook, patched = guard(), guard(), guard()
    hooked.register_forward_hook(lambda *call: -call[2])
    inner_hook.network.head.register_forward_hook(lambda *call: -call[2])
    patched.forward = oracle().function
    voided = [hooked, inner_hook, patched, guard().half(), Forwarding(guard()), Rejecting(guard(), 0.5), oracle()]
    voided += [subclass(**{name: lambda self, x: x}) for name in ("forward", "logits_and_features", "rejection_score")]
    voided += [kind(guard(), DOMAIN) for kind in (d.BBC, d.InputNoise, d.FlipDetection, d.AAA, d.CertifiedGuard)]

    assert [has_certificate(model, THREAT) for model in voided] == [False] * len(voided)
    assert [has_certificate(guard(), each) for each in (THREAT, L2(1), L1(1), L0(1))] == [True, True, False, False]
    assert all(has_certificate(model, THREAT) for model in (subclass(note=""), copy.deepcopy(guard()).folded()))
    with pytest.raises(UsageError, match="with nothing around it"):
        skelbbc.certify(d.AAA(guard(), DOMAIN), (CLIPS, LABELS))


@pytest.mark.slow
def test_certify_gives_for_each_tau_what_a_guard_with_that_tau_reaches():
    found = skelbbc.certify(guard(), (CLIPS, LABELS), eps="4px", batch_size=16)
    rows = {row["tau"]: row for row in found.details["by_tau"]}

    for tau in (0, 0.5, 2):
        model = guard(tau=tau)
        right = model(CLIPS).argmax(1) == LABELS
        assert rows[tau]["clean_accuracy"] == right.sum().item() / 60
        assert rows[tau]["certified_accuracy"] == (right & model.certified(CLIPS, THREAT)).sum().item() / 60
    assert rows[0]["certified_accuracy"] > found.robust_accuracy > rows[2]["certified_accuracy"]
    assert found.robust_accuracy == rows[0.5]["certified_accuracy"] == found.accuracy_at(4, "linf")["accuracy"] > 0


def test_without_validation_clips_some_are_held_out_and_bad_requests_are_refused():
    quick = d.CertifiedGuardSettings(width=2, epochs=1, batch_size=1)
    assert d.CertifiedGuard(oracle(), DOMAIN, quick).fit((CLIPS[:8], LABELS[:8])).summary["steps"] == 7

    with pytest.raises(UsageError, match="too few to hold any out"):
        d.CertifiedGuard(oracle(), DOMAIN, quick).fit((CLIPS[:3], LABELS[:3]))
    with pytest.raises(UsageError, match="is for motion, not images"):
        d.CertifiedGuard(oracle(), ImageDomain())
    with pytest.raises(UsageError, match="tau must be finite"):
        d.CertifiedGuard(oracle(), DOMAIN).tau = -1
