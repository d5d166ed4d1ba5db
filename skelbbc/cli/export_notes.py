"""What `export` prints about a model's file: its input, its output, and how to call it."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

from skelbbc.cli import output

if TYPE_CHECKING:
    from skelbbc.runs.records import ExportDocument

_LISTED = 8  # names of joints or classes
_ONNX = """import json, onnxruntime
session = onnxruntime.InferenceSession({file!r})
about = json.loads(session.get_modelmeta().custom_metadata_map["skelbbc"])
(logits,) = session.run(None, {{"{input}": {input}}})  # a float32 array
labels = [about["classes"][best] for best in logits.argmax(1)]"""
_PT2 = """import json, torch
notes = {{"skelbbc.json": ""}}
model = torch.export.load({file!r}, extra_files=notes).module()
about = json.loads(notes["skelbbc.json"])
logits = model({input})  # a float32 tensor
labels = [about["classes"][best] for best in logits.argmax(1)]"""


def show(document: "ExportDocument") -> None:
    is_raw, classes = document["coordinates"] == "raw", document["classes"]
    click.echo("Wrote {file}".format(**document))
    for line in _raw_input(document) if is_raw else [_model_input(document)]:
        output.say(line)
    output.say(f"Output: logits ({document['noun']}s, {len(classes)}), for {_some(classes)}.")
    if (threshold := document["threshold"]) is not None:
        output.say(f"The added class 'rejected' wins below the threshold {threshold:.6g}; --no-reject leaves it out.")
    if is_raw:
        output.say(f"The added class '{classes[-1]}' wins where nobody is seen, or the body has no human size.")
    output.say("On {checked} test {noun}s they differ from {model}'s by at most {difference:.1e}.".format(**document))
    if document["omits_certificate"]:
        output.say("The file gives the same answers, but no certificate. `predict` and `skelbbc.Predictor` give both.")
    for caveat in document.get("caveats", ()):
        output.say(f"Warning: {caveat}")
    click.echo("\nTo call it:\n")
    for line in (_ONNX if document["format"] == "onnx" else _PT2).format(**document).splitlines():
        click.echo(f"    {line}")


def _model_input(document: "ExportDocument") -> str:
    shape = ", ".join(str(size or "any") for size in document["shape"])
    values = f"{document['coordinates']} coordinates" if document["joints"] else "[0, 1]"
    scores = ", with the keypoint scores as the last channel" * bool(document.get("scores"))
    return f"Input: {document['input']}, float32 {document['layout']} ({shape}), in {values}{scores}."


def _raw_input(document: "ExportDocument") -> list[str]:
    units, size, channels = document["units"], document["image_size"], document["channels"]
    if size:
        units = f"fractions of a picture of {size[0]}x{size[1]}"
    elif not isinstance(units, str):
        units = f"units of {units:g} m"
    vertical = f"{document['up'][-1]} {'down' if document['up'][0] == '-' else 'up'}"
    optional = "; the score may be left out" * ("score" in channels and not document["needs_scores"])
    return [
        f"Input: keypoints, float32 ({document['shape'][0] or 'windows'}, persons, frames, {len(document['joints'])} "
        f"joints, {len(channels)} channels), with NaN for a lost joint or an absent person.",
        "- Frames: a window of {window} at {fps:g} a second, and a new one every {stride}.".format(**document),
        f"- Persons: each keeps one place throughout a window, and the model sees at most {document['persons']}.",
        f"- Joints: {_some(document['joints'])}.",
        f"- Channels: {', '.join(channels)}{optional}. Coordinates are in {units}, with {vertical}.",
    ]


def _some(names: Sequence[str]) -> str:
    return ", ".join(names if len(names) <= _LISTED else [*names[: _LISTED - 3], "…", *names[-2:]])
