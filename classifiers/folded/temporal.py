"""The long convolution in time of ST-GCN and AAGCN, on tensors whose outermost axis is the frames."""

from torch import Tensor, nn

from skelbbc.classifiers.folded import fourier, kernels
from skelbbc.classifiers.folded.kernels import Window
from skelbbc.classifiers.folded.layers import Affine, Constants, merged
from skelbbc.classifiers.folded.products import convolution_gradient, convolved, product


class LongConvolution(Constants):
    """With its BatchNorm, the block's skip connection if it `skips`, and the last ReLU. `skip` is that one's map."""

    def __init__(self, convolution: nn.Conv2d, norm: nn.Module, skips: bool, skip: Affine | None) -> None:
        taps, bias = merged(convolution, norm)
        super().__init__(taps=taps.permute(0, 2, 3, 1), bias=bias)
        self.stride, self.skips = convolution.stride[0], skips
        self.skip = None if skip is None else Constants(taps=skip[0].permute(0, 2, 3, 1), bias=skip[1])
        self.factors: dict[object, tuple[Tensor, Tensor, Tensor]] = {}

    def forward(self, rows: Tensor, skip: Tensor) -> Tensor:
        """`skip` is the block's input, (frames, persons·joints, channels). Gives (frames, persons·joints·channels)."""
        width, frames = len(self.bias), len(skip)
        window = Window(frames, self.taps.shape[1], self.stride)
        if self.skip is not None:
            skip = convolved(skip, self.skip.taps, self.skip.bias, Window(frames, 1, self.stride))

        if (factors := self._factors(frames)) is None:
            plus = skip if self.skips else None
            return convolved(rows.view(frames, -1, width), self.taps, self.bias, window, plus, relu=True).flatten(1)

        forth, maps, back = factors
        spectrum = product(forth, rows.view(frames, -1)).view(len(maps), -1, width)
        spectrum, bias = product(spectrum, maps).view(len(maps), -1), self.bias.repeat(spectrum.shape[1])
        return product(back, spectrum, bias, skip.view(window.kept, -1) if self.skips else None, relu=True)

    def _factors(self, frames: int) -> tuple[Tensor, Tensor, Tensor] | None:
        if not fourier.is_cheaper(frames, self.taps.shape[1], self.stride, len(self.bias)):
            return None
        if (key := (frames, self.taps.dtype, self.taps.device)) not in self.factors:
            self.factors[key] = fourier.factors(self.taps[:, :, 0].mT, frames, self.stride)
        return self.factors[key]

    def gradients(self, gradient: Tensor, rows: Tensor, frames: int) -> tuple[Tensor, Tensor | None]:
        """By the kernels: from the gradient before the last ReLU, to those before `rows`' ReLU and of the skip."""
        width, window = len(self.bias), Window(frames, self.taps.shape[1], self.stride)
        skip = gradient = gradient.view(window.kept, -1, width)
        if self.skip is not None:
            skip = convolution_gradient(gradient, self.skip.taps, Window(frames, 1, self.stride))
        if (factors := self._factors(frames)) is None:
            inner = convolution_gradient(gradient, self.taps, window, rows.view(frames, -1, width))
        else:
            forth, maps, back = factors
            spectrum = kernels.product(back.T, gradient.flatten(1)).view(len(maps), -1, width)
            inner = kernels.product(forth.T, kernels.product(spectrum, maps.mT).flatten(1), gate=rows.view(frames, -1))
        return inner, skip if self.skips else None


class FramesFirst(nn.Module):
    """Runs `blocks`, which maps (frames, persons·joints·channels) to the same. Then it pools."""

    def __init__(self, blocks: nn.Module) -> None:
        super().__init__()
        self.blocks = blocks

    def forward(self, sequences: Tensor) -> Tensor:
        persons, frames, joints, _ = sequences.shape
        hidden: Tensor = self.blocks(sequences.transpose(0, 1).reshape(frames, -1).contiguous())
        return hidden.sum(0).view(persons, joints, -1).sum(1) / (len(hidden) * joints)
