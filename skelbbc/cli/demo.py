from pathlib import Path
from typing import TYPE_CHECKING

import click

from skelbbc.cli import options, output
from skelbbc.cli.attack_table import attack_table

if TYPE_CHECKING:
    from skelbbc.runs.records import DemoDocument


def _worst_case(document: "DemoDocument") -> None:
    """The evaluation in brief. Its report has the rest."""
    from skelbbc.viz.tables.evaluation import tables

    evaluation = document["evaluation"]
    output.tables(*tables(evaluation))
    click.echo()
    output.say(evaluation["recommendation"]["headline"])
    output.say("These clips are synthetic, so the figures say nothing about real data.")
    click.echo(f"\nWrote {evaluation['files']['report']}")


@click.command()
@options.new_run
@options.seed
@options.device
@options.as_json
def demo(run: Path | None, seed: int, device: str, as_json: bool) -> None:
    """Train, harden, attack, render and evaluate on synthetic motion, with no download."""
    from skelbbc import runs

    output.emit(runs.demo(run=run, seed=seed, device=device), as_json, attack_table, _worst_case, output.pictures)
