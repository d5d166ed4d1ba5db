"""A study of blind transfer as tables: surrogates down, and target models across."""

import re
from collections.abc import Callable
from pathlib import Path

from skelbbc.core.errors import choose
from skelbbc.viz.documents import TransferDocument, TransferRow
from skelbbc.viz.tables import formats
from skelbbc.viz.tables.formats import Table
from skelbbc.viz.tables.phrases import percent, source
from skelbbc.viz.tables.words import words

MARKS = {"same": "*", "shared": "+", None: ""}
_MARK_NOTES = {
    "same": "* The target is a surrogate itself, so this is no transfer.",
    "shared": "+ The target and a surrogate have the same network within them.",
}


def matrix(document: TransferDocument, attack: str) -> list[list[TransferRow]]:
    cells = {(row["surrogate"], row["target"]): row for row in document["rows"] if row["attack"] == attack}
    return [[cells[surrogate, target] for target in document["targets"]] for surrogate in document["surrogates"]]


def short_names(document: TransferDocument) -> dict[str, str]:
    """Without the time that a run's name starts with by default, if they still differ then."""
    names = {name: re.sub(r"^\d{8}-\d{6}-(?=.)", "", name) for name in (*document["surrogates"], *document["targets"])}
    return names if len(set(names.values())) == len(names) else {name: name for name in names}


def scope(document: TransferDocument) -> str:
    return f"{document['threat']['text']}, on {document['examples']:,} {source(document, document['split'])}"


def mark_notes(document: TransferDocument) -> list[str]:
    return [note for kind, note in _MARK_NOTES.items() if any(row["overlap"] == kind for row in document["rows"])]


def rate(fraction: float | None) -> str:
    return percent(fraction).removesuffix("%")


def tables(document: TransferDocument) -> list[Table]:
    """Two for each attack: the success on what each target had right, and the rate that papers give."""
    return [table for attack in document["attacks"] for table in _tables(document, attack)]


def render(document: TransferDocument, format: str) -> str:
    """As `csv`, which has a line for each cell, or as `markdown` or `latex`."""
    if choose("format", format, formats.SUFFIXES) == "csv":
        return formats.csv_text([_fields(document, row) for row in document["rows"]])
    return (formats.latex if format == "latex" else formats.markdown)(tables(document))


def write(folder: Path, document: TransferDocument) -> dict[str, Path]:
    return formats.write(folder / "transfer", lambda format: render(document, format))


def _tables(document: TransferDocument, attack: str) -> tuple[Table, Table]:
    cells, names, many = matrix(document, attack), short_names(document), words(document).many
    header = ["Surrogate", *(names[target] for target in document["targets"])]

    def body(text: Callable[[TransferRow], str]) -> list[list[str]]:
        return [[names[row[0]["surrogate"]], *(text(cell) + MARKS[cell["overlap"]] for cell in row)] for row in cells]

    notes = [f"In % of the {many} that each target had right, with 95% intervals.", *mark_notes(document)]
    if (mean := document["mean_success"][attack]) is not None:
        notes.append(f"Mean transfer to the victims that have no mark: {percent(mean)}.")
    for row in cells:
        name = names[row[0]["surrogate"]]
        if stalled := max(cell["stalled"] for cell in row):
            notes.append(f"Warning: on {name} the attack had no signal for {stalled} {many}, which were not tested.")
        if broken := max(cell["non_finite"] for cell in row):
            notes.append(f"Warning: in the row of {name}, a model gave NaN or infinity for {broken} {many}.")
    counts = [f"{many.capitalize()} right", *(str(cell["count"]) for cell in cells[0])]
    ours = Table(f"Blind transfer of {attack} at {scope(document)}.", header, [*body(_with_interval), counts], notes)
    published = Table(
        f"{attack}, counted as papers do: the targets' errors in % of the {many} that the surrogate had right.",
        header,
        body(lambda cell: rate(cell["published_success"])),
        ["These include the errors that a target makes with no attack."],
    )
    return ours, published


def _with_interval(cell: TransferRow) -> str:
    if cell["interval"] is None:
        return "-"
    low, high = cell["interval"]
    return f"{rate(cell['success'])} ({100 * low:.0f}–{100 * high:.0f})"


def _fields(document: TransferDocument, row: TransferRow) -> dict[str, object]:
    low, high = row["interval"] or (None, None)
    fields = {key: value for key, value in row.items() if key != "interval"} | {"low": low, "high": high}
    about = {key: document.get(key) for key in ("data", "synthetic", "split", "examples")}
    return {**fields, "threat": document["threat"]["text"], **about}
