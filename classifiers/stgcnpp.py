"""ST-GCN++ (Duan et al. 2022). At full size its outputs are pyskl's, and its keys those of pyskl's backbone."""

import torch
from torch import Tensor, nn

from skelbbc.classifiers.ctrgcn import directed_partition
from skelbbc.classifiers.folded.stgcnpp import FoldedSTGCNPP
from skelbbc.classifiers.layers import ResidualNetwork, StridedMap, projection
from skelbbc.classifiers.sizes import TEN_BLOCKS, Stages, stages_of
from skelbbc.classifiers.stgcn import GraphConvolution
from skelbbc.motion import Skeleton

SIZES = {"full": TEN_BLOCKS, "small": Stages((16, 48, 64), (3, 2, 1)), "tiny": Stages((12, 24), (3, 2))}
DILATIONS = (1, 2, 3, 4)


class GraphUnit(GraphConvolution):
    """ST-GCN's graph convolution, on a graph that is learnt."""

    def __init__(self, inputs: int, outputs: int, graph: Tensor) -> None:
        super().__init__(inputs, outputs)
        self.A, self.bn, self.down = nn.Parameter(graph.clone()), nn.BatchNorm2d(outputs), projection(inputs, outputs)

    def forward(self, hidden: Tensor, graph: Tensor | None = None) -> Tensor:
        return torch.relu(self.bn(super().forward(hidden, self.A if graph is None else graph)) + self.down(hidden))


class DilatedConvolution(nn.Module):
    def __init__(self, width: int, stride: int, dilation: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(width, width, (3, 1), (stride, 1), (dilation, 0), (dilation, 1))

    def forward(self, hidden: Tensor) -> Tensor:
        outputs: Tensor = self.conv(hidden)
        return outputs


class TemporalUnit(nn.Module):
    """Side by side: a convolution for each dilation, a maximum over three frames, and a plain map. A map joins them."""

    def __init__(self, width: int, stride: int) -> None:
        super().__init__()
        share, self.stride = width // (len(DILATIONS) + 2), stride
        shares = [width - (len(DILATIONS) + 1) * share] + [share] * (len(DILATIONS) - 1)

        def narrowed(narrow: int, layer: nn.Module) -> nn.Sequential:
            return nn.Sequential(nn.Conv2d(width, narrow, 1), nn.BatchNorm2d(narrow), nn.ReLU(inplace=True), layer)

        self.branches = nn.ModuleList(
            [
                *(narrowed(n, DilatedConvolution(n, stride, gap)) for n, gap in zip(shares, DILATIONS, strict=True)),
                narrowed(share, nn.MaxPool2d((3, 1), (stride, 1), (1, 0))),
                StridedMap(width, share, stride),
            ]
        )
        self.transform = nn.Sequential(nn.BatchNorm2d(width), nn.ReLU(inplace=True), nn.Conv2d(width, width, 1))
        self.bn = nn.BatchNorm2d(width)

    def forward(self, hidden: Tensor) -> Tensor:
        outputs: Tensor = self.bn(self.transform(torch.cat([branch(hidden) for branch in self.branches], 1)))
        return outputs


class STGCNPP(ResidualNetwork):
    """ST-GCN++ (Duan et al. 2022): ST-GCN with a learnt graph, and narrow branches in time for its wide convolution.

    It maps clips `(clips, persons, frames, joints, axes)` to logits. At full size it is pyskl's network.

    Args:
        skeleton: The joints and bones of the data.
        classes: The number of classes.
        axes: The coordinates of a joint: 3, or 2 for keypoints from video.
        size: `full`, `small` or `tiny`.
        persons: Ignored, as it takes clips with any number of persons.

    Example:
        >>> data = skelbbc.open_data("synthetic")
        >>> model = STGCNPP(data.domain.skeleton, 13, size="tiny", persons=1).eval()
        >>> clips = data.batch(range(4)).inputs
        >>> model(clips).shape, model.forward_features(clips).shape
        (torch.Size([4, 13]), torch.Size([4, 24]))
    """

    def __init__(
        self, skeleton: Skeleton, classes: int, *, axes: int = 3, size: str | Stages = "full", persons: int = 2
    ) -> None:
        graph = directed_partition(skeleton)

        def units(inputs: int, outputs: int, stride: int) -> tuple[nn.Module, nn.Module]:
            return GraphUnit(inputs, outputs, graph), TemporalUnit(outputs, stride)

        super().__init__(stages_of(size, SIZES), axes, classes, units)
        self.data_bn = nn.BatchNorm1d(len(skeleton.joints) * axes)

    def folded(self) -> nn.Module:
        return FoldedSTGCNPP(self)
