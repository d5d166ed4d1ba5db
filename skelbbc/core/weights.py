"""Weights on disk. Reading a file never runs code from it."""

import hashlib
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from skelbbc.core.errors import DataError, reason
from skelbbc.core.files import atomic

Weights = dict[str, Tensor]


def write_weights(path: Path, weights: Mapping[str, Tensor]) -> None:
    with atomic(path) as partial:
        partial.write_bytes(safetensors.torch.save({key: value.cpu().contiguous() for key, value in weights.items()}))


def read_weights(path: Path) -> Weights:
    """A state dict from safetensors or `torch.save`, without a `state_dict` wrapper or `module.` prefixes."""
    if not path.is_file():
        raise DataError(
            f"{path}: {'this is a folder, not a weights file' if path.is_dir() else 'there is no such file'}."
        )
    content: Any
    with path.open("rb") as file:
        is_safetensors = file.read(9)[8:] == b"{"
        file.seek(0)
        try:
            with warnings.catch_warnings(action="ignore"):
                if is_safetensors:
                    content = safetensors.torch.load(file.read())
                else:
                    content = torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:  # an unpickler can raise anything
            cause = reason(error) if is_safetensors else "it is damaged, or holds more than tensors"
            raise DataError(
                f"{path}: cannot read weights from this file ({cause}). Give a state dict of plain tensors."
            ) from None
    if isinstance(content, Mapping):
        content = content.get("state_dict", content)
    if not isinstance(content, Mapping) or not content or not all(isinstance(v, Tensor) for v in content.values()):
        raise DataError(f"{path}: this file holds no state dict of tensors.")
    weights = {str(key).removeprefix("module."): value for key, value in content.items()}
    if broken := [key for key, value in weights.items() if not value.isfinite().all()]:
        raise DataError(f"{path}: the weights '{broken[0]}' hold NaN or infinity.")
    return weights


def differences(found: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> list[str]:
    """Why `found` cannot be loaded where `expected` came from, key by key."""
    shapes = [
        f"'{key}' is {tuple(found[key].shape)} but should be {tuple(value.shape)}"
        for key, value in expected.items()
        if key in found and found[key].shape != value.shape
    ]
    missing = [
        f"'{key}' is missing" for key in expected if key not in found and not key.endswith("num_batches_tracked")
    ]
    return shapes + missing + [f"'{key}' is unexpected" for key in found if key not in expected]


def fingerprint(weights: Mapping[str, Tensor]) -> str:
    hashed = hashlib.sha256()
    for key in sorted(weights):
        hashed.update(key.encode() + weights[key].cpu().reshape(-1).view(torch.uint8).numpy().tobytes())
    return hashed.hexdigest()[:16]
