"""The purifier: a small network in front of the victim, which rewrites each input so that the victim stays right."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from skelbbc.core.examples import Batch
from skelbbc.core.extras import beside
from skelbbc.core.models import logits_and_features
from skelbbc.defenses.post_train.base import SmallObjective
from skelbbc.defenses.post_train.robust import RobustObjective, RobustSettings, WithRobustNetwork


@dataclass(frozen=True, kw_only=True)
class RewritingSettings:
    alone: float = 0.8  # the share of training that goes without the victim, which costs the most
    passing: float = 0.0  # the share of the input that passes straight through at first; it is learned
    fidelity: float = 1.0  # the weight of the mean squared distance from the clean input, in the domain's units


@dataclass(frozen=True, kw_only=True)
class PurifierSettings(RobustSettings, RewritingSettings):
    pass


class Rewriting(SmallObjective):
    """Two stages, each with its own rise and fall of the rate.

    In both, the network's own head learns the classes and its decoder the clean input. In the second, the victim's
    answers to what it decodes count too.
    """

    @property
    def first_stage(self) -> int:
        return int(self.own.alone * self.steps)

    @property
    def with_victim(self) -> bool:
        return self.step >= self.first_stage

    def rate(self, planned: float) -> float:
        first = self.first_stage
        return self.settings.rate((self.step - first) / (self.steps - first) if self.with_victim else self.step / first)

    def infidelity(self, rewritten: Tensor, clean: Tensor) -> Tensor:
        weighted: Tensor = self.own.fidelity * (rewritten - clean).square().flatten(1).mean(1) / self.domain.unit**2
        return weighted


class _Purifying(Rewriting, RobustObjective):
    def example_losses(self, model: Any, batch: Batch) -> Tensor:
        def whole(inputs: Tensor) -> Tensor:
            logits: Tensor = self.victim(model.rewrite(inputs, model.encode(inputs)))
            return logits

        targets, clean = self.targets(batch), batch.inputs
        both = torch.cat([clean, self.adversaries(model, whole if self.with_victim else model, clean, targets)])
        rewritten = model.rewrite(both, code := model.encode(both))
        loss = self.trades(model.head(code.pooled), targets) + self.infidelity(rewritten[len(clean) :], clean)
        if not self.with_victim:
            return loss
        with beside({name: torch.cat([values, values]) for name, values in batch.extras.items()}):
            return loss + self.trades(self.victim(rewritten), targets)


class Purifier(WithRobustNetwork):
    """`victim(rewrite(x))`: deterministic and differentiable. What it writes is for the victim, and no cleaned input."""

    kind, Settings, Objective, needs_gradients = "purifier", PurifierSettings, _Purifying, True

    def purify(self, inputs: Tensor) -> Tensor:
        return self.network.rewrite(inputs, self.network.encode(inputs))

    def forward(self, inputs: Tensor) -> Tensor:
        logits: Tensor = self.victim(self.purify(inputs))
        return logits

    def logits_and_features(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        return logits_and_features(self.victim, self.purify(inputs))

    def parts(self) -> dict[str, nn.Module]:
        return {"the purifier's encoder": self.network}
