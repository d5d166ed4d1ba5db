from pathlib import Path
from typing import TYPE_CHECKING

import click

from skelbbc.cli import options, output
from skelbbc.cli.attack_table import attack_table

if TYPE_CHECKING:
    from skelbbc.runs.records import DemoDocument


def _certificates(document: "DemoDocument") -> None:
    from skelbbc.viz.tables import certificates

    output.tables(certificates.summary(document["certificates"])[0])
    click.echo(f"\nWrote {document['certificates']['files']['report']}")


@click.command()
@options.new_run
@options.seed
@options.device
@options.as_json
def demo(run: Path | None, seed: int, device: str, as_json: bool) -> None:
    """Train, harden, attack, certify and render on synthetic motion, with no download."""
    from skelbbc import runs

    output.emit(runs.demo(run=run, seed=seed, device=device), as_json, attack_table, _certificates, output.pictures)
