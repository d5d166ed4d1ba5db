"""A small network for motion, made only of steps whose outputs can be bounded: matrix products, ReLUs and means."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from skelbbc.core.small import Code, SmallNetwork
from skelbbc.motion.kinematics import presence

VIEWS = 4  # of a moment, in the first layer: the pose before, its own, the pose after, and the person's mean pose
TAPS, STRIDE = 5, 2  # of the second layer
_MOST_MOMENTS, _FEWEST_FRAMES = 20, 3


class Moments(NamedTuple):
    """A batch as means of a few frames. These do not overlap, so an attacker can move each as far as a frame."""

    poses: Tensor  # (clips, persons, moments, joints × axes); zero where the person is absent throughout
    frames: Tensor  # (clips, persons, moments): in how many frames the person is present

    @property
    def present(self) -> Tensor:
        """(clips, persons, moments, 1): 1 or 0."""
        return self.frames.clamp(max=1)[..., None]

    @property
    def shares(self) -> Tensor:
        """(clips, persons, places, 1): the weight in the mean of each of the second layer's places."""
        seen = _grouped(self.present, STRIDE).amax(3)
        return seen / seen.sum((1, 2), keepdim=True).clamp(min=1)


def _grouped(values: Tensor, size: int) -> Tensor:
    """From (clips, persons, time, channels) to (clips, persons, groups, `size`, channels), filled up with zeros."""
    return nn.functional.pad(values, (0, 0, 0, -values.shape[2] % size)).unflatten(2, (-1, size))


def frames_in_a_moment(frames: int) -> int:
    return max(_FEWEST_FRAMES, math.ceil(frames / _MOST_MOMENTS))


def moments_of(clips: Tensor) -> Moments:
    size = frames_in_a_moment(clips.shape[2])
    frames = _grouped(presence(clips)[..., None].to(clips.dtype), size).sum(3)
    return Moments(_grouped(clips.flatten(3), size).sum(3) / frames.clamp(min=1), frames[..., 0])


def shifted(values: Tensor) -> tuple[Tensor, Tensor]:
    """For each moment, the values of the one before and of the one after. They are zero beyond the ends."""
    padded = nn.functional.pad(values, (0, 0, 1, 1))
    return padded[:, :, :-2], padded[:, :, 2:]


def views(poses: Tensor, present: Tensor) -> Tensor:
    """What the first layer reads, side by side. A moment stands in for a neighbour that is missing."""
    before, after = (
        torch.where(there > 0, pose, poses) for pose, there in zip(shifted(poses), shifted(present), strict=True)
    )
    mean = (poses * present).sum(2, keepdim=True) / present.sum(2, keepdim=True).clamp(min=1)
    return torch.cat([before, poses, after, mean.expand_as(poses)], 3)


def windows(hidden: Tensor) -> Tensor:
    """What the second layer reads: at each place, `TAPS` moments side by side."""
    padded, count = nn.functional.pad(hidden, (0, 0, TAPS // 2, TAPS // 2)), hidden.shape[2]
    return torch.cat([padded[:, :, tap : tap + count : STRIDE] for tap in range(TAPS)], 3)


class BoundedNetwork(SmallNetwork):
    """Two convolutions in time over all joints at once, a mean and a head. Persons meet in that mean.

    The convolutions are written as matrix products, because the allowance for rounding in `bounds` holds for sums of
    products in any order, and a library may compute a convolution in other ways.
    """

    def __init__(self, shape: torch.Size, classes: int, width: int) -> None:
        super().__init__()
        self.first = nn.Linear(VIEWS * shape[2:].numel(), width)
        self.second = nn.Linear(TAPS * width, width)
        self.head = nn.Linear(width, classes)

    def encode(self, inputs: Tensor) -> Code:
        moments = moments_of(inputs)
        present = moments.present
        hidden = self.first(views(moments.poses, present)).relu() * present
        local = self.second(windows(hidden)).relu()
        pooled = (local * moments.shares).sum((1, 2))
        return Code(local, pooled, self.head(pooled))
