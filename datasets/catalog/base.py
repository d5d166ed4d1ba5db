"""What every catalog entry can do: read one file, for `predict` or for `render`.

The methods here suit a file in any format. An entry overrides those in which its dataset has rules of its own.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from skelbbc.core.errors import DataError
from skelbbc.core.progress import log
from skelbbc.datasets import limits
from skelbbc.datasets.catalog.spec import KeypointRules, StoreSpec
from skelbbc.datasets.files import Entry
from skelbbc.datasets.flow import Flow, Motion, Segment
from skelbbc.datasets.formats.bvh import person_files
from skelbbc.datasets.formats.kinect import Bodies, stated_fps
from skelbbc.datasets.formats.reader import Reader, hints_for, needed_beside
from skelbbc.datasets.formats.recording import Recording
from skelbbc.datasets.options import DataOptions
from skelbbc.datasets.transforms import coordinates, skeletons, tracking
from skelbbc.datasets.transforms.body_check import are_pixels
from skelbbc.datasets.transforms.coordinates import Convention, InferredConvention
from skelbbc.datasets.transforms.geometry import body_height
from skelbbc.datasets.transforms.ntu import shaper_for_any
from skelbbc.datasets.transforms.poses import BODY, Poses, Shaper

FileFlow = Flow[Entry, Recording] | Flow[Entry, Bodies]

_USUAL_HEIGHT = 1.65  # metres
_OTHER_SIZE = 2.2  # times as tall as the training bodies, or as short
_HEADER_BYTES = 8192


class CatalogEntry:
    """A dataset's rules for a file that comes on its own."""

    def flow(self, spec: StoreSpec, file: Entry) -> FileFlow:
        """The steps that prepare `file` as the store's clips were prepared."""
        return Flow[Entry, Recording](
            read=partial(self.read, spec),
            track=tracking.as_listed,
            convention=partial(self.convention, spec),
            cut=partial(self.cut, spec),
            shaper=self.shaper(spec),
        )

    def read(self, spec: StoreSpec, file: Entry) -> Recording:
        read = Reader(needed_beside(file, spec.hints), spec.hints)
        recording = coordinates.check_somebody(file, read(file))
        return _with_partners(file, recording, read, spec.shape[0]) if spec.shape[0] > 1 else recording

    def convention(self, spec: StoreSpec, file: Entry, recording: Recording) -> Convention:
        """What the options say, and else what the recording shows. It has to fit the store."""
        options, exported = spec.options, _exported_fps(spec, file, recording)
        if exported:  # it has y up, and a guess would fail on someone who is lying down
            options = replace(options, up=options.up or "y")
        if (
            spec.changes.tool
            and not spec.changes.image_size
            and options.pixels
            and are_pixels(recording.joints[..., :2])
        ):
            options = replace(options, image_size=None, units="px")  # the store's files had shares of the picture
        doubt_up = spec.changes.up is None and not exported
        found = coordinates.infer(
            [(file, recording)], options, spec.domain.skeleton, any_stature=True, doubt_up=doubt_up
        )
        if (found.axes, found.units) != (spec.shape[3], spec.domain.units):
            raise DataError(
                f"{file}: has {found.axes} axes in {found.units}, but this run was trained on "
                f"{spec.shape[3]} in {spec.domain.units}."
            )
        if spec.needs_scores and not found.scored:
            raise DataError(f"{file}: has no keypoint scores, but the model takes them.")
        fps = spec.frame_rate(exported, recording.fps or spec.record["fps"])
        warnings = (*found.warnings, *_of_another_size(spec, found, recording))
        return replace(found, fps=fps, scored=spec.record["has_scores"], warnings=warnings)

    def cut(self, spec: StoreSpec, motion: Motion[Entry]) -> Iterable[Segment]:
        """One segment, or overlapping windows of a long recording. None spans a long gap."""
        segments = [segment for stretch in motion.stretches for segment in _windows(spec, motion, *stretch)]
        limits.check(motion.source, len(segments), limits.WINDOWS + 1, "windows at this --stride")
        return segments

    def shaper(self, spec: StoreSpec) -> Shaper:
        return replace(shaper_for_any(spec.domain.skeleton, spec.domain.units, spec.options), frames=spec.shape[1])

    def as_in_files(self, spec: StoreSpec, poses: Poses) -> Poses:
        """One clip's poses, after what had been done to the store's files before we read them."""
        return poses

    def places_as_in_files(self, spec: StoreSpec) -> bool:
        """Whether the shaper gives the very numbers of the store's files, so that there is no centring to undo."""
        return False

    def reads_kinect(self, spec: StoreSpec) -> bool:
        """Whether a `.skeleton` file is read by one of NTU's pipelines, in metres with y up."""
        return False

    def keypoint_rules(self, spec: StoreSpec) -> KeypointRules:
        return KeypointRules()

    def flow_to_draw(self, options: DataOptions) -> FileFlow:
        """The steps for a file that is only looked at. It need fit no store, so they guess what they can."""
        hints = hints_for(options, skeletons.named(options.skeleton) if options.skeleton else None)

        def read(file: Entry) -> Recording:
            return _without_anchor(coordinates.check_somebody(file, Reader(needed_beside(file, hints), hints)(file)))

        return Flow(read, tracking.as_listed, partial(_any_convention, options))


