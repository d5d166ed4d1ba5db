"""AAGCN and 2s-AGCN, folded. Frames are the outermost axis, as in ST-GCN."""

from typing import TYPE_CHECKING, Any

import torch
from einops import rearrange
from torch import Tensor, nn

from skelbbc.classifiers.folded.layers import Constants, Map, merged, scale_and_shift, stacked
from skelbbc.classifiers.folded.network import FoldedGraphNetwork
from skelbbc.classifiers.folded.products import product
from skelbbc.classifiers.folded.temporal import FramesFirst, LongConvolution
from skelbbc.classifiers.layers import TemporalConvolution

if TYPE_CHECKING:  # the plain network's module imports this one
    from skelbbc.classifiers import aagcn


class GraphUnit(Constants):
    """From (frames, persons, joints, channels) to rows of channels, with its ReLU."""

    def __init__(self, plain: Any) -> None:
        super().__init__(shared=rearrange(plain.A, "k v w -> w k v"), alpha=plain.alpha)
        (scale, shift), (weights, biases) = scale_and_shift(plain.bn), zip(*map(merged, plain.conv_d), strict=True)
        self.map = Map(torch.cat(weights, 1).flatten(1) * scale[:, None], torch.stack(biases).sum(0) * scale + shift)
        self.ends = Map(*stacked([merged(conv) for conv in (*plain.conv_a, *plain.conv_b)]))
        self.down = Map(*merged(*plain.down)) if len(plain.down) else plain.down

    def forward(self, hidden: Tensor) -> Tensor:
        frames, persons, joints, inputs = hidden.shape
        rows, parts = hidden.view(-1, inputs), self.shared.shape[1]
        ends = self.ends(rows).view(frames, persons, joints, 2, parts, -1).permute(3, 1, 4, 2, 0, 5)
        a, b = ends.reshape(2, persons * parts, joints, -1)
        likeness = (product(b, a.mT) / a.shape[2]).tanh().view(persons, parts, joints, joints)
        graphs = torch.addcmul(self.shared, self.alpha, likeness.transpose(1, 2)).reshape(persons, -1, joints)
        mixed = product(graphs.repeat(frames, 1, 1), hidden.view(-1, joints, inputs))
        return self.map(mixed.view(len(rows), -1), self.down(rows), relu=True)


class Gates(Constants):
    """From and to (frames, persons, joints, channels). The means that each gate reads follow from two sums."""

    def __init__(self, plain: Any) -> None:
        super().__init__()
        self.joints, self.frames = (_Sliding(conv) for conv in (plain.conv_sa, plain.conv_ta))
        self.first, self.second = Map(*merged(plain.fc1c)), Map(*merged(plain.fc2c))

    def forward(self, hidden: Tensor) -> Tensor:
        frames, persons, joints, width = hidden.shape
        by_joint = 1 + self.joints(hidden.sum(0) / frames).sigmoid()
        weights = (by_joint / joints).repeat(frames, 1)[:, None]
        poses = product(weights, hidden.view(-1, joints, width)).view(frames, persons, width).transpose(0, 1)
        by_frame = 1 + self.frames(poses).sigmoid()
        by_channel = 1 + self.second(self.first((poses * by_frame[..., None]).mean(1), relu=True)).sigmoid()
        return hidden * (by_joint[..., None] * by_channel[:, None]) * by_frame.T[..., None, None]


class _Sliding(Constants):
    """A convolution to one channel, from (persons, places, channels) to (persons, places)."""

    def __init__(self, plain: Any) -> None:
        super().__init__(taps=plain.weight[0], bias=plain.bias)

    def forward(self, means: Tensor) -> Tensor:
        taps = self.taps.shape[1]
        each = torch.nn.functional.pad(means @ self.taps, (0, 0, taps // 2, taps // 2))
        return each.unfold(1, taps, 1).diagonal(dim1=2, dim2=3).sum(2) + self.bias


class Block(Constants):
    """From and to (frames, persons·joints·channels)."""

    def __init__(self, plain: Any) -> None:
        super().__init__()
        skip = (
            merged(plain.residual.conv, plain.residual.bn) if isinstance(plain.residual, TemporalConvolution) else None
        )
        self.graph, self.gates = GraphUnit(plain.gcn), Gates(plain.gcn) if hasattr(plain.gcn, "conv_sa") else None
        self.temporal = LongConvolution(plain.tcn.conv, plain.tcn.bn, plain.residual is not None, skip)
        self.joints, self.inputs = plain.gcn.A.shape[1], plain.gcn.conv_a[0].in_channels

    def forward(self, hidden: Tensor) -> Tensor:
        poses = hidden.view(len(hidden), -1, self.joints, self.inputs)
        rows = self.graph(poses)
        if self.gates is not None:
            rows = self.gates(rows.view(*poses.shape[:3], -1))
        return self.temporal(rows, poses.flatten(1, 2))


class FoldedAAGCN(FoldedGraphNetwork):
    def __init__(self, plain: "aagcn.AAGCN") -> None:
        blocks = list(map(Block, plain.blocks))
        super().__init__(plain, FramesFirst(nn.Sequential(*blocks)), chunk=400_000 // len(blocks[0].temporal.bias))
