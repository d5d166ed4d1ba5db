"""Teaching a small network to rewrite inputs, so that the victim reads in them what the network has seen."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from skelbbc.core.domain import Domain
from skelbbc.core.errors import UsageError
from skelbbc.core.examples import Batch
from skelbbc.core.models import freeze
from skelbbc.core.norms import per_example
from skelbbc.core.settings import validate
from skelbbc.defenses.post_train.base import SmallObjective, SmallSettings

_BLEND = 0.6  # the most that another example is mixed in


@dataclass(frozen=True, kw_only=True)
class RewritingSettings(SmallSettings):
    updates: int = 3000
    decoding: float = 0.2  # the share of training that is the decoder's
    passing: float = 0.0  # the share of the input that reaches the victim as it is
    fidelity: float = 1.0  # the weight of the mean squared distance from the clean input, in the domain's units

    def __post_init__(self) -> None:
        super().__post_init__()
        validate(self, positive=("decoding",), shares=("decoding", "passing"))
        if self.decoding == 1:
            raise UsageError("The setting decoding must be below 1, or the encoder would learn nothing.")


def blended(domain: Domain, inputs: Tensor, shares: Tensor) -> Tensor:
    """Each input with its share of the one before it, wherever both have something."""
    others = inputs.roll(1, 0)
    weights = domain.constrain_gradient(per_example(shares, inputs).expand_as(inputs), others)
    return domain.constrain(inputs.lerp(others, weights), inputs)


class Rewriting(SmallObjective):
    """The encoder learns the classes, and is then frozen; the victim's large gradients would undo its robustness.

    The decoder learns to restore clean inputs. In the second half of its time it also learns to make the victim agree
    with the encoder, on blends of two examples, which lie near the boundaries. Only those steps run the victim.
    """

    def __init__(self, *usual: Any, **more: Any) -> None:
        super().__init__(*usual, **more)
        self.victim = freeze(self.defense.victim)

    def encoder_losses(self, model: nn.Module, batch: Batch) -> Tensor:
        raise NotImplementedError

    def spoiled(self, inputs: Tensor) -> Tensor:
        """What the decoder has to undo."""
        raise NotImplementedError

    def _stage(self) -> tuple[bool, float]:
        """Whether the decoder's stage has begun, and the share of the present stage that is done."""
        first = int((1 - self.own.decoding) * self.steps)
        return (True, (self.step - first) / (self.steps - first)) if self.step >= first else (False, self.step / first)

    def rate(self, planned: float) -> float:
        decoding, done = self._stage()
        return float(self.settings.lr * min(1, 2 - 2 * done) if decoding else self.settings.rate(done))

    def example_losses(self, model: Any, batch: Batch) -> Tensor:
        decoding, done = self._stage()
        if not decoding:
            return self.encoder_losses(model, batch)
        clean = blended(self.domain, batch.inputs, _BLEND * torch.rand_like(batch.labels, dtype=batch.inputs.dtype))
        with torch.no_grad():
            code = model.eval().encode(spoiled := self.spoiled(clean))
        rewritten = model.train().rewrite(spoiled, code)
        loss: Tensor = self.own.fidelity * (rewritten - clean).square().flatten(1).mean(1) / self.domain.unit**2
        if done < 0.5 and self.step + 1 < self.steps:
            return loss
        return loss + nn.functional.cross_entropy(self.victim(rewritten), code.logits.argmax(1), reduction="none")
