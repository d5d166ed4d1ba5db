"""The certified guard's rule: the victim chooses among the classes whose small logits are within τ of the best."""

from collections.abc import Iterator
from itertools import count

import torch
from torch import Tensor

from skelbbc.core.models import accuracies_of

STEPS = 20  # values of τ in each unit, among which one is chosen

_LARGEST = 1e30  # of a victim's logit, so that differences stay finite
_HALF_WAY = 4.0  # the lead in the victim's logits at which a class is put half as far behind as it can be
_LEAST_LEAD = 1e-4


def shortlisted(small: Tensor, victim: Tensor, tau: Tensor) -> Tensor:
    """Logits in which the rule's class has 0, and every other less.

    A class off the shortlist lies as far behind as it does in `small`, so with a shortlist of one the victim has no
    effect at all. A class on it lies at most τ behind, by an amount that shrinks as either network warms to it, so that
    gradients lead an attack to both. Among classes that the victim scores alike, as one that gives only labels does,
    the small network decides.
    """
    behind = small.amax(1, keepdim=True) - small
    listed = behind <= tau
    scores = torch.where(victim.isnan(), -_LARGEST, victim.to(small.dtype)).clamp(-_LARGEST, _LARGEST)
    disliked = torch.where(listed, scores, -_LARGEST).amax(1, keepdim=True) - scores
    winner = torch.where(listed & (disliked == 0), behind, torch.inf).argmin(1, keepdim=True)
    disliked = disliked.clamp(min=0)
    near = ((tau + behind) / 2 * (disliked / (disliked + _HALF_WAY))).clamp(min=_LEAST_LEAD)
    wins = torch.arange(small.shape[1], device=small.device) == winner
    return torch.where(wins, 0 * behind, -torch.where(listed, near, behind))  # NaN from the small network stays NaN


def predictions_by_tau(small: Tensor, victim: Tensor) -> Iterator[tuple[float, Tensor]]:
    """For τ from 0 upwards, without end."""
    for step in count():
        yield step / STEPS, shortlisted(small, victim, small.new_tensor(step / STEPS)).argmax(1)


def smallest_tau(small: Tensor, victim: Tensor, labels: Tensor, max_loss: float) -> float:
    """The smallest that loses at most `max_loss` points of the victim's accuracy, both plain and balanced."""
    wanted, widest = accuracies_of(victim.argmax(1), labels), float((small.amax(1) - small.amin(1)).max())
    return next(
        tau
        for tau, predictions in predictions_by_tau(small, victim)
        if not tau <= widest
        or all(
            100 * (wanted[name] - found) <= max_loss + 1e-9
            for name, found in accuracies_of(predictions, labels).items()
        )
    )
