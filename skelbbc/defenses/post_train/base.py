"""What the defences share that train a small network: its settings, its fitting and its weights."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import ClassVar, Generic, Self, TypedDict, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from skelbbc.classifiers.folded.small_network import FoldedConvolutions
from skelbbc.core.arrays import as_inputs
from skelbbc.core.defense import Defense
from skelbbc.core.domain import Domain
from skelbbc.core.errors import DataError, UsageError
from skelbbc.core.examples import Examples, LabelledData, TensorExamples, as_examples
from skelbbc.core.metadata import using_metadata
from skelbbc.core.models import check_logits, check_weights, device_of, predict
from skelbbc.core.seeds import check_seed
from skelbbc.core.settings import validate
from skelbbc.core.small import SmallNetwork
from skelbbc.defenses.base import ConfiguredDefense
from skelbbc.defenses.loading import check_input_shape, required_weight
from skelbbc.motion.small import SmallMotionNetwork
from skelbbc.training import TrainingSettings, train_classifier
from skelbbc.training.divergence import RUN_STAYS_USABLE
from skelbbc.training.loop import seeded
from skelbbc.training.supervised import CrossEntropy

_SAMPLE = 128  # examples, for a network's statistics
_FEWEST_EPOCHS, _MOST_EPOCHS = 10, 1000


@dataclass(frozen=True, kw_only=True)
class SmallSettings:
    """The small network, and how it is trained.

    Args:
        width: The network's channels.
        epochs: The passes over the training examples. By default, as many as make `updates`, from 10 to 1000.
        updates: The number of optimiser steps to aim for, if `epochs` is not given.
        batch_size: The examples in an update.
        lr, weight_decay: Those of AdamW.
        label_smoothing: That of the cross-entropy.
        labels: Whether it learns from the labels. Otherwise it learns from the victim's predictions.
    """

    width: int = 96
    epochs: int | None = None
    updates: int = 2400
    batch_size: int = 32
    lr: float = 0.005
    weight_decay: float = 0.05
    label_smoothing: float = 0.1
    labels: bool = True

    def __post_init__(self) -> None:
        validate(self, positive=("width", "epochs", "updates", "batch_size", "lr"), shares=("label_smoothing",))

    def training(self, examples: int) -> TrainingSettings:
        enough = math.ceil(self.updates / math.ceil(examples / self.batch_size))
        epochs = self.epochs or min(max(enough, _FEWEST_EPOCHS), _MOST_EPOCHS)
        return TrainingSettings(
            epochs=epochs,
            batch_size=self.batch_size,
            lr=self.lr,
            weight_decay=self.weight_decay,
            label_smoothing=self.label_smoothing,
            precision="float32",
        )


class SmallSummary(TypedDict, total=False):
    """What the last `fit` did. A run keeps it in `model.json`."""

    steps: int
    epochs: int
    tau: float  # of a certified guard


S_co = TypeVar("S_co", bound=SmallSettings, covariant=True)


class WithSmallNetwork(ConfiguredDefense[S_co]):
    """Subclasses give their objective, and say in `forward` how the network and the victim make one answer."""

    Settings: ClassVar[type[S_co]]
    Objective: ClassVar[type["SmallObjective[WithSmallNetwork[SmallSettings]]"]]

    def __init__(self, victim: nn.Module, domain: Domain, settings: S_co | None = None) -> None:
        super().__init__(victim, domain, settings or self.Settings())
        self.small: SmallNetwork | None = None  # its shape is known once there is data
        self.summary: SmallSummary = {}

    @property
    def network(self) -> SmallNetwork:
        if self.small is None:
            raise UsageError(f"This {self.kind} has no network yet. Call fit() or load_weights() first.")
        return self.small

    def folded(self) -> Defense:
        copied = super().folded()
        if isinstance(small := copied.small, SmallMotionNetwork):
            for name, part in small.named_children():
                if isinstance(part, nn.Sequential):
                    setattr(small, name, FoldedConvolutions(part))
        return copied

    def fit(
        self,
        train: LabelledData | Tensor | NDArray[np.generic],
        val: LabelledData | None = None,
        *,
        seed: int = 0,
        checkpoint: Path | None = None,
    ) -> Self:
        """It keeps the last epoch, so `val` goes unused. With `labels` off, `train` may be the inputs alone."""
        check_seed(seed, global_generator=True)
        examples = self._labelled(train)
        sample = next(examples.limit(_SAMPLE).batches(_SAMPLE)).to(device_of(self.victim))
        self.domain.check(sample.inputs)
        with torch.no_grad(), using_metadata(sample[:2].extras):
            logits = self.victim(sample[:2].inputs)
        check_logits(logits, examples.labels)
        self.shape = sample.inputs.shape[1:]
        self.small = self._build(self.shape, logits.shape[1], seed)
        self.small.start(sample.inputs)
        self._train(self.network, examples, seed, checkpoint)
        self.eval()
        return self

    def _labelled(self, data: LabelledData | Tensor | NDArray[np.generic]) -> Examples:
        """With the labels that it is to learn."""
        if isinstance(data, Tensor | np.ndarray):
            if self.settings.labels:
                raise UsageError("A tensor of inputs has no labels. Give (input, label) pairs, or set labels to false.")
            data = TensorExamples(inputs := as_inputs(data), torch.zeros(len(inputs)))
        examples = as_examples(data)
        if not len(examples):
            raise DataError("There are no training examples.")
        if not self.settings.labels:
            examples = examples.subset(range(len(examples)))
            examples.labels = predict(self.victim, examples, self.settings.batch_size).argmax(1)
        return examples

    def _train(self, network: nn.Module, examples: Examples, seed: int, checkpoint: Path | None) -> None:
        training = self.settings.training(len(examples))
        outcome = train_classifier(
            network,
            self.domain,
            examples,
            None,
            training,
            seed=seed,
            checkpoint=checkpoint,
            objective=partial(self.Objective, defense=self),
            title=f"Training {self.kind}",
        )
        self.summary = {"steps": outcome.steps, "epochs": training.epochs}

    def _build(self, shape: torch.Size, classes: int, seed: int) -> SmallNetwork:
        with seeded(torch.device("cpu"), seed, 0):
            passing = getattr(self.settings, "passing", None)  # only a network with a decoder has this setting
            network = self.domain.small_network(shape, classes, self.settings.width, passing)
        return network.to(device_of(self.victim))

    def weights(self) -> dict[str, Tensor]:
        """The small network's, and the shape of an input."""
        return {**self.network.state_dict(), "shape": torch.tensor(self.shape)}

    def load_weights(self, weights: Mapping[str, Tensor]) -> Self:
        sizes = required_weight(self, weights, "shape", ("axes",)).tolist()
        check_input_shape(self, self.domain, "shape", sizes)
        network = self._build(torch.Size(sizes), len(required_weight(self, weights, "head.bias", ("classes",))), 0)
        state = {key: value for key, value in weights.items() if key != "shape"}
        check_weights(self, state, network.state_dict(), sized_by="'shape' and 'head.bias'")
        network.load_state_dict(state)
        self.small, self.shape = network, torch.Size(sizes)
        self.eval()
        return self


D_co = TypeVar("D_co", bound=WithSmallNetwork[SmallSettings], covariant=True)


class SmallObjective(CrossEntropy, Generic[D_co]):
    """The loss of a small network, for a defence of the type `D_co`. `settings` are those of the training loop."""

    def __init__(
        self, domain: Domain, settings: TrainingSettings, weights: Tensor, precision: torch.dtype, *, defense: D_co
    ) -> None:
        super().__init__(domain, settings, weights, precision)
        self.defense = defense

    def advice(self) -> str:
        return f"{super().advice()} {RUN_STAYS_USABLE}"
