"""The verdict that opens a report: which model to ship, why, and what is still unknown."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypedDict

from skelbbc.core.domain import Domain
from skelbbc.core.threats import L2, Linf, Threat
from skelbbc.evaluation import choice
from skelbbc.evaluation.choice import Candidate
from skelbbc.evaluation.records import InferenceCost

_FEW = 10  # examples of a class, from which its accuracy says little
_NAMED = 3  # classes that are equally weak


class Reason(TypedDict):
    topic: str
    text: str


class Recommendation(TypedDict):
    """All but `model`, `cost` and `jitter` is text for a reader."""

    model: str | None  # to ship. None if no model is known to be robust
    headline: str
    reasons: list[Reason]
    next: list[str]  # commands
    cost: InferenceCost | None  # of the model that the reasons are about
    jitter: float | None  # in the data's units


class Commands(NamedTuple):
    """What a user may run next."""

    defend: str | None  # None if the run has that defence
    evaluate: str  # every model
    export: Callable[[str], str]  # from a model's name


@dataclass(frozen=True, kw_only=True)
class Circumstances:
    """What a recommendation needs to know beside the models' figures."""

    domain: Domain
    threat: Threat
    coordinates: int  # that one person has in an example
    commands: Commands
    cost: Callable[[str], InferenceCost]  # from a model's name. It is asked for one model only
    device: str = "CPU"
    jitter: float | None = None
    is_subset: bool = False  # the split has more examples than were evaluated
    left_out: Sequence[str] = ()  # models of the run that were not evaluated
    smoothing: Mapping[str, str] = field(default_factory=dict)  # by model, what `certify` has stored for this threat
    doubts: Sequence[str] = ()  # sentences on the data and the suite


def recommend(victim: Candidate | None, defenses: Sequence[Candidate], given: Circumstances) -> Recommendation:
    best = choice.best_defenses(defenses, victim)
    subject = best[0] if best else victim or max(defenses, key=lambda each: each.clean)
    ships = subject.is_robust and (bool(best) or subject is victim)
    baseline, cost = None if subject is victim else victim, given.cost(subject.name)
    reasons = {
        "Clean accuracy": _clean(subject, baseline),
        "Robustness": _robustness(subject, baseline, given),
        "Other models": _others(subject, best, victim, defenses),
        "Weakest class": _weakest(subject, given.domain.noun),
        "Cost": _cost(subject, cost, subject is victim, given),
        "Budget": _budget(given),
        "Still unknown": _unknown(subject, len(defenses), given),
    }
    headline = _headline(subject, ships, victim, defenses, given)
    commands = _next(subject, ships, victim, defenses, given)
    ahead = [each.name for each in defenses if choice.is_ahead(each, subject)]
    if subject is victim and ahead and given.is_subset:
        ships, commands, count = False, [given.commands.evaluate], subject.metrics["count"]
        headline = (
            f"Too few examples to choose. {ahead[0]} is ahead of the victim, but on {count:,} that may be chance."
        )
    return {
        "model": subject.name if ships else None,
        "headline": headline + _broken_classes(subject),
        "reasons": [{"topic": topic, "text": text} for topic, text in reasons.items() if text],
        "next": commands,
        "cost": cost,
        "jitter": given.jitter,
    }


def _headline(
    subject: Candidate, ships: bool, victim: Candidate | None, defenses: Sequence[Candidate], given: Circumstances
) -> str:
    threat, kept = given.domain.format_threat(given.threat), subject.trusted
    if kept is None:
        return f"No model can be recommended yet: {subject.name}'s worst case at {threat} is unreliable."
    keeps = f"keeps {'at least ' * (not subject.metrics['reliable'])}{kept:.1%} at {threat}"
    if subject.certified is not None:
        keeps = f"is certified on {subject.certified:.1%} at {threat}"
        keeps += f" and keeps {kept:.1%} under attack" * subject.metrics["reliable"]
    if subject is victim and not defenses:
        sequel = "A defence could gain only the rest." if ships else "It needs a defence before it ships."
        return f"Only the victim was evaluated. It {keeps}, of {subject.clean:.1%} clean. {sequel}"
    if not ships:
        return f"No model here is fit to ship against this threat. {_title(subject, victim)} {keeps}."
    if subject is victim:
        return f"Ship the victim as it is. It {keeps}, and no defence was shown to improve on it."
    among = " of the models that were evaluated" * bool(given.left_out)
    return f"Ship {subject.name}{among and ', the best' + among}. It {keeps}, with {subject.clean:.1%} clean."


