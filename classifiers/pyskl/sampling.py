"""Which of a clip's frames pyskl and MMAction2 give their networks. They pick frames, and never interpolate."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

VIEWS = 10  # of the toolkits' test; their validation takes the first
_SEED = 255
NOTHING = -1  # in place of a frame


def uniform_views(length: int, frames: int, toolkit: str) -> NDArray[np.int64]:
    """(10, frames): the test views of a clip of `length` frames. A short clip loops."""
    random, steps, views = np.random.RandomState(_SEED), np.arange(frames), []
    for view in range(VIEWS):
        if toolkit == "pyskl":
            random.rand()
        if length < frames:
            views.append(((view if length < VIEWS else view * length // VIEWS) + steps) % length)
        elif length < 2 * frames:
            skipped = random.choice(frames + 1, length - frames, replace=False)
            views.append(steps + (skipped <= steps[:, None]).sum(1))
        else:
            starts = np.arange(frames + 1) * length // frames
            views.append(starts[:-1] + random.randint(np.diff(starts)))
    return np.stack(views)


def frame_table(sampling: str, longest: int, frames: int, views: int) -> Tensor:
    """(longest, views, frames): the frames that are picked from a clip of each length, starting with length 1.

    `sampling` is a toolkit's name, `latest` for the last frames, looped if there are fewer, or `padded` for the first
    ones, followed by `NOTHING`. The last two have one view.
    """
    lengths, steps = torch.arange(1, longest + 1)[:, None, None], torch.arange(frames)
    if sampling == "latest":
        return (lengths - frames).clamp(min=0) + steps % lengths
    if sampling == "padded":
        return torch.where(steps < lengths, steps, NOTHING)
    return torch.from_numpy(np.stack([uniform_views(n + 1, frames, sampling)[:views] for n in range(longest)]))
