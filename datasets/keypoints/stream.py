"""From frames that come one at a time to a prepared window at each stride."""

from collections import deque
from typing import NamedTuple

import numpy as np

from skelbbc.datasets.formats.recording import Floats, Listing
from skelbbc.datasets.keypoints.frames import Frame, read_frame
from skelbbc.datasets.keypoints.windows import KeypointWindows, PreparedWindow
from skelbbc.datasets.transforms.poses import Poses


class StreamWindow(NamedTuple):
    start: int
    end: int  # not included
    seen: int  # the frames in which anybody is listed with a joint
    prepared: PreparedWindow


class KeypointStream:
    """Keeps one window of frames, and the poses by which the next window's persons are put in the same order."""

    def __init__(self, windows: KeypointWindows) -> None:
        self.windows, self.format = windows, windows.describe()
        self.frames: deque[Floats] = deque(maxlen=windows.length)
        self.count = 0
        self._earlier: Poses | None = None

    def push(self, frame: Frame) -> StreamWindow | None:
        """A frame that cannot be read raises `DataError`, and changes nothing."""
        self.frames.append(read_frame(frame, self.format))
        self.count += 1
        if (start := self.count - self.windows.length) < 0 or start % self.windows.stride:
            return None
        keypoints = self._stacked()
        prepared = self.windows.prepare(keypoints, self._listing(len(keypoints)), self._earlier)
        # Where the next window starts, or as near to that as this one reaches.
        self._earlier = None if prepared.poses is None else prepared.poses[: self.windows.stride + 1]
        sizes = np.abs(keypoints[..., : self.windows.convention.axes]).max(-1)
        return StreamWindow(start, self.count, int(((sizes > 0) & (sizes < np.inf)).any((0, 2)).sum()), prepared)

    def _stacked(self) -> Floats:
        counts = np.fromiter(map(len, self.frames), int)
        by_frame = np.full((len(counts), max(1, counts.max()), *self.frames[0].shape[1:]), np.nan)
        by_frame[np.arange(by_frame.shape[1]) < counts[:, None]] = np.concatenate(self.frames)
        return by_frame.swapaxes(0, 1)

    def _listing(self, persons: int) -> Listing:
        """A list's order says nothing. Where the dataset's files gave each person a role, it holds until it changes."""
        usual = self.windows.rules.listing
        return usual if persons == 1 else "slots" if usual == "known" else "loose"
