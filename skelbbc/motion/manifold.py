"""The motions near a batch of clean clips that the same bodies could make, and the way onto them, for any tree."""

import math
from functools import cached_property

import torch
from torch import Tensor

from skelbbc.motion.kinematics import presence, unbroken
from skelbbc.motion.skeleton import Skeleton

LIMB_CONE, TRUNK_CONE = math.radians(30), math.radians(2)
_TINY = 1e-24  # a squared length that counts as none


def cones(skeleton: Skeleton) -> Tensor:
    """How far each bone may turn from its clean direction, in radians."""
    in_trunk = torch.isin(skeleton.bones, torch.tensor(skeleton.trunk, dtype=torch.long)).all(0)
    return torch.where(in_trunk, TRUNK_CONE, LIMB_CONE)


def incidence(skeleton: Skeleton, like: Tensor) -> Tensor:
    """(joints, bones): 1 at each bone's child, and −1 at its parent."""
    joints = torch.arange(len(skeleton.joints))[:, None]
    return ((joints == skeleton.bones[0]).to(like) - (joints == skeleton.bones[1]).to(like)).contiguous()


class Manifold:
    """Works on changes of the clips. Bones are held as (axes, bones, all poses), where every operation is fast.

    Each pose keeps its mean change, or its root's if `pinned`. `stiffness` weighs acceleration in `smooth`.
    """

    def __init__(self, clean: Tensor, skeleton: Skeleton, *, pinned: bool = False, stiffness: float = 1.0) -> None:
        self.present, self.stiffness, self._shape = presence(clean), stiffness, clean.shape
        self._absent = None if self.present.all() else ~self.present[..., None, None]
        joints, paths = len(skeleton.joints), skeleton.paths.to(clean)
        anchor = (
            (torch.arange(joints) == skeleton.levels[0][0]).to(clean) if pinned else clean.new_ones(joints) / joints
        )

        def for_each_axis(matrix: Tensor) -> Tensor:
            """From (joints, bones) to (axes · bones, joints · axes)."""
            return torch.einsum("jb,ac->abjc", matrix, torch.eye(clean.shape[-1]).to(clean)).flatten(2).flatten(0, 1)

        self._to_bones = for_each_axis(incidence(skeleton, clean))
        # The anchor travels as one more bone, so that one product takes a pose apart and one puts it together.
        self._apart = for_each_axis(torch.cat([incidence(skeleton, clean), anchor[:, None]], 1))
        self._together = for_each_axis(torch.cat([paths - anchor @ paths, clean.new_ones(joints, 1)], 1))
        self.bones = self.bones_of(clean)
        self.lengths = self.bones.square().sum(0).sqrt()
        self._directions = self.bones / self.lengths.clamp(min=_TINY**0.5)
        self._steepness = 1 / cones(skeleton).tan().to(clean)[:, None]

    def _split(self, matrix: Tensor, clips: Tensor) -> Tensor:
        return (matrix @ clips.reshape(-1, matrix.shape[1]).T).unflatten(0, (self._shape[-1], -1))

    def bones_of(self, clips: Tensor) -> Tensor:
        return self._split(self._to_bones, clips)

    def spread(self, bones: Tensor) -> Tensor:
        """The transpose of `bones_of`: each vector is added to its bone's child, and taken from its parent."""
        return (bones.flatten(0, 1).T @ self._to_bones).view(self._shape)

    @cached_property
    def _smoother(self) -> Tensor:
        identity = torch.eye(self.present.shape[-1]).to(self.bones)
        second = identity.diff(n=2, dim=0)
        roughness = second.T @ (unbroken(self.present, 2)[..., None] * second)
        return torch.linalg.inv(identity + self.stiffness * roughness) * self.present[..., None]

    def smooth(self, change: Tensor) -> Tensor:
        """The `z` with the least `‖z − change‖² + stiffness·‖D₂z‖²`. No difference spans a gap."""
        return (self._smoother @ change.flatten(-2)).view_as(change)

    def realign(self, change: Tensor, *, limits: bool = False) -> Tensor:
        """Keep each bone's new direction, within its cone if there are `limits`, and give it its clean length."""
        parts = self._split(self._apart, change)
        bones = parts[:, :-1].add_(self.bones)
        squares, along = _dot(bones, bones), _dot(bones, self._directions)
        across = squares.addcmul_(along, along, value=-1).clamp_(min=0)
        wanted = torch.maximum(along, across.sqrt().mul_(self._steepness)) if limits else along
        wanted = wanted + _TINY**0.4  # a bone that has shrunk to nothing points as it did
        factor = across.addcmul_(wanted, wanted).add_(_TINY).rsqrt_().mul_(self.lengths)
        bones.mul_(factor).addcmul_(wanted.sub_(along).mul_(factor).sub_(self.lengths), self._directions)
        rebuilt = (parts.flatten(0, 1).T @ self._together).view(self._shape)
        return rebuilt if self._absent is None else rebuilt.masked_fill_(self._absent, 0)

    def project(self, change: Tensor) -> Tensor:
        """Smooth in time, within the joint limits, and with the clean bone lengths."""
        return self.realign(self.smooth(change), limits=True)


def _dot(first: Tensor, second: Tensor) -> Tensor:
    total = first[0] * second[0]
    for axis in range(1, len(first)):
        total.addcmul_(first[axis], second[axis])
    return total
