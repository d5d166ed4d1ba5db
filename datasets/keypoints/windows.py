"""Preparing a window of keypoints as `predict` prepares a file that holds just those frames."""

import sys
from typing import NamedTuple, TypedDict

import numpy as np

from skelbbc.core.errors import DataError, UsageError
from skelbbc.datasets.flow import Flow, Motion, Segment
from skelbbc.datasets.formats.recording import Floats, Listing, Recording
from skelbbc.datasets.inference import Preparation
from skelbbc.datasets.keypoints.convention import KeypointConvention
from skelbbc.datasets.options import METRES
from skelbbc.datasets.store.reader import Clip
from skelbbc.datasets.transforms import tracking


class KeypointFormat(TypedDict):
    """What a caller has to know to fill a window."""

    fps: float
    window: int  # frames
    stride: int
    persons: int  # the most that the model sees
    joints: list[str]
    channels: list[str]
    needs_scores: bool  # otherwise the channel `score` may be left out
    units: str | float  # a name, the metres in one unit, `px`, `image` for fractions of `image_size`, or `normalised`
    image_size: list[int] | None  # width and height
    up: str
    caveats: list[str]


class PreparedWindow(NamedTuple):
    clip: Clip | None  # None if nobody can be made out
    error: DataError | None  # why there is no clip
    rearranged: bool  # tracking has changed the persons' places


class KeypointWindows:
    """From keypoints (persons, frames, joints, channels), with the numbers that the store's files had, to clips."""

    def __init__(self, preparation: Preparation) -> None:
        self.preparation, spec = preparation, preparation.spec
        self.rules = preparation.entry.keypoint_rules(spec)
        if self.rules.obstacle:
            raise UsageError(f"This run cannot take raw keypoints: {self.rules.obstacle}.")
        self.convention = KeypointConvention.of(spec, {} if self.rules.in_metres else spec.record["source"])
        self.length, self.stride = spec.window(sys.maxsize, self.convention.fps)

    def prepare(self, keypoints: Floats, listing: Listing | None = None) -> PreparedWindow:
        recording = Recording(keypoints, listing=listing or self.rules.listing)
        flow = Flow[str, Recording](
            lambda _: recording, tracking.as_listed, self.convention, self._cut, self.preparation.shaper
        )
        try:
            motion = flow.motion("A window")
        except DataError as error:
            return PreparedWindow(None, error, False)
        (window,) = flow.windows(motion)
        return PreparedWindow(window.clip, window.error, motion.rearranged)

    def _cut(self, motion: Motion[str]) -> list[Segment]:
        poses = motion.poses.unpadded() if self.rules.drops_padding else motion.poses
        return [Segment(0, len(poses), poses)]

    def describe(self) -> KeypointFormat:
        spec, convention = self.preparation.spec, self.convention
        names, upward = convention.axis_names(spec), int(np.abs(convention.turn[1]).argmax())
        size = [round(convention.scale[names.index(name)]) for name in "xy"]
        in_fractions = convention.in_pixels and size != [1, 1]
        return {
            "fps": convention.fps,
            "window": self.length,
            "stride": self.stride,
            "persons": convention.persons,
            "joints": [convention.skeleton.joints[joint] for joint in np.argsort(convention.columns)],
            "channels": names + ["score"] * convention.has_scores,
            "needs_scores": convention.needs_scores,
            "units": "image" if in_fractions else "px" if convention.in_pixels else _unit_name(convention.scale),
            "image_size": size if in_fractions else None,
            "up": "-" * bool(convention.turn[1, upward] < 0) + names[upward],
            "caveats": [self.rules.caveat] if self.rules.caveat else [],
        }


def _unit_name(scale: Floats) -> str | float:
    if not np.allclose(scale, scale[0]):
        return "normalised"
    return next((name for name, metres in METRES.items() if np.isclose(metres, scale[0])), float(scale[0]))
