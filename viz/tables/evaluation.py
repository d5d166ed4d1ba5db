"""An evaluation's tables: as strings for the terminal, and as CSV, Markdown and LaTeX."""

from pathlib import Path

from skelbbc.core.errors import choose
from skelbbc.evaluation.records import Interval, Metrics, PublishedRow
from skelbbc.viz.documents import EvaluationDocument
from skelbbc.viz.tables import formats
from skelbbc.viz.tables.formats import Table, one_line
from skelbbc.viz.tables.phrases import (
    ALONE_NOTE,
    UNRELIABLE_NOTE,
    alarms,
    attack_headers,
    budgets,
    counts_of,
    effort_notes,
    percent,
    rounded,
    scope,
    span,
    subsets,
)
from skelbbc.viz.tables.words import display_unit, words


def tables(document: EvaluationDocument) -> list[Table]:
    """The main table, and one for the published attacks that have a budget, if any were run."""
    main, attacks = Table(caption(document), *table(document), notes(document)), _protocols(document, budgeted=True)
    return [main, _published(document, attacks)] if attacks else [main]


def table(document: EvaluationDocument) -> tuple[list[str], list[list[str]]]:
    """The main table's header and one row a model. `caption` and `notes` say what they mean."""
    models, unit, protocols = document["models"], display_unit(document.get("units")), _protocols(document)
    rejects, added = any(model["rejection"] for model in models.values()), _added_attacks(document)
    certifies = any("certified_accuracy" in model for model in models.values())

    def published(entry: PublishedRow | None) -> str:
        if entry is None:
            return "-"
        return f"{percent(entry['accuracy'])} ({rounded(entry['mean_shift'], 2, unit.factor)})"

    def row(name: str, model: Metrics) -> list[str]:
        interval, paper = span(model["robust_interval"]), {entry["name"]: entry for entry in model["paper"]}
        alone = {entry["name"]: entry["accuracy"] for entry in model.get("own", [])}
        return [
            one_line(name),
            percent(model["clean_accuracy"]),
            *[percent(model.get("certified_accuracy"))] * certifies,
            percent(model["robust_accuracy"]) + (f" ({interval})" if interval else ""),
            percent(model["balanced_robust_accuracy"]),
            *(percent(alone.get(attack)) for attack in added),
            *(published(paper.get(protocol)) for protocol in protocols),
            *[percent(model["rejection"]["robust_error"] if model["rejection"] else None)] * rejects,
            str(model["count"]),
            str(len(alarms(model))) + ("" if model["reliable"] else ", unreliable"),
        ]

    optional = [unit.label(protocol.upper()) for protocol in protocols] + ["RErr"] * rejects
    accuracies = ["Clean", *["Certified"] * certifies, "Worst case (95%)", "Balanced"]
    header = ["Model", *accuracies, *added.values(), *optional, "Count", "Alarms"]
    return header, [row(name, model) for name, model in models.items()]


def caption(document: EvaluationDocument) -> str:
    return one_line(f"Accuracy under {document['threat']['text']}, {document['suite']} suite, on {scope(document)}.")


def notes(document: EvaluationDocument) -> list[str]:
    """Sentences that explain the columns of `table`."""
    models, protocols, said = document["models"].values(), _protocols(document), words(document)
    lines = ["Worst case: correct under every attack, with its 95% interval. Balanced: its mean over the classes."]
    if any("certified_accuracy" in model for model in models):
        lines.append("Certified: proved correct under any attack. The truth lies between that and the worst case.")
    if _added_attacks(document):
        lines.append(ALONE_NOTE)
    if protocols:
        counts = {name: counts_of(entry["count"] for entry in entries) for name, entries in protocols.items()}
        used = ", ".join(f"{name.upper()} on {count} {said.many}" for name, count in counts.items())
        lines.append(f"Published protocol ({used}): no budget, so the {said.change} is in brackets.")
    if any(model["rejection"] for model in models):
        lines.append(
            f"RErr: the error under attack among the {said.many} that pass the rejection threshold; lower is better."
        )
    if not all(model["reliable"] for model in models):
        lines.append(UNRELIABLE_NOTE)
    return lines + effort_notes(document)


