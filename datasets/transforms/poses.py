"""Poses in metres or pixels with y up: filling in their lost joints, and centring and resampling them to a clip."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise

import numpy as np
import torch
from numpy.typing import NDArray

from skelbbc.core.errors import DataError
from skelbbc.datasets import limits
from skelbbc.datasets.formats.recording import Floats, Integers
from skelbbc.datasets.options import METRES
from skelbbc.datasets.store.reader import Clip
from skelbbc.datasets.transforms.anatomy import HAND_LENGTH, is_hand
from skelbbc.datasets.transforms.geometry import body_height
from skelbbc.motion import Skeleton
from skelbbc.motion.graph import hops
from skelbbc.motion.resample import FRAMES, sample_frames

Mask = NDArray[np.bool_]

FARTHEST = {"m": 1e4, "px": 1e6}  # beyond this, float32 cannot hold a millimetre, or a tenth of a pixel
BODY = {"m": (0.3, 4.0), "px": (3.0, 1e4)}
HAND = {"m": (0.03, 0.5), "px": (3.0, 1e4)}


@dataclass(frozen=True)
class Poses:
    """A recording in which everyone who is present has all joints. Absent persons are zeros."""

    joints: Floats  # (persons, frames, joints, axes)
    present: Mask  # (persons, frames)
    lost: NDArray[np.int64]  # (frames,): how many joints were filled in
    scores: Floats | None = None

    def __len__(self) -> int:
        return len(self.lost)

    def __getitem__(self, frames: slice | NDArray[np.int64]) -> "Poses":
        scores = None if self.scores is None else self.scores[:, frames]
        return Poses(self.joints[:, frames], self.present[:, frames], self.lost[frames], scores)

    def without_absent(self) -> "Poses":
        """Without the persons who are in none of the frames, so that the others move up."""
        if (there := self.present.any(1)).all() or not there.any():
            return self
        return self.of_persons(np.flatnonzero(there))

    def of_persons(self, persons: Integers) -> "Poses":
        scores = None if self.scores is None else self.scores[persons]
        return Poses(self.joints[persons], self.present[persons], self.lost, scores)

    def unpadded(self) -> "Poses":
        """Without the empty frames at the end."""
        return self[: len(self) - int(np.flip(self.present.any(0)).argmax())]


def complete(
    source: object,
    raw: Floats,
    skeleton: Skeleton,
    scores: Floats | None = None,
    *,
    zeros_are_lost: bool = True,
    tracks: Integers | None = None,
) -> Poses:
    """Fill in the joints that are not finite or all zeros. A person who has no other joints is absent in that frame.

    `tracks` (persons, frames) tell apart the people who take one place in turn. A joint is filled from its own track.
    """
    limits.check_shape(source, *raw.shape[:3])
    with np.errstate(all="ignore"):
        size = np.abs(raw) @ np.ones(raw.shape[-1])
    seen = (size > 0) & (size < np.inf)
    present = np.asarray(seen.any(-1))
    if not present.any():
        raise DataError(f"{source}: nobody is in this clip: every joint is NaN or zero.")
    persons = np.flatnonzero(present.any(1))[-1] + 1
    raw, size, seen, present = raw[:persons], size[:persons], seen[:persons], present[:persons]
    if scores is not None:
        scores = np.nan_to_num(scores[:persons], posinf=0, neginf=0) * present[..., None]
    if seen.all():
        return Poses(raw, present, np.zeros(raw.shape[1], dtype=np.int64), scores)

    joints = np.where(seen[..., None], raw, 0)
    lost = ~seen & present[..., None]
    if (zero := lost & (size == 0)).any():
        lost &= ~(zero & _around_origin(joints, seen)[..., None]) if zeros_are_lost else ~zero
    if lost.any():
        known = present[..., None] & ~lost
        if 2 * (most := known.any(1).sum(1).max()) < known.shape[2]:
            raise DataError(f"{source}: only {most} of the {known.shape[2]} joints are ever seen.")
        for person, frames in _each_track(present, tracks):
            if (gaps := lost[person, frames]).any():
                with np.errstate(all="ignore"):
                    filled = _interpolated(joints[person, frames], known[person, frames], skeleton)
                joints[person, frames][gaps] = filled[gaps]
    return Poses(joints, present, lost.sum((0, 2)), scores)


def _around_origin(joints: Floats, seen: Mask) -> Mask:
    """Poses that have the origin at their body. They were centred on a joint, so that a zero is a real position."""
    with np.errstate(all="ignore"):
        low, high = (side * np.where(seen[..., None], side * joints, -np.inf).max(-2) for side in (-1, 1))
        outside = np.maximum(low, -high).max(-1)
        return np.asarray((outside < 0.3 * (high - low).max(-1)) & ((joints == 0).all(-1).sum(-1) <= 3))


def _each_track(present: Mask, tracks: Integers | None) -> Iterator[tuple[int, slice]]:
    for person, there in enumerate(present):
        if (frames := np.flatnonzero(there)).size:
            changes = [] if tracks is None else frames[1:][np.diff(tracks[person, frames]) != 0].tolist()
            yield from ((person, slice(*span)) for span in pairwise([0, *changes, len(there)]))


def _interpolated(joints: Floats, seen: Mask, skeleton: Skeleton) -> Floats:
    """Each joint of one track linearly between its nearest sightings. One that is never seen lies on the nearest joint
    that is."""
    count = len(joints)
    now = np.arange(count)[:, None]
    before = np.maximum.accumulate(np.where(seen, now, -1))
    after = np.minimum.accumulate(np.where(seen, now, count)[::-1])[::-1]
    before, after = np.where(before < 0, after, before), np.where(after == count, before, after)
    earlier, later = (np.take_along_axis(joints, at.clip(0, count - 1)[..., None], axis=0) for at in (before, after))
    filled: Floats = earlier + ((now - before) / np.maximum(after - before, 1))[..., None] * (later - earlier)
    if (ever := seen.any(0)).all():
        return filled
    return filled[:, np.where(ever, hops(skeleton).numpy(), limits.JOINTS).argmin(-1)]


def check_size(source: object, height: float, units: str, skeleton: Skeleton | None = None) -> None:
    """Refuse a body that no person has, and say which units would explain it."""
    hand = skeleton is not None and is_hand(skeleton)
    least, most = (HAND if hand else BODY)[units]
    if least <= height <= most:
        return
    if not height > 1e-9:
        raise DataError(f"{source}: all joints lie on one point.")
    what = "the hand is {:.4g} {} long" if hand else "the body is {:.4g} {} tall"
    if units == "px":
        advice = "If they run from 0 to 1, give --image-size WxH." if height < 3 else "Check --image-size."
        raise DataError(f"{source}: {what.format(float(f'{height:.3g}'), 'pixels')}, so the units are wrong. {advice}")
    raise DataError(
        f"{source}: {what.format(height, 'metres')}, so the units are wrong. Say what they are with --units: "
        f"m, cm, mm, in, asf, px, or the metres in one unit (perhaps {likely_unit(height, hand)})."
    )


def likely_unit(height: float, hand: bool = False) -> str:
    """For --units, so that a body or a hand of this height gets a usual one."""
    height *= 1.65 / HAND_LENGTH if hand else 1
    return next((name for name, metres in METRES.items() if 1.3 < height * metres < 2.1), f"{1.65 / height:.2g}")


Placed = tuple[Floats, Floats, Floats | None]  # the joints, the point that was subtracted, the rotation that followed


def centred(poses: Poses, joint: int) -> Placed:
    """The first pose has `joint` at the origin."""
    person, frame = divmod(int(poses.present.argmax()), len(poses))
    origin = poses.joints[person, frame, joint]
    joints = poses.joints.reshape(*poses.present.shape, -1) - np.tile(origin, poses.joints.shape[2])
    joints[~poses.present] = 0
    return joints.reshape(poses.joints.shape), origin, None


@lru_cache(maxsize=512)
def evenly(length: int, frames: int) -> Floats:
    """From the first frame to the last."""
    return torch.linspace(0, length - 1, frames, dtype=torch.float64).numpy()


@dataclass(frozen=True)
class ClipInfo:
    """The fields of a `Clip` that its poses do not show. The defaults stand for a new recording, which has no label."""

    id: str = ""
    label: int = 0
    subject: str = ""
    split: str = "test"
    recording: str = ""
    restorable: bool = True


@dataclass(frozen=True)
class Shaper:
    """Centres and resamples poses to make a clip, in the same way for a whole dataset.

    `placing` and `timing` say so in words. They enter a store's fingerprint, so do not reword them.
    """

    skeleton: Skeleton
    frames: int = FRAMES
    units: str = "m"
    place: Callable[[Poses], Placed] | None = None  # by default, `centred` on the skeleton's centre
    times: Callable[[int, int], Floats] = evenly  # from a clip's length and `frames`; it may give fewer
    placing: str = "centre on the first pose's centre joint"
    timing: str = "resample to {} frames"

    @property
    def steps(self) -> list[str]:
        return ["interpolate lost joints", self.placing, self.timing.format(self.frames)]

    def placed(self, poses: Poses) -> Placed:
        return self.place(poses) if self.place else centred(poses, self.skeleton.center)

    def __call__(self, source: object, poses: Poses, info: ClipInfo) -> Clip:
        if not poses.present.any():
            raise DataError(f"{source}: nobody is in these frames.")
        if not (reach := max(poses.joints.max(), -poses.joints.min())) <= FARTHEST[self.units]:
            raise DataError(f"{source}: coordinates reach {reach:.3g} {self.units}, so the units are wrong.")
        joints, origin, rotation = self.placed(poses)
        axes = joints.shape[-1]
        if poses.scores is not None:
            joints = np.concatenate([joints, poses.scores[..., None].clip(-1e6, 1e6)], -1)
        times = torch.from_numpy(self.times(len(poses), self.frames))
        with torch.inference_mode():
            sampled = sample_frames(torch.from_numpy(joints[None]), times[None]).numpy()[0].astype(np.float32)
        stored, scores = np.ascontiguousarray(sampled[..., :axes]), None if poses.scores is None else sampled[..., axes]
        if not stored.any() and np.ptp(poses.joints, axis=2).any():
            raise DataError(f"{source}: the person is seen too briefly to appear in {self.frames} frames.")
        check_size(source, height := body_height(stored), self.units, self.skeleton)
        lost = int(poses.lost.sum())
        return Clip(
            joints=stored,
            length=len(poses),
            origin=origin,
            scores=scores,
            rotation=rotation,
            lost=lost,
            height=height,
            **vars(info),
        )
