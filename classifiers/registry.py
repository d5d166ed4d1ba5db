"""The built-in classifiers, by name and size."""

from collections.abc import Callable
from pathlib import Path

import torch
from torch import nn

from skelbbc.classifiers.ctrgcn import CTRGCN
from skelbbc.classifiers.msg3d import MSG3D
from skelbbc.classifiers.sgn import SGN
from skelbbc.classifiers.stgcn import STGCN
from skelbbc.core.errors import DataError, choose
from skelbbc.core.weights import differences, read_weights
from skelbbc.motion import Skeleton

CLASSIFIERS: dict[str, Callable[..., nn.Module]] = {"stgcn": STGCN, "ctrgcn": CTRGCN, "sgn": SGN, "msg3d": MSG3D}
SIZES = ("full", "small", "tiny")


def create(name: str, skeleton: Skeleton, classes: int, *, axes: int = 3, size: str = "full") -> nn.Module:
    return choose("classifier", name, CLASSIFIERS)(skeleton, classes, axes=axes, size=size)


def load(
    path: Path, name: str, skeleton: Skeleton, classes: int, *, axes: int = 3, size: str | None = None
) -> tuple[nn.Module, str]:
    """A classifier in eval mode with the weights in `path`, and its size: the one that fits, unless `size` is given."""
    weights = read_weights(path)
    with torch.random.fork_rng(devices=[]):
        models = {each: create(name, skeleton, classes, axes=axes, size=each) for each in ([size] if size else SIZES)}
    faults = {each: differences(weights, model.state_dict()) for each, model in models.items()}
    nearest = min(faults, key=lambda each: len(faults[each]))
    if found := faults[nearest]:
        more = f", and {len(found) - 3} more differ" if len(found) > 3 else ""
        raise DataError(
            f"{path}: these weights do not fit the {nearest} {name} for {len(skeleton.joints)} joints and {classes} "
            f"classes: {'; '.join(found[:3])}{more}. Check the classifier, its size and the dataset."
        )
    model = models[nearest]
    model.load_state_dict(model.state_dict() | weights)
    return model.eval(), nearest
