from pathlib import Path
from typing import TYPE_CHECKING, TypedDict, Unpack

import click

from skelbbc.cli import options, output

if TYPE_CHECKING:
    from skelbbc.runs.experiments.dry_run import ComparisonCommands
    from skelbbc.viz.documents import ComparisonDocument


class _Arguments(TypedDict, total=False):
    """The flags that go to `runs.compare` as they are."""

    defenses: tuple[str, ...]
    against: str
    published: bool
    attacks: tuple[str, ...]
    norm: str
    runs: tuple[Path, ...]
    data: tuple[str, ...]
    classifiers: tuple[str, ...]
    size: str
    seeds: str
    suite: str
    eps: str
    on: str
    limit: int
    out: Path
    dry_run: bool
    batch_size: int
    device: str


def _show(document: "ComparisonDocument | ComparisonCommands", form: str | None) -> None:
    from skelbbc.viz.tables import comparison

    if "commands" in document:
        click.echo("\n".join(document["commands"]))
        click.echo("These can run in any order, or at once. Then repeat this command without --dry-run.", err=True)
    elif form:
        click.echo(comparison.render(document, form), nl=False)
    else:
        output.tables(*comparison.tables(document))
        click.echo(f"\nWrote {document['files']['json']}, and the tables as .csv, .md and .tex beside it")


@click.command()
@click.argument("defenses", nargs=-1, metavar="[DEFENCE]...")
@click.option(
    "--run",
    "runs",
    type=options.PATH,
    multiple=True,
    metavar="DIR",
    help="Repeatable.  [default: the newest, if there is no --data]",
)
@click.option("--data", multiple=True, metavar="NAME|PATH", help="Make runs on this dataset. Repeatable.")
@click.option(
    "--classifier", "classifiers", multiple=True, metavar="NAME", help="Their backbone. Repeatable.  [default: stgcn]"
)
@click.option("--size", metavar="full|small|tiny", help="Its size.  [default: as in train]")
@click.option(
    "--seeds", metavar="COUNT|LIST", help="3 is 0, 1 and 2; 7, is that seed alone.  [default: 0, or the run's]"
)
@click.option("--epochs", type=options.COUNT, help="Of new victims, and of the defences that retrain.")
@options.settings
@click.option(
    "--against", default="victim", metavar="NAME", help="The row to test the others against.  [default: victim]"
)
@click.option(
    "--suite",
    type=click.Choice(["quick", "standard", "thorough", "paper"]),
    default="standard",
    help="paper adds the published CIASA and BASAR to SMART.  [default: standard]",
)
@click.option("--published/--no-published", default=True, help="Run the published attacks too.  [default: on]")
@options.attacks
@click.option("--eps", metavar="SIZE", help="The budget to train and evaluate at.  [default: 10mm, or 8/255]")
@click.option("--norm", metavar="linf|l2|l1|l0", help="Its norm.  [default: linf]")
@options.on
@options.limit
@click.option("--dry-run", is_flag=True, help="Print an independent command for each run and defence; train nothing.")
@options.table_format
@click.option("--out", type=options.PATH, help="The folder for the tables and new runs.  [default: the run, or ./runs]")
@options.allow_code
@options.fast_path
@options.device
@click.option("--batch-size", type=options.COUNT, help="Examples in each pass of the evaluation.  [default: 32]")
@options.as_json
@options.pass_run_flags
def compare(
    flags: options.RunFlags,
    settings: dict[str, str],
    as_json: bool,
    form: str | None = None,
    epochs: int | None = None,
    **job: Unpack[_Arguments],
) -> None:
    """Train and evaluate defences into one table. Repeat the command to resume.

    A DEFENCE is any that `defend` takes, with settings of its own as in bbc,heads=1; a model that the runs hold; or one
    of the groups all, baselines, post-train and ablations. With none, the table has the runs' models.
    """
    options.check_one_format(form, as_json)
    from skelbbc import runs

    chosen = options.with_flags(settings, epochs=epochs)
    with flags.fast_path():
        document = runs.compare(settings=chosen, allow_code=flags.allow_code, **job)
    output.emit(document, as_json, lambda document: _show(document, form))
    if "tables" in document and document["diverged"]:
        click.echo(f"Failed: {', '.join(document['diverged'])} diverged.", err=True)
        raise SystemExit(1)
