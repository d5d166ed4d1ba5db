"""The certified guard's rule: the victim chooses among the classes whose small logits are within τ of the best."""

from itertools import count

import torch
from torch import Tensor

from skelbbc.core.models import accuracies_of

STEPS = 20  # values of τ in each unit, among which one is chosen

_LARGEST = 1e30  # of a victim's logit, so that differences stay finite
_HALF_WAY = 4.0  # the lead in the victim's logits that costs a class half as much as any lead can
_LEAST_LEAD = 1e-4


def _bounded(victim: Tensor, like: Tensor) -> Tensor:
    """A victim's NaN counts as its lowest score."""
    scores = victim.to(like.dtype)
    return torch.where(scores.isnan(), -_LARGEST, scores).clamp(-_LARGEST, _LARGEST)


def chosen(small: Tensor, victim: Tensor, tau: Tensor) -> Tensor:
    """The rule's class. Among those that the victim scores alike, as when it gives only labels, `small` decides."""
    behind = small.amax(1, keepdim=True) - small
    scores = torch.where(behind <= tau, _bounded(victim, small), -2 * _LARGEST)
    return torch.where(scores == scores.amax(1, keepdim=True), behind, torch.inf).argmin(1)


def shortlisted(small: Tensor, victim: Tensor, tau: Tensor) -> Tensor:
    """Logits in which the rule's class has 0, and every other less.

    A class loses its distance from the shortlist, and up to τ more for a listed class that the victim prefers. That
    loss grows with the victim's preference, and with how firmly the other class is listed. So the logits are
    continuous, and their gradients lead an attack to whichever network stands in its way.
    """
    scores, room = _bounded(victim, small), tau - (small.amax(1, keepdim=True) - small)
    preference = (scores[:, None] - scores[:, :, None]).relu()  # (examples, a class, the class that is preferred)
    loss = (-room).relu() + (room.relu()[:, None] * (preference / (preference + _HALF_WAY))).amax(2)
    wins = torch.arange(small.shape[1], device=small.device) == chosen(small, victim, tau)[:, None]
    return torch.where(wins, 0 * loss, -loss.clamp(min=_LEAST_LEAD))  # NaN from the small network stays NaN


def smallest_tau(small: Tensor, victim: Tensor, labels: Tensor, max_loss: float) -> float:
    """The smallest that loses at most `max_loss` points of the victim's accuracy, both plain and balanced."""
    wanted, widest = accuracies_of(victim.argmax(1), labels), float((small.amax(1) - small.amin(1)).max())
    for tau in (step / STEPS for step in count()):
        found = accuracies_of(chosen(small, victim, small.new_tensor(tau)), labels)
        if not tau <= widest or all(100 * (wanted[name] - found[name]) <= max_loss + 1e-9 for name in wanted):
            break
    return tau
