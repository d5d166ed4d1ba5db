"""CTR-GCN, folded."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from skelbbc.classifiers.folded.layers import Constants, Map, Skip, TemporalUnit, merged, scale_and_shift, stacked
from skelbbc.classifiers.folded.network import Blocks, FoldedGraphNetwork
from skelbbc.classifiers.folded.products import mixed_by_channel, product, routine

if TYPE_CHECKING:  # the plain network's module imports this one
    from skelbbc.classifiers import ctrgcn


def _tanh_of_difference(first: Tensor, second: Tensor) -> Tensor:
    """On a CPU, a sigmoid takes a quarter of the time of a tanh. In bfloat16 it would round too coarsely near zero."""
    if routine() == "kernels":
        return torch.rsub((2 * first - 2 * second).sigmoid_(), -1, alpha=-2)
    return (first - second).tanh_()


class GraphUnit(Constants):
    """Products with a transposed operand put the channels first, where the graphs of each channel need them."""

    def __init__(self, plain: "ctrgcn.GraphUnit") -> None:
        scale, shift = scale_and_shift(plain.bn)
        values, offsets = stacked([merged(part.conv3) for part in plain.convs])
        weights, biases = stacked([merged(part.conv4) for part in plain.convs])
        # Two more inputs, which are 1 and the shared graph, let one product make the whole graphs.
        refining = torch.cat([weights.flatten(1), biases[:, None]], 1) * plain.alpha
        super().__init__(
            values=(values.view(3, len(scale), -1) * scale[:, None]).flatten(0, 1),
            offsets=(offsets.view(3, -1) * scale).view(-1, 1),
            refining=torch.cat([refining, torch.ones_like(biases)[:, None]], 1).view(3, len(scale), -1),
            shared=torch.stack([torch.ones_like(plain.PA), plain.PA.mT], 1)[:, :, None],
            shift=shift,
        )
        self.ends = Map(*stacked([merged(getattr(part, end)) for end in ("conv1", "conv2") for part in plain.convs]))
        self.down = Map(*merged(*plain.down)) if len(plain.down) else plain.down

    def forward(self, rows: Tensor, frames: int, joints: int) -> Tensor:
        pose = rows.view(-1, frames, joints * rows.shape[1]).sum(1) / frames
        persons = len(pose)
        ends = self.ends(pose.view(-1, rows.shape[1])).T.contiguous().view(2, 3, -1, persons, joints)
        relations = _tanh_of_difference(ends[0, ..., None, :], ends[1, ..., None])
        relations = torch.cat([relations, self.shared.expand(-1, -1, persons, -1, -1)], 1).flatten(2)
        if routine() == "kernels":  # which keep the channels last
            graphs = product(relations.mT, self.refining.mT).view(3, persons, joints, joints, -1)
            values = product(rows, self.values.T, self.offsets[:, 0]).view(persons, frames, joints, 3, -1)
            plus = self.down(rows).view(persons, frames, joints, -1).contiguous()
            return mixed_by_channel(values.movedim(3, 0), graphs, self.shift, plus).flatten(0, 2)
        graphs = product(self.refining, relations).view(3, -1, joints, joints)
        values = product(self.values, rows.T, self.offsets).view(3, -1, frames, joints)
        mixed = self.shift.repeat_interleave(persons)[:, None, None]
        for n, pair in enumerate(zip(values.unbind(), graphs.unbind(), strict=True)):
            mixed = mixed.baddbmm_(*pair) if n else torch.baddbmm(mixed, *pair)
        return torch.add(self.down(rows), mixed.view(len(self.shift), -1).T).contiguous().relu_()


class Block(Constants):
    def __init__(self, plain: "ctrgcn.Block") -> None:
        super().__init__()
        self.graph, self.temporal, self.stride = GraphUnit(plain.gcn1), TemporalUnit(plain.tcn1), plain.tcn1.stride
        self.skip = None if plain.residual is None else Skip(plain.residual)
        self.rectified = plain.rectified

    def forward(self, rows: Tensor, frames: int, joints: int) -> Tensor:
        skip = None if self.skip is None else self.skip(rows, frames, joints)
        mixed = self.graph(rows, frames, joints)
        if self.rectified and skip is not None:
            return (self.temporal(mixed, frames, joints, relu=True) + skip).relu()
        return self.temporal(mixed, frames, joints, skip, relu=True)


class FoldedCTRGCN(FoldedGraphNetwork):
    def __init__(self, plain: "ctrgcn.CTRGCN") -> None:
        blocks = list(map(Block, plain.blocks))
        super().__init__(plain, Blocks(blocks), chunk=800_000 // len(blocks[0].graph.shift))
