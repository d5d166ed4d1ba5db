"""Proven bounds on the logits of a `BoundedNetwork`, over all clips within an L∞ or L2 ball.

The first layer is linear in the clip, so its intervals are exact. The second layer's come from interval arithmetic, and
can be narrowed by a linear bound. One backward linear bound over both (CROWN, Zhang et al. 2018) gives the margins.

The bounds are computed in float64, for a network that runs in float32. Each layer is therefore taken to add an unknown
error, as large as rounding can make it: `n·u / (1 − n·u)` times the sum of its terms' sizes, for `n` operations in a
row and the unit roundoff `u` (Higham 2002, section 3.1). That holds in any order of summation.
"""

import copy
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from skelbbc.defenses.certified.network import (
    STRIDE,
    TAPS,
    VIEWS,
    BoundedNetwork,
    Moments,
    frames_in_a_moment,
    moments_in,
    moments_of,
    shifted,
    views,
    windows,
)
from skelbbc.motion.kinematics import presence

DUALS = {"linf": 1, "l2": 2}  # the order of the norm in which a gradient is measured, for each threat

_ROUNDOFF = 1.01 * 2.0**-24  # float32's, and a hundredth for the far smaller errors of these bounds themselves
_UNDERFLOW = 1e-30  # far more than a layer can lose to numbers that are too small for float32
_LARGEST = 1e30  # a sum of sizes beyond this might overflow
_NEURONS = 256  # whose intervals are narrowed at once


class Interval(NamedTuple):
    centre: Tensor
    radius: Tensor

    def after_relu(self) -> "Interval":
        lowest, highest = (self.centre - self.radius).relu(), (self.centre + self.radius).relu()
        return Interval((highest + lowest) / 2, (highest - lowest) / 2)


