"""MS-G3D, folded. The graphs' rows are ordered so that each product lands in the layout that the next one reads."""

from typing import TYPE_CHECKING, Any

import torch
from einops import rearrange
from torch import Tensor, nn

from skelbbc.classifiers.folded.layers import Constants, Layers, Map, Skip, TemporalUnit, merged
from skelbbc.classifiers.folded.mixing import Mixing
from skelbbc.classifiers.folded.network import Blocks, FoldedGraphNetwork
from skelbbc.classifiers.folded.products import product

if TYPE_CHECKING:  # the plain network's module imports this one
    from skelbbc.classifiers import msg3d


class GraphUnit(Constants):
    def __init__(self, plain: Any, window: int = 1) -> None:
        graph = plain.graph.double() + plain.A_res
        super().__init__()
        self.mixing = Mixing(rearrange(graph, "(k a v) u -> (v a k) u", a=window, v=graph.shape[1] // window))
        self.map = Map(*merged(*plain.mlp.layers[:2]))

    def forward(self, nodes: Tensor) -> Tensor:
        return self.map(self.mixing(nodes).view(-1, len(self.map.weight)), relu=True)


class WindowUnit(Constants):
    def __init__(self, plain: Any) -> None:
        (windows, unit), (weight, bias) = plain.gcn3d, merged(plain.out_conv, plain.out_bn)
        super().__init__(weight=rearrange(weight, "d c 1 a 1 -> (a c) d"), bias=bias)
        self.window, self.stride, self.unit = windows.window, windows.stride, GraphUnit(unit, windows.window)

    def forward(self, rows: Tensor, frames: int, joints: int) -> Tensor:
        """The rows that `weight` maps."""
        padded = nn.functional.pad(rows.view(-1, frames, joints * rows.shape[1]), (0, 0, *[self.window // 2] * 2))
        starts = torch.arange(0, frames, self.stride, device=rows.device)
        nodes = padded.index_select(1, (starts[:, None] + torch.arange(self.window, device=rows.device)).flatten())
        return self.unit(nodes.view(-1, self.window * joints, rows.shape[1])).view(-1, len(self.weight))


class TemporalBlock(Constants):
    def __init__(self, plain: Any) -> None:
        super().__init__()
        self.unit, self.skip = TemporalUnit(plain), Skip(plain.residual)

    def forward(self, rows: Tensor, frames: int, joints: int, relu: bool = True) -> Tensor:
        return self.unit(rows, frames, joints, self.skip(rows, frames, joints), relu)


class Stage(Constants):
    def __init__(self, factorised: nn.Sequential, units: nn.ModuleList, last: nn.Module) -> None:
        super().__init__()
        self.spatial = GraphUnit(factorised[0])
        self.units: Layers[WindowUnit] = Layers(map(WindowUnit, units))
        _, first, second = factorised
        self.first, self.second, self.last = map(TemporalBlock, (first, second, last))
        self.stride = self.first.unit.stride

    def forward(self, rows: Tensor, frames: int, joints: int) -> Tensor:
        kept = -(-frames // self.stride)
        outputs = self.first(self.spatial(rows.view(-1, joints, rows.shape[1])), frames, joints)
        outputs = self.second(outputs, kept, joints, relu=False)
        for n, unit in enumerate(self.units, 1):
            outputs = product(unit(rows, frames, joints), unit.weight, unit.bias, outputs, relu=n == len(self.units))
        return self.last(outputs, kept, joints)


class FoldedMSG3D(FoldedGraphNetwork):
    def __init__(self, plain: "msg3d.MSG3D") -> None:
        stages = [Stage(*stage) for stage in plain.stages]
        super().__init__(plain, Blocks(stages), chunk=200_000 // len(stages[0].spatial.map.bias))
