"""The body of a WideResNet (Zagoruyko and Komodakis 2016), with the keys that adversarial checkpoints use."""

from collections import OrderedDict

from torch import Tensor, nn


class WideBlock(nn.Module):
    def __init__(self, before: int, width: int, stride: int) -> None:
        super().__init__()
        self.bn1, self.conv1 = nn.BatchNorm2d(before), nn.Conv2d(before, width, 3, stride, 1, bias=False)
        self.bn2, self.conv2 = nn.BatchNorm2d(width), nn.Conv2d(width, width, 3, 1, 1, bias=False)
        self.convShortcut = None if before == width else nn.Conv2d(before, width, 1, stride, bias=False)

    def forward(self, inputs: Tensor) -> Tensor:
        active = self.bn1(inputs).relu_()
        inner: Tensor = self.conv2(self.bn2(self.conv1(active)).relu_())
        return inner.add_(inputs if self.convShortcut is None else self.convShortcut(active))


def wide_resnet(channels: int, depth: int, widest: int) -> nn.Sequential:
    parts: dict[str, nn.Module] = {"conv1": nn.Conv2d(channels, before := 16, 3, 1, 1, bias=False)}
    for number, width in enumerate((widest // 4, widest // 2, widest), 1):
        blocks = [WideBlock(before, width, min(number, 2))]
        blocks += [WideBlock(width, width, 1) for _ in range((depth - 4) // 6 - 1)]
        parts[f"block{number}"], before = nn.Sequential(OrderedDict(layer=nn.Sequential(*blocks))), width
    return nn.Sequential(OrderedDict(parts, bn1=nn.BatchNorm2d(widest), relu=nn.ReLU(inplace=True)))
