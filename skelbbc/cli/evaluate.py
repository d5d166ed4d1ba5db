from pathlib import Path
from typing import TYPE_CHECKING, TypedDict, Unpack

import click

from skelbbc.cli import options, output

if TYPE_CHECKING:
    from skelbbc.viz.documents import EvaluationDocument


class _Arguments(TypedDict, total=False):
    """The flags that go to `runs.evaluate` as they are."""

    suite: str
    models: tuple[str, ...]
    eps: str
    norm: str
    reach: str
    attacks: tuple[str, ...]
    fail_under: tuple[str, ...]
    tpr: float
    store_threshold: bool
    on: str
    limit: int
    out: Path
    data: str
    force: bool
    seed: int
    batch_size: int
    device: str


def _show(document: "EvaluationDocument", form: str | None) -> None:
    from skelbbc.viz.tables import evaluation as tables

    if form:
        click.echo(tables.render_table(document, form), nl=False)
        return
    output.tables(*tables.tables(document))
    for line in ("", *document["verdict"]):
        output.say(line)
    for name, model in document["models"].items():
        for row in (row for row in model["diagnostics"] if row["status"] == "alarm"):
            output.say(f"Alarm on {name}: {row['verdict']} {row['evidence']}")
    if any(model["rejection"] and model["rejection"]["stored"] for model in document["models"].values()):
        output.say("`predict` and `export` now reject inputs below each model's threshold.")
    click.echo(f"\nWrote {document['files']['report']}, and the table as evaluation.json, .csv, .md and .tex beside it")
    output.recommendation(document["recommendation"])


@click.command()
@options.run
@options.models
@click.option(
    "--suite",
    type=click.Choice(["quick", "standard", "thorough", "paper"]),
    default="standard",
    help="thorough attacks every example in full. paper adds the published attacks to standard.  [default: standard]",
)
@click.option(
    "--eps", metavar="SIZE", help="The budget, such as 5mm.  [default: 10mm; 2-D: 0.6% of height; images: 8/255]"
)
@click.option("--norm", metavar="linf|l2|l1|l0", help="Its norm.  [default: linf]")
@options.reach
@options.attacks
@click.option(
    "--fail-under",
    multiple=True,
    metavar="[CLASS=]FRACTION",
    help="Exit with 1 if a worst case is lower or unreliable, as in 80% or fall=0.9. Repeatable.",
)
@click.option(
    "--tpr",
    type=click.FloatRange(0, 1, min_open=True),
    help="The fraction of correct validation examples that the threshold accepts.  [default: 0.99]",
)
@click.option("--store-threshold/--no-store-threshold", default=True, help="For predict and export.  [default: on]")
@options.table_format
@click.option("--out", type=options.PATH, help="A folder, or an .html file.  [default: the run]")
@options.on
@options.limit
@options.force
@options.moved_data
@options.custom_code
@options.fast_path
@options.seed
@options.device
@options.batch_size
@options.as_json
@options.pass_run_flags
def evaluate(flags: options.RunFlags, as_json: bool, form: str | None = None, **job: Unpack[_Arguments]) -> None:
    """Measure each model's worst case over many attacks, check that result, and write an HTML report."""
    options.check_one_format(form, as_json)
    from skelbbc import runs

    with flags.opened() as run:
        document = runs.evaluate(run=run, **job)
    output.emit(document, as_json, lambda document: _show(document, form))
    for gate in (gate for gate in document["gates"] if not gate["passed"] and output.is_first_process()):
        where = gate["model"] + f", class {gate['class']}" * (gate["class"] is not None)
        found = "has no examples" if gate["found"] is None else f"keeps {gate['found']:.1%}"
        doubt = " by an unreliable result" * (not document["models"][gate["model"]]["reliable"])
        click.echo(f"Failed: {where} {found}{doubt}, and {gate['required']:.1%} is required.", err=True)
    if not document["passed"]:
        raise SystemExit(1)
