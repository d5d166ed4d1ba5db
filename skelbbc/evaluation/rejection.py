"""What a threshold on the model's confidence gains (Stutz, Hein and Schiele 2020), and how well it is calibrated."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn

from skelbbc.attacks import PGD, ConfidentError
from skelbbc.attacks.engine.goals import Loss
from skelbbc.core import losses
from skelbbc.core.capabilities import is_randomized
from skelbbc.core.generators import PerExampleGenerator
from skelbbc.core.models import Defense, call
from skelbbc.core.rejection import own_score
from skelbbc.evaluation.effort import random_audit
from skelbbc.evaluation.records import CorruptionRow, Rejection, ThresholdMetrics
from skelbbc.evaluation.runner import SuiteRunner
from skelbbc.evaluation.summary import fraction, wilson_interval
from skelbbc.evaluation.worst_case import WorstCase

_RIVALS = 3  # in a suite that has none of its own


class _Scored(Defense):
    """The same probabilities, from logits whose logsumexp is the model's own acceptance score over `spread`."""

    def __init__(self, model: nn.Module, spread: float) -> None:
        super().__init__(model)
        self.spread, self.randomized = spread, is_randomized(model)

    def forward(self, inputs: Tensor, streams: PerExampleGenerator | None = None) -> Tensor:
        logits = self.victim(inputs) if streams is None else call(self.victim, inputs, streams)
        score = own_score(self.victim, inputs)
        assert score is not None
        return logits.log_softmax(1) + score[:, None] / self.spread


@dataclass(frozen=True)
class _AcceptedError(ConfidentError):
    def loss(self, logits: Tensor, labels: Tensor, targets: Tensor, form: Loss = "margin") -> Tensor:
        return 10 * (losses.rank_margin(logits, labels, 1) + 0.1).relu() - logits.logsumexp(1)


def attack_the_score(runner: SuiteRunner, held_out: Tensor, threshold: float) -> None:
    """Attacks that go on after the first error: towards confidence, and towards the model's own score if it has one."""
    worst_case, attack = runner.worst_case, runner.apgd(runner.suite.short)
    broken = worst_case.correct & ~worst_case.robust  # what has no error has no confident one
    for surrogate in runner.all_surrogates:
        runner.run(
            "confident",
            "APGD on a wrong class's confidence",
            attack,
            broken,
            goal=ConfidentError(),
            surrogate=surrogate,
        )
    rivals = min(runner.suite.rivals or _RIVALS, worst_case.evaluated.classes - 1)
    for surrogate in runner.strong_surrogates if rivals > 1 else ():
        aimed, title = replace(attack, loss="targeted", restarts=rivals), f"APGD on {rivals} wrong classes' confidence"
        rejected = broken & (worst_case.score < threshold)
        runner.run("confident-targeted", title, aimed, rejected, goal=ConfidentError(), surrogate=surrogate)
    # A model can be unsure wherever APGD's long steps land, and still make confident errors nearer the clean example.
    creeping = replace(PGD.recipe("ccat", worst_case.domain, steps=3 * runner.suite.steps), threat=worst_case.threat)
    for surrogate in runner.strong_surrogates:
        title, rejected = "PGD in short steps on a wrong class's confidence", broken & (worst_case.score < threshold)
        creep = partial(runner.run, "confident-short", title, creeping, goal=ConfidentError(), surrogate=surrogate)
        creep(audited := random_audit(worst_case, rejected, runner.suite.audit) if runner.drops else rejected)
        if (rest := rejected & ~audited).any() and (worst_case.score[audited] >= threshold).any():
            creep(rest)
    if worst_case.evaluated.scores_itself and None in runner.surrogates:
        scored = _Scored(worst_case.evaluated.model, float(held_out.std(correction=0)) or 1.0)
        title = "APGD on the rejection score"
        runner.run("accepted", title, attack, broken, goal=_AcceptedError(), model=scored)


def measure(worst_case: WorstCase, threshold: float, held_out: int, corruptions: Sequence[CorruptionRow]) -> Rejection:
    """All metrics of rejection, for a threshold that was set on `held_out` examples."""
    right = worst_case.clean.prediction == worst_case.examples.labels
    return {
        **thresholded(right, worst_case.clean.score, worst_case.score, threshold),
        "score": "own" if worst_case.evaluated.scores_itself else "confidence",
        "held_out": held_out,
        "noise_rejected": next((row["rejected"] for row in corruptions if row["name"] == "noise"), None),
        "stored": False,
    }


def thresholded(right: Tensor, clean: Tensor, adversarial: Tensor, threshold: float) -> ThresholdMetrics:
    """From acceptance scores: of the clean examples, and of each one's best error, or −∞ where none was found.

    A fraction of no examples is None.
    """
    fooled = right & (adversarial > -torch.inf)
    accepted, deceived = clean >= threshold, fooled & (adversarial >= threshold)
    errors, answered = (accepted & ~right) | deceived, accepted | deceived
    return {
        "threshold": threshold,
        "tpr": fraction(accepted[right]),
        "fpr": fraction(deceived[fooled]),
        "auroc": auroc(clean[right], adversarial[fooled]),
        "clean_error": fraction(~right[accepted]),
        "robust_error": fraction(errors[answered]),
        "robust_error_interval": wilson_interval(int(errors.sum()), int(answered.sum())) if answered.any() else None,
    }


def auroc(positives: Tensor, negatives: Tensor) -> float | None:
    """The chance that a positive scores above a negative, with ties as half."""
    if not len(positives) or not len(negatives):
        return None
    ordered = negatives.sort().values
    below = torch.searchsorted(ordered, positives) + torch.searchsorted(ordered, positives, right=True)
    return float(below.double().mean()) / (2 * len(negatives))


def calibration_error(confidence: Tensor, right: Tensor, bins: int = 15) -> float:
    """The expected calibration error, over bins of equal width."""
    places = (confidence * bins).long().clamp(max=bins - 1)
    return float(places.bincount(confidence - right.double()).abs().sum()) / len(right)
