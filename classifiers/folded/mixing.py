"""Products of one fixed graph with the nodes of many poses."""

from typing import Protocol

import torch
from torch import Tensor

from skelbbc.classifiers.folded.layers import Constants
from skelbbc.classifiers.folded.products import product

NARROW = 8  # below so many channels, a batched product is many times slower than its count of multiplications
_SPARSE = 0.1  # the most entries that are not zero, as a fraction


class Mixing(Constants):
    """From (poses, nodes, channels) to (poses, rows of the graph, channels)."""

    def __init__(self, graph: Tensor) -> None:
        super().__init__(graph=graph)
        self.sparse = bool(graph.count_nonzero() <= _SPARSE * graph.numel())
        self._sums: dict[torch.dtype, tuple[_RowSums, _RowSums]] = {}

    def forward(self, nodes: Tensor) -> Tensor:
        if nodes.shape[2] < NARROW:
            return product(nodes.mT.flatten(0, 1), self.graph.T).view(len(nodes), nodes.shape[2], -1).mT.contiguous()
        if not self.sparse or nodes.is_cuda or torch.compiler.is_compiling() or nodes.dtype == torch.bfloat16:
            return product(self.graph.expand(len(nodes), -1, -1), nodes)
        if nodes.dtype not in self._sums:
            self._sums[nodes.dtype] = _RowSums(self.graph), _RowSums(self.graph.T)
        return _SparseProduct.apply(nodes, *self._sums[nodes.dtype])


class _RowSums:
    """A sparse matrix's product with each pose, as weighted sums of rows."""

    def __init__(self, matrix: Tensor) -> None:
        self.matrix, self.entries, self.poses = matrix, int(matrix.count_nonzero()), 0

    def __call__(self, nodes: Tensor) -> Tensor:
        poses, _, channels = nodes.shape
        if poses > self.poses:
            self._list(poses)
        columns, weights = self.columns[: poses * self.entries], self.weights[: poses * self.entries]
        rows, starts = nodes.reshape(-1, channels).contiguous(), self.starts[: poses * len(self.matrix)]
        sums, *_ = torch.embedding_bag(rows, columns, starts, False, 0, False, weights)
        return sums.view(poses, -1, channels)

    def _list(self, poses: int) -> None:
        used, pose = self.matrix != 0, torch.arange(poses)[:, None]
        self.columns = (used.nonzero()[:, 1] + used.shape[1] * pose).flatten().int()
        self.starts = (used.sum(1).cumsum(0) - used.sum(1) + self.entries * pose).flatten().int()
        self.weights, self.poses = self.matrix[used].repeat(poses), poses


class _Context(Protocol):
    products: tuple[_RowSums, _RowSums]


class _SparseProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: _Context, nodes: Tensor, sums: _RowSums, transposed: _RowSums) -> Tensor:
        ctx.products = transposed, sums
        return sums(nodes.detach())

    @staticmethod
    def backward(ctx: _Context, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _SparseProduct.apply(gradient, *ctx.products), None, None
