"""Evaluating a model on arrays or a dataset."""

from collections.abc import Sequence

from torch import nn

from skelbbc import evaluation
from skelbbc.api.report import Report
from skelbbc.attacks import Attack
from skelbbc.attacks.engine.attack import BATCH_SIZE
from skelbbc.classifiers import Interface, Problem, wrap
from skelbbc.core.adapters import Model, arranged_examples, as_classifier, explaining_failures, takes_layout
from skelbbc.core.capabilities import has_domain
from skelbbc.core.domain import Domain, check_domain
from skelbbc.core.errors import DataError, UsageError
from skelbbc.core.examples import Examples, LabelledData, as_examples, check_counts
from skelbbc.core.layout import checked_layout
from skelbbc.core.models import freeze, predict
from skelbbc.core.threats import Threat
from skelbbc.evaluation import Suite
from skelbbc.evaluation.suites import CustomAttack
from skelbbc.evaluation.worst_case import Storage
from skelbbc.image import ImageDomain
from skelbbc.motion import MotionDomain

_TRIED = 5  # examples on which a model in another layout is examined


def evaluate(
    model: Model,
    test: LabelledData,
    domain: Domain | None = None,
    *,
    eps: float | str | None = None,
    norm: str | None = None,
    threat: Threat | None = None,
    layout: str | None = None,
    suite: str | Suite = "standard",
    train: LabelledData | None = None,
    val: LabelledData | None = None,
    surrogate: Model | None = None,
    attacks: Sequence[Attack | CustomAttack] = (),
    classes: Sequence[str] | None = None,
    tpr: float = 0.99,
    name: str = "model",
    seed: int = 0,
    batch_size: int = BATCH_SIZE,
    storage: Storage | None = None,
) -> Report:
    """Measure a model's robustness: its worst case for each example over many attacks, and whether to believe it.

    Args:
        model: An `nn.Module`, or a function of a tensor or an array. Only torch code gives gradients, so any other
            function gets the attacks that need only scores or labels, and those through a `surrogate`.
        test: A pair `(inputs, labels)` of tensors or arrays, a split of a store, or another dataset of pairs.
        domain: What kind of data that is. A defence and a store know theirs.
        eps: The budget, as text with a unit (`"5mm"`, `"2px"`, `"0.5%"`, `"8/255"`) or in the data's units.
        norm: The norm of that budget: `"linf"`, which is the default, `"l2"`, `"l1"` or `"l0"`.
        threat: A threat model such as `Linf("5mm")`, in place of `eps` and `norm`.
        layout: The order of the axes that your model takes, such as `"NCTVM"`. Arrays may be in it too.
        suite: The attacks: `"quick"`, `"standard"`, `"thorough"`, `"paper"`, or a `Suite`.
        train: Examples for the attacks that start from, or imitate, other examples.
        val: Examples on which the threshold for rejection is set. Without them, rejection is not measured.
        surrogate: Another model to take gradients from. A defence is always attacked through its victim too.
        attacks: Further attacks, each of which gets a column of its own.
        classes: The names of the classes, for the tables.
        tpr: The fraction of the correctly classified `val` examples that the threshold lets pass.
        name: What the tables call the model.
        seed: Decides the attacks' random choices.
        batch_size: How many examples the model gets at a time.
        storage: Where results are kept and reused. By default, nothing is kept.

    Returns:
        The metrics. A notebook shows them as a table, and `to_latex`, `to_markdown` and `save` give them as text.

    Example:
        >>> def model(clips):  # class 0 while the first joint starts above 1 m
        ...     return (clips[:, 0, 0, 0, 1:2] - 1) * torch.tensor([100, -100])
        >>> clips = np.ones((4, 1, 8, 25, 3)) + np.array([0.002, 0.02, -0.02, -0.03]).reshape(4, 1, 1, 1, 1)
        >>> domain = skelbbc.MotionDomain(skelbbc.SKELETONS["ntu"])
        >>> evaluate(model, (clips, [0, 0, 1, 1]), domain, eps="5mm", suite="quick")
        <Report on model: 100.0% clean, 75.0% in the worst case at L∞ 5 mm, on 4 examples>
    """
    if not (given := as_examples(test)):
        raise DataError("There are no examples to evaluate on.")
    if domain is None:
        domain = _domain_of(model) or _domain_of(given.root)
    if domain is None:
        raise UsageError("This model does not know its domain. Give `domain`, such as MotionDomain(SKELETONS['ntu']).")
    check_domain(domain)
    check_counts(batch_size=batch_size)
    threat, layout = domain.checked_threat(threat, eps, norm), layout and checked_layout(layout, domain.layout)
    examples, training, held_out = (
        None if each is None else arranged_examples(each, domain, layout)[0] for each in (given, train, val)
    )
    assert examples is not None
    classifier = _classifier(model, examples, domain, layout)
    with explaining_failures(classifier, examples):
        found = evaluation.evaluate(
            classifier,
            examples,
            domain,
            threat=threat,
            suite=suite,
            train=training,
            val=held_out,
            surrogate=None if surrogate is None else _classifier(surrogate, examples, domain, layout),
            attacks=attacks,
            classes=classes,
            tpr=tpr,
            seed=seed,
            batch_size=batch_size,
            storage=storage,
        )
    suite_name = suite if isinstance(suite, str) else suite.name
    return Report.of(found, name, domain, threat, examples, suite=suite_name, seed=seed)


def _domain_of(holder: object) -> Domain | None:
    return holder.domain if has_domain(holder) else None


def _classifier(model: Model, examples: Examples, domain: Domain, layout: str | None) -> nn.Module:
    """A module in another layout gets the adapter of `train --layout`, which passes on its parts and its scores."""
    simple = as_classifier(model, examples, domain, layout)
    if not (isinstance(model, nn.Module) and takes_layout(model, domain, layout)):
        return simple
    if not isinstance(domain, MotionDomain | ImageDomain):
        return simple
    batch = next(examples.batches(_TRIED))
    with explaining_failures(simple, examples):
        outputs = predict(simple, examples.limit(_TRIED)).shape[1]
    problem = Problem(domain, [str(number) for number in range(max(outputs, 2))], batch.inputs.shape[1:])
    return wrap(freeze(model, fold=False), problem, batch, Interface(layout=layout))
