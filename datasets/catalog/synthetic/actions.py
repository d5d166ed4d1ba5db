"""The synthetic actions, as joint angles over time for a right-handed performer.

An action maps `time` (clips, frames), which runs from about 0 to about 1, and `manner` (clips, 1), from 0 to 1, to a
pose. A high manner brings some actions close to another: a brisk walk to a jog, an overhand punch to a throw.

A pose names channels, and those it leaves out are zero, which is standing upright with the arms hanging. Angles are in
degrees. A limb's channel moves both sides, unless it starts with `left_` or `right_`.

    lean, turn, tilt    the chest: forwards, to the left, to the left side
    nod                 the head, forwards
    raise, spread       the upper arm: forwards, sideways
    sweep, twist        the upper arm, outwards: about the vertical, about itself
    elbow, knee         bent
    thigh, straddle     the thigh: forwards from the vertical, sideways
    toes                the foot, pointed down from the level
    topple              the whole body, backwards
    steady              up to 1, where the arms must keep to the pose whatever the performer's habits
    loose               1 for a foot that may move over the floor, 0 for one that is planted
    lift, travel        metres above the floor, and forwards
"""

import math
from collections.abc import Callable, Mapping
from itertools import pairwise

import torch
from torch import Tensor

Pose = Mapping[str, Tensor | float]
Action = Callable[[Tensor, Tensor], Pose]


def _mix(*parts: tuple[Tensor | float, Pose]) -> Pose:
    """The weighted sum of poses."""
    total: dict[str, Tensor | float] = {}
    for weight, pose in parts:
        for channel, value in pose.items():
            total[channel] = total.get(channel, 0.0) + weight * value
    return total


def _between(first: Pose, second: Pose, fraction: Tensor) -> Pose:
    return _mix((1 - fraction, first), (fraction, second))


def _ease(time: Tensor, start: float, end: float) -> Tensor:
    fraction = ((time - start) / (end - start)).clamp(0, 1)
    return fraction * fraction * (3 - 2 * fraction)


def _through(time: Tensor, keys: Mapping[float, Pose]) -> Pose:
    """Ease from each key pose to the next, holding the first before it and the last after it."""
    times = list(keys)
    reached = [torch.ones_like(time), *(_ease(time, *span) for span in pairwise(times)), torch.zeros_like(time)]
    return _mix(*((this - later, pose) for (this, later), pose in zip(pairwise(reached), keys.values(), strict=True)))


def _side(side: str, pose: Pose) -> Pose:
    return {f"{side}_{channel}": value for channel, value in pose.items()}


def _gait(time: Tensor, haste: Tensor) -> Pose:
    """From a stroll at haste 0 to a run at 1."""
    strides = (1.5 + 0.9 * haste) * time + 7 * haste  # the second term only varies the foot that starts
    phase = 2 * math.pi * strides
    flight = (haste - 0.42).clamp(min=0) * 0.16
    pose: dict[str, Tensor | float] = {
        "lean": 2 + 11 * haste,
        "turn": -(5 + 5 * haste) * phase.sin(),
        "lift": flight * (-(2 * phase - 0.4).cos()).clamp(min=0),
        "travel": (2.0 + 1.3 * haste) * time,
        "loose": 1.0,
    }
    for side, angle in (("right", phase), ("left", phase + math.pi)):
        swing = ((1 + (angle + 0.45).cos()) / 2) ** 2
        limbs = {
            "thigh": 8 + 8 * haste + (18 + 7 * haste) * angle.sin(),
            "knee": 5 + 18 * haste + (52 + 25 * haste) * swing,
            "toes": (22 + 25 * haste) * ((1 + (angle + 1.0).cos()) / 2) ** 3,
            "raise": -10 * haste - (16 + 16 * haste) * angle.sin(),
            "elbow": 5 + 90 * haste - 10 * angle.sin(),
        }
        pose |= _side(side, limbs)
    return pose


def walk(time: Tensor, manner: Tensor) -> Pose:
    return _gait(time, 0.5 * manner)


def run(time: Tensor, manner: Tensor) -> Pose:
    return _gait(time, 1 - 0.55 * manner)


