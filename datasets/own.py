"""A user's own clips and recordings."""

import posixpath
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from skelbbc.core.errors import DataError, UsageError, suggestion
from skelbbc.datasets import conventions, limits, skeletons
from skelbbc.datasets.building import Plan, left_out, skip
from skelbbc.datasets.entries import Entry
from skelbbc.datasets.formats.arrays import Hints
from skelbbc.datasets.formats.recording import Recording
from skelbbc.datasets.labels import Span, find_labels
from skelbbc.datasets.options import LABELLING, READING, DataOptions
from skelbbc.datasets.reader import Reader
from skelbbc.datasets.shaping import Shaper
from skelbbc.datasets.splits import by_subject
from skelbbc.datasets.store import Clip, Description
from skelbbc.motion.resample import FRAMES


class Unlabelled(DataError):
    """The clips have neither folders, a manifest nor a pattern."""


def natural(names: Iterable[str]) -> list[str]:
    """Distinct and sorted, with 2 before 10."""
    return sorted(set(names), key=lambda name: (re.sub(r"\d+", lambda n: n[0].zfill(20), name.casefold()), name))


def plan(name: str, where: Path, entries: Sequence[Entry], options: DataOptions) -> Plan[Entry]:
    options.only("your own clips", "frames", *READING, *LABELLING)
    beside = next((entry for entry in entries if entry.name.lower() == "skeleton.json" and not entry.zipped), None)
    if beside and not options.skeleton:
        options = replace(options, skeleton=str(beside))
    labels = find_labels(where, [entry for entry in entries if entry is not beside], options)
    joints = len(skeletons.named(options.skeleton).joints) if options.skeleton else None
    read = Reader(entries, Hints(joints, options.order, flat=options.units == "px" or bool(options.pixels)))
    if not labels.spans:
        if labels.unlabelled[0].suffix == ".c3d":
            read(labels.unlabelled[0])
        raise Unlabelled(
            f"{where}: these clips have no labels. Put them in a folder for each class, list them in a manifest.csv "
            "with the columns file and label, or describe their names with --pattern '{label}_*'."
        )
    jobs, spans = list(labels.spans), [span for spans in labels.spans.values() for span in spans]
    convention = conventions.infer(samples := conventions.sample(jobs, read), options)
    shape = Shaper(convention.skeleton, options.frames or FRAMES, convention.units)
    classes = {label: number for number, label in enumerate(natural(span.label for span in spans))}
    testing, stems = _test_subjects(options, spans), Counter(map(_stem, jobs))

    def clips(entry: Entry) -> Iterator[Clip | DataError]:
        recording = read(entry)
        poses, fps = convention.poses(entry, recording), options.fps or recording.fps or convention.fps
        stem, window = _stem(entry), options.window_frames(fps)
        clip_id, seen = stem if stems[stem] == 1 else f"{entry.root.name}/{entry.name}", set[tuple[int, int]]()
        for span in labels.spans[entry]:
            split = "test" if span.subject in testing else span.split or "train"
            about = {"label": classes[span.label], "subject": span.subject, "split": split, "recording": stem}
            try:
                cuts = [cut for cut in _cuts(entry, span, recording, fps, window) if cut not in seen]
            except DataError as error:
                yield error
                continue
            seen.update(cuts)
            limits.check(entry, len(seen), limits.WINDOWS, "windows at this --stride")
            for start, end in cuts:
                part = "" if end - start == len(poses) else f"@{start}-{end}"
                source = f"{entry}: frames {start} to {end}" if part else entry
                try:
                    yield shape(source, poses[start:end], id=clip_id + part, **about)
                except DataError as error:
                    yield error

    cutting = [f"cut windows of {options.window}, every {options.stride or options.window}"] if options.window else []
    skipped = [skip(*missing) for missing in labels.missing]
    skipped += [left_out(entry, f"{labels.why}.") for entry in labels.unlabelled]
    description = Description(
        name,
        list(classes),
        convention.skeleton,
        convention.fps,
        [*convention.steps, *cutting, *shape.steps],
        convention.units,
        options=convention.options.given,
        notes=[*convention.notes, *_leaks(spans)],
        skipped=skipped,
        source=convention.source(*samples[0]),
    )
    per_shard = int(np.clip(2**23 // (1 + np.mean([entry.size for entry in jobs])), 1, 8 if options.window else 256))
    return Plan(description, shape.frames, jobs, clips, by_subject, per_shard=per_shard)


def _stem(entry: Entry) -> str:
    return posixpath.splitext(entry.name)[0]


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


def _cuts(
    source: Entry, span: Span, recording: Recording, fps: float, window: tuple[int, int] | None
) -> list[tuple[int, int]]:
    """The windows that lie wholly in a span. A span that is shorter than the window is one clip."""
    count = recording.joints.shape[1]
    numbers = np.arange(count) if span.seconds or recording.numbers is None else recording.numbers
    bounds = np.array([span.start or 0, np.inf if span.end is None else span.end]) * (fps if span.seconds else 1)
    start, end = np.searchsorted(numbers, bounds.round()).tolist()
    start = start if span.start is not None else 0
    if start >= end or (span.end is not None and bounds[1] > numbers[-1] + 1 + fps):  # a second's grace
        unit = "s" if span.seconds else "frames"
        raise DataError(
            f"{source}: '{span.label}' runs from {span.start or 0:g} to {span.end or np.inf:g} {unit}, but the "
            f"recording has frames {numbers[0]} to {numbers[-1]}, at {fps:g} a second."
        )
    if window is None or end - start <= window[0]:
        return [(start, end)]
    return [(first, first + window[0]) for first in range(start, end - window[0] + 1, window[1])]
