"""Adversarial frames (Zajac et al. 2019, as Stutz et al. 2020 run them)."""

from dataclasses import KW_ONLY, dataclass

from skelbbc.attacks.pgd import PGD
from skelbbc.core.threats import Linf
from skelbbc.image import Border, ImageDomain


@dataclass(frozen=True)
class Frame(PGD):
    """PGD on a border of the image alone, which by default changes freely."""

    positive, shares = (*PGD.positive, "width"), (*PGD.shares, "width")

    domain: ImageDomain
    _: KW_ONLY
    width: float = 0.1  # as a share of the shorter side
    stride: float = 0.1
    random_start: bool = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "threat", self.threat or Linf(1.0))
        super().__post_init__()
        object.__setattr__(self, "restriction", Border(self.width))
