"""The body of a residual network (He et al. 2016), with the keys of the published checkpoints."""

from collections.abc import Sequence

from torch import Tensor, nn


class Block(nn.Module):
    """Where the shape changes, the shortcut is a convolution if it `projects`, and else it is padded with zeros."""

    def __init__(self, before: int, width: int, stride: int, projects: bool) -> None:
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(before, width, 3, stride, 1, bias=False), nn.BatchNorm2d(width)
        self.conv2, self.bn2 = nn.Conv2d(width, width, 3, 1, 1, bias=False), nn.BatchNorm2d(width)
        self.stride, self.added, self.downsample = stride, width - before, None
        if projects and stride > 1:
            self.downsample = nn.Sequential(nn.Conv2d(before, width, 1, stride, bias=False), nn.BatchNorm2d(width))

    def forward(self, inputs: Tensor) -> Tensor:
        inner = self.bn2(self.conv2(self.bn1(self.conv1(inputs)).relu_()))
        if self.downsample is not None:
            inputs = self.downsample(inputs)
        elif self.stride > 1:
            inputs = nn.functional.pad(inputs[..., :: self.stride, :: self.stride], [0] * 4 + [self.added // 2] * 2)
        return inner.add_(inputs).relu_()


class ResNetBody(nn.Module):
    """A `coarse` stem, as for ImageNet, quarters the resolution at once."""

    def __init__(self, channels: int, widths: Sequence[int], blocks: int, *, projects: bool, coarse: bool) -> None:
        super().__init__()
        kernel, stride = (7, 2) if coarse else (3, 1)
        self.conv1 = nn.Conv2d(channels, widths[0], kernel, stride, kernel // 2, bias=False)
        self.bn1 = nn.BatchNorm2d(widths[0])
        self.pool, self.depth = nn.MaxPool2d(3, 2, 1) if coarse else nn.Identity(), len(widths)
        for number, (before, width) in enumerate(zip((widths[0], *widths), widths, strict=False)):
            rest = (Block(width, width, 1, projects) for _ in range(blocks - 1))
            self.add_module(
                f"layer{number + 1}", nn.Sequential(Block(before, width, 1 + (number > 0), projects), *rest)
            )

    def stages(self, images: Tensor) -> list[Tensor]:
        """The activations after the stem and after each stage."""
        found = [self.bn1(self.conv1(images)).relu_()]
        for number in range(self.depth):
            found.append(self.get_submodule(f"layer{number + 1}")(found[-1] if number else self.pool(found[0])))
        return found

    def forward(self, images: Tensor) -> Tensor:
        return self.stages(images)[-1]
