"""A few examples on which the forms of one frozen model are compared, for their results and for their speed."""

from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor, nn

from skelbbc.core.capabilities import is_randomized
from skelbbc.core.domain import Domain
from skelbbc.core.examples import Batch
from skelbbc.core.files import digest
from skelbbc.core.generators import PerExampleGenerator
from skelbbc.core.metadata import using_metadata

_EXAMPLES = 8


class TrialResult(NamedTuple):
    logits: Tensor
    gradient: Tensor | None


def architecture(model: nn.Module) -> str:
    """A hash of what a model's speed depends on: its kinds of layers and the shapes of its tensors."""
    tensors = chain(model.parameters(), model.buffers())
    return digest([[type(each).__name__ for each in model.modules()], [[*t.shape, str(t.dtype)] for t in tensors]])


@dataclass(frozen=True)
class Trial:
    """Every run has the same random draws, and leaves torch's generators as they were."""

    domain: Domain
    batch: Batch
    gradients: bool

    @classmethod
    def within(cls, domain: Domain, batch: Batch, gradients: bool) -> "Trial":
        """On examples from all over the batch."""
        return cls(domain, batch[:: -(-len(batch.labels) // _EXAMPLES)], gradients)

    @property
    def inputs(self) -> Tensor:
        return self.batch.inputs

    def describe(self, model: nn.Module) -> list[object]:
        return [architecture(model), list(self.inputs.shape[1:]), self.gradients]

    def run(self, model: nn.Module, like: TrialResult | None = None) -> TrialResult:
        """The gradient is that of the gap between the two largest logits: the model's own, or those of `like`."""
        inputs, device = self.inputs.detach().requires_grad_(self.gradients), self.inputs.device
        with (
            torch.random.fork_rng([device] * (device.type == "cuda")),
            torch.set_grad_enabled(self.gradients),
            using_metadata(self.batch.extras),
        ):
            draws = [PerExampleGenerator(torch.arange(len(inputs), device=device))] * is_randomized(model)
            logits = model(inputs, *draws).float()
            if not self.gradients:
                return TrialResult(logits, None)
            first, second = logits.gather(1, (logits if like is None else like.logits).topk(2).indices).unbind(1)
            (gradient,) = torch.autograd.grad((first - second).sum(), inputs)
        return TrialResult(logits.detach(), self.domain.constrain_gradient(gradient, self.inputs))
