"""A dataset's skeleton, units and axes: what the options say, and else what a sample of its recordings shows.

Every guess is checked against the body, and refused if it makes none. What a user or a file states is believed, with a
warning if the body contradicts it.
"""

import contextlib
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from skelbbc.core.errors import DataError, UsageError
from skelbbc.datasets.formats.recording import Floats, Recording
from skelbbc.datasets.options import METRES, DataOptions
from skelbbc.datasets.store.reader import SourceLayout
from skelbbc.datasets.transforms import body_check, plausibility, skeletons
from skelbbc.datasets.transforms.geometry import body_height
from skelbbc.datasets.transforms.poses import check_size
from skelbbc.motion import SKELETONS, Skeleton

J = TypeVar("J")

SAMPLE = 9
FPS = 30.0
# Rotations that make each axis the new y. Their upper left corners serve for two axes.
UPRIGHT = {
    "y": [[1, 0, 0], [0, 1, 0], [0, 0, 1]],
    "-y": [[1, 0, 0], [0, -1, 0], [0, 0, -1]],
    "z": [[1, 0, 0], [0, 0, 1], [0, -1, 0]],
    "-z": [[1, 0, 0], [0, 0, -1], [0, 1, 0]],
    "x": [[0, -1, 0], [1, 0, 0], [0, 0, 1]],
    "-x": [[0, 1, 0], [-1, 0, 0], [0, 0, 1]],
}


@dataclass(frozen=True)
class Convention:
    """How the numbers in a file become a store's.

    This base is for files that have the store's joints already, in metres with y up.
    """

    skeleton: Skeleton
    fps: float
    notes: tuple[str, ...] = ()  # on what had to be guessed
    warnings: tuple[str, ...] = ()  # on what looks wrong

    @property
    def units(self) -> str:
        return "m"

    @property
    def persons(self) -> int:
        """The most that are kept."""
        return 2

    def select(self, source: object, recording: Recording) -> Recording:
        """The skeleton's joints in its order, with only their coordinates in `joints`, still in the file's units."""
        return recording

    def convert(self, recording: Recording) -> Floats:
        """The joints that `select` gave, in metres or pixels with y up."""
        return recording.joints


@dataclass(frozen=True, kw_only=True)
class InferredConvention(Convention):
    """For files with any skeleton, units and axes. `infer` makes it."""

    axes: int
    options: DataOptions  # with `up` and `fps` filled in
    scored: bool = False

    @property
    def units(self) -> str:
        return "px" if self.options.units == "px" else "m"

    @property
    def persons(self) -> int:
        return self.options.persons or super().persons

    @property
    def steps(self) -> list[str]:
        unit = f"0..1 of {self.options.image_size} px" if self.options.pixels else self.options.units or "as stated"
        return [f"convert to {self.units} with y up (units {unit}, up {self.options.up})"]

    def scale(self, recording: Recording) -> float | tuple[int, int]:
        return _scale(self.options, recording)

    def source(self, name: object, recording: Recording) -> SourceLayout:
        """The way back to this recording's own numbers, for `Description.source`."""
        order = np.argsort(skeletons.columns(name, recording, self.skeleton))
        return {"order": order.tolist(), "matrix": (self._turn(recording) / self.scale(recording)).tolist()}

    def _turn(self, recording: Recording) -> NDArray[np.int64]:
        turn = np.array(UPRIGHT[self.options.up or "y"])
        return turn[: self.axes, ([1, 0, 2] if recording.y_first else [0, 1, 2])[: self.axes]]

    def select(self, source: object, recording: Recording) -> Recording:
        columns, channels = skeletons.columns(source, recording, self.skeleton), recording.joints.shape[-1]
        if channels < self.axes:
            raise DataError(f"{source}: has {channels} coordinates for a joint, but the other clips have {self.axes}.")
        scores = scores_of(recording, self.axes) if self.scored else None
        if self.scored:
            scores = np.ones(recording.joints.shape[:3]) if scores is None else scores
        joints = recording.joints[:, :, columns, : self.axes]
        if self.units == "px":
            joints[(joints == -1).all(-1)] = np.nan  # as pose estimators mark a joint that they did not find
        scores = None if scores is None else scores[:, :, columns]
        parents = None if recording.parents is None else self.skeleton.parents
        return replace(recording, joints=joints, scores=scores, names=self.skeleton.joints, parents=parents)

    def convert(self, recording: Recording) -> Floats:
        with np.errstate(all="ignore"):
            return (recording.joints * self.scale(recording)) @ self._turn(recording).T


