"""Layers with their BatchNorm merged in. They work on channels-last matrices (rows, channels), on which a 1×1
convolution is one product. Results stay matrices until their ReLU, as autograd copies views that change in place."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeVar, cast

import torch
from torch import Tensor, nn

from skelbbc.classifiers import layers
from skelbbc.classifiers.folded import kernels
from skelbbc.classifiers.folded.kernels import Window
from skelbbc.classifiers.folded.products import Context, before_relu, convolution_gradient, convolved, product, routine

M = TypeVar("M", bound=nn.Module)

Affine = tuple[Tensor, Tensor]  # a weight and a bias, in float64


def scale_and_shift(norm: Any) -> Affine:
    scale = norm.weight.double() / (norm.running_var.double() + norm.eps).sqrt()
    return scale, norm.bias.double() - scale * norm.running_mean.double()


def merged(convolution: Any, norm: Any = None) -> Affine:
    """Of the convolution followed by the BatchNorm."""
    weight = convolution.weight.double()
    bias = weight.new_zeros(len(weight)) if convolution.bias is None else convolution.bias.double()
    if norm is None:
        return weight, bias
    scale, shift = scale_and_shift(norm)
    return weight * scale.view(-1, *[1] * (weight.ndim - 1)), scale * bias + shift


def stacked(parts: list[Affine]) -> Affine:
    """Several maps of one input, as one."""
    weights, biases = zip(*parts, strict=True)
    return torch.cat(weights), torch.cat(biases)


class Constants(nn.Module):
    """Holds tensors that follow the module's device and type."""

    def __init__(self, **tensors: Tensor) -> None:
        super().__init__()
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor.detach().contiguous(), persistent=False)

    def __getattr__(self, name: str) -> Any:
        return super().__getattr__(name)


class Layers(nn.ModuleList, Generic[M]):
    """A `ModuleList` that tells a type checker what it holds."""

    if TYPE_CHECKING:

        def __iter__(self) -> Iterator[M]: ...


class Map(Constants):
    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        super().__init__(weight=weight.flatten(1).T, bias=bias)

    def forward(self, rows: Tensor, plus: Tensor | None = None, relu: bool = False) -> Tensor:
        return product(rows, self.weight, self.bias, plus, relu)


def every(rows: Tensor, stride: int, frames: int, joints: int) -> Tensor:
    """The rows of every `stride`-th frame."""
    return rows if stride == 1 else rows.view(-1, frames, joints, rows.shape[1])[:, ::stride].flatten(0, 2)


class Skip(nn.Module):
    """From `layers.skip_connection`."""

    def __init__(self, plain: nn.Module) -> None:
        super().__init__()
        self.map, self.stride = plain, 1
        if not isinstance(plain, nn.Identity):
            convolution = cast(layers.TemporalConvolution, plain)
            self.map, self.stride = Map(*merged(convolution.conv, convolution.bn)), convolution.conv.stride[0]

    def forward(self, rows: Tensor, frames: int, joints: int) -> Tensor:
        return self.map(every(rows, self.stride, frames, joints))


