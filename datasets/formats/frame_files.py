"""Recordings with a file for each frame, such as `fall_000000000012_keypoints.json` or `fall/3/12.npy`.

Clips are numbered in the same way, so a name is not enough: the largest file of a series has to hold a single frame.
"""

import posixpath
import re
from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from skelbbc.core.errors import DataError
from skelbbc.datasets import limits
from skelbbc.datasets.formats import arrays, json_clips, pose_json, yolo
from skelbbc.datasets.formats.clip_file import ClipFile
from skelbbc.datasets.formats.delimited import read_rows, trimmed
from skelbbc.datasets.formats.hints import Hints
from skelbbc.datasets.formats.pose_json import Person
from skelbbc.datasets.formats.recording import Floats, Recording
from skelbbc.datasets.formats.text import Row, decode, is_text, matrix, plain_name
from skelbbc.datasets.formats.timing import timeline_of_names

if TYPE_CHECKING:  # which imports this module
    from skelbbc.datasets.files import Entry

SUFFIXES = (".json", ".npy", ".txt", ".csv")
_OPENPOSE = re.compile(r"(.*?)_?(\d{12})_keypoints\.json")
_NUMBERED = re.compile(r"(.*?)[-_ .]?(\d{1,19})(?:_keypoints)?\.(?:json|npy|txt|csv)", re.IGNORECASE)
FEW_PERSONS = 6
_FRAME_BYTES = 2**19  # a larger file is no single frame
_EMPTY_BYTES = 1024  # an array or table of a frame with nobody in it is no larger
_LOOKS = 20  # series with one suffix that are opened in vain, before the others are taken for clips too


def series_of(name: object) -> str | None:
    """What the paths of a recording's files would start with, if this were one of them."""
    return match[1] if (match := _OPENPOSE.fullmatch(str(name)) or _NUMBERED.fullmatch(str(name))) else None


def is_openpose(name: object) -> bool:
    return bool(_OPENPOSE.fullmatch(str(name)))


def _number(entry: "Entry") -> str:
    return match[2] if (match := _OPENPOSE.fullmatch(entry.name) or _NUMBERED.fullmatch(entry.name)) else "0"


def recordings(entries: Iterable["Entry"], hints: Hints) -> list[list["Entry"]]:
    """The files of each such recording, in the order of their numbers."""
    series: dict[tuple[str, str], list[Entry]] = {}
    for entry in entries:
        if entry.suffix in SUFFIXES and (start := series_of(entry)) is not None:
            series.setdefault((start, entry.suffix), []).append(entry)
    found, in_vain = [], dict.fromkeys(SUFFIXES, 0.0)
    for (_, suffix), files in series.items():
        if is_openpose(files[0]) or (in_vain[suffix] < _LOOKS and _holds_frames(files, hints)):
            found.append(sorted(files, key=lambda entry: int(_number(entry))))
            in_vain[suffix] = -np.inf
        in_vain[suffix] += 1
    return found


def may_be_frame(entry: "Entry", hints: Hints) -> bool:
    """False if the file alone shows that it is a clip, so that its folder need not be searched."""
    if entry.suffix != ".json":
        return entry.size <= _EMPTY_BYTES or _holds_frames([entry], hints)
    if is_openpose(entry) or _holds_frames([entry], hints):
        return True
    try:  # the size of JSON says little, as a frame with nobody in it may still have a long header
        return entry.size <= _FRAME_BYTES and json_clips.read_json(entry, entry.read(), hints).joints.shape[1] < 2
    except DataError:
        return True


