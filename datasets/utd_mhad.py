"""UTD-MHAD (Chen, Jafari and Kehtarnavaz 2015): 27 actions by 8 subjects, recorded with a Kinect v1."""

import os
import re
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import scipy.io
from numpy.typing import NDArray

from skelbbc.core.errors import DataError, reason
from skelbbc.core.progress import log, track
from skelbbc.datasets.prepare import assign_splits, prepare_clip, steps
from skelbbc.datasets.store import Clip, Description, Store, write_store
from skelbbc.motion import UTD_MHAD
from skelbbc.motion.resample import FRAMES

CLASSES = (
    *("swipe left", "swipe right", "wave", "clap", "throw", "cross arms", "basketball shoot", "draw x"),
    *("draw circle clockwise", "draw circle counter-clockwise", "draw triangle", "bowling", "boxing"),
    *("baseball swing", "tennis swing", "arm curl", "tennis serve", "push", "knock", "catch", "pick up and throw"),
    *("jog", "walk", "sit to stand", "stand to sit", "lunge", "squat"),
)
TRAINING_SUBJECTS = (1, 3, 5, 7)
CLIPS = 861
MAX_BYTES = 16 * 2**20  # a published file has under 64 kB
PATTERN = "a<action>_s<subject>_t<trial>_skeleton.mat"
_NAME = re.compile(r"a(\d+)_s(\d+)_t(\d+)_skeleton\.mat", re.IGNORECASE)


def find_files(folder: Path) -> dict[tuple[int, ...], Path]:
    """The clips in `folder` or in a folder directly inside it, by action, subject and trial."""
    found: dict[tuple[int, ...], Path] = {}
    for path in sorted([*folder.glob("*"), *folder.glob(f"*{os.sep}*")]):
        if match := _NAME.fullmatch(path.name):
            key = tuple(map(int, match.groups()))
            if key in found:
                raise DataError(f"{path}: the same clip is also at {found[key]}. Remove one of them.")
            if not (1 <= key[0] <= len(CLASSES) and 1 <= key[1] <= 8):
                raise DataError(f"{path}: UTD-MHAD has only actions 1 to {len(CLASSES)} and subjects 1 to 8.")
            found[key] = path
    return dict(sorted(found.items()))


def read_clip(path: Path) -> NDArray[np.float64]:
    """One file as (1 person, frames, 20 joints, 3), in metres."""
    if (size := path.stat().st_size) > MAX_BYTES:
        raise DataError(f"{path}: has {size} bytes, but a UTD-MHAD clip may have at most {MAX_BYTES}.")
    try:
        with warnings.catch_warnings(action="error"):
            shapes = {name: shape for name, shape, _ in scipy.io.whosmat(path)}
            fits = 0 < np.prod(shapes.get("d_skel", 0), dtype=float) * 8 <= MAX_BYTES
            joints = scipy.io.loadmat(path, variable_names=["d_skel"])["d_skel"] if fits else None
    except Exception as error:  # SciPy raises a dozen kinds for a damaged file
        raise DataError(
            f"{path}: cannot read this MATLAB file, which may be cut short ({reason(error)}). Replace or remove it."
        ) from None
    if "d_skel" not in shapes:
        raise DataError(f"{path}: has no array 'd_skel'; the file may be cut short. Replace or remove it.")
    if (
        not isinstance(joints, np.ndarray)
        or joints.dtype.kind not in "fiu"
        or joints.shape[:2] != (20, 3)
        or joints.ndim > 3
    ):
        raise DataError(
            f"{path}: 'd_skel' has shape {shapes['d_skel']}, but must hold real numbers (20 joints, 3, frames), "
            f"{MAX_BYTES} bytes at most."
        )
    return np.atleast_3d(joints).astype(np.float64).transpose(2, 0, 1)[None]


def prepare(folder: Path, path: Path, frames: int = FRAMES) -> Store:
    """Write the clips in `folder` to a store at `path`."""
    files = find_files(folder)
    if not files:
        raise DataError(f"{folder}: found no UTD-MHAD clips, which are named {PATTERN}.")
    ids = ["a{}_s{}_t{}".format(*key) for key in files]
    labels, subjects = [key[0] - 1 for key in files], [key[1] for key in files]
    splits = assign_splits(ids, labels, [subject in TRAINING_SUBJECTS for subject in subjects])

    def clips() -> Iterator[Clip]:
        with track("Preparing UTD-MHAD", len(files)) as report:
            for row, file in enumerate(files.values()):
                raw = read_clip(file)
                joints, origin = prepare_clip(file, raw, UTD_MHAD, frames)
                yield Clip(ids[row], joints, labels[row], str(subjects[row]), splits[row], raw.shape[1], origin)
                report(row + 1, "")

    store = write_store(path, Description("utd-mhad", CLASSES, UTD_MHAD, 30.0, steps(frames)), clips())
    if len(files) < CLIPS:
        log.warning("%s holds %d of UTD-MHAD's %d clips.", folder, len(files), CLIPS)
    return store
