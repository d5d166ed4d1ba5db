"""Products with their bias, shortcut and ReLU, by the routine that is fastest on this machine.

`torch` is the BLAS that torch was built with. `onednn` runs a product as a 1×1 convolution, which some processors do
twice as fast. `kernels` are those of `kernels.cpp`. The last two serve only float32 on a CPU, and only within `run_by`.
"""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Literal, Protocol

import torch
from torch import Tensor

from skelbbc.classifiers.folded import kernels
from skelbbc.classifiers.folded.kernels import Window

Routine = Literal["torch", "onednn", "kernels"]
Body = Callable[[Tensor], Tensor]

_SHORTEST = 4
_routine: ContextVar[Routine] = ContextVar("routine", default="torch")


class Context(Protocol):
    """What autograd gives to a function's `forward` and `backward`."""

    needs_input_grad: tuple[bool, ...]
    saved_tensors: tuple[Tensor, ...]
    body: Body
    rounded: bool
    window: Window
    by_rows: tuple[bool, bool]

    def save_for_backward(self, *tensors: Tensor | None) -> None: ...


def routine() -> Routine:
    return "torch" if torch.compiler.is_compiling() else _routine.get()


def run_by(chosen: Routine, body: Body, inputs: Tensor, rounded: bool = False) -> Tensor:
    """`body(inputs)`, with its products by that routine. With `rounded` the kernels multiply in bfloat16."""
    if chosen == routine() == "torch":  # torch.compile cannot trace a context variable
        return body(inputs)
    token = _routine.set(chosen)
    try:
        differentiated = chosen == "kernels" and inputs.requires_grad and torch.is_grad_enabled()
        with kernels.rounding(rounded):
            return _FirstOrder.apply(inputs, body) if differentiated else body(inputs)
    finally:
        _routine.reset(token)


class _FirstOrder(torch.autograd.Function):
    """The kernels give only first derivatives. For `create_graph`, the body runs again without them."""

    @staticmethod
    def forward(ctx: Context, inputs: Tensor, body: Body) -> Tensor:
        with torch.enable_grad():
            outputs = body(leaf := inputs.detach().requires_grad_())
        ctx.body, ctx.rounded = body, kernels.is_rounding()
        ctx.save_for_backward(inputs, leaf, outputs)
        return outputs.detach()

    @staticmethod
    def backward(ctx: Context, gradient: Tensor) -> tuple[Tensor, None]:
        inputs, leaf, outputs = ctx.saved_tensors
        if again := torch.is_grad_enabled():
            leaf, outputs = inputs, run_by("torch", ctx.body, inputs)
        with kernels.rounding(ctx.rounded):
            return torch.autograd.grad(outputs, leaf, gradient, retain_graph=True, create_graph=again)[0], None


def before_relu(gradient: Tensor, outputs: Tensor | None) -> Tensor:
    """The gradient before a ReLU that gave `outputs`, if there was one."""
    return gradient if outputs is None else torch.ops.aten.threshold_backward(gradient, outputs, 0)


