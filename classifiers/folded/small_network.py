"""A stack of 1-D convolutions, folded: that of the small network which the defences train for motion."""

import torch
from torch import Tensor, nn

from skelbbc.classifiers.folded.kernels import Window
from skelbbc.classifiers.folded.layers import Constants, Layers, merged
from skelbbc.classifiers.folded.products import convolved, run_by
from skelbbc.classifiers.folded.routines import fastest_routine, is_ordinary
from skelbbc.core.freezing import fast_path_settings


class _Layer(Constants):
    def __init__(self, plain: nn.Module) -> None:
        convolution, norm, after = [*plain.children()] or (plain, None, None)
        assert isinstance(convolution, nn.Conv1d)
        weight, bias = merged(convolution, norm)
        # The kernels read a matrix faster by rows, so the output channels are innermost.
        super().__init__(matrices=weight.permute(2, 1, 0).to(convolution.weight), bias=bias.to(convolution.weight))
        self.stride, self.after = convolution.stride[0], after or nn.Identity()

    def forward(self, hidden: Tensor) -> Tensor:
        """From and to (frames, sequences, channels)."""
        window = Window(len(hidden), len(self.matrices), self.stride)
        return torch.as_tensor(
            self.after(convolved(hidden, self.matrices.permute(2, 0, 1)[:, :, None], self.bias, window))
        )


class FoldedConvolutions(nn.Module):
    """Each of `plain`'s layers is a convolution with zeros at both ends: alone, or followed by a BatchNorm and an
    activation. It maps (sequences, channels, frames), by the kernels if they are the fastest, and always in float32."""

    def __init__(self, plain: nn.Sequential) -> None:
        super().__init__()
        self.plain, self.compile_kernels = plain, fast_path_settings().compile
        self.layers: Layers[_Layer] = Layers(map(_Layer, plain))

    def forward(self, inputs: Tensor) -> Tensor:
        if is_ordinary(inputs) and fastest_routine(self.compile_kernels) == "kernels":
            return run_by("kernels", self._body, inputs)
        return torch.as_tensor(self.plain(inputs))

    def _body(self, inputs: Tensor) -> Tensor:
        hidden = inputs.permute(2, 0, 1)
        for layer in self.layers:
            hidden = layer(hidden)
        return hidden.permute(1, 2, 0)
