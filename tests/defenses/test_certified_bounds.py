"""The certified guard's bounds against exact optima, attacks and rounding. None may ever promise too much."""

import copy

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import Bounds as Box
from scipy.optimize import LinearConstraint, milp

from skelbbc.core.threats import THREATS, Linf
from skelbbc.defenses.certified import proofs
from skelbbc.defenses.certified.bounds import DUALS, Bounds
from skelbbc.defenses.certified.network import BoundedNetwork, moments_of, windows
from skelbbc.defenses.certified.training import TrainingForm

shapes = st.tuples(st.integers(1, 2), st.sampled_from([1, 2, 4, 7, 12, 20, 65]), st.integers(1, 3), st.integers(2, 3))
seeds, gaps, norms = st.integers(0, 10**6), st.sampled_from([0, 0.3, 0.8]), st.sampled_from(list(DUALS))


def case(seed, shape, gap, width=4, classes=3, count=3):
    """A random network, and clips from which this fraction of the frames is missing, singly and in runs."""
    torch.manual_seed(seed)
    network = BoundedNetwork(torch.Size(shape), classes, width).requires_grad_(False)
    for name, weight in network.named_parameters():
        weight.normal_(0, 3 / weight.shape[1] ** 0.5 if name.endswith("weight") else 0.5)
    runs = torch.rand(count, shape[0], shape[1]).repeat_interleave(4, 2)[..., : shape[1]]
    present = (torch.rand(count, *shape[:2]) >= gap / 2) & (runs >= gap)
    present[:, 0, seed % shape[1]] = True
    clips = torch.randn(count, *shape)
    clips[..., 0, 0] += 4 * clips[..., 0, 0].sign()  # no pose is near all zeros
    return network, clips * present[..., None, None]


def movable(clips):
    return (clips != 0).flatten(3).any(3)[..., None, None].expand_as(clips)


def first_layer(network, clips):
    """What the network itself gives its first ReLU."""
    seen = []
    with network.first.register_forward_hook(lambda *call: seen.append(call[2])):
        network(clips)
    return seen[0]


def jacobian(function, clip):
    """(outputs, movable coordinates)"""
    return torch.autograd.functional.jacobian(function, clip, vectorize=True)[..., movable(clip)].flatten(0, -2)


def leads(logits, bounds):
    return logits.gather(1, bounds.leader[:, None]) - logits.gather(1, bounds.rivals)


@pytest.mark.slow
@settings(max_examples=40, deadline=None, derandomize=True)
@given(seeds, shapes, gaps, norms)
def test_the_first_layers_intervals_are_exact(seed, shape, gap, norm):
    network, clip = case(seed, shape, gap, count=1)
    network, clip = network.double(), clip.double()
    bounds = Bounds(network, clip, norm)

    exact = jacobian(lambda x: first_layer(network, x), clip).norm(DUALS[norm], dim=1).view_as(bounds.norms)

    torch.testing.assert_close(bounds.norms * bounds.present, exact * bounds.present)


def least_lead(network, clip, eps, leader, rival):
    """The exact minimum within an L∞ ball, from a mixed-integer program with a binary variable for each ReLU."""
    network, clip, big = copy.deepcopy(network).double(), clip.double(), 200
    moments, hidden = moments_of(clip), first_layer(network, clip)
    first = jacobian(lambda x: first_layer(network, x), clip).numpy()
    at_zero = network.second(windows(0 * hidden))
    second = torch.autograd.functional.jacobian(lambda h: network.second(windows(h * moments.present)), hidden)
    second = second.reshape(at_zero.numel(), -1).numpy()
    (ones, inputs), twos = first.shape, len(second)
    relus = ones + twos  # the variables are the change, the ReLUs' outputs, and whether each is active
    before = np.zeros((relus, inputs + 2 * relus))
    before[:ones, :inputs], before[ones:, inputs : inputs + ones] = first, second
    offset = torch.cat([hidden.flatten(), at_zero.flatten()]).numpy()
    after, active = (np.eye(relus, inputs + 2 * relus, start) for start in (inputs, inputs + relus))
    constraints = [
        LinearConstraint(after - before, lb=offset),
        LinearConstraint(after - before + big * active, ub=offset + big),
        LinearConstraint(after - big * active, ub=0),
    ]
    cost = (moments.shares * (network.head.weight[leader] - network.head.weight[rival])).flatten().numpy() @ after[
        ones:
    ]
    box = Box([-eps] * inputs + [0] * 2 * relus, [eps] * inputs + [big] * relus + [1] * relus)
    found = milp(cost, constraints=constraints, integrality=active.sum(0), bounds=box, options={"mip_rel_gap": 0})
    worst = clip.clone()
    worst[movable(clip)] += torch.from_numpy(found.x[:inputs])
    lead = network(worst)[0, leader] - network(worst)[0, rival]
    assert lead == pytest.approx(found.fun + float(network.head.bias[leader] - network.head.bias[rival]), abs=1e-3)
    return float(lead)


