"""The contract of the small network that a domain gives to defences, for a view of the input that is their own."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from torch import Tensor, nn


class Code(NamedTuple):
    """What a small network has made of a batch."""

    local: Tensor  # at a low resolution, in the network's own layout
    pooled: Tensor  # (examples, features)


class SmallNetwork(nn.Module, ABC):
    """A cheap classifier. One that was built with a decoder can also rewrite its input."""

    head: nn.Linear

    def start(self, sample: Tensor) -> None:
        """Take the statistics that it needs from some training inputs."""

    @abstractmethod
    def encode(self, inputs: Tensor) -> Code: ...

    @abstractmethod
    def rewrite(self, inputs: Tensor, code: Code) -> Tensor:
        """Valid inputs: what is decoded from `code`, and a learned share of `inputs` that passes straight through."""

    def forward(self, inputs: Tensor) -> Tensor:
        logits: Tensor = self.head(self.encode(inputs).pooled)
        return logits
