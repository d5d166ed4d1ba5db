"""What the image classifiers share, and their form for a frozen victim."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from skelbbc.classifiers.folded.network import compiled
from skelbbc.core.models import fast_path_settings
from skelbbc.image.layers import Normalise, fold


class ImageNetwork(nn.Module):
    """Normalisation, a convolutional body, a mean over the image, and one linear layer."""

    def __init__(self, normalise: Normalise, body: nn.Module, width: int, classes: int) -> None:
        super().__init__()
        self.normalise, self.body, self.head = normalise, body, nn.Linear(width, classes)

    def forward_features(self, images: Tensor) -> Any:
        return self.body(self.normalise(images).contiguous(memory_format=torch.channels_last)).mean((2, 3))

    def forward_head(self, features: Tensor) -> Any:
        return self.head(features)

    def forward(self, images: Tensor) -> Any:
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
        settings = fast_path_settings()
        self.layers, self.compiles = fold(plain).bfloat16() if settings.bfloat16 else fold(plain), settings.compile
        self._compiled: dict[torch.Size, Callable[[Tensor], Tensor]] = {}

    def forward(self, images: Tensor) -> Tensor:
        inputs, shape = images.to(next(self.layers.parameters()).dtype), images.shape[1:]
        if inputs.is_cuda and self.compiles and shape not in self._compiled:
            self._compiled[shape] = compiled(self.layers, inputs)
        return self._compiled.get(shape, self.layers)(inputs).to(images.dtype)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_compiled": {}}
