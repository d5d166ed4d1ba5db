"""What BVH and ASF/AMC share: from a tree of bones and their angles to positions."""

from collections.abc import Sequence

import numpy as np
import torch

from skelbbc.datasets.formats.recording import Floats
from skelbbc.motion import Skeleton
from skelbbc.motion.kinematics import forward_kinematics, rotation_matrices


def euler(radians: Floats, orders: Sequence[str]) -> Floats:
    """Matrices (..., joints, 3, 3) from angles (..., joints, 3) about x, y and z. Each joint has its order: `zyx` is
    Rz·Ry·Rx."""
    axes = torch.eye(3, dtype=torch.float64)[torch.tensor([["xyz".index(axis) for axis in order] for order in orders])]
    first, second, third = (rotation_matrices(torch.from_numpy(radians) * axes[:, n]) for n in range(3))
    return (first @ second @ third).numpy()


def positions(parents: Sequence[int], offsets: Floats, rotations: Floats) -> Floats:
    """`forward_kinematics` for a tree whose root is its first joint."""
    tree = Skeleton("rig", tuple(map(str, range(len(parents)))), tuple(parents), center=0)
    return np.asarray(forward_kinematics(tree, torch.from_numpy(offsets), torch.from_numpy(rotations)))
