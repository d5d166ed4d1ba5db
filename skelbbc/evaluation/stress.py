"""Beyond the stated threat: other attackers, corruptions, inputs of pure noise, and the published protocol."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from skelbbc.attacks import Access, ConfidentError
from skelbbc.core.examples import TensorExamples
from skelbbc.core.generators import PerExampleGenerator
from skelbbc.core.seeds import check_seed
from skelbbc.core.threats import THREATS, Restriction, Threat
from skelbbc.evaluation.protocols import protocol
from skelbbc.evaluation.records import CorruptionRow, Distal, NamedAccuracy, PublishedRow
from skelbbc.evaluation.runner import SuiteRunner
from skelbbc.evaluation.summary import fraction, mean_accuracy, summarize
from skelbbc.evaluation.worst_case import WorstCase
from skelbbc.training.loop import seeded

_LARGER = 4  # times the budget, also for attacks on a part
_DISTAL = 32


class Unseen(NamedTuple):
    name: str
    title: str
    accuracy: Tensor  # of each example
    budget: float | None = None  # if it is the stated threat at another budget

    def row(self, worst_case: WorstCase) -> NamedAccuracy:
        """With whatever has been found within its budget since."""
        accuracy = self.accuracy if self.budget is None else self.accuracy.minimum(_left_at(worst_case, self.budget))
        return {"name": self.name, "title": self.title, **mean_accuracy(accuracy[worst_case.sample])}


def _left_at(worst_case: WorstCase, budget: float) -> Tensor:
    """The distances say nothing of a randomised model's accuracy, nor of how far an L0 attack moved a coordinate."""
    known = not worst_case.evaluated.randomized and worst_case.threat.norm != "l0"
    return worst_case.accuracy * (worst_case.distance > budget) if known else worst_case.accuracy


def unseen_threats(runner: SuiteRunner, withstood: Tensor) -> list[Unseen]:
    """Each is attacked in full, on the sample. `withstood` is the budget at which an example has been already."""
    worst_case, domain, threat = runner.worst_case, runner.worst_case.domain, runner.worst_case.threat

    def attack(
        name: str, title: str, untried: Tensor, accuracy: Tensor, other: Threat, limits: Restriction | None = None
    ) -> Unseen:
        with worst_case.stage(title):
            enlarged = other.norm == threat.norm != "l0" and limits is None
            warm = torch.full_like(withstood, other.eps) if enlarged else None
            for _, each, surrogate in runner.in_full(other, limits):
                chosen = (accuracy > 0) & untried & worst_case.sample
                outcome = runner.run(f"unseen-{name}", title, each, chosen, surrogate=surrogate, warm=warm, noted=False)
                accuracy = accuracy.minimum(outcome.accuracy)
        return Unseen(name, title, accuracy)

    def enlarge(name: str, wider: Threat, accuracy: Tensor) -> Unseen:
        before, untried = accuracy.minimum(_left_at(worst_case, wider.eps)), withstood < wider.eps
        return attack(name, domain.format_threat(wider), untried, before, wider)._replace(budget=wider.eps)

    if "double" not in runner.outcomes:
        return []
    found = [enlarge("double", replace(threat, eps=2 * threat.eps), runner.outcomes["double"].accuracy)]
    if not runner.suite.stress:
        return found
    found.append(larger := enlarge("larger", large := replace(threat, eps=_LARGER * threat.eps), found[0].accuracy))
    for other in (domain.threat(norm) for norm in THREATS if norm != threat.norm):
        found.append(
            attack(other.norm, domain.format_threat(other), worst_case.correct, worst_case.clean.accuracy, other)
        )
    for name, (part, limits, local) in domain.local_threats(worst_case.examples[0][0].shape).items():
        # What withstands the larger budget everywhere withstands it on a part.
        title = f"{domain.format_threat(local or large)} on {part}"
        untried = (larger.accuracy < 1) | (local is not None)
        found.append(attack(name, title, untried, worst_case.clean.accuracy, local or large, limits))
    return found


