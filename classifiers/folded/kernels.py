"""Compiling `kernels.cpp` for this processor, and calling it on float32 tensors. Nothing here has a gradient."""

import ctypes
import os
import platform
import shlex
import shutil
import struct
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from skelbbc.core.errors import reason
from skelbbc.core.files import atomic, digest
from skelbbc.core.machine import cache_home, features
from skelbbc.core.progress import log

SOURCE = Path(__file__).with_suffix(".cpp")
_MOST_TAPS, _LONGEST_WINDOW = 16, 64

_ROUNDED_DEPTH = 12  # rounding the operands of a shorter sum costs more than it saves
_FLAGS = "-std=c++17 -O2 -fno-strict-aliasing -ffp-contract=fast -fno-exceptions -fopenmp -shared -fPIC"
_INSTRUCTIONS = {"AVX2": "-mavx2 -mfma", "AVX512": "-mavx512f -mavx512vl -mavx512dq -mavx512bw -mfma"}
_ABSENT = 0, 0, 0, 0
_rounded = ContextVar("rounded", default=False)


@cache
def library() -> ctypes.CDLL | None:
    """The compiled kernels, or `None` without a C++ compiler that has OpenMP. They are kept in `cache_home`."""
    flags = f"{_FLAGS} {_INSTRUCTIONS.get(torch.backends.cpu.get_cpu_capability(), '')}".split()
    flags += ["-mavx512bf16"] * ("-mavx512f" in flags and "avx512_bf16" in features())
    key = digest([SOURCE.read_text(), flags, platform.system(), platform.machine(), platform.libc_ver()])
    kept = cache_home() / "kernels" / f"{key}.so"
    with suppress(OSError):
        return ctypes.CDLL(str(kept))
    try:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            built = Path(folder) / kept.name
            compiler = shlex.split(os.environ.get("CXX") or "c++")
            if shutil.which(compiler[0]):
                log.info("Compiling the fast path's CPU kernels, once for this machine. --no-compile skips this.")
            subprocess.run([*compiler, *flags, SOURCE, "-o", built], check=True, capture_output=True)
            with suppress(OSError), atomic(kept) as partial:
                shutil.copy(built, partial)
            return ctypes.CDLL(str(built))
    except (OSError, subprocess.CalledProcessError) as error:
        log.debug("The fast path runs without its CPU kernels, which need a C++ compiler (%s).", reason(error))
        return None


def can_round() -> bool:
    """Whether the kernels can multiply in bfloat16 on this processor."""
    return (built := library()) is not None and bool(built.rounds())


@contextmanager
def rounding(on: bool) -> Iterator[None]:
    """Within the block, products multiply in bfloat16 if they can. Their sums and all tensors stay in float32."""
    token = _rounded.set(on)
    try:
        yield
    finally:
        _rounded.reset(token)


def is_rounding() -> bool:
    return _rounded.get()


