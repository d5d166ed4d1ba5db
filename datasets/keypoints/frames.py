"""One frame of a stream: from a line of JSON, nested lists or an array, to (persons, joints, channels)."""

import json
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from skelbbc.core.errors import DataError
from skelbbc.datasets import limits
from skelbbc.datasets.formats.recording import Floats
from skelbbc.datasets.keypoints.windows import KeypointFormat

Frame: TypeAlias = "ArrayLike | Sequence[Frame] | None"  # joints, or persons; None is a lost joint or nobody

_MOST_CHANNELS = 4  # x, y, z and a score, of which a model in 2-D leaves out z


def parse_line(line: bytes) -> Frame:
    try:
        frame: Frame = json.loads(line)
    except (ValueError, RecursionError) as error:
        detail = f" ({error.msg}, at character {error.pos + 1})" if isinstance(error, json.JSONDecodeError) else ""
        raise DataError(f"this is not JSON in UTF-8{detail}.") from None
    return frame


def read_frame(frame: Frame, expected: KeypointFormat) -> Floats:
    """A new array with just the expected channels. NaN marks what is lost, and a score that is not given is 1."""
    joints, channels = len(expected["joints"]), expected["channels"]
    has_scores = channels[-1] == "score"
    axes, given = len(channels) - has_scores, _as_array(frame)
    if given is not None and given.ndim <= 3 and np.isnan(given).all():
        return np.empty((0, joints, len(channels)))
    least = axes + expected["needs_scores"]
    if (
        given is None
        or given.ndim not in (2, 3)
        or given.shape[-2] != joints
        or not least <= given.shape[-1] <= _MOST_CHANNELS
    ):
        found = "not nested lists of numbers with equal lengths" if given is None else f"of the shape {given.shape}"
        raise DataError(
            f"this frame is {found}. It should list {joints} joints, each as [{', '.join(channels)}] or null; or "
            "persons, each with such joints."
        )
    persons = given.reshape(-1, *given.shape[-2:])
    limits.check("this frame", len(persons), limits.BODIES, "persons")
    if not has_scores:
        return persons[..., :axes]
    scores = persons[..., -1:] if persons.shape[2] > axes else np.ones_like(persons[..., :1])
    return np.concatenate([persons[..., :axes], scores], 2)


def _as_array(value: object, depth: int = 3) -> Floats | None:
    """None unless it holds only numbers and None, in a regular shape. A None takes the shape of its neighbours."""
    if value is None:
        return np.array(np.nan)
    try:
        if (array := np.asarray(value)).dtype.kind in "fiu":
            return array.astype(np.float64)
    except ValueError:  # its lengths differ
        pass
    if not depth or not isinstance(value, list | tuple):
        return None
    parts = [part for each in value if (part := _as_array(each, depth - 1)) is not None]
    shapes = {part.shape for part in parts if not np.isnan(part).all()} or {()}
    if len(parts) < len(value) or len(shapes) > 1:
        return None
    (shape,) = shapes
    return np.array([np.full(shape, np.nan) if part.shape != shape else part for part in parts])
