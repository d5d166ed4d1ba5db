"""The settings of the certified guard."""

from dataclasses import dataclass
from typing import Literal

from skelbbc.core.settings import validate
from skelbbc.defenses.post_train.base import SmallSettings


@dataclass(frozen=True, kw_only=True)
class CertifiedGuardSettings(SmallSettings):
    """The settings of `CertifiedGuard`: those of `SmallSettings`, and these.

    Args:
        eps: The budget to be certified at, with its unit, such as `5mm`. By default, the domain's.
        norm: The norm in which it is measured: `linf` or `l2`.
        tau: How far behind the small network's best logit a class may be, and still be open to the victim. Raising it
            brings clean accuracy nearer to the victim's, and lowers certified accuracy. By default it is chosen on
            validation data.
        max_loss: The points of the victim's validation accuracy, plain and balanced, that the chosen `tau` may lose.
        overshoot: It trains against this many times the budget.
        box: The fraction of that over which training bounds the logits, around an adversarial example. Raising it
            tightens the bounds, and lowers clean accuracy.

    Example:
        >>> from skelbbc.defenses import CertifiedGuard
        >>> settings = CertifiedGuardSettings(eps="5cm", norm="l2")
        >>> CertifiedGuard(torch.nn.Identity(), skelbbc.open_data("synthetic").domain, settings).threat
        L2(eps=0.05)
    """

    updates: int = 4800
    lr: float = 0.015
    label_smoothing: float = 0.0
    eps: str | None = None
    norm: Literal["linf", "l2"] = "linf"
    tau: float | None = None
    max_loss: float = 1.0
    overshoot: float = 1.5
    box: float = 0.2

    def __post_init__(self) -> None:
        super().__post_init__()
        validate(self, positive=("overshoot",), shares=("box",))
