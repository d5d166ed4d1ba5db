"""Clips in delimited text: wide, with a row for each frame, or long, with a row for each joint."""

import re
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from skelbbc.core.errors import DataError
from skelbbc.datasets import limits
from skelbbc.datasets.formats.arrays import Hints, from_array
from skelbbc.datasets.formats.delimited import read_rows, trimmed, unescaped
from skelbbc.datasets.formats.recording import Floats, Recording
from skelbbc.datasets.formats.text import Row, check_width, decode, fault, is_number, matrix, quoted, words_of

SCORES = ("score", "confidence", "conf", "visibility", "vis", "likelihood", "prob", "c", "v", "s")
_CHANNELS = {"x": "x", "y": "y", "z": "z"} | dict.fromkeys(SCORES, "score")
_KEY = "(id|idx|index|no|num|number|name)?"
_ROLES = {
    "frame": re.compile(f"frames?{_KEY}"),
    "time": re.compile("t|(time|timestamp)?(s|sec|seconds|ms|msec)?(?<=..)"),
    "person": re.compile(f"(person|body|track){_KEY}"),
    "joint": re.compile(f"(joint|landmark|keypoint|bodypart|marker|point)(type)?{_KEY}"),
}
_UNIT = re.compile(r"(?:\s*[(\[]|_)(mm|cm|m|px)[)\]]?$")
_PERSON = re.compile(r"(?:p|person|body|actor)[ _]?(\d+)[ _.:-]+(?=\w)", re.IGNORECASE)
_TITLE_ROWS = 50


@dataclass
class _Header:
    roles: dict[str, int] = field(default_factory=dict)  # the columns that say what a row is about
    points: dict[tuple[str, str], dict[str, int]] = field(default_factory=dict)  # person and joint: channels' columns
    units: set[str | None] = field(default_factory=set)
    repeated: str | None = None


def read_table(source: object, data: bytes, hints: Hints) -> Recording:
    rows = [
        row for row in read_rows(source, decode(source, data)) if not row[1][0].startswith("#") or not _is_data(row)
    ]
    for place, (line, cells) in enumerate(rows[:_TITLE_ROWS]):
        if _is_data((line, cells)):
            return _bare(source, _body(rows[place:]), hints)
        if (header := _header(cells)).points and ("joint" in header.roles or len(header.points) > 1):
            if header.repeated:
                raise fault(source, line, f"the column {quoted(header.repeated)} is there twice")
            return _headed(source, header, trimmed(cells), _body(rows[place + 1 :]))
    raise DataError(
        f"{source}: found no rows of coordinates. Name the columns like head_x, head_y, head_z, "
        "or frame, joint, x, y, z; or give numbers only."
    )


def _body(rows: list[Row]) -> list[Row]:
    return [row for row in rows if not row[1][0].startswith("#") or row[1][0] == "#N/A"]


def _is_data(row: Row) -> bool:
    """Mostly numbers, and not the 0, 1, 2… that pandas writes for a header."""
    cells = [cell for cell in row[1] if cell]
    numeric = sum(map(is_number, cells))
    return numeric >= 4 and 2 * numeric > len(cells) and cells != list(map(str, range(len(cells))))


def _header(cells: list[str]) -> _Header:
    header = _Header()
    for column, cell in enumerate(cells):
        cell = unescaped(cell).lstrip("# ")
        unit = _UNIT.search(cell)
        cell = cell[: unit.start()] if unit else cell
        if role := next((role for role, form in _ROLES.items() if form.fullmatch("".join(words_of(cell)))), None):
            header.roles.setdefault(role, column)
        elif point := _point(cell):
            person, joint, channel = point
            if not joint and channel in header.points.get((person, ""), {}):  # x, y, z, x, y, z…
                joint = str(sum(channel in columns for columns in header.points.values()))
            if header.points.setdefault((person, joint), {}).setdefault(channel, column) != column:
                header.repeated = header.repeated or (cell if channel != "score" else None)
            if channel == "x":
                header.units.add(unit and unit[1])
    header.points = {key: columns for key, columns in header.points.items() if {"x", "y"} <= set(columns)}
    return header


def _point(cell: str) -> tuple[str, str, str] | None:
    """A coordinate column's person, joint and channel."""
    person = _PERSON.match(cell)
    rest = cell[person.end() :] if person else cell
    if person and rest.lower() in _CHANNELS:  # in p3_x, p is a point
        person, rest = None, cell
    if not (words := words_of(rest)):
        return None
    if words[-1] in _CHANNELS:
        joint, channel = rest[: rest.lower().rfind(words[-1])], words[-1]
    elif words[0] in _CHANNELS:
        joint, channel = rest[rest.lower().find(words[0]) + len(words[0]) :], words[0]
    elif words[-1][-1] in "xyz":
        joint, channel = rest[:-1], words[-1][-1]
    else:
        return None
    return person[1] if person else "", joint.strip(" _.:-/(["), _CHANNELS[channel]


def _bare(source: object, rows: list[Row], hints: Hints) -> Recording:
    """Numbers only. The first two columns may count frames or seconds."""
    limits.check(source, len(rows), limits.FRAMES, "frames")
    width = int(np.median([len(row) for _, row in rows]) + 0.5)
    width -= min(len(row) - len(trimmed(row)) for _, row in rows)
    values = matrix(source, [(line, trimmed(row, width)) for line, row in rows], width, gaps=True)
    with np.errstate(invalid="ignore"):
        rising = np.logical_and.accumulate((np.diff(values[:, :2], axis=0) > 0).all(0))
    counters = int(rising.sum())
    numbered = counters > 0 and np.isfinite(values[:, 0]).all() and not (values[:, 0] % 1).any()
    lead = next((n for n in range(int(numbered), counters + 1) if hints.split_width(width - n)), 0)
    recording = from_array(source, values[:, lead:], replace(hints, order=None))
    if not (lead and numbered):
        return recording
    places, numbers = _frame_places(source, values[:, 0])
    limits.check_shape(source, len(recording.joints), len(numbers), recording.joints.shape[2])
    joints = np.full((len(recording.joints), len(numbers), *recording.joints.shape[2:]), np.nan)
    joints[:, places] = recording.joints
    return Recording(joints, numbers=numbers)


