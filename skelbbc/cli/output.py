"""Prints what the workflows return: as JSON, or as a table."""

import json
import os
import textwrap
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypeVar

import click

if TYPE_CHECKING:  # these import torch, which `--help` must not
    from skelbbc.evaluation.recommendation import Recommendation
    from skelbbc.runs.picture_files import RenderDocument
    from skelbbc.runs.records import AttackDocument, CleanDocument, DemoDocument
    from skelbbc.viz.tables.formats import Table

D = TypeVar("D")


def is_first_process() -> bool:
    """Of those that torchrun starts, only the first prints."""
    return os.environ.get("RANK", "0") == "0" or os.environ.get("WORLD_SIZE", "1") == "1"


def emit(document: D, as_json: bool, *printers: Callable[[D], None]) -> None:
    """Print `document` as JSON, or else give it to each of the `printers`."""
    if not is_first_process():
        return
    if as_json:
        click.echo(json.dumps(document, indent=2))
        return
    for printer in printers:
        printer(document)


def table(header: Sequence[str] | None, rows: Sequence[Sequence[object]], *, left: int = 1) -> None:
    """Columns after the first `left` are aligned to the right. Nothing is wrapped or cut."""
    from skelbbc.viz.tables.formats import aligned

    for number, line in enumerate(aligned([header, *rows] if header else rows, left=left)):
        click.secho(line, bold=bool(header) and number == 0)


def say(text: str) -> None:
    click.echo(textwrap.fill(text, 118, subsequent_indent="  ", break_on_hyphens=False))


def tables(*tables: "Table") -> None:
    """The tables that `viz` makes, with their captions and notes."""
    for each in tables:
        click.echo()
        say(each.caption)
        click.echo()
        table(each.header, each.rows)
        click.echo()
        for note in each.notes:
            say(note)


def percent(fraction: float | None) -> str:
    return "-" if fraction is None else f"{fraction:.1%}"


def clips(document: "CleanDocument | AttackDocument") -> str:
    """Such as 'the test clips of utd-mhad'."""
    synthetic = {"clip": "synthetic motion", "image": "the synthetic set"}[noun := document["noun"]]
    return f"the {document['split']} {noun}s of {synthetic if document['synthetic'] else document['data']}"


def clean_table(document: "CleanDocument") -> None:
    """What `train` and `defend` print."""
    click.echo(f"\nAccuracy on {clips(document)}, in {document['run']}\n")
    models = document["models"]
    accuracies = {name: [model["clean_accuracy"], model["balanced_accuracy"]] for name, model in models.items()}
    differ = any(abs((balanced or 0) - (clean or 0)) > 0.005 for clean, balanced in accuracies.values())
    columns = ["Clean", "Mean over classes"] if differ else ["Clean"]
    rows = [(name, *map(percent, accuracies[name][: len(columns)]), model["count"]) for name, model in models.items()]
    table(("Model", *columns, "Count"), rows)
    for name, model in models.items():
        if (threshold := model.get("threshold")) is not None:
            click.echo(f"`predict` rejects inputs that {name} scores below {threshold + 0.0:.3g}.")


def recommendation(found: "Recommendation") -> None:
    click.echo()
    say(found["headline"])
    for reason in found["reasons"]:
        say("- {topic}: {text}".format(**reason))
    for number, command in enumerate(found["next"]):
        click.echo(f"{'Then' if number else 'Next'}: {command}")


def pictures(document: "RenderDocument | DemoDocument") -> None:
    for picture in document["pictures"]:
        click.echo(f"Wrote {picture['file']}")
