"""Figures from attacks: the worst case, its curves, rejection, and the diagnostics of gradient masking."""

from skelbbc.evaluation.evaluating import Evaluation, evaluate
from skelbbc.evaluation.suites import SUITES, Suite
from skelbbc.evaluation.summary import summarize, wilson_interval

__all__ = ["SUITES", "Evaluation", "Suite", "evaluate", "summarize", "wilson_interval"]
