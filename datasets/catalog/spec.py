"""What a run remembers of its store, so that new recordings can be prepared as the store's clips were."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NotRequired, TypedDict

from skelbbc.datasets.formats.hints import Hints
from skelbbc.datasets.formats.reader import hints_for
from skelbbc.datasets.formats.recording import Listing, RowLayout
from skelbbc.datasets.options import DataOptions, GivenOptions
from skelbbc.datasets.store.reader import SourceLayout
from skelbbc.motion import MotionDomain

LONG = 1.5  # a recording is cut into windows if it is this many times as long as the longest training clip


class Durations(TypedDict):
    """Of a store's clips before they were resampled, in seconds."""

    median: float
    max: float


class PreparationRecord(TypedDict):
    """The JSON data in `run.json`. The first three keys are those of the store's `Description`."""

    rules: str
    options: GivenOptions
    source: SourceLayout
    has_scores: bool
    fps: NotRequired[float]  # images have neither this nor the next
    seconds: NotRequired[Durations]


@dataclass(frozen=True)
class KeypointRules:
    """How a store's rules treat bare keypoints, which come in no file: in a stream, or as an export's raw input."""

    listing: Listing = "slots"
    drops_padding: bool = False  # the empty frames at the end of a window do not count
    in_metres: bool = False  # they are in metres with y up, whatever the store's files held
    obstacle: str | None = None  # why a window of them cannot be prepared
    caveat: str | None = None  # what `predict` does to this dataset's files, and is left to the caller


@dataclass(frozen=True)
class StoreSpec:
    """The clips that new recordings have to become."""

    record: PreparationRecord
    domain: MotionDomain
    shape: Sequence[int]  # persons, frames, joints, axes
    changes: DataOptions  # in which the new files differ from the store's
    options: DataOptions  # the store's, with those changes
    needs_scores: bool = False  # the model takes keypoint scores

    @cached_property
    def hints(self) -> Hints:
        """For reading a new file. Unless it comes from another tool, it has the joints of the store's files."""
        hints = hints_for(self.options, self.domain.skeleton)
        if hints.tool and self.changes.tool is None and self.record["options"].get("skeleton"):
            hints = replace(hints, tool=replace(hints.tool, skeletons=()))
        layout = None if self.changes.tool or self.changes.columns else self.record["source"].get("layout")
        rows = RowLayout._make(layout) if layout else None
        return replace(hints, flat=self.domain.units == "px", layout=rows)

    def window(self, frames: int, fps: float) -> tuple[int, int]:
        """The length and the stride of the windows for a recording, in its own frames."""
        seconds = self.record["seconds"]
        counted_at = self.record["fps"] if self.changes.window is None else fps  # a window lasts as long as in training
        if (window := self.options.window_frames(counted_at)) is not None:
            return max(1, round(window[0] * fps / counted_at)), max(1, round(window[1] * fps / counted_at))
        length = frames if frames <= LONG * seconds["max"] * fps else max(1, round(seconds["median"] * fps))
        stride = replace(self.options, window=length).window_frames(fps) if self.options.stride else None
        return length, stride[1] if stride else max(1, length // 2)

    def is_long(self, frames: int, fps: float) -> bool:
        """Whether a recording is cut into several windows."""
        return self.window(frames, fps)[0] < frames

    def frame_rate(self, exported: float | None, usual: float) -> float:
        """A new file's rate. The one that an `exported` clip states holds against the --fps of the training files."""
        if exported and self.options.fps in (None, self.record["fps"]):
            return exported
        return self.options.fps or usual
