"""A store's clips as files for other tools. CSV and BVH folders can be prepared again as they are."""

import csv
import json
import re
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from skelbbc.core.errors import DataError, UsageError, choose
from skelbbc.core.files import atomic
from skelbbc.core.progress import track
from skelbbc.datasets.formats.bvh import format_bvh
from skelbbc.datasets.formats.delimited import escaped
from skelbbc.datasets.store import SPLITS, Store
from skelbbc.motion import Skeleton

Rows = NDArray[np.int64]

_BLOCK = 256


def export(
    store: Store,
    out: str | Path,
    format: str | None = None,
    *,
    on: str | None = None,
    limit: int | None = None,
    clips: Sequence[str] = (),
) -> dict[str, Any]:
    """Write the clips as they are stored: to one `npz` file, or to a new folder of `csv` or `bvh` files.

    `on` takes one split, `limit` a class-balanced subset, and `clips` those with these ids.
    """
    out = Path(out).expanduser().absolute()
    if format is None and out.suffix.lower() != ".npz":
        raise UsageError("Give --format bvh, csv or npz, or an --out that ends in .npz.")
    format = choose("format", (format or "npz").lower(), {name: name for name in ("npz", "csv", "bvh")})
    if format == "npz" and out.suffix.lower() != ".npz":
        out = out / f"{store.description.name}.npz"
    if out.exists() and (format == "npz" or not out.is_dir() or any(out.iterdir())):
        raise DataError(f"{out}: this exists already. Name a new {'file' if format == 'npz' else 'or empty folder'}.")
    if unknown := [clip for clip in clips if clip not in store.ids]:
        raise DataError(f"{store.path}: there is no clip '{unknown[0]}'. Its clips have ids like {store.ids[0]}.")
    part = store.split(on) if on else store
    part = part.subset(np.flatnonzero(np.isin(part.ids, clips))) if clips else part
    if not len(rows := np.flatnonzero(np.isin(store.ids, part.limit(limit).ids))):
        raise DataError(f"{store.path}: the {on} split has none of these clips.")
    with atomic(out) as partial:
        if format == "npz":
            _write_npz(store, rows, partial)
        else:
            _write_folder(store, rows, partial, format)
    return {"out": str(out), "format": format, "clips": len(rows)}


def _blocks(rows: Rows) -> Iterator[Rows]:
    with track("Exporting", len(rows)) as report:
        for start in range(0, len(rows), _BLOCK):
            yield rows[start : start + _BLOCK]
            report(min(start + _BLOCK, len(rows)), "")


def _write_npz(store: Store, rows: Rows, path: Path) -> None:
    about = store.description
    small = {name: getattr(store, name)[rows] for name in ("ids", "labels", "subjects", "lengths", "origins")}
    small |= {"splits": np.array(list(SPLITS))[store.splits[rows]], "classes": about.classes, "units": about.units}
    small |= {"joints": about.skeleton.joints, "parents": about.skeleton.parents, "fps": about.fps}
    large: dict[str, Any] = {"clips": (store.read, store.shape)}
    if store.has_scores:
        large["scores"] = store.scores, store.shape[:3]
    with zipfile.ZipFile(path, "w") as archive:
        for name, values in small.items():
            with archive.open(f"{name}.npy", "w") as file:
                np.save(file, np.asarray(values), allow_pickle=False)
        for name, (read, shape) in large.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                header = {"descr": "<f4", "fortran_order": False, "shape": (len(rows), *shape)}
                np.lib.format.write_array_header_1_0(file, header)
                for block in _blocks(rows):
                    file.write(np.asarray(read(block)).tobytes())


def _write_csv(path: Path, rows: Iterable[Iterable[object]]) -> None:
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([escaped(cell) if isinstance(cell, str) else cell for cell in row] for row in rows)


def _write_folder(store: Store, rows: Rows, folder: Path, format: str) -> None:
    about, manifest, taken = store.description, [["file", "label", "subject", "split"]], {"manifest", "skeleton"}
    labels = store.labels.tolist()
    folder.mkdir()
    for block in _blocks(rows):
        scores = store.scores(block)
        for place, (row, clip) in enumerate(zip(block, store.read(block).numpy(), strict=True)):
            stem = re.sub(r"[^\w@+-]+", "_", store.ids[row]).strip("_")[-150:]
            while stem.casefold() in taken or not stem:
                stem += f"_{row}"
            taken.add(stem.casefold())
            fps = about.fps if "keep every frame" in about.steps[-1] else about.fps * clip.shape[1] / store.lengths[row]
            if format == "csv":
                files, scored = [f"{stem}.csv"], None if scores is None else scores[place].numpy()
                _write_csv(folder / files[0], _table(store, clip, scored, fps))
            else:
                files = _write_bvh(folder, stem, clip, about.skeleton, fps)
            described = [about.classes[labels[row]], store.subjects[row], list(SPLITS)[store.splits[row]]]
            manifest += [[name, *described] for name in files]
    _write_csv(folder / "manifest.csv", manifest)
    (folder / "skeleton.json").write_text(json.dumps(asdict(about.skeleton)) + "\n", encoding="utf-8")


def _write_bvh(folder: Path, stem: str, clip: NDArray[np.float32], skeleton: Skeleton, fps: float) -> list[str]:
    """BVH knows one body and no absence, so each person gets a file, and holds their pose while they are away."""
    persons = np.flatnonzero(clip.any((1, 2, 3)))
    files = [f"{stem}{f'.p{person + 1}' * (len(persons) > 1)}.bvh" for person in persons]
    for name, poses in zip(files, clip[persons].astype(float), strict=True):
        present = poses.any((1, 2))
        held = np.maximum.accumulate(np.arange(len(poses)) * present).clip(present.argmax())
        joints = np.pad(poses[held], [(0, 0), (0, 0), (0, 3 - clip.shape[-1])])
        (folder / name).write_text(format_bvh(joints, skeleton, fps), encoding="utf-8")
    return files


def _table(
    store: Store, clip: NDArray[np.float32], scores: NDArray[np.float32] | None, fps: float
) -> Iterator[list[object]]:
    """A row for each frame and person. That of an absent person is blank."""
    channels = [*"xyz"[: clip.shape[-1]], *["score"] * (scores is not None)]
    yield ["frame", "time", "person", *(f"{joint}_{c}" for joint in store.domain.skeleton.joints for c in channels)]
    values = clip if scores is None else np.concatenate([clip, scores[..., None]], -1)
    for frame, person in np.ndindex(clip.shape[1], len(clip)):
        cells = list(values[person, frame].ravel()) if clip[person, frame].any() else [""] * values[0, 0].size
        yield [frame, round(frame / fps, 6), person, *cells]
