"""What attacks and samplers need of a model: a frozen copy, its outputs, and the contract of a defence."""

import copy
import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import ClassVar

import torch
from torch import Tensor, nn

from skelbbc.core.errors import DataError, UsageError
from skelbbc.core.examples import Examples


class Defense(nn.Module):
    """A classifier built around a victim.

    One that sets `randomized` also takes `streams`, a `Streams`, as the second argument of `forward`. One that can
    reject inputs overrides `rejection_score`.
    """

    kind: ClassVar[str]
    randomized: bool = False

    def __init__(self, victim: nn.Module) -> None:
        super().__init__()
        self.victim = freeze(victim, fold=False)

    def train(self, mode: bool = True) -> "Defense":
        """Training a defence never moves its victim's BatchNorm statistics."""
        self.training = mode
        for child in self.children():
            if child is not self.victim:
                child.train(mode)
        return self

    def folded(self) -> "Defense":
        return copy.deepcopy(self, {id(self.victim): freeze(self.victim)})

    def rejection_score(self, inputs: Tensor) -> Tensor | None:
        """Higher for inputs that should be rejected."""
        return None


def freeze(model: nn.Module, *, fold: bool = True) -> nn.Module:
    """A copy of `model` in eval mode with no weight gradients, in its faster `folded()` form where it has one."""
    frozen = copy.deepcopy(model).eval()
    if fold and callable(folded := getattr(frozen, "folded", None)):
        frozen = folded().eval()
    for module in frozen.modules():
        if isinstance(module, nn.RNNBase):  # cuDNN gives input gradients only in train mode
            module.dropout, module.training = 0.0, True
    return frozen.requires_grad_(False)


def device_of(model: nn.Module) -> torch.device:
    tensor = next(itertools.chain(model.parameters(), model.buffers()), None)
    return torch.device("cpu") if tensor is None else tensor.device


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Plain float32: no autocast, and none of the TF32 that cuDNN uses by default."""
    allowed, torch.backends.cudnn.allow_tf32 = torch.backends.cudnn.allow_tf32, False
    try:
        with torch.autocast(device.type, enabled=False):
            yield
    finally:
        torch.backends.cudnn.allow_tf32 = allowed


@torch.no_grad()
def predict(model: nn.Module, examples: Examples, batch_size: int = 32) -> Tensor:
    """The logits of all examples, on the CPU."""
    frozen, device = freeze(model, fold=False), device_of(model)
    with full_precision(device):
        return torch.cat([frozen(batch.inputs.to(device)).cpu() for batch in examples.batches(batch_size)])


def accuracy(model: nn.Module, examples: Examples, batch_size: int = 32) -> float:
    return int((predict(model, examples, batch_size).argmax(1) == examples.labels).sum()) / len(examples)


def check_logits(logits: Tensor, labels: Tensor) -> None:
    """Refuse outputs that are not one score per class, with a class for every label."""
    if logits.ndim != 2 or logits.shape[1] < 2:
        raise DataError(f"The model must give logits (examples, 2 or more classes), not {tuple(logits.shape)}.")
    if labels.min() < 0 or labels.max() >= logits.shape[1]:
        raise DataError(
            f"The model has classes 0 to {logits.shape[1] - 1}, but labels run from {labels.min()} to {labels.max()}."
        )


def logits_and_features(model: nn.Module, inputs: Tensor) -> tuple[Tensor, Tensor]:
    """The logits and the last latent features.

    Those come from `forward_features` and `forward_head` if the model has both, else they are the input of the last
    `nn.Linear` that runs.
    """
    body, head = getattr(model, "forward_features", None), getattr(model, "forward_head", None)
    if callable(body) and callable(head):
        features = body(inputs)
        return head(features), features.flatten(1)
    seen: list[Tensor] = []
    linear = (module for module in model.modules() if isinstance(module, nn.Linear))
    hooks = [module.register_forward_pre_hook(lambda _, given: seen.append(given[0])) for module in linear]
    try:
        logits = model(inputs)
    finally:
        for hook in hooks:
            hook.remove()
    if not seen or len(seen[-1]) != len(inputs):
        raise UsageError(
            f"Cannot find the latent features of {type(model).__name__}: it does not end in an nn.Linear with one row "
            "per example. Give it forward_features and forward_head methods, or use its logits."
        )
    return logits, seen[-1].flatten(1)
