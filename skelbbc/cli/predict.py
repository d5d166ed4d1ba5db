from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from skelbbc.cli import data_options, options, output

if TYPE_CHECKING:  # `runs` imports torch, which `--help` must not
    from skelbbc.runs.commands.predict import Guarantee, PredictionDocument


def _proved(found: "Guarantee", threat: str) -> str:
    if found["certified"]:
        return f"Certified at {threat}: no change of up to {found['radius_text']} alters this answer."
    smaller = f", only up to {found['radius_text']}" if found["radius"] else ""
    return f"Not certified at {threat}{smaller}."


def _show(document: "PredictionDocument") -> None:
    for found in document["predictions"]:
        if not found["timeline"]:
            verdict = "rejected as too uncertain" if found["rejected"] else "{label} ({confidence:.1%})".format(**found)
            proved = f"{_proved(found, found['threat'])}\n" if "certified" in found else ""
            click.echo(f"\n{found['file']}: {verdict}, by {found['model']}\n{proved}")
            output.table(("Class", "Confidence"), [(t["label"], output.percent(t["confidence"])) for t in found["top"]])
            continue
        click.echo(f"\n{found['file']}: {len(found['timeline'])} windows, by {found['model']}\n")
        rows = []
        for label, group in groupby(
            found["timeline"], key=lambda each: "(rejected)" if each["rejected"] else each["label"]
        ):
            windows = list(group)
            times = f"{windows[0]['start_s']:.2f} s", f"{windows[-1]['end_s']:.2f} s"
            surest = max(filter(None, (window["confidence"] for window in windows)), default=None)
            rows.append([label or "(nobody)", *times, len(windows), output.percent(surest)])
            if "threat" in found:
                weakest = min(windows, key=lambda window: window.get("radius", 0))
                rows[-1] += [sum(window.get("certified", 0) for window in windows), weakest.get("radius_text", "-")]
        proofs = [f"Certified at {found['threat']}", "Least radius"] if "threat" in found else []
        output.table(("Class", "From", "To", "Windows", "Highest confidence", *proofs), rows)


@click.command()
@click.argument("files", nargs=-1, required=True, type=options.PATH, metavar="FILE...")
@options.run
@click.option("--model", "models", multiple=True, metavar="NAME", help="Repeatable.  [default: the newest]")
@click.option("--eps", metavar="SIZE", help="The budget that a certified guard certifies at.  [default: its own]")
@click.option("--norm", metavar="linf|l2", help="The budget's norm.  [default: the guard's own]")
@data_options.for_new_files
@options.custom_code
@options.device
@options.batch_size
@options.as_json
@options.pass_run_flags
def predict(flags: options.RunFlags, files: tuple[Path, ...], as_json: bool, **job: Any) -> None:
    """Classify raw recordings or images, prepared as the run's data was. A long recording gets a timeline."""
    from skelbbc import runs

    described = data_options.take(job)
    with flags.opened() as run:
        document = runs.predict(files, run=run, data_options=described, **job)
    output.emit(document, as_json, _show)
