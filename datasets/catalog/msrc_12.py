"""MSRC-12 (Fothergill, Mentis, Kohli and Nowozin 2012): 12 gestures by 30 subjects, recorded with a Kinect v1.

It is published as long recordings with tags, from which a window is cut around each tag. Those windows are also read
as `.npy` files with a manifest.
"""

import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from skelbbc.core.errors import DataError
from skelbbc.datasets.catalog.base import FileFlow
from skelbbc.datasets.catalog.common import Named, coverage, distinct, refuse_conventions
from skelbbc.datasets.catalog.labels import find_manifest
from skelbbc.datasets.catalog.msrc_12_files import FPS, SKELETON, WINDOW_SHAPE, read_recording, read_tags, read_window
from skelbbc.datasets.catalog.spec import KeypointRules, StoreSpec
from skelbbc.datasets.files import Entry
from skelbbc.datasets.flow import Flow, Motion, Segment, whole
from skelbbc.datasets.formats.arrays import npy_header
from skelbbc.datasets.formats.manifests import Span, read_manifest
from skelbbc.datasets.formats.recording import Recording
from skelbbc.datasets.formats.text import fault, natural, quoted
from skelbbc.datasets.options import DataOptions
from skelbbc.datasets.store.builder import Plan, left_out, skip
from skelbbc.datasets.store.reader import Description, Skipped
from skelbbc.datasets.store.splits import Index, Texts, hold_out, with_validation
from skelbbc.datasets.transforms import tracking
from skelbbc.datasets.transforms.coordinates import Convention
from skelbbc.datasets.transforms.poses import ClipInfo, Shaper
from skelbbc.motion.resample import FRAMES

TITLE, TAGS = "MSRC-12", ".tagstream"
CLASSES = (
    *("lift outstretched arms", "duck", "push right", "goggles", "wind it up", "shoot", "bow", "throw"),
    *("had enough", "change weapon", "beat both", "kick"),
)
CLIPS, SUBJECTS = 6200, 30
BEFORE, AFTER, STEP = 36, 22, 2  # a window has every second frame, from so many before its tag to so many after
VALIDATION_FRACTION = 1 / 5  # three subjects, so that about six clips lie beyond a 99% threshold
_TAG_SLACK = 2.0  # seconds; a tag that is farther outside its recording shows that one of the two files is damaged
_RECORDING = re.compile(r"p(\d_\d_(\d\d?)a?)_p(\d\d)", re.IGNORECASE)
_WINDOW = re.compile(rf"{_RECORDING.pattern}_\d{{4}}", re.IGNORECASE)


class Take(NamedTuple):
    """What a file's name says."""

    recording: str  # in the usual mix of upper and lower case, which not every file has
    gesture: int  # from 1
    subject: int

    @classmethod
    def of(cls, name: str) -> "Take | None":
        match = _RECORDING.match(name)
        return cls(f"P{match[1].upper()}_p{match[3]}", int(match[2]), int(match[3])) if match else None

    @property
    def exists(self) -> bool:
        return 1 <= self.gesture <= len(CLASSES) and 1 <= self.subject <= SUBJECTS

    def info(self, suffix: str) -> ClipInfo:
        split = "train" if self.subject % 2 else "test"
        return ClipInfo(self.recording + suffix, self.gesture - 1, str(self.subject), split, self.recording)


def _is_recording(entry: Entry) -> bool:
    return entry.suffix == ".csv" and bool(_RECORDING.fullmatch(entry.stem))


def _is_window(entry: Entry) -> bool:
    return entry.suffix == ".npy" and bool(_WINDOW.fullmatch(entry.stem))


def is_clip(entry: Entry) -> bool:
    return _is_recording(entry) or _is_window(entry)


def _key(entry: Entry) -> str:
    return entry.stem.lower()


def _read(file: Entry) -> Recording:
    return (read_window if file.suffix == ".npy" else read_recording)(file, file.read())


