from typing import Any

import click

from skelbbc.cli import options, output
from skelbbc.cli.output import Document


def _show(document: Document) -> None:
    shape = ", ".join(str(size or "any") for size in document["shape"])
    click.echo("Wrote {file}".format(**document))
    click.echo(f"It maps float32 {document['layout']} ({shape}), in {document['coordinates']} coordinates, to logits.")
    click.echo("On {checked} test clips they differ from {model}'s by at most {difference:.1e}.".format(**document))


@click.command()
@options.run
@click.option("--model", metavar="NAME", help="[default: the newest]")
@click.option(
    "--format", metavar="pt2|onnx", help="For torch.export.load, or ONNX.  [default: as --out ends, else pt2]"
)
@click.option("--out", type=options.PATH, help="A file or a folder.  [default: the model's folder in the run]")
@options.moved_data
@options.own_code
@options.as_json
def export(as_json: bool, **job: Any) -> None:
    """Write a model as one file that runs without skelbbc, checked against the original."""
    from skelbbc import runs

    with options.opened(job):
        output.emit(runs.export(**job), as_json, _show)
