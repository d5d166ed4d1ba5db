"""The long convolution in time of ST-GCN and AAGCN, on tensors whose outermost axis is the frames."""

from torch import Tensor, nn

from skelbbc.classifiers.folded import fourier
from skelbbc.classifiers.folded.kernels import Window
from skelbbc.classifiers.folded.layers import Affine, Constants, merged
from skelbbc.classifiers.folded.products import convolved, product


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

        if not fourier.is_cheaper(frames, window.taps, self.stride, width):
            plus = skip if self.skips else None
            return convolved(rows.view(frames, -1, width), self.taps, self.bias, window, plus, relu=True).flatten(1)

        if (key := (frames, rows.dtype, rows.device)) not in self.factors:
            self.factors[key] = fourier.factors(self.taps[:, :, 0].mT, frames, self.stride)
        forth, maps, back = self.factors[key]
        spectrum = product(forth, rows.view(frames, -1)).view(len(maps), -1, width)
        spectrum, bias = product(spectrum, maps).view(len(maps), -1), self.bias.repeat(spectrum.shape[1])
        return product(back, spectrum, bias, skip.view(window.kept, -1) if self.skips else None, relu=True)
