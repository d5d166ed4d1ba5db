"""Bodies without shortcuts: VGG-16 with BatchNorm, and Adv-BNN's ModelA."""

from torch import nn

_VGG16 = (64, 2), (128, 2), (256, 3), (512, 3), (512, 3)  # each stage's width and convolutions
_MODEL_A = 32, 64, 128, 256, 256, 512


def _unit(before: int, width: int, padding: int = 1) -> list[nn.Module]:
    return [nn.Conv2d(before, width, 3, padding=padding), nn.BatchNorm2d(width), nn.ReLU(inplace=True)]


def vgg16(channels: int, divisor: int) -> nn.Sequential:
    layers = []
    for width, count in _VGG16:
        for _ in range(count):
            layers += _unit(channels, channels := width // divisor)
        layers.append(nn.MaxPool2d(2, ceil_mode=True))
    return nn.Sequential(*layers)


def model_a(channels: int, divisor: int) -> nn.Sequential:
    layers = []
    for number, width in enumerate(_MODEL_A):
        layers += _unit(channels, channels := width // divisor, int(number < 4)) + [nn.MaxPool2d(2)] * (number < 4)
    return nn.Sequential(*layers)
