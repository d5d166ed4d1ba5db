"""NTU RGB+D 60 and 120, from `.skeleton` files."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from skelbbc.core.errors import DataError, choose
from skelbbc.datasets.catalog.base import CatalogEntry, FileFlow, exported_kinect_fps
from skelbbc.datasets.catalog.common import Named, action_of, coverage, distinct, sorted_into_classes
from skelbbc.datasets.catalog.ntu_lists import CLASSES, MISSING, TRAINING_SUBJECTS
from skelbbc.datasets.catalog.spec import KeypointRules, StoreSpec
from skelbbc.datasets.files import Entry
from skelbbc.datasets.flow import Flow, Motion, Segment, whole
from skelbbc.datasets.formats import kinect
from skelbbc.datasets.formats.kinect import Bodies
from skelbbc.datasets.formats.recording import Recording
from skelbbc.datasets.options import DataOptions
from skelbbc.datasets.store.builder import Plan, left_out
from skelbbc.datasets.store.reader import Description
from skelbbc.datasets.store.splits import Index, Texts, with_validation
from skelbbc.datasets.transforms import tracking
from skelbbc.datasets.transforms.coordinates import Convention
from skelbbc.datasets.transforms.ntu import pipeline_for
from skelbbc.datasets.transforms.poses import ClipInfo, Shaper
from skelbbc.motion import NTU

NAME = re.compile(r"S(\d{3})C(\d{3})P(\d{3})R(\d{3})A(\d{3})", re.IGNORECASE)
USABLE = {"ntu60": 56_578, "ntu120": 113_945}
LISTED = "the set's authors list its skeletons as missing or incomplete."


class Take(NamedTuple):
    setup: int
    camera: int
    subject: int
    repetition: int
    action: int

    @classmethod
    def of(cls, name: str) -> "Take | None":
        return cls(*map(int, match.groups())) if (match := NAME.search(name)) else None

    @property
    def performance(self) -> str:
        """The three cameras film one performance, so they make one recording."""
        return f"{self.setup}/{self.subject}/{self.repetition}/{self.action}"


TRAINS = {
    "xsub": lambda take: take.subject in TRAINING_SUBJECTS,
    "xview": lambda take: take.camera != 1,
    "xset": lambda take: take.setup % 2 == 0,
}
SPLITS = {"ntu60": ("xsub", "xview"), "ntu120": ("xsub", "xset")}


def divide(index: Index) -> tuple[Texts, list[str]]:
    return with_validation(index, fraction=0.05)  # as SGN does; of these sets it is thousands of clips


def is_clip(entry: Entry) -> bool:
    return entry.suffix == ".skeleton" and bool(NAME.fullmatch(entry.stem))


def _read(file: Entry) -> Bodies:
    return kinect.read_bodies(file, file.read())


def plan(name: str, where: Path, entries: Sequence[Entry], options: DataOptions) -> Plan[Entry]:
    options.only(name, "frames", "split", "pipeline", "align")
    split, pipeline, count = options.split or "xsub", pipeline_for(options), int(name.removeprefix("ntu"))
    trains = choose(f"split of {name}", split, {known: TRAINS[known] for known in SPLITS[name]})
    files, skipped = distinct(filter(is_clip, entries), lambda entry: entry.stem.upper())
    if name == "ntu60":
        files = {clip: entry for clip, entry in files.items() if int(clip[1:4]) <= 17 and int(clip[-3:]) <= 60}
    if not files:
        raise DataError(f"{where}: found only clips that NTU 120 added. Prepare them as ntu120.")
    skipped += [left_out(files.pop(clip), LISTED) for clip in sorted(MISSING & {*files})]

    def cut(motion: Motion[Entry]) -> list[Segment]:
        file = motion.source
        if (take := Take.of(file.stem)) is None or not 1 <= take.action <= count:
            raise DataError(f"{file}: {name} has only the actions 1 to {count}.")
        part = "train" if trains(take) else "test"
        return whole(motion, ClipInfo(file.stem.upper(), take.action - 1, str(take.subject), part, take.performance))

    track = partial(tracking.kinect_actors, pipeline.choose)
    flow = Flow(_read, track, Convention(NTU, kinect.FPS), cut, pipeline.shape)
    notes = coverage(name, len(files), USABLE[name], "usable clips")
    if name == "ntu120" and len({int(clip[1:4]) <= 17 for clip in files}) == 1:
        notes.append("NTU 120 is both archives, s001_to_s017 and s018_to_s032; these clips are all from one.")
    description = Description(
        name,
        CLASSES[:count],
        NTU,
        kinect.FPS,
        [pipeline.choosing, *pipeline.shape.steps],
        options={"split": split, "pipeline": "default", **options.given},
        rules="ntu",
        notes=notes,
        skipped=skipped,
    )
    return Plan(description, pipeline.shape.frames, list(files.values()), flow.clips, divide, persons=2)


class KinectEntry(CatalogEntry):
    """For stores that one of NTU's pipelines has made, from its raw files or from another toolkit's."""

    def reads_kinect(self, spec: StoreSpec) -> bool:
        return spec.domain.skeleton == NTU and spec.shape[3] == 3

    def rule(self, spec: StoreSpec) -> tracking.KinectRule:
        """The rule that chose the store's actors."""
        return pipeline_for(spec.options).choose

    def shaper(self, spec: StoreSpec) -> Shaper:
        return pipeline_for(spec.options).shape if self.reads_kinect(spec) else super().shaper(spec)

    def keypoint_rules(self, spec: StoreSpec) -> KeypointRules:
        if not self.reads_kinect(spec):
            return super().keypoint_rules(spec)
        caveat = (
            "NTU's rule for a .skeleton file is not applied, which chooses and orders the actors among a Kinect's "
            "bodies and may drop empty frames. Give the actors alone, the main one first."
        )
        return KeypointRules(in_metres=True, caveat=caveat)

    def flow(self, spec: StoreSpec, file: Entry) -> FileFlow:
        """The pipelines' rules are made for single clips, and most drop empty frames. So a long recording is tracked
        and converted as a file of custom data is, and its timeline counts the frames that have nobody."""
        if file.suffix != ".skeleton" or not self.reads_kinect(spec):
            return super().flow(spec, file)
        fps = spec.frame_rate(exported_kinect_fps(file), kinect.FPS)

        def is_long(recording: Recording) -> bool:
            return spec.is_long(recording.joints.shape[1], fps)

        def track(file: Entry, bodies: Bodies) -> Recording:
            if not is_long(actors := tracking.kinect_actors(self.rule(spec), file, bodies)):
                return actors
            return replace(actors, joints=tracking.main_actors(file, bodies, keep_empty=True))

        def convention(file: Entry, recording: Recording) -> Convention:
            return self.convention(spec, file, recording) if is_long(recording) else Convention(NTU, fps)

        return Flow(_read, track, convention, partial(self.cut, spec), self.shaper(spec))


@dataclass(frozen=True, kw_only=True)
class _Ntu(KinectEntry, Named):
    last_action: float = math.inf  # of the clips that it claims

    def claims(self, clips: Sequence[Entry]) -> bool:
        return not sorted_into_classes(clips) and max(int(action_of(clip)) for clip in clips) <= self.last_action

    def accepts(self, name: str, preprocessed: Description) -> bool:
        return True  # toolkits also offer NTU as keypoints from its videos, on another skeleton


_OFFER = "on request at https://rose1.ntu.edu.sg/dataset/actionRecognition/, as nturgbd_skeletons_s001_to_s017.zip"

NTU60 = _Ntu("NTU RGB+D 60", is_clip, plan, "S001C001P001R001A001.skeleton", _OFFER, last_action=60)
NTU120 = _Ntu(
    "NTU RGB+D 120", is_clip, plan, "S018C001P008R001A061.skeleton", f"{_OFFER} and nturgbd_skeletons_s018_to_s032.zip"
)
