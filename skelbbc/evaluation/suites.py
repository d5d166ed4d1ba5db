"""The attacks behind a worst-case figure, cheapest first, and those that the diagnostics compare them with."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn

from skelbbc.attacks import (
    APGD,
    ATTACKS,
    BASAR,
    CIASA,
    FGSM,
    FMN,
    PGD,
    SMART,
    Access,
    Attack,
    Linf,
    LogitMatching,
    ResultFolder,
    Square,
)
from skelbbc.attacks.sampling import RandomSampling
from skelbbc.core.models import Defense, predict
from skelbbc.core.progress import log
from skelbbc.core.threats import Threat
from skelbbc.evaluation.bench import Bench, Outcome
from skelbbc.evaluation.gradients import Gradients

_HUGE = 100  # times the default L∞ budget
_REFERENCES = 1000


@dataclass(frozen=True)
class Suite:
    name: str
    steps: int  # of the main APGD
    short: int  # steps in each run of the later attacks
    queries: int  # without gradients
    eot: int  # for a randomised model
    rivals: int = 0  # classes to aim at; with none, only the first two gradient attacks run
    stress: bool = False  # unseen threats and distal examples, which are no part of the worst case
    published: bool = False
    brief: bool = False  # only the main attack of the published protocol


_STANDARD = Suite("standard", steps=100, short=50, queries=1000, eot=8, rivals=5, stress=True)
SUITES = {
    "quick": Suite("quick", steps=50, short=20, queries=200, eot=4),
    "standard": _STANDARD,
    "paper": replace(_STANDARD, name="paper", published=True),
}


@dataclass(frozen=True)
class Extra:
    """A user's own attack. `key` tells its versions apart, and `guard` surrounds its run."""

    attack: Attack
    key: dict[str, Any] = field(default_factory=dict)
    guard: Callable[[], AbstractContextManager[Any]] = nullcontext

    def within(self, threat: Threat) -> "Extra":
        with self.guard():
            return replace(self, attack=replace(self.attack, threat=threat))


def notable(examples: float, count: int, share: float = 0.03) -> bool:
    """More than two attacks of equal strength differ by."""
    return examples >= max(100 * share, share * count)


def late(outcome: Outcome, steps: int) -> int:
    """The examples that fell in the last quarter of the steps."""
    return int(((outcome.steps > 0.75 * steps) & (outcome.accuracy < 0.5)).sum())


def parts_of(model: nn.Module) -> dict[str, nn.Module]:
    """The parts of a defence and of those that it goes around, each of which is a part too if it has any."""
    found: dict[str, nn.Module] = {}
    stage = model
    while isinstance(stage, Defense):
        own = stage.parts()
        inner = {f"the {getattr(stage, 'kind', 'inner defence')} alone": stage} if own and stage is not model else {}
        found |= {title + " within" * (title in found): part for title, part in (inner | own).items()}
        stage = stage.victim
    return found


