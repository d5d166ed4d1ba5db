"""The settings of a classifier's training, and what follows from them."""

import math
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn

from skelbbc.core.errors import UsageError
from skelbbc.core.settings import validate


@dataclass(frozen=True, kw_only=True)
class TrainingSettings:
    epochs: int = 120
    batch_size: int = 32  # in one pass through the model
    accumulate: int = 1  # passes in one update
    optimizer: Literal["adamw", "adam", "sgd"] = "adamw"  # SGD has Nesterov momentum 0.9
    lr: float = 0.01  # the peak
    warm_up: float = 0.1  # the share of training over which the rate rises
    decay: str = "cosine"  # or the shares of training at which the rate is divided by ten, such as 0.5,0.8
    weight_decay: float = 0.05
    label_smoothing: float = 0.0
    class_weights: str = "none"  # `balanced`, or a number for each class
    select: Literal["balanced", "accuracy"] = "balanced"  # the validation figure that chooses the epoch
    precision: Literal["auto", "float32", "bfloat16", "float16"] = "auto"  # mixed on CUDA
    augment: bool = True
    augmentation: str = "default"  # one of the domain's

    def __post_init__(self) -> None:
        validate(self, positive=("epochs", "batch_size", "accumulate", "lr"), shares=("warm_up", "label_smoothing"))
        if self.decay != "cosine":
            _numbers("decay", self.decay, "cosine, or shares of training such as 0.5,0.8", 1)
        if self.class_weights not in ("none", "balanced"):
            _numbers("class_weights", self.class_weights, "none, balanced, or a number above 0 for each class")

    def rate(self, done: float) -> float:
        if done < self.warm_up:
            return self.lr * (0.04 + 0.96 * done / self.warm_up)
        if self.decay != "cosine":
            return self.lr * 0.1 ** sum(done >= float(share) - 1e-6 for share in self.decay.split(","))
        return self.lr * (1 + math.cos(math.pi * (done - self.warm_up) / (1 - self.warm_up))) / 2

    def optimizer_for(self, model: nn.Module) -> torch.optim.Optimizer:
        if self.optimizer == "sgd":
            return torch.optim.SGD(model.parameters(), momentum=0.9, nesterov=True, weight_decay=self.weight_decay)
        kind = torch.optim.Adam if self.optimizer == "adam" else torch.optim.AdamW
        return kind(model.parameters(), weight_decay=self.weight_decay)

    def weights_for(self, labels: Tensor) -> Tensor:
        """The weight of each class."""
        counts = labels.bincount()
        if self.class_weights in ("none", "balanced"):
            return 1 / counts.clamp(min=1) if self.class_weights == "balanced" else torch.ones(len(counts))
        if len(weights := self.class_weights.split(",")) < len(counts):
            raise UsageError(f"class_weights has {len(weights)} numbers, but there are {len(counts)} classes.")
        return torch.tensor(list(map(float, weights)))

    def dtype_on(self, device: torch.device) -> torch.dtype:
        if self.precision != "auto":
            return {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}[self.precision]
        if device.type != "cuda":
            return torch.float32
        return torch.bfloat16 if torch.cuda.get_device_capability(device)[0] >= 8 else torch.float16


def _numbers(name: str, text: str, wanted: str, below: float = math.inf) -> None:
    try:
        valid = all(0 < float(part) < below for part in text.split(","))
    except ValueError:
        valid = False
    if not valid:
        raise UsageError(f"The setting {name} must be {wanted}; not '{text}'.")
