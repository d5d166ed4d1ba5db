"""The guard: a small robust network beside the victim (after Bai et al. 2024), and that network alone as a control."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from skelbbc.core.errors import UsageError
from skelbbc.core.settings import validate
from skelbbc.defenses.post_train.robust import RobustSettings, WithRobustNetwork


@dataclass(frozen=True, kw_only=True)
class GuardSettings(RobustSettings):
    weight: float = 0.8  # α, the small network's share of the answer
    sharpness: float = 2.0  # the factor on its logits, as adversarial training leaves it unsure of everything

    def __post_init__(self) -> None:
        super().__post_init__()
        validate(self, positive=("sharpness",))
        if not 0 < self.weight < 1:
            raise UsageError(f"The setting weight must lie between 0 and 1, not {self.weight}.")


class Control(WithRobustNetwork):
    """The guard's network alone: with the same settings and seed, it has the same weights. It never asks the victim."""

    kind, Settings = "control", RobustSettings

    def forward(self, inputs: Tensor) -> Tensor:
        logits: Tensor = self.network(inputs)
        return logits


class Guard(WithRobustNetwork):
    """`(1 − α)·p_victim + α·p_small`. Where the small network leads by `(1 − α)/α`, no victim can overrule it."""

    kind, Settings = "guard", GuardSettings

    def forward(self, inputs: Tensor) -> Tensor:
        return self.logits_and_features(inputs)[0]

    def logits_and_features(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Heads that read these features can learn another mixture."""
        weight, theirs, own = self.settings.weight, self.victim(inputs), self.network(inputs)
        sharp = (self.settings.sharpness * own).log_softmax(1)
        mixed = torch.stack([theirs.log_softmax(1) + math.log(1 - weight), sharp + math.log(weight)]).logsumexp(0)
        return mixed, torch.cat([theirs, own], 1)

    def parts(self) -> dict[str, nn.Module]:
        return {"the small network": self.network, "both branches": _Both(self.victim, self.network)}


class _Both(nn.Module):
    """No softmax saturates here, so a gradient moves both branches towards one wrong class.

    The victim's logits are scaled down, as most of the budget must go to the robust branch.
    """

    def __init__(self, victim: nn.Module, small: nn.Module) -> None:
        super().__init__()
        self.victim, self.small = victim, small

    def forward(self, inputs: Tensor) -> Tensor:
        logits: Tensor = self.small(inputs) + 0.03 * self.victim(inputs)
        return logits
