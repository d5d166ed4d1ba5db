"""Custom data: a user's clips and recordings, in any of the formats."""

import posixpath
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from skelbbc.core.errors import DataError, UsageError, suggestion
from skelbbc.datasets import limits
from skelbbc.datasets.catalog.base import CatalogEntry
from skelbbc.datasets.catalog.labels import find_labels
from skelbbc.datasets.catalog.spec import KeypointRules, StoreSpec
from skelbbc.datasets.files import CLIPS, TABLES, Entry
from skelbbc.datasets.flow import Flow, Motion, Segment
from skelbbc.datasets.formats.frame_files import FEW_PERSONS, is_openpose, name_of, series_of
from skelbbc.datasets.formats.manifests import Span
from skelbbc.datasets.formats.reader import Reader, hints_for
from skelbbc.datasets.formats.recording import Floats, Recording
from skelbbc.datasets.formats.text import natural, plain_name
from skelbbc.datasets.options import LABELLING, READING, DataOptions
from skelbbc.datasets.store.builder import Plan, left_out, skip
from skelbbc.datasets.store.reader import Description, SourceLayout
from skelbbc.datasets.store.splits import by_subject
from skelbbc.datasets.transforms import coordinates, skeletons, tracking
from skelbbc.datasets.transforms.coordinates import InferredConvention
from skelbbc.datasets.transforms.ntu import shaper_for_any
from skelbbc.datasets.transforms.poses import ClipInfo
from skelbbc.motion import Skeleton


class Unlabelled(DataError):
    """The clips have neither folders, a manifest nor a pattern."""


