from pathlib import Path
from typing import TYPE_CHECKING, TypedDict, Unpack

import click

from skelbbc.cli import options, output

if TYPE_CHECKING:
    from skelbbc.runs.experiments.reproduce.workflow import RecipeList, ReproductionCommands
    from skelbbc.viz.documents import ReproductionDocument


class _Arguments(TypedDict, total=False):
    """The flags that go to `runs.reproduce` as they are."""

    table: str
    rows: tuple[str, ...]
    columns: tuple[str, ...]
    beside: str
    bbc_recipes: tuple[str, ...]
    steps: int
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


def _show(document: "ReproductionDocument | ReproductionCommands | RecipeList", form: str | None) -> None:
    from skelbbc.viz.tables import reproduction

    if "recipes" in document:
        rows = [[each["name"], each["source"], " ".join(each["data"]), each["title"]] for each in document["recipes"]]
        output.table(("Table", "Source", "Data", "Content"), rows, left=4)
    elif "commands" in document:
        click.echo("\n".join(document["commands"]))
        for each in document["not_run"]:
            click.echo(f"Not run: {each['name']} on {each['data']}, {each['network']}: {each['cause']}", err=True)
        click.echo("These can run in any order, or at once. Then repeat this command without --dry-run.", err=True)
    elif form:
        click.echo(reproduction.render(document, form), nl=False)
    else:
        output.tables(*reproduction.tables(document))
        if document["files"]:
            click.echo(f"\nWrote {document['files']['json']}, and the tables as .csv, .md and .tex beside it")


def _repeatable(flag: str, name: str, metavar: str, text: str, default: str) -> options.Flag:
    return click.option(flag, name, multiple=True, metavar=metavar, help=f"{text} Repeatable.  [default: {default}]")


@click.command()
@click.argument("table", required=False)
@_repeatable("--data", "data", "NAME|PATH", "One of the table's datasets, or another.", "the table's")
@click.option("--beside", metavar="NAME", help="Whose published results go beside other data.  [default: the first]")
@_repeatable("--classifier", "classifiers", "NAME", "One of its backbones, or another.", "the table's")
@_repeatable("--run", "runs", "DIR", "Take up this run's victim and defences.", "new runs")
@_repeatable("--row", "rows", "NAME", "Such as victim or bbc.", "all")
@_repeatable("--column", "columns", "NAME", "Such as smart.", "all")
@_repeatable("--recipe", "bbc_recipes", "paper|authors", "BBC's.", "authors")
@click.option("--size", metavar="full|small|tiny", help="Of new victims.  [default: full; on other data as in train]")
@click.option("--seeds", metavar="COUNT|LIST", help="As in compare.  [default: 0, or the run's]")
@click.option("--epochs", type=options.COUNT, help="Of new victims, and of the defences that retrain.")
@options.settings
@click.option("--steps", type=options.COUNT, help="The most steps, or queries, of a published attack.")
@click.option(
    "--suite",
    type=click.Choice(["quick", "standard", "thorough"]),
    default="standard",
    help="The worst case's.  [default: standard]",
)
@click.option("--eps", metavar="SIZE", help="The worst case's L∞ budget.  [default: 10mm, or 8/255]")
@options.on
@options.limit
@click.option("--dry-run", is_flag=True, help="Print an independent command for each run and row; needs no data.")
@options.table_format
@click.option("--out", type=options.PATH, help="The folder for the tables and new runs.  [default: ./runs]")
@options.allow_code
@options.fast_path
@options.device
@click.option("--batch-size", type=options.COUNT, help="Examples in each pass of the attacks.  [default: 32]")
@options.as_json
@options.pass_run_flags
def reproduce(
    flags: options.RunFlags,
    settings: dict[str, str],
    as_json: bool,
    form: str | None = None,
    epochs: int | None = None,
    **job: Unpack[_Arguments],
) -> None:
    """Make a published table again, with the worst case beside it.

    TABLE is a name such as motion or ccat, or a number in the BBC paper, such as VI. Without one, this lists them.
    Repeat the command to resume.
    """
    options.check_one_format(form, as_json)
    if "table" not in job and (job["data"] or job["runs"] or job["dry_run"]):
        raise click.UsageError("Name a table, such as motion. `skelbbc reproduce` alone lists them.")
    from skelbbc import runs

    chosen = options.with_flags(settings, epochs=epochs)
    with flags.fast_path():
        document = runs.reproduce(settings=chosen, allow_code=flags.allow_code, **job)
    output.emit(document, as_json, lambda document: _show(document, form))
    if "tables" in document and document["diverged"]:
        click.echo(f"Failed: {', '.join(document['diverged'])} diverged.", err=True)
        raise SystemExit(1)
    if "tables" in document and not document["files"]:
        click.echo("Failed: no row could be run. The table says why; --data takes another dataset.", err=True)
        raise SystemExit(1)