class TemporalUnit(Constants):
    """From `layers.TemporalUnit`. The branches' first maps are one."""

    def __init__(self, plain: layers.TemporalUnit) -> None:
        *dilated, pooled, direct = (list(branch.children()) for branch in plain.branches)
        scale, shift = scale_and_shift(pooled[4])  # a scale may be negative, so it stays behind the maximum
        super().__init__(scale=scale, shift=shift)
        self.stride, self.width = plain.stride, len(scale)
        self.first = Map(*stacked([merged(*branch[:2]) for branch in (*dilated, pooled)]))
        self.direct = Map(*merged(*direct))
        self.taps: Layers[Constants] = Layers()
        for branch in dilated:
            weight, bias = merged(branch[3].conv, branch[3].bn)
            self.taps.append(Constants(weight=weight.permute(0, 2, 3, 1), bias=bias))

    def windows(self, frames: int) -> list[Window]:
        """Of the dilated branches."""
        return [Window(frames, taps.weight.shape[1], self.stride, gap) for gap, taps in enumerate(self.taps, 1)]

    def forward(self, rows: Tensor, frames: int, joints: int, plus: Tensor | None = None, relu: bool = False) -> Tensor:
        """`plus` is added to the branches' outputs, before the ReLU if there is one."""
        if routine() == "kernels":
            return _Branches.apply(rows, plus, relu, self, frames, joints)
        narrow = self.first(rows, relu=True).view(-1, joints, (len(self.taps) + 1) * self.width)
        *dilated, pooled = narrow.split(self.width, 2)
        parts = [
            convolved(part, taps.weight, taps.bias, window).flatten(0, 1)
            for part, taps, window in zip(dilated, self.taps, self.windows(frames), strict=True)
        ]
        image = pooled.unflatten(0, (-1, frames)).contiguous().permute(0, 3, 1, 2)
        highest = nn.functional.max_pool2d(image, (3, 1), (self.stride, 1), (1, 0)).permute(0, 2, 3, 1).flatten(0, 2)
        direct = self.direct(every(rows, self.stride, frames, joints))
        outputs = torch.cat([*parts, torch.addcmul(self.shift, highest, self.scale), direct], 1)
        outputs = outputs if plus is None else outputs.add_(plus)
        return outputs.relu_() if relu else outputs


class _BranchesContext(Context, Protocol):
    unit: TemporalUnit


class _Branches(torch.autograd.Function):
    """A `TemporalUnit` by the kernels. Each branch reads and writes its own columns, so nothing is copied."""

    @staticmethod
    def forward(
        ctx: _BranchesContext,
        rows: Tensor,
        plus: Tensor | None,
        relu: bool,
        unit: TemporalUnit,
        frames: int,
        joints: int,
    ) -> Tensor:
        poses, count, every_kept = (
            rows.reshape(-1, joints, rows.shape[1]),
            len(unit.taps) + 2,
            Window(frames, 1, unit.stride),
        )
        narrow = kernels.product(rows, unit.first.weight, unit.first.bias, relu=True).view(len(poses), joints, -1)
        outputs = rows.new_empty(len(rows) // frames * every_kept.kept, count * unit.width)

        def columns(matrix: Tensor) -> tuple[Tensor, ...]:
            return matrix.unflatten(0, (-1, joints)).chunk(count, 2)

        ins, outs, added = (
            narrow.split(unit.width, 2),
            columns(outputs),
            [None] * count if plus is None else columns(plus),
        )
        for n, (taps, window) in enumerate(zip(unit.taps, unit.windows(frames), strict=True)):
            kernels.product(ins[n], taps.weight.flatten(1).T, taps.bias, added[n], relu, out=outs[n], window=window)
        kernels.pool(outs[-2], ins[-1], unit.scale, unit.shift, every_kept, added[-2], relu)
        kernels.product(poses, unit.direct.weight, unit.direct.bias, added[-1], relu, out=outs[-1], window=every_kept)
        ctx.unit, ctx.window = unit, every_kept
        ctx.save_for_backward(narrow, outputs if relu else None)
        return outputs

    @staticmethod
    def backward(ctx: _BranchesContext, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (narrow, outputs), unit, every_kept = ctx.saved_tensors, ctx.unit, ctx.window
        gradient = before_relu(gradient, outputs).contiguous()
        outs, inner = (
            gradient.view(-1, narrow.shape[1], gradient.shape[1]).split(unit.width, 2),
            torch.zeros_like(narrow),
        )
        ins = inner.split(unit.width, 2)
        for n, (taps, window) in enumerate(zip(unit.taps, unit.windows(every_kept.frames), strict=True)):
            convolution_gradient(outs[n], taps.weight, window, out=ins[n])
        kernels.pool(outs[-2], narrow[..., -unit.width :], unit.scale, unit.shift, every_kept, gradient=ins[-1])
        direct = kernels.product(outs[-1], unit.direct.weight.T, window=every_kept, transposed=True).flatten(0, 1)
        of_rows = kernels.product(before_relu(inner, narrow).flatten(0, 1), unit.first.weight.T, plus=direct)
        return of_rows, gradient if ctx.needs_input_grad[1] else None, None, None, None, None