@pytest.mark.slow
def test_no_bound_exceeds_the_exact_optimum_and_many_reach_it():
    slack = []
    for seed in range(24):
        shape, eps = [(1, 9, 2, 2), (2, 7, 1, 3), (1, 14, 1, 2)][seed % 3], [0.02, 0.1, 0.2, 0.4][seed % 4]
        network, clip = case(seed, shape, 0.4 * (seed % 2), width=3, classes=2, count=1)
        bounds = Bounds(network, clip, "linf")
        exact = least_lead(network, clip, eps, int(bounds.leader), int(bounds.rivals))
        slack.append([exact - float(bounds.margins(torch.tensor([eps]), narrow=narrow)) for narrow in (False, True)])
    quick, narrowed = torch.tensor(slack).T

    assert quick.min() > 0 and narrowed.min() > 0
    assert (narrowed < 0.005).sum() >= 6 and narrowed.max() > 0.05 and narrowed.mean() < quick.mean()


def attacked_leads(network, clips, threat, bounds):
    """The least that 15 steps of PGD find for each rival, in float32."""
    least = leads(network(clips), bounds)
    for rival in range(least.shape[1]):
        adversarial = clips
        for step in range(15):
            adversarial = adversarial.detach().requires_grad_()
            (gradient,) = torch.autograd.grad(leads(network(adversarial), bounds)[:, rival].sum(), adversarial)
            change = 2 * threat.eps * 0.75**step * threat.steepest(gradient * movable(clips))
            adversarial = threat.project(adversarial.detach() - change, clips)
            least = torch.minimum(least, leads(network(adversarial), bounds))
    return least


@pytest.mark.slow
@settings(max_examples=60, deadline=None, derandomize=True)
@given(seeds, shapes, gaps, norms, st.sampled_from([1e-3, 0.03, 0.2, 1.0]))
def test_no_attack_gets_below_a_bound(seed, shape, gap, norm, eps):
    network, clips = case(seed, shape, gap)
    bounds = Bounds(network, clips, norm)

    found = attacked_leads(network, clips, THREATS[norm](eps), bounds)

    for narrow in (False, True):
        margins = bounds.margins(torch.full((len(clips),), eps), narrow=narrow)
        assert (margins <= found).all() and margins.isfinite().all()
        assert eps > 1e-3 or (found - margins).max() < 0.02


def test_the_bounds_allow_for_rounding_where_it_decides():
    """Far from the origin, a layer that ignores position cancels large numbers, and float32 loses what is left."""
    form, network = (
        TrainingForm(torch.Size((1, 12, 4, 3)), 3, 8, unit=0.3),
        BoundedNetwork(torch.Size((1, 12, 4, 3)), 3, 8),
    )
    network.load_state_dict(form.plain_weights())
    near = torch.randn(200, 1, 12, 4, 3)
    far, zero = near + 1e5, torch.zeros(200)
    with torch.no_grad():
        torch.testing.assert_close(network(near + torch.tensor([3.0, -1.0, 2.0])), network(near), atol=1e-4, rtol=0)
        bounds = Bounds(network, far, "linf")
        rounded, exact = leads(network(far), bounds), leads(copy.deepcopy(network).double()(far.double()), bounds)
        close = Bounds(network, near, "linf")

        assert (exact - rounded).max() > 1e-3
        assert (bounds.margins(zero, narrow=True) <= rounded).all()
        assert (leads(network(near), close) - close.margins(zero)).max() < 0.01


def test_nothing_is_proved_where_a_pose_could_vanish_or_a_sum_overflow():
    network, clips = case(0, (1, 6, 2, 2), 0)
    clips[0, 0, 3], clips[1] = 0.004, 1e36 * clips[1]

    for norm, size in (("linf", 0.004), ("l2", 0.008)):
        below, above = (Bounds(network, clips, norm).margins(torch.full((3,), size * f)) for f in (0.99, 1.01))
        assert below.isfinite().all(1).tolist() == [True, False, True]
        assert (above == -torch.inf).all(1).tolist() == [True, True, False]


@pytest.mark.slow
@pytest.mark.parametrize("norm", DUALS)
def test_a_radius_agrees_with_the_verdict_at_the_budget_and_withstands_attack(norm):
    network, clips = case(3, (2, 12, 2, 2), 0.3, width=8, classes=8, count=24)
    bounds, tau = Bounds(network, clips, norm), 0.1
    middle = float(proofs.prove(network, clips, THREATS[norm](1e-4), tau, None, 1).radius.median())

    margins, radius = proofs.prove(network, clips, THREATS[norm](middle), tau, None, 1)

    assert torch.equal(radius >= middle, proofs.holds(margins, tau)) and 6 < (radius >= middle).sum() < 18
    assert not proofs.holds(bounds.margins(1.05 * radius + 1e-3), tau).any()
    for row in radius.nonzero()[:4, 0]:
        one = clips[row][None]
        assert attacked_leads(network, one, THREATS[norm](float(radius[row])), Bounds(network, one, norm)).min() > tau


def test_a_clips_proof_does_not_depend_on_its_batch(monkeypatch):
    network, clips = case(1, (2, 12, 2, 2), 0.3, count=5)
    together = proofs.prove(network, clips, Linf(0.05), 0.1, None, 1)
    monkeypatch.setattr(proofs, "_ENTRIES", 1)

    torch.testing.assert_close(proofs.prove(network, clips, Linf(0.05), 0.1, None, 1), together)
