"""Resampling in time, which never blends a pose with an absence."""

import torch
from torch import Tensor

from skelbbc.motion.kinematics import presence

FRAMES = 60


def sample_frames(clips: Tensor, times: Tensor) -> Tensor:
    """Read a motion batch at fractional frame numbers `times` (clips, new frames).

    Poses are interpolated linearly. Beside a gap the nearest frame is taken as it is, be it a pose or an absence.
    """
    last = clips.shape[2] - 1
    times = times.clamp(0, last)
    before = times.floor().long()
    share = (times - before).to(clips.dtype)[:, None]

    def read(frames: Tensor) -> Tensor:
        return clips.gather(2, frames[:, None, :, None, None].expand(-1, clips.shape[1], -1, *clips.shape[3:]))

    earlier, later = read(before), read((before + 1).clamp(max=last))
    share = torch.where(presence(earlier) & presence(later), share, share.round())
    return torch.lerp(earlier, later, share[..., None, None])


def resample(clips: Tensor, frames: int = FRAMES) -> Tensor:
    """Stretch or shrink a motion batch to `frames` evenly spaced frames, keeping the first and the last."""
    times = torch.linspace(0, clips.shape[2] - 1, frames, dtype=torch.float64, device=clips.device)
    return sample_frames(clips, times.expand(len(clips), -1))
