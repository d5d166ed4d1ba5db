"""A user's model behind its adapters."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from skelbbc.classifiers.own.black_boxes import BlackBox
from skelbbc.classifiers.own.inputs import Coordinates, arranged, call_on_graphs, edges
from skelbbc.classifiers.own.interface import Interface, Problem
from skelbbc.classifiers.own.outputs import LastSquashing, as_logits, first_tensor
from skelbbc.core import plugins
from skelbbc.core.errors import DataError
from skelbbc.core.models import freeze, is_randomized
from skelbbc.core.streams import Streams


class OwnModel(nn.Module):
    """Maps a store's clips to logits in the store's order of classes."""

    order: Tensor
    edges: Tensor

    def __init__(self, model: nn.Module, name: str, problem: Problem, interface: Interface, unsquash: bool) -> None:
        """With `unsquash`, the logits are what goes into the model's last softmax or sigmoid."""
        super().__init__()
        self.model, self.name, self.interface, self.unsquash = model, name, interface, unsquash
        self.layout, self.persons = interface.layout or problem.layout, problem.shape[0]
        self.coordinates = Coordinates(problem, interface) if problem.joints else nn.Identity()
        self.takes_own_input = False  # the caller has done what `feed` does
        self.register_buffer("order", torch.tensor(interface.order(problem)))
        self.register_buffer("edges", edges(problem, interface) if self.layout == "pyg" else torch.zeros(0))

    @property
    def has_gradients(self) -> bool:
        return not isinstance(self.model, BlackBox)

    @property
    def randomized(self) -> bool:
        """Streams have a row for each clip, so only such a layout can pass them on."""
        return is_randomized(self.model) and self.layout.startswith("N")

    def feed(self, clips: Tensor) -> Any:
        """The tensor that the model takes. For a graph network it is still NMTVC."""
        clips = self.coordinates(clips)
        return clips if self.layout == "pyg" else arranged(clips, self.layout)

    def raw(self, inputs: Tensor, streams: Streams | None = None) -> Tensor:
        """What the model returns for a result of `feed`."""
        advice = "Check --layout, --frames and --scores."
        with plugins.explained(f"{self.name}: fails on an input {self.layout} of shape {tuple(inputs.shape)}", advice):
            if self.layout == "pyg":
                return first_tensor(call_on_graphs(self.model, inputs, self.edges))
            return first_tensor(self.model(inputs) if streams is None else self.model(inputs, streams))

    def forward(self, clips: Tensor, streams: Streams | None = None) -> Tensor:
        inputs, kind = clips if self.takes_own_input else self.feed(clips), self.interface.output or "logits"
        if self.unsquash:
            with LastSquashing() as last:
                self.raw(inputs, streams)
            if last.before is None:
                raise DataError(f"{self.name}: it no longer ends in a softmax or a sigmoid.")
            values, kind = last.before, "logits"
        else:
            values = self.raw(inputs, streams)
        logits = as_logits(values.reshape(inputs.shape[0], -1).float(), kind, len(self.order))
        if self.layout.startswith("(NM)"):
            logits = logits.unflatten(0, (-1, self.persons)).mean(1)
        return logits.index_select(1, self.order)

    def rejection_score(self, clips: Tensor) -> Tensor | None:
        """The model's own, if it has one; of several persons, the highest."""
        if self.layout == "pyg" or (score := getattr(self.model, "rejection_score", None)) is None:
            return None
        with plugins.explained(f"{self.name}: its rejection_score fails"):
            values: Tensor | None = score(clips if self.takes_own_input else self.feed(clips))
            if values is None:
                return None
            return values.reshape(-1, self.persons if self.layout.startswith("(NM)") else 1).amax(1)

    def folded(self) -> nn.Module:
        return copy.deepcopy(self, {id(self.model): freeze(self.model)})
