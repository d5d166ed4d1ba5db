"""ST-GCN, folded. Frames are the outermost axis, so that a product along them needs no copy."""

from typing import TYPE_CHECKING, Any

import torch
from einops import rearrange
from torch import Tensor, nn

from skelbbc.classifiers.folded import fourier
from skelbbc.classifiers.folded.kernels import Window
from skelbbc.classifiers.folded.layers import Constants, merged, scale_and_shift
from skelbbc.classifiers.folded.mixing import NARROW, Mixing
from skelbbc.classifiers.folded.network import FoldedGraphNetwork
from skelbbc.classifiers.folded.products import convolved, product

if TYPE_CHECKING:  # the plain network's module imports this one
    from skelbbc.classifiers import stgcn

_POSE_MAP = 20_000  # the most weights of a `PoseUnit` for each input channel


class GraphUnit(Constants):
    """From poses to rows of channels, with its ReLU."""

    def __init__(self, graph: Tensor, weight: Tensor, table: Tensor) -> None:
        super().__init__(weight=weight.flatten(0, 1), table=table)
        self.mixing = Mixing(rearrange(graph, "k v w -> (w k) v"))

    def forward(self, poses: Tensor) -> Tensor:
        mixed = self.mixing(poses).view(-1, len(self.weight))
        return product(mixed, self.weight, self.table, relu=True)


class PoseUnit(Constants):
    """The same on a few channels, where one map of the whole pose is faster."""

    def __init__(self, graph: Tensor, weight: Tensor, table: Tensor) -> None:
        super().__init__(
            weight=torch.einsum("kvw,kcd->vcwd", graph, weight).flatten(2).flatten(0, 1), bias=table.flatten()
        )

    def forward(self, poses: Tensor) -> Tensor:
        return product(poses.flatten(1), self.weight, self.bias, relu=True)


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

    def forward(self, hidden: Tensor) -> Tensor:
        """From and to (frames, persons·joints·channels)."""
        width, frames, inputs = len(self.bias), len(hidden), self.inputs
        rows, window = self.graph(hidden.view(-1, self.joints, inputs)), Window(frames, self.taps.shape[1], self.stride)
        skip = hidden.view(frames, -1, inputs)
        if self.skip is not None:
            skip = convolved(skip, self.skip.taps, self.skip.bias, Window(frames, 1, self.stride))

        if not fourier.is_cheaper(frames, window.taps, self.stride, width):
            plus = skip if self.skips else None
            return convolved(rows.view(frames, -1, width), self.taps, self.bias, window, plus, relu=True).flatten(1)

        if (key := (frames, rows.dtype, rows.device)) not in self.factors:
            self.factors[key] = fourier.factors(self.taps[:, :, 0].mT, frames, self.stride)
        forth, maps, back = self.factors[key]
        spectrum = product(forth, rows.view(frames, -1)).view(len(maps), -1, width)
        spectrum, bias = product(spectrum, maps).view(len(maps), -1), self.bias.repeat(spectrum.shape[1])
        return product(back, spectrum, bias, skip.view(window.kept, -1) if self.skips else None, relu=True)


class Body(nn.Sequential):
    def forward(self, sequences: Tensor) -> Tensor:
        hidden = super().forward(sequences.transpose(0, 1).reshape(sequences.shape[1], -1).contiguous())
        count = len(hidden) * sequences.shape[2]
        return torch.as_tensor(hidden.sum(0).view(*sequences.shape[0:3:2], -1).sum(1) / count)


class FoldedSTGCN(FoldedGraphNetwork):
    def __init__(self, plain: "stgcn.STGCN") -> None:
        pairs = zip(plain.st_gcn_networks, plain.edge_importance, strict=True)
        blocks = [Block(block, plain.A.double() * importance) for block, importance in pairs]
        super().__init__(plain, Body(*blocks), chunk=400_000 // len(blocks[0].bias))