def _headed(source: object, header: _Header, cells: list[str], rows: list[Row]) -> Recording:
    rows = [(line, trimmed(row, len(cells))) for line, row in rows]
    if not rows:
        raise DataError(f"{source}: there are no rows below the header.")
    check_width(source, rows, len(cells))
    channels = [name for name in ("x", "y", "z", "score") if all(name in found for found in header.points.values())]
    long = "joint" in header.roles and len(header.points) == 1
    columns = [found[name] for found in header.points.values() for name in channels]
    values = _columns(source, rows, columns).reshape(len(rows), len(header.points), len(channels))

    # Each value's person, frame and joint, as arrays that broadcast to (rows, points in a row).
    clock = header.roles.get("frame", header.roles.get("time"))
    if clock is None and (long or "person" in header.roles):
        raise DataError(f"{source}: needs a column `frame` or `time`, to tell which rows belong together.")
    frame, numbers = _frames(source, rows, header, one_row_each=not long and "person" not in header.roles)
    if "person" in header.roles:
        person = _ranks([row[header.roles["person"]] for _, row in rows])[0][:, None]
    else:
        person = _ranks([person for person, _ in header.points])[0][None]
    joint, names = _joints([row[header.roles["joint"]] for _, row in rows] if long else [j for _, j in header.points])
    joint = joint[:, None] if long else joint[None]

    shape = int(person.max()) + 1, len(numbers), int(joint.max()) + 1
    limits.check_shape(source, *shape)
    places = np.ravel_multi_index(np.broadcast_arrays(person, frame[:, None], joint), shape)
    if len(firsts := np.unique(places, return_index=True)[1]) < places.size:
        again = np.setdiff1d(np.arange(places.size), firsts)[0] // places.shape[1]
        raise fault(source, rows[again][0], f"this {'joint and ' * long}frame came before")
    points = np.full((*shape, len(channels)), np.nan)
    points.reshape(-1, len(channels))[places] = values
    scored = "score" in channels
    return Recording(
        points[..., :-1] if scored else points,
        names=names,
        scores=points[..., -1] if scored else None,
        fps=_rate(source, rows, frame, header, cells),
        units=next(iter(header.units)) if len(header.units) == 1 else None,
        numbers=numbers,
    )


def _columns(source: object, rows: list[Row], columns: list[int], gaps: bool = True) -> Floats:
    return matrix(source, [(line, [row[n] for n in columns]) for line, row in rows], len(columns), gaps=gaps)


def _ranks(keys: list[str]) -> tuple[NDArray[np.int64], tuple[str, ...]]:
    """Numbers for the keys, in the order of their first appearance."""
    order = {key: rank for rank, key in enumerate(dict.fromkeys(keys))}
    return np.array([order[key] for key in keys]), tuple(order)


def _joints(keys: list[str]) -> tuple[NDArray[np.int64], tuple[str, ...] | None]:
    ranks, names = _ranks(keys)
    matches = [re.fullmatch(r"(\D*)(\d{1,4})(?:\.0+)?", name) for name in names]
    numbered = [match for match in matches if match]
    if len(numbered) < len(names) or len({match[1] for match in numbered}) > 1:
        return ranks, tuple(map(unescaped, names))
    indices = np.array([int(match[2]) for match in numbered])  # 0, 1, 2… or j1, j2, j3…, in any order
    return (indices - min(indices.min(), 1))[ranks], None


def _frames(
    source: object, rows: list[Row], header: _Header, one_row_each: bool
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Each row's frame, and each frame's number."""
    column = header.roles.get("frame", header.roles.get("time"))
    if column is None or (one_row_each and "frame" not in header.roles):
        places = np.arange(len(rows))
    elif not is_number(rows[0][1][column]):
        places = _ranks([row[column] for _, row in rows])[0]
    else:
        values = _columns(source, rows, [column], gaps=False)[:, 0]
        if "frame" in header.roles and not (values % 1).any():
            return _frame_places(source, values)
        places = np.unique(values, return_inverse=True)[1]
    return places, np.arange(places.max() + 1)


def _frame_places(source: object, values: Floats) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Nobody is present in frames whose numbers are left out, unless only every n-th frame was saved."""
    limits.check(source, np.abs(values).max(), 2**53, "as a frame's number")
    offsets = (values - values.min()).astype(np.int64)
    step = int(np.gcd.reduce(offsets)) or 1
    limits.check(source, offsets.max() // step + 1, limits.FRAMES, "frames from its first number to its last")
    return offsets // step, int(values.min()) + np.arange(0, offsets.max() + 1, step)


def _rate(source: object, rows: list[Row], frame: NDArray[np.int64], header: _Header, cells: list[str]) -> float | None:
    column, first, last = header.roles.get("time"), int(frame.argmin()), int(frame.argmax())
    if column is None or first == last or not all(is_number(rows[row][1][column]) for row in (first, last)):
        return None
    start, end = _columns(source, [rows[first], rows[last]], [column]).ravel().tolist()
    period = (end - start) / int(frame[last])
    if {"ms", "msec"} & set(words_of(cells[column])) or period > 2:
        period /= 1000
    return round(1 / period, 2) if 0.001 <= period < 1 else None  # otherwise it counts something else