def _holds_frames(files: list["Entry"], hints: Hints) -> bool:
    """Judged by the largest file, as others may have nobody."""
    entry = max(files, key=lambda entry: entry.size)
    try:
        if entry.size > _FRAME_BYTES:
            return False
        if entry.suffix == ".json":
            return pose_json.is_frame(entry, json_clips.load_json(entry, entry.read()))
        if entry.suffix == ".npy":
            shape = arrays.as_poses(arrays.npy_array(entry, entry.read())).shape
            is_pose = len(shape) == 1 or (len(shape) == 2 and shape[1] <= 4 and shape[0] <= limits.JOINTS)
            # Without --from, an array of a few persons is a clip of so many frames.
            return is_pose or bool(hints.tool and shape and np.prod(shape[:-2]) <= FEW_PERSONS and shape[-1] <= 4)
        rows = _rows(entry)
        if not rows or yolo.is_frame(rows, hints):
            return bool(rows)
        return (len(rows) in hints.counts and len(rows[0][1]) <= 4) or (len(rows) == 1 and bool(hints.tool))
    except DataError:
        return False


def _rows(entry: "Entry") -> list[Row]:
    """Without a header of x, y and z, or a title."""
    rows = [(line, trimmed(cells)) for line, cells in read_rows(entry, decode(entry, entry.read()))]
    return rows[next((n for n, (_, cells) in enumerate(rows) if not any(map(is_text, cells))), len(rows)) :]


def is_frame(file: ClipFile) -> bool:
    return bool(file.frames)


def read(file: ClipFile) -> Recording:
    """The whole recording, from any of its files."""
    source, frames, hints = file.entry, file.frames, file.hints
    limits.check(source, len(frames), limits.FRAMES, "frames")
    limits.check(source, sum(frame.size for frame in frames), limits.CLIP_BYTES, "bytes in all its frames")
    time = timeline_of_names(source, [_number(frame) for frame in frames])
    if len(np.unique(time.places)) < len(frames):
        raise DataError(f"{source}: two files of this recording have the same number.")
    if source.suffix == ".json":
        recording = pose_json.from_frames(frames, [json_clips.load_json(each, each.read()) for each in frames], time)
        largest = max(frames, key=lambda entry: entry.size)
        return replace(recording, named_axes=recording.named_axes or json_clips.names_axes(largest.read()))
    if source.suffix == ".npy":
        found = [_persons(arrays.as_poses(arrays.npy_array(each, each.read())).astype(np.float64)) for each in frames]
    elif yolo.is_frame(_rows(max(frames, key=lambda entry: entry.size)), hints):
        found = [[Person(*person) for person in yolo.persons(each, _rows(each), hints)] for each in frames]
        return replace(
            pose_json.from_persons(frames, found, time), named_axes=True, units="px", usual_skeletons=("coco-17",)
        )
    else:
        found = [_persons(_matrix(each)) for each in frames]
    return _split(source, pose_json.from_persons(frames, found, time), hints)


def _matrix(entry: "Entry") -> Floats:
    rows = _rows(entry)
    return matrix(entry, rows, len(rows[0][1]) if rows else 0, gaps=True)


def _persons(values: Floats) -> list[Person]:
    """A flat row is kept as one joint with many channels, until all the rows show their layout."""
    if not values.size:
        return []
    return [Person(pose) for pose in values.reshape(-1, *np.atleast_2d(values).shape[-2:])]


def _split(source: object, recording: Recording, hints: Hints) -> Recording:
    if recording.joints.shape[2] > 1:
        return recording if len(recording.joints) > 1 else replace(recording, listing="slots")
    flat = arrays.from_flat_rows(source, recording.joints[0, :, 0], hints)
    return replace(recording, joints=flat.joints, layout=flat.layout, listing="slots", ids=None)


def name_of(first: "Entry") -> str:
    """The recording's path within its dataset, from its first file: `fall/labels/take_1.txt` gives `fall/take`, and
    `fall/3/0.npy` gives `fall/3`."""
    folder, start = posixpath.split(plain_name(series_of(first.name) or ""))
    folder = posixpath.dirname(folder) if posixpath.basename(folder) == "labels" else folder
    is_generic = start.lower() in ("", "frame", "img", "image")
    return (folder or start or first.root.name) if is_generic else posixpath.join(folder, start)
