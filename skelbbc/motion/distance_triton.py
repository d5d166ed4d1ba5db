"""The motion distance as one Triton kernel. Only `distance.py` imports this, when it meets float32 on CUDA."""

import math
from functools import lru_cache
from itertools import zip_longest

import torch
import triton
import triton.language as tl
from torch import Tensor

from skelbbc.motion.kinematics import difference_stencils, presence
from skelbbc.motion.skeleton import Skeleton

_TILE = 1024  # coordinates per program, padding included


@triton.jit
def _distance_kernel(
    moved_ptr: tl.tensor,  # (clips, poses, joints, axes), where a pose is one person in one frame
    clean_ptr: tl.tensor,  # like moved
    present_ptr: tl.tensor,  # (clips, poses)
    lengths_ptr: tl.tensor,  # (clips, poses, joints): the clean bone from each joint to its parent
    counts_ptr: tl.tensor,  # (clips,) present poses, at least 1
    neighbours_ptr: tl.tensor,  # (DEGREE, joints)
    stencils_ptr: tl.tensor,  # (patterns of presence, 2·REACH + 1)
    gradient_ptr: tl.tensor,  # like moved
    shares_ptr: tl.tensor,  # (clips, blocks): each program's share of its clip's value
    poses: int,
    frames: int,
    blocks: int,
    bone_weight: float,
    JOINTS: tl.constexpr,
    AXES: tl.constexpr,
    DEGREE: tl.constexpr,  # the most bones at one joint; 0 leaves the bone term out
    REACH: tl.constexpr,  # the highest order
    POSE_TILE: tl.constexpr,
    JOINT_TILE: tl.constexpr,
    AXIS_TILE: tl.constexpr,
) -> None:
    """One program takes consecutive poses of one clip. Each joint gathers its own gradient, so nothing is atomic."""
    program = tl.program_id(0)
    clip = program // blocks
    pose = (program % blocks) * POSE_TILE + tl.arange(0, POSE_TILE)[:, None, None]
    joint = tl.arange(0, JOINT_TILE)[None, :, None]
    axis = tl.arange(0, AXIS_TILE)[None, None, :]
    row = clip.to(tl.int64) * poses + pose
    at = (row * JOINTS + joint) * AXES + axis
    inside = (pose < poses) & (joint < JOINTS) & (axis < AXES)
    present = tl.load(present_ptr + row, mask=pose < poses, other=0) != 0
    live = inside & present

    moved = tl.load(moved_ptr + at, mask=live, other=0.0)
    delta = moved - tl.load(clean_ptr + at, mask=live, other=0.0)

    # Who is there in the frames around a pose decides its row of the banded matrix.
    pattern = tl.zeros_like(pose)
    for tap in tl.static_range(2 * REACH + 1):
        frame = pose % frames + (tap - REACH)
        there = tl.load(present_ptr + row + (tap - REACH), mask=present & (frame >= 0) & (frame < frames), other=0)
        pattern += (there != 0).to(tl.int32) << tap
    stencil_ptr = stencils_ptr + pattern * (2 * REACH + 1)
    half_gradient = tl.load(stencil_ptr + REACH) * delta
    for tap in tl.static_range(2 * REACH + 1):
        if tap != REACH:
            weight = tl.load(stencil_ptr + tap)
            near = at + (tap - REACH) * JOINTS * AXES
            used = live & (weight != 0)
            other = tl.load(moved_ptr + near, mask=used, other=0.0) - tl.load(clean_ptr + near, mask=used, other=0.0)
            half_gradient += weight * (other - delta)
    value = tl.sum(delta * half_gradient, axis=2, keep_dims=True)

    for slot in range(DEGREE):
        neighbour = tl.load(neighbours_ptr + slot * JOINTS + joint, mask=joint < JOINTS, other=-1)
        linked = present & (neighbour >= 0)
        loaded = live & linked
        end = (row * JOINTS + neighbour) * AXES + axis
        moved_end = tl.load(moved_ptr + end, mask=loaded, other=0.0)
        bone = tl.where(loaded, moved - moved_end, 0.0)
        change = tl.where(loaded, delta - (moved_end - tl.load(clean_ptr + end, mask=loaded, other=0.0)), 0.0)
        length = tl.sqrt(tl.sum(bone * bone, axis=2, keep_dims=True))
        child = tl.where(slot == 0, joint, neighbour)
        both = length + tl.load(lengths_ptr + row * JOINTS + child, mask=linked, other=0.0)
        # l̃ − l = (l̃² − l²) / (l̃ + l), which does not depend on this square root rounding as torch's does.
        stretch = tl.sum(change * (2 * bone - change), axis=2, keep_dims=True) / tl.where(both > 0, both, 1.0)
        half_gradient += bone * (bone_weight * stretch / tl.where(length > 0, length, 1.0))
        value += tl.where(slot == 0, bone_weight * stretch * stretch, 0.0)  # each bone once, at its child

    count = tl.load(counts_ptr + clip)
    tl.store(gradient_ptr + at, tl.where(live, half_gradient * (2 / count), 0.0), mask=inside)
    tl.store(shares_ptr + program, tl.sum(value) / count)


