from pathlib import Path
from typing import TYPE_CHECKING, TypedDict, Unpack

import click

from skelbbc.cli import export_notes, options, output
from skelbbc.core.errors import choose

if TYPE_CHECKING:
    from skelbbc.runs.commands.export_examples import ExamplesDocument

_MODELS, _CLIPS = ("pt2", "onnx", "torch", "torch.export"), ("npz", "bvh", "skeleton", "csv")
_FOR_CLIPS = {
    "attack": "--attack",
    "limit": "--limit",
    "everything": "--all",
    "as_stored": "--as-stored",
    "batch_size": "--batch-size",
    "device": "--device",
}
_LOST_SHOWN = 20


class _ClipArguments(TypedDict, total=False):
    """The flags that go to `runs.export_adversarial_examples` as they are."""

    attack: str
    limit: int
    everything: bool
    batch_size: int


def _show_examples(document: "ExamplesDocument") -> None:
    click.echo("Wrote {clips:,} {noun}s from {attack} on {model} to {out}".format(**document))
    counts = (
        "Read back, {still_fool:,} of {fooled:,} adversarial examples still fool {model}, "
        "and {no_longer_fool:,} no longer do."
    )
    click.echo(counts.format(**document))
    if others := document["clips"] - document["fooled"]:
        click.echo(f"On the other {others:,} {document['noun']}s the attack had failed.")
    if document["anchored"]:
        click.echo(
            f"In {document['anchored']:,} that still do, the coordinates by which reading centres and turns a clip "
            "have their clean values. --as-stored leaves them as attacked."
        )
    lost = [clip for clip in document["adversaries"] if clip["success"] and not clip["fools"]]
    rows = [(clip["id"], clip["label"], clip["prediction"], clip["read_back"] or "-") for clip in lost[:_LOST_SHOWN]]
    if rows:
        click.echo()
        output.table(("No longer fools", "Class", "As attacked", "Read back"), rows, left=4)
    if len(lost) > _LOST_SHOWN:
        click.echo(f"… and {len(lost) - _LOST_SHOWN:,} more, which --json and manifest.csv list.")
    if odd := [clip for clip in document["adversaries"] if clip["problem"]]:
        click.echo(f"Warning: {len(odd):,} do not read back as one clip, such as {odd[0]['id']}: {odd[0]['problem']}")


@click.command()
@options.run
@click.option("--model", metavar="NAME", help="[default: the newest; for adversarial examples, the last one attacked]")
@click.option(
    "--format",
    metavar="NAME",
    help="The model as pt2 (for torch.export.load) or onnx, or adversarial examples as npz, bvh, skeleton or csv.  "
    "[default: as --out ends, else pt2]",
)
@click.option("--out", type=options.PATH, help="A file or a folder.  [default: the model's folder in the run]")
@click.option(
    "--input",
    type=click.Choice(["model", "raw"]),
    default="model",
    help="What the file takes: the model's input, or raw keypoints, which it prepares itself.  [default: model]",
)
@click.option("--reject/--no-reject", default=True, help="Honour the model's stored threshold.  [default: on]")
@click.option("--attack", metavar="NAME", help="The stored attack to write.  [default: the newest attack's]")
@click.option("--limit", type=options.COUNT, help="Take a class-balanced subset of this many examples.")
@click.option("--all", "everything", is_flag=True, help="Also failed attempts, and clips that were wrong before.")
@click.option("--as-stored", is_flag=True, help="Change no coordinate to help an adversarial example survive reading.")
@options.moved_data
@options.custom_code
@options.device
@options.batch_size
@options.as_json
@options.pass_run_flags
def export(
    flags: options.RunFlags,
    as_json: bool,
    device: str,
    reject: bool,
    input: str,
    as_stored: bool,
    model: str | None = None,
    format: str | None = None,
    out: Path | None = None,
    data: str | None = None,
    **for_clips: Unpack[_ClipArguments],
) -> None:
    """Write a model as one file that runs without skelbbc, or an attack's adversarial clips. Both are read back and
    checked."""
    from skelbbc import runs

    named = format or ("npz" if Path(out or "").suffix.lower() == ".npz" else "pt2")
    of_clips = choose("format", named.lower().lstrip("."), {name: name in _CLIPS for name in (*_MODELS, *_CLIPS)})
    given = {**for_clips, "as_stored": as_stored, "device": device != "auto"}
    if not of_clips and (misplaced := [flag for name, flag in _FOR_CLIPS.items() if given.get(name)]):
        raise click.UsageError(f"{misplaced[0]} is for adversarial examples. Give --format npz, bvh, skeleton or csv.")
    if of_clips and input == "raw":
        raise click.UsageError("--input is for a model. Give --format pt2 or onnx.")
    with flags.opened() as run:
        if of_clips:
            document = runs.export_adversarial_examples(
                out, format, run=run, model=model, anchor=not as_stored, data=data, device=device, **for_clips
            )
            output.emit(document, as_json, _show_examples)
        else:
            written = runs.export(out, format, run=run, model=model, data=data, reject=reject, input=input)
            output.emit(written, as_json, export_notes.show)
