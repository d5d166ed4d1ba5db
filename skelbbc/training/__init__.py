"""The one training loop, with the objective as an argument."""

from skelbbc.training.loop import Objective, Outcome, Schedule, fit
from skelbbc.training.poses import train_discriminator
from skelbbc.training.settings import TrainingSettings
from skelbbc.training.supervised import train_classifier

__all__ = ["Objective", "Outcome", "Schedule", "TrainingSettings", "fit", "train_classifier", "train_discriminator"]
