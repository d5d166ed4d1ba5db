"""Classifiers: modules from a batch to logits. Those of images are in `images`."""

from skelbbc.classifiers.aagcn import AAGCN
from skelbbc.classifiers.ctrgcn import CTRGCN
from skelbbc.classifiers.custom.interface import Interface, Problem
from skelbbc.classifiers.custom.wrapping import wrap
from skelbbc.classifiers.msg3d import MSG3D
from skelbbc.classifiers.official import with_official_inputs
from skelbbc.classifiers.registry import CLASSIFIERS, create, load
from skelbbc.classifiers.sgn import SGN
from skelbbc.classifiers.sizes import SIZES
from skelbbc.classifiers.stgcn import STGCN
from skelbbc.classifiers.stgcnpp import STGCNPP
from skelbbc.classifiers.sttformer import STTFormer

__all__ = [
    "AAGCN",
    "CLASSIFIERS",
    "CTRGCN",
    "MSG3D",
    "SGN",
    "SIZES",
    "STGCN",
    "STGCNPP",
    "Interface",
    "Problem",
    "STTFormer",
    "create",
    "load",
    "with_official_inputs",
    "wrap",
]
