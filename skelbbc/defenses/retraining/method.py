"""What a retraining method is, and what it is given for each pass."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import ClassVar, TypedDict, Unpack

import torch
from torch import Tensor, nn

from skelbbc.attacks import Attack
from skelbbc.core.bfloat16 import is_faster_in_bfloat16, set_bfloat16, switches_of
from skelbbc.core.capabilities import can_fold, can_reset
from skelbbc.core.defense import check_module
from skelbbc.core.domain import Domain, check_domain
from skelbbc.core.errors import DataError
from skelbbc.core.examples import Batch, LabelledData, as_examples
from skelbbc.core.generators import PerExampleGenerator
from skelbbc.core.json_types import JsonScalar
from skelbbc.core.metadata import using_metadata
from skelbbc.core.models import device_of, fast_path, freeze
from skelbbc.core.recurrent import compact_weights
from skelbbc.core.seeds import check_seed
from skelbbc.core.settings import changed, validate
from skelbbc.core.trial import Trial
from skelbbc.defenses.base import changed_settings
from skelbbc.training import Outcome, TrainingSettings, train_classifier
from skelbbc.training.divergence import RUN_STAYS_USABLE
from skelbbc.training.loop import seeded
from skelbbc.training.supervised import CrossEntropy

Forward = Callable[[Tensor], Tensor]
Factory = Callable[[], nn.Module]  # of a newly initialised model for the same inputs and classes


class FitOptions(TypedDict, total=False):
    """What `Retraining.train` passes on to the training loop."""

    seed: int
    checkpoint: Path | None


@dataclass(frozen=True)
class TrainingStep:
    """What a `Retraining` method's loss is given: the model under training, and the examples of one pass.

    The training loop makes it. In the signatures of the built-in methods it is called `lesson`.

    Args:
        model: The model under training, in train mode.
        helper: The second network that the method trains, if it has one.
        batch: The examples, already augmented.
        objective: The training loop's side, with its settings and its count of steps.

    Example:
        >>> class Talkative(skelbbc.defenses.Retraining):
        ...     def loss(self, step: TrainingStep):
        ...         print(step.progress, tuple(step.inputs.shape))
        ...         return step.cross_entropy(step.logits(step.inputs))
        >>> data = skelbbc.open_data("synthetic")
        >>> model = nn.Sequential(nn.Flatten(), nn.Linear(60 * 25 * 3, 13))
        >>> brief = skelbbc.training.TrainingSettings(epochs=1)
        >>> model = Talkative(data.domain).fit(model, data.split("train").limit(64), brief)
        0.0 (32, 1, 60, 25, 3)
        0.5 (32, 1, 60, 25, 3)
    """

    model: nn.Module
    helper: nn.Module | None
    batch: Batch
    objective: "Retrain"

    @property
    def inputs(self) -> Tensor:
        return self.batch.inputs

    @property
    def labels(self) -> Tensor:
        return self.batch.labels

    @property
    def progress(self) -> float:
        """The fraction of training that is done."""
        return self.objective.step / self.objective.steps

    @cached_property
    def frozen(self) -> nn.Module:
        """A copy of the model in eval mode."""
        return freeze(self.model, fold=False)

    def fast(self) -> nn.Module:
        """`frozen` as it is now, folded if it is a built-in backbone. On a GPU each fold would be compiled anew."""
        if not (self.inputs.is_cpu and can_fold(self.model)):
            return self.frozen
        with fast_path(bfloat16=False):
            folded = freeze(vars(self).get("frozen", self.model))  # a method may have changed that copy's weights
        if not switches_of(folded):  # a custom fold, which nothing here would check
            return self.frozen
        if self.objective.precision == torch.bfloat16:
            trial = Trial.within(self.objective.domain, self.batch, gradients=True)
            set_bfloat16(folded, is_faster_in_bfloat16(folded, trial))
        return folded

    def logits(self, inputs: Tensor, model: Forward | None = None) -> Tensor:
        """In train mode, and in the run's precision."""
        with self.objective.mixed(inputs.device):
            return (self.model if model is None else model)(inputs).float()

    def cross_entropy(self, logits: Tensor) -> Tensor:
        return self.objective.cross_entropy(logits, self.labels)

    def usual_loss(self, inputs: Tensor) -> Tensor:
        """What the victim was trained on, at these inputs."""
        return self.objective.usual_loss(self.model, inputs, self.labels)

    def attack(self, attack: Attack, model: Forward | None = None, *, start: int = 0) -> Tensor:
        """The inputs, with the rows from `start` on made adversarial. The target is the frozen model, or `model`."""
        batch = self.batch[start:]
        with using_metadata(batch.extras):
            target = self.fast() if model is None else model
            adversarial = attack.perturb(target, batch.inputs, batch.labels, PerExampleGenerator.fresh(batch.inputs))
        return torch.cat([self.inputs[:start], adversarial])


