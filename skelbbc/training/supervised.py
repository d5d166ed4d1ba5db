"""Ordinary training of a classifier, by cross-entropy."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import torch
from torch import Tensor, nn

from skelbbc.core import parallel
from skelbbc.core.allocator import keep_freed_memory
from skelbbc.core.capabilities import has_separate_logits
from skelbbc.core.domain import Domain
from skelbbc.core.errors import UsageError
from skelbbc.core.examples import Batch, LabelledData, as_examples
from skelbbc.core.metadata import using_metadata
from skelbbc.core.models import accuracies, device_of, fast_path_settings
from skelbbc.training.divergence import lower_rate_advice
from skelbbc.training.loop import Objective, Outcome, Schedule, Update, fit, seeded
from skelbbc.training.precision import training_precision
from skelbbc.training.settings import TrainingSettings


class CrossEntropy(Objective):
    """A model with `separate_logits` is several classifiers in one, and each of them is trained on its own loss."""

    safe_rate = 1e-3  # the highest learning rate that is advised after divergence

    def __init__(self, domain: Domain, settings: TrainingSettings, weights: Tensor, precision: torch.dtype) -> None:
        super().__init__()
        self.domain, self.settings, self.weights, self.precision = domain, settings, weights, precision

    def losses(self, model: nn.Module, batch: Batch) -> Iterator[Update]:
        if self.settings.augment:  # every process augments the whole batch, so that their number does not matter
            batch = self.domain.augment_batch(batch, self.settings.augmentation)
        self.begin(model, batch)
        yield self._parts(model, batch)

    def begin(self, model: nn.Module, batch: Batch) -> None:
        """Every process sees the whole batch here, before it is divided into passes."""

    def example_losses(self, model: nn.Module, batch: Batch) -> Tensor:
        """For one pass."""
        return self.usual_loss(model, batch.inputs, batch.labels)

    def usual_loss(self, model: nn.Module, inputs: Tensor, labels: Tensor) -> Tensor:
        with self.mixed(inputs.device):
            outputs = model.separate_logits(inputs) if has_separate_logits(model) else [model(inputs)]
        return torch.stack([self.cross_entropy(logits, labels) for logits in outputs]).sum(0)

    def cross_entropy(self, logits: Tensor, labels: Tensor) -> Tensor:
        smoothing = self.settings.label_smoothing
        return nn.functional.cross_entropy(logits.float(), labels, reduction="none", label_smoothing=smoothing)

    def mixed(self, device: torch.device) -> AbstractContextManager[object]:
        return torch.autocast(device.type, self.precision) if self.precision.itemsize < 4 else nullcontext()

    def advice(self) -> str:
        if self.precision == torch.float16:
            return "Numbers above 65504 overflow in float16, so try --set precision=float32."
        if self.step == 0 < self.steps - 1:
            return (
                "That was before any update, so the learning rate is not the cause. Check that the model's outputs "
                "and its loss are finite, and that no setting is extreme."
            )
        return lower_rate_advice("lr", self.settings.lr, self.safe_rate)

    def _parts(self, model: nn.Module, batch: Batch) -> Iterator[Tensor]:
        device, processes, count = batch.inputs.device, parallel.size(), len(batch.labels)
        passes = min(count, processes * math.ceil(count / (self.settings.batch_size * processes)))
        fractions = self.weights[batch.labels] / self.weights[batch.labels].sum()
        own_draws = seeded(device, int(torch.randint(2**31, ())), parallel.rank()) if processes > 1 else nullcontext()
        with own_draws:
            for number in range(parallel.rank(), passes, processes):
                rows = slice(count * number // passes, count * (number + 1) // passes)
                with using_metadata(batch.extras, rows):
                    losses = self.example_losses(model, batch[rows])
                yield losses @ fractions[rows]


def train_classifier(
    model: nn.Module,
    domain: Domain,
    train: LabelledData,
    val: LabelledData | None = None,
    settings: TrainingSettings | None = None,
    *,
    seed: int = 0,
    checkpoint: Path | None = None,
    objective: Callable[[Domain, TrainingSettings, Tensor, torch.dtype], Objective] = CrossEntropy,
    title: str = "Training the victim",
) -> Outcome:
    """Train a classifier in place, by cross-entropy, and leave it in eval mode.

    Args:
        model: An `nn.Module` from a batch to logits. It is trained on the device that it is on.
        domain: The kind of data, which decides the augmentation.
        train: A split of a store, a `Dataset` of `(input, label)` pairs, or `(inputs, labels)` as tensors or arrays.
        val: Validation examples, in any of those forms. With them, the latest of the most accurate epochs is kept.
        settings: The epochs, the optimiser and so on. Without them, all have their defaults.
        seed: Decides the order of the examples, and all random draws.
        checkpoint: A file in which to save the progress, and from which to resume.
        objective: Makes another objective, from the domain, the settings, the class weights and the precision.
        title: What the progress bar and the errors call this job.

    Returns:
        The step whose weights were kept, and their validation score.

    Example:
        >>> inputs, labels = torch.tensor([[1.0, 0.0], [0.0, 1.0]]).view(2, 1, 1, 2), torch.tensor([0, 1])
        >>> model, domain = nn.Sequential(nn.Flatten(), nn.Linear(2, 2)), skelbbc.image.ImageDomain()
        >>> settings = skelbbc.training.TrainingSettings(epochs=50, lr=0.2, augment=False)
        >>> train_classifier(model, domain, (inputs, labels), (inputs, labels), settings).score
        1.0
        >>> model(inputs).argmax(1)
        tensor([0, 1])
    """
    settings, examples, device = settings or TrainingSettings(), as_examples(train), device_of(model)
    trains_halves = any(weight.dtype == torch.float16 and weight.requires_grad for weight in model.parameters())
    if trains_halves and settings.optimizer.startswith("adam"):
        raise UsageError(
            "The model's weights are float16, in which Adam's squared gradients round to zero, so it would diverge. "
            "Train it in float32, or with --set optimizer=sgd. A float16 model with --weights needs no training."
        )
    held_out = None if val is None or settings.select == "last" else as_examples(val)
    size = max(1, min(settings.batch_size * settings.accumulate, len(examples)))
    per_epoch = math.ceil(len(examples) / size)
    if fast_path_settings().enabled:
        keep_freed_memory()
    precision = training_precision(settings, model, examples, settings.epochs * per_epoch, checkpoint, title)
    return fit(
        model,
        examples,
        objective(domain, settings, settings.weights_for(examples.labels).to(device), precision),
        settings.optimizer_for(model),
        Schedule(settings.epochs * per_epoch, size, per_epoch, settings.rate),
        score=(lambda: accuracies(model, held_out, settings.batch_size)[settings.select]) if held_out else None,
        scale_losses=precision == torch.float16,
        seed=seed,
        checkpoint=checkpoint,
        title=title,
    )
