"""The built-in classifiers, by name and size."""

from collections.abc import Callable, Sequence
from pathlib import Path

from torch import nn

from skelbbc.classifiers.ctrgcn import CTRGCN
from skelbbc.classifiers.msg3d import MSG3D
from skelbbc.classifiers.official import completed_stgcn
from skelbbc.classifiers.sgn import SGN
from skelbbc.classifiers.sizes import load_nearest
from skelbbc.classifiers.stgcn import STGCN
from skelbbc.classifiers.streams import STREAMS, Fusion, parse_streams
from skelbbc.core.errors import DataError, UsageError, choose
from skelbbc.core.weights import Weights, first_of, read_weights
from skelbbc.motion import Skeleton

CLASSIFIERS: dict[str, Callable[..., nn.Module]] = {"stgcn": STGCN, "ctrgcn": CTRGCN, "sgn": SGN, "msg3d": MSG3D}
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
    """A backbone, or one for each of `streams`. CTR-GCN and MS-G3D take clips of exactly so many `persons`."""
    kind, streams = choose("classifier", name, CLASSIFIERS), parse_streams(streams)
    networks = {stream: kind(skeleton, classes, axes=axes, size=size, persons=persons) for stream in streams}
    if streams == JOINTS:
        return networks["joint"]
    official = name == "ctrgcn" and len(streams) == len(STREAMS)
    return Fusion(skeleton, networks, dict(zip(STREAMS, (0.6, 0.6, 0.4, 0.4), strict=True)) if official else {})


def load(
    path: Path | Sequence[Path],
    name: str,
    skeleton: Skeleton,
    classes: int,
    *,
    axes: int = 3,
    size: str | None = None,
    persons: int = 2,
    streams: Sequence[str] = JOINTS,
) -> tuple[nn.Module, str]:
    """A classifier in eval mode with the weights in `path`, and its size: the one that fits, unless `size` is given.

    Streams that were trained apart have a path each, in the order of `streams`.
    """
    paths, streams = [Path(path)] if isinstance(path, str | Path) else list(path), parse_streams(streams)
    weights = _joined(paths, name, streams)
    model, size, faults = load_nearest(
        weights,
        lambda each: create(name, skeleton, classes, axes=axes, size=each, persons=persons, streams=streams),
        size,
    )
    if faults:
        raise DataError(
            f"{', '.join(map(str, paths))}: these weights do not fit the {size} {name} for {persons} × "
            f"{len(skeleton.joints)} joints and {classes} classes: {first_of(faults)}. {_advice(weights, name)}"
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