def wave(time: Tensor, manner: Tensor) -> Pose:
    beat = (2 * math.pi * (3 + manner) * time).sin()
    high: Pose = {"spread": 105 + 8 * beat, "sweep": -15, "twist": 85, "elbow": 42 + 28 * beat}
    low: Pose = {"spread": 55, "raise": 25, "twist": 65, "elbow": 90 + 25 * beat}
    up = _side("right", _between(high, low, manner))
    return _through(time, {0.02: {}, 0.24: up, 0.78: up, 1.0: {}})


def clap(time: Tensor, manner: Tensor) -> Pose:
    apart = (1 + (2 * math.pi * (3 + 1.5 * manner) * time).sin()) / 2
    sweep = -25 + (34 - 14 * manner) * apart
    up: Pose = {"raise": 22 + 22 * manner, "elbow": 68, "sweep": sweep, "twist": -8, "steady": 0.85}
    return _through(time, {0.02: {}, 0.22: up, 0.8: up, 1.0: {}})


def _strike(time: Tensor, arc: Tensor) -> Pose:
    """From a straight punch at arc 0 to an overarm throw at 1."""
    guard = _side("left", {"raise": 30, "elbow": 115, "twist": -20})
    loaded = {**guard, "turn": -18, **_side("right", {"raise": 5, "spread": 12, "elbow": 125, "twist": -10})}
    landed = {**guard, "turn": 32, "lean": 10, **_side("right", {"raise": 98, "sweep": 24, "elbow": -5})}
    back = {**guard, **_side("right", {"raise": 25, "elbow": 115})}
    overhead = _side("right", {"raise": 25, "spread": 90, "twist": 105, "elbow": 90})
    cocked = {**overhead, "turn": -35, "lean": -8, "left_raise": 50, "left_elbow": 30}
    released = {"turn": 18, "lean": 10, "left_elbow": 45, **_side("right", {"raise": 135, "spread": 15, "elbow": 15})}
    spent = {"turn": 32, "lean": 22, "left_elbow": 35, **_side("right", {"raise": 50, "sweep": -8, "elbow": 10})}
    punched = _through(time, {0.05: {}, 0.33: loaded, 0.38: loaded, 0.5: landed, 0.55: landed, 0.72: back, 0.98: {}})
    thrown = _through(time, {0.05: {}, 0.38: cocked, 0.52: released, 0.68: spent, 0.98: {}})
    stance = {"left_thigh": 16, "left_knee": 16, "right_thigh": -5, "right_knee": 6}
    return {**_between(punched, thrown, arc), **stance}


def punch(time: Tensor, manner: Tensor) -> Pose:
    return _strike(time, 0.52 * manner)


def throw(time: Tensor, manner: Tensor) -> Pose:
    return _strike(time, 1 - 0.56 * manner)


def kick(time: Tensor, manner: Tensor) -> Pose:
    drawn = {"lean": 6, "spread": 12, **_side("right", {"thigh": -15, "knee": 65, "toes": 55})}
    chambered = {"spread": 20, "elbow": 30, **_side("right", {"thigh": 62 - 30 * manner, "knee": 85, "toes": 25})}
    extended = _side("right", {"thigh": 90 - 38 * manner, "knee": 5, "toes": -35})
    struck = {**extended, "lean": -14, "spread": 28, "elbow": 30, "left_raise": 35, "right_raise": -20}
    keys: dict[float, Pose] = {0.1: {}, 0.3: drawn, 0.42: chambered, 0.52: struck, 0.68: chambered, 0.9: {}}
    return {**_through(time, keys), "right_loose": 1.0}


def jump(time: Tensor, manner: Tensor) -> Pose:
    crouched = {"lean": 30, "thigh": 50, "knee": 82, "raise": -30}
    stretched: Pose = {"raise": 150 - 125 * manner, "spread": 12, "elbow": 20, "toes": 35}
    landed = {"lean": 22, "thigh": 42, "knee": 70, "raise": 35, "elbow": 30}
    pose = _through(time, {0.08: {}, 0.31: crouched, 0.44: stretched, 0.58: stretched, 0.72: landed, 0.94: {}})
    return {**pose, "lift": (0.3 - 0.16 * manner) * (1 - ((time - 0.52) / 0.11) ** 2).clamp(min=0)}


