"""Lengths of whole examples."""

import torch
from torch import Tensor


def per_example(values: Tensor, like: Tensor) -> Tensor:
    """Shape one value per example to broadcast against the batch `like`."""
    return values.reshape(-1, *[1] * (like.ndim - 1))


def length(batch: Tensor) -> Tensor:
    """Each example's L2 norm, shaped to broadcast against the batch."""
    return per_example(torch.linalg.vector_norm(batch.flatten(1), dim=1), batch)


def direction(batch: Tensor) -> Tensor:
    """Each example at L2 length 1, however small it was. Zero stays zero."""
    peak = per_example(batch.flatten(1).abs().amax(1), batch)
    scaled = batch / torch.where(peak > 0, peak, 1)  # first, or the squares could underflow
    return scaled / length(scaled).clamp(min=1)


def unit_magnitude(batch: Tensor) -> Tensor:
    """Each example at a mean absolute value of 1, however small it was. Zero stays zero."""
    scaled = direction(batch)
    mean = per_example(scaled.flatten(1).abs().mean(1), batch)
    return scaled / torch.where(mean > 0, mean, 1)


def shorten(batch: Tensor, limit: float | Tensor) -> Tensor:
    """Scale down the examples whose L2 length exceeds `limit`."""
    size = length(batch)
    return batch * torch.where(size > limit, limit / size, 1)


def shorten_l1(batch: Tensor, limit: float | Tensor) -> Tensor:
    """The nearest points whose L1 length is at most `limit`, exactly, by sorting (Duchi et al. 2008)."""
    sizes = batch.flatten(1).abs().sort(descending=True).values
    excess = sizes.cumsum(1) - (limit.to(batch).reshape(-1, 1) if isinstance(limit, Tensor) else limit)
    cut = (excess / torch.arange(1, sizes.shape[1] + 1, device=batch.device)).amax(1).clamp(min=0)
    return batch.sign() * (batch.abs() - per_example(cut, batch)).clamp(min=0)


def select(where: Tensor, chosen: Tensor, otherwise: Tensor) -> Tensor:
    """`torch.where`, with one condition for each example."""
    if chosen.device.type != "cpu" or chosen.requires_grad or otherwise.requires_grad:
        return torch.where(per_example(where, chosen), chosen, otherwise)
    rows = where.nonzero()[:, 0]  # copying rows is several times faster there
    return otherwise.index_copy(0, rows, chosen.index_select(0, rows))
