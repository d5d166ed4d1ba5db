"""Backbones: modules from a motion batch to logits."""

from skelbbc.classifiers.registry import CLASSIFIERS, SIZES, create, load
from skelbbc.classifiers.stgcn import STGCN

__all__ = ["CLASSIFIERS", "SIZES", "STGCN", "create", "load"]
