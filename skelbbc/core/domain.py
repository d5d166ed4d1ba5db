"""The contract that holds everything that differs between kinds of input."""

from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Any, Literal, Protocol

from torch import Tensor

from skelbbc.core.errors import choose
from skelbbc.core.examples import Batch

Recipe = Literal["paper", "authors"]


class Distance(Protocol):
    """A perceptual distance from a fixed batch of clean examples."""

    def __call__(self, moved: Tensor) -> Tensor:
        """One differentiable value per example."""

    def value_and_gradient(self, moved: Tensor) -> tuple[Tensor, Tensor]:
        """The values and their gradients, with no autograd graph."""


class Domain(ABC):
    """What training, samplers, defences and generic attacks may know about their inputs."""

    @property
    @abstractmethod
    def unit(self) -> float:
        """The typical spread of a coordinate. Step sizes are multiples of it, so they suit any scale of data."""

    @abstractmethod
    def check(self, inputs: Tensor) -> None:
        """Raise `DataError` unless `inputs` is a batch of this domain."""

    @abstractmethod
    def constrain(self, moved: Tensor, clean: Tensor) -> Tensor:
        """The nearest valid inputs that perturbing `clean` can give."""

    def constrain_gradient(self, gradient: Tensor, clean: Tensor) -> Tensor:
        """The gradient with zeros on the coordinates that can never move."""
        return gradient

    @abstractmethod
    def distance(self, clean: Tensor, recipe: Recipe = "paper") -> Distance:
        """The perceptual distance from `clean`, in the form that a BBC recipe uses. Lengths count in `unit`s."""

    @abstractmethod
    def noise(self, like: Tensor) -> Tensor:
        """Valid inputs of pure noise, for chains to start from."""

    @abstractmethod
    def augment(self, inputs: Tensor) -> Tensor:
        """Random variants with the same labels."""

    def augment_batch(self, batch: Batch, kind: str = "default") -> Batch:
        """`augment`, or another `kind` that the domain offers, with the extras kept in step."""
        return replace(batch, inputs=choose("augmentation", kind, {"default": self.augment})(batch.inputs))

    @abstractmethod
    def sizes(self, moved: Tensor, clean: Tensor) -> dict[str, Tensor]:
        """Named measures of how perceptible each example's perturbation is, in the data's units."""

    @abstractmethod
    def parse_size(self, text: str) -> float:
        """A size as a user writes it, with its unit, in the data's units."""

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """JSON data that is equal for equal domains."""
