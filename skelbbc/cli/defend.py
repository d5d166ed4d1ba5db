from typing import Any

import click

from skelbbc.cli import options, output


@click.group("defend", cls=options.Group, subcommand_metavar="DEFENCE [OPTIONS]")
def defend() -> None:
    """Add a defence to a run. Its victim stays as it is."""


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


@defend.command("pgd-at")
@options.run
@click.option("--name", metavar="NAME", help="The new model's name in the run.  [default: pgd-at]")
@click.option("--eps", metavar="SIZE", help="The budget to train at.  [default: 10mm]")
@click.option("--norm", metavar="linf|l2|l1|l0", help="Its norm.  [default: linf]")
@click.option("--epochs", type=options.COUNT, help="[default: as the victim's]")
@click.option("--steps", "attack_steps", type=options.COUNT, help="Of the training attack.  [default: 3]")
@options.settings
@options.moved_data
@options.own_code
@options.seed
@options.device
@options.batch_size
@options.as_json
def pgd_at(settings: dict[str, str], as_json: bool, **job: Any) -> None:
    """Adversarial training: a new model like the victim, trained on PGD's adversaries."""
    from skelbbc import runs

    flags = {name: job.pop(name) for name in ("eps", "norm", "epochs", "attack_steps", "batch_size")}
    with options.opened(job):
        document = runs.defend("pgd-at", settings=options.with_flags(settings, **flags), **job)
    output.emit(document, as_json, output.clean_table)
