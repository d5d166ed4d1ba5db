"""Writing NTU RGB+D's `.skeleton` files.

The format has no frame rate, and a resampled clip is not at the Kinect's. So the body ids, which are arbitrary, state
it: `_MARK`, eight digits of millihertz, and two of the person.
"""

import re

import numpy as np

from skelbbc.datasets.formats.kinect import JOINTS
from skelbbc.datasets.formats.recording import Floats

_MARK = "7000777"
_STATED = re.compile(rf"^{_MARK}(\d{{8}})\d\d ".encode(), re.MULTILINE)
_POSE = "\n".join([str(JOINTS), *["%.8f %.8f %.8f 0 0 0 0 0 0 0 0 2"] * JOINTS])


def format_skeleton(joints: Floats, fps: float) -> str:
    """(persons, frames, 25, 3), with zeros for the absent. Pixels, orientations and hand states are written as 0."""
    lines, rate = [str(joints.shape[1])], min(round(1000 * fps), 10**8 - 1)
    for poses in joints.swapaxes(0, 1):
        persons = np.flatnonzero(poses.any((1, 2)))
        lines.append(str(len(persons)))
        for person in persons:
            lines += [f"{_MARK}{rate:08}{person:02} 0 0 0 0 0 0 0 0 2", _POSE % tuple(poses[person].ravel().tolist())]
    return "\n".join([*lines, ""])


def stated_fps(data: bytes) -> float | None:
    """The frame rate of a file from `format_skeleton`."""
    return int(match[1]) / 1000 or None if (match := _STATED.search(data, 0, 8192)) else None
