"""What the graph networks share. Attribute names are the official state dicts' keys."""

from collections.abc import Callable

import torch
from einops import rearrange
from torch import Tensor, nn

from skelbbc.classifiers.sizes import Stages
from skelbbc.core.capabilities import HasBodyAndHead, has_body_and_head
from skelbbc.core.errors import DataError, UsageError


class GraphNetwork(nn.Module):
    """Maps (clips, persons, frames, joints, axes) to logits. Each person runs alone through shared layers, and an
    absent person's zeros count in the pooling, as in the official models."""

    data_bn: nn.BatchNorm1d
    slots: int | None = None  # the persons, if each has a normalisation of their own

    def layers(self, hidden: Tensor) -> Tensor:
        """From and to (persons, channels, frames, joints)."""
        raise NotImplementedError

    def forward_features(self, clips: Tensor) -> Tensor:
        check_slots(self.slots, clips)
        _, persons, frames, joints, axes = clips.shape
        poses = clips.transpose(1, 2) if self.slots else clips
        poses = self.data_bn(poses.reshape(-1, self.data_bn.num_features))
        poses = poses.view(-1, frames, persons, joints, axes).transpose(1, 2) if self.slots else poses
        hidden = self.layers(poses.reshape(-1, frames, joints, axes).permute(0, 3, 1, 2))  # channels last
        return rearrange(hidden, "(n m) c t v -> n (m t v) c", m=persons).mean(1)

    def forward_head(self, features: Tensor) -> Tensor:
        return nn.functional.linear(features, self.head.weight.flatten(1), self.head.bias)

    @property
    def head(self) -> nn.Linear | nn.Conv2d:
        raise NotImplementedError

    def forward(self, clips: Tensor) -> Tensor:
        return self.forward_head(self.forward_features(clips))


def check_slots(slots: int | None, clips: Tensor) -> None:
    if slots not in (None, clips.shape[1]):
        raise DataError(f"This model was built for clips of {slots} persons, but these have {clips.shape[1]}.")


def body_and_head(network: nn.Module) -> HasBodyAndHead:
    """`network`, for a wrapper that passes on its features."""
    if not has_body_and_head(network):
        raise UsageError(
            f"Cannot find the latent features of {type(network).__name__}. "
            "Give it forward_features and forward_head methods, or use its logits."
        )
    return network


class StridedMap(nn.Conv2d):
    """Takes its frames first: oneDNN's gradient of a narrow, strided 1×1 convolution corrupts memory."""

    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__(inputs, outputs, 1, (stride, 1))

    def forward(self, hidden: Tensor) -> Tensor:
        return torch.conv2d(hidden[:, :, :: self.stride[0]], self.weight, self.bias)


class TemporalConvolution(nn.Module):
    def __init__(self, inputs: int, outputs: int, taps: int, stride: int, dilation: int = 1) -> None:
        super().__init__()
        shape = (taps, 1), (stride, 1), (dilation * (taps // 2), 0), (dilation, 1)
        self.conv = nn.Conv2d(inputs, outputs, *shape) if taps > 1 else StridedMap(inputs, outputs, stride)
        self.bn = nn.BatchNorm2d(outputs)

    def forward(self, hidden: Tensor) -> Tensor:
        normalised: Tensor = self.bn(self.conv(hidden))
        return normalised


class TemporalUnit(nn.Module):
    """Side by side: a convolution for each dilation, a maximum over three frames, and a plain map."""

    def __init__(self, inputs: int, outputs: int, taps: int, dilations: int, stride: int) -> None:
        super().__init__()
        width, self.stride = outputs // (dilations + 2), stride

        def narrowed(*layers: nn.Module) -> nn.Sequential:
            return nn.Sequential(nn.Conv2d(inputs, width, 1), nn.BatchNorm2d(width), nn.ReLU(inplace=True), *layers)

        self.branches = nn.ModuleList(
            [
                *(narrowed(TemporalConvolution(width, width, taps, stride, n + 1)) for n in range(dilations)),
                narrowed(nn.MaxPool2d((3, 1), (stride, 1), (1, 0)), nn.BatchNorm2d(width)),
                nn.Sequential(StridedMap(inputs, width, stride), nn.BatchNorm2d(width)),
            ]
        )

    def forward(self, hidden: Tensor) -> Tensor:
        return torch.cat([branch(hidden) for branch in self.branches], 1)


def skip_connection(inputs: int, outputs: int, stride: int) -> nn.Module:
    return nn.Identity() if inputs == outputs and stride == 1 else TemporalConvolution(inputs, outputs, 1, stride)


def projection(inputs: int, outputs: int) -> nn.Sequential:
    """The skip connection within a graph unit. It is empty, and so the identity, where the width stays."""
    return nn.Sequential(*[nn.Conv2d(inputs, outputs, 1), nn.BatchNorm2d(outputs)] * (inputs != outputs))


def initialise_convolutions(part: nn.Module) -> None:
    for module in part.modules():
        if isinstance(module, nn.Conv2d) and module.bias is not None:
            nn.init.kaiming_normal_(module.weight, mode="fan_out")
            nn.init.zeros_(module.bias)


class ResidualBlock(nn.Module):
    """A graph unit and then a temporal one, beside a skip connection."""

    def __init__(self, gcn: nn.Module, tcn: nn.Module, residual: nn.Module | None) -> None:
        super().__init__()
        self.gcn, self.tcn, self.residual = gcn, tcn, residual

    def forward(self, hidden: Tensor) -> Tensor:
        outputs = self.tcn(self.gcn(hidden))
        return torch.relu(outputs if self.residual is None else outputs + self.residual(hidden))


class ResidualNetwork(GraphNetwork):
    """The frame of pyskl's networks. `units` makes a block's two from its input width, its width and its stride."""

    def __init__(
        self, stages: Stages, axes: int, classes: int, units: Callable[[int, int, int], tuple[nn.Module, nn.Module]]
    ) -> None:
        super().__init__()
        self.gcn, self.fc = nn.Sequential(), nn.Linear(stages.widths[-1], classes)
        for number, shape in enumerate(stages.shapes(axes)):
            self.gcn.append(ResidualBlock(*units(*shape), skip_connection(*shape) if number else None))
        nn.init.normal_(self.fc.weight, 0, 0.01)
        nn.init.zeros_(self.fc.bias)

    @property
    def blocks(self) -> list[ResidualBlock]:
        return [block for block in self.gcn if isinstance(block, ResidualBlock)]

    @property
    def head(self) -> nn.Linear:
        return self.fc

    def layers(self, hidden: Tensor) -> Tensor:
        outputs: Tensor = self.gcn(hidden)
        return outputs
