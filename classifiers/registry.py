"""The built-in classifiers, by name and size."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from torch import nn

from skelbbc.classifiers.aagcn import AAGCN
from skelbbc.classifiers.ctrgcn import CTRGCN
from skelbbc.classifiers.msg3d import MSG3D
from skelbbc.classifiers.official import completed_stgcn
from skelbbc.classifiers.sgn import SGN
from skelbbc.classifiers.sizes import load_nearest
from skelbbc.classifiers.stgcn import STGCN
from skelbbc.classifiers.stgcnpp import STGCNPP
from skelbbc.classifiers.streams import STREAMS, Fusion, parse_streams
from skelbbc.classifiers.sttformer import STTFormer
from skelbbc.core.errors import DataError, UsageError, choose
from skelbbc.core.weights import Weights, first_of, read_weights
from skelbbc.motion import Skeleton

CLASSIFIERS: dict[str, Callable[..., nn.Module]] = {
    "stgcn": STGCN,
    "ctrgcn": CTRGCN,
    "sgn": SGN,
    "msg3d": MSG3D,
    "stgcnpp": STGCNPP,
    "aagcn": AAGCN,
    "2s-agcn": partial(AAGCN, attention=False),
    "sttformer": STTFormer,
}
JOINTS = ("joint",)


def create(
    name: str,
    skeleton: Skeleton,
    classes: int,
    *,
    axes: int = 3,
    size: str = "full",
    persons: int = 2,
    streams: Sequence[str] = JOINTS,
) -> nn.Module:
    """Make an untrained classifier of skeleton motion.

    Args:
        name: `stgcn`, `ctrgcn`, `sgn` or `msg3d`.
        skeleton: The joints and bones of the data.
        classes: The number of classes.
        axes: The coordinates of a joint: 3, or 2 for keypoints from video.
        size: `full` (the official network), `small` or `tiny`.
        persons: The number of persons in a clip. CTR-GCN and MS-G3D refuse any other number.
        streams: What the network reads: `joint`, `bone`, `joint-motion`, `bone-motion`, or `all`. Each stream gets a
            network, and their logits are added. The model always takes joint positions.

    Returns:
        A module from clips `(clips, persons, frames, joints, axes)` to logits, in train mode.

    Example:
        >>> data = skelbbc.open_data("synthetic")
        >>> model = create("stgcn", data.domain.skeleton, 13, size="tiny", streams=["joint", "bone"])
        >>> model(data.batch(range(4)).inputs).shape
        torch.Size([4, 13])
    """
    kind, streams = choose("classifier", name, CLASSIFIERS), parse_streams(streams)
    networks = {stream: kind(skeleton, classes, axes=axes, size=size, persons=persons) for stream in streams}
    if streams == JOINTS:
        return networks["joint"]
    official = name == "ctrgcn" and len(streams) == len(STREAMS)
    return Fusion(skeleton, networks, dict(zip(STREAMS, (0.6, 0.6, 0.4, 0.4), strict=True)) if official else {})


def load(
    path: str | Path | Sequence[Path],
    name: str,
    skeleton: Skeleton,
    classes: int,
    *,
    axes: int = 3,
    size: str | None = None,
    persons: int = 2,
    streams: Sequence[str] = JOINTS,
) -> tuple[nn.Module, str]:
    """Load a classifier of skeleton motion from a weights file. No code from the file is run.

    Args:
        path: A state dict, as safetensors or from `torch.save`. Streams that were trained apart have a path each, in
            the order of `streams`.
        name, skeleton, classes, axes, persons, streams: As for `create`.
        size: `full`, `small` or `tiny`. By default it is the size that the weights fit.

    Returns:
        The classifier in eval mode, and its size.

    Raises:
        DataError: The file cannot be read, or its weights do not fit.

    Example:
        >>> skeleton = skelbbc.open_data("synthetic").domain.skeleton
        >>> torch.save(skelbbc.classifiers.create("sgn", skeleton, 13, size="tiny").state_dict(), "sgn.pt")
        >>> model, size = load("sgn.pt", "sgn", skeleton, 13)
        >>> size, model.training
        ('tiny', False)
    """
    paths, streams = [Path(path)] if isinstance(path, str | Path) else list(path), parse_streams(streams)
    weights = _joined(paths, name, streams)
    model, size, mismatches = load_nearest(
        weights,
        lambda each: create(name, skeleton, classes, axes=axes, size=each, persons=persons, streams=streams),
        size,
    )
    if mismatches:
        raise DataError(
            f"{', '.join(map(str, paths))}: these weights do not fit the {size} {name} for {persons} × "
            f"{len(skeleton.joints)} joints and {classes} classes: {first_of(mismatches)}. {_advice(weights, name)}"
        )
    return model, size


def _joined(paths: list[Path], name: str, streams: tuple[str, ...]) -> Weights:
    files = [completed_stgcn(path, read_weights(path)) if name == "stgcn" else read_weights(path) for path in paths]
    if len(files) == 1 and (streams == JOINTS or all(key.startswith("networks.") for key in files[0])):
        return files[0]
    if len(files) != len(streams):
        raise UsageError(f"Give --weights once for each stream, in this order: {', '.join(streams)}.")
    return {
        key if key.startswith("networks.") else f"networks.{stream}.{key}": value
        for stream, weights in zip(streams, files, strict=True)
        for key, value in weights.items()
    }


def _advice(weights: Weights, name: str) -> str:
    marks = {"stgcn": "st_gcn_networks.", "ctrgcn": "gcn1.PA", "sgn": "compute_g1.", "msg3d": "gcn3d1."}
    other = next((kind for kind, mark in marks.items() if any(mark in key for key in weights)), name)
    return "Check the size, the streams and the dataset." if other == name else f"Try --classifier {other}."