class Campaign:
    """One suite against one model. `outcomes` keeps what the diagnostics and curves need."""

    def __init__(self, bench: Bench, suite: Suite, gradients: Gradients | None, victim: nn.Module | None) -> None:
        self.bench, self.suite, self.gradients, self.victim = bench, suite, gradients, victim
        self.outcomes: dict[str, Outcome] = {}
        self.eot = suite.eot if bench.subject.randomized else 1
        self.huge = Linf(_HUGE * bench.domain.budget)
        self.guides: list[nn.Module | None] = [] if gradients is None else [None]  # None is the model itself
        self.parts: list[dict[str, Any]] = []  # the options of `run` that attack through each

    def run(self, name: str, title: str, attack: Attack, chosen: torch.Tensor | None = None, **options: Any) -> Outcome:
        """Gradients come through the best guide, unless `options` name one, and its title as `through`."""
        through = options.pop("through", "the bare victim")
        if attack.access is Access.GRADIENTS and "guide" not in options:
            options["guide"] = self.guides[-1]
        if options.get("guide") is not None:
            title += f", through {through}"
        elif attack.access is Access.GRADIENTS:
            attack = replace(attack, eot=max(attack.eot, self.eot))
        self.outcomes[name] = self.bench.run(name, title, attack, chosen, **options)
        return self.outcomes[name]

    def apgd(self, **changes: Any) -> APGD:
        return replace(APGD(self.bench.domain, threat=self.bench.threat, steps=self.suite.steps), **changes)

    def with_gradients(self) -> None:
        bench, count = self.bench, len(self.bench.examples)
        if self.gradients is not None:
            first = self.run("apgd", "APGD on the margin", self.apgd(), torch.ones(count).bool(), listed=True)
        if self.victim is not None:
            self.guides, usual = [self.victim], self.guides
            self.run("transfer", "APGD on the margin", self.apgd())
            blocked = self.gradients is None or self.gradients.blocked
            helps = bench.subject.victim is not None and notable(bench.broken_by("transfer") or 0, count)
            self.guides = [self.victim] if blocked else usual + [self.victim] * (helps or bench.subject.keeps_labels)
        if self.gradients is not None and notable(late(first, self.suite.steps), count):
            self.run("longer", "APGD with four times the steps", self.apgd(steps=4 * self.suite.steps))
        if self.suite.rivals and self.guides:
            self._adaptive()

    def on_parts(self, model: nn.Module) -> None:
        """Through each classifier within a defence that gives gradients. The whole still gives the verdict."""
        for title, part in parts_of(model).items():
            if not self.bench.subject.gives_gradients(part):
                continue
            how: Any = {"guide": part, "through": title, "key": {"part": title}}
            self.parts.append(how)
            self.run("part", "APGD on the margin", self.apgd(), **how)
            if self.suite.rivals:
                self.run("part", *self._aimed(), **how)

    def _aimed(self) -> tuple[str, APGD]:
        rivals = min(self.suite.rivals, self.bench.subject.classes - 1)
        aimed = self.apgd(loss="targeted", restarts=rivals, steps=self.suite.short)
        return f"APGD towards the {rivals} likeliest wrong classes", aimed

    def _adaptive(self) -> None:
        bench, suite = self.bench, self.suite
        domain: Any = bench.domain
        for guide in self.guides:
            self.run("targeted", *self._aimed(), guide=guide)
        if bench.references and bench.standing.any():
            self._match_logits(min(3, suite.rivals, bench.subject.classes - 1))
        if SMART.suits(domain):
            self.run("smart", "SMART within the threat", SMART(domain, threat=bench.threat, steps=4 * suite.short))
        if CIASA.suits(domain) and isinstance(bench.threat, Linf):  # its discriminator would only hold it back
            attack = CIASA(domain, threat=bench.threat, steps=suite.short, naturalness=0)
            self.run("ciasa", "CIASA within the threat", attack)

    def _match_logits(self, runs: int) -> None:
        """The references are the surer half of those that the model gives each class."""
        bench, subject = self.bench, self.bench.subject
        assert bench.references is not None
        references, guide = bench.references.limit(_REFERENCES), subject.victim or self.guides[-1]
        answers = subject.answers(references, "references")
        rivals = answers.prediction[:, None] == answers.prediction
        sure = 2 * (rivals & (answers.score > answers.score[:, None])).sum(1) < rivals.sum(1)
        logits = answers.logits if guide is None else predict(guide, references, subject.batch_size)
        known = {"logits": logits[sure], "classes": answers.prediction[sure]}
        attack = LogitMatching(bench.domain, threat=bench.threat, steps=self.suite.short, restarts=runs, **known)  # type: ignore[arg-type]
        self.run("logit-matching", "Logit matching", attack, guide=guide)

    def comparisons(self) -> None:
        """These take every correct example, as they are compared with the first attack or give a curve."""
        bench, threat, every = self.bench, self.bench.threat, self.bench.correct
        if self.gradients is not None:
            self.run("ce", "APGD on the cross-entropy", self.apgd(loss="ce"), every, guide=None)
            self.run("fgsm", "FGSM", FGSM(bench.domain, threat=threat), every, guide=None)
        if not self.guides:
            return
        self.run("double", "APGD at twice the budget", self.apgd(threat=replace(threat, eps=2 * threat.eps)), every)
        huge = PGD(bench.domain, threat=self.huge, steps=self.suite.steps, stride=0.1, restarts=2)
        self.run("huge", "PGD with a huge budget", huge)
        if threat.norm != "l0":
            nearest = FMN(bench.domain, norm=threat.norm, steps=self.suite.short, rivals=self.suite.rivals or 1)  # type: ignore[arg-type]
            self.run("fmn", "FMN, the nearest adversaries", nearest, every)

    def own(self, extras: Sequence[Extra]) -> None:
        """Those that take gradients come first, and take the model's own as well as any that serve better."""
        guides = [None] * (self.gradients is not None) + [guide for guide in self.guides if guide is not None]
        for extra in sorted(extras, key=lambda extra: -extra.attack.access):
            attack, needs_gradients = extra.attack, extra.attack.access is Access.GRADIENTS
            if needs_gradients and not guides:
                log.warning("%s: %s is left out, as it needs gradients.", self.bench.storage.title, attack.name)
            for guide in guides if needs_gradients else [None]:
                with extra.guard():
                    self.run(f"own:{attack.name}", attack.name, attack, key=extra.key, guide=guide)

    def without_gradients(self) -> None:
        """In a full suite on every correct example, which gives the accuracy against an attacker of scores alone."""
        bench, suite = self.bench, self.suite
        kind, title = (Square, "Square") if isinstance(bench.threat, Linf) else (RandomSampling, "Random sampling")
        attack = kind(bench.domain, threat=bench.threat, queries=suite.queries)
        self.run("gradient-free", f"{title}, {suite.queries} queries", attack, bench.correct if suite.rivals else None)
        if not self.guides and BASAR.suits(bench.domain) and bench.references:
            labels_only = BASAR(bench.domain, threat=bench.threat, queries=suite.queries, manifold=False)  # type: ignore[arg-type]
            self.run("basar", f"BASAR, {suite.queries} queries", labels_only)

    def earlier(self, stored: Sequence[ResultFolder]) -> None:
        """A figure must not ignore an adversary that any other attack has found."""
        bench, taken = self.bench, {results.path for _, results in self.bench.folders}
        groups: dict[Access, list[tuple[str, ResultFolder]]] = {}
        for results in (results for results in stored if results.path not in taken):
            name = results.read_record()["attack"]["name"]
            groups.setdefault(ATTACKS.get(name, Attack).access, []).append((f"Stored {name}", results))
        for access in sorted(groups, reverse=True):
            before, seen = bench.standing, access.name.lower()
            for title, results in groups[access]:
                bench.take(title, results)
            bench.note("stored", f"Stored results of other attacks on {seen}", seen, int(before.sum()), before)
