"""AAGCN (Shi et al. 2020) and 2s-AGCN, in the form that pyskl and MMAction2 give them."""

import torch
from torch import Tensor, nn

from skelbbc.classifiers.ctrgcn import directed_partition
from skelbbc.classifiers.folded.aagcn import FoldedAAGCN
from skelbbc.classifiers.layers import ResidualNetwork, TemporalConvolution, initialise_convolutions, projection
from skelbbc.classifiers.sizes import TEN_BLOCKS, Stages, stages_of
from skelbbc.motion import Skeleton

SIZES = {"full": TEN_BLOCKS, "small": Stages((16, 32, 64), (3, 2, 1)), "tiny": Stages((16, 32), (3, 2))}
TAPS = 9


class GraphUnit(nn.Module):
    """Mixes the joints by a learnt graph, plus one that is computed for each person."""

    def __init__(self, inputs: int, outputs: int, graph: Tensor) -> None:
        super().__init__()
        self.A, self.alpha = nn.Parameter(graph.clone()), nn.Parameter(torch.zeros(1))
        self.conv_a, self.conv_b, self.conv_d = (
            nn.ModuleList(nn.Conv2d(inputs, width, 1) for _ in graph) for width in (outputs // 4, outputs // 4, outputs)
        )
        self.down, self.bn = projection(inputs, outputs), nn.BatchNorm2d(outputs)
        initialise_convolutions(self)
        nn.init.constant_(self.bn.weight, 1e-6)
        for weight in (weight for weight in self.conv_d.parameters() if weight.ndim > 1):
            nn.init.normal_(weight, 0, (2 / (len(graph) * inputs * outputs)) ** 0.5)

    def forward(self, hidden: Tensor) -> Tensor:
        parts = []
        for shared, conv_a, conv_b, conv_d in zip(self.A, self.conv_a, self.conv_b, self.conv_d, strict=True):
            a, b = conv_a(hidden).flatten(1, 2), conv_b(hidden).flatten(1, 2)
            graphs = shared + self.alpha * torch.tanh(a.mT @ b / a.shape[1])
            parts.append(conv_d((graphs.mT[:, None] @ hidden.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)))
        return torch.relu(self.bn(sum(parts[1:], parts[0])) + self.down(hidden))


class GatedGraphUnit(GraphUnit):
    """Then it scales each joint, each frame and each channel by a gate from 1 to 2."""

    def __init__(self, inputs: int, outputs: int, graph: Tensor) -> None:
        super().__init__(inputs, outputs, graph)
        reach = (graph.shape[1] - 1) // 2
        self.conv_sa = nn.Conv1d(outputs, 1, 2 * reach + 1, padding=reach)
        self.conv_ta = nn.Conv1d(outputs, 1, TAPS, padding=TAPS // 2)
        self.fc1c, self.fc2c = nn.Linear(outputs, outputs // 2), nn.Linear(outputs // 2, outputs)
        for layer in (self.conv_sa, self.conv_ta, self.fc1c, self.fc2c):
            for weight in layer.parameters():
                nn.init.zeros_(weight)
        nn.init.xavier_normal_(self.conv_sa.weight)
        nn.init.kaiming_normal_(self.fc1c.weight)

    def forward(self, hidden: Tensor) -> Tensor:
        gated = super().forward(hidden).permute(0, 2, 3, 1)  # (persons, frames, joints, channels)
        gated = gated * (1 + torch.sigmoid(self.conv_sa(gated.mean(1).mT)))[..., None]
        gated = gated * (1 + torch.sigmoid(self.conv_ta(gated.mean(2).mT))).mT[..., None]
        gated = gated * (1 + torch.sigmoid(self.fc2c(self.fc1c(gated.mean((1, 2))).relu())))[:, None, None]
        return gated.permute(0, 3, 1, 2)


class AAGCN(ResidualNetwork):
    """AAGCN (Shi et al. 2020): graph convolutions whose graph adapts to each person, with attention gates.

    It maps clips `(clips, persons, frames, joints, axes)` to logits. At full size it is pyskl's network.

    Args:
        skeleton: The joints and bones of the data.
        classes: The number of classes.
        axes: The coordinates of a joint: 3, or 2 for keypoints from video.
        size: `full`, `small` or `tiny`.
        persons: The number of persons in a clip. Clips with another number are refused.
        attention: Whether it has the gates. Without them it is MMAction2's 2s-AGCN.

    Example:
        >>> data = skelbbc.open_data("synthetic")
        >>> model = AAGCN(data.domain.skeleton, 13, size="tiny", persons=1).eval()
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
        attention: bool = True,
    ) -> None:
        graph = directed_partition(skeleton)

        def units(inputs: int, outputs: int, stride: int) -> tuple[nn.Module, nn.Module]:
            temporal = TemporalConvolution(outputs, outputs, TAPS, stride)
            initialise_convolutions(temporal)
            return (GatedGraphUnit if attention else GraphUnit)(inputs, outputs, graph), temporal

        super().__init__(stages_of(size, SIZES), axes, classes, units)
        self.slots, self.data_bn = persons, nn.BatchNorm1d(persons * len(skeleton.joints) * axes)

    def folded(self) -> nn.Module:
        return FoldedAAGCN(self)
