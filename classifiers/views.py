"""How SGN samples sequences of 20 poses from a clip. Only poses that are present are taken."""

import math

import torch
from torch import Tensor

from skelbbc.motion.kinematics import presence

POSES = 20
MOST_OFFSETS = 5  # the official test averages five draws


def fixed_views(clips: Tensor, turns: int) -> Tensor:
    """(clips, views, 20, joints, axes). Up to 100 frames, the views of as many `turns` as persons read every pose.

    At 60 frames, pose i of view (r, q) is frame 3i + r of person (⌊i/2⌋ + q) mod 2, or of the only one present.
    """
    offsets = min(math.ceil(clips.shape[2] / POSES), MOST_OFFSETS)
    pose = torch.arange(POSES, device=clips.device)
    cells = (offsets * pose + torch.arange(offsets, device=clips.device)[:, None]).repeat(turns, 1)
    turn = pose // 2 + torch.arange(turns, device=clips.device).repeat_interleave(offsets)[:, None]
    return _gather(clips, cells.view(1, -1), offsets * POSES, turn.view(1, -1))


def random_view(clips: Tensor) -> Tensor:
    """(clips, 1, 20, joints, axes): any frame and person out of each twentieth of the clip."""
    draws = torch.randint(720, (2, len(clips), POSES), device=clips.device)
    return _gather(clips, 720 * torch.arange(POSES, device=clips.device) + draws[0], 720 * POSES, draws[1])


def _gather(clips: Tensor, cells: Tensor, whole: int, turn: Tensor) -> Tensor:
    """Of the frames that have someone, the one at `cells / whole`; of those present in it, the `turn`-th."""
    _, persons, frames, joints, axes = clips.shape
    present = presence(clips).long()
    filled = present.amax(1).cumsum(1)
    rank = cells * filled[:, -1:] // whole
    frame = (filled[:, None] <= rank[..., None]).sum(2).clamp(max=frames - 1)
    counted = present.cumsum(1).gather(2, frame[:, None].expand(-1, persons, -1))
    person = (counted <= (turn % counted[:, -1].clamp(min=1))[:, None]).sum(1).clamp(max=persons - 1)
    rows = (person * frames + frame)[..., None].expand(-1, -1, joints * axes)
    return clips.flatten(3).flatten(1, 2).gather(1, rows).unflatten(1, (-1, POSES)).unflatten(3, (joints, axes))