class Window(NamedTuple):
    """A convolution in time, with zeros at both ends of `frames`. `gap` is its dilation."""

    frames: int
    taps: int
    stride: int = 1
    gap: int = 1

    @property
    def kept(self) -> int:
        return -(-self.frames // self.stride)

    @property
    def is_short(self) -> bool:
        """Enough for the kernels."""
        return self.taps <= _MOST_TAPS and (self.taps - 1) * self.gap < _LONGEST_WINDOW


class Graphs:
    """The entries that are not zero of `dense` (graphs, targets, sources), listed by target."""

    def __init__(self, dense: Tensor) -> None:
        _require(dense.ndim == 3 and dense.shape[1] == dense.shape[2] and len(dense) <= _MOST_TAPS, dense)
        rows = dense.detach().transpose(0, 1).flatten(0, 1).cpu()
        self.count, self.nodes = dense.shape[:2]
        self.starts = torch.nn.functional.pad((rows != 0).sum(1).cumsum(0), (1, 0)).int()
        self.sources, self.weights = rows.nonzero()[:, 1].int().contiguous(), rows[rows != 0].float()


def _call(name: str, *numbers: int) -> None:
    if getattr(library(), name)(struct.pack(f"{len(numbers)}q", *numbers)):
        raise MemoryError


def _address(tensor: Tensor) -> int:
    if tensor.dtype is not torch.float32 or not tensor.is_cpu:
        raise TypeError(f"The kernels take float32 on the CPU, not {tensor.dtype} on {tensor.device}.")
    return tensor.data_ptr()


def _matrices(tensor: Tensor | None) -> tuple[int, ...]:
    if tensor is None:
        return _ABSENT
    strides = tensor.stride()
    return (_address(tensor), *strides) if len(strides) == 3 else (_address(tensor), 0, *strides)


def _by_rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(-1) == 1 else tensor.clone(memory_format=torch.contiguous_format)


def _by_rows_or_columns(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(-2) == 1 else _by_rows(tensor)


def _require(fits: bool, *tensors: Tensor | None) -> None:
    """The kernels trust their sizes, so a wrong one would read other memory."""
    if not fits:
        raise RuntimeError(f"These shapes do not fit: {[tuple(each.shape) for each in tensors if each is not None]}.")


def product(
    a: Tensor,
    b: Tensor,
    table: Tensor | None = None,
    plus: Tensor | None = None,
    relu: bool = False,
    *,
    gate: Tensor | None = None,
    out: Tensor | None = None,
    window: Window | None = None,
    transposed: bool = False,
    graphs: Graphs | None = None,
) -> Tensor:
    """As `products.product`. `out` may be some columns of a wider tensor, and shares memory with no other but `plus`,
    which it may be. Where `gate` is not positive the result is zero, as the gradient before a ReLU that gave it.

    With a `window` it is a convolution: `a` is (persons·frames, rows, in) and `b` is (taps·in, out). `transposed` makes
    it go from the kept frames to all, as the input gradient does. With `graphs` it is a graph convolution: `a` is
    (poses·nodes, in) and `b` is (graphs·in, out).
    """
    rows, depth = a.shape[-2:]
    batch, columns, time = a.shape[:-2] or b.shape[:-2], b.shape[-1], (1, 1, 1, 1, 1, 0)
    if window is not None:
        given, made = (window.kept, window.frames) if transposed else (window.frames, window.kept)
        _require(a.ndim == 3 and b.ndim == 2 and len(a) % given == 0 and window.is_short, a, b)
        batch, time = torch.Size([len(a) // given * made]), (window.taps, given, made, *window[2:], transposed)
    listed: tuple[int, ...] = _ABSENT
    if graphs is not None:
        _require(a.ndim == b.ndim == 2 and rows % graphs.nodes == 0, a, b)
        listed = graphs.starts.data_ptr(), graphs.sources.data_ptr(), graphs.weights.data_ptr(), graphs.nodes
        time = graphs.count, *time[1:]
    shape = (*batch, rows, columns)
    out = a.new_empty(shape) if out is None else out
    fits = b.shape[-2] == time[0] * depth > 0 and b.shape[:-2] in ((), batch) and len(shape) <= 3
    fits &= (plus is None or plus.shape == shape) and (gate is None or gate.shape == shape)
    _require(fits and out.shape == shape and (columns == 1 or out.stride(-1) == 1), a, b, plus, gate)
    repeated: tuple[int, ...] = _ABSENT
    if table is not None:
        table = _by_rows(table if table.ndim == 2 else table[None])
        _require(len(table) > 0 and table.shape[1] in (1, columns), b, table)
        repeated = _address(table), len(table), table.stride(0), table.shape[1] > 1
    a, b = _by_rows_or_columns(a) if window is graphs is None else _by_rows(a), _by_rows_or_columns(b)
    plus, gate = None if plus is None else _by_rows(plus), None if gate is None else _by_rows(gate)
    sizes = batch.numel(), rows, depth, columns, relu, _rounded.get() and depth >= _ROUNDED_DEPTH
    tensors = *_matrices(out), *_matrices(a), *_matrices(b), *repeated, *_matrices(plus), *_matrices(gate)
    _call("product", *tensors, *sizes, torch.get_num_threads(), *time, *listed)
    return out


def pool(
    out: Tensor,
    inputs: Tensor,
    scale: Tensor,
    shift: Tensor,
    window: Window,
    plus: Tensor | None = None,
    relu: bool = False,
    *,
    gradient: Tensor | None = None,
) -> None:
    """Write to `out` the maximum of `inputs` over three frames, scaled and shifted. Both are (persons·frames, rows,
    channels). With `gradient`, `out` is the gradient of that result, and that before the ReLU which gave `inputs` is
    added there."""
    (poses, rows, columns), tensors = inputs.shape, (out, inputs, plus, gradient)
    persons, fits = poses // window.frames, all(each is None or each.stride(-1) == 1 for each in tensors)
    fits &= out.shape == (persons * window.kept, rows, columns) and scale.shape == shift.shape == (columns,)
    fits &= (plus is None or plus.shape == out.shape) and (gradient is None or gradient.shape == inputs.shape)
    _require(fits, *tensors)
    pointers = (number for each in tensors for number in _matrices(each))
    sizes = persons, window.frames, window.kept, window.stride, rows, columns, relu, torch.get_num_threads()
    _call("pool", *pointers, _address(scale), _address(shift), *sizes)


def channel_product(a: Tensor, b: Tensor, out: Tensor, shift: Tensor | None = None, plus: Tensor | None = None) -> None:
    """Write to `out` a product for each channel: of (parts, batch, rows, depth, channels) and (parts, batch, depth,
    columns, channels). With `shift` and `plus`, `out` has one part: the ReLU of the sum of the products and those two.
    """
    (parts, batch, rows, depth, channels), columns, summed = a.shape, b.shape[3], plus is not None
    fits = b.shape == (parts, batch, depth, columns, channels) and (shift is not None) == summed
    fits &= out.shape == (1 if summed else parts, batch, rows, columns, channels)
    fits &= plus is None or shift is None or (plus.shape == out.shape and shift.shape == (channels,))
    _require(fits and all(each is None or each.stride(-1) == 1 for each in (out, a, b, plus, shift)), out, a, b, plus)
    pointers = ((0,) * 5 if each is None else (_address(each), *each.stride()[:4]) for each in (out, a, b, plus))
    sizes = parts, batch, rows, depth, columns, channels, summed, _rounded.get(), torch.get_num_threads()
    _call("channel_product", *chain(*pointers), 0 if shift is None else _address(shift), *sizes)
