"""The dictionaries that evaluations, attacks and certificates give and store.

They are plain JSON data, and these types only describe them. Accuracies and rates are fractions from 0 to 1, sizes are
in the data's units, and a fraction of no examples is None.
"""

from collections.abc import Sequence
from typing import Literal, NotRequired, TypedDict

from skelbbc.core.descriptions import AttackDescription
from skelbbc.core.json_types import Json

Interval = Sequence[float]  # the two ends of a 95% Wilson interval: a tuple when computed, a list when read from JSON


class Accuracy(TypedDict):
    """An accuracy over `count` examples."""

    count: int
    accuracy: float | None
    interval: Interval | None


class Curve(TypedDict):
    """A step function: the accuracy is `y[i]` from `x[i]` up to the next `x`."""

    x: list[float]
    y: list[float]


# One attack


class AttackSummary(TypedDict):
    """What `summarize` gives. An example that is misclassified without any attack counts as broken."""

    count: int
    clean_accuracy: float
    robust_accuracy: float
    robust_interval: Interval
    fooled: int  # examples that were classified correctly until the attack reached its goal
    stalled: int  # correct examples on which the attack had no signal to follow
    non_finite: int  # examples on which the model gave NaN or infinity
    steps: float | None  # the median over the fooled examples
    queries: float | None  # the mean over them
    sizes: dict[str, float | None]  # the median of each of the domain's measures of the perturbation
    means: dict[str, float | None]  # the mean of each


# The functional form, as `class` is a keyword.
_CustomCode = TypedDict("_CustomCode", {"class": str, "code": str, "imports": str}, total=False)


class AttackRecord(_CustomCode):
    """A finished attack's `attack.json`. All but `access`, `summary` and `finished` make the folder's key.

    A custom attack also has its `class`, and the hashes of its `code` and of the user's modules that it `imports`.
    """

    attack: AttackDescription
    clips: list[str]  # the fingerprint of the data, and a digest of the attacked examples' ids
    model: list[dict[str, Json]]  # the identity of the target model; this, `seed` and `split` come from a run
    seed: int
    split: str
    goal: NotRequired[dict[str, Json]]
    surrogate: NotRequired[list[dict[str, Json]] | None]  # the identity of the model that gave the gradients
    part: NotRequired[str]  # the title of the part that gave them
    gradients: NotRequired[str]  # "bfloat16" or "plain", unless they took the usual fast path
    repaired: NotRequired[bool]  # the model's probabilities or hidden noise were dealt with first
    distal: NotRequired[bool]  # the inputs were noise
    budgets: NotRequired[str]  # a digest of each example's fraction of the budget
    starts: NotRequired[str]  # a digest of the perturbations that it started from
    access: NotRequired[str]  # "gradients", "scores" or "labels"; early records lack it
    summary: AttackSummary
    finished: float  # seconds since the epoch


# The parts of one model's evaluation


class AttackRow(TypedDict):
    """One attack of the suite. The rows are in the order in which the attacks ran."""

    name: str
    title: str
    access: str  # "gradients", "scores" or "labels"
    attacked: int
    broken: int  # examples that no earlier attack had broken
    accuracy: float  # the worst case after it
    alone: NotRequired[float]  # the accuracy under this attack alone, on the sample, if it ran on all of that


Status = Literal["ok", "alarm", "skipped"]


class Diagnostic(TypedDict):
    """One check for gradient masking."""

    check: str
    title: str
    status: Status
    verdict: str
    evidence: str


class Diagnosis(TypedDict):
    diagnostics: list[Diagnostic]
    reliable: bool  # False if no attack got around some alarm, so that the robust accuracy is probably too high


ClassRow = TypedDict(
    "ClassRow",
    {
        "class": str,
        "count": int,
        "recall": float | None,
        "robust_recall": float | None,
        "robust_interval": Interval | None,
        "certified_recall": NotRequired[float | None],  # only of a model with a certificate
        "false_alarms": float | None,  # the fraction of the other classes' examples that are taken for this one
        "robust_false_alarms": float | None,  # the same under attack; None in a suite without details
        "rejected": float | None,
    },
)

# How many examples of one class the worst case turned into another.
Confusion = TypedDict("Confusion", {"from": str, "to": str, "count": int})


class ClassMetrics(TypedDict):
    balanced_accuracy: float  # the mean recall over the classes that have examples
    balanced_robust_accuracy: float
    per_class: list[ClassRow]
    confusion: list[Confusion]  # the commonest first


class ClassWarnings(TypedDict):
    lost_classes: list[str]  # that the victim recognises and this defence mostly does not
    class_order: list[str] | None  # another order of the model's outputs, if that explains its errors


class Curves(TypedDict, total=False):
    """The accuracy against what the attacker may spend."""

    budget: Curve
    iterations: Curve
    queries: Curve


