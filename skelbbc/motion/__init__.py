"""The motion domain: skeletons, kinematics, augmentation and the perceptual distance."""

from skelbbc.motion.distance import MotionDistance, motion_distance
from skelbbc.motion.domain import MotionDomain
from skelbbc.motion.layouts import NTU, SKELETONS, UTD_MHAD
from skelbbc.motion.restriction import MotionRestriction
from skelbbc.motion.skeleton import Skeleton

__all__ = [
    "NTU",
    "SKELETONS",
    "UTD_MHAD",
    "MotionDistance",
    "MotionDomain",
    "MotionRestriction",
    "Skeleton",
    "motion_distance",
]
