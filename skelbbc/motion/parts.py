"""Sides and limbs, as joint names reveal them."""

import re
from collections.abc import Sequence

from skelbbc.core.errors import choose
from skelbbc.motion.skeleton import Skeleton

_LEFT = re.compile(r"left|(?<![a-z])l|l$")
_LIMBS = {
    "arm": re.compile("shoulder|clavicle|collar|humerus|arm|elbow|radius|wrist|hand|thumb|finger|index|pinky"),
    "leg": re.compile("hip|femur|thigh|leg|knee|tibia|shin|ankle|foot|heel|toe"),
}


def sides(joints: Sequence[str]) -> list[str]:
    """'left', 'right' or '' for each joint. Names such as `lfemur` have a side if the opposite name is there too."""
    names = [joint.lower() for joint in joints]
    found = {name: side for name in names for side in ("left", "right") if re.search(f"(?<![a-z]){side}", name)}
    for name in names:
        for mark in _LEFT.finditer(name):
            opposite = name[: mark.start()] + ("right" if mark[0] == "left" else "r") + name[mark.end() :]
            if opposite in names:
                found |= {name: "left", opposite: "right"}
    return [found.get(name, "") for name in names]


def limbs(skeleton: Skeleton) -> dict[str, tuple[int, ...]]:
    """The joints of `left_arm`, `right_leg` and so on, for those limbs that the skeleton has."""
    found: dict[str, tuple[int, ...]] = {}
    for joint, side in enumerate(sides(skeleton.joints)):
        name = skeleton.joints[joint].lower()
        if side and (limb := next((limb for limb in ("leg", "arm") if _LIMBS[limb].search(name)), None)):
            found[f"{side}_{limb}"] = (*found.get(f"{side}_{limb}", ()), joint)
    return found


def select_joints(skeleton: Skeleton, text: str) -> tuple[int, ...]:
    """From a list such as `head,left_arm,legs,7`: names, limbs, `arms`, `legs`, `trunk` and numbers from 0."""
    known = limbs(skeleton)
    known |= {f"{limb}s": known.get(f"left_{limb}", ()) + known.get(f"right_{limb}", ()) for limb in _LIMBS}
    known = {name: joints for name, joints in (known | {"trunk": skeleton.trunk}).items() if joints}
    known |= {name.lower(): (joint,) for joint, name in enumerate(skeleton.joints)}
    chosen: set[int] = set()
    for part in (part.strip().lower() for part in text.split(",")):
        if part not in known and part.isdecimal() and int(part) < len(skeleton.joints):
            chosen.add(int(part))
        else:
            chosen.update(choose("joint", part if part in known else re.sub("[ -]", "_", part), known))
    return tuple(sorted(chosen))
