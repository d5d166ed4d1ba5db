"""Threat models: the perturbations that an attacker may make."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from skelbbc.core.errors import UsageError
from skelbbc.core.norms import direction, per_example, shorten
from skelbbc.core.streams import Streams


@dataclass(frozen=True)
class Threat(ABC):
    """A ball of radius `eps`, in the data's units, around each clean example."""

    eps: float

    def __post_init__(self) -> None:
        if not 0 <= self.eps < math.inf:
            raise UsageError(f"A budget must be finite and not negative, but it is {self.eps}.")

    @abstractmethod
    def _norm(self, change: Tensor) -> Tensor: ...

    @abstractmethod
    def _clip(self, change: Tensor) -> Tensor: ...

    @abstractmethod
    def _draw(self, like: Tensor, streams: Streams) -> Tensor: ...

    def measure(self, moved: Tensor, clean: Tensor) -> Tensor:
        """The size of each example's perturbation, in float64."""
        return self._norm((moved.double() - clean.double()).flatten(1))

    def allows(self, moved: Tensor, clean: Tensor) -> Tensor:
        return self.measure(moved, clean) <= self.eps * (1 + 1e-9)

    def project(self, moved: Tensor, clean: Tensor) -> Tensor:
        """The nearest allowed point. It rounds towards `clean`, so the budget holds far from the origin too."""
        change = self._clip(moved.double() - clean.double())
        rounded = (clean.double() + change).to(moved.dtype)
        overshot = (rounded.double() - clean.double()).abs() > change.abs()
        return torch.where(overshot, torch.nextafter(rounded, clean), rounded)

    def sample(self, clean: Tensor, streams: Streams) -> Tensor:
        """A random allowed point for each example."""
        return self.project(clean + self.eps * self._draw(clean, streams), clean)


class Linf(Threat):
    """No coordinate changes by more than `eps`."""

    def _norm(self, change: Tensor) -> Tensor:
        return change.abs().amax(1)

    def _clip(self, change: Tensor) -> Tensor:
        return change.clamp(-self.eps, self.eps)

    def _draw(self, like: Tensor, streams: Streams) -> Tensor:
        return 2 * streams.uniform(like.shape[1:]) - 1


class L2(Threat):
    """The whole perturbation is no longer than `eps`."""

    def _norm(self, change: Tensor) -> Tensor:
        return torch.linalg.vector_norm(change, dim=1)

    def _clip(self, change: Tensor) -> Tensor:
        return shorten(change, self.eps)

    def _draw(self, like: Tensor, streams: Streams) -> Tensor:
        return direction(streams.normal(like.shape[1:])) * per_example(streams.branch("radius").uniform(), like)


THREATS: dict[str, type[Threat]] = {"linf": Linf, "l2": L2}
