"""The dataset store: one HDF5 file of clips or images, read lazily."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from itertools import pairwise
from pathlib import Path
from typing import TypedDict

import h5py
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from skelbbc.core.errors import DataError, UsageError, choose
from skelbbc.core.examples import Examples
from skelbbc.core.files import Format
from skelbbc.core.hdf5 import explained, reading
from skelbbc.core.metadata import Metadata
from skelbbc.datasets.graphs import Graphs
from skelbbc.datasets.options import GivenOptions
from skelbbc.image import ImageDomain
from skelbbc.motion import MotionDomain, Skeleton

FORMAT = Format("store", 1)
SPLITS = {"train": 0, "val": 1, "test": 2}
# What `Description.counts` counts, and the words for it.
COUNTED = {
    "joined tracks": "tracks joined after a gap or a change of id",
    "dropped: brief": "too brief",
    "dropped: extra": "beyond the persons that are kept",
    "dropped: furniture": "shaped like furniture",
    "dropped: still": "still, and no person",
    "reordered frames": "frames in which people changed places in the file",
    "jumps": "jumps of a person by more than a body's length",
    "unsure bodies": "bodies dropped because all their scores are under 0.2",
    "unusable clocks": "files whose times could not be used",
    "repeated frames": "repeated frames dropped",
    "long gaps": "long gaps that divide a recording",
}
OPEN_FILES_ARE_LOCKED = os.name == "nt"  # so a store is open only during a read, or nobody could prepare it anew
_ADVICE = "If it is one, delete it and prepare the data again."


class Skipped(TypedDict):
    """A clip or image that is not in the store."""

    source: str  # its file
    reason: str
    damaged: bool  # otherwise it was left out on purpose


class DifferingClips(TypedDict):
    count: int
    example: str  # the id of one


class SourceLayout(TypedDict, total=False):
    """The way back from a store's clips to the numbers in their files, for a model that expects those."""

    order: list[int]  # the store's joint for each of the files' joints
    matrix: list[list[float]]  # `joints @ matrix + shift` has the files' units and axes
    shift: list[float]
    padding: str  # how a toolkit filled up its arrays: one of `motion.padding.PADDINGS`
    persons: int  # to which it padded them
    frames: int
    mean: list[list[float]]  # (joints, axes), by which SMART normalised its files
    deviation: list[list[float]]
    layout: list[int]  # the `RowLayout` of files that have rows of unnamed numbers
    picture: list[int]  # the width and height of most clips' videos, if the files say
    other_pictures: int  # the clips whose videos have another size, or none that is stated
    differs: DifferingClips  # the clips for which this way back does not hold


