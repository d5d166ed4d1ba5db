"""SBU Kinect Interaction (Yun, Honorio, Chattopadhyay, Berg and Samaras 2012): 8 actions by 21 pairs of people."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from skelbbc.core.errors import DataError, choose
from skelbbc.datasets.catalog.base import FileFlow
from skelbbc.datasets.catalog.common import Named, coverage, distinct
from skelbbc.datasets.catalog.spec import KeypointRules, StoreSpec
from skelbbc.datasets.files import Entry
from skelbbc.datasets.flow import Flow, Motion, Segment, whole
from skelbbc.datasets.formats.delimited import read_rows, trimmed
from skelbbc.datasets.formats.recording import Floats, Recording
from skelbbc.datasets.formats.text import decode, matrix
from skelbbc.datasets.options import DataOptions
from skelbbc.datasets.store.builder import Plan
from skelbbc.datasets.store.reader import Description, SourceLayout
from skelbbc.datasets.transforms import tracking
from skelbbc.datasets.transforms.coordinates import Convention
from skelbbc.datasets.transforms.poses import ClipInfo, Shaper
from skelbbc.motion import SKELETONS
from skelbbc.motion.resample import FRAMES

CLASSES = ("approaching", "departing", "kicking", "pushing", "shaking hands", "hugging", "exchanging", "punching")
SKELETON = SKELETONS["sbu"]
CLIPS, FPS = 282, 15.0
FOLDS = {  # the pairs that test
    "fold1": ("s01s02", "s03s04", "s05s02", "s06s04"),
    "fold2": ("s02s03", "s02s07", "s03s05", "s05s03"),
    "fold3": ("s01s03", "s01s07", "s07s01", "s07s03"),
    "fold4": ("s02s01", "s02s06", "s03s02", "s03s06"),
    "fold5": ("s04s02", "s04s03", "s04s06", "s06s02", "s06s03"),
}
_NAME = re.compile(r"(s\d\ds\d\d/\d\d/\d+)/skeleton_pos\.txt$")
_SCALE, _SHIFT = np.array([-2.56, -1.92, 1.28]), np.array([1.28, 0.96, 0])  # from its normalised values to metres


def _id(entry: Entry) -> str:
    return match[1] if (match := _NAME.search(str(entry).lower())) else ""


def is_clip(entry: Entry) -> bool:
    return entry.suffix == ".txt" and bool(_id(entry))


def _read(file: Entry) -> Recording:
    """A row has the frame's number, and then both persons. A lost joint is all zeros."""
    rows = [(line, trimmed(row, 91)) for line, row in read_rows(file, decode(file, file.read()))]
    values = matrix(file, rows, 91, gaps=True)[:, 1:].reshape(-1, 2, 15, 3).swapaxes(0, 1)
    return Recording(np.where(values.any(-1, keepdims=True), values, np.nan))


class _Normalised(Convention):
    def convert(self, recording: Recording) -> Floats:
        return recording.joints * _SCALE + _SHIFT


def plan(name: str, where: Path, entries: Sequence[Entry], options: DataOptions) -> Plan[Entry]:
    options.only(name, "frames", "split")
    split = options.split or "fold1"
    testing, shaper = choose("split of sbu", split, FOLDS), Shaper(SKELETON, options.frames or FRAMES)
    files, copies = distinct(filter(is_clip, entries), _id)

    def cut(motion: Motion[Entry]) -> list[Segment]:
        pair, action, _ = (clip := _id(motion.source)).split("/")
        if not 1 <= int(action) <= len(CLASSES):
            raise DataError(f"{motion.source}: SBU has only the actions 1 to {len(CLASSES)}.")
        return whole(motion, ClipInfo(clip, int(action) - 1, pair, "test" if pair in testing else "train"))

    flow = Flow(_read, tracking.as_listed, _Normalised(SKELETON, FPS), cut, shaper)
    notes = [*coverage(name, len(files), CLIPS), "The split is by pair, and each person acts in several pairs."]
    source: SourceLayout = {"matrix": np.diag(1 / _SCALE).tolist(), "shift": (-_SHIFT / _SCALE).tolist()}
    about = Description(
        name,
        CLASSES,
        SKELETON,
        FPS,
        shaper.steps,
        options={**options.given, "split": split},
        notes=notes,
        skipped=copies,
        rules=name,
        source=source,
    )
    return Plan(about, shaper.frames, list(files.values()), flow.clips, persons=2)


class _Sbu(Named):
    def recognises(self, file: Entry) -> bool:
        return is_clip(file) or file.name.lower() == "skeleton_pos.txt"

    def flow(self, spec: StoreSpec, file: Entry) -> FileFlow:
        if file.suffix != ".txt":
            return super().flow(spec, file)
        convention = _Normalised(SKELETON, spec.options.fps or FPS)
        return Flow(_read, tracking.as_listed, convention, partial(self.cut, spec), self.shaper(spec))

    def keypoint_rules(self, spec: StoreSpec) -> KeypointRules:
        return KeypointRules("known")

    def flow_to_draw(self, options: DataOptions) -> FileFlow:
        def first_persons(file: Entry, recording: Recording) -> Recording:
            return replace(recording, joints=recording.joints[: options.persons])

        return Flow(_read, first_persons, _Normalised(SKELETON, options.fps or FPS))


ENTRY = _Sbu(
    "SBU Kinect Interaction",
    is_clip,
    plan,
    "s01s02/01/001/skeleton_pos.txt",
    "at https://www3.cs.stonybrook.edu/~kyun/research/kinect_interaction/",
)
