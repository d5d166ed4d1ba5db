from pathlib import Path
from typing import TYPE_CHECKING, TypedDict, Unpack

import click

from skelbbc.cli import options, output

if TYPE_CHECKING:
    from skelbbc.viz.documents import CertificateDocument


class _Arguments(TypedDict, total=False):
    """The flags that go to `runs.certify` as they are."""

    models: tuple[str, ...]
    sigma: str
    draws: int
    confidence: float
    eps: str
    norm: str
    on: str
    limit: int
    out: Path
    data: str
    seed: int
    batch_size: int
    device: str


def _show(document: "CertificateDocument") -> None:
    from skelbbc.viz.tables import certificates

    output.tables(*certificates.summary(document))
    files = document["files"]
    click.echo(f"\nWrote {files['report']}, and each {document['noun']}'s radius as {files['csv']}")


@click.command()
@options.run
@click.option(
    "--model", "models", multiple=True, metavar="NAME", help="Repeatable.  [default: certified guards, else victim]"
)
@click.option("--sigma", metavar="SIZE", help="The noise's deviation.  [default: 1/6 of body height, or 0.25]")
@click.option("--epochs", type=options.COUNT, help="The denoiser's.  [default: as many as make 3000 updates]")
@click.option("--draws", type=options.COUNT, help="For each certificate. More prove larger radii.  [default: 1000]")
@click.option("--confidence", type=float, help="That a certificate holds.  [default: 0.999]")
@click.option("--eps", metavar="SIZE", help="The budget to give an accuracy for.  [default: 10mm, or 8/255]")
@click.option("--norm", metavar="linf|l2", help="Its norm; l2 is for a certified guard.  [default: linf]")
@click.option("--out", type=options.PATH, metavar="DIR", help="[default: the run]")
@options.settings
@options.on
@options.limit
@options.moved_data
@options.custom_code
@options.fast_path
@options.seed
@options.device
@options.batch_size
@options.as_json
@options.pass_run_flags
def certify(
    flags: options.RunFlags,
    settings: dict[str, str],
    as_json: bool,
    epochs: int | None = None,
    **job: Unpack[_Arguments],
) -> None:
    """Prove, for each example, a radius within which no attack changes the answer.

    A certified guard's proof is deterministic, and takes one pass. Any other is for a vote over noisy copies. A model
    that is no such vote first gets a denoiser, as from `defend denoised`, which --sigma and --set describe.
    """
    from skelbbc import runs

    chosen = options.with_flags(settings, epochs=epochs)
    with flags.opened() as run:
        document = runs.certify(run=run, settings=chosen, **job)
    output.emit(document, as_json, _show)
