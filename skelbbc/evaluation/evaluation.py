"""One model's whole evaluation."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from skelbbc.attacks import Attack
from skelbbc.attacks.engine.attack import BATCH_SIZE
from skelbbc.core.capabilities import has_domain
from skelbbc.core.domain import Domain
from skelbbc.core.errors import DataError, UsageError, choose
from skelbbc.core.examples import Batch, LabelledData, as_examples
from skelbbc.core.generators import PerExampleGenerator
from skelbbc.core.progress import log
from skelbbc.core.rejection import threshold_at
from skelbbc.core.seeds import check_seed
from skelbbc.core.threats import Threat
from skelbbc.evaluation import breakdown, rejection, stress
from skelbbc.evaluation.bracket import bracket, find_certified
from skelbbc.evaluation.effort import FullEffortNeeded, fixed_sample
from skelbbc.evaluation.evaluated_model import EvaluatedModel
from skelbbc.evaluation.masking.diagnostics import diagnose
from skelbbc.evaluation.masking.gradients import survey
from skelbbc.evaluation.records import Metrics
from skelbbc.evaluation.runner import SuiteRunner
from skelbbc.evaluation.stages import effort_of, run_stages
from skelbbc.evaluation.suites import SUITES, CustomAttack, Suite
from skelbbc.evaluation.summary import wilson_interval
from skelbbc.evaluation.worst_case import Storage, WorstCase

_SHOWN = 4


@dataclass(frozen=True)
class AdversarialExample:
    """One broken example, to look at. Classes are numbers."""

    id: str
    attack: str
    label: int
    clean: Tensor
    adversarial: Tensor
    clean_confidence: float
    prediction: int
    confidence: float

    def __repr__(self) -> str:
        return f"<AdversarialExample {self.id!r}: class {self.label} taken for {self.prediction}, by {self.attack}>"


@dataclass(frozen=True)
class Evaluation:
    """What `evaluate` found. Read it through `metrics`, `accuracy` and `adversarial_examples`.

    Args:
        figures: The same as `metrics`.
        accuracy: Each example's accuracy in the worst case. It is 0 or 1, or for a randomised model the fraction of
            the draws that are right.
        adversaries: The same as `adversarial_examples`.

    Example:
        >>> images = torch.tensor([0.1, 0.49, 0.51, 0.9]).view(4, 1, 1, 1).expand(4, 3, 8, 8)
        >>> class IsBright(nn.Module):
        ...     def forward(self, images):
        ...         return (images.mean((1, 2, 3))[:, None] - 0.5) * torch.tensor([-1, 1])
        >>> brief = skelbbc.evaluation.Suite("brief", steps=5, short=5, queries=5, eot=1, details=False)
        >>> found = skelbbc.evaluation.evaluate(
        ...     IsBright(), (images, [0, 0, 1, 1]), skelbbc.image.ImageDomain(), suite=brief
        ... )
        >>> found.metrics["robust_accuracy"], found.accuracy.tolist()
        (0.5, [1.0, 0.0, 0.0, 1.0])
        >>> found.adversarial_examples[0]
        <AdversarialExample '1': class 0 taken for 1, by APGD on the margin>
    """

    figures: Metrics
    accuracy: Tensor
    adversaries: list[AdversarialExample]

    @property
    def metrics(self) -> Metrics:
        """All that was measured, as JSON data. The `evaluate` command gives the same for each of its `models`."""
        return self.figures

    @property
    def adversarial_examples(self) -> list[AdversarialExample]:
        """Up to four, of different classes where possible."""
        return self.adversaries

    def __repr__(self) -> str:
        metrics, (low, high) = self.metrics, self.metrics["robust_interval"]
        alarms = ", ".join(row["check"] for row in metrics["diagnostics"] if row["status"] == "alarm")
        certified = f"certified {metrics['certified_accuracy']:.1%}, " if "certified_accuracy" in metrics else ""
        return (
            f"<{type(self).__name__} of {metrics['count']} examples: clean accuracy {metrics['clean_accuracy']:.1%}, "
            f"{certified}robust accuracy {metrics['robust_accuracy']:.1%} ({low:.1%} to {high:.1%})"
            f"{', unreliable' * (not metrics['reliable'])}{f'; alarms: {alarms}' * bool(alarms)}>"
        )


def evaluate(
    model: nn.Module,
    test: LabelledData,
    domain: Domain | None = None,
    *,
    threat: Threat | None = None,
    suite: str | Suite = "standard",
    train: LabelledData | None = None,
    val: LabelledData | None = None,
    surrogate: nn.Module | None = None,
    attacks: Sequence[Attack | CustomAttack] = (),
    classes: Sequence[str] | None = None,
    tpr: float = 0.99,
    seed: int = 0,
    batch_size: int = BATCH_SIZE,
    storage: Storage | None = None,
) -> Evaluation:
    """Measure a model's accuracy in the worst case over a suite of attacks, and check whether to believe it.

    Args:
        model: A classifier. A defence is also attacked through its victim and its parts.
        test: The examples to attack: a split of a store, a pair `(inputs, labels)`, or a `Dataset` of such pairs.
        domain: What kind of data this is. The default is the model's own, which a defence has.
        threat: What the attacker may change. The default is the domain's L∞ budget.
        suite: "quick", "standard", "thorough", "paper", or a `Suite`.
        train: Examples that attacks may start from or imitate. Without them, such attacks are left out.
        val: Examples on which the threshold for rejection is set. Without them, rejection is not measured.
        surrogate: Another model whose gradients attacks follow too, if `model` is no defence with a victim.
        attacks: Custom attacks to add to the suite. Each is held to `threat`, and gets an accuracy of its own.
        classes: The names of the classes, in the order of the model's outputs. The default is their numbers.
        tpr: The fraction of the correctly classified examples of `val` that the threshold accepts.
        seed: Decides all random choices.
        batch_size: How many examples are attacked at once.
        storage: Where the attacks' results are kept and reused. The default is a temporary folder.

    Returns:
        The metrics, each example's accuracy in the worst case, and a few adversarial examples.

    Example:
        A budget of 8/255 carries the two grey images across this model's boundary, but not the others.

        >>> images = torch.tensor([0.1, 0.49, 0.51, 0.9]).view(4, 1, 1, 1).expand(4, 3, 8, 8)
        >>> class IsBright(nn.Module):
        ...     def forward(self, images):
        ...         return (images.mean((1, 2, 3))[:, None] - 0.5) * torch.tensor([-1, 1])
        >>> evaluate(IsBright(), (images, [0, 0, 1, 1]), skelbbc.image.ImageDomain(), suite="quick")
        <Evaluation of 4 examples: clean accuracy 100.0%, robust accuracy 50.0% (15.0% to 85.0%)>
    """
    # Check the request, and find out what kind of model this is.
    if (domain := domain or (model.domain if has_domain(model) else None)) is None:
        raise UsageError("This model does not know its domain. Give `domain`.")
    custom_attacks = checked_request(threat := threat or domain.threat(), tpr, attacks)
    check_seed(seed)
    if not (examples := as_examples(test)):
        raise DataError("There are no examples to evaluate on.")
    suite = choose("suite", suite, SUITES) if isinstance(suite, str) else suite
    domain.check(next(examples.batches(batch_size)).inputs)
    evaluated = EvaluatedModel(model, examples, seed, batch_size)
    held_out, references = (None if data is None else as_examples(data) for data in (val, train))

    gradients, sample = survey(evaluated, domain, examples), fixed_sample(examples, suite.sample)
    scores = evaluated.correct_scores(held_out) if held_out else torch.empty(0)
    threshold = threshold_at(scores, tpr) if len(scores) else None

    with tempfile.TemporaryDirectory() as scratch:
        storage = replace(storage, spare=Path(scratch)) if storage else Storage(Path(scratch))
        worst_case = WorstCase(evaluated, domain, threat, examples, references, storage, sample)
        runner = SuiteRunner(worst_case, suite, gradients, evaluated.victim or surrogate)
        stress.check_distal_seed(runner)  # before the attacks spend their time
        worst_case.certified = find_certified(worst_case, model)
        try:
            found = run_stages(runner, model, custom_attacks, scores, threshold)
        except FullEffortNeeded as reason:
            log.info("%s: going on at full effort, as %s.", storage.title, reason)
            worst_case = worst_case.afresh()
            runner = SuiteRunner(worst_case, suite, gradients, runner.victim, full_effort=str(reason))
            found = run_stages(runner, model, custom_attacks, scores, threshold)
        shown = _typical_examples(worst_case)

    # Measure. The worst case is final from here on.
    names, count = list(classes or map(str, range(evaluated.classes))), len(examples)
    clean, corruptions = worst_case.clean, stress.under_corruptions(runner, threshold)
    metrics: Metrics = {
        "count": count,
        "clean_accuracy": float(clean.accuracy.mean()),
        "clean_interval": wilson_interval(float(clean.accuracy.sum()), count),
        "robust_accuracy": float(worst_case.accuracy.mean()),
        "robust_interval": wilson_interval(float(worst_case.accuracy.sum()), count),
        **bracket(worst_case),
        **diagnose(runner),
        "attacks": worst_case.rows,
        "effort": effort_of(runner),
        **breakdown.by_class(runner, names, threshold),
        **breakdown.class_warnings(worst_case, evaluated.bare or surrogate, names),
        "curves": breakdown.curves(runner),
        "gradients": None if runner.gradients is None else runner.gradients.histogram,
        "calibration_error": rejection.calibration_error(clean.confidence, clean.prediction == examples.labels),
        "rejection": None if threshold is None else rejection.measure(worst_case, threshold, len(scores), corruptions),
        "own": found.custom,
        "paper": found.published,
        "distal": found.distal,
        "unseen": [each.row(worst_case) for each in found.unseen],
        "faults": corruptions,
    }
    return Evaluation(metrics, worst_case.accuracy, shown)


def checked_request(threat: Threat, tpr: float, attacks: Sequence[Attack | CustomAttack]) -> list[CustomAttack]:
    """Refuses what no evaluation can do. Gives the attacks, held to the threat."""
    if not 0 < tpr <= 1:
        raise UsageError(f"The true-positive rate must be above 0 and at most 1, not {tpr}.")
    if not threat.eps:
        raise UsageError("An evaluation needs a budget above 0.")
    return [(each if isinstance(each, CustomAttack) else CustomAttack(each)).within(threat) for each in attacks]


def _typical_examples(worst_case: WorstCase) -> list[AdversarialExample]:
    """A few of different classes, chosen by their ids alone."""
    examples, evaluated, found = worst_case.examples, worst_case.evaluated, []
    for name in examples.subset(worst_case.fooled.nonzero()[:, 0].numpy()).limit(_SHOWN).ids.tolist():
        (row,) = np.flatnonzero(examples.ids == name)
        (title, results), clean = worst_case.folders[int(worst_case.source[row])], examples.batch([row])
        adversarial = Batch(results.adversarial_example(name)[None], clean.labels, clean.extras)
        answer = evaluated.answer(adversarial, PerExampleGenerator.of(examples.ids[[row]], evaluated.seed))
        found.append(
            AdversarialExample(
                id=name,
                attack=title,
                label=int(clean.labels),
                clean=clean.inputs[0],
                adversarial=adversarial.inputs[0],
                clean_confidence=float(worst_case.clean.confidence[row]),
                prediction=int(worst_case.prediction[row]),
                confidence=float(answer.confidence),
            )
        )
    return found
