"""The dictionaries that a run stores, and the documents that commands return.

They are plain JSON data, and these types only describe them. An attack's `attack.json` and the metrics of one
evaluation are described in `skelbbc.evaluation.records`, and the documents of `evaluate`, `certify`, `compare` and
`reproduce` in `skelbbc.viz.documents`. Times are seconds since the epoch, and accuracies are
fractions from 0 to 1.
"""

from collections.abc import Mapping, Sequence
from typing import Literal, NotRequired, TypedDict

from skelbbc.classifiers.pyskl.checkpoint import Origin
from skelbbc.classifiers.pyskl.preprocessing import Steps
from skelbbc.core.descriptions import AttackDescription, ThreatDescription
from skelbbc.datasets.catalog.spec import PreparationRecord
from skelbbc.datasets.options import GivenOptions
from skelbbc.evaluation.records import (
    AttackSummary,
)
from skelbbc.viz.documents import EvaluationDocument, ModelCertificatesInFull

# The fields of a settings dataclass by name. A custom defence brings its own, so no list of keys could be complete.
SettingValues = Mapping[str, object]


# model.json


class InterfaceRecord(TypedDict, total=False):
    """What `Interface.describe` gives."""

    layout: str | None
    coordinates: str
    scores: bool | None
    output: str | None
    classes: list[str] | None
    arguments: dict[str, object]
    item: str
    adapter: str


class PysklRecord(TypedDict):
    """A victim from checkpoints of pyskl or MMAction2."""

    origin: Origin
    steps: Steps
    outputs: list[int]  # the network's for each of the data's classes


class VictimSettings(TypedDict, total=False):
    """All that is needed to build the victim's architecture."""

    # Of a built-in classifier:
    size: str
    streams: list[str]
    expects: str  # the inputs that its weights were trained on
    pyskl: PysklRecord
    stem: int | None  # of an image network that came with weights
    # Of a custom model:
    interface: InterfaceRecord  # with what was found by trying the model
    factory: InterfaceRecord  # as the user gave it
    unsquash: bool  # it ends in a softmax or a sigmoid
    dtype: str  # of its input, unless that is float32


class RetrainingSettings(TypedDict, total=False):
    training: SettingValues  # of `TrainingSettings`
    method: SettingValues  # of the `Retraining`
    threat: ThreatDescription  # if the method is adversarial
    train_share: float  # the fraction of the training split that it gets, unless that is the whole


class NetworkSettings(VictimSettings, RetrainingSettings):
    """A retrained model has both kinds of settings, and the victim only the first."""


class NetworkPlan(TypedDict):
    """What to fit, for a model that goes around no other: the victim, or a retrained model."""

    kind: str  # the classifier or the retraining method: a built-in name, or `file.py:Name`
    parent: None
    seed: int
    settings: NetworkSettings


class DefensePlan(TypedDict):
    """What to fit, for a defence that goes around another model of the run."""

    kind: str
    parent: str
    seed: int
    settings: SettingValues  # of its `Settings`, and perhaps `train_share`


Plan = NetworkPlan | DefensePlan  # `plan["parent"] is None` tells them apart


class SplitMetrics(TypedDict):
    """The accuracies are None for an empty split."""

    count: int
    clean_accuracy: float | None
    balanced_accuracy: float | None  # the mean over the classes


class CleanMetrics(TypedDict):
    val: SplitMetrics
    test: SplitMetrics


class TrainingNotes(TypedDict, total=False):
    """How fitting went. A defence stores its `summary` here, which may have further keys."""

    steps: int
    selected_step: int
    signature: list[float] | None  # a custom model's logits on fixed noise, which show when its code has changed
    plain: bool  # a retrained model is one network of the victim's architecture


class FitState(TypedDict, total=False):
    """What a model's record holds beside its plan."""

    # From the start of fitting:
    finished: float | None  # None until the weights are stored
    started: float
    seconds: float  # of fitting, over all the jobs that worked on it
    rejects: bool  # it is meant to be used with a threshold
    threshold: float | None  # `predict` rejects inputs that score below it
    code: str  # the hash of a custom defence's file
    diverged: str  # why it will never be finished
    # Once it is finished:
    weights: str  # their fingerprint
    training: TrainingNotes
    metrics: CleanMetrics
    recognised: list[int]  # the held-out examples of each class that it gets right; early records lack it
    threshold_tpr: float  # the fraction of correct validation examples that the threshold accepts


class NetworkRecord(NetworkPlan, FitState):
    pass


class DefenseRecord(DefensePlan, FitState):
    pass


ModelRecord = NetworkRecord | DefenseRecord


# run.json


class GivenWeights(TypedDict):
    files: list[str]  # none if the model's own code loads them
    fingerprint: str


class Job(TypedDict):
    """What `train` was asked for, with every default filled in."""

    classifier: str
    size: str | None
    victim: VictimSettings
    code: str | None  # the hash of a custom model's file, if it is trained here
    seed: int
    weights: GivenWeights | None  # None if the victim is trained here
    training: SettingValues | None  # of `TrainingSettings`; None if it is not
    batch_size: int
    defense: Plan | None
    inner_defenses: NotRequired[list[Plan]]  # the earlier stages of a stack, innermost first


