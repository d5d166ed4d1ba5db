"""Per-example functions of logits."""

import math

import torch
from torch import Tensor


def label_logit(logits: Tensor, labels: Tensor) -> Tensor:
    return logits.gather(-1, labels[..., None]).squeeze(-1)


def other_logits(logits: Tensor, labels: Tensor) -> Tensor:
    """The logits with the label's at minus infinity."""
    return logits.scatter(-1, labels[..., None], -torch.inf)


def margin(logits: Tensor, labels: Tensor) -> Tensor:
    """The log-odds of the label. Its gradient points as that of `log p(label)` does, but never saturates."""
    return label_logit(logits, labels) - other_logits(logits, labels).logsumexp(-1)


def rank_margin(logits: Tensor, labels: Tensor, rank: int) -> Tensor:
    """The label's lead over the `rank`-th best other class: negative once the label is outside the top `rank`."""
    return label_logit(logits, labels) - other_logits(logits, labels).topk(rank).values[..., -1]


def logit_ratio(logits: Tensor, labels: Tensor) -> Tensor:
    """Minus the DLR loss (Croce and Hein 2020), which no scaling changes. With two classes it is the plain lead."""
    if logits.shape[-1] < 3:
        return rank_margin(logits, labels, 1)
    top = logits.topk(3).values
    return rank_margin(logits, labels, 1) / (top[..., 0] - top[..., 2] + 1e-12)


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return -label_logit(logits.log_softmax(-1), labels)


def entropy(logits: Tensor) -> Tensor:
    log_p = logits.log_softmax(-1)
    return -(log_p.exp() * log_p).sum(-1)


def divergence(logits: Tensor, others: Tensor) -> Tensor:
    """KL(p ‖ q), with `p` from `logits` and `q` from `others`."""
    log_p = logits.log_softmax(-1)
    return (log_p.exp() * (log_p - others.log_softmax(-1))).sum(-1)


def log_mean_probability(each: Tensor) -> Tensor:
    """From logits (members, examples, classes)."""
    return each.log_softmax(-1).logsumexp(0) - math.log(each.shape[0])
