"""What image networks share: their normalisation, and the merging of BatchNorm into convolutions."""

from itertools import pairwise
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval

from skelbbc.core.errors import choose

M = TypeVar("M", bound=nn.Module)

NORMALISATIONS = {  # each channel's mean and deviation
    "imagenet": ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    "cifar10": ((0.4914, 0.4822, 0.4465), (0.2470, 0.2435, 0.2616)),
    "half": ((0.5,) * 3, (0.5,) * 3),
    "none": ((0.0,) * 3, (1.0,) * 3),
}


class Normalise(nn.Module):
    """It has no state, so that checkpoints from elsewhere fit. A grey image gets the channels' average."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, name: str = "imagenet", channels: int = 3) -> None:
        super().__init__()
        values = torch.tensor(choose("normalisation", name, NORMALISATIONS))[..., None, None]
        mean, deviation = values if channels == 3 else values.mean(1, keepdim=True)
        self.register_buffer("mean", mean.clone(), persistent=False)
        self.register_buffer("deviation", deviation.clone(), persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        return (images - self.mean) / self.deviation


def fold(network: M) -> M:
    """Changes an eval-mode network, in which a BatchNorm that is declared just after a convolution takes its output."""
    for parent in list(network.modules()):
        for (first, convolution), (second, norm) in pairwise(list(parent.named_children())):
            if isinstance(convolution, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d):
                setattr(parent, first, fuse_conv_bn_eval(convolution, norm))
                setattr(parent, second, nn.Identity())
    return network.to(memory_format=torch.channels_last).requires_grad_(False)  # type: ignore[call-overload]
