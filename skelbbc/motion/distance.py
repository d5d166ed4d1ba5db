"""The distance between motions: changes of bone length and of time derivatives, with its gradient in closed form."""

import math
from collections.abc import Callable, Sequence
from functools import cache, cached_property
from typing import TYPE_CHECKING, Protocol

import torch
from torch import Tensor

from skelbbc.core.errors import DataError, UsageError, reason
from skelbbc.core.progress import log
from skelbbc.motion.distance_tensors import TensorDistance
from skelbbc.motion.skeleton import Skeleton

if TYPE_CHECKING:
    from skelbbc.motion.distance_triton import FusedDistance

MAX_ORDERS = 4

_Evaluate = Callable[[Tensor], tuple[Tensor, Tensor]]


class MotionDistance:
    """The distance of Wang and Diao's BBC from fixed clean clips to moved copies of them.

    For a clip with T present person-frames, B bones and J joints, and δ = moved − clean, it is

        bones / (T·B) · Σ (change of bone length)²  +  1 / (T·J) · Σ_k orders[k] · Σ ‖k-th time difference of δ‖²

    Make one for the clean clips, and call it at every step. Where a person is absent in `clean`, `moved` is ignored and
    has gradient zero, and no time difference spans such a gap.

    Args:
        clean: The clips `(clips, persons, frames, joints, axes)`. They are copied.
        skeleton: The clips' skeleton.
        orders: Up to four weights: of the change in position, velocity, acceleration and jerk.
        bones: The weight of the change in bone lengths.

    Example:
        A shift by 2 changes neither bone lengths nor velocities, so it costs 2².

        >>> stick = skelbbc.motion.Skeleton("stick", ("top", "end"), parents=(-1, 0), center=0)
        >>> clean = torch.tensor([[0.0, 1.0], [0.0, 0.0]]).repeat(1, 1, 4, 1, 1)  # one clip of four frames
        >>> value, gradient = MotionDistance(clean, stick).value_and_gradient(clean + torch.tensor([2.0, 0.0]))
        >>> value, gradient.shape == clean.shape
        (tensor([4.]), True)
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
    """Compute `MotionDistance` once. For many calls on the same clean clips, that class is faster.

    Args:
        clean: The clips `(clips, persons, frames, joints, axes)`.
        moved: Changed copies of them, of the same shape, type and device.
        skeleton: The clips' skeleton.
        orders: Up to four weights: of the change in position, velocity, acceleration and jerk.
        bones: The weight of the change in bone lengths.

    Returns:
        One distance for each clip, differentiable with respect to `moved`.

    Example:
        Tripling a bone of length 1 costs (3 − 1)².

        >>> stick = skelbbc.motion.Skeleton("stick", ("top", "end"), parents=(-1, 0), center=0)
        >>> clean = torch.tensor([[0.0, 1.0], [0.0, 0.0]]).repeat(1, 1, 4, 1, 1)  # one clip of four frames
        >>> motion_distance(clean, 3 * clean, stick, orders=())
        tensor([4.])
    """
    return MotionDistance(clean, skeleton, orders=orders, bones=bones)(moved)


class _Context(Protocol):
    saved_tensors: tuple[Tensor, ...]

    def save_for_backward(self, *tensors: Tensor) -> None: ...


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: _Context, moved: Tensor, distance: MotionDistance) -> Tensor:
        value, gradient = distance.value_and_gradient(moved)
        ctx.save_for_backward(gradient)
        return value

    @staticmethod
    def backward(ctx: _Context, upstream: Tensor) -> tuple[Tensor, None]:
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
        return _Kernel(fused(clean, skeleton, orders, bones), skeleton, orders, bones)
    return TensorDistance(clean, skeleton, orders, bones)


class _Kernel:
    """The fused version, until a launch fails. Triton builds its launcher only then, with the machine's C compiler."""

    works = True  # for the whole process

    def __init__(self, fused: "FusedDistance", skeleton: Skeleton, orders: tuple[float, ...], bones: float) -> None:
        self.fused, self.settings = fused, (skeleton, orders, bones)

    @cached_property
    def tensors(self) -> TensorDistance:
        return TensorDistance(self.fused.clean, *self.settings)

    def __call__(self, moved: Tensor) -> tuple[Tensor, Tensor]:
        if _Kernel.works:
            try:
                return self.fused(moved)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                _Kernel.works = False
                log.warning(
                    "The distance runs as slower tensor operations, as Triton cannot launch its kernel (%s). "
                    "Triton needs a C compiler and Python's headers: on Debian and Ubuntu, gcc and python3-dev.",
                    reason(error),
                )
        return self.tensors(moved)


@cache
def _fused_version() -> "type[FusedDistance] | None":
    try:
        from skelbbc.motion.distance_triton import FusedDistance
    except ImportError:
        return None
    return FusedDistance
