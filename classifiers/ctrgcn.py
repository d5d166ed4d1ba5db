"""CTR-GCN (Chen et al. 2021). At full size its state dict and its outputs are the official model's."""

import torch
from torch import Tensor, nn

from skelbbc.classifiers.folded.ctrgcn import FoldedCTRGCN
from skelbbc.classifiers.layers import GraphNetwork, TemporalUnit, initialise_convolutions, projection, skip_connection
from skelbbc.classifiers.sizes import TEN_BLOCKS, Stages, stages_of
from skelbbc.motion import Skeleton

SIZES = {"full": TEN_BLOCKS, "small": Stages((16, 32, 64), (3, 2, 1)), "tiny": Stages((16, 32), (3, 2))}
FEWEST_RELATIONS = 8


def directed_partition(skeleton: Skeleton) -> Tensor:
    """(3, joints, joints): each joint itself, its children, and its parent, who is shared among the children."""
    children, parents = skeleton.bones
    inward = torch.zeros(len(skeleton.joints), len(skeleton.joints))
    inward[parents, children] = 1
    return torch.stack([torch.eye(len(inward)), inward, inward.T / inward.sum(1).clamp(min=1)])


class RefinedGraph(nn.Module):
    """Mixes the joints by a shared graph, plus one that is computed for each person and channel."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        relations = max(FEWEST_RELATIONS, inputs // 8)
        self.conv1, self.conv2 = nn.Conv2d(inputs, relations, 1), nn.Conv2d(inputs, relations, 1)
        self.conv3, self.conv4 = nn.Conv2d(inputs, outputs, 1), nn.Conv2d(relations, outputs, 1)

    def forward(self, hidden: Tensor, shared: Tensor, alpha: Tensor) -> Tensor:
        pose = hidden.mean(2, keepdim=True)
        graphs = alpha * self.conv4(torch.tanh(self.conv1(pose).mT - self.conv2(pose))) + shared
        mixed: Tensor = self.conv3(hidden) @ graphs.mT
        return mixed


class GraphUnit(nn.Module):
    def __init__(self, inputs: int, outputs: int, graph: Tensor) -> None:
        super().__init__()
        self.PA, self.alpha = nn.Parameter(graph.clone()), nn.Parameter(torch.zeros(1))
        self.convs = nn.ModuleList(RefinedGraph(inputs, outputs) for _ in graph)
        self.down = projection(inputs, outputs)
        self.bn = nn.BatchNorm2d(outputs)

    def forward(self, hidden: Tensor) -> Tensor:
        first, *others = (conv(hidden, shared, self.alpha) for conv, shared in zip(self.convs, self.PA, strict=True))
        mixed = sum(others, first).contiguous(memory_format=torch.channels_last)
        return torch.relu(self.bn(mixed) + self.down(hidden))


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, graph: Tensor, first: bool, rectified: bool) -> None:
        super().__init__()
        self.gcn1, self.tcn1 = GraphUnit(inputs, outputs, graph), TemporalUnit(outputs, outputs, 5, 2, stride)
        self.residual = None if first else skip_connection(inputs, outputs, stride)
        self.rectified = rectified
        initialise_convolutions(self)
        for module in self.tcn1.modules():
            if isinstance(module, nn.BatchNorm2d):
                nn.init.normal_(module.weight, 1, 0.02)
        nn.init.constant_(self.gcn1.bn.weight, 1e-6)

    def forward(self, hidden: Tensor) -> Tensor:
        outputs = self.tcn1(self.gcn1(hidden))
        outputs = torch.relu(outputs) if self.rectified else outputs
        return torch.relu(outputs if self.residual is None else outputs + self.residual(hidden))


class CTRGCN(GraphNetwork):
    """CTR-GCN (Chen et al. 2021): graph convolutions whose graph is refined for each person and channel.

    It maps clips `(clips, persons, frames, joints, axes)` to logits. At full size it has the official state dict.

    Args:
        skeleton: The joints and bones of the data.
        classes: The number of classes.
        axes: The coordinates of a joint: 3, or 2 for keypoints from video.
        size: `full`, `small` or `tiny`.
        persons: The number of persons in a clip. Clips with another number are refused.
        rectified: Whether each temporal unit ends in a ReLU, as in pyskl and MMAction2.

    Example:
        >>> data = skelbbc.open_data("synthetic")
        >>> model = CTRGCN(data.domain.skeleton, 13, size="tiny", persons=1).eval()
        >>> clips = data.batch(range(4)).inputs
        >>> model(clips).shape, model.forward_features(clips).shape
        (torch.Size([4, 13]), torch.Size([4, 32]))
    """

    def __init__(
        self,
        skeleton: Skeleton,
        classes: int,
        *,
        axes: int = 3,
        size: str | Stages = "full",
        persons: int = 2,
        rectified: bool = False,
    ) -> None:
        super().__init__()
        stages, graph = stages_of(size, SIZES), directed_partition(skeleton)
        self.slots, self.data_bn = persons, nn.BatchNorm1d(persons * len(skeleton.joints) * axes)
        for number, shape in enumerate(stages.shapes(axes), 1):
            self.add_module(f"l{number}", Block(*shape, graph, first=number == 1, rectified=rectified))
        self.fc = nn.Linear(stages.widths[-1], classes)
        nn.init.normal_(self.fc.weight, 0, (2 / classes) ** 0.5)

    @property
    def blocks(self) -> list[Block]:
        return [module for module in self.children() if isinstance(module, Block)]

    @property
    def head(self) -> nn.Linear:
        return self.fc

    def layers(self, hidden: Tensor) -> Tensor:
        for block in self.blocks:
            hidden = block(hidden)
        return hidden

    def folded(self) -> nn.Module:
        return FoldedCTRGCN(self)
