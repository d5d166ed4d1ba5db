"""Defences: classifiers built around a frozen victim, and adversarial training to compare them with."""

from skelbbc.core.models import Defense
from skelbbc.defenses.adversarial_training import AdversarySettings, train_adversarially
from skelbbc.defenses.bbc import BBC, BBCSettings

__all__ = ["BBC", "AdversarySettings", "BBCSettings", "Defense", "train_adversarially"]
