"""`predict -`: a frame on each line of stdin, and a result on each line of stdout."""

import json
from collections.abc import Iterable
from typing import TYPE_CHECKING

import click

from skelbbc.core.errors import DataError
from skelbbc.core.progress import log

if TYPE_CHECKING:
    from skelbbc.runs import Predictor


def answer_lines(predictor: "Predictor", lines: Iterable[bytes]) -> None:
    from skelbbc.datasets.keypoints.frames import parse_line

    _announce(predictor)
    skipped, answered, has_warned = 0, 0, False
    for number, line in enumerate(lines, 1):
        if line.isspace():
            continue
        try:
            result = predictor.push(parse_line(line))
        except DataError as error:
            log.warning("Skipped line %d of stdin: %s", number, error)
            skipped += 1
            continue
        if result is not None:
            click.echo(json.dumps(result))  # which flushes
            answered = result["end"]
            if result["warning"] and not has_warned:
                log.warning("Up to line %d of stdin: %s Each result has its own `warning`.", number, result["warning"])
                has_warned = True
    if skipped and not predictor.frames:
        raise DataError("stdin: no line is a frame that this run can take.")
    if not answered:
        log.warning("stdin ended after %d frames, before the first window was full.", predictor.frames)
    elif left := predictor.frames - answered:
        log.info("stdin ended between two strides, so its last %d frames are in no window.", left)


def _announce(predictor: "Predictor") -> None:
    expected = predictor.format
    log.info(
        "Reading a frame a line, at %g a second: %d joints, each as [%s]. Windows have %d frames, %d apart.",
        expected["fps"],
        len(expected["joints"]),
        ", ".join(expected["channels"]),
        expected["window"],
        expected["stride"],
    )
    if predictor.threat:
        log.info("`certified` is at %s.", predictor.threat)
    for caveat in expected["caveats"]:
        log.warning("%s", caveat)