def product(
    a: Tensor, b: Tensor, table: Tensor | None = None, plus: Tensor | None = None, relu: bool = False
) -> Tensor:
    """`a @ b + table + plus`, and then perhaps a ReLU.

    Args:
        a, b: Two matrices, or two batches of them.
        table: A constant: a bias, or rows that repeat down the result. One column stands for all.
        plus: Of the result's shape.
        relu: Whether the ReLU follows.
    """
    chosen = routine()
    if chosen == "kernels":
        return _Product.apply(a, b, table, plus, relu)
    if chosen == "onednn" and a.ndim == 2 and a.is_contiguous() and not b.requires_grad:
        image = a.view(1, len(a), 1, -1).permute(0, 3, 1, 2)
        mapped = torch.conv2d(image, b.T[..., None, None], dilation=2)  # without a dilation, torch may call the BLAS
        outputs = mapped.permute(0, 2, 3, 1).reshape(len(a), -1)
        if table is not None:
            outputs = (outputs.view(-1, len(torch.atleast_2d(table)), b.shape[1]) + table).view_as(outputs)
        outputs = outputs if plus is None else outputs + plus
        return outputs.relu() if relu else outputs
    if table is None:
        outputs = a @ b if plus is None else (torch.addmm if a.ndim == 2 else torch.baddbmm)(plus, a, b)
    elif plus is None and table.ndim == 1 and a.ndim == 2:
        outputs = torch.addmm(table, a, b)
    elif a.ndim == 2:  # a new tensor holds what is added, and the product goes into it
        tiled = table if table.ndim == 1 else table.expand(-1, b.shape[1]).repeat(len(a) // len(table), 1)
        outputs = (tiled if plus is None else plus + tiled).addmm_(a, b)
    else:
        tiled = torch.atleast_2d(table)
        tiled = tiled.repeat(a.shape[:2].numel() // len(tiled), 1).unflatten(0, a.shape[:2])
        outputs = torch.baddbmm(tiled if plus is None else plus + tiled, a, b)
    return outputs.relu_() if relu else outputs


def _by_rows(operand: Tensor) -> bool:
    """A gradient is laid out as its operand is, so that no copy follows; but no row is shorter than a register."""
    rows, columns = operand.shape[-2:]
    return columns >= _SHORTEST if min(rows, columns) < _SHORTEST else operand.stride(-1) == 1


def _laid_out(by_rows: bool, a: Tensor, b: Tensor) -> Tensor:
    return kernels.product(a, b) if by_rows else kernels.product(b.mT, a.mT).mT


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, a: Tensor, b: Tensor, table: Tensor | None, plus: Tensor | None, relu: bool) -> Tensor:
        outputs, (of_a, of_b, *_) = kernels.product(a, b, table, plus, relu), ctx.needs_input_grad
        ctx.by_rows = _by_rows(a), _by_rows(b)
        ctx.save_for_backward(a if of_b else None, b if of_a else None, outputs if relu else None)
        return outputs

    @staticmethod
    def backward(ctx: Context, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (a, b, outputs), (of_a, of_b, _, of_plus, _) = ctx.saved_tensors, ctx.needs_input_grad
        gradient = before_relu(gradient, outputs)
        return (
            _laid_out(ctx.by_rows[0], gradient, b.mT) if of_a else None,
            _laid_out(ctx.by_rows[1], a.mT, gradient) if of_b else None,
            None,
            gradient if of_plus else None,
            None,
        )


def mixed_by_channel(values: Tensor, graphs: Tensor, shift: Tensor, plus: Tensor) -> Tensor:
    """By the kernels, as `kernels.channel_product` sums them."""
    return _MixedByChannel.apply(values, graphs, shift, plus)


class _MixedByChannel(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, values: Tensor, graphs: Tensor, shift: Tensor, plus: Tensor) -> Tensor:
        outputs = plus.new_empty(plus.shape)
        kernels.channel_product(values, graphs, outputs[None], shift, plus[None])
        ctx.save_for_backward(values, graphs, outputs)
        return outputs

    @staticmethod
    def backward(ctx: Context, gradient: Tensor) -> tuple[Tensor, Tensor, None, Tensor]:
        values, graphs, outputs = ctx.saved_tensors
        gradient = before_relu(gradient, outputs).contiguous()
        each, of_values, of_graphs = gradient.expand_as(values), torch.empty_like(values), torch.empty_like(graphs)
        kernels.channel_product(each, graphs.transpose(2, 3), of_values)
        kernels.channel_product(values.transpose(2, 3), each, of_graphs)
        return of_values, of_graphs, None, gradient


def convolved(
    poses: Tensor, taps: Tensor, bias: Tensor, window: Window, plus: Tensor | None = None, relu: bool = False
) -> Tensor:
    """A convolution in time of (persons·frames, rows, channels) with `taps` (out, taps, 1, in); then as `product`."""
    if routine() == "kernels" and window.is_short:
        return _Convolved.apply(poses, taps, bias, window, plus, relu)
    if window.taps == 1:  # oneDNN's gradient of a narrow, strided 1×1 convolution corrupts memory
        kept = poses.unflatten(0, (-1, window.frames))[:, :: window.stride].flatten(0, 2)
        outputs = product(kept, taps.flatten(1).T, bias, None if plus is None else plus.flatten(0, 1), relu)
        return outputs.unflatten(0, (-1, poses.shape[1]))
    image = poses.unflatten(0, (-1, window.frames)).contiguous().permute(0, 3, 1, 2)
    padding = window.gap * (window.taps // 2), 0
    outputs = torch.conv2d(image, taps.permute(0, 3, 1, 2), bias, (window.stride, 1), padding, (window.gap, 1))
    if plus is not None:
        outputs += plus.unflatten(0, (-1, window.kept)).permute(0, 3, 1, 2)
    return (outputs.relu_() if relu else outputs).permute(0, 2, 3, 1).flatten(0, 1)


def convolution_gradient(
    gradient: Tensor, taps: Tensor, window: Window, gate: Tensor | None = None, out: Tensor | None = None
) -> Tensor:
    """Of the poses that `convolved` took, by the kernels."""
    matrices = taps.transpose(0, 1).reshape(-1, taps.shape[-1])
    return kernels.product(gradient, matrices, gate=gate, out=out, window=window, transposed=True)


class _Convolved(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Context, poses: Tensor, taps: Tensor, bias: Tensor, window: Window, plus: Tensor | None, relu: bool
    ) -> Tensor:
        outputs, ctx.window = kernels.product(poses, taps.flatten(1).T, bias, plus, relu, window=window), window
        ctx.save_for_backward(taps, outputs if relu else None)
        return outputs

    @staticmethod
    def backward(ctx: Context, gradient: Tensor) -> tuple[Tensor | None, ...]:
        taps, outputs = ctx.saved_tensors
        gradient = before_relu(gradient, outputs)
        of_plus = gradient if ctx.needs_input_grad[4] else None
        return convolution_gradient(gradient, taps, ctx.window), None, None, None, of_plus, None
