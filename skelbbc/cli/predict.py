import sys
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from skelbbc.cli import data_options, options, output, predict_stream

if TYPE_CHECKING:  # `runs` imports torch, which `--help` must not
    from skelbbc.runs.commands.predict import Prediction, PredictionDocument
    from skelbbc.runs.deployment.answers import Guarantee, WindowPrediction
    from skelbbc.runs.deployment.events import Event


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
        _show_events(found, found["timeline"], found["events"] or [])


def _show_events(found: "Prediction", timeline: "list[WindowPrediction]", events: "list[Event]") -> None:
    """In the order of time, with the stretches in which nobody is seen."""
    click.echo(f"\n{found['file']}: {len(timeline)} windows, by {found['model']}\n")
    rows: list[tuple[float, float, str, list[object]]] = []
    for event in events:
        cells = [event["windows"], output.percent(event["confidence"])]
        if "threat" in found:
            cells += ["yes" if event["certified"] else "no", event["radius_text"]]
        rows.append((event["start_s"], event["end_s"], event["label"] + " (rejected)" * event["rejected"], cells))
    proofs = [f"Certified at {found['threat']}", "Radius"] if "threat" in found else []
    for is_empty, group in groupby(timeline, key=lambda window: window["label"] is None):
        if is_empty:
            empty = list(group)
            rows.append((empty[0]["start_s"], empty[-1]["end_s"], "(nobody)", [len(empty), *"-" * (1 + len(proofs))]))
    rows.sort(key=lambda row: row[0])
    output.table(
        ("Class", "From", "To", "Windows", "Highest confidence", *proofs),
        [[label, f"{start:.2f} s", f"{end:.2f} s", *cells] for start, end, label, cells in rows],
    )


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
    """Classify raw recordings or images, prepared as the run's data was. A long recording gets a list of events.

    With - as the file, each line of stdin is a frame in JSON: a list of joints, such as [[x, y, score], null, ...], or
    a list of persons. Each stride gives a line of JSON on stdout.
    """
    from skelbbc import runs

    described = data_options.take(job)
    is_stream = Path("-") in files
    if is_stream and (len(files) > 1 or len(job["models"]) > 1):
        raise click.UsageError("A stream on stdin goes to one --model, and takes no file beside the -.")
    with flags.opened() as run:
        if is_stream:
            chosen = {name: job[name] for name in ("eps", "norm", "device") if name in job}
            predictor = runs.Predictor(run, *job["models"], data_options=described, **chosen)
            predict_stream.answer_lines(predictor, sys.stdin.buffer if sys.stdin else ())
        else:
            output.emit(runs.predict(files, run=run, data_options=described, **job), as_json, _show)
