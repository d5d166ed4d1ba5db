"""Classifying raw recordings and images with a run's models."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import NotRequired, TypedDict

import torch
from torch import Tensor, nn

from skelbbc.core import plugins
from skelbbc.core.capabilities import has_certificate
from skelbbc.core.domain import Domain
from skelbbc.core.errors import DataError, UsageError
from skelbbc.core.examples import check_counts
from skelbbc.core.metadata import using_metadata
from skelbbc.core.models import device_of, full_precision
from skelbbc.core.rejection import acceptance
from skelbbc.core.threats import Threat
from skelbbc.datasets import DataOptions, read_image
from skelbbc.datasets.inference import NewRecording, Preparation
from skelbbc.defenses import CertifiedGuard
from skelbbc.runs.models.storage import load_model
from skelbbc.runs.run import ModelFolder, Run

TOP = 5


class RankedClass(TypedDict):
    label: str
    confidence: float


class Guarantee(TypedDict, total=False):
    """What is proved of an answer. Only a model with a deterministic certificate has these keys."""

    certified: bool  # no change within the budget alters the answer, or has it rejected
    radius: float  # the largest budget for which that is proved, in the data's units
    radius_text: str  # the same with its unit


class WindowPrediction(Guarantee):
    """One row of a timeline. The last three are None if nobody can be made out in the window."""

    start: int  # in the file's frames
    end: int  # not included
    start_s: float
    end_s: float
    label: str | None
    confidence: float | None
    rejected: bool | None


class Verdict(RankedClass, Guarantee):
    top: list[RankedClass]  # the likeliest classes, in order
    rejected: bool
    timeline: list[WindowPrediction] | None  # of a long recording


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

    A long recording gets a `timeline` of windows, and its own label comes from their mean probabilities. A
    verdict is `rejected` below the model's stored threshold, and a long recording if all its windows are. A certified
    guard also says whether each answer is `certified` at the budget, and up to which `radius`. A long recording's own
    label is certified only if all its windows are, with that label.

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
        `confidence`, `top` classes, whether it is `rejected`, and its `timeline` or None.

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
    preparation = _preparation(run, changes) if run.problem.joints else None
    if preparation is None:
        changes.only("images, which are resized as in training")
    loaded = [_load(run, folder, device, eps, norm) for folder in (folders if models else folders[-1:])]
    if (eps or norm) and not any(model.threat for model in loaded):
        raise UsageError(
            f"{', '.join(model.name for model in loaded)}: there is no certificate for this --eps and --norm. A "
            "certified guard has one in linf and l2, if no other defence goes around it."
        )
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


def _preparation(run: Run, changes: DataOptions) -> Preparation:
    data, interface = run.record["data"], run.job["victim"].get("interface", {})
    changes = replace(changes, fps=changes.fps or data["options"].get("fps"))
    if interface.get("coordinates") == "source" and data["preparation"]["options"].get("image_size"):
        changes = replace(changes, image_size=None)  # it takes the same numbers at any size of image
    return Preparation(data["preparation"], run.problem.motion, data["shape"], changes, bool(interface.get("scores")))


@dataclass(frozen=True)
class _Model:
    name: str
    network: nn.Module
    threshold: float | None
    classes: Sequence[str]
    domain: Domain
    threat: Threat | None  # within which it certifies its answers, if it can

    def radii(self, inputs: Tensor) -> list[float]:
        """Empty for a model without a certificate."""
        if self.threat is None or not has_certificate(self.network, self.threat):
            return []
        return self.network.certified_radius(inputs, self.threat, self.threshold).tolist()

    def guarantee(self, radius: float) -> Guarantee:
        certified = self.threat is not None and radius > 0 and radius >= self.threat.eps
        return {"certified": certified, "radius": radius, "radius_text": self.domain.format_size(radius)}

    def rejects(self, score: float) -> bool:
        return self.threshold is not None and score < self.threshold

    def ranked(self, probabilities: Tensor, label: int) -> RankedClass:
        return {"label": self.classes[label], "confidence": float(probabilities[label])}

    def verdict(self, path: Path, probabilities: Tensor, rejected: bool, timeline: list[WindowPrediction]) -> Verdict:
        if not probabilities.isfinite().all():
            raise DataError(f"{path}: the model gives NaN or infinity for this file.")
        likeliest = probabilities.topk(min(TOP, len(self.classes))).indices.tolist()
        top = [self.ranked(probabilities, label) for label in likeliest]
        radii = [row["radius"] * (row["label"] == top[0]["label"]) for row in timeline if "radius" in row]
        proved = self.guarantee(min(radii)) if radii else Guarantee()
        return {
            **top[0],
            "top": top,
            "rejected": rejected,
            "timeline": timeline if len(timeline) > 1 else None,
            **proved,
        }


def _load(run: Run, folder: ModelFolder, device: str, eps: str | None, norm: str | None) -> _Model:
    network, domain = load_model(run, folder.name, device), run.problem.domain
    usual = network.threat if isinstance(network, CertifiedGuard) else domain.threat()
    threat = usual if eps is None and norm in (None, usual.norm) else domain.threat(norm or usual.norm, eps)
    threshold, classes = folder.read().get("threshold"), run.record["data"]["classes"]
    return _Model(
        folder.name, network, threshold, classes, domain, threat if has_certificate(network, threat) else None
    )


@torch.no_grad()
def _classify_image(model: _Model, path: Path, image: Tensor) -> Verdict:
    inputs = image[None].to(device_of(model.network), copy=True)  # the next model gets the same image
    with full_precision(inputs.device):
        logits = model.network(inputs)
        rejected = model.threshold is not None and model.rejects(float(acceptance(model.network, inputs, logits)))
    return model.verdict(path, logits.double().softmax(1)[0].cpu(), rejected, [])


@torch.no_grad()
def _classify_recording(
    model: _Model, path: Path, recording: NewRecording, preparation: Preparation, batch_size: int
) -> Verdict:
    windows, seconds = recording.windows(), recording.motion.seconds
    timeline, seen = list[WindowPrediction](), list[Tensor]()
    while block := list(islice(windows, batch_size)):
        found, scores, radii = list[Tensor](), list[float](), list[float]()
        if clips := [window.clip for window in block if window.clip is not None]:
            batch = preparation.batch(clips).to(device_of(model.network))
            with using_metadata(batch.extras), full_precision(batch.inputs.device):
                radii, logits = model.radii(batch.inputs), model.network(batch.inputs)
                found = list(logits.double().softmax(1).cpu())
                scores = acceptance(model.network, batch.inputs, logits).tolist()
        seen += found
        for window in block:
            row: WindowPrediction = {
                "start": window.start,
                "end": window.end,
                "start_s": seconds(window.start),
                "end_s": seconds(window.end),
                "label": None,
                "confidence": None,
                "rejected": None,
            }
            if window.clip is not None:
                probabilities = found.pop(0)
                best = model.ranked(probabilities, int(probabilities.argmax()))
                row["label"], row["confidence"] = best["label"], best["confidence"]
                row["rejected"] = model.rejects(scores.pop(0))
                if radii:
                    row.update(model.guarantee(radii.pop(0)))
            timeline.append(row)
    rejected = all(row["rejected"] is not False for row in timeline)
    return model.verdict(path, torch.stack(seen).mean(0), rejected, timeline)
