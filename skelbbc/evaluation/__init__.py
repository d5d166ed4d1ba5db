"""Figures from attack results."""

from skelbbc.evaluation.summary import summarize, wilson_interval

__all__ = ["summarize", "wilson_interval"]
