"""An evaluation's main table: as strings for the terminal, and as CSV, Markdown and LaTeX."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from skelbbc.core.errors import choose
from skelbbc.viz import sheets
from skelbbc.viz.sheets import Sheet, one_line

Document = Mapping[str, Any]


def percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.1%}"


def rounded(value: float | None, digits: int = 3, factor: float = 1.0) -> str:
    """`factor` times `value`, to `digits` significant digits."""
    return "-" if value is None else f"{float(f'{factor * value:.{digits}g}'):g}"


def span(interval: list[float] | None) -> str:
    """An interval in per cent, without the sign; empty where it is undefined."""
    return "" if not interval or None in interval else f"{100 * interval[0]:.1f}–{100 * interval[1]:.1f}"


def display_unit(document: Document) -> tuple[str, float]:
    """The unit that lengths are shown in, and the factor that takes them there."""
    return ("mm", 1000.0) if document["units"] == "m" else (document["units"], 1.0)


def alarms(model: Document) -> list[Document]:
    return [check for check in model["diagnostics"] if check["status"] == "alarm"]


def scope(document: Document) -> str:
    """What was measured on, such as '430 test clips of utd-mhad'."""
    counts = " or ".join(f"{count:,}" for count in sorted({model["count"] for model in document["models"].values()}))
    split = "validation" if document["split"] == "val" else document["split"]
    return f"{counts} {split} clips of {document['data']}{' (synthetic motion)' * document['synthetic']}"


def table(document: Document) -> tuple[list[str], list[list[str]]]:
    """The header and one row a model. `caption` and `notes` say what they mean."""
    models, (unit, factor), protocols = document["models"], display_unit(document), _protocols(document)
    rejects = any(model["rejection"] for model in models.values())

    def published(entry: Document | None) -> str:
        if entry is None:
            return "-"
        return f"{percent(entry['accuracy'])} ({rounded(entry['mean_shift'], 2, factor)})"

    def row(name: str, model: Document) -> list[str]:
        interval, paper = span(model["robust_interval"]), {entry["name"]: entry for entry in model["paper"]}
        return [
            one_line(name),
            percent(model["clean_accuracy"]),
            percent(model["robust_accuracy"]) + (f" ({interval})" if interval else ""),
            percent(model["balanced_robust_accuracy"]),
            *(published(paper.get(protocol)) for protocol in protocols),
            *[percent((model["rejection"] or {}).get("robust_error"))] * rejects,
            str(model["count"]),
            str(len(alarms(model))) + ("" if model["reliable"] else ", unreliable"),
        ]

    optional = [f"{protocol.upper()} ({unit})" for protocol in protocols] + ["RErr"] * rejects
    header = ["Model", "Clean", "Worst case (95%)", "Balanced", *optional, "Count", "Alarms"]
    return header, [row(name, model) for name, model in models.items()]


def caption(document: Document) -> str:
    return one_line(f"Accuracy under {document['threat']['text']}, {document['suite']} suite, on {scope(document)}.")


def notes(document: Document) -> list[str]:
    """Sentences that explain the columns of `table`."""
    models, protocols = document["models"].values(), _protocols(document)
    lines = ["Worst case: correct under every attack, with its 95% interval. Balanced: its mean over the classes."]
    if protocols:
        used = ", ".join(
            f"{name.upper()} on {' or '.join(map(str, sorted(counts)))} clips" for name, counts in protocols.items()
        )
        lines.append(f"Published protocol ({used}): no budget, so the mean joint shift is in brackets.")
    if any(model["rejection"] for model in models):
        lines.append("RErr: the error under attack among the clips that pass the rejection threshold; lower is better.")
    if not all(model["reliable"] for model in models):
        lines.append("Unreliable: no attack got around an alarm, so the true worst case may be far lower.")
    return lines


def render_table(document: Document, format: str) -> str:
    """The table as the text of a 'csv', 'markdown' or 'latex' file."""
    if choose("table format", format, sheets.SUFFIXES) == "csv":
        return _csv(document)
    sheet = Sheet(caption(document), *table(document), notes(document))
    return (sheets.markdown if format == "markdown" else sheets.latex)([sheet])


def write_tables(folder: str | Path, document: Document) -> dict[str, Path]:
    """Write the table in each format, and return the files by format."""
    return sheets.write(Path(folder, "evaluation"), lambda format: render_table(document, format))


def _protocols(document: Document) -> dict[str, set[int]]:
    """The published attacks that were run, and on how many clips."""
    entries = [entry for model in document["models"].values() for entry in model["paper"]]
    return {entry["name"]: {each["count"] for each in entries if each["name"] == entry["name"]} for entry in entries}


def _csv(document: Document) -> str:
    def bounds(name: str, interval: list[float] | None) -> dict[str, float | None]:
        return dict(zip((f"{name}_low", f"{name}_high"), interval or (None, None), strict=True))

    def row(name: str, model: Document) -> dict[str, Any]:
        fields = {"model": name, "count": model["count"]}
        for kind in ("clean", "robust"):
            fields |= {f"{kind}_accuracy": model[f"{kind}_accuracy"], **bounds(kind, model[f"{kind}_interval"])}
        fields |= {key: model[key] for key in ("balanced_accuracy", "balanced_robust_accuracy", "reliable")}
        fields["alarms"] = len(alarms(model))
        fields |= {"threat": document["threat"]["text"], **{key: document["threat"][key] for key in ("norm", "eps")}}
        fields |= {key: document[key] for key in ("units", "suite", "data", "split", "synthetic", "seed")}
        for entry in model["paper"]:
            fields |= {f"{entry['name']}_{key}": entry[key] for key in ("count", "accuracy", "mean_shift", "l")}
            fields |= bounds(entry["name"], entry["interval"])
        if rejection := model["rejection"]:
            fields |= {"threshold": rejection["threshold"], "thresholded_robust_error": rejection["robust_error"]}
            fields |= bounds("thresholded_robust_error", rejection["robust_error_interval"])
        return fields

    return sheets.csv_text([row(name, model) for name, model in document["models"].items()])
