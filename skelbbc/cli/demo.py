from typing import Any

import click

from skelbbc.cli import options, output
from skelbbc.cli.attack_table import attack_table


@click.command()
@options.new_run
@options.seed
@options.device
@options.as_json
def demo(as_json: bool, **job: Any) -> None:
    """Train, harden, attack and render on synthetic motion, with no download."""
    from skelbbc import runs

    output.emit(runs.demo(**job), as_json, attack_table, output.pictures)
