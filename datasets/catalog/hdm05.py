"""HDM05 (Müller et al. 2007): its cuts as ASF/AMC or BVH, in the 65 classes and 25 joints of SMART, BASAR and BBC."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy.ndimage import gaussian_filter1d

from skelbbc.core.errors import DataError, choose
from skelbbc.datasets.catalog.base import CatalogEntry
from skelbbc.datasets.catalog.common import Named, distinct
from skelbbc.datasets.catalog.spec import KeypointRules, StoreSpec
from skelbbc.datasets.files import Entry
from skelbbc.datasets.flow import Flow, Motion, Segment, whole
from skelbbc.datasets.formats.reader import Reader
from skelbbc.datasets.formats.recording import Floats, Recording
from skelbbc.datasets.options import METRES, DataOptions
from skelbbc.datasets.store.builder import Plan
from skelbbc.datasets.store.reader import Clip, Description
from skelbbc.datasets.store.splits import Index, Texts, hold_out, with_validation
from skelbbc.datasets.transforms import tracking
from skelbbc.datasets.transforms.coordinates import Convention
from skelbbc.datasets.transforms.geometry import facing
from skelbbc.datasets.transforms.ntu import unmoved
from skelbbc.datasets.transforms.poses import ClipInfo, Poses, Shaper
from skelbbc.motion import SKELETONS
from skelbbc.motion.resample import FRAMES

CLASSES = (
    *("cartwheel", "clap", "clapAboveHead", "staircaseDown", "staircaseUp", "depositFloorR", "depositHighR"),
    *("depositLowR", "depositMiddleR", "elbowToKnee", "grabFloorR", "grabHighR", "grabLowR", "grabMiddleR"),
    *("hitRHandHead", "hopBothLegs", "jogLeftCircle", "jogOnPlace", "jogRightCircle", "jumpDown", "jumpingJack"),
    *("kickLFront", "kickLSide", "kickRFront", "kickRSide", "hopLLeg", "lieDownFloor", "punchLFront", "punchLSide"),
    *("punchRFront", "punchRSide", "hopRLeg", "rotateArmsBothBackward", "rotateArmsBothForward"),
    *("rotateArmsLBackward", "rotateArmsLForward", "rotateArmsRBackward", "rotateArmsRForward", "runOnPlace"),
    *("shuffle", "sitDownChair", "sitDownFloor", "sitDownKneelTieShoes", "sitDownTable", "skier", "sneak", "squat"),
    *("standUpKneelToStand", "standUpLieFloor", "standUpSitChair", "standUpSitFloor", "standUpSitTable"),
    *("throwBasketball", "throwFarR", "throwStanding", "throwSitting", "turnLeft", "turnRight", "walkBackwards"),
    *("walk", "walkOnPlace", "walkLeft", "walkLeftCircle", "walkRightCircle", "walkRightCrossFront"),
)
SKELETON = SKELETONS["hdm05"]
TEST_ACTORS = ("mm", "tr")
FPS = 120.0
WINDOW, STRIDE, WINDOW_FPS, HEADING_BLUR = 60, 20, 30.0, 20
LEAK = (
    "The published split is over overlapping windows: frames of test clips occur in training, which inflates accuracy."
)
_NAME = re.compile(r"HDM_([a-z]{2})_([a-z][a-z0-9]*)_\d+_(\d+)", re.IGNORECASE)
_LABELS = {name.lower(): label for label, name in enumerate(CLASSES)}


def is_clip(entry: Entry) -> bool:
    return entry.suffix in (".amc", ".bvh") and bool(_NAME.fullmatch(entry.stem))


def label_of(cut: str) -> int | None:
    """One of the 130 classes, merged with those that differ in repetitions, first limb or height of the throw."""
    name = re.sub(r"(startair|startfloor|[lr]handstart)$", "", re.split(r"\d", cut.lower())[0])
    return _LABELS.get(re.sub(r"^(throwsitting|throwstanding)(highr|lowr)$", r"\1", name))


class _Bones(Convention):
    """The 25 joints of the published programs, from the bones of HDM05's rigs."""

    def select(self, source: object, recording: Recording) -> Recording:
        """BVH names the near end of a bone, so there a bone ends at its first child."""
        names, parents = [name.lower() for name in recording.names or ()], recording.parents or ()
        is_bvh, columns = isinstance(source, Entry) and source.suffix == ".bvh", []
        for joint in SKELETON.joints:
            place = 0 if joint.endswith("root") else names.index(joint) if joint in names else None
            if place and is_bvh:
                place = parents.index(place) if place in parents else None
            if place is None:
                raise DataError(
                    f"{source}: its skeleton lacks HDM05's bone {joint}. Prepare it under a name of your own."
                )
            columns.append(place)
        joints = recording.joints[:, :, columns]
        return replace(recording, joints=joints, names=SKELETON.joints, parents=SKELETON.parents)

    def convert(self, recording: Recording) -> Floats:
        return recording.joints * (recording.units if isinstance(recording.units, float) else METRES["asf"])


