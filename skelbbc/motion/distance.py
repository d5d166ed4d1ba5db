"""The distance between motions: changes of bone length and of time derivatives, with its gradient in closed form."""

import math
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from skelbbc.core.errors import DataError, UsageError
from skelbbc.motion.kinematics import presence, unbroken
from skelbbc.motion.skeleton import Skeleton

MAX_ORDERS = 4
_CHUNK_BYTES = 1_200_000  # of coordinates: the few temporaries of a chunk then stay in the CPU's caches
_INTEGERS = {torch.float32: torch.int32, torch.float64: torch.int64}

_Evaluate = Callable[[Tensor], tuple[Tensor, Tensor]]


class MotionDistance:
    """The distance of Wang and Diao's BBC from fixed clean clips to moved copies of them.

    For a clip with T present person-frames, B bones and J joints, and δ = moved − clean, it is

        bones / (T·B) · Σ (change of bone length)²  +  1 / (T·J) · Σ_k orders[k] · Σ ‖k-th time difference of δ‖²

    `clean` is (clips, persons, frames, joints, axes), and is copied. Where a person is absent in it, `moved` is
    ignored and has gradient zero, and no time difference spans such a gap.
    """

    def __init__(
        self, clean: Tensor, skeleton: Skeleton, *, orders: Sequence[float] = (1.0, 1.0, 1.0), bones: float = 1.0
    ) -> None:
        joints = len(skeleton.joints)
        if clean.ndim != 5 or clean.shape[3] != joints or not clean.is_floating_point():
            raise DataError(
                f"Found clean clips of {_describe(clean.shape, clean.dtype, clean.device)}, but the distance on "
                f"'{skeleton.name}' needs floats of shape (clips, persons, frames, {joints}, axes)."
            )
        if len(orders) > MAX_ORDERS:
            raise UsageError(f"Found {len(orders)} order weights, but the distance has orders 0 to {MAX_ORDERS - 1}.")
        if not all(0 <= weight < math.inf for weight in (*orders, bones)):
            raise UsageError(f"Found orders={tuple(orders)} and bones={bones}, but weights must be finite and ≥ 0.")
        if clean.requires_grad and torch.is_grad_enabled():
            raise UsageError("The distance has no gradient with respect to the clean clips. Pass clean.detach().")

        self._form = (clean.shape, clean.dtype, clean.device)
        weights = [float(weight) for weight in orders[: clean.shape[2]]] or [0.0]
        while len(weights) > 1 and not weights[-1]:
            weights.pop()
        self._evaluate = _prepare(clean.detach(), skeleton, tuple(weights), float(bones) if joints > 1 else 0.0)

    def __call__(self, moved: Tensor) -> Tensor:
        """The distance (clips,), differentiable once with respect to `moved`."""
        return _Differentiable.apply(moved, self)

    def value_and_gradient(self, moved: Tensor) -> tuple[Tensor, Tensor]:
        """The distance (clips,) and its gradient, shaped like `moved`: new tensors, with no autograd graph."""
        if (form := (moved.shape, moved.dtype, moved.device)) != self._form:
            raise DataError(
                f"Found moved clips of {_describe(*form)}, but they must match the clean ones: "
                f"{_describe(*self._form)}."
            )
        return self._evaluate(moved.detach())


def motion_distance(
    clean: Tensor, moved: Tensor, skeleton: Skeleton, *, orders: Sequence[float] = (1.0, 1.0, 1.0), bones: float = 1.0
) -> Tensor:
    """`MotionDistance` for a single use: (clips,), differentiable with respect to `moved`."""
    return MotionDistance(clean, skeleton, orders=orders, bones=bones)(moved)


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, moved: Tensor, distance: MotionDistance) -> Tensor:
        value, gradient = distance.value_and_gradient(moved)
        ctx.save_for_backward(gradient)
        return value

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        if torch.is_grad_enabled():  # once_differentiable would let the gradient pass for a constant
            raise UsageError("The distance has no second derivative. Differentiate it without create_graph=True.")
        return ctx.saved_tensors[0] * upstream.reshape(-1, 1, 1, 1, 1), None


