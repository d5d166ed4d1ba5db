"""The settings of a classifier's training, and what follows from them."""

import math
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn

from skelbbc.core.errors import UsageError
from skelbbc.core.settings import validate

_EACH_EPOCH = "^epoch"


@dataclass(frozen=True, kw_only=True)
class TrainingSettings:
    """How `train_classifier` trains. On the command line, `--set` changes any of these.

    Args:
        epochs: The number of passes over the training examples.
        batch_size: The examples in one pass through the model.
        accumulate: The number of such batches in one update.
        optimizer: `"adamw"`, `"adam"`, `"sgd"` with Nesterov momentum 0.9, or `"sgd-plain"` with ordinary momentum.
        lr: The peak learning rate.
        warm_up: The fraction of training over which the learning rate rises to its peak.
        decay: `"cosine"`; the fractions of training at which the rate is divided by ten, such as `"0.5,0.8"`; or a
            factor for each finished epoch, such as `"0.95^epoch"`.
        weight_decay: The optimiser's weight decay.
        label_smoothing: The fraction of each label's probability that is spread over all classes.
        class_weights: `"none"`, `"balanced"`, or a number for each class, such as `"1,5"`.
        select: The validation metric that chooses the epoch: `"balanced"` accuracy, or plain `"accuracy"`. `"last"`
            keeps the last epoch.
        precision: `"float32"`, `"bfloat16"` or `"float16"`. `"auto"` is mixed precision on CUDA, and on a CPU where
            bfloat16 is measured to be faster and gives the same gradient. Elsewhere it is float32.
        augment: Whether to augment the training examples.
        augmentation: Which of the domain's kinds of augmentation to use.

    Example:
        >>> settings = TrainingSettings(lr=0.1, warm_up=0, decay="0.5,0.8")
        >>> [round(settings.rate(done), 4) for done in (0.2, 0.6, 0.9)]
        [0.1, 0.01, 0.001]
    """

    epochs: int = 120
    batch_size: int = 32
    accumulate: int = 1
    optimizer: Literal["adamw", "adam", "sgd", "sgd-plain"] = "adamw"
    lr: float = 0.01
    warm_up: float = 0.1
    decay: str = "cosine"
    weight_decay: float = 0.05
    label_smoothing: float = 0.0
    class_weights: str = "none"
    select: Literal["balanced", "accuracy", "last"] = "balanced"
    precision: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    augment: bool = True
    augmentation: str = "default"

    def __post_init__(self) -> None:
        validate(self, positive=("epochs", "batch_size", "accumulate", "lr"), shares=("warm_up", "label_smoothing"))
        if self.decay != "cosine":
            wanted = f"cosine, fractions of training such as 0.5,0.8, or a factor below 1 such as 0.95{_EACH_EPOCH}"
            _numbers("decay", self.decay if "," in self.decay else self.decay.removesuffix(_EACH_EPOCH), wanted, 1)
        if self.class_weights not in ("none", "balanced"):
            _numbers("class_weights", self.class_weights, "none, balanced, or a number above 0 for each class")

    def rate(self, done: float) -> float:
        """The learning rate when the fraction `done` of training is done."""
        if done < self.warm_up:
            return self.lr * (0.04 + 0.96 * done / self.warm_up)
        if self.decay.endswith(_EACH_EPOCH):
            return self.lr * math.pow(float(self.decay.removesuffix(_EACH_EPOCH)), int(done * self.epochs + 1e-9))
        if self.decay != "cosine":
            return self.lr * 0.1 ** sum(done >= float(fraction) - 1e-6 for fraction in self.decay.split(","))
        return self.lr * (1 + math.cos(math.pi * (done - self.warm_up) / (1 - self.warm_up))) / 2

    def optimizer_for(self, model: nn.Module) -> torch.optim.Optimizer:
        if self.optimizer.startswith("sgd"):
            nesterov = self.optimizer == "sgd"
            return torch.optim.SGD(model.parameters(), momentum=0.9, nesterov=nesterov, weight_decay=self.weight_decay)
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
