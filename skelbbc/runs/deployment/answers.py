"""What a run's model says of prepared inputs: a class, its confidence, whether it is rejected, and what is proved."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypedDict

import torch
from torch import Tensor, nn

from skelbbc.core.capabilities import has_certificate
from skelbbc.core.domain import Domain
from skelbbc.core.errors import UsageError
from skelbbc.core.examples import Batch
from skelbbc.core.metadata import using_metadata
from skelbbc.core.models import device_of, full_precision
from skelbbc.core.rejection import acceptance
from skelbbc.core.threats import Threat
from skelbbc.defenses import CertifiedGuard
from skelbbc.runs.models.storage import load_model
from skelbbc.runs.run import ModelFolder, Run


class RankedClass(TypedDict):
    label: str
    confidence: float


class Guarantee(TypedDict, total=False):
    """What is proved of an answer. Only a model with a deterministic certificate has these keys."""

    certified: bool  # no change within the budget alters the answer, or has it rejected
    radius: float  # the largest budget for which that is proved, in the data's units
    radius_text: str  # the same with its unit


class Span(TypedDict):
    start: int  # in frames, from 0
    end: int  # not included
    start_s: float
    end_s: float


class WindowPrediction(Span, Guarantee):
    """One row of a timeline. These three are None if nobody can be made out in the window."""

    label: str | None
    confidence: float | None
    rejected: bool | None


class Answer(NamedTuple):
    probabilities: Tensor
    rejected: bool
    proved: Guarantee


@dataclass(frozen=True)
class ServedModel:
    name: str
    network: nn.Module
    threshold: float | None
    classes: Sequence[str]
    domain: Domain
    threat: Threat | None  # within which it certifies its answers, if it can

    @torch.no_grad()
    def answers(self, batch: Batch) -> list[Answer]:
        batch = batch.to(device_of(self.network))
        with using_metadata(batch.extras), full_precision(batch.inputs.device):
            proved = [Guarantee() for _ in batch.inputs]
            if self.threat is not None and has_certificate(self.network, self.threat):
                radii = self.network.certified_radius(batch.inputs, self.threat, self.threshold)
                proved = [self.guarantee(radius) for radius in radii.tolist()]
            logits, rejected = self.network(batch.inputs), [False] * len(proved)
            if self.threshold is not None:
                rejected = (acceptance(self.network, batch.inputs, logits) < self.threshold).tolist()
        return list(map(Answer, logits.double().softmax(1).cpu(), rejected, proved))

    def guarantee(self, radius: float) -> Guarantee:
        certified = self.threat is not None and radius > 0 and radius >= self.threat.eps
        return {"certified": certified, "radius": radius, "radius_text": self.domain.format_size(radius)}

    def ranked(self, probabilities: Tensor, label: int) -> RankedClass:
        return {"label": self.classes[label], "confidence": float(probabilities[label])}

    def row(self, span: Span, answer: Answer | None) -> WindowPrediction:
        if answer is None:
            return {**span, "label": None, "confidence": None, "rejected": None}
        best = self.ranked(answer.probabilities, int(answer.probabilities.argmax()))
        return {
            **span,
            "label": best["label"],
            "confidence": best["confidence"],
            "rejected": answer.rejected,
            **answer.proved,
        }


def served_models(
    run: Run, folders: Sequence[ModelFolder], device: str, eps: str | None, norm: str | None
) -> list[ServedModel]:
    """`eps` and `norm` give the budget at which they certify, and are refused if none can."""
    models = [_served(run, folder, device, eps, norm) for folder in folders]
    if (eps or norm) and not any(model.threat for model in models):
        raise UsageError(
            f"{', '.join(model.name for model in models)}: there is no certificate for this --eps and --norm. A "
            "certified guard has one in linf and l2, if no other defence goes around it."
        )
    return models


def _served(run: Run, folder: ModelFolder, device: str, eps: str | None, norm: str | None) -> ServedModel:
    network, domain = load_model(run, folder.name, device), run.problem.domain
    usual = network.threat if isinstance(network, CertifiedGuard) else domain.threat()
    threat = usual if eps is None and norm in (None, usual.norm) else domain.threat(norm or usual.norm, eps)
    threshold, classes = folder.read().get("threshold"), run.record["data"]["classes"]
    return ServedModel(
        folder.name, network, threshold, classes, domain, threat if has_certificate(network, threat) else None
    )
