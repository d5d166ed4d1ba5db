"""Training a small network on adversaries, with the loss of TRADES."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from skelbbc.attacks import PGD
from skelbbc.core.domain import Domain
from skelbbc.core.examples import Batch
from skelbbc.core.losses import divergence
from skelbbc.core.streams import Streams
from skelbbc.defenses.post_train.base import SmallObjective, SmallSettings, WithSmallNetwork
from skelbbc.defenses.retraining.pgd_at import PGDAT


@dataclass(frozen=True, kw_only=True)
class RobustSettings(SmallSettings):
    eps: str | None = None  # the budget to withstand, with its unit
    norm: str = "linf"
    reach: str | None = None
    overshoot: float = 1.5  # it trains at this many times the budget
    attack_steps: int = 1
    beta: float = 3.0

    def attack(self, domain: Domain) -> PGD:
        """On the margin, from a random start. A single step spans 1.25 budgets (Wong et al. 2020)."""
        threat = domain.threat(self.norm, self.eps, self.reach)
        larger = self.overshoot * threat.eps
        threat = replace(threat, eps=max(1, round(larger)) if threat.norm == "l0" else larger)
        stride = min(1.25, 2.5 / self.attack_steps)
        return PGDAT(domain, threat=threat, attack_steps=self.attack_steps, attack_stride=stride).pgd()


class RobustObjective(SmallObjective):
    def example_losses(self, model: nn.Module, batch: Batch) -> Tensor:
        targets = self.targets(batch)
        moved = self.adversaries(model, model, batch.inputs, targets)
        return self.trades(model(torch.cat([batch.inputs, moved])), targets)

    def adversaries(self, model: nn.Module, logits: Callable[[Tensor], Tensor], inputs: Tensor, aims: Tensor) -> Tensor:
        """Against `logits`, with `model` in eval mode."""
        defense: Any = self.defense
        model.eval()
        moved: Tensor = defense.attack.perturb(
            logits, inputs, aims if aims.ndim == 1 else aims.argmax(1), Streams.fresh(inputs)
        )
        model.train()
        return moved

    def trades(self, both: Tensor, targets: Tensor) -> Tensor:
        """From the logits of the clean inputs, followed by those of their adversaries."""
        clean, attacked = both.chunk(2)
        loss: Tensor = self.cross_entropy(clean, targets) + self.own.beta * divergence(clean, attacked)
        return loss


class WithRobustNetwork(WithSmallNetwork):
    Objective = RobustObjective

    def __init__(self, victim: nn.Module, domain: Domain, settings: RobustSettings | None = None) -> None:
        super().__init__(victim, domain, settings)
        self.attack = self.settings.attack(domain)