def _broken_classes(subject: Candidate) -> str:
    """A high accuracy can hide the one class that matters."""
    if 2 * (subject.trusted or 0) <= subject.clean:
        return ""
    weak = [row for row in subject.metrics["per_class"] if row["count"] and (row["robust_recall"] or 0) < 0.5]
    names = [row["class"] for row in sorted(weak, key=lambda row: row["robust_recall"] or 0)]
    return f" Under attack, {subject.name} misses most of {_some(names)}." * bool(names)


def _some(classes: Sequence[str]) -> str:
    more = f" and {len(classes) - _NAMED} more" * (len(classes) > _NAMED)
    return ", ".join(f"'{name}'" for name in classes[:_NAMED]) + more


def _title(subject: Candidate, victim: Candidate | None) -> str:
    return "The victim" if subject is victim else f"The model {subject.name}"


def _points(difference: float) -> str:
    return f"{100 * abs(difference):.1f} points"


def _clean(subject: Candidate, victim: Candidate | None) -> str:
    count = subject.metrics["count"]
    if victim is None:
        return f"{subject.clean:.1%}, on {count:,} examples."
    if abs(gain := subject.clean - victim.clean) < 5e-4:
        return f"{subject.clean:.1%} on {count:,} examples, the same as the victim's."
    is_clear = choice.is_clearly_above(max(subject.clean, victim.clean), min(subject.clean, victim.clean), count)
    return (
        f"It {'gains' if gain > 0 else 'gives up'} {_points(gain)}: {subject.clean:.1%}, against the victim's "
        f"{victim.clean:.1%}.{f' On {count:,} examples that may be chance.' * (not is_clear)}"
    )


def _robustness(subject: Candidate, victim: Candidate | None, given: Circumstances) -> str:
    metrics, (low, high) = subject.metrics, subject.metrics["robust_interval"]
    found = f"{metrics['robust_accuracy']:.1%} withstood every attack (95% interval {low:.1%} to {high:.1%})."
    if not metrics["reliable"]:
        found = (
            f"{metrics['robust_accuracy']:.1%} withstood the attacks, but that is unreliable and may be far too high."
        )
    parts = [found, given.smoothing.get(subject.name, "")]
    if subject.certified is not None:
        low, high = metrics["certified_interval"]
        proved = f"{subject.certified:.1%} is certified (95% interval {low:.1%} to {high:.1%})"
        parts.insert(0, f"{proved}: no attack within the budget can change those answers.")
    if victim is not None and subject.trusted is not None:
        parts.append(_gain(subject, victim))
        parts.append("The victim's figure is unreliable, and may be far too high." * (not victim.metrics["reliable"]))
    return " ".join(filter(None, parts))


def _gain(subject: Candidate, victim: Candidate) -> str:
    """The victim's worst case is an upper bound, so a certified figure above it is a gain against any attacker."""
    before = victim.metrics["robust_accuracy"]
    if not choice.is_more_robust(subject, victim):
        return f"The gain on the victim's {before:.1%} is unknown."
    if (proved := (subject.certified or 0) - before) > 0:
        return f"The certified gain on the victim's {before:.1%} is at least {_points(proved)}."
    at_least = "at least " * (not victim.metrics["reliable"])
    unproved = ", of which nothing is certified" * (subject.certified is not None)
    gain = _points(subject.metrics["robust_accuracy"] - before)
    return f"It gains {at_least}{gain} on the victim's {before:.1%}{unproved}."


