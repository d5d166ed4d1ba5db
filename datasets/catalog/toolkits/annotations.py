"""The annotation pickles of pyskl and MMAction2."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from skelbbc.core.errors import DataError, UsageError
from skelbbc.datasets import limits
from skelbbc.datasets.catalog.toolkits.rows import Row, Rows, numbered, pick_split
from skelbbc.datasets.files import Entry
from skelbbc.datasets.formats.arrays import Hints, from_array
from skelbbc.datasets.formats.pickles import load_pickle
from skelbbc.datasets.formats.recording import Recording
from skelbbc.datasets.options import DataOptions
from skelbbc.datasets.store.reader import SourceLayout

_LARGEST = 100_000  # pixels on a side
_PART = re.compile(r"(.*?)_?(train|val|test)_?(.*)")


def read(file: Entry, options: DataOptions) -> Rows:
    content = load_pickle(file, file.read(limits.PICKLE_BYTES))
    whole = content if isinstance(content, dict) else {"annotations": content}
    clips = whole.get("annotations", [whole])
    if not isinstance(clips, list) or not clips or not all(isinstance(c, dict) and "label" in c for c in clips):
        raise DataError(
            f"{file}: this is not a pyskl or MMAction2 pickle: it has no `annotations` with a `label` each."
        )
    if not any("keypoint" in clip for clip in clips):
        raise DataError(f"{file}: its annotations have no `keypoint` arrays; the poses must be in other files.")
    name, parts = _split(file, whole.get("split"), options.split)
    rows, seen = [], Counter[str]()
    for place, clip in enumerate(clips):
        given = clip.get("frame_dir", clip.get("filename"))
        given = given if isinstance(given, str) else str(place)
        if type(clip["label"]) is not int:
            raise DataError(f"{file}: the label of {given} is not one class number.")
        if parts is None or given in parts:
            rows.append(Row(file, place, numbered(given, seen), clip["label"], parts[given] if parts else ""))
    left = len(clips) - len(rows)
    notes = [f"{left:,} annotations are in no part of this split, and were left out."] if left else []
    source = _picture([clips[row.place].get("img_shape") for row in rows])
    return Rows("pyskl", rows, lambda row: _recording(row, clips[row.place]), name, notes=notes, source=source)


def _picture(shapes: Sequence[object]) -> SourceLayout:
    """The commonest size of the videos, from each clip's (height, width)."""
    sizes = Counter[tuple[int, int]]()
    for shape in shapes:
        match shape.tolist() if isinstance(shape, np.ndarray) else shape:
            case [int() | float() | np.number() as height, int() | float() | np.number() as width]:
                if 1 <= height < _LARGEST and 1 <= width < _LARGEST:
                    sizes[int(width), int(height)] += 1
    if not sizes:
        return {}
    ((size, count),) = sizes.most_common(1)
    return {"picture": list(size), "other_pictures": len(shapes) - count}


def _split(file: Entry, lists: object, wanted: str | None) -> tuple[str | None, dict[str, str] | None]:
    """Keys are like xsub_train, train1 or val. Where there is no test part, val is the test part."""
    splits: dict[str, dict[str, list[str]]] = {}
    for key, names in lists.items() if isinstance(lists, dict) else ():
        if isinstance(key, str) and (match := _PART.fullmatch(key)):
            if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
                raise DataError(f"{file}: the split {key} is not a list of clips' names.")
            splits.setdefault(match[1] + match[3], {})[match[2]] = list(names)
    if not splits:
        if wanted:
            raise UsageError(f"{file}: this file has no splits, so --split does not apply.")
        return None, None
    parts = splits[name := pick_split(wanted, splits)]
    if "test" not in parts:
        parts["test"] = parts.pop("val", [])
    return name or None, {clip: part for part in ("train", "val", "test") for clip in parts.get(part, ())}


def _recording(row: Row, clip: dict[str, object]) -> Recording:
    joints, scores = clip.get("keypoint"), clip.get("keypoint_score")
    if not isinstance(joints, np.ndarray) or joints.ndim != 4:
        raise DataError(f"{row}: `keypoint` must be an array (persons, frames, joints, 2 or 3).")
    if scores is not None and (
        not isinstance(scores, np.ndarray) or scores.shape != joints.shape[:3] or scores.dtype.kind not in "fiu"
    ):
        raise DataError(f"{row}: `keypoint_score` must have a number for each joint of `keypoint`.")
    recording = from_array(row, np.asarray(joints[: limits.BODIES]), Hints(order="MTVC"))  # crowds come best first
    if scores is not None:
        recording = replace(recording, scores=np.asarray(scores[: limits.BODIES], dtype=np.float64))
    in_image = scores is not None or "img_shape" in clip or joints.shape[2] == 17 or joints.shape[3] == 2
    return replace(recording, units="px" if in_image else "m", usual_skeletons=("coco-17",))
