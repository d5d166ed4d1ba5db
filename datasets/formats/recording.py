"""What every reader of a clip's file returns."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]


@dataclass(frozen=True)
class Recording:
    """Motion in its file's own units and axes, and whatever else the file says. NaN marks what is missing."""

    joints: Floats  # (persons, frames, joints, channels): x, y, then perhaps z and a score
    names: tuple[str, ...] | None = None
    parents: tuple[int, ...] | None = None  # only from a rig, whose joints are never lost
    scores: Floats | None = None  # (persons, frames, joints)
    fps: float | None = None
    units: str | float | None = None  # a name, or the metres in one unit
    numbers: NDArray[np.int64] | None = None  # the file's own number for each frame
    times: Floats | None = None  # and its own time, in seconds
