"""Random variants of a motion batch. Absent persons stay absent."""

import re
from functools import cache
from typing import NamedTuple

import torch
from einops import rearrange
from torch import Tensor

from skelbbc.core.errors import UsageError
from skelbbc.core.generators import PerExampleGenerator
from skelbbc.motion.kinematics import presence, rotation_matrices
from skelbbc.motion.parts import sides
from skelbbc.motion.resample import sample_frames
from skelbbc.motion.skeleton import Skeleton

_SIDE = re.compile("left|right|(?<![a-z])[lr]|[lr]$")


class Kind(NamedTuple):
    """How far one kind of augmentation goes."""

    shortest: float  # the shortest crop, as a fraction of the clip
    yaw: float  # in radians, like the tilt
    tilt: float
    size: float  # the most change, as a fraction
    mirrors: bool = False
    offset: float = 0.0  # the standard deviation of each joint's offset, as a fraction of the body's height


KINDS = {
    "default": Kind(0.7, 0.3, 0.1, 0.1),
    "crop-rotate": Kind(0.5, 0.3, 0.3, 0.0),
    "rotate": Kind(1.0, 0.3, 0.3, 0.0),
    "rotate-more": Kind(1.0, 0.5, 0.5, 0.0),
    "cross-view": Kind(0.5, 0.5, 0.3, 0.2, mirrors=True, offset=0.013),
}


def _spread(like: Tensor, *shape: int) -> Tensor:
    """Uniform in (−1, 1), for each clip."""
    return 2 * torch.rand(len(like), *shape, dtype=like.dtype, device=like.device) - 1


def transform(clips: Tensor, matrices: Tensor) -> Tensor:
    """Apply one matrix per clip, about the middle of all who are present in it."""
    present = presence(clips)[..., None, None]
    count = present.sum((1, 2), keepdim=True).clamp(min=1) * clips.shape[3]
    middle = clips.sum((1, 2, 3), keepdim=True) / count
    turned = rearrange(clips - middle, "n m t v c -> n (m t v) c") @ matrices.mT
    return (turned.view_as(clips) + middle) * present


def rotate(clips: Tensor, yaw: float = 0.3, tilt: float = 0.1) -> Tensor:
    """Turn each clip by up to `yaw` radians about the vertical and `tilt` about the other axes. 2-D clips only tilt."""
    axes = clips.shape[-1]
    limits = clips.new_tensor([tilt, yaw, tilt] if axes == 3 else [0, 0, tilt])
    return transform(clips, rotation_matrices(_spread(clips, 3) * limits)[:, :axes, :axes])


def scale(clips: Tensor, change: float = 0.1) -> Tensor:
    """Grow or shrink each clip by up to this fraction."""
    identity = torch.eye(clips.shape[-1], dtype=clips.dtype, device=clips.device)
    return transform(clips, (1 + change * _spread(clips, 1, 1)) * identity)


def crop(clips: Tensor, shortest: float = 0.7) -> Tensor:
    """Stretch a random window, of at least this fraction of each clip, to the full length."""
    return _cropped(clips, shortest, *torch.rand(2, len(clips), 1, device=clips.device))


def _cropped(clips: Tensor, shortest: float, length: Tensor, place: Tensor) -> Tensor:
    """`length` and `place` are (clips, 1), from 0 to 1."""
    frames, fraction = clips.shape[2], shortest + (1 - shortest) * length
    times = place * (1 - fraction) * (frames - 1) + fraction * torch.arange(frames, device=clips.device)
    return sample_frames(clips, times)


def diversify(clips: Tensor, streams: PerExampleGenerator, shortest: float = 0.8, skew: float = 0.1) -> Tensor:
    """Crop each clip in time, and turn, shear and stretch it: each entry of the identity changes by up to `skew`."""
    axes, draws = clips.shape[-1], streams.uniform((2, 1))
    change = skew * (2 * streams.fold_in("matrix").uniform((axes, axes)) - 1)
    matrices = (torch.eye(axes, device=clips.device) + change).to(clips)
    return transform(_cropped(clips, shortest, *draws.unbind(1)), matrices)


@cache
def _opposites(skeleton: Skeleton) -> list[int]:
    """For each joint, the one of the same name on the other side. Those in the middle are their own."""
    side, names = sides(skeleton.joints), [_SIDE.sub("", name.lower()) for name in skeleton.joints]
    left, right = ({names[n]: n for n in range(len(names)) if side[n] == wanted} for wanted in ("left", "right"))
    if not left or left.keys() != right.keys() or 2 * len(left) != sum(map(bool, side)):
        raise UsageError(
            f"This augmentation mirrors clips, but the joints of {skeleton.name} are not named in pairs such as "
            "left_hand and right_hand. Use --set augmentation=default."
        )
    others = {"left": right, "right": left}
    return [others[side[n]][names[n]] if side[n] else n for n in range(len(names))]


def mirror(clips: Tensor, skeleton: Skeleton) -> Tensor:
    """Reflect about half of the clips in x, and exchange their left and right joints. Scores may follow the axes."""
    reflected = clips[..., _opposites(skeleton), :]
    reflected[..., 0] *= -1
    return torch.where(_spread(clips, 1, 1, 1, 1) < 0, reflected, clips)


def offset_joints(clips: Tensor, deviation: float) -> Tensor:
    """Shift each joint by one normal draw for the whole clip, as a sensor misplaces it from another side."""
    offsets = deviation * torch.randn_like(clips[:, :, :1])
    return clips + offsets * presence(clips)[..., None, None]