def _scale(options: DataOptions, recording: Recording) -> float | tuple[int, int]:
    if pixels := options.pixels:
        return (pixels[1], pixels[0]) if recording.y_first else pixels
    units = options.units or recording.units or "m"
    return METRES.get(units, 1.0) if isinstance(units, str) else units


def scores_of(recording: Recording, axes: int) -> Floats | None:
    """Those that are named, or a last channel that keeps between 0 and about 1."""
    if recording.scores is not None or recording.joints.shape[-1] <= axes:
        return recording.scores
    last = recording.joints[..., -1]
    return None if ((last < 0) | (last > 1.5)).any() else last


def _coordinates(recording: Recording, axes: int) -> Floats:
    """Of at most 200 frames, with NaN for joints that may be lost."""
    joints = recording.joints[:, :: 1 + recording.joints.shape[1] // 200, :, :axes]
    return np.where((np.abs(joints) < 1e30).all(-1, keepdims=True) & joints.any(-1, keepdims=True), joints, np.nan)


def check_somebody(source: object, recording: Recording) -> Recording:
    """Refuse a recording from which nothing could be inferred."""
    if not np.isfinite(_coordinates(recording, 2)).any():
        raise DataError(f"{source}: nobody is in this clip: every joint is NaN or zero.")
    return recording


def sample(jobs: Sequence[J], read: Callable[[J], Recording]) -> list[tuple[J, Recording]]:
    """Recordings from all over a dataset, of the commonest shape. If none can be read, the first error is raised."""
    order = np.argsort(np.arange(len(jobs)) * 0.6180339887 % 1, kind="stable")[: 20 * SAMPLE]
    found, errors = [], []
    for job in (jobs[place] for place in order):
        try:
            found.append((job, check_somebody(job, read(job))))
        except DataError as error:
            errors.append(error)
        if len(found) == SAMPLE or sum(recording.joints.nbytes for _, recording in found) > 2**27:
            break
    if not found:
        raise errors[0]
    shape = Counter(recording.joints.shape[2:] for _, recording in found).most_common(1)[0][0]
    return [(job, recording) for job, recording in found if recording.joints.shape[2:] == shape]


def infer(
    samples: Sequence[tuple[object, Recording]],
    options: DataOptions,
    skeleton: Skeleton | None = None,
    *,
    any_stature: bool = False,
    doubt_up: bool = False,
) -> InferredConvention:
    """Raises if the whole dataset is in other units than it seems, or has an unknown skeleton.

    With `any_stature`, a body is taken to be in metres even if it is then smaller or larger than people usually are.
    With `doubt_up`, bodies that lie get a warning although `options` has the up axis, as it is that of other files.
    """
    source, first = samples[0]
    recordings, channels = [recording for _, recording in samples], first.joints.shape[-1]
    stated = options.units or ("px" if options.pixels else first.units)
    third_is_no_axis = channels > 2 and not first.parents and body_check.are_pixels(first.joints)
    if stated == "px" or (stated is None and (channels == 2 or third_is_no_axis)):
        options = replace(options, units="px")
    axes = 2 if options.units == "px" else min(channels, 3)
    if axes == 2 and options.up in ("z", "-z"):
        raise UsageError(f"{source}: these clips have only x and y, so z cannot be up.")

    plausibility.refuse_offsets(samples)
    skeleton, notes = skeletons.named(options.skeleton) if options.skeleton else skeleton, list[str | None]()
    if options.tool:
        plausibility.refuse_other_tool(source, first, options.tool, skeleton is not None)
    maybe_shares = stated is None and axes == 3 and not first.parents and body_check.may_be_shares(first.joints)
    if skeleton is None:
        skeleton, note = _skeleton(samples, options, axes, maybe_shares)
        notes.append(note)
    skeletons.columns(source, first, skeleton)
    notes.append(plausibility.ignored_columns(first))

    poses = _poses(samples, options, axes, skeleton)
    standing, warnings = plausibility.up_axis(poses, skeleton), list[str | None]()
    if maybe_shares:
        plausibility.refuse_shares(source, first, skeleton, options.up or standing)
    if options.up is None:
        usual = "-y" if axes == 2 else first.up or "y"  # rows of an image count downwards
        up = first.up if first.up and axes == 3 else standing or usual
        options = replace(options, up=up)
        notes.append(None if up == usual else f"Took {up} for up, as the bodies stand; --up changes it.")
        warnings.append(plausibility.lying(poses, skeleton, first, up))
    elif doubt_up and options.up == "-y" and not first.named_axes:
        warnings.append(plausibility.lying(poses, skeleton, first, options.up))
    warnings.append(plausibility.other_way_up(standing, first.up if axes == 3 else None, options.up or "y"))
    rates = [recording.fps for recording in recordings if recording.fps]
    if options.fps is None:
        options = replace(options, fps=Counter(rates).most_common(1)[0][0] if rates else FPS)
        notes.append(None if rates else f"Took {FPS:g} frames a second, as the files do not say; --fps changes it.")

    units = "px" if options.units == "px" else "m"
    heights = [body_height(_coordinates(r, axes) * _scale(options, r)) for r in recordings]
    middle = int(np.argsort(heights)[len(heights) // 2])
    check_size(samples[middle][0], heights[middle], units, skeleton)
    if first.parents is None:
        fit = body_check.typical_fit(poses, skeleton)
        warnings.append(plausibility.misfit(fit, skeleton))
        if stated is None and units == "m" and not any_stature:
            plausibility.check_stature(source, fit, skeleton)
    return InferredConvention(
        skeleton,
        options.fps or FPS,
        tuple(filter(None, notes)),
        tuple(filter(None, warnings)),
        axes=axes,
        options=options,
        scored=any(scores_of(recording, axes) is not None for recording in recordings),
    )


def _skeleton(
    samples: Sequence[tuple[object, Recording]], options: DataOptions, axes: int, maybe_shares: bool
) -> tuple[Skeleton, str | None]:
    """Shares of a picture, with a score or MediaPipe's depth, may be a body only in x and y. They need their own
    message, and not that of an unknown skeleton."""
    source, first = samples[0]
    try:
        return skeletons.infer(source, first, _poses(samples, options, axes))
    except DataError:
        flat = _poses(samples, options, 2)
        for each in SKELETONS.values() if maybe_shares else ():
            if len(each.joints) == first.joints.shape[2] and not body_check.typical_fit(flat, each).fault:
                plausibility.refuse_shares(source, first, each, plausibility.up_axis(flat, each))
        raise


def _poses(
    samples: Sequence[tuple[object, Recording]], options: DataOptions, axes: int, skeleton: Skeleton | None = None
) -> list[Floats]:
    """Some poses of each recording, in metres or pixels along its own axes with x first, in the skeleton's order."""
    found = []
    for source, recording in samples:
        with contextlib.suppress(DataError), np.errstate(all="ignore"):  # such a recording is skipped later
            columns = skeletons.columns(source, recording, skeleton) if skeleton else slice(None)
            scores = scores_of(recording, axes)
            poses = body_check.some_poses(recording.joints[..., :axes], scores)[:, columns] * _scale(options, recording)
            found.append(poses[..., [1, 0, 2][:axes]] if recording.y_first else poses)
    return found
