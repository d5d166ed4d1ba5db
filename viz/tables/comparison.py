"""A comparison's tables: as strings for the terminal, and as CSV, Markdown and LaTeX."""

from pathlib import Path

from skelbbc.core.errors import choose
from skelbbc.core.progress import duration
from skelbbc.evaluation.records import Spread
from skelbbc.viz.documents import ComparisonDocument, ComparisonRow, ComparisonTable, PublishedAttack
from skelbbc.viz.tables import formats
from skelbbc.viz.tables.formats import Table, one_line
from skelbbc.viz.tables.phrases import (
    ALONE_NOTE,
    UNRELIABLE_NOTE,
    attack_headers,
    budgets,
    rounded,
    source,
    span,
    subsets,
)
from skelbbc.viz.tables.words import display_unit, words

_ATTACKS = {"fgsm": "FGSM", "ce": "APGD-CE", "apgd": "APGD", "gradient-free": "Scores only"}
_REJECTION = {"robust_error": "RErr", "tpr": "TPR", "fpr": "FPR", "noise_rejected": "Noise rejected"}
_NAMED_CLASSES = 3  # in a verdict; the CSV and JSON have all


def tables(document: ComparisonDocument) -> list[Table]:
    """For each dataset and backbone, the main table, any published attacks with a budget, and the one by attack."""
    parts = (part(document, table) for table in document["tables"] for part in (_main, _published, _by_attack))
    return [part for part in parts if part]


def render(document: ComparisonDocument, format: str) -> str:
    """The tables as the text of a 'csv', 'markdown' or 'latex' file."""
    if choose("table format", format, formats.SUFFIXES) == "csv":
        return formats.csv_text(
            [_fields(document, table, row) for table in document["tables"] for row in table["rows"]]
        )
    return (formats.markdown if format == "markdown" else formats.latex)(tables(document))


def write(folder: Path, document: ComparisonDocument) -> dict[str, Path]:
    """Write the tables in each format, and return the files by format."""
    return formats.write(folder / "comparison", lambda format: render(document, format))


def _percent(found: Spread | None) -> str:
    if found is None:
        return "-"
    return f"{found['mean']:.1%}" + ("" if found["deviation"] is None else f" ± {100 * found['deviation']:.1f}")


def _mean(found: Spread | None) -> float | None:
    return None if found is None else float(found["mean"])


def _p_value(value: float | None) -> str:
    return "-" if value is None else "<0.001" if value < 0.001 else f"{value:.2g}"


def _scope(document: ComparisonDocument, table: ComparisonTable, attacks: str | None = None) -> str:
    details = [table["size"], f"{table['epochs']} epochs" if table["epochs"] else None]
    model = ", ".join([table["classifier"], *filter(None, details)])
    attacks = attacks or f"{table['threat']['text']}, {document['suite']} suite"
    return one_line(f"{model}: {attacks}, on {table['count']:,} {source(table, document['split'])}")


def _budgeted(table: ComparisonTable) -> dict[str, PublishedAttack]:
    """The `title`, `budget` and `count` of each published attack that has a budget, by name."""
    return {name: attack for name, attack in table.get("protocol", {}).items() if attack.get("budget")}


def _lost(classes: list[str]) -> str:
    if not classes:
        return ""
    others = len(classes) - _NAMED_CLASSES
    return f"no longer recognises {', '.join(classes[:_NAMED_CLASSES])}" + f" and {others} more" * (others > 0)


def _remark(row: ComparisonRow, table: ComparisonTable, against: str) -> str:
    verdict = row["paired"]["verdict"] if row["paired"] else ""
    outcome = verdict and f"{'higher worst case' if verdict == 'mixed' else verdict} than {against}"
    diverged = ", ".join(str(each["seed"]) for each in row["diverged"])
    remarks = [
        "unreliable" if not row["reliable"] and verdict != "no better" else outcome,
        _lost(row.get("lost_classes", [])),
        f"trained at {row['trained_at']}" * (row["trained_at"] not in (None, table["threat"]["text"])),
        diverged and f"diverged with seed {diverged}",
    ]
    return one_line("; ".join(filter(None, remarks)))


