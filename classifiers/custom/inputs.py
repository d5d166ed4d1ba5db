"""From a store's clips to what a user's model takes. Every step is differentiable."""

import torch
from einops import rearrange
from torch import Tensor, nn

from skelbbc.classifiers.custom.interface import Interface, Problem
from skelbbc.classifiers.official import official_adapter
from skelbbc.core.annotations import parameters_of
from skelbbc.core.layout import to_layout
from skelbbc.core.metadata import read_metadata
from skelbbc.motion.kinematics import presence
from skelbbc.motion.padding import PADDINGS


def joint_order(problem: Problem, interface: Interface) -> Tensor:
    """For each of the model's joints, the store's."""
    order = problem.source.get("order") if interface.coordinates == "source" else None
    return torch.tensor(order or range(problem.shape[2]))


def input_size(problem: Problem, interface: Interface) -> tuple[int, int]:
    """The persons and frames that the model gets. Padded files may have fewer than their store."""
    source = problem.source if interface.coordinates == "source" else {}
    return source.get("persons", problem.shape[0]), source.get("frames", problem.shape[1])


def edges(problem: Problem, interface: Interface) -> Tensor:
    return torch.as_tensor(joint_order(problem, interface).argsort()[problem.motion.skeleton.graph.edge_index])


class Coordinates(nn.Module):
    """Puts clips back where they were recorded, in the files' units, axes, joint order and padding, or passes them
    through an official adapter. Then it appends the scores."""

    order: Tensor
    matrix: Tensor
    shift: Tensor
    mean: Tensor
    deviation: Tensor

    def __init__(self, problem: Problem, interface: Interface) -> None:
        super().__init__()
        self.restores, self.scores, axes = interface.coordinates == "source", bool(interface.scores), problem.shape[3]
        source = problem.source if self.restores else {}
        self.adapter = official_adapter(interface.adapter or "default", len(problem.classes))
        self.padding, (self.persons, self.frames) = source.get("padding", "zeros"), input_size(problem, interface)
        self.register_buffer("order", joint_order(problem, interface))
        self.register_buffer("matrix", torch.tensor(problem.source.get("matrix") or torch.eye(axes).tolist()).float())
        self.register_buffer("shift", torch.tensor(problem.source.get("shift") or [0] * axes).float())
        for name, usual in (("mean", 0), ("deviation", 1)):  # of each coordinate, where the files were normalised
            self.register_buffer(name, torch.tensor(source.get(name, usual)).float(), persistent=False)

    def forward(self, clips: Tensor) -> Tensor:
        if self.adapter is not None:
            clips = self.adapter(clips)
        if self.restores:
            clips = PADDINGS[self.padding](clips)
            # Sums, as mixed precision and TF32 would round matrix products to millimetres.
            turned = (clips.flatten(1, 3)[..., None] * read_metadata("rotations", clips)[:, None]).sum(-2)
            source = ((turned + read_metadata("origins", clips)[:, None])[..., None] * self.matrix).sum(-2) + self.shift
            clips = (source.view_as(clips) - self.mean) / self.deviation * presence(clips)[..., None, None]
        if self.scores:
            clips = torch.cat([clips, read_metadata("scores", clips)[..., None]], -1)
        if self.restores:
            clips = clips[:, : self.persons, : self.frames]
        return clips.index_select(3, self.order)


def arranged(clips: Tensor, layout: str) -> Tensor:
    """A layout of motion without M takes the first person."""
    return to_layout(clips, layout, "NCHW" if "H" in layout else "NMTVC")


def call_on_graphs(model: nn.Module, clips: Tensor, bones: Tensor) -> object:
    """One batch of the graphs that `Store.graphs` yields, whole or by the names of `forward`'s arguments."""
    from torch_geometric.data import Batch, Data  # takes seconds to import

    count, persons, _, joints, _ = clips.shape
    bodies = torch.arange(count * persons, device=clips.device)
    parts = {
        "x": rearrange(clips, "n m t v c -> (n m v) t c"),
        "edge_index": (bones[:, None] + joints * bodies[:, None]).flatten(1),
        "batch": (bodies // persons)[:, None].expand(-1, joints).flatten(),
        "present": presence(clips).flatten(0, 1).repeat_interleave(joints, 0),
        "ptr": torch.arange(count + 1, device=clips.device) * persons * joints,
    }
    if "edge_index" in (wanted := list(parameters_of(model.forward))):
        return model(parts["x"], **{name: parts[name] for name in wanted[1:] if name in parts})
    return model(Batch(_base_cls=Data, **parts))