def _describe(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> str:
    return f"shape {tuple(shape)} ({dtype}, {device})"


def _prepare(clean: Tensor, skeleton: Skeleton, orders: tuple[float, ...], bones: float) -> _Evaluate:
    """Pick the version to run. The last of `orders` is the highest that counts."""
    if not clean.numel():
        return lambda moved: (moved.new_zeros(len(moved)), torch.zeros_like(moved))
    if clean.is_cuda and clean.dtype == torch.float32 and (fused := _fused_version()):
        return fused(clean, skeleton, orders, bones)
    return _TensorDistance(clean, skeleton, orders, bones)


@cache
def _fused_version() -> Callable[..., _Evaluate] | None:
    try:
        from skelbbc.motion.distance_triton import FusedDistance
    except ImportError:
        return None
    return FusedDistance


class _TensorDistance:
    """The closed form in tensor operations, on the CPU one cache-sized chunk of clips at a time."""

    def __init__(self, clean: Tensor, skeleton: Skeleton, orders: tuple[float, ...], bones: float) -> None:
        self.dtype = torch.promote_types(clean.dtype, torch.float32)
        count = math.ceil(clean.numel() * self.dtype.itemsize / _CHUNK_BYTES) if clean.is_cpu else 1
        self.size = math.ceil(len(clean) / count)
        incidence = _incidence(skeleton, self.dtype, clean.device)
        clean = clean.to(self.dtype, memory_format=torch.contiguous_format, copy=True)
        self.chunks = [_Chunk(clips, incidence, orders, bones) for clips in self._split(clean)]

    def __call__(self, moved: Tensor) -> tuple[Tensor, Tensor]:
        dtype = moved.dtype
        if dtype != self.dtype:
            value, gradient = self(moved.to(self.dtype))
            return value.to(dtype), gradient.to(dtype)
        moved = moved.contiguous()
        gradient = torch.empty_like(moved)
        values = list(map(_Chunk.evaluate, self.chunks, self._split(moved), self._split(gradient)))
        return torch.cat(values) if len(values) > 1 else values[0], gradient

    def _split(self, clips: Tensor) -> Sequence[Tensor]:
        return clips.split(self.size) if len(clips) > self.size else [clips]


class _Chunk:
    """Some clips. Every step is a vectorised pass over long contiguous runs, in place where it can be."""

    def __init__(self, clean: Tensor, incidence: "_Incidence", orders: tuple[float, ...], bones: float) -> None:
        _, persons, frames, joints, _ = clean.shape
        self.clean, self.incidence, self.orders = clean, incidence, orders
        # As if everybody were present. The 2 is the gradient's, so the terms come out as twice their value.
        self.scale = 2 / (persons * frames * joints)
        self.bone_scale = 2 * bones / (persons * frames * max(joints - 1, 1))
        self.lengths = self._bones(clean)[1] if bones else None
        self.gaps = _Gaps.find(clean, len(orders))

    def evaluate(self, moved: Tensor, gradient: Tensor) -> Tensor:
        """Fill `gradient`, and return the value."""
        if self.gaps:
            moved = (moved.view(self.gaps.keep.dtype) & self.gaps.keep).view(moved.dtype)
        twice = self._derivative_term(moved, gradient)
        if self.lengths is not None:
            twice.add_(self._bone_term(moved, self.lengths, gradient), alpha=self.bone_scale)
        if self.gaps:
            gradient.mul_(self.gaps.factor.view(-1, 1, 1, 1, 1))
            twice.mul_(self.gaps.factor)
        return twice.mul_(0.5)

    def _derivative_term(self, moved: Tensor, gradient: Tensor) -> Tensor:
        """Write Σ_k w_k D_kᵀ(mask_k ⊙ D_k δ), by Horner's rule, and return its product with δ: twice the value."""
        delta = moved - self.clean  # first, so that the distance from the origin costs no precision
        terms = [delta]
        for _ in self.orders[1:]:
            terms.append(terms[-1].diff(dim=2))
        terms[0] = torch.mul(delta, self.scale * self.orders[0], out=gradient)
        for order, weight in enumerate(self.orders[1:], 1):
            if weight != 1:
                terms[order].mul_(weight)
            if self.gaps:
                terms[order].mul_(self.gaps.masks[order - 1])
        while len(terms) > 1:
            higher = terms.pop()
            scale = self.scale if len(terms) == 1 else 1
            terms[-1].narrow(2, 1, higher.shape[2]).add_(higher, alpha=scale)
            terms[-1].narrow(2, 0, higher.shape[2]).sub_(higher, alpha=scale)
        return delta.mul_(gradient).sum((1, 2, 3, 4)).relu_()  # rounding could leave it just below zero

    def _bone_term(self, moved: Tensor, clean_lengths: Tensor, gradient: Tensor) -> Tensor:
        """Add the bones' part to `gradient`, and return Σ (change of length)²."""
        vectors, lengths = self._bones(moved)
        stretch = lengths - clean_lengths
        vectors.mul_(torch.div(stretch, lengths, out=lengths))
        pull = self.incidence.to_joints(vectors.view(len(vectors), -1))
        gradient.add_(_transpose(pull, moved.shape[3] * moved.shape[4], moved.shape), alpha=self.bone_scale)
        return stretch.mul_(stretch).sum(0).view(len(moved), -1).sum(1)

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
    masks: list[Tensor]  # for each order from 1, the differences that span no gap
    factor: Tensor  # (clips,) the number of poses over the number of present ones

    @classmethod
    def find(cls, clean: Tensor, orders: int) -> "_Gaps | None":
        """None if nobody is ever absent. Off the CPU, asking that would make the host wait."""
        if clean.is_cpu and clean[..., -1, -1].all():  # one coordinate usually settles it
            return None
        present = presence(clean)
        if clean.is_cpu and present.all():
            return None
        return cls(
            keep=present.to(_INTEGERS[clean.dtype]).neg_()[..., None, None],
            masks=[unbroken(present, order).to(clean.dtype)[..., None, None] for order in range(1, orders)],
            factor=present[0].numel() / present.sum((1, 2), dtype=clean.dtype).clamp_(min=1),
        )


class _Incidence:
    """Products with the sparse matrix (bones, joints) that has 1 at each bone's child and −1 at its parent."""

    def __init__(self, skeleton: Skeleton, dtype: torch.dtype, device: torch.device) -> None:
        children, parents = torch.eye(len(skeleton.joints), dtype=dtype, device="cpu")[skeleton.bones]
        self.to_bones = _sparse_product(children - parents, device)
        self.to_joints = _sparse_product((children - parents).T, device)
        self.tiny = torch.tensor(torch.finfo(dtype).tiny, dtype=dtype, device=device)


_incidence = lru_cache(maxsize=64)(_Incidence)


def _sparse_product(matrix: Tensor, device: torch.device) -> Callable[[Tensor], Tensor]:
    """`matrix @ rows` as weighted sums of rows: deterministic, and faster than the dense and the CSR product."""
    used = matrix != 0
    counts = used.sum(1)
    columns, starts, weights = (
        tensor.contiguous().to(device) for tensor in (used.nonzero()[:, 1], counts.cumsum(0) - counts, matrix[used])
    )
    return lambda rows: embedding_bag(columns, rows, starts, mode="sum", per_sample_weights=weights)


def _transpose(tensor: Tensor, rows: int, shape: Sequence[int]) -> Tensor:
    """Read a contiguous tensor as a matrix of `rows` rows, and give the transpose, contiguous, in `shape`."""
    if not tensor.is_cpu:
        return tensor.view(rows, -1).T.contiguous().view(shape)
    # Shuffling the channels of one channels-last pixel is a transposition. It reaches torch's SIMD routine for that,
    # which is several times faster than a strided copy.
    size = tensor.numel()
    return torch.channel_shuffle(tensor.as_strided((1, size, 1, 1), (size, 1, size, size)), rows).view(shape)
