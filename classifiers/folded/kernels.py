"""Compiling `kernels.cpp` for this processor, and calling it on float32 tensors. Nothing here has a gradient."""

import ctypes
import os
import platform
import shlex
import shutil
import struct
import subprocess
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from skelbbc.core.errors import reason
from skelbbc.core.files import atomic, digest
from skelbbc.core.machine import cache_home
from skelbbc.core.progress import log

SOURCE = Path(__file__).with_suffix(".cpp")
MOST_TAPS = 16

_FLAGS = "-std=c++17 -O2 -ffp-contract=fast -fno-exceptions -fopenmp -shared -fPIC"
_INSTRUCTIONS = {"AVX2": "-mavx2 -mfma", "AVX512": "-mavx512f -mavx512vl -mavx512dq -mavx512bw -mfma"}
_ABSENT = 0, 0, 0, 0


@cache
def library() -> ctypes.CDLL | None:
    """The compiled kernels, or `None` without a C++ compiler that has OpenMP. They are kept in `cache_home`."""
    flags = f"{_FLAGS} {_INSTRUCTIONS.get(torch.backends.cpu.get_cpu_capability(), '')}".split()
    key = digest([SOURCE.read_text(), flags, platform.system(), platform.machine(), platform.libc_ver()])
    kept = cache_home() / "kernels" / f"{key}.so"
    with suppress(OSError):
        return ctypes.CDLL(str(kept))
    try:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            built = Path(folder) / kept.name
            compiler = shlex.split(os.environ.get("CXX") or "c++")
            subprocess.run([*compiler, *flags, SOURCE, "-o", built], check=True, capture_output=True)
            with suppress(OSError), atomic(kept) as partial:
                shutil.copy(built, partial)
            return ctypes.CDLL(str(built))
    except (OSError, subprocess.CalledProcessError) as error:
        log.debug("The fast path runs without its CPU kernels, which need a C++ compiler (%s).", reason(error))
        return None


class Window(NamedTuple):
    """A convolution in time, with zeros at both ends of `frames`. `gap` is its dilation."""

    frames: int
    taps: int
    stride: int = 1
    gap: int = 1

    @property
    def kept(self) -> int:
        return -(-self.frames // self.stride)


def _call(name: str, *numbers: int) -> None:
    if getattr(library(), name)(struct.pack(f"{len(numbers)}q", *numbers)):
        raise MemoryError


def _matrices(tensor: Tensor | None) -> tuple[int, ...]:
    if tensor is None:
        return _ABSENT
    if tensor.dtype is not torch.float32 or not tensor.is_cpu:
        raise TypeError(f"The kernels take float32 on the CPU, not {tensor.dtype} on {tensor.device}.")
    strides = tensor.stride()
    return (tensor.data_ptr(), *strides) if len(strides) == 3 else (tensor.data_ptr(), 0, *strides)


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
    out: Tensor | None = None,
    window: Window | None = None,
    transposed: bool = False,
) -> Tensor:
    """As `products.product`. `out` may be some columns of a wider tensor, but shares no memory with the others.

    With a `window` it is a convolution: `a` is (persons·frames, rows, in) and `b` is (taps·in, out). `transposed` makes
    it go from the kept frames to all, as the input gradient does.
    """
    rows, depth = a.shape[-2:]
    batch, columns, time = a.shape[:-2] or b.shape[:-2], b.shape[-1], (1, 1, 1, 1, 1, 0)
    if window is not None:
        given, made = (window.kept, window.frames) if transposed else (window.frames, window.kept)
        _require(a.ndim == 3 and b.ndim == 2 and len(a) % given == 0 and window.taps <= MOST_TAPS, a, b)
        batch, time = torch.Size([len(a) // given * made]), (window.taps, given, made, *window[2:], transposed)
    shape = (*batch, rows, columns)
    out = a.new_empty(shape) if out is None else out
    fits = b.shape[-2] == time[0] * depth > 0 and b.shape[:-2] in ((), batch) and len(shape) <= 3
    _require(fits and out.shape == shape and out.stride(-1) == 1 and (plus is None or plus.shape == shape), a, b, plus)
    repeated: tuple[int, ...] = _ABSENT
    if table is not None:
        table = _by_rows(table if table.ndim == 2 else table[None])
        _require(len(table) > 0 and table.shape[1] in (1, columns), b, table)
        repeated = _matrices(table)[0], len(table), table.stride(0), table.shape[1] > 1
    a, b = _by_rows_or_columns(a) if window is None else _by_rows(a), _by_rows_or_columns(b)
    plus = None if plus is None else _by_rows(plus)
    sizes = batch.numel(), rows, depth, columns, relu, torch.get_num_threads()
    _call("product", *_matrices(out), *_matrices(a), *_matrices(b), *repeated, *_matrices(plus), *sizes, *time)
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
    channels). With `gradient`, `out` is the gradient of that result, and the gradient of `inputs` is added there."""
    (poses, rows, columns), tensors = inputs.shape, (out, inputs, plus, gradient)
    persons, fits = poses // window.frames, all(each is None or each.stride(-1) == 1 for each in tensors)
    fits &= out.shape == (persons * window.kept, rows, columns) and scale.shape == shift.shape == (columns,)
    fits &= (plus is None or plus.shape == out.shape) and (gradient is None or gradient.shape == inputs.shape)
    _require(fits, *tensors)
    pointers = (number for each in tensors for number in _matrices(each))
    sizes = persons, window.frames, window.kept, window.stride, rows, columns, relu, torch.get_num_threads()
    _call("pool", *pointers, _matrices(scale[None])[0], _matrices(shift[None])[0], *sizes)


def transpose(matrix: Tensor, plus: Tensor | None = None, relu: bool = False) -> Tensor:
    """`matrix.T + plus`, by rows, and then perhaps a ReLU."""
    matrix, plus, out = _by_rows(matrix), None if plus is None else _by_rows(plus), matrix.new_empty(matrix.shape[::-1])
    _require(matrix.ndim == 2 and (plus is None or plus.shape == out.shape), matrix, plus)
    _call("transpose", *_matrices(out), *_matrices(matrix), *_matrices(plus), *out.shape, relu, torch.get_num_threads())
    return out
