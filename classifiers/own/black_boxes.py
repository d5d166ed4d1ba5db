"""Victims that give no gradient: Python callables and ONNX files."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from skelbbc.core.errors import DataError, NoGradient, choose, needs, reason

NO_GRADIENT = "An ONNX file or a plain callable gives no gradient, and this needs one. Give the model as an nn.Module."


class BlackBox(nn.Module):
    """The function gets a float32 NumPy array, or a tensor if it refuses that. It may answer with `classes`."""

    def __init__(self, function: Callable[[Any], Any], classes: Sequence[str] = ()) -> None:
        super().__init__()
        self.function = lambda inputs: function(inputs)  # copies of this module share it
        self.takes_tensors, self.numbers = False, {name: number for number, name in enumerate(classes)}

    def forward(self, inputs: Tensor) -> Tensor:
        if torch.is_grad_enabled() and inputs.requires_grad:
            raise NoGradient(NO_GRADIENT)
        given = inputs.detach().to("cpu", copy=True)
        try:
            output = self.function(given if self.takes_tensors else given.numpy())
        except (TypeError, AttributeError):
            output, self.takes_tensors = self.function(given), True
        output = output[0] if isinstance(output, tuple) else output
        if not isinstance(output, Tensor) and np.asarray(output).dtype.kind in "UO":
            output = [choose("class", str(name), self.numbers) for name in np.ravel(output)]
        return (output.detach() if isinstance(output, Tensor) else torch.tensor(np.asarray(output))).to(inputs.device)


def onnx_function(path: Path) -> Callable[[NDArray[Any]], NDArray[Any]]:
    """The file's first output of real numbers, or else its first. A fixed batch size is met by padding."""
    runtime = needs("onnxruntime", "onnx")
    if not path.is_file():
        raise DataError(f"{path}: there is no such file.")
    try:
        session = runtime.InferenceSession(str(path), providers=["CPUExecutionProvider"])
    except Exception as error:  # its errors share no base class
        raise DataError(f"{path}: cannot read this ONNX file ({reason(error)}).") from None
    if len(inputs := session.get_inputs()) != 1:
        raise DataError(f"{path}: has {len(inputs)} inputs. Call it from a Python function, and give that.")
    types = {"tensor(float)": np.float32, "tensor(double)": np.float64, "tensor(float16)": np.float16}
    (given,), wanted = inputs, min(session.get_outputs(), key=lambda output: output.type not in types).name
    fixed = given.shape[0] if given.shape and isinstance(given.shape[0], int) else 0

    def run(batch: NDArray[Any]) -> NDArray[Any]:
        size = fixed or len(batch)
        padded = batch[np.arange(-(-len(batch) // size) * size) % len(batch)].astype(types.get(given.type, np.float32))
        parts = [session.run([wanted], {given.name: part})[0] for part in np.split(padded, len(padded) // size)]
        return np.concatenate(parts)[: len(batch)]

    return run
