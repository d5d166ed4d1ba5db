"""Clips as PyTorch Geometric graphs, for users' own graph networks."""

from typing import TYPE_CHECKING

import torch
from einops import rearrange
from torch.utils.data import Dataset

from skelbbc.core.examples import Examples
from skelbbc.motion import Skeleton
from skelbbc.motion.kinematics import presence

if TYPE_CHECKING:
    from torch_geometric.data import Data


class Graphs(Dataset["Data"]):
    """A node for each joint of each person, with `x` (nodes, frames, axes) and `present` (nodes, frames); `y` is the
    label. Bones are undirected edges, and none joins two persons."""

    def __init__(self, examples: Examples, skeleton: Skeleton) -> None:
        self.examples, self.edges = examples, skeleton.graph.edge_index

    def __len__(self) -> int:
        return len(self.examples)

    def __getitem__(self, row: int) -> "Data":
        from torch_geometric.data import Data  # takes seconds to import

        clip, label = self.examples[row]
        persons, _, joints, _ = clip.shape
        return Data(
            x=rearrange(clip, "m t v c -> (m v) t c"),
            edge_index=(self.edges[:, None] + joints * torch.arange(persons)[:, None]).flatten(1),
            present=presence(clip).repeat_interleave(joints, 0),
            y=label[None],
        )