def _others(
    subject: Candidate, best: Sequence[Candidate], victim: Candidate | None, defenses: Sequence[Candidate]
) -> str:
    def verdict(other: Candidate) -> str:
        found = f"{other.metrics['robust_accuracy']:.1%}"
        if lost := other.metrics.get("lost_classes"):
            return f"no longer recognises {_some(lost)}"
        if other.trusted is None:
            return f"has an unreliable worst case ({found}), which cannot count"
        certified = "" if other.certified is None else f", {other.certified:.1%} certified"
        worst = f"{found} in the worst case" if other.metrics["reliable"] else "an unreliable worst case"
        figures = f"({other.clean:.1%} clean, {worst}{certified})"
        if any(other is each for each in best):
            return f"{figures} cannot be told from {subject.name} on this sample"
        if victim is not None and not choice.is_more_robust(other, victim):
            return f"{figures} was not shown to be more robust than the victim"
        if choice.is_more_robust(subject, other):
            return f"{figures} is less robust"
        return f"{figures} gives up too much clean accuracy" if other.clean < subject.clean else f"{figures} is behind"

    said = [f"{other.name} {verdict(other)}" for other in defenses if other is not subject]
    return "; ".join(said) + "." * bool(said)


def _weakest(subject: Candidate, noun: str) -> str:
    rows = [(row["robust_recall"], row) for row in subject.metrics["per_class"] if row["robust_recall"] is not None]
    least = min(recall for recall, _ in rows)
    first, *alike = (row for recall, row in rows if recall == least)
    if alike and len(alike) + 1 == len(rows):
        return f"None stands out: every class keeps {'at most ' * (not subject.metrics['reliable'])}{least:.1%}."
    text = (
        f"'{first['class']}' keeps {'at most ' * (not subject.metrics['reliable'])}{least:.1%} of its "
        f"{first['count']:,} {noun}{'s' * (first['count'] > 1)} under attack, and {first['recall']:.1%} clean."
    )
    if (proved := first.get("certified_recall")) is not None:
        text += f" Of that class, {proved:.1%} is certified."
    if alike:
        text += f" As weak: {_some([row['class'] for row in alike])}."
    return text + " So few examples say little." * (first["count"] < _FEW)


def _cost(subject: Candidate, cost: InferenceCost, is_victim: bool, given: Circumstances) -> str:
    ratio = f", {cost['ratio']:.1f} times the victim's" * (not is_victim)
    randomised = " It is randomised, so it cannot be exported." * (subject.randomized and not is_victim)
    return f"A prediction takes {_rounded(1000 * cost['seconds'])} ms on this {given.device}{ratio}.{randomised}"


def _rounded(value: float) -> str:
    return f"{float(f'{value:.2g}'):g}"


def _budget(given: Circumstances) -> str:
    if given.jitter is None:
        return ""
    size, threat = given.domain.format_size, given.threat
    if given.jitter < 1e-6 * given.domain.unit:
        return "These data have no jitter from frame to frame to compare the budget with."
    text = f"In these data a coordinate jitters by about {size(float(_rounded(given.jitter)))} from frame to frame."
    if not isinstance(threat, Linf | L2):
        return text
    each = threat.eps if isinstance(threat, Linf) else threat.eps / math.sqrt(given.coordinates)
    budget = size(threat.eps) + f", or {size(each)} on each of a person's coordinates," * isinstance(threat, L2)
    ratio = each / given.jitter
    meaning = "within" if ratio <= 1 else "not far above" if ratio <= 3 else "well above"
    return f"{text} The budget of {budget} is {_rounded(ratio)} times that, so {meaning} the recordings' own noise."


def _unknown(subject: Candidate, defenses: int, given: Circumstances) -> str:
    if subject.certified is not None:
        proof = "Whether stronger attacks break the examples that are not certified."
    else:
        proof = "Whether stronger attacks lower the worst case, which is only an upper bound."
    beyond = "What larger changes do, or those of another kind, and how other data than these will fare."
    chosen = f"It was picked from {defenses} defences on these same examples, which flatters it a little."
    left_out = f"Not evaluated: {', '.join(given.left_out)}." * bool(given.left_out)
    return " ".join(filter(None, [proof, beyond, chosen * (defenses > 1), left_out, *given.doubts]))


def _next(
    subject: Candidate, ships: bool, victim: Candidate | None, defenses: Sequence[Candidate], given: Circumstances
) -> list[str]:
    commands = given.commands
    if given.left_out and (victim is None or not defenses or not ships):
        return [commands.evaluate]
    if ships and defenses:
        return [] if subject.randomized else [commands.export(subject.name)]
    return [commands.defend, commands.evaluate] if commands.defend else []
