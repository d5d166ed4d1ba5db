"""The dataset store: one HDF5 file, read lazily."""

import hashlib
import json
import os
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from skelbbc.core.errors import DataError, choose
from skelbbc.core.examples import Examples
from skelbbc.core.files import Format
from skelbbc.core.hdf5 import explained, reading, writing
from skelbbc.motion import MotionDomain, Skeleton
from skelbbc.motion.kinematics import body_heights

FORMAT = Format("store", 1)
SPLITS = {"train": 0, "val": 1, "test": 2}
_ADVICE = "If it is one, delete it and prepare the data again."


@dataclass(frozen=True)
class Description:
    """What holds for all clips of a dataset."""

    name: str
    classes: Sequence[str]
    skeleton: Skeleton
    fps: float  # of the source; a stored clip plays for `length / fps` seconds
    steps: Sequence[str]  # what was done to the raw data, in order
    units: str = "m"
    synthetic: bool = False


@dataclass(frozen=True)
class Clip:
    """One prepared clip."""

    id: str
    joints: NDArray[np.float32]  # (persons, frames, joints, axes)
    label: int
    subject: str
    split: str
    length: int  # frames before resampling
    origin: NDArray[np.float32]  # (axes,): add it to those who are present to get the source's coordinates
    scores: NDArray[np.float32] | None = None  # (persons, frames, joints), of keypoints from video


def write_store(path: Path, description: Description, clips: Iterable[Clip]) -> "Store":
    """Stream clips of one shape into a new store. Nothing appears at `path` unless all of them were written."""
    fingerprint = hashlib.sha256(json.dumps(asdict(description) | {"name": None}).encode())
    rows, heights = [], []
    with writing(path, FORMAT) as file:
        for clip in clips:
            rows.append((clip.id, clip.label, clip.subject, SPLITS[clip.split], clip.length, clip.origin))
            heights.append(float(body_heights(torch.from_numpy(clip.joints)).median()))
            fingerprint.update(repr((clip.id, int(clip.label), clip.split)).encode())
            for name, values in (("clips", clip.joints), ("scores", clip.scores)):
                if values is not None:
                    fingerprint.update(_append(file, name, values).tobytes())
        if not rows:
            raise DataError(f"{description.name}: there are no clips to store.")
        ids, labels, subjects, splits, lengths, origins = zip(*rows, strict=True)
        if len(set(ids)) < len(ids):
            raise DataError(f"{description.name}: two clips have the same id.")
        for name, texts in (("ids", ids), ("subjects", subjects)):
            file.create_dataset(name, data=np.char.encode(texts, "utf-8"), fletcher32=True)
        for name, numbers in (("labels", labels), ("splits", splits), ("lengths", lengths), ("origins", origins)):
            file.create_dataset(name, data=np.asarray(numbers), fletcher32=True)
        measured = {"body_height": round(float(np.median(heights)), 4), "fingerprint": fingerprint.hexdigest()[:16]}
        text = json.dumps(asdict(description) | measured).encode()
        file.create_dataset("description", data=np.array([text]), fletcher32=True)
    return Store(path)


def _append(file: h5py.File, name: str, values: NDArray[np.float32]) -> NDArray[np.float32]:
    values = values.astype("<f4")
    if name not in file:
        shape = values.shape
        file.create_dataset(name, (0, *shape), "<f4", maxshape=(None, *shape), chunks=(1, *shape), fletcher32=True)
    column = file[name]
    if column.shape[1:] != values.shape:
        raise DataError(f"A store's {name} need one shape, but found {column.shape[1:]} and {values.shape}.")
    column.resize(len(column) + 1, axis=0)
    column[-1] = values
    return values


class Store(Examples):
    """A prepared dataset. Only labels and ids are held in memory; it can be passed to `DataLoader` workers."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).absolute()
        self._files: dict[int, h5py.File] = {}  # by process, as a handle does not survive a fork
        with reading(self.path, FORMAT, _ADVICE) as file:
            self._read_index(file)

    def _read_index(self, file: h5py.File) -> None:
        stored = json.loads(file["description"][0])
        stored["skeleton"] = Skeleton(**stored["skeleton"])
        self.description = Description(**{field.name: stored[field.name] for field in fields(Description)})
        self.domain = MotionDomain(stored["skeleton"], stored["body_height"], stored["units"])
        self.fingerprint: str = stored["fingerprint"]
        self.shape: tuple[int, int, int, int] = file["clips"].shape[1:]  # persons, frames, joints, axes
        self.ids = np.char.decode(file["ids"][:], "utf-8")
        self.subjects = np.char.decode(file["subjects"][:], "utf-8")
        self.labels = torch.from_numpy(file["labels"][:]).long()
        self.splits, self.lengths, self.origins = (file[name][:] for name in ("splits", "lengths", "origins"))
        self.has_scores = "scores" in file

    def _rows(self, name: str, rows: NDArray[np.int64]) -> Tensor:
        ascending, order = np.unique(rows, return_inverse=True)  # h5py reads rows only in order, and once each
        with explained(self.path, FORMAT, _ADVICE):
            if os.getpid() not in self._files:
                self._files = {os.getpid(): h5py.File(self.path, "r")}
            return torch.from_numpy(self._files[os.getpid()][name][ascending][order])

    def read(self, rows: NDArray[np.int64]) -> Tensor:
        return self._rows("clips", rows)

    def scores(self, rows: NDArray[np.int64]) -> Tensor | None:
        return self._rows("scores", rows) if self.has_scores else None

    def split(self, name: str) -> Examples:
        """The `train`, `val` or `test` clips."""
        return self.subset(np.flatnonzero(self.splits == choose("split", name, SPLITS)))

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_files": {}}
