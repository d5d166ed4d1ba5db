"""Beyond the stated threat: other attackers, natural faults, inputs of pure noise, and the published protocol."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from skelbbc.attacks import Access, Attack, ConfidentError
from skelbbc.core.examples import Batch, TensorExamples
from skelbbc.core.streams import Streams
from skelbbc.core.threats import THREATS
from skelbbc.evaluation.protocols import protocol
from skelbbc.evaluation.suites import Campaign
from skelbbc.evaluation.summary import figure, share, summarize
from skelbbc.training.loop import seeded

_LARGER = 4  # times the budget, also for attacks on a part
_DISTAL = 32


def unseen_threats(campaign: Campaign) -> list[dict[str, Any]]:
    """One APGD run each, and one through each part, so these are looser upper bounds than the worst case."""
    bench, rows = campaign.bench, []
    domain, threat = bench.domain, bench.threat

    def add(name: str, title: str, accuracy: Tensor, apgd: Attack) -> Tensor:
        for how in campaign.parts:
            accuracy = accuracy.minimum(campaign.run(f"{name}-part", title, apgd, accuracy > 0, **how).accuracy)
        rows.append({"name": name, "title": title, **figure(accuracy)})
        return accuracy

    def attack(name: str, title: str, before: Tensor = bench.clean.accuracy, **changes: Any) -> Tensor:
        apgd = campaign.apgd(steps=campaign.suite.short, **changes)
        return add(name, title, campaign.run(name, title, apgd, before > 0).accuracy.minimum(before), apgd)

    if "double" not in campaign.outcomes:
        return rows
    double, left = replace(threat, eps=2 * threat.eps), campaign.outcomes["double"].accuracy.minimum(bench.accuracy)
    left = add("double", domain.format_threat(double), left, campaign.apgd(threat=double))
    if campaign.suite.stress:
        large = replace(threat, eps=_LARGER * threat.eps)
        attack("larger", domain.format_threat(large), left, threat=large)
        for other in (domain.threat(norm) for norm in THREATS if norm != threat.norm):
            attack(other.norm, domain.format_threat(other), threat=other)
        for name, (part, limits, own) in domain.local_threats(bench.examples[0][0].shape).items():
            attack(name, f"{domain.format_threat(own or large)} on {part}", threat=own or large, restriction=limits)
    return rows


def natural_faults(campaign: Campaign, threshold: float | None) -> list[dict[str, Any]]:
    bench, rows = campaign.bench, []
    for name, (title, fault) in bench.domain.faults().items():
        answers = bench.subject.answers(bench.examples, name, fault)
        rejected = None if threshold is None else share(answers.score < threshold)
        wrong = answers.prediction != bench.examples.labels
        error = None if threshold is None else share(wrong[answers.score >= threshold])
        screened = {"rejected": rejected, "thresholded_error": error}
        rows.append({"name": name, "title": title, **figure(answers.accuracy), **screened})
    return rows


def distal_examples(campaign: Campaign, threshold: float | None) -> dict[str, Any] | None:
    """Noise, pushed within the threat towards the highest confidence in any class."""
    bench, subject = campaign.bench, campaign.bench.subject
    if not campaign.guides or not campaign.suite.stress:
        return None
    some = bench.examples.limit(_DISTAL)
    like, ids = next(some.batches(_DISTAL)), some.ids.tolist()
    with seeded(torch.device("cpu"), subject.seed):
        noise = TensorExamples(bench.domain.noise(like.inputs), like.labels, ids, like.extras)
    noise.labels = subject.answers(noise, "distal").logits.argmin(1)  # every other class counts as an error
    how: Any = {"goal": ConfidentError(), "guide": campaign.guides[-1], "key": {"distal": True}}
    results, answers = bench.store("Distal examples", campaign.apgd(steps=campaign.suite.short), noise, **how), []
    for part in results.parts():
        for rows in torch.arange(len(part)).split(subject.batch_size):
            names = part.ids[rows.numpy()]
            beside = noise.batch([ids.index(name) for name in names])
            batch = Batch(part.adversarial[rows], beside.labels, beside.extras)
            answers.append(subject.answer(batch, Streams.of(names, subject.seed)))
    scores, confidences = (torch.cat([getattr(each, name) for each in answers]) for name in ("score", "confidence"))
    accepted = None if threshold is None else share(scores >= threshold)
    return {"count": len(noise), "accepted": accepted, "confidence": share(confidences)}


def published_protocol(campaign: Campaign) -> list[dict[str, Any]]:
    """As BBC's authors attack: on the model itself, with nothing adapted to it."""
    bench, suite, rows = campaign.bench, campaign.suite, []
    possible = {Access.GRADIENTS: campaign.gradients is not None, Access.LABELS: bool(bench.references)}
    for entry in protocol(bench.domain) if suite.published else ():
        title, attack, every = entry.title, entry.attack, torch.ones_like(bench.correct)
        if not possible.get(attack.access, True) or (suite.brief and not entry.brief):
            continue
        outcome = bench.run(f"published-{entry.name}", f"{title} as published", attack, every, listed=True)
        assert outcome.folder is not None
        found = summarize(outcome.folder.read(adversarial=False))
        sizes = {"mean_shift": found["sizes"]["mean"], "l": found["means"].get("l")}
        budget = attack.threat and bench.domain.format_threat(attack.threat)
        rows.append({"name": entry.name, "title": title, "budget": budget, **figure(outcome.accuracy), **sizes})
    return rows
