from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from skelbbc.cli import data_options, options, output, preview

if TYPE_CHECKING:  # `datasets` imports torch, which `--help` must not
    from skelbbc.datasets import Store
    from skelbbc.datasets.info import ClipsInfo, DatasetInfo, ImageCounts, Overview

_SKIPPED_SHOWN = 20


def _of_clips(about: "ClipsInfo") -> dict[str, str]:
    shape = "{persons} × {frames} frames × {joints} joints × {axes} axes".format(**about)
    lengths, lost = about["lengths"], about["interpolated"]
    return {
        "Shape": f"persons {shape}" + ", with scores" * about["scores"],
        "Skeleton": f"{about['skeleton']}; bodies are {about['body_height']:.4g} {about['units']} tall",
        "Recorded": "{min:.0f} to {max:.0f} frames, median {median:.0f}".format(**lengths)
        + f", at {about['fps']:g} fps",
        "Interpolated": f"{lost['joints']:,} lost joints in {lost['clips']:,} clips",
        **_put_right(about),
    }


def _put_right(about: "ClipsInfo") -> dict[str, str]:
    from skelbbc.datasets.store.reader import COUNTED

    lines = {}
    if tracks := about["tracks"]:
        reasons = ", ".join(f"{count:,} {COUNTED[f'dropped: {why}']}" for why, count in tracks["reasons"].items())
        lines["Tracks"] = f"{tracks['joined']:,} joined, {tracks['dropped']:,} dropped" + f": {reasons}" * bool(reasons)
    names = {"reordered frames": "Reordered", "repeated frames": "Repeats", "long gaps": "Gaps", "jumps": "Jumps"}
    names |= {"unsure bodies": "Noise", "unusable clocks": "Clocks"}
    return lines | {names[key]: f"{COUNTED[key]}: {n:,}" for key, n in about["counts"].items() if key in names}


def _image_shape(about: "ImageCounts") -> str:
    return f"{about['width']}x{about['height']} {'grey' if about['channels'] == 1 else 'RGB'}"


def _summary(about: "DatasetInfo") -> None:
    damaged = sum(entry["damaged"] for entry in about["skipped"])
    used = sum(map(any, zip(*about["class_counts"].values(), strict=True)))
    noun, kind = ("images", "images") if "images" in about else ("clips", "motion")
    lines = {
        "Dataset": about["name"] + f" (synthetic {kind})" * about["synthetic"],
        "Store": about["store"],
        noun.title(): f"{about['clips']:,}: "
        + ", ".join(f"{count:,} {name}" for name, count in about["splits"].items()),
        "Classes": f"{len(about['classes'])}" + f", of which {used} have {noun}" * (used < len(about["classes"])),
        **(
            {"Shape": _image_shape(about) + (", mirrored in training" if about["flips"] else ", never mirrored")}
            if "images" in about
            else _of_clips(about)
        ),
        "Skipped": f"{damaged:,} damaged, {len(about['skipped']) - damaged:,} for other reasons",
    }
    click.echo()
    output.table(None, list(lines.items()), left=2)


def _details(about: "DatasetInfo") -> None:
    by_split = {} if "images" in about else about["subjects"]
    subjects = [(f"Subjects, {name}", " ".join(found)) for name, found in by_split.items() if found]
    given = " ".join(f"{name}={value}" for name, value in about["options"].items())
    rest = [("Options", given)] * bool(given) + [("Steps", "; ".join(about["steps"]))]
    click.echo()
    output.table(None, [*subjects, *rest, *(("Note", note) for note in about["notes"])], left=2)
    click.echo()
    rows = zip(range(len(about["classes"])), about["classes"], *about["class_counts"].values(), strict=True)
    output.table(("Label", "Class", "Train", "Val", "Test"), [row for row in rows if any(row[2:])], left=2)
    skipped = sorted(about["skipped"], key=lambda entry: not entry["damaged"])
    if skipped:
        click.echo()
    for entry in skipped[:_SKIPPED_SHOWN]:
        click.echo("Skipped {source}: {reason}".format(**entry))
    if len(skipped) > _SKIPPED_SHOWN:
        click.echo(f"… and {len(skipped) - _SKIPPED_SHOWN:,} more, which --json lists.")


def _copies(about: "DatasetInfo") -> None:
    from skelbbc.datasets.store.duplicates import explain

    for copies in about["copies"]:
        click.echo(f"\nWarning: {explain(copies, 'image' if 'images' in about else 'clip')}")


