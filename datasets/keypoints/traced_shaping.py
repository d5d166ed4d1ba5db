"""What a `Shaper` does, for a batch of windows and without a branch on any value, so that it can be exported.

Joints are (windows, persons, frames, joints, axes), and `present` is (windows, persons, frames).
"""

import torch
from torch import Tensor

from skelbbc.datasets.keypoints.traced_tracks import take
from skelbbc.datasets.transforms import ntu
from skelbbc.datasets.transforms.anatomy import is_hand
from skelbbc.datasets.transforms.coordinates import UPRIGHT
from skelbbc.datasets.transforms.poses import BODY, HAND, Shaper


def times_vector(matrices: Tensor, vectors: Tensor) -> Tensor:
    return (matrices * vectors[..., None, :]).sum(-1)


def length_of(present: Tensor) -> Tensor:
    """The frames, along the last axis, up to the last that is present. At least 1."""
    return (present.long() * torch.ones_like(present, dtype=torch.long).cumsum(-1)).amax(-1).clamp(min=1)


def placed(shaper: Shaper, joints: Tensor, present: Tensor, length: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The joints, and for each window the point that was subtracted and the rotation that followed."""
    pose = take(joints.flatten(1, 2), 1, present.flatten(1).float().argmax(1, keepdim=True))[:, 0]
    rotation = torch.eye(pose.shape[2], dtype=pose.dtype).expand(pose.shape[0], -1, -1)
    if shaper.place is None:
        centres = pose[:, None, shaper.skeleton.center]
    elif shaper.place is ntu.unmoved:
        centres = torch.zeros_like(pose[:, :1])
    elif shaper.place is ntu.aligned:
        centres, rotation = pose[:, None, ntu.TOP], _aligning(pose)
    elif shaper.place is ntu.centred_on_spine:
        centres = pose[:, None, ntu.MIDDLE]
    elif shaper.place is ntu.turned_officially:
        centres, rotation = pose[:, None, ntu.MIDDLE], _official_turn(pose)
    elif shaper.place is ntu.centred_in_every_frame:
        period = torch.where(present[:, 0].any(1), length_of(present[:, 0]), length)[:, None]
        centres, rotation = (
            take(joints[:, 0, :, ntu.MIDDLE], 1, torch.arange(joints.shape[2]) % period),
            _official_turn(pose),
        )
    else:
        raise NotImplementedError(f"the step '{shaper.placing}' has no form that can be exported")
    turned = times_vector(rotation[:, None, None, None], joints - centres[:, None, :, None])
    return torch.where(present[..., None, None], turned, 0), centres[:, 0], rotation


def _aligning(pose: Tensor) -> Tensor:
    upright = _shortest_turn(pose[:, ntu.TOP] - pose[:, ntu.BASE], 1)
    x, _, z = times_vector(upright, pose[:, ntu.RIGHT] - pose[:, ntu.LEFT]).unbind(1)
    level, zero, one = (x * x + z * z).sqrt(), torch.zeros_like(x), torch.ones_like(x)
    cos, sin = torch.where(level > 0, x / level, one), torch.where(level > 0, z / level, zero)
    return torch.stack([cos, zero, sin, zero, one, zero, -sin, zero, cos], 1).unflatten(1, (3, 3)) @ upright


def _official_turn(pose: Tensor) -> Tensor:
    first = _shortest_turn(pose[:, ntu.MIDDLE] - pose[:, ntu.BASE], 2)
    second = _shortest_turn(times_vector(first, pose[:, ntu.RIGHT] - pose[:, ntu.LEFT]), 0)
    return torch.tensor(UPRIGHT["z"], dtype=pose.dtype) @ second @ first


def _shortest_turn(start: Tensor, axis: int) -> Tensor:
    """`geometry.shortest_turn`, onto an axis."""
    identity = torch.eye(3, dtype=start.dtype)
    cross = identity[axis, :, None] * start[:, None] - start[:, :, None] * identity[axis]
    length = (start * start).sum(1).sqrt()[:, None, None]
    room = length * (length + start[:, axis, None, None])
    return identity + torch.where(room > 1e-9 * length * length, cross / length + cross @ cross / room, 0)


def frame_times(shaper: Shaper, length: Tensor) -> Tensor:
    """(windows, the store's frames), in float64. Where a clip is padded, they are `length` or more."""
    count, length = shaper.frames, length.double()[:, None]
    numbers = torch.arange(count, dtype=torch.float64)
    if ntu.keeps_every_frame(shaper):
        return numbers.expand(length.shape[0], -1)
    if shaper.times is ntu.cropped_and_resized:
        cut = (length / 40).floor()
        kept = length - 2 * cut
        return cut + torch.minimum(((numbers + 0.5) * kept / count - 0.5).clamp(min=0), kept - 1)

    # Rounded as `torch.linspace` rounds, from both ends and only once: beside a gap, that decides a time of n + ½.
    step, from_end = (length - 1) / max(count - 1, 1), numbers >= max(count // 2, 1)
    steps, coarse = torch.where(from_end, numbers - (count - 1), numbers), (step * 2**20).floor() / 2**20
    return torch.where(from_end, length - 1, 0) + coarse * steps + (step - coarse) * steps


def has_human_size(shaper: Shaper, clips: Tensor) -> Tensor:
    """For each clip, whether `check_size` accepts its `body_height`, which is a median."""
    least, most = (HAND if is_hand(shaper.skeleton) else BODY)[shaper.units]
    sides = (clips.amax(3) - clips.amin(3)).amax(3).flatten(1)

    def count(flags: Tensor) -> Tensor:
        return (flags & (sides > 0)).long().sum(1)

    poses = count(sides > 0)
    return (2 * count(sides < least) < poses) & (2 * count(sides <= most) >= poses)
