"""ST-GCN (Yan, Xiong and Lin 2018). At full size its state dict and its outputs are the official model's."""

import torch
from einops import rearrange
from torch import Tensor, nn

from skelbbc.classifiers.folded.stgcn import FoldedSTGCN
from skelbbc.classifiers.layers import GraphNetwork
from skelbbc.classifiers.sizes import TEN_BLOCKS, Stages, stages_of
from skelbbc.motion import Skeleton
from skelbbc.motion.graph import adjacency, hops

SIZES = {"full": TEN_BLOCKS, "small": Stages((16, 32, 32, 64), (2, 2, 1, 1)), "tiny": Stages((16, 24, 48), (2, 2, 1))}
TAPS = 9
_FEW_CHANNELS = 32  # up to which copying the poses costs less than the graph's gradient for each


def spatial_partition(skeleton: Skeleton) -> Tensor:
    """(3, joints, joints): each joint itself, its neighbours no nearer to the centre, and those that are nearer.

    As in the official model, all joints two or more bones from the centre count as equally far.
    """
    identity = torch.eye(len(skeleton.joints))
    links = adjacency(skeleton) + identity
    reach = hops(skeleton)[skeleton.center].clamp(max=2)
    nearer = reach[:, None] < reach
    return links / links.sum(0) * torch.stack([identity, (1 - identity) * ~nearer, nearer.float()])


class GraphConvolution(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(inputs, 3 * outputs, 1)

    def forward(self, hidden: Tensor, graph: Tensor) -> Tensor:
        """The graph goes first, on the narrower input. The bias, which it would have mixed, is a table per joint."""
        weight = rearrange(self.conv.weight, "(k d) c 1 1 -> d (k c) 1 1", k=3)
        assert self.conv.bias is not None
        bias = rearrange(graph.sum(1).T @ self.conv.bias.view(3, -1), "w d -> d 1 w")
        mixed = self._mixed(rearrange(graph, "k v w -> (w k) v"), rearrange(hidden, "n c t v -> (n t) v c"))
        return (
            nn.functional.conv2d(rearrange(mixed, "(n t) (w k) c -> n (k c) t w", t=hidden.shape[2], k=3), weight)
            + bias
        )

    def _mixed(self, graph: Tensor, poses: Tensor) -> Tensor:
        """`graph @ poses`. A batched product needs no copies, but in training gives the graph a gradient per pose."""
        if self.training and poses.shape[2] <= _FEW_CHANNELS:
            mixed = graph @ rearrange(poses, "n v c -> v (n c)")
            return rearrange(mixed, "w (n c) -> n w c", c=poses.shape[2]).contiguous()
        return torch.bmm(graph.expand(poses.shape[0], -1, -1), poses)


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, dropout: float, first: bool) -> None:
        super().__init__()
        self.gcn = GraphConvolution(inputs, outputs)
        self.tcn = nn.Sequential(
            nn.BatchNorm2d(outputs),
            nn.ReLU(inplace=True),
            nn.Conv2d(outputs, outputs, (TAPS, 1), (stride, 1), (TAPS // 2, 0)),
            nn.BatchNorm2d(outputs),
            nn.Dropout(0 if first else dropout),
        )
        self.residual: nn.Module | None = None
        if not first and inputs == outputs and stride == 1:
            self.residual = nn.Identity()
        elif not first:
            self.residual = nn.Sequential(nn.Conv2d(inputs, outputs, 1, (stride, 1)), nn.BatchNorm2d(outputs))

    def forward(self, hidden: Tensor, graph: Tensor) -> Tensor:
        outputs = self.tcn(self.gcn(hidden, graph))
        return torch.relu(outputs if self.residual is None else outputs + self.residual(hidden))


class STGCN(GraphNetwork):
    """ST-GCN (Yan, Xiong and Lin 2018): graph convolutions over the joints, and convolutions in time.

    It maps clips `(clips, persons, frames, joints, axes)` to logits. At full size it has the official state dict.

    Args:
        skeleton: The joints and bones of the data.
        classes: The number of classes.
        axes: The coordinates of a joint: 3, or 2 for keypoints from video.
        size: `full`, `small` or `tiny`.
        persons: Ignored, as it takes clips with any number of persons.

    Example:
        >>> data = skelbbc.open_data("synthetic")
        >>> model = STGCN(data.domain.skeleton, 13, size="tiny", persons=1).eval()
        >>> clips = data.batch(range(4)).inputs
        >>> model(clips).shape, model.forward_features(clips).shape
        (torch.Size([4, 13]), torch.Size([4, 48]))
    """

    A: Tensor

    def __init__(
        self, skeleton: Skeleton, classes: int, *, axes: int = 3, size: str | Stages = "full", persons: int = 2
    ) -> None:
        super().__init__()
        stages, dropout = stages_of(size, SIZES), 0.5 if size == "full" else 0.0
        self.register_buffer("A", spatial_partition(skeleton))
        self.data_bn = nn.BatchNorm1d(len(skeleton.joints) * axes)
        self.st_gcn_networks = nn.ModuleList(
            Block(*shape, dropout, first=number == 0) for number, shape in enumerate(stages.shapes(axes))
        )
        self.edge_importance = nn.ParameterList(torch.ones_like(self.A) for _ in stages.widths)
        self.fcn = nn.Conv2d(stages.widths[-1], classes, 1)
        self.apply(_initialise)

    @property
    def head(self) -> nn.Conv2d:
        return self.fcn

    def layers(self, hidden: Tensor) -> Tensor:
        for block, importance in zip(self.st_gcn_networks, self.edge_importance, strict=True):
            hidden = block(hidden, self.A * importance)
        return hidden

    def folded(self) -> nn.Module:
        return FoldedSTGCN(self)


def _initialise(module: nn.Module) -> None:
    if isinstance(module, nn.Conv2d | nn.BatchNorm1d | nn.BatchNorm2d) and module.bias is not None:
        nn.init.normal_(module.weight, mean=0 if isinstance(module, nn.Conv2d) else 1, std=0.02)
        nn.init.zeros_(module.bias)
