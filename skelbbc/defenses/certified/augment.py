"""Random variants of a batch: the same actions by other bodies, at another pace, and seen from elsewhere.

Certified training needs wide margins on people whom it has not seen, so it varies clips more than a victim's does.
"""

import math

import torch
from torch import Tensor

from skelbbc.defenses.certified.network import Moments, moments_of
from skelbbc.motion.kinematics import rotation_matrices
from skelbbc.motion.resample import sample_frames

_SHORTEST = 0.7  # crop, as a fraction of the clip
_PACE, _AMPLITUDE, _SIZE, _SHEAR = 0.5, 0.2, 0.1, 0.1  # the most change in each, as a fraction
_OFFSET = 0.06  # the standard deviation of each joint's offset, in the domain's units


def varied(clips: Tensor, turn: float, unit: float) -> Moments:
    """They turn by up to `turn` radians about the vertical, and a third of that about the other axes.

    All but the change of pace is done to the moments, which are fewer than the frames. The network ignores where a
    person stands, so it does not matter about which point they turn.
    """
    count, _, frames, _, axes = clips.shape

    def spread(*shape: int) -> Tensor:
        return 2 * torch.rand(count, *shape, dtype=clips.dtype, device=clips.device) - 1

    times = torch.linspace(0, 1, frames, dtype=clips.dtype, device=clips.device)
    times = times + _PACE * spread(1) * (math.pi * times).sin() / math.pi
    cut = (1 - _SHORTEST) * spread(1).abs()
    moments = moments_of(sample_frames(clips, (cut * spread(1).abs() + (1 - cut) * times) * (frames - 1)))

    mean = moments.poses.sum(2, keepdim=True) / moments.present.sum(2, keepdim=True).clamp(min=1)
    poses = torch.lerp(mean, moments.poses, 1 + _AMPLITUDE * spread(1, 1, 1))
    angles = turn * spread(3) * clips.new_tensor([1 / 3, 1, 1 / 3] if axes == 3 else [0, 0, 1 / 3])
    shear = torch.eye(axes).to(clips) + _SHEAR * spread(axes, axes)
    matrices = (1 + _SIZE * spread(1, 1)) * rotation_matrices(angles)[:, :axes, :axes] @ shear
    poses = (poses.view(count, -1, axes) @ matrices.mT).view_as(poses) + _OFFSET * unit * torch.randn_like(mean)
    return Moments(poses * moments.present, moments.frames)
