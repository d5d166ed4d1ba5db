"""The distance between motions: changes of bone length and of time derivatives, with its gradient in closed form."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from skelbbc.core.errors import DataError, UsageError
from skelbbc.motion.kinematics import bone_lengths, bone_vectors, presence, time_difference
from skelbbc.motion.skeleton import Skeleton

MAX_ORDERS = 4


class MotionDistance:
    """The distance from fixed clean clips (clips, persons, frames, joints, axes) to moved copies of them."""

    def __init__(
        self, clean: Tensor, skeleton: Skeleton, *, orders: Sequence[float] = (1.0, 1.0, 1.0), bones: float = 1.0
    ) -> None:
        if clean.ndim != 5 or clean.shape[3] != len(skeleton.joints):
            raise DataError(f"Found shape {tuple(clean.shape)}, expected (clips, persons, frames, joints, axes).")
        if len(orders) > MAX_ORDERS or not all(0 <= weight < math.inf for weight in (*orders, bones)):
            raise UsageError(f"The distance takes up to {MAX_ORDERS} orders, and no negative weight.")
        if clean.requires_grad and torch.is_grad_enabled():
            raise UsageError("The distance has no gradient for the clean clips. Pass clean.detach().")
        self.clean, self.skeleton, self.orders, self.bones = clean.detach(), skeleton, tuple(orders), bones
        self.present = presence(clean)
        self.lengths = bone_lengths(self.clean, skeleton)
        self.count = self.present.sum((1, 2)).clamp(min=1)

    def __call__(self, moved: Tensor) -> Tensor:
        return _Differentiable.apply(moved, self)

    @torch.no_grad()
    def value_and_gradient(self, moved: Tensor) -> tuple[Tensor, Tensor]:
        moved = torch.where(self.present[..., None, None], moved, 0)
        delta, joints = moved - self.clean, moved.shape[3]
        gradient = torch.zeros_like(delta)
        for order, weight in enumerate(self.orders[: moved.shape[2]]):
            term = time_difference(delta, self.present, order)
            for _ in range(order):
                term = -torch.nn.functional.pad(term, (0, 0, 0, 0, 1, 1)).diff(dim=2)
            gradient.add_(term, alpha=weight / joints)
        value = (gradient * delta).sum((1, 2, 3, 4))
        vectors = bone_vectors(moved, self.skeleton)
        lengths = vectors.norm(dim=-1)
        stretch, weight = lengths - self.lengths, self.bones / max(joints - 1, 1)
        value += weight * stretch.square().sum((1, 2, 3))
        pull = vectors * torch.where(lengths > 0, weight * stretch / lengths, 0)[..., None]
        children, parents = self.skeleton.bones.to(moved.device)
        gradient.index_add_(3, children, pull).index_add_(3, parents, -pull)
        return value / self.count, gradient * 2 / self.count.view(-1, 1, 1, 1, 1)


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, moved: Tensor, distance: MotionDistance) -> Tensor:
        value, gradient = distance.value_and_gradient(moved)
        ctx.save_for_backward(gradient)
        return value

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        return ctx.saved_tensors[0] * upstream.view(-1, 1, 1, 1, 1), None


def motion_distance(
    clean: Tensor, moved: Tensor, skeleton: Skeleton, *, orders: Sequence[float] = (1.0, 1.0, 1.0), bones: float = 1.0
) -> Tensor:
    """The distance (clips,), differentiable with respect to `moved`."""
    return MotionDistance(clean, skeleton, orders=orders, bones=bones)(moved)
