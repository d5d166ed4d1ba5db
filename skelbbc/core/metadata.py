"""A batch's metadata, such as keypoint scores, which models may read and attacks never change.

A classifier takes one tensor, so that any defence can wrap it. An input adapter that needs more reads it from here.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from skelbbc.core.errors import UsageError

Metadata = Mapping[str, Tensor]  # each with a row for every example

_current: ContextVar[Metadata | None] = ContextVar("metadata", default=None)


@contextmanager
def using_metadata(extras: Metadata, rows: Tensor | NDArray[np.integer] | slice = slice(None)) -> Iterator[None]:
    """Within the block, models are called on the examples that have these `rows` of the metadata `extras`."""
    token = _current.set({name: values[rows] for name, values in extras.items()})
    try:
        yield
    finally:
        _current.reset(token)


def current_metadata() -> Metadata:
    return _current.get() or {}


def read_metadata(name: str, inputs: Tensor) -> Tensor:
    values = current_metadata().get(name)
    if values is None or values.shape[0] != inputs.shape[0]:  # `len` would fix an export's batch size
        raise UsageError(
            f"This model needs the {name} of its {len(inputs)} examples. "
            "Call it within `with using_metadata(batch.extras):`, and give an attack `extras=batch.extras`."
        )
    return values.to(inputs)
