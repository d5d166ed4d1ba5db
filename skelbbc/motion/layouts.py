"""The built-in skeletons."""

from skelbbc.motion.skeleton import Skeleton


def _tree(name: str, parents: dict[str, str | None], center: str, trunk: list[str]) -> Skeleton:
    joints = tuple(parents)
    numbers = tuple(joints.index(parent) if parent else -1 for parent in parents.values())
    return Skeleton(name, joints, numbers, joints.index(center), tuple(map(joints.index, trunk)))


def _limb(side: str, root: str, *joints: str) -> dict[str, str | None]:
    names = [f"{side}_{joint}" for joint in joints]
    return dict(zip(names, [root, *names], strict=False))


_ARM = ("shoulder", "elbow", "wrist", "hand")
_LEG = ("hip", "knee", "ankle", "foot")

# Kinect v2, with the tree of the official graph networks: each hand tip hangs from the thumb.
NTU = _tree(
    "ntu",
    {
        "spine_base": "spine_middle",
        "spine_middle": "spine_shoulder",
        "neck": "spine_shoulder",
        "head": "neck",
        **_limb("left", "spine_shoulder", *_ARM),
        **_limb("right", "spine_shoulder", *_ARM),
        **_limb("left", "spine_base", *_LEG),
        **_limb("right", "spine_base", *_LEG),
        "spine_shoulder": None,
        "left_hand_tip": "left_thumb",
        "left_thumb": "left_hand",
        "right_hand_tip": "right_thumb",
        "right_thumb": "right_hand",
    },
    center="spine_shoulder",
    trunk=["spine_base", "spine_middle", "spine_shoulder", "neck", "head"],
)

# Kinect v1 joints in UTD-MHAD's order, which is not the Kinect SDK's.
UTD_MHAD = _tree(
    "utd-mhad",
    {
        "head": "shoulder_center",
        "shoulder_center": None,
        "spine": "shoulder_center",
        "hip_center": "spine",
        **_limb("left", "shoulder_center", *_ARM),
        **_limb("right", "shoulder_center", *_ARM),
        **_limb("left", "hip_center", *_LEG),
        **_limb("right", "hip_center", *_LEG),
    },
    center="shoulder_center",
    trunk=["head", "shoulder_center", "spine", "hip_center"],
)
