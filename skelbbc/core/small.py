"""The contract of the small network that a domain gives to defences, for a view of the input that is their own."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from torch import Tensor, nn

_SHARPNESS = 4.0  # of the probabilities that a decoder reads, as robust training leaves a network unsure of all


class Code(NamedTuple):
    """What a small network has made of a batch."""

    local: Tensor  # at a low resolution, in the network's own layout
    pooled: Tensor  # (examples, features)
    logits: Tensor

    @property
    def probabilities(self) -> Tensor:
        return (_SHARPNESS * self.logits).softmax(1)


class SmallNetwork(nn.Module, ABC):
    """A cheap classifier. One that was built with a decoder can also rewrite its input."""

    head: nn.Linear

    def start(self, sample: Tensor) -> None:
        """Take the statistics that it needs from some training inputs."""

    @abstractmethod
    def encode(self, inputs: Tensor) -> Code: ...

    def rewrite(self, inputs: Tensor, code: Code) -> Tensor:
        """Valid inputs: what is decoded from `code`, a learned pattern for its class, and a fraction of `inputs`."""
        raise NotImplementedError(f"A {type(self).__name__} has no decoder.")

    def forward(self, inputs: Tensor) -> Tensor:
        return self.encode(inputs).logits
