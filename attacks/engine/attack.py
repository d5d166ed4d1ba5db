"""Runs an attack over any number of examples: batching, progress and checkpoints."""

import inspect
import sys
from abc import ABCMeta
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, Self, cast

import numpy as np
from torch import nn

from skelbbc.attacks.engine.forms import Forms, queried_form, with_sieve
from skelbbc.attacks.engine.goals import Goal
from skelbbc.attacks.engine.precision_note import PrecisionNote
from skelbbc.attacks.engine.result import AttackResult
from skelbbc.attacks.engine.rule import Rule
from skelbbc.attacks.engine.search import POOL, Search, Setup
from skelbbc.core.adapters import Model, arranged_examples, as_classifier, explaining_failures
from skelbbc.core.annotations import own_annotations, parameters_of
from skelbbc.core.arrays import Array
from skelbbc.core.checkpoint import Checkpoint
from skelbbc.core.descriptions import AttackDescription
from skelbbc.core.domain import Domain, check_domain
from skelbbc.core.errors import DataError, UsageError, choose, is_out_of_memory
from skelbbc.core.examples import Examples, LabelledData, TensorExamples, check_counts
from skelbbc.core.layout import checked_layout, to_layout
from skelbbc.core.metadata import Metadata
from skelbbc.core.models import device_of, freeze
from skelbbc.core.progress import log, track
from skelbbc.core.seeds import check_seed
from skelbbc.core.settings import changed, values_of

BATCH_SIZE = 32
_UNUSED = {"restarts": 1, "eot": 1, "queries": None}


class _TakesBudget(ABCMeta):
    """Lets every attack be made with `eps=` and `norm=`. They become its `threat`, and are no fields: so they stay out
    of stored settings, and a user's attack may still have settings of those names."""

    if not TYPE_CHECKING:  # editors show the dataclass's own arguments

        def __call__(cls, *given, **settings):
            parameters = _parameters(cls.__init__)
            if "domain" in parameters and (given or "domain" in settings):
                check_domain(domain := given[0] if given else settings["domain"])
                budget = {name: settings.pop(name) for name in ("eps", "norm") if name in settings.keys() - parameters}
                if budget or settings.get("threat") is not None:
                    norm = budget.get("norm") or (settings.get("norm") if "eps" in budget else None)
                    settings["threat"] = domain.checked_threat(settings.get("threat"), budget.get("eps"), norm)
            if all(each.kind is not each.VAR_KEYWORD for each in parameters.values()):
                for name in settings:
                    choose("setting", name, parameters)
            return super().__call__(*given, **settings)

        @property
        def __signature__(cls):
            extra = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None) for name in ("eps", "norm")]
            parameters = {each.name: each for each in extra} | _parameters(cls.__init__)
            return inspect.Signature(sorted(parameters.values(), key=lambda each: each.kind))


@cache
def _parameters(constructor: Callable[..., None]) -> dict[str, inspect.Parameter]:
    return dict(list(parameters_of(constructor).items())[1:])