def render_table(document: EvaluationDocument, format: str) -> str:
    """The tables as the text of a 'csv', 'markdown' or 'latex' file."""
    if choose("table format", format, formats.SUFFIXES) == "csv":
        return _csv(document)
    return (formats.markdown if format == "markdown" else formats.latex)(tables(document))


def write_tables(folder: str | Path, document: EvaluationDocument) -> dict[str, Path]:
    """Write the tables in each format, and return the files by format."""
    return formats.write(Path(folder, "evaluation"), lambda format: render_table(document, format))


def _added_attacks(document: EvaluationDocument) -> dict[str, str]:
    """The header of each attack of `--attack`, by its name."""
    models = document["models"].values()
    return attack_headers({entry["name"]: entry["title"] for model in models for entry in model.get("own", [])})


def _protocols(document: EvaluationDocument, *, budgeted: bool = False) -> dict[str, list[PublishedRow]]:
    """The published attacks that were run with a budget, or those without, each with the models' entries."""
    entries = [entry for model in document["models"].values() for entry in model["paper"]]
    names = [entry["name"] for entry in entries if bool(entry.get("budget")) == budgeted]
    return {name: [entry for entry in entries if entry["name"] == name] for name in names}


def _published(document: EvaluationDocument, attacks: dict[str, list[PublishedRow]]) -> Table:
    def row(name: str, model: Metrics) -> list[str]:
        found = {entry["name"]: entry["accuracy"] for entry in model["paper"]}
        return [one_line(name), *map(percent, (model["clean_accuracy"], *map(found.get, attacks)))]

    models, first = document["models"], [entries[0] for entries in attacks.values()]
    return Table(
        one_line(f"Accuracy under each attack of the published protocol, on {scope(document)}."),
        ["Model", "Clean", *(entry["title"] for entry in first)],
        [row(name, model) for name, model in models.items()],
        [budgets(first), *subsets(attacks.values(), (model["count"] for model in models.values()), words(document))],
    )


def _csv(document: EvaluationDocument) -> str:
    def bounds(name: str, interval: Interval | None) -> dict[str, object]:
        return dict(zip((f"{name}_low", f"{name}_high"), interval or (None, None), strict=True))

    def row(name: str, model: Metrics) -> dict[str, object]:
        threat = document["threat"]
        fields: dict[str, object] = {"model": name, "count": model["count"]}
        fields |= {"clean_accuracy": model["clean_accuracy"], **bounds("clean", model["clean_interval"])}
        fields |= {"robust_accuracy": model["robust_accuracy"], **bounds("robust", model["robust_interval"])}
        fields |= {key: model.get(key) for key in ("balanced_accuracy", "balanced_robust_accuracy", "reliable")}
        fields |= {"alarms": len(alarms(model)), "threat": threat["text"], "norm": threat["norm"], "eps": threat["eps"]}
        fields |= {key: document.get(key) for key in ("units", "suite", "data", "split", "synthetic", "seed")}
        for entry in model["paper"]:
            if entry.get("budget"):
                stem, keys = entry["title"], ["budget", "count"]
                fields[stem] = entry["accuracy"]
            else:
                stem, keys = entry["name"], ["count", "accuracy", "mean_shift", "l"]
            fields |= {f"{stem}_{key}": entry.get(key) for key in keys} | bounds(stem, entry["interval"])
        if rejection := model["rejection"]:
            fields |= {"threshold": rejection["threshold"], "thresholded_robust_error": rejection["robust_error"]}
            fields |= bounds("thresholded_robust_error", rejection["robust_error_interval"])
        if "certified_accuracy" in model:
            fields["certified_accuracy"] = model["certified_accuracy"]
            fields |= bounds("certified", model["certified_interval"])
        fields["lost_classes"] = "; ".join(model.get("lost_classes", []))
        for added in model.get("own", []):
            stem = f"own_{added['name']}"
            fields |= {f"{stem}_count": added["count"], f"{stem}_accuracy": added["accuracy"]}
            fields |= bounds(stem, added["interval"])
        return fields

    return formats.csv_text([row(name, model) for name, model in document["models"].items()])
