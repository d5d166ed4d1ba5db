"""Random variants of images, for a whole batch at once."""

import torch
from torch import Tensor, nn

from skelbbc.core.generators import PerExampleGenerator


def flip(images: Tensor) -> Tensor:
    """Mirror about half of them."""
    return torch.where(torch.rand(len(images), 1, 1, 1, device=images.device) < 0.5, images.flip(3), images)


def crop(images: Tensor) -> Tensor:
    """Shift each by up to an eighth of its shorter side, which is 4 pixels for CIFAR. Black fills the gap."""
    count, _, height, width = images.shape
    reach = min(height, width) // 8
    windows = nn.functional.pad(images, [reach] * 4).unfold(2, height, 1).unfold(3, width, 1)
    down, right = torch.randint(2 * reach + 1, (2, count), device=images.device)
    return windows[torch.arange(count, device=images.device), :, down, right]


def shrink(images: Tensor, streams: PerExampleGenerator, most: float = 0.1) -> Tensor:
    """Shrink each by up to this fraction, and put it at a random place on black (Xie et al. 2019)."""
    draws = streams.uniform((3, 1)).to(images)
    zoom = 1 / (1 - most * draws[:, :1])
    maps = torch.cat([zoom * torch.eye(2).to(images), (zoom - 1) * (2 * draws[:, 1:] - 1)], 2)
    grid = nn.functional.affine_grid(maps, list(images.shape), align_corners=False)
    return nn.functional.grid_sample(images, grid, align_corners=False)
