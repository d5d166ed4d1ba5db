"""A table that labels clips, or parts of recordings."""

import re
from collections import defaultdict
from dataclasses import dataclass

from skelbbc.core.errors import DataError
from skelbbc.datasets.formats.delimited import read_rows, trimmed, unescaped
from skelbbc.datasets.formats.text import Row, decode, fault, numbers, plain_name, quoted, words_of

SPLIT_NAMES = {"train": "train", "training": "train", "test": "test", "testing": "test"}
SPLIT_NAMES |= dict.fromkeys(("val", "valid", "validation", "dev"), "val")
_COLUMNS = {  # the earlier of a role's forms wins
    "file": ("file(name|path)?", "path", "(clip|recording|video)(name|path|id)?"),
    "label": ("label(name)?", "class(name)?", "(action|activity|category)(name)?"),
    "subject": ("subject(id|name)?", "(actor|person|participant|patient)(id|name)?"),
    "split": ("split", "set|subset"),
    **{
        f"{role}{unit}": (f"({words}){form}|{form}({words})",)
        for role, words in (("start", "start|begin|onset"), ("end", "end|stop|offset"))
        for unit, form in (
            ("", "(frame|frameidx|idx|index)?"),
            ("_s", "(time|(time)?(s|sec|seconds))"),
            ("_ms", "(time)?(ms|msec)"),
        )
    },
}


@dataclass(frozen=True)
class Span:
    """A labelled part of a recording. Without a start or an end, it runs from the first frame or to the last."""

    label: str
    subject: str = ""
    split: str = ""
    start: float | None = None
    end: float | None = None  # not included
    seconds: bool = False


def _roles(cells: list[str]) -> dict[str, int]:
    keys, roles = ["".join(words_of(cell)) for cell in cells], {}
    for role, forms in _COLUMNS.items():
        if found := [column for form in forms for column, key in enumerate(keys) if re.fullmatch(form, key)]:
            roles[role] = found[0]
    return roles


def _header(rows: list[Row]) -> int | None:
    return next((place for place, (_, cells) in enumerate(rows[:50]) if {"file", "label"} <= set(_roles(cells))), None)


def is_manifest(source: object, data: bytes) -> bool:
    return _header(read_rows(source, decode(source, data))) is not None


def read_manifest(manifest: object, data: bytes) -> list[tuple[int, str, Span]]:
    rows = read_rows(manifest, plain_name(decode(manifest, data)))
    top = _header(rows)
    if top is None:
        raise DataError(
            f"{manifest}: a manifest needs a header with the columns file and label. "
            "It may also have subject, split, and start and end (frames) or start_s and end_s (seconds)."
        )
    roles, width, found = _roles(rows[top][1]), len(rows[top][1]), []
    unit = next((unit for unit in ("", "_s", "_ms") if {f"start{unit}", f"end{unit}"} & set(roles)), None)
    seconds, scale = bool(unit), 1000 if unit == "_ms" else 1
    if unit is None and (odd := [cell for cell in rows[top][1] if {"start", "end"} & set(words_of(cell))]):
        raise fault(manifest, rows[top][0], f"name {quoted(odd[0])} start or end (frames), or start_s or end_s")
    for line, cells in rows[top + 1 :]:
        if (cells[0].startswith("#") and len(trimmed(cells)) == 1) or cells == rows[top][1]:
            continue
        if len(trimmed(cells)) > width:
            raise fault(manifest, line, f"found {len(trimmed(cells))} fields, but the header has {width}")
        row = defaultdict(str, {role: unescaped(cells[n]) for role, n in roles.items() if n < len(cells)})
        if blank := next((role for role in ("file", "label") if not row[role]), None):
            raise fault(manifest, line, f"the {blank} is blank")
        if row["split"] and row["split"].lower() not in SPLIT_NAMES:
            raise fault(manifest, line, f"the split must be train, val or test, not {quoted(row['split'])}")
        texts = [row[role + (unit or "")] for role in ("start", "end")]
        start, end = (float(numbers(manifest, [(line, [text])])[0]) / scale if text else None for text in texts)
        if not seconds and any(bound and bound % 1 for bound in (start, end)):
            raise fault(manifest, line, "start and end count frames. For seconds, name the columns start_s and end_s")
        if (start or 0) < 0 or (end is not None and end <= (start or 0)):
            raise fault(manifest, line, "the start must be 0 or more, and before the end")
        split = SPLIT_NAMES.get(row["split"].lower(), "")
        found.append((line, row["file"], Span(row["label"], row["subject"], split, start, end, seconds)))
    return found
