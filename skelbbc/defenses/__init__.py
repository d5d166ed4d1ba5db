"""Defences: classifiers built around a frozen victim."""

from skelbbc.core.models import Defense
from skelbbc.defenses.bbc import BBC, BBCSettings

__all__ = ["BBC", "BBCSettings", "Defense"]