def plan(name: str, where: Path, entries: Sequence[Entry], options: DataOptions) -> Plan[Entry]:
    options.only("your own clips", "frames", "pipeline", *READING, *LABELLING)
    if options.stride is not None and options.window is None:
        raise UsageError("--stride needs --window.")
    skeleton_file = _skeleton_file(entries)
    skeleton: Skeleton | None
    if options.skeleton:
        skeleton = skeletons.named(options.skeleton)
    else:
        skeleton = skeletons.load(skeleton_file) if skeleton_file else None
    read = Reader(entries, hints_for(options, skeleton))
    strays = _strays(entries, read)
    no_clips = {skeleton_file, *strays, *(frame for frames in read.videos for frame in frames[1:])}
    videos = {frames[0]: name_of(frames[0]) for frames in read.videos}
    labels = find_labels(where, [entry for entry in entries if entry not in no_clips], options, videos)
    if not labels.spans:
        if labels.unlabelled[0].suffix == ".c3d":
            read(labels.unlabelled[0])
        raise Unlabelled(
            f"{where}: these clips have no labels. Put them in a folder for each class, list them in a manifest.csv "
            "with the columns file and label, or describe their names with --pattern '{label}_*'."
        )
    jobs, spans = list(labels.spans), [span for spans in labels.spans.values() for span in spans]
    convention = coordinates.infer(samples := coordinates.sample(jobs, read), options, skeleton)
    layout = Counter(recording.layout for _, recording in samples).most_common(1)[0][0]
    read.hints = replace(read.hints, layout=layout)  # so that one odd clip is not read in a way of its own
    if samples[0][1].joints.shape[2] == len(convention.skeleton.joints):
        read.hints = replace(read.hints, joints=len(convention.skeleton.joints), skeleton=convention.skeleton)
    shaper = shaper_for_any(convention.skeleton, convention.units, options)
    classes = {label: number for number, label in enumerate(natural(span.label for span in spans))}
    way_back = convention.source(*samples[0])
    stems = {job: videos[job] if job in videos and not is_openpose(job) else _stem(job) for job in jobs}
    cut = _LabelledCut(
        labels.spans,
        classes,
        _test_subjects(options, spans),
        stems,
        Counter(stems.values()),
        options,
        convention,
        way_back,
    )
    flow = Flow(read, tracking.as_listed, convention, cut, shaper)

    cutting = [f"cut windows of {options.window}, every {options.stride or options.window}"] if options.window else []
    skipped = [skip(*missing) for missing in labels.missing]
    skipped += [left_out(entry, f"{labels.why}.") for entry in labels.unlabelled]
    skipped += [left_out(*stray) for stray in strays.items()]
    description = Description(
        name,
        list(classes),
        convention.skeleton,
        convention.fps,
        [*convention.steps, *cutting, *shaper.steps],
        convention.units,
        options=convention.options.given,
        notes=[*convention.notes, *labels.notes, *_leaks(spans)],
        skipped=skipped,
        source={**way_back, "layout": list(layout)} if layout else way_back,
        warnings=[*convention.warnings, *_may_be_frames(samples, options)],
    )
    per_shard = int(np.clip(2**23 // (1 + np.mean([entry.size for entry in jobs])), 1, 8 if options.window else 256))
    return Plan(description, shaper.frames, jobs, flow.clips, by_subject, per_shard=per_shard)


class _Custom(CatalogEntry):
    def cut(self, spec: StoreSpec, motion: Motion[Entry]) -> Iterable[Segment]:
        """As when the store was prepared, the empty frames at the end of a single clip are padding."""
        if spec.options.window is None and not spec.is_long(len(motion.poses), motion.fps):
            motion = replace(motion, poses=motion.poses.unpadded())
        return super().cut(spec, motion)

    def keypoint_rules(self, spec: StoreSpec) -> KeypointRules:
        caveat = None
        if differs := spec.record["source"].get("differs"):
            caveat = (
                f"{differs['count']} training clips, such as {differs['example']}, had other units or another order "
                "of joints than those that are stated here."
            )
        return KeypointRules(drops_padding=spec.options.window is None, caveat=caveat)


ENTRY = _Custom()


@dataclass(frozen=True)
class _LabelledCut:
    """Cuts a recording into its labelled spans, or into their windows."""

    spans: Mapping[Entry, Sequence[Span]]
    classes: Mapping[str, int]
    testing: set[str]  # the subjects of --test-subjects
    stems: Mapping[Entry, str]  # the name of each recording
    namesakes: Counter[str]  # how many have each name
    options: DataOptions
    convention: InferredConvention
    way_back: SourceLayout  # the store's

    def __call__(self, motion: Motion[Entry]) -> Iterator[Segment | DataError]:
        file, recording, poses = motion.source, motion.recording, motion.poses
        fps = self.options.fps or recording.fps or motion.fps
        stem, window = self.stems[file], self.options.window_frames(fps)
        frames = len(poses) if window else len(poses.unpadded())
        clip_id = stem if self.namesakes[stem] == 1 else plain_name(f"{file.root.name}/{file.name}")
        seen, restorable = set[tuple[int, int]](), self.convention.source(file, recording) == self.way_back
        for span in self.spans[file]:
            split = "test" if span.subject in self.testing else span.split or "train"
            group = clip_id if span.split else stem
            try:
                cuts = [cut for cut in _cuts(motion, span, frames, fps, window) if cut not in seen]
            except DataError as error:
                yield error
                continue
            seen.update(cuts)
            limits.check(file, len(seen), limits.WINDOWS, "windows at this --stride")
            for start, end in cuts:
                part = "" if end - start == frames else f"@{start}-{end}"
                info = ClipInfo(clip_id + part, self.classes[span.label], span.subject, split, group, restorable)
                yield Segment(start, end, poses[start:end], info, f"{file}: frames {start} to {end}" if part else None)


def _may_be_frames(samples: Sequence[tuple[Entry, Recording]], options: DataOptions) -> list[str]:
    short = [file for file, found in samples if found.joints.shape[1] <= FEW_PERSONS and series_of(file) is not None]
    if options.tool or len(short) < coordinates.SAMPLE or short[0].suffix != ".npy":
        return []
    return [f"The clips have {FEW_PERSONS} frames or fewer. If each file is one frame of a video, give --from TOOL."]


def _skeleton_file(entries: Sequence[Entry]) -> Entry | None:
    """The `skeleton.json` among the clips. If several files have that stem, they are clips themselves."""
    found = [entry for entry in entries if entry.stem.lower() == "skeleton"]
    return found[0] if len(found) == 1 and found[0].suffix == ".json" else None


def _stem(entry: Entry) -> str:
    return plain_name(posixpath.splitext(entry.name)[0])


def _strays(entries: Sequence[Entry], read: Reader) -> dict[Entry, str]:
    """Text that is no clip, in folders without the usual kind of file. Such a folder is no class."""
    usual = Counter(entry.suffix for entry in entries if entry.suffix in CLIPS).most_common(1)
    folders = {entry.folder for entry in entries if usual and entry.suffix == usual[0][0]} | {""}
    strays = {}
    for entry in islice(
        (e for e in entries if e.folder not in folders and e.suffix in (*TABLES, ".json", ".xlsx")), 50
    ):
        try:
            read(entry)
        except DataError as error:
            strays[entry] = str(error).removeprefix(f"{entry}: ")
    return {entry: why for entry, why in strays.items() if entry.stem.lower() not in ("manifest", "labels", "skeleton")}


def _test_subjects(options: DataOptions, spans: list[Span]) -> set[str]:
    known, chosen = {span.subject for span in spans} - {""}, set[str]()
    for name in filter(None, map(str.strip, (options.test_subjects or "").split(","))):
        if not (same := {subject for subject in known if subject.lstrip("0") == name.lstrip("0")}):
            advice = suggestion(name, known) if known else "Subjects come from --pattern or a manifest."
            raise UsageError(f"--test-subjects: there is no subject '{name}'. {advice}")
        chosen |= same
    return chosen


def _leaks(spans: list[Span]) -> list[str]:
    train, test = ({span.subject for span in spans if span.split == split} for split in ("train", "test"))
    both = natural((train & test) - {""})
    return [f"The given split has these subjects in both train and test: {', '.join(both)}."] if both else []


def _clock(recording: Recording, span: Span, fps: float) -> tuple[NDArray[np.int64] | Floats, float]:
    """Each frame's place in the span's unit, and the length of a second in it."""
    counted = np.arange(recording.joints.shape[1])
    if not span.seconds:
        return counted if recording.numbers is None else recording.numbers, fps
    if (times := recording.times) is None:
        return counted / fps, 1
    return times - times[0] * (times[0] > 1e8 > (span.start or span.end or 0)), 1  # dates count from the first frame


def _cuts(
    motion: Motion[Entry], span: Span, frames: int, fps: float, window: tuple[int, int] | None
) -> list[tuple[int, int]]:
    """The windows that lie wholly in a span, and in one stretch. A part that is shorter than the window is one clip."""
    source, recording, (start, end) = motion.source, motion.recording, (0, frames)
    if span.start is not None or span.end is not None:
        clock, second = _clock(recording, span, fps)
        bounds = np.array([clock[0] if span.start is None else span.start, np.inf if span.end is None else span.end])
        start, end = np.searchsorted(clock, bounds - 0.499 * second / fps).tolist()
        early = span.seconds and bounds[0] < clock[0] - second
        if start >= end or early or (span.end is not None and bounds[1] > clock[-1] + second / fps + second):
            unit = "seconds" if span.seconds else "frames"
            raise DataError(
                f"{source}: '{span.label}' runs from {bounds[0]:g} to {bounds[1]:g}, but the recording has {unit} "
                f"{clock[0]:g} to {clock[-1]:g}, at {fps:g} frames a second."
            )
    parts = [(max(start, first), min(end, last)) for first, last in motion.stretches]
    parts = [(first, last) for first, last in parts if first < last] or [(start, end)]
    return [cut for part in parts for cut in _windows(*part, window)]


def _windows(start: int, end: int, window: tuple[int, int] | None) -> list[tuple[int, int]]:
    if window is None or end - start <= window[0]:
        return [(start, end)]
    return [(first, first + window[0]) for first in range(start, end - window[0] + 1, window[1])]
