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
    fraction = (times - before).to(clips.dtype)[:, None]
    starts = (last + 1) * torch.arange(clips.shape[0] * clips.shape[1], device=clips.device).view(*clips.shape[:2], 1)
    rows = starts + torch.stack([before, (before + 1).clamp(max=last)])[:, :, None]
    pair = clips.flatten(0, 2).index_select(0, rows.flatten()).view(*rows.shape, *clips.shape[3:])
    fraction = torch.where(presence(pair).all(0), fraction, fraction.round())
    return torch.lerp(pair[0], pair[1], fraction[..., None, None])


def resample(clips: Tensor, frames: int = FRAMES) -> Tensor:
    """Stretch or shrink a motion batch to `frames` evenly spaced frames, keeping the first and the last."""
    times = torch.linspace(0, clips.shape[2] - 1, frames, dtype=torch.float64, device=clips.device)
    return sample_frames(clips, times.expand(len(clips), -1))


def resized(clips: Tensor, frames: int) -> Tensor:
    """As `resample`, but on the centres of equal spans of time, as CTR-GCN resizes its clips."""
    centres = torch.arange(frames, dtype=torch.float64, device=clips.device) + 0.5
    return sample_frames(clips, (centres * clips.shape[2] / frames - 0.5).expand(len(clips), -1))
