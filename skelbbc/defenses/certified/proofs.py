"""From bounds on margins to what a user asks: whether an answer is certified, and up to which radius."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from skelbbc.core.threats import Threat
from skelbbc.defenses.certified.bounds import Bounds
from skelbbc.defenses.certified.network import BoundedNetwork, moments_in

_RANGE = 2.0**-12, 2.0**4  # in which a radius is sought, in the domain's units
_HALVINGS = 10  # of that range's logarithm, which leave about 1%
_NEAREST = 2  # rivals, which guide the search: those with the least margins so far
_DIGITS = 3
_ENTRIES = 2**20  # at most in the weights on a hidden layer, unless one clip needs more


class Proof(NamedTuple):
    """What the bounds say of each clip."""

    margins: Tensor  # (clips, classes − 1): the least lead of the small network's class over each other, in the budget
    radius: Tensor


def holds(margins: Tensor, tau: float, threshold: float | None = None) -> Tensor:
    """Whether these margins leave one class on the shortlist, and its confidence at `threshold` or above."""
    alone = (margins > tau).all(1)
    return alone if threshold is None else alone & (1 / (1 + (tau - margins).exp().sum(1)) >= threshold + 1e-12)


def _parts(network: BoundedNetwork, clips: Tensor) -> tuple[Tensor, ...]:
    moments = clips.shape[1] * moments_in(clips.shape[2])
    return clips.split(max(1, _ENTRIES // (moments * network.head.weight.numel())))


def _at_budget(bounds: Bounds, threat: Threat) -> Tensor:
    return bounds.margins(torch.full_like(bounds.largest, threat.eps), narrow=True)


def margins_within(network: BoundedNetwork, clips: Tensor, threat: Threat) -> Tensor:
    """The `margins` of a `Proof`, alone."""
    return torch.cat([_at_budget(Bounds(network, part, threat.norm), threat) for part in _parts(network, clips)])


def prove(
    network: BoundedNetwork, clips: Tensor, threat: Threat, tau: float, threshold: float | None, unit: float
) -> Proof:
    """The budget itself gets the tightest bounds, and the search for a radius quicker ones."""

    def one_part(part: Tensor) -> Proof:
        bounds = Bounds(network, part, threat.norm)
        margins, eps = _at_budget(bounds, threat), threat.eps
        smallest, largest = (torch.full_like(bounds.largest, unit * end) for end in _RANGE)
        radius, found = largest, margins
        failed = torch.ones_like(radius, dtype=torch.bool)
        for rivals in _NEAREST, _NEAREST, None:
            some = bounds if failed.all() else Bounds(network, part[failed], threat.norm)
            guide = some if rivals is None else some.rough(found.argsort(dim=1, stable=True)[:, :rivals])
            is_proved = partial(_holds_within, guide, tau, threshold)
            radius[failed] = _bisect(is_proved, smallest[failed], radius[failed])
            found = some.margins(radius[failed])
            again = (radius[failed] > 0) & ~holds(found, tau, threshold)  # by a rival that the guide left out
            failed, found = failed.masked_scatter(failed, again), found[again]
            if not failed.any():
                break
        radius = radius.masked_fill(failed, 0)
        certified = holds(margins, tau, threshold)
        radius = _rounded_down(torch.where(certified, radius, radius.clamp(max=0.999 * eps)))
        return Proof(margins, torch.where(certified, radius.clamp(min=eps), radius))

    return Proof(*map(torch.cat, zip(*map(one_part, _parts(network, clips)), strict=True)))


def _holds_within(bounds: Bounds, tau: float, threshold: float | None, sizes: Tensor) -> Tensor:
    return holds(bounds.margins(sizes), tau, threshold)


def _bisect(is_proved: Callable[[Tensor], Tensor], low: Tensor, high: Tensor) -> Tensor:
    """The largest size that was tried and proved, or 0."""
    best = torch.zeros_like(low)
    for _ in range(_HALVINGS):
        middle = (low * high).sqrt()
        proved = is_proved(middle)
        best, low, high = middle.where(proved, best), middle.where(proved, low), high.where(proved, middle)
    return best


def _rounded_down(sizes: Tensor) -> Tensor:
    """To the digits that are shown, so that showing a radius never enlarges it."""
    scale = 10 ** (_DIGITS - 1 - sizes.clamp(min=1e-300).log10().floor())
    return (sizes * scale).floor() / scale
