"""Langevin dynamics over inputs (Welling and Teh 2011)."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from skelbbc.core.norms import shorten


def sgld(
    start: Tensor,
    gradient: Callable[[Tensor], Tensor],
    *,
    steps: int,
    rate: float,
    noise: float = 1.0,
    max_drift: float | None = None,
    constrain: Callable[[Tensor], Tensor] | None = None,
) -> Tensor:
    """Run one chain per example, by `x ← x + rate·∇log p + √(2·rate)·noise·N(0, I)`.

    With `rate = ε²/2` and `noise = 1` that is the textbook step, and the chains sample `p`; a smaller `noise` samples
    the sharper `p^(1/noise²)`. `max_drift` caps the root mean square of an example's gradient move, so that no chain
    can explode. A gradient that is not finite counts as zero.
    """
    current = start
    for _ in range(steps):
        current = sgld_step(current, gradient(current), rate=rate, noise=noise, max_drift=max_drift)
        if constrain is not None:
            current = constrain(current)
    return current


def sgld_step(current: Tensor, gradient: Tensor, *, rate: float, noise: float, max_drift: float | None) -> Tensor:
    """One step of `sgld`, for a caller who takes the gradients of several sets of chains together."""
    drift = rate * gradient.nan_to_num(0, 0, 0)
    if max_drift is not None:
        drift = shorten(drift, max_drift * math.sqrt(math.prod(current.shape[1:])))
    return (current + drift).add_(torch.randn_like(current), alpha=math.sqrt(2 * rate) * noise)