@dataclass(frozen=True)
class _Gestures:
    """Cuts a recording into the windows around its tags. A file that is one window stays whole."""

    tagstreams: Mapping[str, Entry]  # by `_key`

    def __call__(self, motion: Motion[Entry]) -> Iterator[Segment | DataError]:
        file, times = motion.source, motion.recording.times
        if (take := Take.of(file.stem)) is None or not take.exists:
            raise DataError(f"{file}: {TITLE} has only the gestures 1 to {len(CLASSES)} and subjects 1 to {SUBJECTS}.")
        if times is None:
            yield from whole(motion, take.info(file.stem[len(take.recording) :]))
            return
        if (tagstream := self.tagstreams.get(_key(file))) is None:
            raise DataError(f"{file}: found no {file.stem}{TAGS}, which says when its gestures happen.")
        tags, taken = read_tags(tagstream, tagstream.read()), set[int]()
        for time, gesture, line in zip(tags.times, tags.gestures, tags.lines, strict=True):
            frame = int(np.abs(times - time).argmin())
            start, end = frame - BEFORE, frame + AFTER + 1
            if gesture != take.gesture:
                yield fault(tagstream, line, f"the tag is G{gesture}, but the file's name says G{take.gesture}")
            elif (distance := abs(times[frame] - time)) > _TAG_SLACK:
                cause = "one of the two files is cut short, or they do not belong together"
                yield fault(tagstream, line, f"the tag lies {distance:,.1f} s outside the recording; {cause}")
            elif frame in taken:
                yield fault(tagstream, line, "an earlier tag marks the same frame")
            elif start >= 0 and end <= len(times) and (poses := motion.poses[start:end:STEP]).present.all():
                yield Segment(start, end, poses, take.info(f"@{start}-{end}"), f"{file}: frames {start} to {end}")
            taken.add(frame)


def _listed(manifest: Entry) -> dict[str, int]:
    """The manifest's line for each window, by `_key`. It is refused unless it only repeats what the names say."""
    lines = {}
    for line, name, span in read_manifest(manifest, manifest.read()):
        stem = posixpath.basename(name.replace("\\", "/")).lower().removesuffix(".npy")
        if not _WINDOW.fullmatch(stem) or (take := Take.of(stem)) is None or not take.exists:
            cause = f"{quoted(name)} is not named like a gesture of {TITLE}"
        elif span.label != (label := CLASSES[take.gesture - 1]) or span.subject.lstrip("0") != str(take.subject):
            cause = f"in {TITLE}, {quoted(name)} has the label '{label}' and the subject {take.subject}"
        elif span != Span(span.label, span.subject):
            cause = f"{TITLE} has its own split and windows, so a manifest cannot give others"
        else:
            lines[stem] = line
            continue
        raise fault(manifest, line, f"{cause}. To follow this manifest, prepare the data under a name of your own")
    return lines


def _jobs(entries: Sequence[Entry], tagstreams: Mapping[str, Entry]) -> tuple[list[Entry], list[Skipped]]:
    """The files to read, which have each gesture once, and the account of the others."""
    recordings, skipped = distinct(filter(_is_recording, entries), _key)
    windows, copies = distinct(filter(_is_window, entries), _key)
    lone = [file for key, file in tagstreams.items() if key not in recordings]
    skipped += copies + [skip(file, DataError(f"found no recording {file.stem}.csv for its tags.")) for file in lone]
    if windows and (manifest := find_manifest(entries, DataOptions())):
        listed = _listed(manifest)
        unlisted = [key for key in windows if key not in listed]
        if len(unlisted) == len(windows):
            raise DataError(f"{manifest}: lists none of the gestures beside it. Remove it, as their names say enough.")
        skipped += [left_out(windows.pop(key), f"it is not in {manifest.name}.") for key in unlisted]
    for key in list(windows):
        if (name := key.rpartition("_")[0]) in recordings and name in tagstreams:
            skipped.append(left_out(windows.pop(key), f"it repeats a part of {recordings[name]}."))
    return [*recordings.values(), *windows.values()], skipped


