"""Seeded synthetic motion on the NTU skeleton: varied bodies perform the actions in front of a noisy depth camera."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from skelbbc.core.errors import UsageError
from skelbbc.datasets.catalog.synthetic.actions import ACTIONS, FINE_ACTIONS, Action
from skelbbc.datasets.flow import Flow, Motion, Segment, whole
from skelbbc.datasets.formats.recording import Recording
from skelbbc.datasets.options import DataOptions
from skelbbc.datasets.store.builder import Plan
from skelbbc.datasets.store.reader import Description
from skelbbc.datasets.transforms import tracking
from skelbbc.datasets.transforms.coordinates import Convention
from skelbbc.datasets.transforms.poses import ClipInfo, Shaper
from skelbbc.motion.kinematics import forward_kinematics, rotation_matrices
from skelbbc.motion.layouts import NTU
from skelbbc.motion.resample import FRAMES

CLASSES: tuple[str, ...] = tuple(ACTIONS)
FPS: float = 30.0  # of a 60-frame clip; other lengths sample the same two seconds
VERSION = 1  # raise it whenever the output changes, so that stored copies are made again


@dataclass(frozen=True)
class MotionSet:
    """A built-in set of synthetic motion."""

    name: str
    actions: Mapping[str, Action]
    frames: int = FRAMES  # of its clips, unless the user asks for others
    habits: float = 1.0  # scales how much performers differ in their vigour and posture
    noise: float = 1.0  # scales the camera's errors
    turn: float = 50.0  # the most degrees by which a performer faces away from the camera


EVERYDAY = MotionSet("synthetic", ACTIONS)
FINE = MotionSet("synthetic-fine", FINE_ACTIONS, frames=30, habits=0.5, noise=0.1, turn=15.0)
SETS = {each.name: each for each in (EVERYDAY, FINE)}

# Each joint's place against its parent in metres, on the right side of a person 1.75 m tall who faces -z.
_OFFSETS = {
    "spine_shoulder": (0.0, 0.0, 0.0),
    "neck": (0.0, 0.075, 0.0),
    "head": (0.0, 0.14, -0.015),
    "spine_middle": (0.0, -0.22, 0.0),
    "spine_base": (0.0, -0.29, 0.0),
    "shoulder": (0.18, -0.035, 0.0),
    "elbow": (0.0, -0.28, 0.0),
    "wrist": (0.0, -0.25, 0.0),
    "hand": (0.0, -0.07, 0.0),
    "thumb": (-0.01, -0.025, -0.035),
    "hand_tip": (0.01, -0.055, 0.035),
    "hip": (0.085, -0.02, 0.0),
    "knee": (0.0, -0.42, 0.0),
    "ankle": (0.0, -0.41, 0.0),
    "foot": (0.01, -0.06, -0.12),
}
# A depth camera's jitter in metres, where it is more than the trunk's.
_JITTER = {"elbow": 0.003, "wrist": 0.004, "hand": 0.005, "thumb": 0.008, "hand_tip": 0.008, "foot": 0.005}
_TRUNK_JITTER = 0.002
# The channels that vary with the performer: their angle at ease, and how far habit and fidgeting move it, in degrees.
_POSTURE = {
    "lean": (1, 3),
    "turn": (0, 5),
    "tilt": (0, 2),
    "nod": (3, 6),
    "raise": (0, 6),
    "spread": (8, 3),
    "sweep": (0, 4),
    "twist": (0, 6),
    "elbow": (12, 6),
    "thigh": (2, 1),
    "knee": (4, 1),
    "straddle": (3, 1.5),
    "toes": (0, 0),
}
_ARM = ("raise", "spread", "sweep", "twist", "elbow")
_SIDES = {"left": -1, "right": 1}
_PARTS = [joint.removeprefix("left_").removeprefix("right_") for joint in NTU.joints]
_OPPOSITE = [
    NTU.joints.index(joint.replace("left", "right") if "left" in joint else joint.replace("right", "left"))
    for joint in NTU.joints
]


class _Dice:
    """Random values for each clip, from a private stream."""

    def __init__(self, seed: int, subjects: Tensor, labels: Tensor, classes: int) -> None:
        self.generator = torch.Generator().manual_seed(seed)
        self.owners = {
            "subject": subjects - 1,
            "habit": (subjects - 1) * classes + labels,  # one subject's way of doing one action
            "take": torch.arange(len(labels)),
        }

    def uniform(self, per: str, low: float, high: float, size: int = 1) -> Tensor:
        """(clips, size), the same for all clips of one subject, habit or take."""
        owners = self.owners[per]
        values = torch.rand(int(owners.max()) + 1, size, generator=self.generator, dtype=torch.float32)
        return low + (high - low) * values[owners]

    def around(self, **widths: float) -> Tensor:
        """(clips, 1): the sum of a deviation of up to the given width for each of subject, habit and take."""
        return torch.stack([self.uniform(per, -width, width) for per, width in widths.items()]).sum(0)

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator, dtype=torch.float32)

    def drift(self, frames: int, size: int = 1, knots: int = 4) -> Tensor:
        """(clips, frames, size): slow noise of about unit size."""
        centres, time = (torch.linspace(0, knots - 1, count, dtype=torch.float32) for count in (knots, frames))
        return torch.exp(-1.3 * (time[:, None] - centres) ** 2) @ self.normal(len(self.owners["take"]), knots, size)


def generate(
    *, subjects: int = 16, takes: int = 4, frames: int = 60, seed: int = 0, kind: MotionSet = EVERYDAY
) -> tuple[Tensor, Tensor, Tensor]:
    """Synthetic clips, their labels and their subjects (from 1), with `takes` clips for each subject and class.

    The clips are float32 (clips, 1, frames, 25, 3) in metres, in the space of a camera about 3 m away: y up, and z
    away from it. They are ordered by subject, then class.
    """
    for name, count, least in (("subjects", subjects, 1), ("takes", takes, 1), ("frames", frames, 2)):
        if count < least:
            raise UsageError(f"Synthetic motion needs {name} to be at least {least}, not {count}.")
    people, labels, _ = torch.cartesian_prod(
        torch.arange(1, subjects + 1), torch.arange(len(kind.actions)), torch.arange(takes)
    ).T.contiguous()
    dice = _Dice(seed, people, labels, len(kind.actions))
    pose = _personalise(_perform(kind.actions, labels, frames, dice), dice, kind.habits)
    joints = _place(_articulate(_bodies(dice), pose), pose)
    left_handed = dice.uniform("subject", 0, 1)[..., None, None] < 0.2
    joints = torch.where(left_handed, joints[:, :, _OPPOSITE] * joints.new_tensor([-1, 1, 1]), joints)
    return _sense(_view(joints, dice, kind.turn), dice, kind.noise)[:, None], labels, people


def plan(options: DataOptions, kind: MotionSet = EVERYDAY) -> Plan[int]:
    """Odd subjects train and even ones test. The generator's seed is fixed, so `--seed` does not change the data."""
    raw, labels, subjects = (values.numpy() for values in generate(frames=FRAMES, kind=kind))
    shaper = Shaper(NTU, options.frames or kind.frames)

    def read(row: int) -> Recording:
        return Recording(raw[row].astype(float))

    def cut(motion: Motion[int]) -> list[Segment]:
        row, subject = motion.source, int(subjects[motion.source])
        split = "train" if subject % 2 else "test"
        return whole(motion, ClipInfo(f"{kind.name}-{row:04d}", int(labels[row]), str(subject), split))

    flow = Flow(read, tracking.as_listed, Convention(NTU, FPS), cut, shaper)
    steps = [f"generate synthetic motion, version {VERSION}", *shaper.steps]
    description = Description(kind.name, tuple(kind.actions), NTU, FPS, steps, synthetic=True, rules="synthetic")
    return Plan(description, shaper.frames, range(len(raw)), flow.clips, parallel=False)