def _published_windows(recorded: Poses, fps: float) -> Iterator[tuple[int, Segment]]:
    """At about 30 frames a second, each with the number of its first frame at that rate.

    Each frame is centred and turned to face +z. A short cut is padded at both ends by repeating.
    """
    poses = recorded[:: (step := max(1, round(fps / WINDOW_FPS)))]
    joints = poses.joints - poses.joints[:, :, [SKELETON.center]]
    across = joints[0, :, SKELETON.joints.index("lclavicle")] - joints[0, :, SKELETON.joints.index("rclavicle")]
    across /= np.linalg.norm(across, axis=-1, keepdims=True).clip(1e-9)
    turns = facing(gaussian_filter1d(across, HEADING_BLUR, axis=0, mode="nearest"))
    poses = replace(poses, joints=joints @ turns.swapaxes(-1, -2))
    padding = max(0, WINDOW - len(poses)) // 2
    for start in range(0, max(0, len(poses) - WINDOW) + 1, STRIDE):
        window = poses[(start - padding + np.arange(WINDOW)).clip(0, len(poses) - 1)]
        yield start, Segment(start * step, min(len(recorded), (start + WINDOW) * step), window)


def _at_random(index: Index) -> tuple[Texts, list[str]]:
    testing = hold_out(index.recordings, np.zeros_like(index.labels), 0.2)
    return with_validation(replace(index, splits=np.where(testing, "test", "train")))


def plan(name: str, where: Path, entries: Sequence[Entry], options: DataOptions) -> Plan[Entry]:
    options.only(name, "frames", "split")
    split = options.split or "actor"
    published = choose("split of hdm05", split, {"actor": False, "published": True})
    shaper = Shaper(SKELETON, options.frames or FRAMES)
    if published:
        placing = "centre and turn every frame; cut windows of 60 every 20 frames"
        shaper = replace(shaper, place=unmoved, placing=placing)
    files, copies = distinct(filter(is_clip, entries), lambda entry: entry.stem.lower())

    def cut(motion: Motion[Entry]) -> list[Segment]:
        stem = motion.source.stem
        _, actor, action, _, rate = stem.split("_")
        if (label := label_of(action)) is None:
            raise DataError(f"{motion.source}: '{action}' is not a class of HDM05.")
        if not published:
            split = "test" if actor.lower() in TEST_ACTORS else "train"
            return whole(motion, ClipInfo(stem, label, actor.lower(), split))
        windows = _published_windows(motion.poses, int(rate))
        return [replace(part, info=ClipInfo(f"{stem}@{n}", label, actor.lower(), "train")) for n, part in windows]

    flow = Flow(Reader(entries), tracking.as_listed, _Bones(SKELETON, FPS), cut, shaper)

    def clips(file: Entry) -> Iterator[Clip]:
        """A cut is left out whole if one of its windows is damaged."""
        for clip in flow.clips(file):
            if isinstance(clip, DataError):
                raise clip
            yield clip

    found = len({label_of(entry.stem.split("_")[2]) for entry in files.values()} - {None})
    notes = [f"Found {len(files):,} cuts, of {found} of the {len(CLASSES)} classes."] * (found < len(CLASSES))
    description = Description(
        name,
        CLASSES,
        SKELETON,
        WINDOW_FPS if published else FPS,
        shaper.steps,
        options={**options.given, "split": split},
        notes=notes + [LEAK] * published,
        skipped=copies,
        rules=name,
    )
    divide = _at_random if published else with_validation
    return Plan(description, shaper.frames, list(files.values()), clips, divide, per_shard=16)


class Hdm05Entry(CatalogEntry):
    """For stores on HDM05's skeleton, from its raw files or from SMART's."""

    def has_windows(self, spec: StoreSpec) -> bool:
        """Whether the store holds the published windows, and not whole cuts."""
        return spec.options.split == "published"

    def convention(self, spec: StoreSpec, file: Entry, recording: Recording) -> Convention:
        is_exported = set(recording.names or ()) == set(spec.domain.skeleton.joints)
        if file.suffix == ".amc" or (file.suffix == ".bvh" and not is_exported):
            return _Bones(SKELETON, spec.options.fps or recording.fps or FPS)
        return super().convention(spec, file, recording)

    def cut(self, spec: StoreSpec, motion: Motion[Entry]) -> Iterable[Segment]:
        if not self.has_windows(spec):
            return super().cut(spec, motion)
        centres = motion.joints[:, :, spec.domain.skeleton.center]
        if len(motion.poses) == spec.shape[1] and np.abs(centres).mean() < spec.domain.body_height / 30:
            return whole(motion)  # it is such a window already, and turning its frames again would change them
        return (segment for _, segment in _published_windows(motion.poses, motion.fps))

    def keypoint_rules(self, spec: StoreSpec) -> KeypointRules:
        obstacle = "HDM05's published windows are turned by a heading that is smoothed over the whole recording"
        return KeypointRules(obstacle=obstacle if self.has_windows(spec) else None)


class _Hdm05(Hdm05Entry, Named):
    def shaper(self, spec: StoreSpec) -> Shaper:
        shaper = super().shaper(spec)
        return replace(shaper, place=unmoved) if self.has_windows(spec) else shaper


ENTRY = _Hdm05(
    "HDM05",
    is_clip,
    plan,
    "HDM_bd_squat1Reps_001_120.amc",
    "at https://resources.mpi-inf.mpg.de/HDM05/; take the cuts in AMC format",
)