class _Relaxation(NamedTuple):
    """Over an interval, `lower·x ≤ relu(x) ≤ upper·x + gap`, and also `upper·x ≤ relu(x)`."""

    lower: Tensor
    upper: Tensor
    gap: Tensor

    @classmethod
    def over(cls, interval: Interval) -> "_Relaxation":
        below, above = (interval.radius - interval.centre).relu(), (interval.centre + interval.radius).relu()
        upper = above / (above + below).clamp(min=torch.finfo(above.dtype).tiny)
        return cls((above > below).to(above.dtype), upper, upper * below)

    def backward(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        """From `weights` (clips, rivals, persons, time, channels) on the ReLUs' outputs, those of an upper bound on
        their inputs, and its constant."""
        slopes = torch.where(weights > 0, self.upper[:, None], self.lower[:, None])
        return weights * slopes, _dot(weights.relu(), self.gap)


def _dot(weights: Tensor, values: Tensor) -> Tensor:
    """(clips, rivals), from `weights` that have an axis of rivals and `values` that have none."""
    return (weights.flatten(2) @ values.flatten(1)[..., None])[..., 0]


def _rounding(operations: int, sizes: Tensor) -> Tensor:
    """The largest error of a sum of products, whose terms add up to `sizes` when their signs are ignored."""
    relative = operations * _ROUNDOFF / (1 - operations * _ROUNDOFF)
    return torch.where(sizes < _LARGEST, relative * sizes + _UNDERFLOW, torch.nan)


def _leverage(frames: Tensor, dual: int) -> Tensor:
    """(clips, persons, moments, 1): the factor on a moment's part of a dual norm's power. In L2, a mean of several
    frames is dearer to move than one frame."""
    return (frames.clamp(max=1) * frames.clamp(min=1) ** (1 - dual))[..., None]


def first_layer_norms(weight: Tensor, moments: Moments, dual: int) -> Tensor:
    """(clips, persons, moments, channels): how far each output of the first layer moves, for a budget of 1.

    A moment can be read several times: in its own right, for a missing neighbour, and within the mean. Its weights are
    added before their sizes are, which makes this exact.
    """
    present, leverage = moments.present, _leverage(moments.frames, dual)
    before, own, after, mean = weight.unflatten(1, (VIEWS, -1)).unbind(1)
    direct = [before, after, own, own + before, own + after, own + before + after, torch.zeros_like(own)]
    in_mean = mean / present.sum(2).clamp(min=1)[..., None, None]
    powers = (torch.stack(direct) + in_mean).abs().pow(dual).sum(4)
    has_before, has_after = shifted(present)
    cases = [a * b * leverage for a in (has_after, 1 - has_after) for b in (has_before, 1 - has_before)]
    near = torch.cat([*shifted(leverage), *cases], 3)
    others = (leverage.sum(2, keepdim=True) - near.sum(3, keepdim=True)).relu()
    return (torch.cat([near, others], 3) @ powers).clamp(min=_UNDERFLOW) ** (1 / dual)


class Bounds:
    """For one batch, and any budget in one norm. The attacker may move whoever is present, but add or remove nobody.

    `leader` is the class with the highest logit, whose margins are bounded, and `rivals` are the other classes, from
    the likeliest down.
    """

    @torch.no_grad()
    def __init__(self, network: BoundedNetwork, clips: Tensor, norm: str) -> None:
        self.dual, clips = DUALS[norm], clips.detach().double()
        layers = network.first, network.second, network.head
        self.first, self.second, self.head = (layer.weight.detach().double() for layer in layers)
        moments, count = moments_of(clips), moments_in(clips.shape[2])
        biases = network.first_bias(count), network.second.bias, network.head.bias
        self.first_bias, self.second_bias, self.head_bias = (bias.detach().double() for bias in biases)
        self.present, self.shares, self.leverage = moments.present, moments.shares, _leverage(moments.frames, self.dual)
        self.hidden = views(moments.poses, self.present) @ self.first.T + self.first_bias
        self.norms = first_layer_norms(self.first, moments, self.dual)
        each_moment = torch.eye(count).to(clips).expand(*clips.shape[:2], -1, -1)
        self.mixing = views(each_moment, self.present)  # how much of each moment there is in each view
        self.largest = clips.abs().flatten(1).amax(1)
        self.first_operations = frames_in_a_moment(clips.shape[2]) + count + self.first.shape[1] + 4
        sizes = torch.linalg.vector_norm(clips.flatten(3), torch.inf if norm == "linf" else 2, 3)
        self.vanishing = torch.where(presence(clips), sizes, torch.inf).flatten(1).amin(1)

        local = nn.functional.linear(windows(self.hidden.relu() * self.present), self.second, self.second_bias).relu()
        logits = nn.functional.linear((local * self.shares).sum((1, 2)), self.head, self.head_bias)
        order = logits.argsort(dim=1, descending=True, stable=True)
        self.leader, self.rivals = order[:, 0], order[:, 1:]

    def rough(self, places: Tensor) -> Self:
        """A quick copy in float32, for the rivals at these `places`. It can guide a search, but proves nothing."""
        copied = copy.copy(self)
        tensors = {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}
        vars(copied).update({name: value.float() for name, value in tensors.items() if value.is_floating_point()})
        copied.rivals = self.rivals.gather(1, places)
        return copied

    @torch.no_grad()
    def margins(self, eps: Tensor, narrow: bool = False) -> Tensor:
        """(clips, rivals): the least lead of `leader` over each of its `rivals`, within each clip's `eps`.

        It is −∞ where nothing can be proved. With `narrow` the bounds are usually tighter, and take longer.
        """
        eps = eps.to(self.first) * (1 + 1e-6)  # a threat model itself allows for some rounding
        reach, largest = eps.view(-1, 1, 1, 1), (self.largest + eps).view(-1, 1, 1, 1)
        first_error = _rounding(self.first_operations, largest * self.first.abs().sum(1) + self.first_bias.abs())
        first_error = first_error.expand_as(self.hidden)
        first = Interval(self.hidden, reach * self.norms + first_error)
        centre, radius = (windows(part * self.present) for part in first.after_relu())
        spread, sizes = torch.stack([radius, centre + radius]) @ self.second.abs().T
        second_error = _rounding(self.second.shape[1] + 2, sizes + self.second_bias.abs())
        second = Interval(centre @ self.second.T + self.second_bias, spread + second_error)
        first_relus = _Relaxation.over(first)
        if narrow:
            second = self._narrowed(second, first_relus, first_error, second_error, eps)

        pooled = ((second.centre + second.radius).relu() * self.shares).sum((1, 2))
        head_operations = self.shares[0].numel() + self.head.shape[1] + 8  # with the rule's subtraction
        head_error = _rounding(head_operations, pooled @ self.head.abs().T + self.head_bias.abs())

        # An upper bound on a rival's logit less the leader's, as a linear function of each layer in turn.
        leader, others = self.leader[:, None], self.rivals
        bound = self.head_bias[others] - self.head_bias[leader]
        bound = bound + head_error.gather(1, others) + head_error.gather(1, leader)
        weights = (self.head[others] - self.head[leader])[:, :, None, None] * self.shares[:, None]
        weights, gaps = _Relaxation.over(second).backward(weights)
        bound = bound + gaps + weights.sum((2, 3)) @ self.second_bias + _dot(weights.abs(), second_error)
        weights, gaps = first_relus.backward(self._before_windows(weights @ self.second) * self.present[:, None])
        bound = bound + gaps + _dot(weights, self.hidden) + _dot(weights.abs(), first_error)
        lengths = self._lengths(weights, self.mixing[:, None], self.leverage[:, None]).sum(2) ** (1 / self.dual)
        margins = -(bound + eps[:, None] * lengths)
        # Within `vanishing`, an attacker could make a pose all zeros, which counts as an absence.
        return torch.where(margins.isfinite() & (eps < self.vanishing)[:, None], margins, -torch.inf)

    def _before_windows(self, weights: Tensor) -> Tensor:
        """The transpose of `windows`: weights on what it gives become weights on what it takes."""
        count, taps = self.present.shape[2], weights.chunk(TAPS, -1)
        padded = weights.new_zeros(*weights.shape[:-2], count + TAPS - 1, taps[0].shape[-1])
        for tap, part in enumerate(taps):
            padded[..., tap : tap + count : STRIDE, :] += part
        return padded[..., TAPS // 2 : TAPS // 2 + count, :]

    def _lengths(self, weights: Tensor, mixing: Tensor, leverage: Tensor) -> Tensor:
        """For `weights` (…, moments, channels) on the first layer's outputs, the power of the dual norm of the same
        function's weights on one person's frames."""
        on_views = (weights @ self.first).unflatten(-1, (VIEWS, -1)).flatten(-3, -2)
        on_moments = mixing.unflatten(-1, (VIEWS, -1)).flatten(-3, -2).mT @ on_views
        return (on_moments.abs_().pow_(self.dual).sum(-1) * leverage[..., 0]).sum(-1)

    def _narrowed(
        self, second: Interval, relus: _Relaxation, first_error: Tensor, second_error: Tensor, eps: Tensor
    ) -> Interval:
        """Where an interval of the second layer holds zero, bound it between two parallel linear functions of the clip
        (Weng et al. 2018). Unlike intervals, these know that one change must serve all of the first layer's outputs."""
        slopes, gaps = relus.upper * self.present, relus.gap * self.present / 2
        centre = windows(slopes * self.hidden + gaps) @ self.second.T + self.second_bias
        radius = windows(slopes * first_error + gaps) @ self.second.abs().T + second_error
        slopes, mixing = windows(slopes), windows(self.mixing).unflatten(3, (TAPS, -1))
        undecided = (second.centre.abs() < second.radius) & (self.shares > 0)
        lengths = torch.full_like(radius, torch.inf)
        for neurons in undecided.nonzero().split(_NEURONS):
            clip, person, place, channel = neurons.T
            weights = (slopes[clip, person, place] * self.second[channel]).unflatten(1, (TAPS, -1))
            found = self._lengths(weights, mixing[clip, person, place], self.leverage[clip, person])
            lengths[clip, person, place, channel] = eps[clip] * found ** (1 / self.dual)
        lowest = torch.maximum(second.centre - second.radius, centre - radius - lengths)
        highest = torch.minimum(second.centre + second.radius, centre + radius + lengths)
        return Interval((highest + lowest) / 2, (highest - lowest) / 2)
