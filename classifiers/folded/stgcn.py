"""ST-GCN, folded. Frames are the outermost axis, so that a product along them needs no copy."""

from typing import TYPE_CHECKING, Any, Protocol

import torch
from einops import rearrange
from torch import Tensor, nn

from skelbbc.classifiers.folded import kernels
from skelbbc.classifiers.folded.layers import Constants, Layers, merged, scale_and_shift
from skelbbc.classifiers.folded.mixing import NARROW, Mixing
from skelbbc.classifiers.folded.network import FoldedGraphNetwork
from skelbbc.classifiers.folded.products import Context, before_relu, product, routine
from skelbbc.classifiers.folded.temporal import FramesFirst, LongConvolution

if TYPE_CHECKING:  # the plain network's module imports this one
    from skelbbc.classifiers import stgcn

_POSE_MAP = 20_000  # the most weights of a `PoseUnit` for each input channel


class GraphUnit(Constants):
    """From poses to rows of channels, with its ReLU."""

    def __init__(self, graph: Tensor, weight: Tensor, table: Tensor) -> None:
        super().__init__(weight=weight.flatten(0, 1), back=weight.mT.flatten(0, 1), table=table)
        self.graphs, self.back_graphs = kernels.Graphs(graph.mT), kernels.Graphs(graph)
        self.mixing = Mixing(rearrange(graph, "k v w -> (w k) v"))

    def forward(self, poses: Tensor) -> Tensor:
        if routine() == "kernels":
            return kernels.product(poses.flatten(0, 1), self.weight, self.table, relu=True, graphs=self.graphs)
        mixed = self.mixing(poses).view(-1, len(self.weight))
        return product(mixed, self.weight, self.table, relu=True)

    def gradient(self, gradient: Tensor, plus: Tensor | None, gate: Tensor | None) -> Tensor:
        """Of the poses, from that before the ReLU. `plus` and `gate` are as for `kernels.product`."""
        rows = gradient.view(-1, self.table.shape[1])
        plus, gate = (None if each is None else each.reshape(len(rows), -1) for each in (plus, gate))
        return kernels.product(rows, self.back, plus=plus, gate=gate, graphs=self.back_graphs)


class PoseUnit(Constants):
    """The same on a few channels, where one map of the whole pose is faster."""

    def __init__(self, graph: Tensor, weight: Tensor, table: Tensor) -> None:
        super().__init__(
            weight=torch.einsum("kvw,kcd->vcwd", graph, weight).flatten(2).flatten(0, 1), bias=table.flatten()
        )

    def forward(self, poses: Tensor) -> Tensor:
        return product(poses.flatten(1), self.weight, self.bias, relu=True)

    def gradient(self, gradient: Tensor, plus: Tensor | None, gate: Tensor | None) -> Tensor:
        rows = gradient.view(-1, len(self.bias))
        plus, gate = (None if each is None else each.reshape(len(rows), -1) for each in (plus, gate))
        return kernels.product(rows, self.weight.T, plus=plus, gate=gate)


class Block(Constants):
    def __init__(self, plain: Any, graph: Tensor) -> None:
        conv, (before, _, temporal, after, _) = plain.gcn.conv, plain.tcn
        scale, _ = scale_and_shift(before)
        weight = rearrange(conv.weight.double(), "(k d) c 1 1 -> k c d", k=3) * scale
        table = (graph.sum(1).T @ conv.bias.double().view(3, -1) - before.running_mean) * scale + before.bias
        super().__init__()
        self.joints, self.inputs = len(table), weight.shape[1]
        whole = self.inputs < NARROW and self.joints * table.numel() <= _POSE_MAP
        self.graph = (PoseUnit if whole else GraphUnit)(graph, weight, table)
        skip = merged(*plain.residual) if isinstance(plain.residual, nn.Sequential) else None
        self.temporal = LongConvolution(temporal, after, plain.residual is not None, skip)

    def forward(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """From and to (frames, persons·joints·channels). The graph unit's result comes second."""
        rows = self.graph(hidden.view(-1, self.joints, self.inputs))
        return self.temporal(rows, hidden.view(len(hidden), -1, self.inputs)), rows

    def gradient(self, gradient: Tensor, hidden: Tensor, rows: Tensor, first: bool) -> Tensor:
        """By the kernels: from the gradient before this block's last ReLU, to that before the previous block's."""
        inner, skip = self.temporal.gradients(gradient, rows, len(hidden))
        return self.graph.gradient(inner, skip, None if first else hidden).view_as(hidden)


class Stack(nn.Module):
    def __init__(self, blocks: list[Block]) -> None:
        super().__init__()
        self.blocks: Layers[Block] = Layers(blocks)

    def forward(self, hidden: Tensor) -> Tensor:
        if routine() == "kernels" and hidden.requires_grad:
            return _Blocks.apply(hidden, self.blocks)
        for block in self.blocks:
            hidden, _ = block(hidden)
        return hidden


class _BlocksContext(Context, Protocol):
    blocks: Layers[Block]


class _Blocks(torch.autograd.Function):
    """All blocks as one step of autograd, so that each product's kernel also passes its gradient through a ReLU."""

    @staticmethod
    def forward(ctx: _BlocksContext, hidden: Tensor, blocks: Layers[Block]) -> Tensor:
        kept = []
        for block in blocks:
            outputs, rows = block(hidden)
            kept += [hidden, rows]
            hidden = outputs
        ctx.blocks = blocks
        ctx.save_for_backward(*kept, hidden)
        return hidden

    @staticmethod
    def backward(ctx: _BlocksContext, gradient: Tensor) -> tuple[Tensor, None]:
        *kept, outputs = ctx.saved_tensors
        gradient = before_relu(gradient, outputs).contiguous()
        for number, block in reversed(list(enumerate(ctx.blocks))):
            gradient = block.gradient(gradient, kept[2 * number], kept[2 * number + 1], first=number == 0)
        return gradient, None


class FoldedSTGCN(FoldedGraphNetwork):
    def __init__(self, plain: "stgcn.STGCN") -> None:
        pairs = zip(plain.st_gcn_networks, plain.edge_importance, strict=True)
        blocks = [Block(block, plain.A.double() * importance) for block, importance in pairs]
        super().__init__(plain, FramesFirst(Stack(blocks)), chunk=400_000 // len(blocks[0].temporal.bias))
