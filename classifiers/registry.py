"""The built-in classifiers, by name and size."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from torch import nn

from skelbbc.classifiers.aagcn import AAGCN
from skelbbc.classifiers.ctrgcn import CTRGCN
from skelbbc.classifiers.msg3d import MSG3D
from skelbbc.classifiers.official import completed_stgcn, without_positions
from skelbbc.classifiers.pyskl import networks as pyskl
from skelbbc.classifiers.recognition import OWN_MODEL, pyskl_network, recognise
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
# Its authors' weights for the first so many of `STREAMS`. Any other choice of streams gets equal ones.
_STREAM_WEIGHTS = {
    "ctrgcn": (0.6, 0.6, 0.4, 0.4),
    "sttformer": (0.6, 0.6, 0.4),
    **dict.fromkeys(("stgcnpp", "aagcn", "2s-agcn"), (1, 1, 0.5, 0.5)),
}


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
        name: `stgcn`, `ctrgcn`, `sgn`, `msg3d`, `stgcnpp`, `aagcn`, `2s-agcn` or `sttformer`.
        skeleton: The joints and bones of the data.
        classes: The number of classes.
        axes: The coordinates of a joint: 3, or 2 for keypoints from video.
        size: `full` (the official network), `small` or `tiny`.
        persons: The number of persons in a clip. CTR-GCN, MS-G3D and the AGCNs refuse any other number.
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
    weights = dict(zip(STREAMS, _STREAM_WEIGHTS.get(name, ()), strict=False))
    return Fusion(skeleton, networks, weights if weights.keys() == set(streams) else {})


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
            the order of `streams`. A checkpoint of pyskl or MMAction2 gives its network alone, which takes what that
            toolkit's preprocessing makes; `skelbbc.runs.train` adds the preprocessing.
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
    files = [_read(each, name) for each in paths]
    if any(map(pyskl_network, files)):
        return _of_pyskl(paths[0], name, files, skeleton, classes, streams)
    weights = _joined(files, streams)
    model, size, mismatches = load_nearest(
        weights,
        lambda each: create(name, skeleton, classes, axes=axes, size=each, persons=persons, streams=streams),
        size,
    )
    if mismatches:
        advice = "Check the size, the streams and the dataset." if recognise(paths[0], weights) else OWN_MODEL
        raise DataError(
            f"{', '.join(map(str, paths))}: these weights do not fit the {size} {name} for {persons} × "
            f"{len(skeleton.joints)} joints and {classes} classes: {first_of(mismatches)}. {advice}"
        )
    return model, size


def check_network(path: Path, weights: Weights, name: str) -> None:
    if (found := recognise(path, weights)) not in (None, name):
        raise DataError(f"{path}: these weights are for {found}, not {name}. Try --classifier {found}.")


def _read(path: Path, name: str) -> Weights:
    check_network(path, weights := read_weights(path), name)
    return {"stgcn": completed_stgcn, "sttformer": without_positions}.get(name, dict)(weights)


def _of_pyskl(
    path: Path, name: str, files: list[Weights], skeleton: Skeleton, classes: int, streams: tuple[str, ...]
) -> tuple[nn.Module, str]:
    if len(files) > 1 or streams != JOINTS:
        raise UsageError("The streams of pyskl and MMAction2 are part of their preprocessing. Use skelbbc.runs.train.")
    if (shape := pyskl.shape_of(path, name, files[0]))["outputs"] != classes:
        raise DataError(f"{path}: this {name} has {shape['outputs']} classes, not {classes}.")
    return pyskl.loaded(path, name, files[0], skeleton), pyskl.size_of(shape)


def _joined(files: list[Weights], streams: tuple[str, ...]) -> Weights:
    if len(files) == 1 and (streams == JOINTS or all(key.startswith("networks.") for key in files[0])):
        return files[0]
    if len(files) != len(streams):
        raise UsageError(f"Give --weights once for each stream, in this order: {', '.join(streams)}.")
    return {
        key if key.startswith("networks.") else f"networks.{stream}.{key}": value
        for stream, weights in zip(streams, files, strict=True)
        for key, value in weights.items()
    }
