"""How many passes through a classifier a job takes, counted by running it on a tiny stand-in."""

import copy
from collections import Counter
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor, nn

T = TypeVar("T")
Passes = Counter[tuple[str, str]]  # examples, by the model's form and the kind of pass

_seen: Passes = Counter()


class StandIn(nn.Module):
    """It has gradients, but always answers the first class, so no attack on it stops early."""

    def __init__(self, values: int, classes: int = 10) -> None:
        super().__init__()
        self.form, self.hidden, self.head = "plain", nn.Linear(values, classes), nn.Linear(classes, classes)
        self.features = nn.Sequential(nn.Conv2d(3, 3, 1), nn.Conv2d(3, 3, 1))  # for the distance between images

    def forward(self, inputs: Tensor) -> Tensor:
        kind = "training" if self.training else "gradient" if inputs.requires_grad else "forward"
        _seen[self.form, kind if torch.is_grad_enabled() else "forward"] += len(inputs)
        inputs = self.features(inputs) if inputs.ndim == 4 else inputs
        scores = self.head(self.hidden(inputs.flatten(1))).tanh()
        return scores + 4 * torch.eye(scores.shape[1])[0]

    def folded(self) -> nn.Module:
        fast = copy.deepcopy(self)
        fast.form = "fast"
        return fast


def counted(job: Callable[[], T]) -> tuple[T, Passes]:
    """The job's result, and the passes through all stand-ins meanwhile."""
    _seen.clear()
    return job(), Counter(_seen)
