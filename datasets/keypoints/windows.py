"""Preparing a window of keypoints as `predict` prepares a file that holds just those frames."""

import sys
from dataclasses import replace
from typing import NamedTuple, TypedDict

import numpy as np
from scipy.optimize import linear_sum_assignment

from skelbbc.core.errors import DataError, UsageError
from skelbbc.datasets.flow import Flow, Motion, Segment
from skelbbc.datasets.formats.recording import Floats, Listing, Recording
from skelbbc.datasets.inference import Preparation
from skelbbc.datasets.keypoints.convention import KeypointConvention
from skelbbc.datasets.options import METRES
from skelbbc.datasets.store.reader import Clip
from skelbbc.datasets.transforms import tracking
from skelbbc.datasets.transforms.geometry import pose_distance
from skelbbc.datasets.transforms.persons import doubts_about
from skelbbc.datasets.transforms.poses import Poses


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
    poses: Poses | None = None  # before they were centred and resampled
    warnings: tuple[str, ...] = ()


class KeypointWindows:
    """From keypoints (persons, frames, joints, channels), with the numbers that the store's files had, to clips."""

    def __init__(self, preparation: Preparation) -> None:
        self.preparation, spec = preparation, preparation.spec
        self.rules = preparation.entry.keypoint_rules(spec)
        if self.rules.obstacle:
            raise UsageError(f"This run cannot take raw keypoints: {self.rules.obstacle}.")
        self.convention = KeypointConvention.of(spec, {} if self.rules.in_metres else spec.record["source"])
        self.length, self.stride = spec.window(sys.maxsize, self.convention.fps)

    def prepare(
        self, keypoints: Floats, listing: Listing | None = None, earlier: Poses | None = None
    ) -> PreparedWindow:
        """`earlier` are poses up to the window's start. If tracking orders the persons, it keeps to their order."""
        recording = Recording(keypoints, listing=listing or self.rules.listing)
        flow = Flow[str, Recording](
            lambda _: recording, tracking.as_listed, self.convention, self._cut, self.preparation.shaper
        )
        try:
            motion = flow.motion("A window")
        except DataError as error:
            return PreparedWindow(None, error, False)
        if motion.rearranged and earlier is not None:
            motion = replace(motion, poses=_in_order_of(earlier, motion.poses))
        (window,) = flow.windows(motion)
        warnings = tuple(doubts_about(motion.counts, len(motion.poses)))
        return PreparedWindow(window.clip, window.error, motion.rearranged, motion.poses, warnings)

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


def _in_order_of(earlier: Poses, poses: Poses) -> Poses:
    """Whoever is nearest to one of the earlier persons has that one's turn, and newcomers follow."""
    before, now = (np.flatnonzero(each.present.any(1)) for each in (earlier, poses))
    last = earlier.joints[before, len(earlier) - 1 - np.flip(earlier.present[before], 1).argmax(1)]
    first = poses.joints[now, poses.present[now].argmax(1)]
    known = now[linear_sum_assignment(pose_distance(last[:, None], first))[1]]
    return poses.of_persons(np.concatenate([known, np.setdiff1d(now, known)]))


def _unit_name(scale: Floats) -> str | float:
    if not np.allclose(scale, scale[0]):
        return "normalised"
    return next((name for name, metres in METRES.items() if np.isclose(metres, scale[0])), float(scale[0]))