def _ready(store: "Store", as_json: bool) -> None:
    from skelbbc import datasets

    def next_step(about: "DatasetInfo") -> None:
        classifier = "resnet18" if "images" in about else "stgcn"
        click.echo(f"\nNext: skelbbc train --classifier {classifier} --data {store.path.stem}")

    output.emit(datasets.describe(store), as_json, _summary, _copies, next_step)


def _list(document: "Overview") -> None:
    stores = document["datasets"]
    clips, images = [], []
    for store in stores:
        size = f"{store['bytes'] / 1e6:,.1f} MB"
        if "images" in store:
            images.append([store["name"], _image_shape(store), store["images"], store["classes"], size])
        else:
            clips.append([store["name"], store["skeleton"], store["clips"], store["classes"], store["frames"], size])
    for header, rows in (
        (("Name", "Skeleton", "Clips", "Classes", "Frames", "Size"), clips),
        (("Name", "Shape", "Images", "Classes", "Size"), images),
    ):
        if rows:
            output.table(header, rows, left=2)
            click.echo()
    click.echo(f"These are in {document['folder']}." if stores else f"Nothing is prepared in {document['folder']}.")
    if missing := ", ".join(document["not_prepared"]):
        click.echo(f"Also known by name: {missing}. `skelbbc data info NAME` says where to get each.")
    click.echo("`synthetic`, `synthetic-fine` and `synthetic-images` need no preparation.")


@click.group("data", cls=options.Group)
def data() -> None:
    """Prepare, inspect and export datasets."""


@data.command()
@click.argument("name")
@click.argument("paths", nargs=-1, type=options.PATH, metavar="PATH...")
@data_options.add
@click.option("--as", "store_as", metavar="NAME", help="The store's name, to keep several versions of a set.")
@click.option("--workers", type=options.COUNT, help="Processes that read files.  [default: the cores, up to 8]")
@options.as_json
def prepare(name: str, paths: tuple[Path, ...], as_json: bool, **job: Any) -> None:
    """Turn folders, archives or preprocessed files into the store NAME.

    The names ntu60, ntu120, hdm05, utd-mhad, sbu, nw-ucla, msrc-12, cifar10, cifar100, stl10 and svhn select those
    sets' rules. Any other is your own data: a folder for each class of clips or images, clips with a manifest or a
    --pattern, or images in an .npz file. To resume a stopped job, repeat the command.
    """
    from skelbbc import datasets

    _ready(datasets.prepare(name, paths, data_options.take(job), **job), as_json)


@data.command()
@click.argument("name")
@click.option("--url", help="A mirror: the archive's address, or the folder of SVHN's two files.")
@options.as_json
def fetch(name: str, url: str | None, as_json: bool) -> None:
    """Download and prepare utd-mhad, cifar10, cifar100, stl10 or svhn.

    To resume a download that was cut off, repeat the command.
    """
    from skelbbc import datasets

    _ready(datasets.fetch(name, url), as_json)


@data.command("list")
@options.as_json
def list_(as_json: bool) -> None:
    """List the prepared datasets."""
    from skelbbc import datasets

    output.emit(datasets.overview(), as_json, _list)


@data.command(cls=preview.Command)
@click.argument("source", metavar="NAME|PATH")
@data_options.add
@preview.option
@options.as_json
def info(source: str, picture: str | None, as_json: bool, **job: Any) -> None:
    """Show a dataset's classes, splits and shape, and what is skipped or in two splits. Raw data is prepared first."""
    from skelbbc import datasets

    store = datasets.open_data(source, data_options.take(job), **job)
    preview.emit(store, picture, datasets.describe(store), as_json, _summary, _details, _copies)


@data.command()
@click.argument("source", metavar="NAME|PATH")
@click.option("--out", type=options.PATH, required=True, help="A new .npz file, or a new folder.")
@click.option("--format", metavar="bvh|csv|npz|skeleton", help="[default: npz, if --out ends so]")
@click.option("--on", type=click.Choice(["train", "val", "test"]), help="One split.  [default: all]")
@click.option("--limit", type=options.COUNT, help="Take a class-balanced subset of this many clips or images.")
@click.option("--clip", "clips", multiple=True, metavar="ID", help="A clip or image to take. Repeatable.")
@options.as_json
def export(
    source: str, as_json: bool, out: Path, format: str | None, on: str | None, limit: int | None, clips: tuple[str, ...]
) -> None:
    """Write the stored clips as BVH, CSV, NPZ or NTU's .skeleton, or the images as NPZ."""
    from skelbbc import datasets

    document = datasets.export(datasets.open_data(source), out, format, on=on, limit=limit, clips=clips)
    noun = "images" if "images" in document else "clips"
    output.emit(document, as_json, lambda done: click.echo(f"Wrote {done['clips']:,} {noun} to {done['out']}"))
