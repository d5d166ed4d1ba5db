"""Classifying raw recordings and images with a run's models."""

from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import NotRequired, TypedDict

import torch
from torch import Tensor

from skelbbc.core import plugins
from skelbbc.core.errors import DataError
from skelbbc.core.examples import Batch, check_counts
from skelbbc.datasets import DataOptions, read_image
from skelbbc.datasets.inference import NewRecording, Preparation
from skelbbc.runs.deployment.answers import Guarantee, RankedClass, ServedModel, Span, WindowPrediction, served_models
from skelbbc.runs.deployment.events import Event, events_of
from skelbbc.runs.deployment.preparation import preparation_for
from skelbbc.runs.run import Run

TOP = 5


class Verdict(RankedClass, Guarantee):
    top: list[RankedClass]  # the likeliest classes, in order
    rejected: bool
    timeline: list[WindowPrediction] | None  # of a long recording
    events: list[Event] | None  # likewise


class Prediction(Verdict):
    """What one model says of one file."""

    file: str
    model: str
    threshold: float | None
    threat: NotRequired[str]  # the budget that `certified` is about, as text


class PredictionDocument(TypedDict):
    run: str
    predictions: list[Prediction]


@plugins.one_command()
def predict(
    files: str | Path | Sequence[str | Path],
    *,
    run: Run | str | Path | None = None,
    models: tuple[str, ...] = (),
    data_options: DataOptions | None = None,
    eps: str | None = None,
    norm: str | None = None,
    batch_size: int = 32,
    device: str = "auto",
) -> PredictionDocument:
    """Classify raw recordings or images, which are prepared as the run's data was.

    A long recording gets a `timeline` of windows, and its `events`, however short. Its own label comes from the
    windows' mean probabilities. A verdict is `rejected` below the model's stored threshold, and a long recording if all
    its windows are. A certified guard also says whether each answer is `certified` at the budget, and up to which
    `radius`. A long recording's own label is certified only if all its windows are, with that label.

    Args:
        files: One file or several, each a recording or an image.
        run: The run, or its folder. The default is the newest under `./runs`.
        models: The names of the run's models to ask. The default is the newest.
        data_options: The tool, units, up axis, frame rate, image size, order of axes, columns or window in which the
            files differ from the training files.
        eps, norm: The budget at which a certified guard certifies its answers. The default is what it was trained for.
        batch_size: How many windows are classified at once.
        device: `auto`, `cpu`, `cuda` or another torch device.

    Returns:
        What `skelbbc predict --json` prints. `predictions` has an entry for each file and model, with its `label`,
        `confidence`, `top` classes, whether it is `rejected`, and its `timeline` and `events` or None.

    Example:
        >>> from pathlib import Path
        >>> clip = skelbbc.open_data("synthetic")[0][0].numpy()
        >>> for label, joints in (("forwards", clip), ("backwards", clip[:, ::-1])):
        ...     Path("clips", label).mkdir(parents=True)
        ...     for take in range(4):
        ...         np.save(f"clips/{label}/{take}.npy", joints * (1 + take / 20))
        >>> made = skelbbc.runs.train("clips", size="tiny", defense="none", settings={"epochs": 1})
        >>> (found,) = predict("clips/forwards/0.npy", run=made["run"])["predictions"]
        >>> found["model"], sorted(each["label"] for each in found["top"]), found["rejected"]
        ('victim', ['backwards', 'forwards'], False)
    """
    check_counts(batch_size=batch_size)
    run, changes = Run.open(run), data_options or DataOptions()
    data, folders = run.record["data"], run.models(models)
    preparation = preparation_for(run, changes) if run.problem.joints else None
    if preparation is None:
        changes.only("images, which are resized as in training")
    loaded = served_models(run, folders if models else folders[-1:], device, eps, norm)
    predictions: list[Prediction] = []
    for file in [files] if isinstance(files, str | Path) else files:
        path = Path(file).expanduser()
        if preparation is None:
            image = read_image(path, data["shape"])
            verdicts = [_classify_image(model, path, image) for model in loaded]
        else:
            recording = preparation.read(path)
            verdicts = [_classify_recording(model, path, recording, preparation, batch_size) for model in loaded]
        for model, verdict in zip(loaded, verdicts, strict=True):
            predictions.append({"file": str(file), "model": model.name, "threshold": model.threshold, **verdict})
            if model.threat:
                predictions[-1]["threat"] = model.domain.format_threat(model.threat)
    return {"run": str(run.path), "predictions": predictions}


def _classify_image(model: ServedModel, path: Path, image: Tensor) -> Verdict:
    (answer,) = model.answers(Batch(image[None].clone(), torch.zeros(1).long()))  # the next model gets the same image
    return _verdict(model, path, answer.probabilities, answer.rejected, Guarantee())


def _classify_recording(
    model: ServedModel, path: Path, recording: NewRecording, preparation: Preparation, batch_size: int
) -> Verdict:
    windows, motion = recording.windows(), recording.motion
    timeline, seen = list[WindowPrediction](), list[Tensor]()
    while block := list(islice(windows, batch_size)):
        clips = [window.clip for window in block if window.clip is not None]
        answers = model.answers(preparation.batch(clips)) if clips else []
        seen += [answer.probabilities for answer in answers]
        for window in block:
            start, end = window.start, window.end
            span = Span(start=start, end=end, start_s=motion.seconds(start), end_s=motion.seconds(end))
            timeline.append(model.row(span, None if window.clip is None else answers.pop(0)))
    mean, rejected = torch.stack(seen).mean(0), all(row["rejected"] is not False for row in timeline)
    label = model.classes[int(mean.argmax())]
    radii = [row["radius"] * (row["label"] == label) for row in timeline if "radius" in row]
    verdict = _verdict(model, path, mean, rejected, model.guarantee(min(radii)) if radii else Guarantee())
    if len(timeline) > 1:
        _, stride = preparation.spec.window(len(motion.poses), motion.fps)
        verdict["timeline"], verdict["events"] = timeline, events_of(timeline, stride / motion.fps)
    return verdict


def _verdict(model: ServedModel, path: Path, probabilities: Tensor, rejected: bool, proved: Guarantee) -> Verdict:
    if not probabilities.isfinite().all():
        raise DataError(f"{path}: the model gives NaN or infinity for this file.")
    likeliest = probabilities.argsort(descending=True, stable=True)[:TOP].tolist()
    top = [model.ranked(probabilities, label) for label in likeliest]
    return {**top[0], "top": top, "rejected": rejected, "timeline": None, "events": None, **proved}
