"""ST-GCN++, folded."""

from typing import TYPE_CHECKING, Any

import torch
from einops import rearrange
from torch import Tensor, nn

from skelbbc.classifiers import layers
from skelbbc.classifiers.folded.layers import Constants, Map, Skip, TemporalUnit, merged, scale_and_shift
from skelbbc.classifiers.folded.mixing import Mixing
from skelbbc.classifiers.folded.network import Blocks, FoldedGraphNetwork
from skelbbc.classifiers.folded.products import product

if TYPE_CHECKING:  # the plain network's module imports this one
    from skelbbc.classifiers import stgcnpp


class GraphUnit(Constants):
    """The graph goes first. Where the width changes, the skip connection is a fourth graph: the identity."""

    def __init__(self, plain: Any) -> None:
        graph, (scale, shift) = plain.A.double(), scale_and_shift(plain.bn)
        weight = rearrange(plain.conv.weight.double(), "(k d) c 1 1 -> k c d", k=len(graph)) * scale
        table = graph.sum(1).T @ plain.conv.bias.double().view(len(graph), -1) * scale + shift
        if projects := len(plain.down) > 0:
            down, bias = merged(*plain.down)
            graph = torch.cat([graph, torch.eye(graph.shape[1]).to(graph)[None]])
            weight, table = torch.cat([weight, down.flatten(1).T[None]]), table + bias
        super().__init__(weight=weight.flatten(0, 1), table=table)
        self.mixing, self.projects = Mixing(rearrange(graph, "k v w -> (w k) v")), projects

    def forward(self, rows: Tensor, joints: int) -> Tensor:
        mixed = self.mixing(rows.view(-1, joints, rows.shape[1])).view(-1, len(self.weight))
        return product(mixed, self.weight, self.table, None if self.projects else rows, relu=True)


def _padded(values: Tensor, shape: torch.Size) -> Tensor:
    ends = [(0, wanted - size) for wanted, size in zip(shape, values.shape, strict=True)]
    return nn.functional.pad(values, [side for end in reversed(ends) for side in end])


def _as_shared_unit(plain: Any) -> tuple[layers.TemporalUnit, Map]:
    """The branches as those of CTR-GCN, which are equally wide and each end in a BatchNorm; and the map that joins
    them. The channels that fill up a branch have weights of zero."""
    widths = [len(next(branch.parameters())) for branch in plain.branches]
    weight, bias = merged(plain.transform[2], plain.bn)
    with torch.random.fork_rng(devices=[]):
        unit = layers.TemporalUnit(sum(widths), len(widths) * max(widths), 3, len(widths) - 2, plain.stride)
    joint = {key: value.split(widths) for key, value in plain.transform[0].state_dict().items() if value.ndim}
    for number, (ours, theirs) in enumerate(zip(unit.to(plain.bn.weight).branches, plain.branches, strict=True)):
        sources = [value for value in theirs.state_dict().values() if value.ndim]
        sources += [parts[number] for parts in joint.values()]
        for target, source in zip((value for value in ours.state_dict().values() if value.ndim), sources, strict=True):
            target.copy_(_padded(source, target.shape))
    shape = torch.Size([len(weight), max(widths)])
    return unit, Map(torch.cat([_padded(part, shape) for part in weight.flatten(1).split(widths, 1)], 1), bias)


class Block(Constants):
    def __init__(self, plain: layers.ResidualBlock) -> None:
        super().__init__()
        unit, self.joining = _as_shared_unit(plain.tcn)
        self.graph, self.branches, self.stride = GraphUnit(plain.gcn), TemporalUnit(unit), unit.stride
        self.skip = None if plain.residual is None else Skip(plain.residual)

    def forward(self, rows: Tensor, frames: int, joints: int) -> Tensor:
        branches = self.branches(self.graph(rows, joints), frames, joints, relu=True)
        return self.joining(branches, None if self.skip is None else self.skip(rows, frames, joints), relu=True)


class FoldedSTGCNPP(FoldedGraphNetwork):
    def __init__(self, plain: "stgcnpp.STGCNPP") -> None:
        blocks = list(map(Block, plain.blocks))
        super().__init__(plain, Blocks(blocks), chunk=400_000 // len(blocks[0].joining.bias))
