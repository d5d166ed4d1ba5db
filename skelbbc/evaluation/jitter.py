"""How much a dataset's coordinates jitter from frame to frame, which is the scale for a budget."""

from collections.abc import Sequence

import torch
from torch import Tensor

from skelbbc.motion.kinematics import presence

_MEDIAN_OF_NORMAL = 0.6745  # of its absolute value, in standard deviations


def jitter(clips: Tensor, times: Sequence[Tensor]) -> float | None:
    """The standard deviation of the white noise that would give these clips' median second difference.

    `times` has, for each clip, the recorded frame at which each of its frames was read. Resampling smooths noise, and
    that is allowed for. Quick real motion counts as noise, so this errs upwards. None if nobody stays for three frames.
    """
    sizes = [_differences(clip[:, : len(read_at)], read_at) for clip, read_at in zip(clips, times, strict=True)]
    return float(found.median()) / _MEDIAN_OF_NORMAL if len(found := torch.cat(sizes)) else None


def _differences(clip: Tensor, times: Tensor) -> Tensor:
    """Second differences over about one recorded frame, in units of what noise of deviation 1 would give."""
    step = max(1, round((len(times) - 1) / max(float(times[-1] - times[0]), 1)))
    weights = (1 - (times[:, None] - torch.arange(int(times[-1]) + 2)).abs()).clamp(min=0)

    def second(values: Tensor) -> Tensor:
        return values[: -2 * step] - 2 * values[step:-step] + values[2 * step :]

    frames, there = clip.transpose(0, 1).double(), presence(clip).T
    gain, unbroken = second(weights).norm(dim=1), there[: -2 * step] & there[step:-step] & there[2 * step :]
    return (second(frames) / gain[:, None, None, None])[unbroken & (gain > 0.1)[:, None]].abs().flatten()