def _windows(spec: StoreSpec, motion: Motion[Entry], first: int, end: int) -> Iterator[Segment]:
    """Of one stretch of a recording. The last window ends with it."""
    length, stride = spec.window(end - first, motion.fps)
    if end - first < length and spec.options.window is not None:
        log.warning("%s: its %d frames are stretched, as a window has %d.", motion.source, end - first, length)
    last = max(first, end - length)
    limits.check(motion.source, (last - first) // stride, limits.WINDOWS, "windows at this --stride")
    for start in (*range(first, last, stride), last):
        yield Segment(start, stop := min(end, start + length), motion.poses[start:stop])


def _of_another_size(spec: StoreSpec, found: InferredConvention, recording: Recording) -> list[str]:
    if found.units == "px":
        return []
    height = body_height(recording.joints[..., : found.axes] * found.scale(recording))
    if 1 / _OTHER_SIZE < height / spec.domain.body_height < _OTHER_SIZE:
        return []
    return [f"The body is {height:.2g} m tall, and those in training {spec.domain.body_height:.2g} m. Check --units."]


def _with_partners(file: Entry, recording: Recording, read: Reader, persons: int) -> Recording:
    """NAME.p1.bvh, NAME.p2.bvh… are the persons of one clip, if they have the same joints and frames."""
    match = re.fullmatch(r"(.+)\.p\d+", file.stem)
    names = person_files(match[1], list(range(persons))) if match else []
    if file.name not in names:
        return recording
    found = [recording if n == file.name else read(Entry.of(file.root / n)) for n in names if (file.root / n).is_file()]
    if any((other.names, other.joints.shape) != (recording.names, recording.joints.shape) for other in found):
        return recording
    return replace(recording, joints=np.concatenate([other.joints for other in found]))


def exported_kinect_fps(file: Entry) -> float | None:
    """The frame rate of a `.skeleton` file, if skelbbc wrote it."""
    with file.open() as stream:
        return stated_fps(stream.read(_HEADER_BYTES))


def _exported_fps(spec: StoreSpec, file: Entry, recording: Recording) -> float | None:
    """The frame rate of a file that has the form of an exported clip."""
    if file.suffix == ".skeleton":
        return exported_kinect_fps(file)
    if file.suffix not in (".csv", ".bvh") or recording.joints.shape[1:3] != tuple(spec.shape[1:3]):
        return None
    data = file.read()
    ours = data.startswith(b"frame,time,person,") or data.count(b"CHANNELS 6") == spec.shape[2]
    return recording.fps if ours else None


def _without_anchor(recording: Recording) -> Recording:
    """Some rigs hang from a point on the floor. It is moved onto the hips, so that it gives no third leg."""
    parents = recording.parents or ()
    if not parents or parents.count(0) != 1:
        return recording
    joints, child = recording.joints.copy(), parents.index(0)
    with np.errstate(all="ignore"):
        if np.median(np.linalg.norm(joints[:, :, 0] - joints[:, :, child], axis=-1)) > 0.35 * body_height(joints):
            joints[:, :, 0] = joints[:, :, child]
    return replace(recording, joints=joints)


def _any_convention(options: DataOptions, file: Entry, recording: Recording) -> Convention:
    """A body in unknown units is scaled to a usual height."""
    try:
        return coordinates.infer([(file, recording)], options, any_stature=True)
    except DataError:
        height, (least, most) = body_height(recording.joints[..., :3]), BODY["m"]
        unknown = recording.joints.shape[-1] > 2 and not (options.units or options.pixels or recording.units == "px")
        if not unknown or least <= height <= most or not 1e-9 < height < 1e9:
            raise
        return coordinates.infer([(file, recording)], replace(options, units=_USUAL_HEIGHT / height))