def _main(document: ComparisonDocument, table: ComparisonTable) -> Table:
    rows, unit, said = table["rows"], display_unit(table.get("units")), words(table)
    protocol = list(dict.fromkeys(name for row in rows for name in row["published"] if name not in _budgeted(table)))
    several = any(len(row["seeds"]) > 1 for row in rows)
    tests = [f"p ({said.many})", "p (seeds)"] if several else ["p"]
    added = attack_headers(table.get("own", {}))

    def published(row: ComparisonRow, name: str) -> str:
        shift = rounded(_mean(row["published_shift"].get(name)), 2, unit.factor)
        return f"{_percent(row['published'][name])} ({shift})" if row["published"].get(name) else "-"

    def cells(row: ComparisonRow) -> list[str]:
        seconds, ratio = _mean(row["training_seconds"]), _mean(row["inference_ratio"])
        interval, test = span(row["robust_interval"]), row["paired"]
        p_values = [test["p_clips"], test["p_seeds"]] if test else [None, None]
        return [
            one_line(row["name"]),
            *[str(len(row["seeds"]))] * several,
            _percent(row["clean_accuracy"]),
            *(published(row, name) for name in protocol),
            _percent(row["robust_accuracy"]) + f" ({interval})" * bool(interval),
            *(_percent(row["own"].get(name)) for name in added),
            "-" if seconds is None else duration(seconds),
            "-" if ratio is None else f"{ratio:.1f}×",
            *map(_p_value, p_values[: len(tests)]),
            _remark(row, table, document["against"]),
        ]

    header = ["Model", *["Seeds"] * several, "Clean", *(unit.label(name.upper()) for name in protocol), "Worst case"]
    victim = rounded(_mean(rows[0]["inference_seconds"]), 2, 1000)
    notes = [
        f"{', '.join(map(str.upper, protocol))}: as published, with no budget; the {said.change} is in brackets."
        * bool(protocol),
        "Worst case: correct under every attack"
        + ("; ± is the deviation over seeds." if several else ", with its 95% interval."),
        ALONE_NOTE * bool(added),
        f"Training: the defence's own. Inference: as a multiple of the victim's {victim} ms for {said.one}.",
        f"p: the worst case against {document['against']}, by a sign test over {said.many}"
        + ", and a paired t-test over seeds" * several
        + ". A verdict needs p below 0.05.",
        UNRELIABLE_NOTE * (not all(row["reliable"] for row in rows)),
    ]
    header += [*added.values(), "Training", "Inference", *tests, "Verdict"]
    return Table(f"{_scope(document, table)}.", header, list(map(cells, rows)), list(filter(None, notes)))


def _published(document: ComparisonDocument, table: ComparisonTable) -> Table | None:
    if not (attacks := _budgeted(table)):
        return None
    cells = [
        [one_line(row["name"]), *map(_percent, (row["clean_accuracy"], *map(row["published"].get, attacks)))]
        for row in table["rows"]
    ]
    header = ["Model", "Clean", *(attack["title"] for attack in attacks.values())]
    notes = [budgets(attacks.values()), *subsets(([each] for each in attacks.values()), [table["count"]], words(table))]
    return Table(f"{_scope(document, table, 'each attack of the published protocol')}.", header, cells, notes)


def _by_attack(document: ComparisonDocument, table: ComparisonTable) -> Table:
    rows, many = table["rows"], words(table).many
    full = document["suite"] != "quick"  # in the quick suite, Square meets only the examples that are still robust
    attacks = [
        name for name in _ATTACKS if any(row["attacks"].get(name) for row in rows) and (full or name != "gradient-free")
    ]
    cells = [
        [
            one_line(row["name"]),
            *(_percent(row["attacks"].get(name)) for name in attacks),
            *(_percent(row["rejection"].get(key)) for key in _REJECTION),
            rounded(_mean(row["rejection"].get("auroc")), 2),
        ]
        for row in rows
    ]
    header = ["Model", *(_ATTACKS[name] for name in attacks), *_REJECTION.values(), "AUROC"]
    note = (
        f"RErr: the error under attack among the accepted {many}, "
        f"at the threshold that accepts 99% of validation {many}."
    )
    sample = table.get("sample", table["count"])
    notes = [
        note,
        *[f"The single attacks are measured on a fixed sample of {sample} {many}."] * (sample < table["count"]),
    ]
    return Table(f"Single attacks, and rejection. {_scope(document, table)}.", header, cells, notes)


def _fields(document: ComparisonDocument, table: ComparisonTable, row: ComparisonRow) -> dict[str, object]:
    """One line of the CSV file."""
    fields: dict[str, object] = {"model": row["name"]}
    fields |= {key: table.get(key) for key in ("classifier", "size", "data", "synthetic", "count")}
    fields |= {"threat": table["threat"]["text"], **{key: document.get(key) for key in ("suite", "split", "against")}}
    spreads: dict[str, Spread | None] = {}
    for metric in ("clean_accuracy", "robust_accuracy", "training_seconds", "inference_seconds", "inference_ratio"):
        spreads[metric] = row[metric]
    budgeted = _budgeted(table)
    for name, attack in budgeted.items():
        spreads[attack["title"]] = row["published"].get(name)
        fields[f"{attack['title']}_budget"] = attack["budget"]
    for part, by_name in (("published", row["published"]), ("published_shift", row["published_shift"])):
        spreads |= {f"{part}_{name}": found for name, found in by_name.items() if name not in budgeted}
    for part, by_name in (("attacks", row["attacks"]), ("rejection", row["rejection"])):
        spreads |= {f"{part}_{name}": found for name, found in by_name.items()}
    for key, found in spreads.items():
        fields |= {key: _mean(found), f"{key}_deviation": found and found["deviation"]}
    fields |= {key: row["paired"] and row["paired"].get(key) for key in ("gain", "p_clips", "p_seeds", "verdict")}
    fields |= {
        "seeds": len(row["seeds"]),
        "diverged": len(row["diverged"]),
        **{key: row.get(key) for key in ("reliable", "trained_at")},
        "lost_classes": "; ".join(row.get("lost_classes", [])),
    }
    for name in table.get("own", {}):
        key, found = f"own_{name}_accuracy", row["own"].get(name)
        fields |= {key: _mean(found), f"{key}_deviation": found and found["deviation"]}
    return fields