def _perform(actions: Mapping[str, Action], labels: Tensor, frames: int, dice: _Dice) -> dict[str, Tensor]:
    """Every channel (clips, frames) of each clip's action, at its own speed and onset."""
    clock = torch.linspace(-0.5, 0.5, frames, dtype=torch.float32)
    speed = 1.1 + dice.around(subject=0.1, habit=0.08, take=0.08)
    time = 0.5 + speed * clock + dice.around(take=0.1) + 0.015 * dice.drift(frames)[..., 0]
    manner = dice.uniform("habit", 0, 0.7) + dice.uniform("take", 0, 0.3)
    limbs = (*_ARM, "thigh", "knee", "straddle", "toes", "loose")
    names = ["lean", "turn", "tilt", "nod", "topple", "steady", "lift", "travel"]
    channels = {name: torch.zeros_like(time) for name in names + [f"{s}_{limb}" for s in _SIDES for limb in limbs]}
    for label, action in enumerate(actions.values()):
        rows = labels == label
        for name, value in action(time[rows], manner[rows]).items():
            for channel in [f"{side}_{name}" for side in _SIDES] if name in limbs else [name]:
                channels[channel][rows] += value
    return channels


def _personalise(pose: dict[str, Tensor], dice: _Dice, habits: float) -> dict[str, Tensor]:
    """Add each performer's vigour, posture and fidgeting. The legs share theirs, so both feet stay on the floor."""
    frames = pose["lean"].shape[1]
    vigour = 0.97 + dice.around(subject=0.07, take=0.07)
    pose = dict(pose)
    for name, (ease, scatter) in _POSTURE.items():
        gain = vigour + dice.around(habit=0.15 if name in _ARM else 0.07)
        posture = scatter * dice.around(subject=1, habit=1)
        for channel in [name] if name in pose else [f"{side}_{name}" for side in _SIDES]:
            fidget = 0.5 * scatter * dice.drift(frames)[..., 0] if name in pose or name in _ARM else 0
            freedom = habits * (1 - pose["steady"] if name in _ARM else 1)
            pose[channel] = pose[channel] + ease + freedom * ((gain - 1) * pose[channel] + posture + fidget)
    return pose


