"""Ordinary training of a classifier, by cross-entropy."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from skelbbc.core.domain import Domain
from skelbbc.core.examples import Batch, as_examples
from skelbbc.core.models import accuracy
from skelbbc.core.settings import validate
from skelbbc.training.loop import Objective, Outcome, Schedule, fit

_WARM_UP = 0.1  # the share of training over which the rate rises


@dataclass(frozen=True, kw_only=True)
class TrainingSettings:
    epochs: int = 120
    batch_size: int = 32
    optimizer: Literal["adamw", "sgd"] = "adamw"  # SGD has Nesterov momentum 0.9
    lr: float = 0.01  # the peak, between a linear warm-up and a cosine decay
    weight_decay: float = 0.05
    augment: bool = True

    def __post_init__(self) -> None:
        validate(self, positive=("epochs", "batch_size", "lr"))

    def rate(self, done: float) -> float:
        if done < _WARM_UP:
            return self.lr * (0.04 + 0.96 * done / _WARM_UP)
        return self.lr * (1 + math.cos(math.pi * (done - _WARM_UP) / (1 - _WARM_UP))) / 2


class CrossEntropy(Objective):
    def __init__(self, domain: Domain, augment: bool) -> None:
        super().__init__()
        self.domain, self.augment = domain, augment

    def losses(self, model: nn.Module, batch: Batch) -> Iterator[Tensor]:
        inputs = self.domain.augment(batch.inputs) if self.augment else batch.inputs
        yield nn.functional.cross_entropy(model(inputs), batch.labels)


def train_classifier(
    model: nn.Module,
    domain: Domain,
    train: Dataset[Any],
    val: Dataset[Any] | None = None,
    settings: TrainingSettings | None = None,
    *,
    seed: int = 0,
    checkpoint: Path | None = None,
) -> Outcome:
    """Train `model` in place. With `val`, keep the latest of the epochs that were most accurate on it."""
    settings, examples = settings or TrainingSettings(), as_examples(train)
    held_out = None if val is None else as_examples(val)
    batch_size = max(1, min(settings.batch_size, len(examples)))
    per_epoch = math.ceil(len(examples) / batch_size)
    optimizer: torch.optim.Optimizer
    if settings.optimizer == "sgd":
        optimizer = torch.optim.SGD(model.parameters(), momentum=0.9, nesterov=True, weight_decay=settings.weight_decay)
    else:
        optimizer = torch.optim.AdamW(model.parameters(), weight_decay=settings.weight_decay)
    return fit(
        model,
        examples,
        CrossEntropy(domain, settings.augment),
        optimizer,
        Schedule(settings.epochs * per_epoch, batch_size, per_epoch, settings.rate),
        score=(lambda: accuracy(model, held_out, batch_size)) if held_out else None,
        seed=seed,
        checkpoint=checkpoint,
        title="Training the victim",
    )