@dataclass(frozen=True)
class Description:
    """What holds for all the clips or images of a dataset. A store keeps it as `store.description`.

    Args:
        name: The dataset's name.
        classes: The name of each class, in the order of the labels.
        skeleton: The joints and bones, or None for images.
        fps: The frames a second of the source. A stored clip plays for `length / fps` seconds.
        steps: What was done to the raw data, in order. These words enter the store's fingerprint.
        units: `m` or `px`, and `intensity` for images.
        synthetic: Whether the data was generated, so that results on it say nothing about real data.
        options: The fields of `DataOptions`, as they were given or inferred.
        notes: What a user should know, such as a guess that was made.
        skipped: The files that are not in the store, each with its `source`, a `reason`, and whether it is `damaged`.
        rules: How the files were read: `own` for custom data, else the name of a named set or of a toolkit.
        source: The way back to the files' own numbers.
        key: A hash of the raw files' names, sizes and times, and of the options. It shows when a store is stale.
        flips: Whether a mirrored image keeps its class.
        warnings: What suggests that the files were not read as they were meant.
        counts: How often reading and tracking put something right, by the keys of `COUNTED`. It is empty if nothing
            was counted, as in the sets whose files say who is who.

    Example:
        >>> about = skelbbc.open_data("synthetic").description
        >>> about.skeleton.name, about.fps, about.units, about.steps[-1]
        ('ntu', 30.0, 'm', 'resample to 60 frames')
    """

    name: str
    classes: Sequence[str]
    skeleton: Skeleton | None
    fps: float
    steps: Sequence[str]
    units: str = "m"
    synthetic: bool = False
    options: GivenOptions = field(default_factory=lambda: GivenOptions())
    notes: Sequence[str] = field(default_factory=list)
    skipped: Sequence[Skipped] = field(default_factory=list)
    rules: str = "own"
    source: SourceLayout = field(default_factory=lambda: SourceLayout())
    key: str = ""
    flips: bool = True
    warnings: Sequence[str] = field(default_factory=list)
    counts: Mapping[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Clip:
    """One prepared clip, as `write_store` takes it.

    Args:
        id: A name that no other clip of the store has.
        joints: float32 (persons, frames, joints, axes), in metres or pixels with y up. An absent person is all zeros.
        label: The number of its class.
        subject: Who performs it, or an empty string if that is unknown.
        split: `train`, `val` or `test`.
        length: Its number of frames before it was resampled.
        origin: (axes,): what centring subtracted from those who are present.
        scores: (persons, frames, joints): the confidence of each keypoint from video.
        rotation: (axes, axes), if it was turned. `joints @ rotation + origin` puts it back where it was recorded.
        lost: The number of joint positions that were filled in.
        height: The body's height, if it has been measured already.
        recording: A name for the recording that it was cut from. Clips that share one belong to one split.
        restorable: Whether the description's `source` leads back to its file's own numbers.
        counts: What was put right in its recording, on one of the recording's clips. See `Description.counts`.

    Example:
        >>> joints = skelbbc.open_data("synthetic")[0][0].numpy()
        >>> clip = Clip("take-1", joints, label=0, subject="ana", split="train", length=90, origin=np.zeros(3))
        >>> clip.joints.shape, clip.length
        ((1, 60, 25, 3), 90)
    """

    id: str
    joints: NDArray[np.float32]
    label: int
    subject: str
    split: str
    length: int
    origin: NDArray[np.floating]
    scores: NDArray[np.float32] | None = None
    rotation: NDArray[np.floating] | None = None
    lost: int = 0
    height: float | None = None
    recording: str = ""
    restorable: bool = True
    counts: Mapping[str, int] | None = None


def is_from_later_release(path: Path) -> bool:
    """Whether `path` is a store in a newer format. It cannot be opened, but unlike a damaged one it is kept."""
    try:
        with explained(path, FORMAT, _ADVICE), h5py.File(path, "r") as file:
            kind, version = (str(file.attrs.get(key)) for key in ("format", "version"))
    except DataError:
        return False
    return kind == FORMAT.header["format"] and version.isdecimal() and int(version) > FORMAT.version


def _decoded(texts: NDArray[np.bytes_]) -> NDArray[np.str_]:
    """ASCII needs no Python string for each clip."""
    return texts.astype(np.str_) if texts.tobytes().isascii() else np.char.decode(texts, "utf-8")


class Store(Examples):
    """A prepared dataset: a torch `Dataset` of `(input, label)` pairs that reads from disk as it goes.

    Only labels, ids and the like are held in memory, and it can be passed to `DataLoader` workers. `domain` is what
    attacks and defences need to know of the data, `description` says how it was prepared, and `fingerprint` is a hash
    of its content. `open_data` also finds a store by name, and prepares raw data.

    Args:
        path: The store's HDF5 file.

    Example:
        >>> store = Store(skelbbc.open_data("synthetic").path)
        >>> store.shape  # persons, frames, joints, axes
        (1, 60, 25, 3)
        >>> store.split("test").batch([0, 1]).inputs.shape
        torch.Size([2, 1, 60, 25, 3])
    """

    domain: MotionDomain | ImageDomain
    shape: tuple[int, ...]  # persons, frames, joints, axes; or channels, height, width

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).absolute()
        self._columns: dict[tuple[int, str], h5py.Dataset] = {}  # by process, as a handle does not survive a fork
        with reading(self.path, FORMAT, _ADVICE) as file:
            self._read_index(file)

    def _read_index(self, file: h5py.File) -> None:
        stored = json.loads(file["description"][0])
        self._inputs = "images" if "images" in file else "clips"
        stored["skeleton"] = None if self._inputs == "images" else Skeleton(**stored["skeleton"])
        self.description = Description(**{f.name: stored[f.name] for f in fields(Description) if f.name in stored})
        self.fingerprint: str = stored["fingerprint"]
        self.shape, self.dtype = file[self._inputs].shape[1:], file[self._inputs].dtype  # as it is on disk
        self.ids, self.splits = _decoded(file["ids"][:]), file["splits"][:]
        self.labels = torch.from_numpy(file["labels"][:]).long()
        self.has_scores = "scores" in file
        self._identity = self._file_identity()
        if self._inputs == "images":
            self.domain = ImageDomain(flips=self.description.flips)
            return
        self.domain = MotionDomain(stored["skeleton"], stored["body_height"], stored["units"])
        self.subjects = _decoded(file["subjects"][:])
        self.lengths, self.origins, self.lost = (file[name][:] for name in ("lengths", "origins", "lost"))
        self._rotations = torch.from_numpy(file["rotations"][:])

    @property
    def motion(self) -> MotionDomain:
        """The domain, for work that needs clips. Only their stores have subjects, lengths, origins and rotations."""
        if not isinstance(self.domain, MotionDomain):
            raise UsageError(f"{self.description.name} holds images, but this needs skeleton clips.")
        return self.domain

    def _file_identity(self) -> tuple[int, int]:
        found = self.path.stat()
        return found.st_size, found.st_mtime_ns

    def _rows(self, name: str, rows: NDArray[np.int64]) -> Tensor:
        """One read for each run of rows: given a list, HDF5 visits every chunk between the first and the last."""
        with explained(self.path, FORMAT, _ADVICE):
            if (key := (os.getpid(), name)) not in self._columns:
                if self._file_identity() != self._identity and Store(self.path).fingerprint != self.fingerprint:
                    raise DataError(f"{self.path}: this store was prepared anew while it was in use.")
                self._identity = self._file_identity()
                self._columns[key] = h5py.File(self.path, "r", rdcc_nbytes=0)[name]
            column = self._columns.pop(key) if OPEN_FILES_ARE_LOCKED else self._columns[key]
            values = np.empty((len(rows), *column.shape[1:]), column.dtype)
            places, rows = range(len(rows) + 1), np.asarray(rows)
            if len(rows) and not -len(self) <= rows.min() <= rows.max() < len(self):
                raise IndexError(f"{self.path} has {len(self)} rows.")
            wanted = (rows % len(self)).tolist()
            starts = [n for n in places if n in (0, len(wanted)) or wanted[n] != wanted[n - 1] + 1]
            for start, end in pairwise(starts):
                values[start:end] = column[wanted[start] : wanted[start] + end - start]
            self._check_length(column)
            return torch.from_numpy(values)

    def _check_length(self, column: h5py.Dataset) -> None:
        """Past the end of an open file HDF5 reads zeros, and those pass its checksum."""
        file = column.file.id
        if os.fstat(file.get_vfd_handle()).st_size < file.get_filesize():
            raise DataError(f"{self.path}: this store was cut short while it was in use. Prepare the data again.")

    def read(self, rows: NDArray[np.int64]) -> Tensor:
        values = self.stored(rows)
        return values.float().div_(255) if values.dtype == torch.uint8 else values

    def stored(self, rows: NDArray[np.int64]) -> Tensor:
        """As `read`, but images that came as bytes stay bytes."""
        return self._rows(self._inputs, rows)

    def scores(self, rows: NDArray[np.int64]) -> Tensor | None:
        return self._rows("scores", rows) if self.has_scores else None

    def rotations(self, rows: NDArray[np.int64]) -> Tensor:
        """(rows, axes, axes): `clip @ rotation + origin` puts those who are present back where they were recorded."""
        return self._rotations[rows]

    def extras(self, rows: NDArray[np.int64]) -> Metadata:
        if isinstance(self.domain, ImageDomain):
            return {}
        placing = {"origins": torch.from_numpy(self.origins[rows]), "rotations": self.rotations(rows)}
        return placing | ({"scores": self._rows("scores", rows)} if self.has_scores else {})

    def graphs(self, split: str | None = None) -> Graphs:
        """The clips, or those of one split, as PyTorch Geometric graphs."""
        return Graphs(self.split(split) if split else self, self.motion.skeleton)

    def split(self, name: str) -> Examples:
        """The `train`, `val` or `test` part."""
        return self.subset(np.flatnonzero(self.splits == choose("split", name, SPLITS)))

    def __getstate__(self) -> dict[str, object]:
        return self.__dict__ | {"_columns": {}}
