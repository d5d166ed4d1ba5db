"""The documents that tables and reports are made from.

They are plain JSON data, as `--json` prints them, and these types only describe them. The metrics of each model are
described in `skelbbc.evaluation.records`.

Evaluations and certificates can come from a run folder or from Python, so their types ask only for what a table needs.
Their keys are `ReadOnly`, which lets a document with more keys, or with fewer optional ones, pass for them.
"""

from collections.abc import Mapping
from typing import Literal, NotRequired, TypedDict, final

from typing_extensions import ReadOnly

from skelbbc.core.descriptions import AttackDescription, ThreatDescription
from skelbbc.evaluation.proofs import ProofDetails
from skelbbc.evaluation.recommendation import Recommendation
from skelbbc.evaluation.records import (
    CertificateColumns,
    CertifiedMetrics,
    GateResult,
    Interval,
    Metrics,
    Spread,
)
from skelbbc.evaluation.transfer import TransferRates


class DataSource(TypedDict, total=False):
    """What is known of the data. Whatever is missing is left unsaid, as for tensors that come from no dataset."""

    data: ReadOnly[str]  # the dataset's name
    synthetic: ReadOnly[bool]
    noun: ReadOnly[str]  # what one input is called: "clip" (the default), "image", or a custom domain's word
    units: ReadOnly[str]  # of the inputs: "m", "px" or "intensity"; without it, sizes are bare numbers


class LabelledThreat(ThreatDescription):
    text: str  # as `Domain.format_threat` gives it, such as "L∞ 10 mm"


class Measurement(DataSource, total=False):
    """Where and how some models were measured. A document that comes from no run folder may lack any of this."""

    run: ReadOnly[str]
    split: ReadOnly[str]
    seed: ReadOnly[int]
    classes: ReadOnly[list[str]]
    files: ReadOnly[Mapping[str, str]]  # that were written from the document, by format


# Certificates


class ModelCertificates(CertifiedMetrics):
    sigma_text: ReadOnly[str]  # the deviation of the noise, with its unit
    threat: ReadOnly[str]  # the budget of `robust_accuracy`, as text
    confidence: ReadOnly[float]
    draws: ReadOnly[int]
    proof: NotRequired[
        ReadOnly[ProofDetails]
    ]  # if they are deterministic: with no noise or draws, and a confidence of 1


class ModelCertificatesInFull(ModelCertificates):
    examples: ReadOnly[CertificateColumns]


class CertificateDocument(Measurement):
    """What `skelbbc certify --json` prints."""

    models: ReadOnly[Mapping[str, ModelCertificatesInFull]]


# Evaluations


class EvaluationDocument(Measurement):
    """What `skelbbc evaluate --json` prints. Tables and reports need only `models`, `threat` and `suite`."""

    models: ReadOnly[Mapping[str, Metrics]]
    threat: ReadOnly[LabelledThreat]
    suite: ReadOnly[str]
    recommendation: NotRequired[ReadOnly[Recommendation]]  # opens the report
    verdict: NotRequired[ReadOnly[list[str]]]  # the sentences that follow it, one for each model
    gates: NotRequired[ReadOnly[list[GateResult]]]
    certificates: NotRequired[ReadOnly[Mapping[str, ModelCertificates]]]
    passed: NotRequired[ReadOnly[bool]]  # all of the gates
    gradients: NotRequired[ReadOnly[str]]  # "bfloat16" or "plain", unless they took the usual fast path


# Comparisons and reproductions: experiments in which each row is one defence, over one seed or several


class Divergence(TypedDict):
    seed: int
    cause: str


class ExperimentRow(TypedDict):
    name: str
    diverged: list[Divergence]
    seeds: list[int]  # of the models that did not diverge
    models: list[str]  # their folders
    robust_accuracy: Spread | None
    robust_interval: Interval | None  # only with one seed
    trained_at: str | None  # the threat, as text
    reliable: bool


