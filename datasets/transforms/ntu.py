"""How NTU clips are made ready: our way, and the ways of the official backbones.

Each chooses bodies, places them, and sets the length. Stores always have y up and pad with absence, so turning to
MS-G3D's z up, looping a clip and copying a lone actor are left to a model's input adapter.
"""

from dataclasses import dataclass, replace

import numpy as np

from skelbbc.core.errors import UsageError, choose
from skelbbc.datasets.formats.recording import Floats
from skelbbc.datasets.options import DataOptions
from skelbbc.datasets.transforms import tracking
from skelbbc.datasets.transforms.coordinates import UPRIGHT
from skelbbc.datasets.transforms.geometry import facing, shortest_turn
from skelbbc.datasets.transforms.poses import Placed, Poses, Shaper, centred
from skelbbc.motion import NTU, Skeleton
from skelbbc.motion.resample import FRAMES

BASE, MIDDLE, LEFT, RIGHT, TOP = 0, 1, 4, 8, 20  # the spine's joints, and the shoulders
LONGEST = 300
X, Y, Z = np.eye(3)


def _first_pose(poses: Poses) -> Floats:
    return np.asarray(poses.joints[divmod(int(poses.present.argmax()), len(poses))])


def _turned(joints: Floats, origin: Floats, rotation: Floats) -> Placed:
    return (joints.reshape(-1, 3) @ rotation.T).reshape(joints.shape), origin, rotation


def aligned(poses: Poses) -> Placed:
    """The first pose's spine stands upright, which undoes the camera's tilt, and its shoulders lie along x."""
    pose = _first_pose(poses)
    upright = shortest_turn(pose[TOP] - pose[BASE], Y)
    return _turned(*centred(poses, TOP)[:2], facing(upright @ (pose[RIGHT] - pose[LEFT])) @ upright)


def unmoved(poses: Poses) -> Placed:
    return poses.joints, np.zeros(3), None


def _official_turn(poses: Poses) -> Floats:
    pose = _first_pose(poses)
    first = shortest_turn(pose[MIDDLE] - pose[BASE], Z)
    return np.asarray(UPRIGHT["z"] @ shortest_turn(first @ (pose[RIGHT] - pose[LEFT]), X) @ first)


def centred_on_spine(poses: Poses) -> Placed:
    return centred(poses, MIDDLE)


def turned_officially(poses: Poses) -> Placed:
    return _turned(*centred(poses, MIDDLE)[:2], _official_turn(poses))


def centred_in_every_frame(poses: Poses) -> Placed:
    """Once the first person has left, the official loop over their frames gives the centre."""
    period = len(poses) - int(poses.present[0, ::-1].argmax())
    centres = poses.joints[0, np.arange(len(poses)) % period, MIDDLE]
    return _turned(
        (poses.joints - centres[:, None]) * poses.present[..., None, None], centres[0], _official_turn(poses)
    )


def _every_frame(length: int, frames: int) -> Floats:
    return np.arange(min(length, frames), dtype=np.float64)


def keeps_every_frame(shape: Shaper) -> bool:
    """Whether it pads a clip, where others resample it."""
    return shape.times is _every_frame


def cropped_and_resized(length: int, frames: int) -> Floats:
    """CTR-GCN at test time: 2.5% goes from each end, and frames are centres of equal cells."""
    cut = int(0.025 * length)
    kept = length - 2 * cut
    return np.asarray(cut + ((np.arange(frames) + 0.5) * kept / frames - 0.5).clip(0, kept - 1))


@dataclass(frozen=True)
class Pipeline:
    """One value of `--pipeline`."""

    choose: tracking.KinectRule
    choosing: str  # the same in words, which enter a store's fingerprint
    shape: Shaper


_UNCUT = Shaper(NTU, LONGEST, times=_every_frame, timing="keep every frame, up to {}")
_CENTRED = replace(_UNCUT, place=centred_on_spine, placing="centre on the first pose's mid-spine")
_DENOISE = "choose two bodies as SGN and CTR-GCN do"

PIPELINES = {
    "default": Pipeline(
        tracking.main_actors,
        "keep the two main actors, without ghosts and empty frames",
        Shaper(NTU, place=aligned, placing="centre on the first pose, and turn it upright and to the front"),
    ),
    "stgcn": Pipeline(
        tracking.first_listed,
        "keep each frame's first two bodies",
        replace(_UNCUT, place=unmoved, placing="no centring"),
    ),
    "msg3d": Pipeline(
        tracking.most_energy,
        "choose two bodies as MS-G3D does",
        replace(_UNCUT, place=centred_in_every_frame, placing="centre every frame, and turn as MS-G3D does"),
    ),
    "sgn": Pipeline(tracking.denoised, _DENOISE, _CENTRED),
    "ctrgcn": Pipeline(
        tracking.denoised,
        _DENOISE,
        replace(_CENTRED, frames=64, times=cropped_and_resized, timing="crop to 95% and resize to {} frames"),
    ),
    "pyskl": Pipeline(
        lambda source, found: tracking.longest_first(tracking.denoised(source, found)),
        "choose two bodies as pyskl does",
        replace(
            _UNCUT,
            place=turned_officially,
            placing="centre on the first pose's mid-spine, and turn as MS-G3D does",
        ),
    ),
}


def pipeline_for(options: DataOptions) -> Pipeline:
    """With `frames`, any pipeline's clips are resampled evenly."""
    pipeline = choose("pipeline", options.pipeline_name, PIPELINES)
    shape, plain = pipeline.shape, Shaper(NTU, options.frames or FRAMES)
    if options.align is not None and shape.place is not aligned:
        raise UsageError(f"--pipeline {options.pipeline} decides the view, so it does not go with --align.")
    if options.align is False:
        shape = plain
    elif options.frames:
        shape = replace(plain, place=shape.place, placing=shape.placing)
    return replace(pipeline, shape=shape)


def shaper_for_any(skeleton: Skeleton, units: str, options: DataOptions) -> Shaper:
    """For clips that are not NTU's. pyskl's pipeline keeps their frames as they were recorded, and does no more."""
    if options.pipeline_name not in ("default", "pyskl") or options.align is not None:
        raise UsageError("--align, and every --pipeline but pyskl, apply only to NTU's own clips in three dimensions.")
    if options.pipeline_name == "pyskl" and not options.frames:
        return replace(_UNCUT, skeleton=skeleton, units=units)
    return Shaper(skeleton, options.frames or FRAMES, units)
