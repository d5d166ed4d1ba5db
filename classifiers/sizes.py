"""The sizes that every built-in classifier comes in, and finding the one that some weights are for."""

from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeVar

import torch
from torch import nn

from skelbbc.core.errors import choose
from skelbbc.core.weights import Weights, differences

M = TypeVar("M", bound=nn.Module)

SIZES = ("full", "small", "tiny")


class Stages(NamedTuple):
    """Each block's width, and its stride in time."""

    widths: tuple[int, ...]
    strides: tuple[int, ...]

    def shapes(self, axes: int) -> list[tuple[int, int, int]]:
        """Each block's input width, width and stride."""
        return list(zip((axes, *self.widths), self.widths, self.strides, strict=False))


TEN_BLOCKS = Stages((64, 64, 64, 64, 128, 128, 128, 256, 256, 256), (1, 1, 1, 1, 2, 1, 1, 2, 1, 1))


def stages_of(size: str | Stages, sizes: Mapping[str, Stages]) -> Stages:
    return size if isinstance(size, Stages) else choose("size", size, sizes)


def load_nearest(weights: Weights, make: Callable[[str], M], size: str | None) -> tuple[M, str, list[str]]:
    """The model of `size`, or else of the size that fits best; that size; and how `weights` differ from the model's.

    If they do not differ, the model has them and is in eval mode.
    """
    misfits = []
    for each in [size] if size else SIZES:
        with torch.random.fork_rng(devices=[]):
            model = make(each)
        if not (mismatches := differences(weights, model.state_dict())):
            model.load_state_dict(model.state_dict() | weights)
            return model.eval(), each, []
        misfits.append((model, each, mismatches))
    return min(misfits, key=lambda misfit: len(misfit[2]))