class FusedDistance:
    """Value and gradient for a float32 batch that is not empty. `MotionDistance` has checked the arguments."""

    def __init__(self, clean: Tensor, skeleton: Skeleton, orders: tuple[float, ...], bones: float) -> None:
        _, persons, frames, joints, axes = clean.shape
        self.clean = clean = clean.clone(memory_format=torch.contiguous_format)
        present = presence(clean)
        neighbours = _neighbours(skeleton, clean.device)
        parents = clean.index_select(3, neighbours[0].clamp(min=0))  # the root's entry is never read
        self.constants = (
            clean,
            present.view(torch.int8),
            torch.linalg.vector_norm(clean - parents, dim=-1),
            present.sum((1, 2), dtype=torch.float32).clamp_(min=1),
            neighbours,
            _stencils(tuple(weight / joints for weight in orders), clean.device),
        )
        joint_tile, axis_tile = triton.next_power_of_2(joints), triton.next_power_of_2(axes)
        pose_tile = max(1, _TILE // (joint_tile * axis_tile))
        self.blocks = math.ceil(persons * frames / pose_tile)
        self.settings = {
            "poses": persons * frames,
            "frames": frames,
            "blocks": self.blocks,
            "bone_weight": bones / max(joints - 1, 1),
            "JOINTS": joints,
            "AXES": axes,
            "DEGREE": len(neighbours) if bones else 0,
            "REACH": len(orders) - 1,
            "POSE_TILE": pose_tile,
            "JOINT_TILE": joint_tile,
            "AXIS_TILE": axis_tile,
        }

    def __call__(self, moved: Tensor) -> tuple[Tensor, Tensor]:
        gradient, shares = moved.new_empty(moved.shape), moved.new_empty(len(moved), self.blocks)
        with torch.cuda.device_of(moved):  # Triton launches on the current device
            _distance_kernel[(shares.numel(),)](moved.contiguous(), *self.constants, gradient, shares, **self.settings)
        return shares.sum(1).relu_(), gradient  # rounding could leave the sum just below zero


@lru_cache(maxsize=64)
def _neighbours(skeleton: Skeleton, device: torch.device) -> Tensor:
    """(degree, joints): each joint's parent, then its children, with −1 where there is none."""
    lists = [[parent] for parent in skeleton.parents]
    for child, parent in skeleton.bones.T.tolist():
        lists[parent].append(child)
    return torch.tensor(list(zip_longest(*lists, fillvalue=-1)), dtype=torch.int32, device=device)


@lru_cache(maxsize=64)
def _stencils(orders: tuple[float, ...], device: torch.device) -> Tensor:
    """The stencils, with taps that weigh differences from the middle frame, so that a steady offset cancels exactly.

    The middle tap therefore holds the sum of the row, which is w_0.
    """
    rows = difference_stencils(orders)
    rows[:, len(orders) - 1] = orders[0]
    return rows.to(device, torch.float32)
