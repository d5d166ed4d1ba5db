"""Time-varying autoregressions of each coordinate of a motion batch, by local linear regression."""

import torch
from einops import rearrange
from torch import Tensor

from skelbbc.motion.kinematics import presence, unbroken

_RIDGE = 1e-6  # of the mean square of the regressors; the lags of a joint at rest are all the same


def autoregression(clips: Tensor, order: int, bandwidth: float) -> Tensor:
    """The coefficients (order, *clips.shape) of `x[t] ≈ Σ_k coefficients[k − 1][t]·x[t − k]`.

    Around each frame they are fitted as straight lines in time, under a Gaussian window whose standard deviation is
    `bandwidth` times the clip's length. They are zero where a frame or one of its lags is absent.
    """
    coefficients, frames = clips.new_zeros(order, *clips.shape), clips.shape[2]
    if frames <= order:
        return coefficients
    usable = unbroken(presence(clips), order)[..., None, None]
    windows = (clips.double().unfold(2, order + 1, 1) * usable[..., None]).flip(-1)  # a value, and then its lags
    products = windows[..., 1:, None] * windows[..., None, :]

    times = torch.arange(frames - order, dtype=torch.float64, device=clips.device) / (bandwidth * frames)
    apart = times - times[:, None]
    level, slope, square = (
        (((-0.5 * apart**2).exp() * apart**power) @ products.flatten(3)).view_as(products) for power in range(3)
    )
    left, right = torch.cat([level, slope], -2), torch.cat([slope, square], -2)
    gram = torch.cat([left[..., 1:], right[..., 1:]], -1)
    diagonal = gram.diagonal(dim1=-2, dim2=-1)
    diagonal += _RIDGE * diagonal.mean(-1, keepdim=True) + torch.finfo(torch.float32).tiny
    fitted = torch.linalg.solve(gram, left[..., :1])[..., :order, 0]
    coefficients[:, :, :, order:] = rearrange(fitted, "... lag -> lag ...") * usable
    return coefficients