@dataclass(frozen=True)
class Retraining(ABC):
    """The base of the defences that train a model anew. Subclass it, and write `loss`.

    An instance holds a method's settings, which are its dataclass fields, and `fit` trains a model with them.

    Args:
        domain: The kind of data, such as a store's `.domain`.

    Example:
        >>> class NoisyTraining(Retraining):
        ...     def loss(self, step):
        ...         return step.usual_loss(step.inputs + 0.01 * torch.randn_like(step.inputs))
        >>> data = skelbbc.open_data("synthetic")
        >>> model = nn.Sequential(nn.Flatten(), nn.Linear(60 * 25 * 3, 13))
        >>> brief = skelbbc.training.TrainingSettings(epochs=1)
        >>> NoisyTraining(data.domain).fit(model, data.split("train"), brief) is model  # trained in place
        True
    """

    kind: ClassVar[str]
    training: ClassVar[Mapping[str, JsonScalar]] = {}  # its changes to the victim's training settings
    continues: ClassVar[bool] = False  # in a run, it starts from the victim's weights
    rejects: ClassVar[bool] = False  # its model is meant to be used with a threshold
    positive: ClassVar[tuple[str, ...]] = ()  # the settings that cannot be 0
    shares: ClassVar[tuple[str, ...]] = ()  # and those that cannot exceed 1

    domain: Domain

    def __init_subclass__(cls, **options: object) -> None:
        """Make the inherited `repr` the subclass's own, or `@dataclass` would replace it with a long one."""
        super().__init_subclass__(**options)
        cls.__repr__ = cls.__repr__  # type: ignore[method-assign]

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(changed_settings(self))})"

    def __post_init__(self) -> None:
        check_domain(self.domain)
        validate(self, positive=self.positive, shares=self.shares)

    @abstractmethod
    def loss(self, lesson: TrainingStep) -> Tensor:
        """One value for each example."""

    def network(self, model: nn.Module, another: Factory) -> nn.Module:
        """What is trained and kept."""
        return model

    def helper(self, smaller: Factory, example: Tensor) -> nn.Module | None:
        """What is trained beside it, and then dropped."""
        return None

    def deployed(self, network: nn.Module) -> nn.Module:
        return network

    def begin(self, lesson: TrainingStep) -> None:  # noqa: B027
        """Before each update's passes, with the first of its examples."""

    def adjust(self, network: nn.Module) -> None:  # noqa: B027
        """Change the finished gradients, just before an update."""

    def objective(self) -> type["Retrain"]:
        return Retrain

    def fit(
        self,
        model: nn.Module,
        train: LabelledData,
        settings: TrainingSettings | None = None,
        *,
        seed: int = 0,
        checkpoint: Path | None = None,
    ) -> nn.Module:
        """Train `model` in place with this method's loss, and keep the last epoch.

        Args:
            model: Any `nn.Module` from a batch to logits. A method that needs further networks copies it, and draws
                their weights anew.
            train: A split of a store, a `Dataset` of `(input, label)` pairs, or `(inputs, labels)` as tensors or NumPy
                arrays.
            settings: The epochs, optimiser and so on. By default, those of `TrainingSettings` and the method's own.
            seed: A whole number from 0, which decides all random draws.
            checkpoint: A file in which the job saves its progress, and from which it resumes.

        Returns:
            The classifier to use, in eval mode. For most methods that is `model` itself.
        """
        check_module(model, "model to train")
        check_seed(seed, global_generator=True)
        another = partial(_redrawn, model)
        with seeded(device_of(model), seed, 0):
            network = self.network(model, another)
        settings = settings or changed(TrainingSettings(), self.training)
        self.train(network, another, train, settings, seed=seed, checkpoint=checkpoint)
        return self.deployed(network).eval()

    def train(
        self,
        network: nn.Module,
        smaller: Factory,
        train: LabelledData,
        settings: TrainingSettings,
        **how: Unpack[FitOptions],
    ) -> Outcome:
        """It keeps the last epoch, as clean validation accuracy would favour an early, brittle one."""
        if not (examples := as_examples(train)):
            raise DataError("There are no training examples.")
        self.domain.check(examples.batch([0]).inputs)
        with seeded(device_of(network), how.get("seed", 0), 2):
            helper = self.helper(smaller, examples[0][0])
        both = network if helper is None else nn.ModuleDict({"model": network, "helper": helper}).to(device_of(network))
        objective = partial(self.objective(), method=self, network=network, helper=helper, examples=len(examples))
        title = f"Training {getattr(self, 'kind', type(self).__name__)}"
        return train_classifier(both, self.domain, examples, None, settings, objective=objective, title=title, **how)


class Retrain(CrossEntropy):
    """A method as an objective of the loop."""

    def __init__(
        self,
        domain: Domain,
        settings: TrainingSettings,
        weights: Tensor,
        precision: torch.dtype,
        *,
        method: Retraining,
        network: nn.Module,
        helper: nn.Module | None,
        examples: int,
    ) -> None:
        super().__init__(domain, settings, weights, precision)
        self.method, self.network, self.helper, self.examples = method, network, helper, examples

    def begin(self, model: nn.Module, batch: Batch) -> None:
        with using_metadata((first := batch[: self.settings.batch_size]).extras):
            self.method.begin(TrainingStep(self.network, self.helper, first, self))

    def example_losses(self, model: nn.Module, batch: Batch) -> Tensor:
        losses = self.method.loss(TrainingStep(self.network, self.helper, batch, self))
        return losses.expand(batch.labels.shape).float()

    def adjust(self, model: nn.Module) -> None:
        self.method.adjust(self.network)

    def advice(self) -> str:
        return f"{super().advice()} {RUN_STAYS_USABLE}"


def _redrawn(model: nn.Module) -> nn.Module:
    compact_weights(other := copy.deepcopy(model))
    for module in other.modules():
        if can_reset(module):
            module.reset_parameters()
    return other