class DomainRecord(TypedDict):
    """What `Domain.describe` gives. Each kind has further keys, which only its `from_description` reads."""

    kind: str  # "motion" or "image"


class DataRecord(TypedDict):
    """All that is needed to find the run's dataset again, and to prepare new files as its examples were."""

    name: str
    synthetic: bool
    source: str  # as given with --data: a name, or an absolute path
    options: GivenOptions
    store: str
    fingerprint: str
    steps: list[str]
    preparation: PreparationRecord
    shape: list[int]
    classes: list[str]
    domain: DomainRecord


class NewRun(TypedDict):
    job: Job
    data: DataRecord
    versions: dict[str, str]  # of skelbbc, torch and Python


class RunRecord(NewRun):
    created: float


Status = Literal["running", "unfinished", "diverged", "done"]


# The keys of stored results


class JobKey(TypedDict):
    """What the results of every attack depend on, whichever command runs it."""

    seed: int
    split: str
    gradients: NotRequired[str]  # "bfloat16" or "plain", unless they take the usual fast path


# Tells apart custom attacks, and the versions of their files. It has the functional form, as `class` is a keyword.
CodeKey = TypedDict("CodeKey", {"class": str, "code": str, "imports": str}, total=False)


class CertificateKey(TypedDict):
    draws: int
    confidence: float
    seed: int
    split: str
    budget: float
    norm: NotRequired[str]  # this and the next are a deterministic certificate's
    threshold: NotRequired[float | None]
    model: str  # a digest of its identity
    clips: list[str]  # the fingerprint of the data, and a digest of the examples' ids


class CertificateRecord(ModelCertificatesInFull):
    """A file in a model's folder `certificates`. It has all of its `CertificateKey`."""

    seed: int
    split: str
    model: str
    clips: list[str]
    sigma: float
    finished: float


# The documents that commands return, and that `--json` prints


class Header(TypedDict):
    run: str
    data: str  # the dataset's name
    synthetic: bool
    noun: str  # "clip" or "image"


class CleanRow(SplitMetrics):
    """A model's metrics on the test split."""

    val: SplitMetrics
    threshold: float | None


class CleanDocument(Header):
    """Of `train`, `resume` and `defend`."""

    split: str
    models: dict[str, CleanRow]


class AttackedModel(AttackSummary):
    # The papers' measures of a change in motion, as means over the fooled clips:
    l: float | None  # noqa: E741
    delta_a: float | None
    delta_alpha: float | None
    delta_bone: float | None
    on_manifold: float | None
    randomized: bool
    results: str  # the folder


class AttackJob(JobKey, CodeKey):
    attack: AttackDescription
    goal: NotRequired[Mapping[str, object]]


class AttackDocument(Header, AttackJob):
    access: str  # "gradients", "scores" or "labels"
    loss: str | None  # the one that the attack really followed
    budget: str | None
    surrogate: str | None  # its folder, or those of an ensemble with " + " between them
    blind: bool  # the target models saw each example only once
    target: str | int | None
    in_target_class: int  # examples that belong to the target class already
    source_classes: list[str]
    units: str
    models: dict[str, AttackedModel]


class DemoDocument(AttackDocument):
    pictures: Sequence[Mapping[str, object]]  # as from `render`
    evaluation: EvaluationDocument


class ExportedInput(TypedDict):
    layout: str
    coordinates: str  # "store", "source", or "raw" if the file prepares them itself
    steps: NotRequired[list[str]]  # that prepare a clip, unless the model takes source coordinates
    joints: list[str]
    scores: NotRequired[bool | None]  # keypoint scores are the last channel
    # Raw input also has the rest of a `KeypointFormat`.
    fps: NotRequired[float]
    window: NotRequired[int]
    stride: NotRequired[int]
    persons: NotRequired[int]
    channels: NotRequired[list[str]]
    needs_scores: NotRequired[bool]
    units: NotRequired[str | float]
    image_size: NotRequired[list[int] | None]
    up: NotRequired[str]
    caveats: NotRequired[list[str]]


class ExportNotes(ExportedInput):
    """What an exported file says of itself."""

    input: str  # its name in an ONNX file
    shape: list[int | None]  # None where it takes any size
    classes: list[str]
    output: str
    threshold: float | None
    noun: str


class ExportDocument(ExportNotes):
    run: str
    model: str
    file: str
    format: str
    checked: int  # the test examples on which it was compared with the model
    omits_certificate: bool  # the model can certify its answers, which the file cannot
    difference: float  # the largest between their logits


class ListedModel(SplitMetrics):
    attacks: int


class ListedRun(TypedDict):
    run: str
    created: str  # in ISO 8601
    status: Status
    data: str
    classifier: str
    size: str | None
    models: dict[str, ListedModel]


class Overview(TypedDict):
    runs: list[ListedRun]
