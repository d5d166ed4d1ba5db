"""Northwestern-UCLA (Wang, Nie, Xia, Wu and Zhu 2014): 10 actions by 10 subjects, seen by three Kinect v1 cameras."""

import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from skelbbc.core.errors import DataError, choose
from skelbbc.datasets import limits
from skelbbc.datasets.catalog.base import FileFlow
from skelbbc.datasets.catalog.common import Named, coverage, distinct, refuse_conventions, sorted_into_classes
from skelbbc.datasets.catalog.spec import KeypointRules, StoreSpec
from skelbbc.datasets.files import Entry
from skelbbc.datasets.flow import Flow, Motion, Segment, whole
from skelbbc.datasets.formats.json_clips import load_json
from skelbbc.datasets.formats.recording import Recording
from skelbbc.datasets.formats.text import quoted
from skelbbc.datasets.options import DataOptions
from skelbbc.datasets.store.builder import Plan
from skelbbc.datasets.store.reader import Description
from skelbbc.datasets.store.splits import VALIDATION_FRACTION, Index, Texts, hold_out
from skelbbc.datasets.transforms import tracking
from skelbbc.datasets.transforms.coordinates import Convention
from skelbbc.datasets.transforms.poses import ClipInfo, Shaper
from skelbbc.motion import SKELETONS
from skelbbc.motion.resample import FRAMES

TITLE = "Northwestern-UCLA"
CLASSES = (
    *("pick up with one hand", "pick up with two hands", "drop trash", "walk around", "sit down", "stand up"),
    *("donning", "doffing", "throw", "carry"),
)
ACTIONS = (1, 2, 3, 4, 5, 6, 8, 9, 11, 12)  # each class's number in the files' names
TEST_VIEWS = {"view3": 3, "view2": 2, "view1": 1}
SKELETON = SKELETONS["kinect-v1"]
CLIPS, SUBJECTS, FPS = 1484, 10, 30.0
_OPTIONS = ("frames", "split")
_NAME = re.compile(r"a(\d\d)_s(\d\d)_e(\d\d)_v(\d\d)", re.IGNORECASE)
_STATED_NAME = re.compile(rb'"file_name"\s*:\s*"a\d\d_s\d\d_e\d\d_v\d\d"')


def is_clip(entry: Entry) -> bool:
    return entry.suffix == ".json" and bool(_NAME.fullmatch(entry.stem))


def _key(entry: Entry) -> tuple[int, ...]:
    """The action, subject, take and view."""
    return tuple(map(int, re.findall(r"\d+", entry.stem)))


def _read(file: Entry, label: int | None = None) -> Recording:
    """If the file states a label, it has to be `label`, which counts from 1."""
    content = load_json(file, file.read())
    if not isinstance(content, dict) or "skeletons" not in content:
        raise DataError(f"{file}: a clip of {TITLE} has its frames under the key `skeletons`, which this file lacks.")
    expected = f"`skeletons` must be a list of frames, each with {len(SKELETON.joints)} joints of 3 numbers"
    try:
        joints = np.array(content["skeletons"])
    except ValueError:
        raise DataError(f"{file}: {expected}, but its lists differ in length.") from None
    if not joints.size:
        raise DataError(f"{file}: this clip is empty.")
    if joints.dtype.kind not in "fi":
        raise DataError(f"{file}: {expected}, but it holds something other than numbers.")
    if joints.shape[1:] != (len(SKELETON.joints), 3):
        raise DataError(f"{file}: {expected}, but it has the shape {joints.shape}.")
    limits.check_shape(file, 1, *joints.shape[:2])
    if label is not None and (stated := str(content.get("label", label))) != str(label):
        raise DataError(f"{file}: its label is {quoted(stated)}, but its name says {label} ({CLASSES[label - 1]}).")
    return Recording(joints[None].astype(np.float64), names=SKELETON.joints, units="m")


def _read_labelled(file: Entry) -> Recording:
    action, subject, _, view = _key(file)
    if action not in ACTIONS or not 1 <= subject <= SUBJECTS or view not in TEST_VIEWS.values():
        raise DataError(
            f"{file}: {TITLE} has only the actions 1 to 12 without 7 and 10, subjects 1 to {SUBJECTS} and views 1 to 3."
        )
    return _read(file, ACTIONS.index(action) + 1)


def _divide(validation_view: int, index: Index) -> tuple[Texts, list[str]]:
    """A quarter of one view validates. As with a test clip, training sees its performance only from another camera."""
    splits, rows = index.splits.astype("U5"), np.flatnonzero(np.char.endswith(index.recordings, str(validation_view)))
    splits[rows[hold_out(index.recordings[rows], index.labels[rows], 2 * VALIDATION_FRACTION)]] = "val"
    return splits, []


def plan(name: str, where: Path, entries: Sequence[Entry], options: DataOptions) -> Plan[Entry]:
    options.only(name, *_OPTIONS)
    split = options.split or "view3"
    test_view, shaper = choose(f"split of {name}", split, TEST_VIEWS), Shaper(SKELETON, options.frames or FRAMES)
    files, copies = distinct(filter(is_clip, entries), _key)

    def cut(motion: Motion[Entry]) -> list[Segment]:
        action, subject, _, view = _key(motion.source)
        stem, part = motion.source.stem.lower(), "test" if view == test_view else "train"
        return whole(motion, ClipInfo(stem, ACTIONS.index(action), str(subject), part, stem))

    flow = Flow(_read_labelled, tracking.as_listed, Convention(SKELETON, FPS), cut, shaper)
    notes = [*coverage(name, len(files), CLIPS), f"View {test_view} tests. The same people are in every view."]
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
    )
    validation_view = 2 if test_view == 1 else 1  # views 2 and 3 share 95 clips, and no test clip may validate
    return Plan(about, shaper.frames, list(files.values()), flow.clips, partial(_divide, validation_view))


class _NwUcla(Named):
    def recognises(self, file: Entry) -> bool:
        """A file that has been renamed still states its old name."""
        if file.suffix != ".json" or is_clip(file):
            return is_clip(file)
        with file.open() as stream:
            return bool(_STATED_NAME.search(stream.read(256)))

    def claims(self, clips: Sequence[Entry]) -> bool:
        return not sorted_into_classes(clips)

    def is_overruled(self, options: DataOptions) -> bool:
        return not options.given.keys() <= set(_OPTIONS)

    def flow(self, spec: StoreSpec, file: Entry) -> FileFlow:
        if not self.recognises(file):
            return super().flow(spec, file)
        refuse_conventions(file, TITLE, spec.changes)
        convention = Convention(SKELETON, spec.options.fps or FPS)
        return Flow(_read, tracking.as_listed, convention, partial(self.cut, spec), self.shaper(spec))

    def keypoint_rules(self, spec: StoreSpec) -> KeypointRules:
        return KeypointRules("known")

    def flow_to_draw(self, options: DataOptions) -> FileFlow:
        def convention(file: Entry, recording: Recording) -> Convention:
            refuse_conventions(file, TITLE, options)
            return Convention(SKELETON, options.fps or FPS)

        return Flow(_read, tracking.as_listed, convention)


ENTRY = _NwUcla(
    TITLE,
    is_clip,
    plan,
    "a01_s01_e00_v01.json",
    "as Multiview Action 3D; take its skeletons as JSON files, from the archive all_sqe that CTR-GCN's README links to",
)