class ExperimentTable(DataSource):
    """One dataset and backbone."""

    classifier: str
    size: str | None
    epochs: int | None  # None if the victim's weights were given
    runs: list[str]


class ComparisonTest(TypedDict):
    """A `PairedTest`, whose verdict is "mixed" if the model is better but no longer recognises some classes."""

    gain: float
    p_clips: float
    p_seeds: float | None
    seeds: int
    verdict: Literal["better", "worse", "no better", "mixed"]


class ComparisonRow(ExperimentRow):
    clean_accuracy: Spread | None
    published: dict[str, Spread | None]  # the accuracy under each attack of the published protocol
    published_shift: dict[str, Spread | None]  # the mean size of its perturbations
    attacks: dict[str, Spread | None]  # the accuracy under single attacks of the suite
    own: dict[str, Spread | None]  # and under each attack of `--attack`
    rejection: dict[str, Spread | None]
    training_seconds: Spread | None
    inference_seconds: Spread | None
    inference_ratio: Spread | None  # to the victim's time
    lost_classes: list[str]
    paired: ComparisonTest | None  # None for the row that the others are tested against


class PublishedAttack(TypedDict):
    title: str
    budget: str | None
    count: int  # of the examples that it ran on


class ComparisonTable(ExperimentTable):
    threat: LabelledThreat
    protocol: dict[str, PublishedAttack]
    own: dict[str, str]  # the title of each attack of `--attack`, by its name
    count: int
    sample: NotRequired[int]  # the examples on which the single attacks are measured
    rows: list[ComparisonRow]


@final
class ComparisonDocument(TypedDict):
    """What `skelbbc compare --json` prints."""

    suite: str
    split: str
    against: str
    tables: list[ComparisonTable]
    diverged: list[str]  # the names of rows
    files: NotRequired[dict[str, str]]


class ReproductionColumn(TypedDict):
    name: str
    title: str
    share: bool  # its metric is a fraction, and is shown in per cent
    not_run: str | None  # the reason
    attack: str | None
    budget: str | None
    steps: NotRequired[int]
    queries: NotRequired[int | None]


class ReproductionRow(ExperimentRow):
    title: str
    recipe: str | None  # of BBC, if the row has it
    not_run: str | None  # the reason
    ours: dict[str, Spread | None]  # by the column's name
    published: dict[str, float | None]


class PublishedSetting(TypedDict):
    """The dataset and network of the published results, and whether ours are the same."""

    data: str
    network: str
    same_data: bool
    same_network: bool


class ReproductionTable(ExperimentTable):
    count: int | None  # None if nothing ran
    threat: LabelledThreat | None  # None if the data is missing
    published: PublishedSetting
    columns: list[ReproductionColumn]
    rows: list[ReproductionRow]


@final
class ReproductionDocument(TypedDict):
    """What `skelbbc reproduce TABLE --json` prints."""

    recipe: str
    title: str
    source: str  # the paper and its table
    suite: str
    split: str
    notes: list[str]
    settings: dict[str, str]  # that the user changed
    steps: int | None  # the limit on the published attacks
    tables: list[ReproductionTable]
    diverged: list[str]  # the names of rows
    files: NotRequired[dict[str, str]]


Overlap = Literal["same", "shared"]
"""How a target model is known to an attacker: it is one of the surrogates, or it has the same network within it."""


class TransferRow(TransferRates):
    """One cell of a transfer matrix."""

    attack: str
    surrogate: str
    target: str
    overlap: Overlap | None
    defended: bool  # the target is a defence, and not its run's victim


class TransferDocument(DataSource):
    split: str
    seed: int
    examples: int  # that were crafted for each row of a matrix
    threat: LabelledThreat
    attacks: Mapping[str, AttackDescription]
    surrogates: Mapping[str, list[str]]  # the folders of each one's members
    targets: Mapping[str, str]  # the folder of each
    rows: list[TransferRow]
    mean_success: Mapping[str, float | None]  # of each attack, over the cells with no overlap and no defence
    files: NotRequired[Mapping[str, str]]
