"""Classifiers of images. They take values in [0, 1], and normalise them themselves."""

from skelbbc.classifiers.images.registry import CLASSIFIERS, create, load, stem_of

__all__ = ["CLASSIFIERS", "create", "load", "stem_of"]
