"""From the state dicts of pyskl and MMAction2 to the built-in backbones."""

import re
from collections.abc import Callable
from functools import partial
from itertools import count, takewhile
from pathlib import Path
from typing import TypedDict

import torch
from torch import nn

from skelbbc.classifiers.aagcn import AAGCN
from skelbbc.classifiers.ctrgcn import CTRGCN, FEWEST_RELATIONS
from skelbbc.classifiers.recognition import OWN_MODEL
from skelbbc.classifiers.sizes import TEN_BLOCKS, Stages
from skelbbc.classifiers.stgcn import STGCN
from skelbbc.classifiers.stgcnpp import STGCNPP
from skelbbc.core.errors import DataError
from skelbbc.core.weights import Weights, differences, first_of
from skelbbc.motion import Skeleton

_NETWORKS: dict[str, Callable[..., nn.Module]] = {
    "stgcn": STGCN,
    "stgcnpp": STGCNPP,
    "aagcn": AAGCN,
    "2s-agcn": partial(AAGCN, attention=False),
    "ctrgcn": partial(CTRGCN, rectified=True),
}
_WIDTHS, _MOST_BLOCKS = range(8, 1025), 64
_STGCN_KEYS = {
    r"^gcn\.(\d+)\.gcn\.PA$": r"edge_importance.\1",
    r"^gcn\.0\.gcn\.A$": "A",
    r"^gcn\.": "st_gcn_networks.",
    r"\.gcn\.bn\.": ".tcn.0.",
    r"\.tcn\.conv\.": ".tcn.2.",
    r"\.tcn\.bn\.": ".tcn.3.",
    r"\.residual\.conv\.": ".residual.0.",
    r"\.residual\.bn\.": ".residual.1.",
    r"^fc\.": "fcn.",
}


class Shape(TypedDict):
    """What a checkpoint's tensors say of its network."""

    widths: list[int]
    strides: list[int]
    joints: int
    channels: int  # with the score, if there is one
    persons: int | None  # if each has a normalisation of their own
    outputs: int


def size_of(shape: Shape) -> str:
    return "full" if _stages(shape) == TEN_BLOCKS else "custom"


def _stages(shape: Shape) -> Stages:
    return Stages(tuple(shape["widths"]), tuple(shape["strides"]))


def shape_of(path: Path, name: str, weights: Weights) -> Shape:
    """A block has the stride 2 if its skip connection has weights."""
    own, (blocks, unit) = _without_prefixes(weights), ("net", "gcn1") if name == "ctrgcn" else ("gcn", "gcn")
    first = {"ctrgcn": "convs.0.conv3", "aagcn": "conv_d.0", "2s-agcn": "conv_d.0"}.get(name, "conv")
    numbers = list(takewhile(lambda n: f"{blocks}.{n}.{unit}.bn.weight" in own, count()))
    if "fc.weight" not in own:
        raise DataError(f"{path}: this {name} has no classifier, which would be cls_head.fc_cls or cls_head.fc.")
    try:
        _, joints, _ = own[f"{blocks}.0.{unit}.A"].shape
        _, channels, _, _ = own[f"{blocks}.0.{unit}.{first}.weight"].shape
        shape: Shape = {
            "widths": [len(own[f"{blocks}.{n}.{unit}.bn.weight"]) for n in numbers],
            "strides": [1 + (f"{blocks}.{n}.residual.conv.weight" in own) for n in numbers],
            "joints": joints,
            "channels": channels,
            "persons": None if name.startswith("stgcn") else len(own["data_bn.weight"]) // (joints * channels),
            "outputs": len(own["fc.weight"]),
        }
    except (KeyError, TypeError, ValueError, ZeroDivisionError):
        raise DataError(f"{path}: this is not the usual {name} of pyskl or MMAction2. {OWN_MODEL}") from None
    if not 0 < len(numbers) <= _MOST_BLOCKS or not all(width in _WIDTHS for width in shape["widths"]):
        raise DataError(f"{path}: this {name} has unusual widths, {shape['widths']}. {OWN_MODEL}")
    return shape


def untrained(name: str, shape: Shape, skeleton: Skeleton) -> nn.Module:
    persons = shape["persons"] or 1
    return _NETWORKS[name](skeleton, shape["outputs"], axes=shape["channels"], size=_stages(shape), persons=persons)


def loaded(path: Path, name: str, weights: Weights, skeleton: Skeleton) -> nn.Module:
    """The network alone, in eval mode. It takes what the toolkit's preprocessing gives."""
    shape = shape_of(path, name, weights)
    check_joints(path, name, shape, skeleton)
    with torch.random.fork_rng(devices=[]):
        network = untrained(name, shape, skeleton)
    own = {key: value for key, value in _without_prefixes(weights).items() if key != "A"}  # which nothing reads
    own = {"stgcn": _as_official_stgcn, "ctrgcn": _as_official_ctrgcn}.get(name, dict)(own)
    if mismatches := differences(own, network.state_dict()):
        raise DataError(
            f"{path}: this is not the usual {name} of pyskl or MMAction2: {first_of(mismatches)}. {OWN_MODEL}"
        )
    network.load_state_dict(network.state_dict() | own)
    return network.eval()


def check_joints(path: Path, name: str, shape: Shape, skeleton: Skeleton) -> None:
    if shape["joints"] != len(skeleton.joints):
        usual = {25: " (NTU's)", 17: " (COCO's)", 21: " (a hand's)"}.get(shape["joints"], "")
        raise DataError(
            f"{path}: this {name} of pyskl or MMAction2 takes {shape['joints']} joints{usual}, but the data's "
            f"skeleton, {skeleton.name}, has {len(skeleton.joints)}."
        )


def _without_prefixes(weights: Weights) -> Weights:
    return {re.sub(r"^cls_head\.fc(_cls)?\.", "fc.", k.removeprefix("backbone.")): v for k, v in weights.items()}


def _as_official_stgcn(weights: Weights) -> Weights:
    """Only the names differ. A block's graph that is not the first block's stays, as an unexpected key."""
    official = {}
    for key, value in weights.items():
        if re.fullmatch(r"gcn\.[1-9]\d*\.gcn\.A", key) and torch.equal(value, weights["gcn.0.gcn.A"]):
            continue
        for theirs, ours in _STGCN_KEYS.items():
            key = re.sub(theirs, ours, key)
        official[key] = value[..., None, None] if key == "fcn.weight" else value
    return official


def _as_official_ctrgcn(weights: Weights) -> Weights:
    """Their graphs are the transposes of the official ones. Where they have fewer relations, zeros fill up."""
    official = {}
    for key, value in weights.items():
        key = re.sub(r"^net\.(\d{1,9})\.", lambda match: f"l{int(match[1]) + 1}.", key)
        if key.endswith(".gcn1.A") and value.ndim == 3:
            key, value = key.removesuffix("A") + "PA", value.mT
        elif (end := re.fullmatch(r"(.*\.convs\.\d\.conv)([12])(\.\w+)", key)) and value.ndim:
            key, value = f"{end[1]}{3 - int(end[2])}{end[3]}", _filled_up(value)
        elif key.endswith(".conv4.weight") and value.ndim == 4:
            value = -_filled_up(value.transpose(0, 1)).transpose(0, 1)
        official[key] = value
    return official


def _filled_up(rows: torch.Tensor) -> torch.Tensor:
    return torch.cat([rows, rows.new_zeros(max(0, FEWEST_RELATIONS - len(rows)), *rows.shape[1:])])
