"""ST-GCN, folded. Frames are the outermost axis, so that a product along them needs no copy."""

from typing import TYPE_CHECKING, Any, Protocol

import torch
from einops import rearrange
from torch import Tensor, nn

from skelbbc.classifiers.folded import fourier, kernels
from skelbbc.classifiers.folded.kernels import Window
from skelbbc.classifiers.folded.layers import Constants, Layers, merged, scale_and_shift
from skelbbc.classifiers.folded.mixing import NARROW, Mixing
from skelbbc.classifiers.folded.network import FoldedGraphNetwork
from skelbbc.classifiers.folded.products import Context, before_relu, convolution_gradient, convolved, product, routine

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
        taps, bias = merged(temporal, after)
        super().__init__(taps=taps.permute(0, 2, 3, 1), bias=bias)
        self.joints, self.inputs = len(table), weight.shape[1]
        whole = self.inputs < NARROW and self.joints * table.numel() <= _POSE_MAP
        self.graph = (PoseUnit if whole else GraphUnit)(graph, weight, table)
        self.stride, self.skips = temporal.stride[0], plain.residual is not None
        self.skip = None
        if isinstance(plain.residual, nn.Sequential):
            weight, bias = merged(*plain.residual)
            self.skip = Constants(taps=weight.permute(0, 2, 3, 1), bias=bias)
        self.factors: dict[object, tuple[Tensor, Tensor, Tensor]] = {}

    def forward(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """From and to (frames, persons·joints·channels). The graph unit's result comes second."""
        rows = self.graph(hidden.view(-1, self.joints, self.inputs))
        return self._temporal(rows, hidden), rows

    def _temporal(self, rows: Tensor, hidden: Tensor) -> Tensor:
        width, frames = len(self.bias), len(hidden)
        skip, window = hidden.view(frames, -1, self.inputs), Window(frames, self.taps.shape[1], self.stride)
        if self.skip is not None:
            skip = convolved(skip, self.skip.taps, self.skip.bias, Window(frames, 1, self.stride))

        if (factors := self._factors(frames)) is None:
            plus = skip if self.skips else None
            return convolved(rows.view(frames, -1, width), self.taps, self.bias, window, plus, relu=True).flatten(1)

        forth, maps, back = factors
        spectrum = product(forth, rows.view(frames, -1)).view(len(maps), -1, width)
        spectrum, bias = product(spectrum, maps).view(len(maps), -1), self.bias.repeat(spectrum.shape[1])
        return product(back, spectrum, bias, skip.view(window.kept, -1) if self.skips else None, relu=True)

    def _factors(self, frames: int) -> tuple[Tensor, Tensor, Tensor] | None:
        if not fourier.is_cheaper(frames, self.taps.shape[1], self.stride, len(self.bias)):
            return None
        if (key := (frames, self.taps.dtype, self.taps.device)) not in self.factors:
            self.factors[key] = fourier.factors(self.taps[:, :, 0].mT, frames, self.stride)
        return self.factors[key]

    def gradient(self, gradient: Tensor, hidden: Tensor, rows: Tensor, first: bool) -> Tensor:
        """By the kernels: from the gradient before this block's last ReLU, to that before the previous block's."""
        width, frames = len(self.bias), len(hidden)
        window = Window(frames, self.taps.shape[1], self.stride)
        skip = gradient = gradient.view(window.kept, -1, width)
        if self.skip is not None:
            skip = convolution_gradient(gradient, self.skip.taps, Window(frames, 1, self.stride))
        if (factors := self._factors(frames)) is None:
            inner = convolution_gradient(gradient, self.taps, window, rows.view(frames, -1, width))
        else:
            forth, maps, back = factors
            spectrum = kernels.product(back.T, gradient.flatten(1)).view(len(maps), -1, width)
            inner = kernels.product(forth.T, kernels.product(spectrum, maps.mT).flatten(1), gate=rows.view(frames, -1))
        return self.graph.gradient(inner, skip if self.skips else None, None if first else hidden).view_as(hidden)


class Body(nn.Module):
    def __init__(self, blocks: list[Block]) -> None:
        super().__init__()
        self.blocks: Layers[Block] = Layers(blocks)

    def forward(self, sequences: Tensor) -> Tensor:
        persons, frames, joints, _ = sequences.shape
        hidden = sequences.transpose(0, 1).reshape(frames, -1).contiguous()
        if routine() == "kernels" and hidden.requires_grad:
            hidden = _Blocks.apply(hidden, self.blocks)
        else:
            for block in self.blocks:
                hidden, _ = block(hidden)
        return hidden.sum(0).view(persons, joints, -1).sum(1) / (len(hidden) * joints)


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
        super().__init__(plain, Body(blocks), chunk=400_000 // len(blocks[0].bias))
