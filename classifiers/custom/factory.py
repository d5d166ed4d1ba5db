"""From `file.py:Name`, `package.module:Name` or `model.onnx` to a module."""

import hashlib
import inspect
import posixpath
from collections.abc import Callable, Iterable
from pathlib import Path

from torch import nn

from skelbbc.classifiers.custom.black_boxes import as_module, onnx_model
from skelbbc.classifiers.custom.inputs import edges, input_size
from skelbbc.classifiers.custom.interface import Interface, Problem
from skelbbc.core import plugins
from skelbbc.core.annotations import parameters_of
from skelbbc.core.black_box import BlackBox
from skelbbc.core.errors import DataError, UsageError
from skelbbc.core.weights import differences, first_of, read_weights


def is_onnx(name: str) -> bool:
    return name.lower().endswith(".onnx")


def is_custom(name: str) -> bool:
    return is_onnx(name) or ":" in name or name.endswith(".py")


def resolved(name: str) -> str:
    return str(Path(name).expanduser().absolute()) if is_onnx(name) else plugins.resolved(name)


def source_hash(name: str) -> str:
    """Of the file that `build` has read."""
    if not is_onnx(name):
        return plugins.source_hash(name)
    with Path(name).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def build(name: str, problem: Problem, interface: Interface) -> nn.Module:
    """`Name` is a model, or a class or function that makes one. A function that needs one argument, which is none of
    those that a factory is offered, is itself the victim."""
    classes = interface.classes or problem.classes
    if is_onnx(name):
        return onnx_model(Path(name), classes)
    found = plugins.load_object(name)
    if callable(found) and not isinstance(found, nn.Module):
        found = _made(name, found, problem, interface)
    if (module := as_module(found, classes)) is None:
        raise DataError(
            f"{name}: gives a {type(found).__name__}, which is neither an nn.Module nor a function, and has no "
            "predict_proba."
        )
    return module


def _offered(problem: Problem, interface: Interface) -> dict[str, object]:
    """The arguments that a factory may ask for by name."""
    axes = ("persons", "frames", "joints") if problem.joints else ("channels", "height", "width")
    shape = (*input_size(problem, interface), *problem.shape[2:])
    counts = {"classes": len(problem.classes), **dict(zip(axes, shape, strict=False))}
    offered: dict[str, object] = {f"{prefix}{key}": n for key, n in counts.items() for prefix in ("", "num_", "n_")}
    if not problem.joints:
        return offered | {"in_channels": problem.shape[0]}
    wants_scores = interface.coordinates == "source" if interface.scores is None else interface.scores
    channels = problem.shape[3] + (problem.has_scores and wants_scores)
    return offered | {"axes": problem.shape[3], "channels": channels, "skeleton": problem.motion.skeleton}


def _made(name: str, factory: Callable[..., object], problem: Problem, interface: Interface) -> object:
    offered = _offered(problem, interface)
    with plugins.explained(f"{name}: cannot make the model"):
        parameters = parameters_of(factory)
        needed = [
            key
            for key, p in parameters.items()
            if p.default is p.empty and p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)
        ]
        if "edge_index" in needed and problem.joints:
            offered["edge_index"] = edges(problem, interface)
        given = {key: offered[key] for key in needed if key in offered} | dict(interface.arguments)
        if not (missing := [key for key in needed if key not in given]):
            return factory(**given)
    if len(missing) == 1 and not given and not inspect.isclass(factory):
        return factory
    raise UsageError(f"{name}: needs the argument '{missing[0]}'. Give it with --arg {missing[0]}=VALUE.")


def _prefix(keys: Iterable[str]) -> str:
    common = posixpath.commonprefix(list(keys))
    return common[: common.rfind(".") + 1]


def load_into(model: nn.Module, path: Path, name: str) -> None:
    if isinstance(model, BlackBox):
        raise UsageError(f"{name}: this is not an nn.Module, so it takes no --weights.")
    weights, expected = read_weights(path, as_saved=True), model.state_dict()
    if weights.keys().isdisjoint(expected):  # one of the two may be inside wrappers, such as `module`
        theirs, ours = _prefix(weights), _prefix(expected)
        renamed = {ours + key.removeprefix(theirs): value for key, value in weights.items()}
        weights = weights if renamed.keys().isdisjoint(expected) else renamed
    if found := differences(weights, expected):
        raise DataError(f"{path}: these weights do not fit {name}: {first_of(found)}.")
    model.load_state_dict(expected | weights)
