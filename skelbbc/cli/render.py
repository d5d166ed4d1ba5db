from typing import Any

import click

from skelbbc.cli import options, output


@click.command()
@options.run
@click.option("--model", "models", multiple=True, metavar="NAME", help="Repeatable.  [default: the last one attacked]")
@click.option("--clip", "clips", multiple=True, metavar="ID", help="Repeatable.  [default: a success of median size]")
@click.option("--limit", type=options.COUNT, default=1, help="How many clips to draw.  [default: 1]")
@click.option("--out", type=options.PATH, help="A folder, or a .gif file.  [default: renders/ in the run]")
@options.moved_data
@options.as_json
def render(as_json: bool, **job: Any) -> None:
    """Draw the newest attack as a GIF: the clean clip beside the adversarial one."""
    from skelbbc import runs

    output.emit(runs.render(**job), as_json, output.pictures)
