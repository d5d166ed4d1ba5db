"""Prints what the workflows return: as JSON, or as a table."""

import json
import os
from collections.abc import Callable, Sequence
from typing import Any

import click

Document = dict[str, Any]


def is_first_process() -> bool:
    """Of those that torchrun starts, only the first prints."""
    return os.environ.get("RANK", "0") == "0" or os.environ.get("WORLD_SIZE", "1") == "1"


def emit(document: Document, as_json: bool, *printers: Callable[[Document], None]) -> None:
    if not is_first_process():
        return
    if as_json:
        click.echo(json.dumps(document, indent=2))
        return
    for printer in printers:
        printer(document)


def table(header: Sequence[str] | None, rows: Sequence[Sequence[object]], *, left: int = 1) -> None:
    """Columns after the first `left` are aligned to the right. Nothing is wrapped or cut."""
    cells = [[str(cell) for cell in row] for row in (header, *rows) if row is not None]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        padded = [f"{cell:{'<' if n < left else '>'}{widths[n]}}" for n, cell in enumerate(row)]
        click.secho("  ".join(padded).rstrip(), bold=bool(header) and row is cells[0])


def percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.1%}"


def _clips(document: Document) -> str:
    data = "synthetic motion" if document["synthetic"] else document["data"]
    return f"the {document['split']} clips of {data}"


def clean_table(document: Document) -> None:
    click.echo(f"\nAccuracy on {_clips(document)}, in {document['run']}\n")
    models, columns = document["models"], {"Clean": "clean_accuracy"}
    if any(abs(model["balanced_accuracy"] - model["clean_accuracy"]) > 0.005 for model in models.values()):
        columns["Mean over classes"] = "balanced_accuracy"
    rows = [
        (name, *(percent(model[key]) for key in columns.values()), model["count"]) for name, model in models.items()
    ]
    table(("Model", *columns, "Count"), rows)


def attack_table(document: Document) -> None:
    attack, models = document["attack"], document["models"]
    unit, factor = ("mm", 1000) if document["units"] == "m" else (document["units"], 1)

    def size(value: float | None) -> str:
        return "-" if value is None else f"{factor * value:.2f} {unit}"

    def row(name: str, model: Document) -> tuple[object, ...]:
        interval = "{:.1%} to {:.1%}".format(*model["robust_interval"])
        accuracies = percent(model["clean_accuracy"]), percent(model["robust_accuracy"]), interval
        return (
            name,
            *accuracies,
            model["fooled"],
            size(model["sizes"]["mean"]),
            size(model["sizes"]["max"]),
            model["count"],
        )

    threat, settings = attack["threat"], attack["settings"]
    budget = f"{threat['norm']} budget {size(threat['eps'])}" if threat else "no budget"
    how = f"{settings['mode']}, {settings['loss']} loss, {settings['steps']} steps, {budget}"
    click.echo(f"\n{attack['name'].upper()} ({how}) on {_clips(document)}\n")
    header = "Model", "Clean", "Under attack", "95% interval", "Fooled", "Mean shift", "Max shift", "Count"
    table(header, [row(name, model) for name, model in models.items()])
    click.echo("\nShifts are joint displacements, as medians over the fooled clips.")
    click.echo("One attack gives only an upper bound on robustness.")
    for name, model in models.items():
        if model["stalled"]:
            advice = " Use --loss margin." if settings["loss"] == "ce" else ""
            click.echo(
                f"Warning: on {name} the gradient vanished for {model['stalled']} of the clips that stand, "
                f"so they were not really tested.{advice}"
            )
        if model["non_finite"]:
            click.echo(f"Warning: {name} gave NaN or infinity on {model['non_finite']} clips; do not trust its figure.")


def pictures(document: Document) -> None:
    for picture in document["pictures"]:
        click.echo(f"Wrote {picture['file']}")