def _bodies(dice: _Dice) -> Tensor:
    """Each clip's joint offsets (clips, joints, 3): a symmetric body with its subject's height and proportions."""
    offsets = torch.tensor([_OFFSETS[part] for part in _PARTS], dtype=torch.float32)
    offsets[[joint.startswith("left") for joint in NTU.joints], 0] *= -1
    proportions = dice.uniform("subject", 0.93, 1.07, len(_OFFSETS))[:, [list(_OFFSETS).index(p) for p in _PARTS]]
    return offsets * (proportions * dice.uniform("subject", 1.52, 1.92) / 1.75)[..., None]


def _articulate(bodies: Tensor, pose: dict[str, Tensor]) -> Tensor:
    """Joint positions (clips, frames, joints, 3), in batches whose rotations fit the processor's cache."""
    return torch.cat(
        [
            forward_kinematics(NTU, bodies[rows, None], _rotations({name: pose[name][rows] for name in pose}))
            for rows in torch.arange(len(bodies)).split(64)
        ]
    )


def _rotations(pose: dict[str, Tensor]) -> Tensor:
    """(clips, frames, joints, 3, 3). The root is the chest, so the spine undoes its bend on the way to the pelvis."""
    zero = torch.zeros_like(pose["lean"])

    def turn(x: Tensor = zero, y: Tensor = zero, z: Tensor = zero) -> Tensor:
        return rotation_matrices(torch.stack([x, y, z], -1).deg2rad())

    chest = turn(-pose["lean"], pose["turn"], pose["tilt"])
    waist = turn(-0.8 * pose["lean"], 0.5 * pose["turn"], 0.5 * pose["tilt"])
    turns = {
        "spine_shoulder": turn(pose["topple"]) @ chest,
        "spine_middle": chest.mT @ waist,
        "spine_base": waist.mT,
        "neck": turn(-pose["nod"]),
    }
    for side, sign in _SIDES.items():
        forwards, spread, sweep, twist, elbow = (pose[f"{side}_{name}"] for name in _ARM)
        thigh, knee, straddle, toes = (pose[f"{side}_{name}"] for name in ("thigh", "knee", "straddle", "toes"))
        turns[f"{side}_shoulder"] = turn(forwards, -sign * sweep, sign * spread) @ turn(y=-sign * twist)
        turns[f"{side}_elbow"] = turn(elbow.clamp(0, 145))
        turns[f"{side}_hip"] = turn(thigh, z=sign * straddle)
        turns[f"{side}_knee"] = turn(-knee)
        turns[f"{side}_ankle"] = turn(knee - thigh - toes)
    straight = turn()
    return torch.stack([turns.get(joint, straight) for joint in NTU.joints], 2)


def _place(joints: Tensor, pose: dict[str, Tensor]) -> Tensor:
    """Stand each pose on the floor y = 0, with its planted feet still, and the path of its pelvis around the origin."""
    pelvis = NTU.joints.index("spine_base")
    joints = joints - joints[:, :, pelvis, None]
    planted = torch.stack([1 - pose[f"{side}_loose"] for side in _SIDES], -1)[..., None]
    ankles = joints[:, :, [NTU.joints.index(f"{side}_ankle") for side in _SIDES]]
    path = -(planted * ankles).sum(2) / planted.sum(2).clamp(min=1)
    path[..., 2] -= pose["travel"]
    path -= path.mean(1, keepdim=True)
    bearing = [number for number, part in enumerate(_PARTS) if part in ("foot", "ankle", "knee", "spine_base", "head")]
    path[..., 1] = pose["lift"] - joints[:, :, bearing, 1].amin(-1)
    return joints + path[:, :, None]


def _view(joints: Tensor, dice: _Dice, turn: float) -> Tensor:
    """From the floor's space to that of a camera that stands about 1 m high and is not quite level."""
    yaw = dice.around(take=math.radians(turn))
    tilt, roll = dice.around(take=math.radians(3)), dice.around(take=math.radians(1))
    heading = rotation_matrices(torch.cat([0 * yaw, yaw, 0 * yaw], -1))
    camera = rotation_matrices(torch.cat([tilt, 0 * tilt, roll], -1))
    spot = torch.cat([dice.around(take=0.5), dice.around(take=0.15) - 1, dice.around(take=0.4) + 3.1], -1)
    return ((joints.flatten(1, 2) @ heading.mT + spot[:, None]) @ camera.mT).view_as(joints)


def _sense(joints: Tensor, dice: _Dice, noise: float) -> Tensor:
    """Add a depth camera's errors: jitter, slow drift and rare slips, all worst in depth and at hands and feet."""
    clips, frames, count, _ = joints.shape
    size = joints.new_tensor([_JITTER.get(part, _TRUNK_JITTER) for part in _PARTS])[:, None]
    size = size * joints.new_tensor([0.8, 0.8, 1.2]) * dice.uniform("take", 0.6, 1.3)[..., None, None]
    slips = dice.normal(clips, frames, count, 1) > 2.6  # about one joint in 200
    jitter = dice.normal(*joints.shape) * (1 + 4 * slips)
    return joints + noise * size * (jitter + 1.5 * dice.drift(frames, count * 3, knots=8).view_as(joints))
