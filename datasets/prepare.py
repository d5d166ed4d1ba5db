"""The steps from a raw recording to a stored clip, and the validation split, which all datasets share."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from skelbbc.core.errors import DataError
from skelbbc.core.examples import class_ranks
from skelbbc.motion import Skeleton
from skelbbc.motion.kinematics import body_heights
from skelbbc.motion.resample import resample

MAX_FRAMES = 100_000
MAX_METRES = 1e4  # beyond this, float32 cannot hold a millimetre
BODY_METRES = (0.3, 4.0)
VALIDATION_SHARE = 1 / 8


def steps(frames: int) -> list[str]:
    """What `prepare_clip` does, for a store's record."""
    return ["interpolate lost joints", "centre on the first pose's centre joint", f"resample to {frames} frames"]


def prepare_clip(
    source: object, raw: NDArray[np.floating], skeleton: Skeleton, frames: int
) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """The stored form of a recording (persons, frames, joints, 3) in metres, and the point that was subtracted.

    A joint that is not finite or is all zeros is lost. A person all of whose joints are lost is absent in that frame.
    """
    if raw.shape[1] > MAX_FRAMES:
        raise DataError(f"{source}: found {raw.shape[1]} frames, but a clip may have at most {MAX_FRAMES}.")
    seen = np.isfinite(raw).all(-1) & (raw != 0).any(-1)
    present = seen.any(-1)
    if not present.any():
        raise DataError(f"{source}: nobody is in this clip: every joint is NaN or zero. Remove or replace it.")
    if (never := ~seen.any(1) & present.any(1)[:, None]).any():
        joint = skeleton.joints[np.argwhere(never)[0, 1]]
        raise DataError(f"{source}: the joint {joint} is lost in every frame. Remove or replace this clip.")
    if np.abs(raw[seen]).max() > MAX_METRES:
        raise DataError(f"{source}: coordinates reach {np.abs(raw[seen]).max():.3g}, which cannot be metres.")
    joints = _interpolate_lost(np.where(seen[..., None], raw, 0).astype(np.float64), seen)
    origin = joints[..., skeleton.center, :][present][0]
    centred = torch.from_numpy((joints - origin) * present[..., None, None])
    height = float(body_heights(centred).median().nan_to_num())
    if not BODY_METRES[0] <= height <= BODY_METRES[1]:
        raise DataError(f"{source}: the body is {height:.3g} tall, so these coordinates are not in metres.")
    stored = resample(centred[None], frames)[0].float().numpy()
    if not stored.any():
        raise DataError(f"{source}: the person is seen too briefly to appear in {frames} frames. Trim or remove it.")
    return stored, origin.astype(np.float32)


def _interpolate_lost(joints: NDArray[np.float64], seen: NDArray[np.bool_]) -> NDArray[np.float64]:
    """Fill each lost joint linearly between its nearest sightings, or hold it where there is only one."""
    count = joints.shape[1]
    now = np.arange(count)[:, None]
    before = np.maximum.accumulate(np.where(seen, now, -1), axis=1)
    after = np.minimum.accumulate(np.where(seen, now, count)[:, ::-1], axis=1)[:, ::-1]
    before, after = np.where(before < 0, after, before), np.where(after == count, before, after)
    earlier, later = (np.take_along_axis(joints, at.clip(0, count - 1)[..., None], axis=1) for at in (before, after))
    return earlier + ((now - before) / np.maximum(after - before, 1))[..., None] * (later - earlier)


def assign_splits(ids: Sequence[str], labels: Sequence[int], training: Sequence[bool]) -> list[str]:
    """`test` outside `training`. Inside it `train`, but `val` for an eighth of each class, chosen by id."""
    inside, classes = np.asarray(training, dtype=bool), np.asarray(labels, dtype=np.int64)
    sizes = np.bincount(classes[inside])[classes[inside]]
    held_out = class_ranks(np.asarray(ids)[inside], classes[inside]) < np.floor(sizes * VALIDATION_SHARE + 0.5)
    splits = np.full(len(ids), "test", dtype="U5")
    splits[inside] = np.where(held_out, "val", "train")
    return splits.tolist()
