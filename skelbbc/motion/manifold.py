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
    """Works on changes of the clips. Bones are held as (..., axes, bones), where sums over the axes are fast.

    Each pose keeps its mean change, or its root's if `pinned`. `stiffness` weighs acceleration in `smooth`.
    """

    def __init__(self, clean: Tensor, skeleton: Skeleton, *, pinned: bool = False, stiffness: float = 1.0) -> None:
        self.present, self.stiffness, self.axes = presence(clean), stiffness, clean.shape[-1]
        identity, joints = torch.eye(self.axes).to(clean), len(skeleton.joints)
        anchor = (
            (torch.arange(joints) == skeleton.levels[0][0]).to(clean) if pinned else clean.new_ones(joints) / joints
        )
        paths = skeleton.paths.to(clean)
        self._to_bones = torch.einsum("jb,ac->jacb", incidence(skeleton, clean), identity).flatten(2).flatten(0, 1)
        self._to_joints = torch.einsum("jb,ac->abjc", paths - anchor @ paths, identity).flatten(2).flatten(0, 1)
        self._anchor = torch.kron(anchor[:, None].expand(-1, joints).contiguous(), identity)
        self.bones = self.bones_of(clean)
        self.lengths = self.bones.square().sum(-2, keepdim=True).sqrt()
        self._directions = self.bones / self.lengths.clamp(min=_TINY**0.5)
        self._slope = cones(skeleton).tan().to(clean)

    def bones_of(self, clips: Tensor) -> Tensor:
        return (clips.flatten(-2) @ self._to_bones).unflatten(-1, (self.axes, -1))

    def spread(self, bones: Tensor) -> Tensor:
        """The transpose of `bones_of`: each vector is added to its bone's child, and taken from its parent."""
        return (bones.flatten(-2) @ self._to_bones.T).unflatten(-1, (-1, self.axes))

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
        bones = self.bones_of(change).add_(self.bones)
        if limits:
            along = (bones * self._directions).sum(-2, keepdim=True)
            across = torch.addcmul(bones, along, self._directions, value=-1)
            width = across.square().sum(-2, keepdim=True).sqrt_()
            bones = across.addcmul_(torch.maximum(along, width / self._slope), self._directions)
        bones.add_(self._directions, alpha=1e-9)  # a bone that has shrunk to nothing points as it did
        bones.mul_(bones.square().sum(-2, keepdim=True).clamp_(min=_TINY).rsqrt_().mul_(self.lengths))
        rebuilt = bones.sub_(self.bones).flatten(-2) @ self._to_joints
        return rebuilt.add_(change.flatten(-2) @ self._anchor).mul_(self.present[..., None]).view_as(change)

    def project(self, change: Tensor) -> Tensor:
        """Smooth in time, within the joint limits, and with the clean bone lengths."""
        return self.realign(self.smooth(change), limits=True)