def _stoop(time: Tensor, reach: Tensor) -> Pose:
    """From an upright squat at reach 0 to bending down with one hand at the floor at 1."""
    squatting = {"lean": 28, "thigh": 88, "knee": 120, "straddle": 12, "raise": 105, "nod": -15}
    reaching = {"lean": 88, "thigh": 58, "knee": 76, "turn": 8, "right_raise": 92, "left_raise": 35, "left_elbow": 40}
    down = _between(squatting, reaching, reach)
    return _through(time, {0.06: {}, 0.46: down, 0.54: down, 0.94: {"right_elbow": 65 * reach**2}})


def squat(time: Tensor, manner: Tensor) -> Pose:
    return _stoop(time, 0.52 * manner)


def pick_up(time: Tensor, manner: Tensor) -> Pose:
    return _stoop(time, 1 - 0.56 * manner)


def sit_down(time: Tensor, manner: Tensor) -> Pose:
    lowering: Pose = {"lean": 28 + 18 * manner, "thigh": 62, "knee": 80, "raise": 25 + 25 * manner, "elbow": 20}
    seated: Pose = {"lean": 18 * manner - 4, "thigh": 86, "knee": 88, "straddle": 7, "raise": 12, "elbow": 45}
    bending = _mix((0.55, lowering), (1.0, {"lean": 8}))
    early, late = _through(time, {0.1: {}, 0.6: lowering}), _through(time, {0.3: bending, 0.85: seated})
    return _between(early, late, _ease(time, 0.45, 0.8))


def stand_up(time: Tensor, manner: Tensor) -> Pose:
    return sit_down(1 - time, manner)


def fall(time: Tensor, manner: Tensor) -> Pose:
    buckling: Pose = {"lean": 20 + 20 * manner, "thigh": 38, "knee": 65, "raise": 70, "spread": 35, "elbow": 25}
    legs: Pose = {"thigh": 12 + 22 * manner, "knee": 24 + 44 * manner, "straddle": 7}
    lying: Pose = {**legs, "lean": 3, "raise": 5, "spread": 20 + 30 * manner, "elbow": 10, "steady": 0.8}
    dropped = ((time - 0.15) / 0.53).clamp(0, 1) ** 2.2  # gathers speed until the floor stops it
    return {**_through(time, {0.12: {}, 0.52: buckling, 0.8: lying}), "topple": 89 * dropped}


# The actions of the finer set lie a few centimetres from `stroll` or from `sit_down`, but for the fall.


def stroll(time: Tensor, manner: Tensor) -> Pose:
    return _gait(time, 0.1 * manner)


def _altered(time: Tensor, manner: Tensor, gains: Mapping[str, float], added: Pose) -> Pose:
    """A stroll in which some channels are scaled, and others are shifted."""
    pose = {channel: gains.get(channel, 1.0) * value for channel, value in stroll(time, manner).items()}
    return _mix((1.0, pose), (1.0, added))


def limp(time: Tensor, manner: Tensor) -> Pose:
    return _altered(time, manner, {"right_knee": 0.35, "right_toes": 0.3}, {})


def shuffle(time: Tensor, manner: Tensor) -> Pose:
    return _altered(
        time, manner, {f"{side}_{joint}": 0.55 for side in ("left", "right") for joint in ("thigh", "knee")}, {}
    )


def stoop(time: Tensor, manner: Tensor) -> Pose:
    return _altered(time, manner, {}, {"lean": 14.0, "nod": 18.0})


def waddle(time: Tensor, manner: Tensor) -> Pose:
    return _altered(time, manner, {}, {"straddle": 6.0, "tilt": 5 * (2 * math.pi * (1.5 * time + 0.7 * manner)).sin()})


def stumble(time: Tensor, manner: Tensor) -> Pose:
    tripped: Pose = {"lean": 20, "knee": 20, "thigh": 12, "raise": 35}
    return _altered(time, manner, {}, _through(time, {0.3: {}, 0.5: tripped, 0.75: {}}))


def _by_name(*actions: Action) -> dict[str, Action]:
    return {action.__name__.replace("_", " "): action for action in actions}


ACTIONS = _by_name(walk, run, wave, clap, punch, throw, kick, jump, squat, pick_up, sit_down, stand_up, fall)
FINE_ACTIONS = _by_name(stroll, limp, shuffle, stoop, waddle, stumble, sit_down, fall)