@dataclass(frozen=True)
class Attack(Rule, metaclass=_TakesBudget):
    """The base of every attack. Make one with its settings, and call it on a model and some examples.

    To write your own, subclass it and write `step`.

    Args:
        domain: What kind of data it attacks: a store's `.domain`, a `MotionDomain` or an `ImageDomain`.
        eps: The budget, as text with a unit (`"5mm"`, `"2px"`, `"0.5%"`, `"8/255"`) or in the data's units.
        norm: The norm of that budget: `"linf"`, which is the default, `"l2"`, `"l1"` or `"l0"`.
        threat: A threat model such as `Linf("5mm")`, in place of `eps` and `norm`.

    Example:
        >>> attack = skelbbc.attacks.PGD(skelbbc.open_data("synthetic").domain, eps="5mm", steps=10)
        >>> isinstance(attack, Attack), attack.threat
        (True, Linf(eps=0.005))
    """

    if TYPE_CHECKING:
        _: KW_ONLY
        eps: float | str | None = None
        norm: str | None = None

    recipes: ClassVar[Mapping[str, Mapping[str, object]]] = {"default": {}}
    # Settings that `describe` leaves out while they have these values. A setting that is added with the attack's old
    # behaviour as its default goes here, so that stored results keep their keys.
    implied: ClassVar[Mapping[str, object]] = {}

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls.name = vars(cls).get("name", cls.__name__.lower())

    @classmethod
    def suits(cls, domain: Domain) -> bool:
        return isinstance(domain, cls._domain_type())

    @classmethod
    def _domain_type(cls) -> type[Domain]:
        """As the nearest class declares it. No other annotation is evaluated, as a user's may not resolve."""
        for parent in cls.__mro__:
            kind = own_annotations(parent).get("domain")
            if isinstance(kind, str):
                kind = getattr(sys.modules.get(parent.__module__), kind, None)
            if isinstance(kind, type) and issubclass(kind, Domain):
                return kind
        return Domain

    @classmethod
    def require(cls, domain: Domain) -> None:
        if isinstance(domain, Domain) and not cls.suits(domain):
            wanted = cls._domain_type().subject
            raise UsageError(f"{cls.name} attacks {wanted}, not {domain.subject}. Try pgd, apgd or square.")

    @classmethod
    def recipe(cls, name: str, domain: Domain, /, **changes: object) -> Self:
        """With a named set of settings, and then `changes`, which may be text."""
        cls.require(domain)
        return changed(cls(domain), {**choose("recipe", name, cls.recipes), **changes})

    def __call__(
        self,
        model: Model,
        inputs: Array | LabelledData,
        labels: Array | None = None,
        *,
        ids: Sequence[str] | None = None,
        extras: Metadata | None = None,
        seed: int = 0,
        batch_size: int = BATCH_SIZE,
        surrogate: Model | None = None,
        references: LabelledData | None = None,
        goal: Goal | None = None,
        layout: str | None = None,
    ) -> AttackResult:
        """Attack some examples. Neither they nor the models are changed.

        Args:
            model: An `nn.Module`, or a function of a tensor or an array. Only torch code gives gradients.
            inputs: A batch, as a tensor or an array. Without `labels`, a dataset such as a split of a store.
            labels: The class number of each example.
            ids: A name for each example, on which its random choices depend. By default, its position.
            extras: A batch's metadata, such as keypoint scores, for a model that reads them.
            seed: Decides the random choices.
            batch_size: How many examples are attacked at a time.
            surrogate: The model that the attack queries. Then `model` only gives the verdict.
            references: Other examples, for the attacks that start from them.
            goal: What counts as success. By default, any error.
            layout: The order of the axes that your model takes, such as `"NCTVM"`. Arrays may be in it too, and then
                so are the adversarial examples.

        Returns:
            The adversarial example and the model's answers for each example.
        """
        if labels is None and (ids, extras) != (None, None):
            raise UsageError("A dataset has its own ids and metadata. Those arguments go with inputs and labels.")
        data = inputs if labels is None else TensorExamples(cast(Array, inputs), labels, ids, extras)
        layout = layout and checked_layout(layout, self.domain.layout)
        examples, rearranged = arranged_examples(cast(LabelledData, data), self.domain, layout)
        if not examples:
            raise DataError("There are no examples to attack.")
        target_model = as_classifier(model, examples, self.domain, layout)
        parts: list[AttackResult] = []
        with explaining_failures(target_model, examples):
            self.stream(
                target_model,
                examples,
                parts.append,
                seed=seed,
                batch_size=batch_size,
                surrogate=None if surrogate is None else as_classifier(surrogate, examples, self.domain, layout),
                references=None if references is None else arranged_examples(references, self.domain, layout)[0],
                goal=goal,
            )
        result = AttackResult.join(parts)
        if layout and rearranged:
            return replace(result, adversarial=to_layout(result.adversarial, layout, self.domain.layout))
        return result

    def stream(
        self,
        model: nn.Module,
        examples: Examples,
        deliver: Callable[[AttackResult], None],
        *,
        seed: int = 0,
        batch_size: int = BATCH_SIZE,
        surrogate: nn.Module | None = None,
        references: Examples | None = None,
        goal: Goal | None = None,
        checkpoint: Path | None = None,
        title: str = "Attacking",
        precision: PrecisionNote | None = None,
    ) -> None:
        """Pass each batch's result to `deliver`, so that memory does not grow with the number of examples.

        `checkpoint` keeps the batch in progress. To resume, call again with the examples that were not delivered.
        When memory runs out, the batch is halved. `precision` keeps the job's choice between float32 and bfloat16.
        """
        self.require(self.domain)
        check_counts(batch_size=batch_size)
        check_seed(seed)
        if goal is not None and not isinstance(goal, Goal):
            raise UsageError(f"A goal must be such as Target(3) or ConfidentError(), not {goal!r}.")
        forms = Forms(model if surrogate is None else surrogate, precision or PrecisionNote(), title)
        queried, target_model = queried_form(forms.model), freeze(model, fold=False)
        setup = Setup(self, target_model, queried, surrogate is not None, goal or self.goal, references, seed)
        setup = with_sieve(setup, model)
        device, saver = device_of(model), Checkpoint(checkpoint)
        saved, start, pool = saver.load(), 0, POOL if self.refills else 1
        ids = saved["ids"] if saved else []
        if len(ids) > pool * batch_size or ids != examples.ids[: len(ids)].tolist():
            saved = None

        def attempt(rows: np.ndarray) -> bool:
            """False if the fast form misled the search, and so nothing was delivered."""
            nonlocal setup
            setup = forms.prepare(setup, batch := examples.batch(rows).to(device))
            search = Search(replace(setup, batch_size=batch_size), batch, examples.ids[rows])
            if saved:
                search.restore(saved)

            def after_step() -> None:
                report(start + len(rows) - search.remaining, "")
                saver.offer(search.snapshot)

            with saver.catching_signals():
                result = search.run(after_step)
                if not forms.confirm(search):
                    return False
                deliver(result)
            return True

        with track(title, len(examples)) as report:
            while start < len(examples):
                count = min(len(saved["ids"]) if saved else pool * batch_size, len(examples) - start)
                try:
                    if attempt(np.arange(start, start + count)):
                        start += count
                    else:
                        setup = forms.fall_back(setup)
                except (MemoryError, RuntimeError) as error:
                    if min(count, batch_size) == 1 or not is_out_of_memory(error):
                        raise
                    batch_size = min(count, batch_size) // 2
                    log.warning("%s: out of memory; going on with batches of %d.", title, batch_size)
                saved = None
        saver.clear()

    def describe(self) -> AttackDescription:
        """All of the attack that its results depend on, as JSON data."""
        unstated = {**_UNUSED, **self.implied}.items()
        settings = {name: value for name, value in values_of(self).items() if (name, value) not in unstated}
        threat = None if self.threat is None else self.threat.describe()
        described = AttackDescription(name=self.name, version=self.version, settings=settings, threat=threat)
        if self.restriction is not None:
            described["restriction"] = self.restriction.describe()
        return described
