"""Running attacks on one model, and keeping each example's worst outcome."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from skelbbc.attacks import Attack, AttackResult, Goal, ResultFolder
from skelbbc.attacks.per_example_apgd import WithBudgets, WithMetadata
from skelbbc.attacks.screening import WARM_START
from skelbbc.core.domain import Domain
from skelbbc.core.examples import Batch, Examples
from skelbbc.core.files import digest, is_writable
from skelbbc.core.generators import PerExampleGenerator
from skelbbc.core.threats import Threat
from skelbbc.evaluation.evaluated_model import Answers, EvaluatedModel
from skelbbc.evaluation.progress import Tally, one_line
from skelbbc.evaluation.records import AttackRow
from skelbbc.evaluation.stored import complete, key_for


@dataclass(frozen=True)
class Storage:
    """Where results are kept, and all else that they depend on."""

    folder: Path
    key: Mapping[str, object] = field(default_factory=dict)
    data: str = ""  # its fingerprint
    surrogate: Sequence[Mapping[str, object]] | None = None  # the identity of the bare victim
    earlier: Sequence[ResultFolder] = ()  # other attacks on the same model and data
    force: bool = False
    title: str = "the model"
    evaluated: Sequence[ResultFolder] = ()  # likewise, of earlier evaluations
    spare: Path | None = None  # takes the new results if `folder` is read-only


@dataclass(frozen=True)
class Outcome:
    """One attack, with a row for every example of the evaluation."""

    folder: ResultFolder | None
    accuracy: Tensor  # on its adversarial examples; the clean accuracy where it made none
    steps: Tensor
    queries: Tensor
    blind: Tensor  # its signal was missing or not finite
    distance: Tensor  # of its adversarial example; infinite where it made none


class Certified(NamedTuple):
    """Marks the examples whose right answer is proved, and those of them that are attacked all the same."""

    proved: Tensor
    checked: Tensor


class WorstCase:
    """Runs attacks on one model, and keeps the worst that any has done to each example within the threat.

    Its tensors have a row for each example. They come from a pass over all the clean examples, which waits until
    one of them is needed, so that the first attack starts at once.
    """

    def __init__(
        self,
        evaluated: EvaluatedModel,
        domain: Domain,
        threat: Threat,
        examples: Examples,
        references: Examples | None,
        storage: Storage,
        sample: Tensor | None = None,
    ) -> None:
        """`sample` marks the examples that stand for all in what is no part of the worst case."""
        sample = torch.ones(len(examples), dtype=torch.bool) if sample is None else sample
        self.evaluated, self.domain, self.threat, self.examples = evaluated, domain, threat, examples
        self.references, self.storage, self.sample = references, storage, sample
        self.folders: list[tuple[str, ResultFolder]] = []
        self.rows: list[AttackRow] = []
        self.certified: Certified | None = None
        self.dropped = torch.zeros(len(examples), dtype=torch.bool)  # by the screening, and not in its audit
        self._queries: dict[Path, int] = {}  # of each attack's results
        self._tally: Tally | None = None  # of the stage that is running
        self._places = {name: row for row, name in enumerate(examples.ids.tolist())}

    @cached_property
    def clean(self) -> Answers:
        return self.evaluated.answers(self.examples, "clean")

    @cached_property
    def accuracy(self) -> Tensor:
        """The worst so far: 0 or 1, or for a randomised model the fraction of fresh draws."""
        return self.clean.accuracy.clone()

    @cached_property
    def prediction(self) -> Tensor:
        return self.clean.prediction

    @cached_property
    def correct(self) -> Tensor:
        return self._clean_estimate > 0

    @cached_property
    def distance(self) -> Tensor:
        """The distance to the nearest adversarial example found so far."""
        return torch.where(self._clean_estimate > 0.5, torch.inf, 0).double()

    @cached_property
    def score(self) -> Tensor:
        """The best acceptance of an error within the threat."""
        return torch.full((len(self.examples),), -torch.inf, dtype=torch.float64)

    @cached_property
    def source(self) -> Tensor:
        """Which of `folders` holds the worst adversarial example, or -1."""
        return torch.full((len(self.examples),), -1)

    @cached_property
    def reached(self) -> Tensor:
        """(examples, classes): the classes that each has been given within the threat."""
        return self.clean.prediction[:, None] == torch.arange(self.evaluated.classes)

    @cached_property
    def _clean_estimate(self) -> Tensor:
        """Draws that choose the worst adversarial example would flatter it, so others measure it."""
        return (self.evaluated.answers(self.examples, "choose") if self.evaluated.randomized else self.clean).accuracy

    @cached_property
    def _estimate(self) -> Tensor:
        return self._clean_estimate.clone()

    @property
    def robust(self) -> Tensor:
        """The examples that are classified correctly, and that no attack has broken yet."""
        return self._estimate > 0

    @property
    def proved(self) -> Tensor:
        return torch.zeros_like(self.dropped) if self.certified is None else self.certified.proved

    @property
    def skipped(self) -> Tensor:
        """The certified examples that no attack within the threat needs to meet."""
        return self.proved if self.certified is None else self.proved & ~self.certified.checked

    @property
    def spared(self) -> Tensor:
        """The examples that the attacks of the worst case leave out."""
        return self.dropped | self.skipped

    @property
    def fooled(self) -> Tensor:
        """The examples that an attack has turned into a wrong class."""
        return (self.source >= 0) & (self.prediction != self.examples.labels)

    def afresh(self) -> "WorstCase":
        """One that starts again, and in the end counts the results of this one as stored."""
        paths = {each.path for each in (*self.storage.evaluated, *(results for _, results in self.folders))}
        storage = replace(self.storage, evaluated=[ResultFolder(path) for path in sorted(paths)])
        new = WorstCase(self.evaluated, self.domain, self.threat, self.examples, self.references, storage, self.sample)
        new._queries, new.certified = dict(self._queries), self.certified
        return new

    @property
    def passes(self) -> int:
        """The queries of all the attacks that it ran or found stored."""
        return sum(self._queries.values())

    def rows_of(self, ids: NDArray[np.str_]) -> Tensor:
        """The row of each of these examples, or -1 for one that is not in this evaluation."""
        return torch.tensor([self._places.get(name, -1) for name in ids.tolist()])

    @contextmanager
    def stage(self, title: str) -> Iterator[None]:
        """All attacks within the block get one line of progress, under this title."""
        with one_line(f"{self.storage.title}: {title}") as self._tally:
            yield
        self._tally = None

    def store(
        self,
        title: str,
        attack: Attack,
        examples: Examples,
        *,
        surrogate: nn.Module | None = None,
        model: nn.Module | None = None,
        goal: Goal | None = None,
        listed: bool = False,
        key: Mapping[str, object] | None = None,
    ) -> ResultFolder:
        """Run the attack, or find its results. `listed` ones lie where `skelbbc attack` keeps its own.

        It follows the gradients of any `surrogate`, and attacks `model` in place of the evaluated one if that is
        given. `key` holds whatever else its results depend on.
        """
        storage, evaluated = self.storage, self.evaluated
        record = {**key_for(attack, storage.key), **(key or {}), "attack": attack.describe()}
        record["clips"] = [storage.data, digest(examples.ids.tolist())]
        if goal:
            record["goal"] = goal.describe()
        if surrogate is not None:
            record["surrogate"] = storage.surrogate
        if evaluated.probabilities or evaluated.hidden_noise:
            record["repaired"] = True
        results = ResultFolder.keyed(storage.folder if listed else storage.folder / "suite", attack.name, record)
        if storage.spare and not is_writable(results.path) and (storage.force or not results.record.exists()):
            results = ResultFolder.keyed(storage.spare, attack.name, record)
        result = complete(
            results,
            record,
            attack,
            model or evaluated.model,
            examples,
            title=f"{storage.title}: {title}",
            force=storage.force,
            seed=evaluated.seed,
            batch_size=evaluated.batch_size,
            surrogate=surrogate,
            references=self.references,
            goal=goal,
            tally=self._tally,
        )
        self._queries[results.path] = int(result.queries.sum())
        return results

    def run(
        self,
        name: str,
        title: str,
        attack: Attack,
        chosen: Tensor | None = None,
        *,
        fractions: Tensor | None = None,
        starts: Tensor | None = None,
        noted: bool = True,
        surrogate: nn.Module | None = None,
        model: nn.Module | None = None,
        goal: Goal | None = None,
        listed: bool = False,
        key: Mapping[str, object] | None = None,
    ) -> Outcome:
        """Attack the `chosen` examples, or the robust ones that are not spared.

        Each has its `fractions` of the attack's budget, and the chosen have their `starts` as a warm start. It gets a
        row of the table if it broke any, or if it is `noted` and within the threat. The other arguments are those of
        `store`.
        """
        chosen = self.robust & ~self.spared if chosen is None else chosen
        results = None
        if chosen.any():
            examples = self.examples.subset(chosen.nonzero()[:, 0].numpy())
            if fractions is not None:
                examples = WithBudgets(examples, fractions[chosen])
                key = {**(key or {}), "budgets": digest(fractions[chosen].tolist())}
            if starts is not None:
                examples = WithMetadata(examples, WARM_START, starts)
                key = {**(key or {}), "starts": hashlib.sha256(starts.numpy().tobytes()).hexdigest()[:16]}
            results = self.store(
                title, attack, examples, surrogate=surrogate, model=model, goal=goal, listed=listed, key=key
            )
        before = self.robust
        outcome = self.take(title, results)
        if (noted and attack.threat == self.threat) or (before != self.robust).any():
            self.note(name, title, attack.access.name.lower(), int((chosen & self.correct).sum()), before)
            if attack.threat == self.threat and (chosen | self.spared)[self.correct & self.sample].all():
                self.rows[-1]["alone"] = float(outcome.accuracy[self.sample].mean())
        return outcome

    def note(self, name: str, title: str, access: str, attacked: int, before: Tensor) -> None:
        """Add a row to the table of attacks. `before` has the examples that were robust before this one."""
        broken, left = int((before & ~self.robust).sum()), float(self.accuracy.mean())
        self.rows.append(
            {"name": name, "title": title, "access": access, "attacked": attacked, "broken": broken, "accuracy": left}
        )

    def broken_without_gradients(self) -> int:
        return sum(row["broken"] for row in self.rows if row["access"] != "gradients")

    def broken_by(self, name: str) -> int | None:
        """How many examples that attack was the first to break. None if it did not run."""
        found = [row["broken"] for row in self.rows if row["name"] == name]
        return sum(found) if found else None

    def take(self, title: str, results: ResultFolder | None) -> Outcome:
        """Whatever these results hold within the threat counts in the worst case, as the model answers it now."""
        blank, far = torch.zeros_like(self.prediction), torch.full_like(self.distance, torch.inf)
        outcome = Outcome(results, self.clean.accuracy.clone(), blank, blank.clone(), blank.bool(), far)
        if results is None:
            return outcome
        self.folders.append((title, results))
        for part in results.parts():
            places = self.rows_of(part.ids)
            outcome.blind[places[places >= 0]] = (part.stalled | part.non_finite)[places >= 0]
            useful = (places >= 0) & ((part.prediction != part.labels) | self.evaluated.randomized)
            useful &= self.correct[places] | (part.prediction != part.clean_prediction)
            for some in useful.nonzero()[:, 0].split(self.evaluated.batch_size) if useful.any() else ():
                self._weigh(part, some, places[some], outcome)
        return outcome

    def _weigh(self, part: AttackResult, some: Tensor, rows: Tensor, outcome: Outcome) -> None:
        evaluated, clean = self.evaluated, self.examples.batch(rows.numpy())
        batch = Batch(part.adversarial[some], clean.labels, clean.extras)
        streams = PerExampleGenerator.of(self.examples.ids[np.asarray(rows)], evaluated.seed).fold_in(len(self.folders))
        fresh, correct = evaluated.answer(batch, streams), self.correct[rows]
        estimate = (
            evaluated.answer(batch, streams.fold_in("choose")).accuracy if evaluated.randomized else fresh.accuracy
        )
        accuracy, prediction = fresh.accuracy, fresh.prediction
        outcome.accuracy[rows[correct]] = accuracy[correct]
        outcome.steps[rows], outcome.queries[rows] = part.steps[some], part.queries[some]

        wrong, allowed = estimate <= 0.5, self.threat.allows(batch.inputs, clean.inputs)
        self.reached[rows[wrong & allowed], prediction[wrong & allowed]] = True
        wrong &= correct
        size = self.threat.measure(batch.inputs, clean.inputs)
        outcome.distance[rows[wrong]] = size[wrong]
        self.distance[rows[wrong]] = self.distance[rows].minimum(size)[wrong]
        counts = wrong & allowed & (prediction != batch.labels)
        self.score[rows[counts]] = self.score[rows].maximum(fresh.score)[counts]
        worse = allowed & (estimate < self._estimate[rows])
        self._estimate[rows[worse]], self.accuracy[rows[worse]] = estimate[worse], accuracy[worse]
        self.prediction[rows[worse]], self.source[rows[worse]] = prediction[worse], len(self.folders) - 1
