"""Bayesian Boundary Correction (Wang and Diao)."""

from skelbbc.defenses.bbc.model import BBC
from skelbbc.defenses.bbc.settings import BBCSettings

__all__ = ["BBC", "BBCSettings"]
