from pathlib import Path
from typing import TYPE_CHECKING, TypedDict, Unpack

import click

from skelbbc.cli import options, output

if TYPE_CHECKING:
    from skelbbc.viz.documents import TransferDocument


class _Arguments(TypedDict, total=False):
    """The flags that go to `runs.transfer` as they are."""

    attacks: tuple[str, ...]
    surrogates: tuple[Path, ...]
    ensemble: bool
    eps: str
    norm: str
    reach: str
    on: str
    limit: int
    out: Path
    data: str
    force: bool
    seed: int
    batch_size: int
    device: str


def _show(document: "TransferDocument", form: str | None) -> None:
    from skelbbc.viz.tables import transfer

    if form:
        click.echo(transfer.render(document, form), nl=False)
        return
    output.tables(*transfer.tables(document))
    click.echo(f"\nWrote {document['files']['json']}, the tables as .csv, .md and .tex, and a heat map as .png")


@click.command()
@click.argument("folders", nargs=-1, required=True, type=options.PATH, metavar="RUN...")
@click.option(
    "--attack",
    "attacks",
    multiple=True,
    metavar="NAME[,KEY=VALUE]",
    help="Such as tasar, mi-fgsm,dim=true or file.py:Class. Repeatable.  [default: smooth-fgsm; for images mi-fgsm]",
)
@click.option(
    "--surrogate",
    "surrogates",
    type=options.PATH,
    multiple=True,
    metavar="RUN[/MODEL]",
    help="Craft on this model. Repeatable.  [default: each run's victim]",
)
@click.option("--ensemble", is_flag=True, help="Also craft on the mean of all surrogates' logits.")
@click.option("--steps", type=options.COUNT, help="The steps of every attack.  [default: its own]")
@options.settings
@click.option("--eps", metavar="SIZE", help="The budget of every attack.  [default: 10mm, or 8/255]")
@click.option("--norm", metavar="linf|l2|l1|l0", help="Its norm.  [default: linf]")
@options.reach
@options.on
@options.limit
@options.table_format
@click.option("--out", type=options.PATH, help="The folder for the tables.  [default: the only run, or ./runs]")
@options.force
@options.moved_data
@options.allow_code
@options.fast_path
@options.seed
@options.device
@options.batch_size
@options.as_json
@options.pass_run_flags
def transfer(
    flags: options.RunFlags,
    folders: tuple[Path, ...],
    settings: dict[str, str],
    as_json: bool,
    form: str | None = None,
    steps: int | None = None,
    **job: Unpack[_Arguments],
) -> None:
    """Measure blind transfer between the models of some runs.

    Examples are crafted on each run's victim, and shown once to every model of every run. The runs must be on the same
    data. Repeat the command to resume.
    """
    options.check_one_format(form, as_json)
    from skelbbc import runs

    chosen = options.with_flags(settings, steps=steps)
    with flags.fast_path():
        document = runs.transfer(folders, settings=chosen, allow_code=flags.allow_code, **job)
    output.emit(document, as_json, lambda document: _show(document, form))
