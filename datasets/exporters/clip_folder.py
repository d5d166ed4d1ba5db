"""A new folder with a CSV, BVH or `.skeleton` file for each clip, a manifest and the skeleton."""

import json
import re
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from skelbbc.datasets.formats.bvh import format_bvh, person_files
from skelbbc.datasets.formats.delimited import write_rows
from skelbbc.datasets.formats.kinect import format_skeleton
from skelbbc.datasets.formats.tables import table_rows
from skelbbc.datasets.options import DataOptions
from skelbbc.datasets.store.reader import SPLITS, Description, Store
from skelbbc.datasets.transforms.ntu import keeps_every_frame, pipeline_for

Values = NDArray[np.floating]


class ClipFolder:
    """BVH knows one body and no absence. Each person gets a file, and while away either `holds` their pose or has all
    joints at the origin, which reads back as absence."""

    def __init__(self, store: Store, path: Path, format: str, *, holds: bool = True) -> None:
        self.store, self.path, self.format, self.holds = store, path, format, holds
        self.files: dict[int, list[str]] = {}  # by the store's row
        self._stems: dict[int, str] = {}
        self._taken = {"manifest", "skeleton"}
        self._resampled = _is_resampled(store.description)
        path.mkdir()

    def write(self, row: int, joints: Values, scores: Values | None = None) -> None:
        """Write or replace the files of the store's clip `row`."""
        stem, fps = self._stem(row), self.store.description.fps
        if self._resampled:  # the clip keeps its duration
            fps *= self.store.shape[1] / self.store.lengths[row]
        self.files[row] = [f"{stem}.{self.format}"]
        if self.format == "csv":
            write_rows(self.path / f"{stem}.csv", table_rows(self.store.motion.skeleton.joints, joints, scores, fps))
        elif self.format == "skeleton":
            (self.path / f"{stem}.skeleton").write_text(format_skeleton(joints.astype(float), fps), encoding="utf-8")
        else:
            persons = np.flatnonzero(joints.any((1, 2, 3)))
            self.files[row] = person_files(stem, persons.tolist())
            for name, poses in zip(self.files[row], joints[persons].astype(float), strict=True):
                solid = np.pad(_held(poses) if self.holds else poses, [(0, 0), (0, 0), (0, 3 - poses.shape[-1])])
                (self.path / name).write_text(format_bvh(solid, self.store.motion.skeleton, fps), encoding="utf-8")

    def finish(self, more: Mapping[int, Mapping[str, object]] | None = None) -> None:
        """`more` has further columns of the manifest, for each row."""
        store, more = self.store, more or {}
        manifest: list[list[object]] = [["file", "label", "subject", "split", *next(iter(more.values()), ())]]
        for row, files in self.files.items():
            label, split = store.description.classes[int(store.labels[row])], list(SPLITS)[store.splits[row]]
            manifest += [[name, label, store.subjects[row], split, *more.get(row, {}).values()] for name in files]
        write_rows(self.path / "manifest.csv", manifest)
        skeleton = json.dumps(asdict(store.motion.skeleton))
        (self.path / "skeleton.json").write_text(skeleton + "\n", encoding="utf-8")

    def _stem(self, row: int) -> str:
        if row not in self._stems:
            stem = re.sub(r"[^\w@+-]+", "_", self.store.ids[row]).strip("_").encode()[-150:].decode(errors="ignore")
            while stem.casefold() in self._taken or not stem:
                stem += f"_{row}"
            self._taken.add(stem.casefold())
            self._stems[row] = stem
        return self._stems[row]


def _is_resampled(about: Description) -> bool:
    """Clips are resampled to the store's length, except by the pipelines that pad them."""
    options = DataOptions(pipeline=about.options.get("pipeline"), frames=about.options.get("frames"))
    return not keeps_every_frame(pipeline_for(options).shape)


def _held(poses: Values) -> Values:
    """Someone who is absent keeps their last pose, or before they arrive has their first."""
    present = np.asarray(poses.any((1, 2)))
    return poses[np.maximum.accumulate(np.arange(len(poses)) * present).clip(present.argmax())]
