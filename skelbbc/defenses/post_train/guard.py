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
    """The settings of `Guard`: those of `RobustSettings`, and these.

    Args:
        weight: α, the small network's fraction of the answer. Lowering it improves clean accuracy and lowers
            robustness.
        sharpness: The factor on the small network's logits, as adversarial training leaves it unsure of everything.

    Example:
        >>> from skelbbc.defenses import Guard, GuardSettings
        >>> Guard(nn.Identity(), skelbbc.open_data("synthetic").domain, GuardSettings(weight=0.6))
        Guard(victim=Identity, weight=0.6)
    """

    weight: float = 0.8
    sharpness: float = 2.0

    def __post_init__(self) -> None:
        super().__post_init__()
        validate(self, positive=("sharpness",))
        if not 0 < self.weight < 1:
            raise UsageError(f"The setting weight must lie between 0 and 1, not {self.weight}.")


class Control(WithRobustNetwork[RobustSettings]):
    """The guard's small network alone, as a baseline: if it does as well as the guard, the victim adds nothing.

    With the guard's settings and seed it has the guard's weights. Its predictions never use the victim.

    Args:
        victim: The classifier to defend. A frozen copy is kept, so the original never changes.
        domain: The kind of data, such as a store's `.domain`.
        settings: A `RobustSettings`.

    Example:
        >>> data = skelbbc.open_data("synthetic")
        >>> victim = nn.Sequential(nn.Flatten(), nn.Linear(60 * 25 * 3, 13))  # any classifier of its clips
        >>> quick = skelbbc.defenses.RobustSettings(width=16, epochs=1)
        >>> defended = Control(victim, data.domain, quick).fit(data.split("train").limit(130))
        >>> clips = data.batch(range(4)).inputs
        >>> torch.equal(defended(clips), defended.network(clips))
        True
    """

    kind, Settings = "control", RobustSettings

    def forward(self, inputs: Tensor) -> Tensor:
        logits: Tensor = self.network(inputs)
        return logits


class Guard(WithRobustNetwork[GuardSettings]):
    """Mix the victim's probabilities with those of a small robust network (after Bai et al. 2024).

    The answer is `(1 − α)·p_victim + α·p_small`. Where the small network's top class leads by more than `(1 − α)/α`, no
    output of the victim can overrule it. `fit` trains that network, and needs no gradients of the victim.

    Args:
        victim: The classifier to defend. A frozen copy is kept, so the original never changes.
        domain: The kind of data, such as a store's `.domain`.
        settings: A `GuardSettings`.

    Example:
        >>> data = skelbbc.open_data("synthetic")
        >>> victim = nn.Sequential(nn.Flatten(), nn.Linear(60 * 25 * 3, 13))  # any classifier of its clips
        >>> quick = skelbbc.defenses.GuardSettings(width=16, epochs=1)
        >>> defended = Guard(victim, data.domain, quick).fit(data.split("train").limit(130))
        >>> clips = data.batch(range(4)).inputs
        >>> bool((defended(clips).exp() >= 0.199 * victim(clips).softmax(1)).all())  # the victim has a fifth of the say
        True
    """

    kind, Settings = "guard", GuardSettings

    def forward(self, inputs: Tensor) -> Tensor:
        return self.logits_and_features(inputs)[0]

    def logits_and_features(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Heads that read these features can learn another mixture."""
        weight, victim, small = self.settings.weight, self.victim(inputs), self.network(inputs)
        sharp = (self.settings.sharpness * small).log_softmax(1)
        mixed = torch.stack([victim.log_softmax(1) + math.log(1 - weight), sharp + math.log(weight)]).logsumexp(0)
        return mixed, torch.cat([victim, small], 1)

    def parts(self) -> dict[str, nn.Module]:
        return {"the small network": self.network, "both branches": BothBranches(self.victim, self.network)}


class BothBranches(nn.Module):
    """No softmax saturates here, so a gradient moves both branches towards one wrong class.

    The victim's logits are scaled down, as most of the budget must go to the robust branch.
    """

    def __init__(self, victim: nn.Module, small: nn.Module) -> None:
        super().__init__()
        self.victim, self.small = victim, small

    def forward(self, inputs: Tensor) -> Tensor:
        logits: Tensor = self.small(inputs) + 0.03 * self.victim(inputs)
        return logits
