"""What the image classifiers share, and their form for a frozen victim."""

import copy

import torch
from torch import Tensor, nn

from skelbbc.classifiers.folded.compiling import Compiler
from skelbbc.core.bfloat16 import Bfloat16Switch
from skelbbc.core.models import fast_path_settings
from skelbbc.image.layers import Normalise, fold


class ImageNetwork(nn.Module):
    """Normalisation, a convolutional body, a mean over the image, and one linear layer."""

    def __init__(self, normalise: Normalise, body: nn.Module, width: int, classes: int) -> None:
        super().__init__()
        self.normalise, self.body, self.head = normalise, body, nn.Linear(width, classes)

    def forward_features(self, images: Tensor) -> Tensor:
        return self.body(self.normalise(images).contiguous(memory_format=torch.channels_last)).mean((2, 3))

    def forward_head(self, features: Tensor) -> Tensor:
        return self.head(features)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.forward_features(images))

    def folded(self) -> "ImageNetwork":
        twin = copy.deepcopy(self).eval()
        if not isinstance(twin.body, _FoldedBody):
            twin.body = _FoldedBody(twin.body)
        return twin


class _FoldedBody(nn.Module):
    """With BatchNorm merged in, as `FastPath` asks: perhaps in bfloat16, and compiled on CUDA."""

    def __init__(self, plain: nn.Module) -> None:
        super().__init__()
        self.layers = fold(plain).bfloat16() if fast_path_settings().bfloat16 else fold(plain)
        self.compiler, self.switch = Compiler(), Bfloat16Switch()

    def forward(self, images: Tensor) -> Tensor:
        layers = self.switch.copy_of(self.layers, images.device) if self.switch.applies(images) else self.layers
        return self.compiler.run(layers, images.to(next(layers.parameters()).dtype)).to(images.dtype)
