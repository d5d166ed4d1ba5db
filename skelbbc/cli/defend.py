from typing import Any

import click

from skelbbc.cli import options, output


@click.group("defend", cls=options.Group, subcommand_metavar="DEFENCE [OPTIONS]")
def defend() -> None:
    """Add a defence to a run's frozen victim."""


@defend.command()
@options.run
@click.option("--name", metavar="NAME", help="The new model's name in the run.  [default: bbc]")
@options.bbc_recipe
@options.iterations
@options.heads
@options.settings
@options.moved_data
@options.own_code
@options.fast_path
@options.seed
@options.device
@options.batch_size
@options.as_json
def bbc(
    iterations: int | None,
    heads: int | None,
    batch_size: int | None,
    settings: dict[str, str],
    as_json: bool,
    **job: Any,
) -> None:
    """Bayesian Boundary Correction: small Bayesian heads on the victim's logits."""
    from skelbbc import runs

    chosen = options.with_flags(settings, iterations=iterations, heads=heads, batch_size=batch_size)
    with options.opened(job):
        output.emit(runs.defend("bbc", settings=chosen, **job), as_json, output.clean_table)
