"""Sets that other toolkits have prepared, recognised by what their files hold."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from skelbbc.core.errors import DataError, UsageError
from skelbbc.datasets.catalog import hdm05, ntu
from skelbbc.datasets.catalog.base import CatalogEntry
from skelbbc.datasets.catalog.ntu_lists import CLASSES, MISSING
from skelbbc.datasets.catalog.spec import KeypointRules, StoreSpec
from skelbbc.datasets.catalog.toolkits import annotations, padded, smart
from skelbbc.datasets.catalog.toolkits.rows import Row, Rows, pick_split
from skelbbc.datasets.catalog.toolkits.streams import keys
from skelbbc.datasets.files import CLIPS, PICKLES, Entry
from skelbbc.datasets.flow import Flow, Motion, Segment, whole
from skelbbc.datasets.formats.recording import Recording
from skelbbc.datasets.options import READING, DataOptions, GivenOptions
from skelbbc.datasets.store.builder import Plan, left_out
from skelbbc.datasets.store.reader import Description
from skelbbc.datasets.store.splits import by_subject, with_validation
from skelbbc.datasets.transforms import coordinates, tracking
from skelbbc.datasets.transforms.coordinates import UPRIGHT, InferredConvention
from skelbbc.datasets.transforms.ntu import PIPELINES, keeps_every_frame, pipeline_for, shaper_for_any, unmoved
from skelbbc.datasets.transforms.poses import ClipInfo, Poses, Shaper
from skelbbc.motion import NTU

MAX_CLASSES = 100_000
_WHOLE_SETS = (*PICKLES, ".npz", ".h5", ".hdf5")
_PARTS = re.compile(r"(train|val|test)_(data(_joint)?\.npy|label\.pkl)|(class(train|test)|preprocess_core)\.npz", re.I)
_PIPELINES = {"ctrgcn": ("ctrgcn", "sgn"), "sgn": ("sgn", "ctrgcn"), "smart": ()}


def companions(file: Path) -> list[Path]:
    """The other files of the set that `file` is a part of."""
    if file.suffix.lower() == ".npz" and not _PARTS.fullmatch(file.name):
        return [path for path in file.parent.iterdir() if path.name.lower() == "preprocess_core.npz"]
    if not _PARTS.fullmatch(file.name):
        return []
    others = (path for path in sorted(file.parent.iterdir()) if _PARTS.fullmatch(path.name) and path != file)
    return [path for path in others if (path.suffix.lower() == ".npz") == (file.suffix.lower() == ".npz")]


def _holds_npy_set(entries: Sequence[Entry]) -> bool:
    return any(entry.suffix == ".npy" and padded.NPY.fullmatch(entry.stem) for entry in entries)


def is_outdated(about: Description) -> bool:
    """A store of padded or normalised files has to say how to give their numbers back."""
    return about.rules in ("stgcn", "msg3d", "ctrgcn", "sgn", "smart") and "padding" not in about.source


def holds_one(entries: Sequence[Entry]) -> bool:
    """Whether these files are a preprocessed set, and not clips with a stray file among them."""
    if _holds_npy_set(entries):
        return True
    loose = sum(entry.suffix in CLIPS and entry.suffix not in (".txt", ".json") for entry in entries)
    whole = sum(entry.size for entry in entries if entry.suffix in _WHOLE_SETS)
    return loose < 2 and whole > sum(entry.size for entry in entries) / 2


def _read(where: Path, entries: Sequence[Entry], options: DataOptions) -> Rows:
    if _holds_npy_set(entries):
        return padded.read_npy_set(entries, options)
    files = [entry for entry in entries if entry.suffix in _WHOLE_SETS]
    arrays = {file: keys(file) for file in files if file.suffix == ".npz"}
    if windows := [file for file, found in arrays.items() if {"clips", "classes"} <= found and "ids" not in found]:
        options.only("SMART's files", "frames", "fps")
        return smart.read(windows, entries)
    files = [file for file in files if file not in arrays or "x_train" in arrays[file]]
    if not files:
        raise DataError(
            f"{next(iter(arrays))}: this is neither CTR-GCN's layout (x_train, y_train, x_test, y_test) nor SMART's "
            "(clips, classes). Save your own clips as .npy files, one for each clip."
        )
    tags = {re.split("[_-]", file.stem)[-1]: file for file in files}  # as in NTU60_CS.npz
    tagged = {tag.lower() for tag in tags} <= {"cs", "cv", "csub", "cset"} and len(tags) == len(files)
    if len(files) > 1 and not tagged:
        raise DataError(f"{where}: holds several sets, such as {files[0].name} and {files[1].name}. Give one file.")
    if files[0].suffix in PICKLES:
        return annotations.read(files[0], options)
    if options.split and not tagged:
        raise UsageError(f"{files[0]}: this file holds one split, so --split does not apply.")
    file = tags[tag := pick_split(options.split, tags)]
    rows = padded.read_ctrgcn(file) if file.suffix == ".npz" else padded.read_sgn(file)
    return replace(rows, split=tag if tagged else None)


def _classes(where: Path, name: str, found: Rows, is_ntu: bool) -> tuple[str, Sequence[str]]:
    """The set's name and its classes. NTU is known by its clips' names, or by its skeleton and number of classes."""
    labels = [row.label for row in found.rows]
    limit = len(found.classes or ()) or MAX_CLASSES
    if not 0 <= min(labels) <= max(labels) < limit:
        raise DataError(f"{where}: labels run from {min(labels)} to {max(labels)}, but must be 0 to {limit - 1}.")
    count = len(found.classes or ()) or max(labels) + 1
    takes = [ntu.Take.of(row.id) for row in found.rows[:100]]
    by_name = all(take and take.action == label + 1 for take, label in zip(takes, labels, strict=False))
    if count <= 120 and (by_name or name in ntu.USABLE or (is_ntu and count in (60, 120))):
        if name == "ntu60" and count > 60:
            raise DataError(f"{where}: has {count} classes. Prepare it as ntu120.")
        name = name if name in ntu.USABLE else "ntu60" if count <= 60 else "ntu120"
        return name, CLASSES[: int(name.removeprefix("ntu"))]
    return name, found.classes or [str(label) for label in range(count)]


def plan(name: str, where: Path, entries: Sequence[Entry], options: DataOptions) -> Plan[Row]:
    options.only(
        "a preprocessed set", "frames", "split", "pipeline", "align", *(set(READING) - {"order", "tool", "columns"})
    )
    found = _read(where, entries, options)
    if not found.rows:
        raise DataError(f"{where}: this set has no clips.")
    samples = coordinates.sample(found.rows[:200], found.read)  # from the start, as archives are slow to seek in
    is_ntu = samples[0][1].joints.shape[2:] == (25, 3) and samples[0][1].units == "m" and not options.skeleton
    known: GivenOptions = {}
    if is_ntu:
        known = {"skeleton": "ntu", "up": options.up or "y"}
    elif found.kind == "smart":
        known = {"up": "y"}
    convention = coordinates.infer(samples, replace(options, **known), any_stature=True)
    shape = _shaper(where, found.kind, convention, options)
    name, classes = _classes(where, name, found, is_ntu)

    as_asked = bool(options.frames) or options.pipeline_name != "default"  # the user has chosen the clips' length
    uncut, source = keeps_every_frame(shape), convention.source(*samples[0]) | found.source
    if not uncut:
        source.pop("frames", None)
    if found.kind == "msg3d":
        source["matrix"] = (np.array(source["matrix"]) @ UPRIGHT["z"]).tolist()

    def read(row: Row) -> Recording:
        with np.errstate(all="ignore"):
            return found.read(row)

    def cut(motion: Motion[Row]) -> list[Segment]:
        row, padded_to = motion.source, found.source.get("frames")
        kept = not padded_to or (
            padded_to <= shape.frames if uncut else as_asked or padded_to == len(motion.poses) == shape.frames
        )
        subject, performance = (str(take.subject), take.performance) if (take := ntu.Take.of(row.id)) else ("", "")
        restorable = kept and found.restorable(row, motion.recording)
        return whole(motion, ClipInfo(row.id, row.label, subject, row.split or "train", performance, restorable))

    in_space = convention.skeleton == NTU and convention.axes == 3  # in a picture, pyskl keeps the persons' order
    track = _longest_first if options.pipeline_name == "pyskl" and in_space else tracking.as_listed
    flow = Flow(read, track, convention, cut, shape)
    chosen = convention.options.given
    if found.split:
        chosen["split"] = found.split
    description = Description(
        name,
        classes,
        convention.skeleton,
        convention.fps,
        [f"take the bodies of {found.kind}'s files", *convention.steps, *shape.steps],
        convention.units,
        options=chosen,
        rules=found.kind,
        warnings=list(convention.warnings),
        source=source,
        notes=[*convention.notes, *found.notes],
        skipped=[left_out(row, ntu.LISTED) for row in found.rows if row.id in MISSING],
    )
    divide = by_subject if not found.rows[0].split else ntu.divide if name in ntu.USABLE else with_validation
    rows = [row for row in found.rows if row.id not in MISSING]
    return Plan(description, shape.frames, rows, flow.clips, divide, persons=2 if is_ntu else 1, parallel=False)


def _longest_first(source: object, recording: Recording) -> Recording:
    return replace(recording, joints=tracking.longest_first(recording.joints))


def _shaper(where: Path, kind: str, convention: InferredConvention, options: DataOptions) -> Shaper:
    if convention.skeleton != NTU or convention.axes != 3:
        return shaper_for_any(convention.skeleton, convention.units, options)
    shape = pipeline_for(options).shape
    if options.pipeline_name == "default":
        return shape
    if options.pipeline_name not in _PIPELINES.get(kind, (kind,)):
        raise UsageError(
            f"{where}: {kind}'s pipeline made these files. For {options.pipeline}'s, start from raw clips."
        )
    return shape if kind == "pyskl" else replace(shape, place=unmoved)


@dataclass(frozen=True)
class _Toolkit(ntu.KinectEntry):
    """A new recording first gets the treatment that the toolkit gave its files, and then the store's."""

    pipeline: str  # the one that chose the actors in its files
    centres: bool = False  # whether that pipeline also centred them

    def rule(self, spec: StoreSpec) -> tracking.KinectRule:
        return PIPELINES[self.pipeline].choose if spec.options.pipeline_name == "default" else super().rule(spec)

    def places_as_in_files(self, spec: StoreSpec) -> bool:
        return self.centres and self.reads_kinect(spec) and spec.options.pipeline_name != "default"

    def _centres_twice(self, spec: StoreSpec) -> bool:
        return self.centres and self.reads_kinect(spec) and not self.places_as_in_files(spec)

    def keypoint_rules(self, spec: StoreSpec) -> KeypointRules:
        obstacle = (
            f"{self.pipeline}'s files were centred by their toolkit, and once more when they were stored. Prepare "
            f"them with --pipeline {self.pipeline}"
        )
        return replace(super().keypoint_rules(spec), obstacle=obstacle if self._centres_twice(spec) else None)

    def as_in_files(self, spec: StoreSpec, poses: Poses) -> Poses:
        if not self._centres_twice(spec) or not poses.present[0].any():
            return poses
        return replace(poses, joints=PIPELINES[self.pipeline].shape.placed(poses)[0])

    def cut(self, spec: StoreSpec, motion: Motion[Entry]) -> Iterable[Segment]:
        return (replace(part, poses=self.as_in_files(spec, part.poses)) for part in super().cut(spec, motion))


class _Smart(hdm05.Hdm05Entry):
    def has_windows(self, spec: StoreSpec) -> bool:
        return True


# By `Rows.kind`, which becomes a store's `Description.rules`.
ENTRIES: dict[str, CatalogEntry] = {
    "stgcn": _Toolkit("stgcn"),
    "msg3d": _Toolkit("msg3d", centres=True),
    "ctrgcn": _Toolkit("ctrgcn", centres=True),
    "sgn": _Toolkit("sgn", centres=True),
    "pyskl": _Toolkit("sgn"),
    "smart": _Smart(),
}
