"""Presence, bones, time differences and forward kinematics. Clips are (..., frames, joints, axes)."""

import torch
from torch import Tensor

from skelbbc.motion.skeleton import Skeleton


def presence(clips: Tensor) -> Tensor:
    """(..., frames): true where the person is there. An absent person is all zeros."""
    return clips.detach().flatten(-2).abs().amax(-1) != 0


def bone_vectors(clips: Tensor, skeleton: Skeleton) -> Tensor:
    """(..., bones, axes): each child minus its parent."""
    children, parents = skeleton.bones.to(clips.device, non_blocking=True)
    return clips.index_select(-2, children) - clips.index_select(-2, parents)


def bone_lengths(clips: Tensor, skeleton: Skeleton) -> Tensor:
    """(..., bones). A bone of length zero has gradient zero."""
    return torch.linalg.vector_norm(bone_vectors(clips, skeleton), dim=-1)


def neighbour_means(values: Tensor, skeleton: Skeleton) -> Tensor:
    """For each joint, the mean of the values of those that a bone joins it to."""
    children, parents = skeleton.bones.to(values.device, non_blocking=True)
    joined = values.new_zeros(values.shape[-2], values.shape[-2])
    joined[children, parents] = joined[parents, children] = 1
    return torch.nn.functional.normalize(joined, 1, 1) @ values


def unbroken(present: Tensor, order: int) -> Tensor:
    """(..., frames - order): true where a time difference of this order touches no absent frame."""
    for _ in range(order):
        present = present[..., 1:] & present[..., :-1]
    return present


def time_difference(clips: Tensor, present: Tensor, order: int) -> Tensor:
    """Forward differences along frames, zero wherever they would span a gap."""
    return torch.diff(clips, n=order, dim=-3) * unbroken(present, order)[..., None, None]


def smoothed(values: Tensor, present: Tensor, width: int) -> Tensor:
    """A Gaussian filter of `width` taps along the frames of a batch, whose deviation is a fifth of that.

    It stops at a clip's ends and at absences.
    """
    frames = torch.arange(values.shape[2], device=values.device)
    apart, gaps_before = (frames[:, None] - frames).abs(), (~present).cumsum(2)
    together = (gaps_before[..., None] == gaps_before[..., None, :]) & present[..., None] & present[..., None, :]
    taps = (-0.5 * (5 * apart / width) ** 2).exp() * (apart <= width // 2) * together
    return (torch.nn.functional.normalize(taps, 1, -1).to(values) @ values.flatten(3)).view_as(values)


def difference_stencils(weights: tuple[float, ...]) -> Tensor:
    """A frame's row of Σ_k weights[k]·D_kᵀ·mask_k·D_k in float64, for each pattern of presence around that frame.

    With R the highest order, a row has 2·R + 1 taps, and bit i of its number says that the frame at tap i is present.
    """
    reach = len(weights) - 1
    taps = torch.arange(2 * reach + 1, device="cpu")
    present = (torch.arange(2 ** len(taps), device="cpu")[:, None] >> taps) % 2 == 1
    identity = (taps[:, None] == taps).double()
    rows = torch.zeros_like(present, dtype=torch.float64)
    for order, weight in enumerate(weights):
        difference = identity.diff(n=order, dim=0)
        rows += weight * (unbroken(present, order) * difference[:, reach]) @ difference
    return rows


def body_heights(clips: Tensor) -> Tensor:
    """The longest side of each present pose's bounding box, which a body keeps when it lies down."""
    poses = clips[presence(clips)]
    return (poses.amax(-2) - poses.amin(-2)).amax(-1)


def rotation_matrices(angles: Tensor) -> Tensor:
    """(..., 3, 3) from radians (..., 3) about x, y and z. A column vector turns about z, then x, then y."""
    (cx, cy, cz), (sx, sy, sz) = angles.cos().unbind(-1), angles.sin().unbind(-1)
    entries = [
        *(cy * cz + sy * sx * sz, sy * sx * cz - cy * sz, sy * cx),
        *(cx * sz, cx * cz, -sx),
        *(cy * sx * sz - sy * cz, sy * sz + cy * sx * cz, cy * cx),
    ]
    return torch.stack(entries, -1).unflatten(-1, (3, 3))


def forward_kinematics(skeleton: Skeleton, offsets: Tensor, rotations: Tensor) -> Tensor:
    """Joint positions (..., joints, 3), one level of the tree at a time.

    `offsets` (..., joints, 3) place each joint in its parent's frame, and the root in the world. `rotations`
    (..., joints, 3, 3) turn each joint's frame against its parent's, so they move its descendants, as in BVH.
    """
    columns, frames = torch.broadcast_tensors(offsets[..., None], rotations)
    positions, frames = columns[..., 0].clone(), frames.clone()
    for level in skeleton.levels[1:]:
        joints, parents = list(level), [skeleton.parents[joint] for joint in level]
        above = frames[..., parents, :, :]
        positions[..., joints, :] = positions[..., parents, :] + (above @ offsets[..., joints, :, None]).squeeze(-1)
        frames[..., joints, :, :] = above @ rotations[..., joints, :, :]
    return positions