def _count_gestures(jobs: Sequence[Entry], tagstreams: Mapping[str, Entry]) -> int:
    count = sum(map(_is_window, jobs))
    for file in filter(None, (tagstreams.get(_key(job)) for job in jobs)):
        with suppress(DataError):  # it is reported when its recording is cut
            count += len(read_tags(file, file.read()).times)
    return count


def _divide(name: str, gestures: int, index: Index) -> tuple[Texts, list[str]]:
    """Whole subjects validate. The notes count the clips, which is possible only now that the recordings are cut."""
    notes = coverage(name, len(index.labels), CLIPS, "gestures")
    if lost := gestures - len(index.labels):
        notes.append(
            f"Left out {lost:,} of the {gestures:,} gestures in these files: a window must be undamaged, lie within "
            "its recording, and have somebody in every frame."
        )
    splits, training = index.splits.astype("U5"), np.flatnonzero(index.splits == "train")
    held = training[hold_out(index.subjects[training], index.labels[training], VALIDATION_FRACTION)]
    if len(held):
        splits[held] = "val"
        return splits, [*notes, f"Subjects of the val split: {', '.join(natural(index.subjects[held].tolist()))}."]
    splits = with_validation(index)[0]
    return splits, notes + ["No subject can be spared, so validation is by recording."] * ("val" in splits)


def plan(name: str, where: Path, entries: Sequence[Entry], options: DataOptions) -> Plan[Entry]:
    options.only(name, "frames")
    tagstreams = distinct((entry for entry in entries if entry.suffix == TAGS), _key)[0]
    (jobs, skipped), shaper = _jobs(entries, tagstreams), Shaper(SKELETON, options.frames or FRAMES)
    flow = Flow(_read, tracking.as_listed, Convention(SKELETON, FPS / STEP), _Gestures(tagstreams), shaper)
    steps = [f"cut one frame in {STEP}, from {BEFORE} before each tag to {AFTER} after it", *shaper.steps]
    about = Description(name, CLASSES, SKELETON, FPS / STEP, steps, options=options.given, skipped=skipped, rules=name)
    divide = partial(_divide, name, _count_gestures(jobs, tagstreams))
    return Plan(about, shaper.frames, jobs, flow.clips, divide, per_shard=16 if tagstreams else 256)


def _convention(options: DataOptions, file: Entry, recording: Recording) -> Convention:
    refuse_conventions(file, TITLE, options)
    return Convention(SKELETON, options.fps or recording.fps or FPS)


class _Msrc12(Named):
    def recognises(self, file: Entry) -> bool:
        """An exported clip keeps a window's name, but has another shape."""
        if not _is_window(file):
            return _is_recording(file)
        with file.open() as stream:
            return npy_header(file, stream, file.size)[0] == WINDOW_SHAPE

    def claims(self, clips: Sequence[Entry]) -> bool:
        """Not if a user has put each gesture into one of several folders, and so has given them other labels."""
        places = {(clip.folder, take.gesture) for clip in clips if (take := Take.of(clip.stem))}
        folders, gestures = map(set, zip(*places, strict=True))
        return len(folders) == 1 or len(places) > len(gestures)

    def is_overruled(self, options: DataOptions) -> bool:
        return not options.given.keys() <= {"frames"}

    def flow(self, spec: StoreSpec, file: Entry) -> FileFlow:
        if not self.recognises(file):
            return super().flow(spec, file)
        convention = partial(_convention, spec.changes)
        return Flow(_read, tracking.as_listed, convention, partial(self.cut, spec), self.shaper(spec))

    def keypoint_rules(self, spec: StoreSpec) -> KeypointRules:
        return KeypointRules("known")

    def flow_to_draw(self, options: DataOptions) -> FileFlow:
        return Flow(_read, tracking.as_listed, partial(_convention, options))


ENTRY = _Msrc12(
    TITLE,
    is_clip,
    plan,
    "P1_1_1_p06.csv",
    "at Microsoft's Download Center, as the Kinect Gesture Data Set (MicrosoftGestureDataset-RC)",
    companion=TAGS,
)
