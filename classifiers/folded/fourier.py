"""A long temporal convolution as three products: a fixed matrix along frames, a map for each row of it, and a fixed
matrix back. They are a discrete Fourier transform with three real products for each complex one."""

import math

import torch
from torch import Tensor


def is_cheaper(frames: int, taps: int, stride: int, width: int) -> bool:
    """Than the convolution itself, by the count of multiplications."""
    rows, kept = 1.5 * (frames + taps // 2), math.ceil(frames / stride)
    return rows * (width + frames + kept) < 0.75 * taps * kept * width


def factors(weight: Tensor, frames: int, stride: int) -> tuple[Tensor, Tensor, Tensor]:
    """`forth` (rows, frames), `maps` (rows, in, out) and `back` (kept frames, rows), for `weight` (out, in, taps)
    with zeros at both ends."""
    reach = weight.shape[2] // 2
    length = frames + reach  # the zeros after the end also serve as those before the start
    frequency = torch.arange(length // 2 + 1, dtype=torch.float64, device=weight.device)[:, None]

    def waves(times: range) -> tuple[Tensor, Tensor]:
        angle = 2 * math.pi / length * frequency * frequency.new_tensor(times)
        return angle.cos(), angle.sin()

    cos, sin = waves(range(frames))
    a, b = cos, -sin  # the input's spectrum is a + ib, and the taps' c + id
    c, d = (torch.einsum("fk,oik->fio", wave, weight.double()) for wave in waves(range(-reach, reach + 1)))
    paired = ((frequency > 0) & (2 * frequency < length))[:, 0]
    cos, sin = (wave[:, ::stride] * (1 + paired[:, None]) / length for wave in (cos, sin))
    # The product is c(a + b) − b(c + d) + i[c(a + b) + a(d − c)]. At the unpaired frequencies b and d are zero.
    forth = torch.cat([a + b, a[paired], b[paired]])
    maps = torch.cat([c, (d - c)[paired], (c + d)[paired]])
    back = torch.cat([cos - sin, -sin[paired], -cos[paired]]).T
    return forth.to(weight).contiguous(), maps.to(weight).contiguous(), back.to(weight).contiguous()