class GradientHistogram(TypedDict):
    """The sizes of the cross-entropy's input gradient, over the coordinates that can move."""

    edges: list[float]  # of the bins, in log10
    counts: list[int]
    zero: float  # the fraction that is exactly zero


class ThresholdMetrics(TypedDict):
    """The errors that are left when inputs that score below `threshold` are rejected."""

    threshold: float
    tpr: float | None  # the accepted fraction of correct clean examples
    fpr: float | None  # the accepted fraction of successful adversarial examples
    auroc: float | None
    clean_error: float | None
    robust_error: float | None  # RErr
    robust_error_interval: Interval | None


class Rejection(ThresholdMetrics):
    score: Literal["own", "confidence"]  # "own" is the model's `rejection_score`
    held_out: int  # the correct validation examples on which the threshold was set
    noise_rejected: float | None
    stored: bool  # the run keeps this threshold with the model


class NamedAccuracy(Accuracy):
    """The accuracy under one custom attack, or under one unseen threat."""

    name: str
    title: str


class PublishedRow(NamedAccuracy):
    """One attack of the published protocol."""

    budget: str | None  # as text; None if the attack has none
    mean_shift: float | None
    l: float | None  # noqa: E741  # the papers' measure of joint displacement


class CorruptionRow(NamedAccuracy):
    """One natural corruption, such as sensor noise."""

    rejected: float | None
    thresholded_error: float | None  # among the accepted examples


class Distal(TypedDict):
    """Inputs of pure noise, pushed towards high confidence."""

    count: int
    accepted: float | None
    confidence: float | None


class Effort(TypedDict):
    """What an evaluation spent, and what it saved."""

    passes: int  # the attacks' queries of a model, one example each, whether they ran now or were stored
    sample: int  # the examples of the curve against budget, the unseen threats, and the single attacks' accuracies
    checked: int  # those of the diagnostics and of Square
    dropped: int  # those that the screening left far from an error
    audited: int  # of the dropped ones, attacked in full and not broken
    full_effort: str | None  # why a suite that saves passes did not


class Bracket(TypedDict, total=False):
    """Only of a model with a certificate for the threat. Its true accuracy lies between this and `robust_accuracy`."""

    certified_accuracy: float  # holds even if the robust accuracy is not `reliable`
    certified_interval: Interval
    certificates_checked: int  # the certified examples that were attacked in full; the others were skipped


class Metrics(Diagnosis, ClassMetrics, ClassWarnings, Bracket):
    """One model's whole evaluation: `Evaluation.metrics`, and each entry of `models` in `evaluation.json`."""

    count: int
    clean_accuracy: float
    clean_interval: Interval
    robust_accuracy: float  # in the worst case over all attacks
    robust_interval: Interval
    attacks: list[AttackRow]
    effort: Effort
    curves: Curves
    gradients: GradientHistogram | None  # None if the model gives no gradients
    calibration_error: float
    rejection: Rejection | None  # None without validation examples
    own: list[NamedAccuracy]  # the custom attacks
    paper: list[PublishedRow]
    distal: Distal | None
    unseen: list[NamedAccuracy]
    faults: list[CorruptionRow]  # the accuracy under each corruption


# One requirement of `--fail-under` on one model. Its class is None if it is on the whole robust accuracy.
GateResult = TypedDict(
    "GateResult", {"model": str, "class": str | None, "required": float, "found": float | None, "passed": bool}
)


# Comparisons of models


class Spread(TypedDict):
    """One metric over several seeds."""

    mean: float
    deviation: float | None  # None with one seed
    values: list[float]


class PairedTest(TypedDict):
    """Whether a model's robust accuracy differs from a baseline's."""

    gain: float
    p_clips: float  # of a sign test over the examples
    p_seeds: float | None  # of a t-test over the seeds
    seeds: int
    verdict: Literal["better", "worse", "no better"]


class InferenceCost(TypedDict):
    seconds: float  # for one example
    ratio: float  # to the victim's time


# Certificates


class CertificateColumns(TypedDict):
    """The fields of `Certificates` as lists, with the examples' ids."""

    ids: list[str]
    labels: list[int]
    prediction: list[int]
    votes: list[int]
    l2: list[float]
    radius: list[float]
    linf: list[float]


class CertifiedMetrics(TypedDict):
    """An example counts only if its class is right and proved, and otherwise has a radius of 0."""

    count: int
    clean_accuracy: float
    clean_interval: Interval
    abstained: float
    mean_radius: float
    median_radius: float
    budget: float
    robust_accuracy: float  # certified against every change of up to `budget` in each coordinate
    robust_interval: Interval
    curve: Curve  # the certified accuracy against the radius


class CertificateSummary(CertifiedMetrics):
    """What `summarize_certificates` gives."""

    examples: CertificateColumns
