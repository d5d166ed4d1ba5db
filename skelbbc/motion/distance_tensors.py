"""The motion distance and its gradient in tensor operations, for the CPU and wherever the kernel does not apply."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from skelbbc.motion.kinematics import difference_stencils, presence
from skelbbc.motion.skeleton import Skeleton

_CHUNK_BYTES = 1_200_000  # of coordinates: the few temporaries of a chunk then stay in the CPU's caches
_INTEGERS = {torch.float32: torch.int32, torch.float64: torch.int64}


class TensorDistance:
    """The closed form in tensor operations, on the CPU one cache-sized chunk of clips at a time."""

    def __init__(self, clean: Tensor, skeleton: Skeleton, orders: tuple[float, ...], bones: float) -> None:
        self.dtype = torch.promote_types(clean.dtype, torch.float32)
        count = math.ceil(clean.numel() * self.dtype.itemsize / _CHUNK_BYTES) if clean.is_cpu else 1
        self.size = math.ceil(len(clean) / count)
        incidence = _incidence(skeleton, self.dtype, clean.device)
        clean = clean.to(self.dtype, memory_format=torch.contiguous_format, copy=True)
        self.chunks = [_Chunk(clips, incidence, orders, bones) for clips in clean.split(self.size)]

    def __call__(self, moved: Tensor) -> tuple[Tensor, Tensor]:
        dtype = moved.dtype
        if dtype != self.dtype:
            value, gradient = self(moved.to(self.dtype))
            return value.to(dtype), gradient.to(dtype)
        if len(self.chunks) == 1:
            return self.chunks[0].evaluate(moved.contiguous())
        values, gradients = [], moved.new_empty(moved.shape)
        for chunk, clips, out in zip(
            self.chunks, moved.contiguous().split(self.size), gradients.split(self.size), strict=True
        ):
            values.append(chunk.evaluate(clips, out)[0])
        return torch.cat(values), gradients


class _Chunk:
    """Some clips. Every step is a vectorised pass over long contiguous runs, in place where it can be."""

    def __init__(self, clean: Tensor, incidence: "_Incidence", orders: tuple[float, ...], bones: float) -> None:
        clips, persons, frames, joints, _ = clean.shape
        self.clean, self.incidence = clean, incidence
        # As if everybody were present. The 2 is the gradient's, so the terms come out as twice their value.
        scale = 2 / (persons * frames * joints)
        self.bone_scale = 2 * bones / (persons * frames * max(joints - 1, 1))
        self.lengths = self._bones(clean)[1] if bones else None
        self.gaps = _Gaps.find(clean)
        band = _band(clips * persons, frames, tuple(scale * weight for weight in orders), clean.dtype, clean.device)
        self.band = band.product(self.gaps.present) if self.gaps else band.unbroken

    def evaluate(self, moved: Tensor, out: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The value and the gradient, which goes to `out` if that is given."""
        if self.gaps:
            moved = (moved.view(self.gaps.keep.dtype) & self.gaps.keep).view(moved.dtype)
        delta = moved - self.clean  # first, so that the distance from the origin costs no precision
        gradient = self.band(delta.view(-1, moved.shape[3] * moved.shape[4])).view_as(moved)
        twice = delta.mul_(gradient).sum((1, 2, 3, 4)).relu_()  # rounding could leave it just below zero
        if self.lengths is not None:
            squares, pull = self._bone_term(moved, self.lengths)
            twice.add_(squares, alpha=self.bone_scale)
            gradient = torch.add(gradient, pull, alpha=self.bone_scale, out=gradient if out is None else out)
        elif out is not None:
            gradient = out.copy_(gradient)
        if self.gaps:
            gradient.mul_(self.gaps.factor.view(-1, 1, 1, 1, 1))
            twice.mul_(self.gaps.factor)
        return twice.mul_(0.5), gradient

    def _bone_term(self, moved: Tensor, clean_lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Σ (change of length)², and half its gradient."""
        vectors, lengths = self._bones(moved)
        stretch = lengths - clean_lengths
        vectors.mul_(torch.div(stretch, lengths, out=lengths))
        pull = self.incidence.to_joints(vectors.view(len(vectors), -1))
        squares = stretch.mul_(stretch).sum(0).view(len(moved), -1).sum(1)
        return squares, _transpose(pull, moved.shape[3] * moved.shape[4], moved.shape)

    def _bones(self, clips: Tensor) -> tuple[Tensor, Tensor]:
        """Bone vectors (bones, axes, poses) and lengths (bones, 1, poses).

        A length is never quite zero, so a vanished bone divided by its length is zero, not NaN.
        """
        joints, axes = clips.shape[3:]
        poses = clips.numel() // (joints * axes)
        vectors = self.incidence.to_bones(_transpose(clips, poses, (joints, -1))).view(-1, axes, poses)
        first, *others = vectors.chunk(axes, 1)
        squares = torch.addcmul(self.incidence.tiny, first, first)
        for other in others:
            squares.addcmul_(other, other)
        return vectors, squares.sqrt_()


class _Gaps(NamedTuple):
    """Where persons are absent from the clean clips. A pose is one person in one frame."""

    keep: Tensor  # all bits or none of each pose: unlike a product with zero, a bitwise "and" clears NaN
    present: Tensor
    factor: Tensor  # (clips,) the number of poses over the number of present ones

    @classmethod
    def find(cls, clean: Tensor) -> "_Gaps | None":
        """None if nobody is ever absent. Off the CPU, asking that would make the host wait."""
        if clean.is_cpu and clean[..., -1, -1].all():  # one coordinate usually settles it
            return None
        present = presence(clean)
        if clean.is_cpu and present.all():
            return None
        return cls(
            keep=present.to(_INTEGERS[clean.dtype]).neg_()[..., None, None],
            present=present,
            factor=present[0].numel() / present.sum((1, 2), dtype=clean.dtype).clamp_(min=1),
        )


class _Band:
    """Products with the banded matrix Σ_k w_k·D_kᵀ·mask_k·D_k, for the poses of so many persons laid end to end."""

    def __init__(
        self, persons: int, frames: int, orders: tuple[float, ...], dtype: torch.dtype, device: torch.device
    ) -> None:
        self.reach = len(orders) - 1
        taps = torch.arange(2 * self.reach + 1, device=device)
        near = (torch.arange(frames, device=device)[:, None] + taps - self.reach).clamp(0, frames - 1)
        self.columns = (frames * torch.arange(persons, device=device)[:, None, None] + near).flatten().int()
        self.starts = len(taps) * torch.arange(persons * frames, device=device, dtype=torch.int32)
        self.bits, self.stencils = 2**taps, difference_stencils(orders).to(device, dtype)
        self.unbroken = self.product(torch.ones(persons, frames, dtype=torch.bool, device=device))

    def product(self, present: Tensor) -> Callable[[Tensor], Tensor]:
        around = torch.nn.functional.pad(present, (self.reach, self.reach)).unfold(-1, len(self.bits), 1)
        weights = self.stencils.index_select(0, (around * self.bits).sum(-1).flatten())
        return _row_sums(self.columns, self.starts, weights.flatten())


_band = lru_cache(maxsize=128)(_Band)


class _Incidence:
    """Products with the sparse matrix (bones, joints) that has 1 at each bone's child and −1 at its parent."""

    def __init__(self, skeleton: Skeleton, dtype: torch.dtype, device: torch.device) -> None:
        children, parents = torch.eye(len(skeleton.joints), dtype=dtype, device="cpu")[skeleton.bones]
        self.to_bones = _sparse_product(children - parents, device)
        self.to_joints = _sparse_product((children - parents).T, device)
        self.tiny = torch.tensor(torch.finfo(dtype).tiny, dtype=dtype, device=device)


_incidence = lru_cache(maxsize=64)(_Incidence)


def _sparse_product(matrix: Tensor, device: torch.device) -> Callable[[Tensor], Tensor]:
    """`matrix @ rows`, for a matrix that is mostly zeros."""
    used = matrix != 0
    counts = used.sum(1)
    columns, starts, weights = (
        tensor.contiguous().to(device) for tensor in (used.nonzero()[:, 1], counts.cumsum(0) - counts, matrix[used])
    )
    return _row_sums(columns, starts, weights)


def _row_sums(columns: Tensor, starts: Tensor, weights: Tensor) -> Callable[[Tensor], Tensor]:
    """A sparse product as weighted sums of rows: deterministic, and faster than the dense and the CSR product."""
    return lambda rows: torch.embedding_bag(
        rows, columns, starts, per_sample_weights=weights, scale_grad_by_freq=False, mode=0, sparse=False
    )[0]


def _transpose(tensor: Tensor, rows: int, shape: Sequence[int]) -> Tensor:
    """Read a contiguous tensor as a matrix of `rows` rows, and give the transpose, contiguous, in `shape`."""
    if not tensor.is_cpu:
        return tensor.view(rows, -1).T.contiguous().view(shape)
    # Shuffling the channels of one channels-last pixel is a transposition. It reaches torch's SIMD routine for that,
    # which is several times faster than a strided copy.
    size = tensor.numel()
    return torch.channel_shuffle(tensor.as_strided((1, size, 1, 1), (size, 1, size, size)), rows).view(shape)
