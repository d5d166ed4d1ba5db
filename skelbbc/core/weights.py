"""Weights on disk. Reading a file never runs code from it."""

import hashlib
import json
import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from skelbbc.core.errors import DataError, reason
from skelbbc.core.files import atomic

Weights = dict[str, Tensor]


_ADVICE = "Give a state dict of plain tensors."
_WRAPPERS = ("state_dict", "model_state_dict", "model_state", "model", "net", "weights")


class _Ignored:
    """Stands in for what checkpoints keep beside their weights, such as the best accuracy as a NumPy number."""

    def __init__(self, *_: object) -> None: ...

    def __setstate__(self, state: object) -> None: ...


_WRAPPED = re.compile(r"^((module|_orig_mod)\.)+")
_BESIDE = (
    *(f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("scalar", "_reconstruct")),
    *("numpy.dtype", "numpy.ndarray", "argparse.Namespace"),
    *("mmengine.logging.history_buffer.HistoryBuffer", "builtins.getattr"),  # in MMEngine's logs
)


def write_weights(path: Path, weights: Mapping[str, Tensor], notes: Mapping[str, object] | None = None) -> None:
    """`notes` say what a state dict cannot, such as the inputs that it was trained on."""
    tensors = {key: value.cpu().clone(memory_format=torch.contiguous_format) for key, value in weights.items()}
    with atomic(path) as partial:
        partial.write_bytes(safetensors.torch.save(tensors, {"skelbbc": json.dumps(notes)} if notes else None))


def read_notes(path: Path) -> dict[str, Any]:
    """Empty for a file from elsewhere."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            return dict(json.loads(file.metadata()["skelbbc"]))
    except (safetensors.SafetensorError, OSError, KeyError, TypeError, ValueError):
        return {}


def _content(path: Path, advice: str) -> object:
    if not path.is_file():
        raise DataError(
            f"{path}: {'this is a folder, not a weights file' if path.is_dir() else 'there is no such file'}."
        )
    with path.open("rb") as file:
        is_safetensors = file.read(9)[8:] == b"{"
        file.seek(0)
        try:
            with warnings.catch_warnings(action="ignore"):
                if is_safetensors:
                    return safetensors.torch.load(file.read())
                with torch.serialization.safe_globals([(_Ignored, name) for name in _BESIDE]):
                    return torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:  # an unpickler can raise anything
            cause = reason(error) if is_safetensors else "it is damaged, or holds more than tensors"
            raise DataError(f"{path}: cannot read weights from this file ({cause}). {advice}") from None


def read_configuration(path: Path) -> str:
    """The text of the configuration that pyskl or MMAction2 saved beside the weights. It is empty if there is none."""
    meta = content.get("meta") if isinstance(content := _content(path, _ADVICE), Mapping) else None
    text = meta.get("cfg", meta.get("config")) if isinstance(meta, Mapping) else None
    return text if isinstance(text, str) else ""


def read_weights(path: Path, *, as_saved: bool = False, advice: str = _ADVICE) -> Weights:
    """A state dict from safetensors or `torch.save`, without wrappers such as `state_dict`, or `module.` prefixes
    unless `as_saved`."""
    content = _content(path, advice)
    for key in (*_WRAPPERS, "state_dict"):
        if isinstance(content, Mapping) and isinstance(content.get(key), Mapping):
            content = content[key]
    if isinstance(content, Mapping) and any(str(key).startswith(("optimizer", "param_groups")) for key in content):
        raise DataError(f"{path}: holds an optimiser's state, not a model's. MS-G3D's weights are in weights-….pt.")
    if not isinstance(content, Mapping) or not content or not all(isinstance(v, Tensor) for v in content.values()):
        raise DataError(f"{path}: this file holds no state dict of tensors.")
    weights = {str(key) if as_saved else _WRAPPED.sub("", str(key)): value for key, value in content.items()}
    if broken := [key for key, value in weights.items() if not (value < torch.inf).all()]:  # masks hold −∞
        raise DataError(f"{path}: the weights '{broken[0]}' hold NaN or infinity.")
    return weights


def differences(found: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> list[str]:
    """Why `found` cannot be loaded where `expected` came from, key by key."""
    shapes = [
        f"'{key}' is {tuple(found[key].shape)} but should be {tuple(value.shape)}"
        for key, value in expected.items()
        if key in found and not is_lazy(value) and found[key].shape != value.shape
    ]
    missing = [
        f"'{key}' is missing" for key in expected if key not in found and not key.endswith("num_batches_tracked")
    ]
    unexpected = [f"'{key}' is unexpected" for key in found if key not in expected]
    return shapes + missing[:1] + unexpected[:1] + missing[1:] + unexpected[1:]


def first_of(mismatches: list[str]) -> str:
    """The first few `differences`, as part of a one-line message."""
    return "; ".join(mismatches[:3]) + (f", and {len(mismatches) - 3} more differ" if len(mismatches) > 3 else "")


def fingerprint(weights: Mapping[str, Tensor]) -> str:
    hashed = hashlib.sha256()
    for key in sorted(weights):
        hashed.update(key.encode() + weights[key].cpu().reshape(-1).view(torch.uint8).numpy().tobytes())
    return hashed.hexdigest()[:16]