def under_corruptions(runner: SuiteRunner, threshold: float | None) -> list[CorruptionRow]:
    """The accuracy under each of the domain's corruptions, and what the threshold makes of them."""
    worst_case, rows = runner.worst_case, list[CorruptionRow]()
    for name, (title, corruption) in worst_case.domain.corruptions().items():
        answers = worst_case.evaluated.answers(worst_case.examples, name, corruption)
        rejected = None if threshold is None else fraction(answers.score < threshold)
        wrong = answers.prediction != worst_case.examples.labels
        error = None if threshold is None else fraction(wrong[answers.score >= threshold])
        accuracy = mean_accuracy(answers.accuracy)
        rows.append({"name": name, "title": title, **accuracy, "rejected": rejected, "thresholded_error": error})
    return rows


def check_distal_seed(runner: SuiteRunner) -> None:
    """The noise of distal examples comes from torch's global generator, which takes fewer seeds than attacks do."""
    if runner.suite.stress and runner.all_surrogates:
        check_seed(runner.worst_case.evaluated.seed, global_generator=True)


def distal_examples(runner: SuiteRunner, threshold: float | None) -> Distal | None:
    """Noise, pushed within the threat towards the highest confidence in any class."""
    worst_case, evaluated = runner.worst_case, runner.worst_case.evaluated
    if not runner.surrogates or not runner.suite.stress:
        return None
    check_distal_seed(runner)
    sample = worst_case.examples.limit(_DISTAL)
    like, ids = next(sample.batches(_DISTAL)), sample.ids.tolist()
    with seeded(torch.device("cpu"), evaluated.seed):
        noise = TensorExamples(worst_case.domain.noise(like.inputs), like.labels, ids, like.extras)
    noise.labels = evaluated.answers(noise, "distal").logits.argmin(1)  # every other class counts as an error
    scores, confidences = (torch.full((len(noise),), -torch.inf, dtype=torch.float64) for _ in range(2))
    attack, goal = runner.apgd(runner.suite.short), ConfidentError()
    for surrogate in runner.all_surrogates:
        key = {"distal": True, **runner.key_of(surrogate)}
        for part in worst_case.store("Distal examples", attack, noise, surrogate=surrogate, goal=goal, key=key).parts():
            for some in torch.arange(len(part)).split(evaluated.batch_size):
                rows = [ids.index(name) for name in part.ids[some.numpy()]]
                batch = replace(noise.batch(rows), inputs=part.adversarial[some])
                answer = evaluated.answer(batch, PerExampleGenerator.of(noise.ids[rows], evaluated.seed))
                scores[rows] = scores[rows].fmax(answer.score)
                confidences[rows] = confidences[rows].fmax(answer.confidence)
    accepted = None if threshold is None else fraction(scores >= threshold)
    return {"count": len(noise), "accepted": accepted, "confidence": fraction(confidences)}


def published_protocol(runner: SuiteRunner) -> list[PublishedRow]:
    """As BBC's authors attack: on the model itself, with nothing adapted to it."""
    worst_case, suite, rows = runner.worst_case, runner.suite, list[PublishedRow]()
    possible = {Access.GRADIENTS: runner.gradients is not None, Access.LABELS: bool(worst_case.references)}
    for entry in protocol(worst_case.domain) if suite.published else ():
        title, attack, every = entry.title, entry.attack, torch.ones_like(worst_case.correct)
        if not possible.get(attack.access, True) or (suite.brief and not entry.brief):
            continue
        outcome = worst_case.run(f"published-{entry.name}", f"{title} as published", attack, every, listed=True)
        assert outcome.folder is not None
        found = summarize(outcome.folder.read(adversarial=False))
        rows.append(
            {
                "name": entry.name,
                "title": title,
                "budget": None if attack.threat is None else worst_case.domain.format_threat(attack.threat),
                **mean_accuracy(outcome.accuracy),
                "mean_shift": found["sizes"]["mean"],
                "l": found["means"].get("l"),
            }
        )
    return rows
