"""The official programs' checkpoints: their variants, and the inputs that they were trained on."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from skelbbc.classifiers.layers import body_and_head
from skelbbc.core.models import freeze
from skelbbc.core.weights import Weights
from skelbbc.motion.padding import lone_actor_twice, looped
from skelbbc.motion.resample import resized

PIPELINES = {"sttformer": "ctrgcn"}  # of the networks that are trained on another's


def completed_stgcn(weights: Weights) -> Weights:
    """ST-GCN may have been trained with fewer graph parts, or without edge importance. Zeros and ones stand in."""
    if (graph := weights.get("A")) is None or graph.ndim != 3 or not 0 < len(graph) <= 3:
        return weights
    if not any(key.startswith("edge_importance.") for key in weights):
        blocks = range(sum(key.endswith(".gcn.conv.weight") for key in weights))
        weights = weights | {f"edge_importance.{block}": torch.ones_like(graph) for block in blocks}
    return {
        key: torch.cat([value, value.new_zeros(len(value) // len(graph) * (3 - len(graph)), *value.shape[1:])])
        if value.ndim and (key == "A" or key.startswith("edge_importance.") or ".gcn.conv." in key)
        else value
        for key, value in weights.items()
    }


def without_positions(weights: Weights) -> Weights:
    """STTFormer saves its tables of positions, which are computed here."""
    return {key: value for key, value in weights.items() if not key.endswith(".pes.pe")}


def z_up(clips: Tensor) -> Tensor:
    x, y, z = clips.unbind(-1)
    return torch.stack([x, -z, y], -1)


def looped_with_z_up(clips: Tensor) -> Tensor:
    return z_up(looped(clips))


def in_120_frames(clips: Tensor) -> Tensor:
    return resized(clips, 120)


def official_adapter(pipeline: str, classes: int) -> Callable[[Tensor], Tensor] | None:
    """From the clips of a store that `pipeline` made to what that program gives its network, where the two differ."""
    if pipeline == "ctrgcn" and classes == 120:
        return lone_actor_twice
    return {"msg3d": looped_with_z_up, "pyskl": z_up}.get(pipeline)


class Adapted(nn.Module):
    """A network behind a differentiable change of its input."""

    def __init__(self, adapter: Callable[[Tensor], Tensor], network: nn.Module) -> None:
        super().__init__()
        self.adapter, self.network = adapter, network

    def forward_features(self, clips: Tensor) -> Tensor:
        return body_and_head(self.network).forward_features(self.adapter(clips))

    def forward_head(self, features: Tensor) -> Tensor:
        return body_and_head(self.network).forward_head(features)

    def forward(self, clips: Tensor) -> Tensor:
        return self.network(self.adapter(clips))

    def folded(self) -> nn.Module:
        return Adapted(self.adapter, freeze(self.network))


def with_official_inputs(model: nn.Module, name: str, classes: int) -> nn.Module:
    """Give a model the input that an official program trained it on, such as MS-G3D's looped clips with z up.

    The change is differentiable, so attacks still move the store's own coordinates.

    Args:
        model: A classifier with official weights.
        name: The pipeline that prepared the store: `stgcn`, `ctrgcn`, `sgn`, `msg3d` or `pyskl`. `sttformer` takes
            CTR-GCN's clips, and resizes them to 120 frames.
        classes: The number of classes. CTR-GCN prepares NTU 120 differently from NTU 60.

    Returns:
        `model` behind that pipeline's adapter, in eval mode; or `model` itself if it needs no adapter.

    Example:
        >>> joint = torch.tensor([1.0, 2.0, 3.0]).view(1, 1, 1, 1, 3)  # y is up
        >>> with_official_inputs(nn.Flatten(), "pyskl", 60)(joint)  # z is up
        tensor([[ 1., -3.,  2.]])
    """
    model = Adapted(in_120_frames, model).eval() if name == "sttformer" else model
    adapter = official_adapter(PIPELINES.get(name, name), classes)
    return model if adapter is None else Adapted(adapter, model).eval()
