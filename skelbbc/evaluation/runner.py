"""Running a suite: the attacks behind the worst case, cheapest first, and those that the diagnostics need."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Literal, cast

import torch
from torch import Tensor, nn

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
    Goal,
    Linf,
    LogitMatching,
    ResultFolder,
    SmoothFGSM,
    Square,
)
from skelbbc.attacks.random_sampling import RandomSampling
from skelbbc.attacks.screening import ScreeningPGD
from skelbbc.core.capabilities import is_randomized
from skelbbc.core.errors import NoGradient
from skelbbc.core.examples import Examples
from skelbbc.core.files import digest
from skelbbc.core.models import predict
from skelbbc.core.parts import Part
from skelbbc.core.progress import log
from skelbbc.core.threats import Restriction, Threat
from skelbbc.evaluation import effort
from skelbbc.evaluation.masking.bypass import Bypass, find_bypass
from skelbbc.evaluation.masking.gradients import Gradients
from skelbbc.evaluation.masking.path_integral import Lines, PathIntegral, draw_lines, integrate
from skelbbc.evaluation.records import AttackRecord, NamedAccuracy
from skelbbc.evaluation.substitute import fit_substitute
from skelbbc.evaluation.suites import CustomAttack, Suite, parts_of
from skelbbc.evaluation.summary import mean_accuracy
from skelbbc.evaluation.warm_starts import WarmStarts
from skelbbc.evaluation.worst_case import Outcome, WorstCase
from skelbbc.motion import MotionDomain

_HUGE = 100  # times the default L∞ budget
_REFERENCES = 1000
_MARGIN = "APGD on the margin"

Surrogate = nn.Module | None  # the model whose gradients an attack follows; None is the evaluated model itself


def notable(examples: float, count: int, fraction: float = 0.03) -> bool:
    """Whether so many of `count` examples are more than two attacks of equal strength differ by."""
    return examples >= max(100 * fraction, fraction * count)


def broken_late(outcome: Outcome, steps: int) -> int:
    """How many examples were broken in the last quarter of the steps."""
    return int(((outcome.steps > 0.75 * steps) & (outcome.accuracy < 0.5)).sum())


class SuiteRunner:
    """Runs one suite against one model, and learns on the way which surrogates give useful gradients.

    What the attacks find goes into `worst_case`. `outcomes` keeps what the diagnostics and curves need.
    """

    def __init__(
        self,
        worst_case: WorstCase,
        suite: Suite,
        gradients: Gradients | None,
        victim: nn.Module | None,
        full_effort: str | None = None,
    ) -> None:
        """`full_effort` is a reason to drop no example, and to run the diagnostics and Square on all."""
        self.worst_case, self.suite, self.gradients, self.victim = worst_case, suite, gradients, victim
        self.outcomes: dict[str, Outcome] = {}
        self.eot = suite.eot if worst_case.evaluated.randomized else 1
        self.huge = Linf(_HUGE * worst_case.domain.budget)
        self.surrogates: list[Surrogate] = [] if gradients is None else [None]  # for the whole model, the best last
        self.parts: list[nn.Module] = []  # surrogates for some of it
        self.titles: dict[Surrogate, str] = {}  # of all surrogates but the model and its bare victim
        self.bypass = Bypass()
        self.nearest: dict[Surrogate, Outcome] = {}  # of FMN
        self.unbounded: Tensor | None = None  # the examples that withstand a huge budget
        self.screening: effort.Screening | None = None
        self.full_effort = full_effort or (self._early_alarm() if suite.audit or suite.sample else None)
        self.drops = bool(suite.audit) and not self.full_effort and not worst_case.evaluated.randomized
        self.checked = worst_case.sample | bool(self.full_effort)  # the examples of the diagnostics and of Square

    # The effort

    @cached_property
    def _lines(self) -> Lines | None:
        worst_case = self.worst_case
        return draw_lines(worst_case.evaluated, worst_case.domain, worst_case.examples, worst_case.references)

    @cached_property
    def integral(self) -> PathIntegral | None:
        with suppress(NoGradient):  # a black box has no graph to look at
            evaluated = self.worst_case.evaluated
            return integrate(evaluated.model, self._lines, evaluated.batch_size) if self._lines else None
        return None

    def _early_alarm(self) -> str | None:
        """One that is known before any attack has run."""
        evaluated, gradients = self.worst_case.evaluated, self.gradients
        if gradients is None or gradients.blocked or gradients.saturated:
            return effort.alarm("dead gradients")
        if evaluated.probabilities or evaluated.hidden_noise:
            return effort.alarm("output" if evaluated.probabilities else "randomness")
        return None if self.integral is None or self.integral.holds else effort.alarm("path integral")

    def screen(self, model: nn.Module) -> None:
        """Spare the examples that stay far from an error: directly, through each part and through the victim."""
        worst_case, evaluated = self.worst_case, self.worst_case.evaluated
        if not self.drops or worst_case.threat.norm not in effort.NORMS:
            return
        routes = [effort.Route("")]
        for title, part in parts_of(model).items():
            routes += [effort.Route(f", through {title}", part, {"part": title})] * evaluated.gives_gradients(part)
        if self.victim is not None:
            routes.append(effort.Route(", through the bare victim", self.victim, transfer=not evaluated.keeps_labels))
        self.screening = effort.screen(worst_case, self.suite, routes)
        worst_case.dropped = self.screening.dropped & ~self.screening.audited

    @cached_property
    def warm_starts(self) -> WarmStarts:
        """From FMN at first. The attacks that start from them add their own."""
        starts = WarmStarts(self.worst_case, self.worst_case.sample)
        for outcome in self.nearest.values():
            starts.learn(outcome)
        return starts

    # The surrogates

    @property
    def best_surrogate(self) -> Surrogate:
        return self.surrogates[-1]

    @property
    def strong_surrogates(self) -> list[Surrogate]:
        """Those through which the worst case aims at rival classes."""
        return [*self.surrogates, *self.parts]

    @property
    def all_surrogates(self) -> list[Surrogate]:
        return list(dict.fromkeys([*self.strong_surrogates, *([] if self.victim is None else [self.victim])]))

    def key_of(self, surrogate: Surrogate) -> dict[str, str]:
        """What tells this surrogate's stored results from those of the others."""
        return {"part": self.titles[surrogate]} if surrogate in self.titles else {}

    def named_parts_help(self) -> bool:
        """Whether the parts that a user's code names have found what the model's own gradients did not."""
        if not (named := [part for part in self.parts if isinstance(part, Part)]):
            return False
        direct = self.nearest[None].distance if None in self.nearest else torch.inf
        nearer = [int((self.nearest[part].distance < 0.9 * direct).sum()) for part in named if part in self.nearest]
        many = 0.1 * self.worst_case.correct.sum()
        return bool(self.worst_case.broken_by("part")) or any(count >= many for count in nearer)

    # Single attacks

    def run(
        self,
        name: str,
        title: str,
        attack: Attack,
        chosen: Tensor | None = None,
        *,
        surrogate: Surrogate = None,
        goal: Goal | None = None,
        model: nn.Module | None = None,
        key: Mapping[str, object] | None = None,
        fractions: Tensor | None = None,
        warm: Tensor | None = None,
        listed: bool = False,
        noted: bool = True,
    ) -> Outcome:
        """`WorstCase.run`, with the surrogate in the title and the key, and with EoT where gradients are random.

        A screening starts from the nearest adversarial examples so far, scaled to the budgets in `warm`.
        """
        starts = None
        if warm is not None and chosen is not None and isinstance(attack, ScreeningPGD):
            starts = self.warm_starts.scaled(chosen, warm)
        if attack.access is Access.GRADIENTS:
            title += "" if surrogate is None else f", through {self.titles.get(surrogate, 'the bare victim')}"
            if surrogate is None or is_randomized(surrogate):
                attack = replace(attack, eot=max(attack.eot, self.eot))
        self.outcomes[name] = self.worst_case.run(
            name,
            title,
            attack,
            chosen,
            surrogate=surrogate,
            goal=goal,
            model=model,
            key={**(key or {}), **self.key_of(surrogate)},
            fractions=fractions,
            starts=starts,
            listed=listed,
            noted=noted,
        )
        if starts is not None:
            self.warm_starts.learn(self.outcomes[name])
        return self.outcomes[name]

    def apgd(self, steps: int | None = None) -> APGD:
        """Within the threat, with the suite's main steps unless others are given."""
        steps = self.suite.steps if steps is None else steps
        return APGD(self.worst_case.domain, threat=self.worst_case.threat, steps=steps)

    def in_full(
        self, threat: Threat, restriction: Restriction | None = None
    ) -> Iterator[tuple[str, APGD | ScreeningPGD, Surrogate]]:
        """The APGD runs of the worst case for another threat, each with its title and its surrogate. Where examples
        are dropped, the screening takes their place."""
        if self.drops:
            for surrogate in self.all_surrogates:
                transfer = surrogate not in self.strong_surrogates
                short = effort.screening_attack(self.worst_case, self.suite, transfer=transfer)
                yield "Screening PGD", replace(short, threat=threat, restriction=restriction), surrogate
            return
        attack = replace(self.apgd(), threat=threat, restriction=restriction)
        for surrogate in self.all_surrogates:
            longer = surrogate is None and "longer" in self.outcomes
            yield _MARGIN, replace(attack, steps=self.suite.steps * (4 if longer else 1)), surrogate
        for surrogate in self.strong_surrogates if self.suite.rivals else ():
            yield *self._targeted(attack), surrogate

    def _targeted(self, attack: APGD) -> tuple[str, APGD]:
        rivals = min(self.suite.rivals, self.worst_case.evaluated.classes - 1)
        targeted = replace(attack, loss="targeted", restarts=rivals, steps=self.suite.short)
        return f"APGD towards the {rivals} likeliest wrong classes", targeted

    # The stages, in the order in which `evaluate` calls them

    def attack_with_gradients(self) -> None:
        """APGD directly and through the victim, then around any cut in the graph, then the adaptive attacks."""
        count, steps = len(self.worst_case.examples), self.suite.steps
        if self.gradients is not None:
            chosen = ~self.worst_case.spared  # `attack` and `render` list only what met every example
            self.run("apgd", _MARGIN, self.apgd(), chosen, listed=bool(chosen.all()))
        if self.victim is not None:
            self._attack_through_victim()
        if self.gradients is not None and notable(broken_late(self.outcomes["apgd"], steps), count):
            self.run("longer", "APGD with four times the steps", self.apgd(4 * steps), surrogate=self.best_surrogate)
        self._attack_around_cuts()
        if self.suite.rivals and self.surrogates:
            self._attack_adaptively()

    def _attack_through_victim(self) -> None:
        """The victim serves later attacks too if the model's gradients are blocked, or if it is known to help."""
        worst_case, evaluated = self.worst_case, self.worst_case.evaluated
        self.run("transfer", _MARGIN, self.apgd(), surrogate=self.victim)
        broke_many = notable(worst_case.broken_by("transfer") or 0, len(worst_case.examples))
        helps = evaluated.victim is not None and broke_many
        if self.gradients is None or self.gradients.blocked:
            self.surrogates = [self.victim]
        elif helps or evaluated.keeps_labels:
            self.surrogates.append(self.victim)

    def _attack_around_cuts(self) -> None:
        """If the gradients miss a part of what the model does, find where, and attack through what precedes it."""
        worst_case, evaluated = self.worst_case, self.worst_case.evaluated
        if not (lines := self._lines) or self.integral is None or self.integral.holds:
            return
        self.attack_through_parts(evaluated.model)  # what the model names itself gets the credit before tracing
        self.bypass = find_bypass(evaluated, lines, self.integral, worst_case.references)
        for number, (title, surrogate) in enumerate(self.bypass.surrogates.items()):
            self.titles[surrogate] = title
            if number:
                self._attack_through_part("bypass", surrogate)
                continue
            if self.gradients is None or self.gradients.blocked:
                self.surrogates = [each for each in self.surrogates if each is not None]
            self.surrogates.append(surrogate)  # the first is of the whole model
            self.run("bypass", _MARGIN, self.apgd(), surrogate=surrogate)

    def _attack_adaptively(self) -> None:
        worst_case, suite, best = self.worst_case, self.suite, self.best_surrogate
        domain, threat = worst_case.domain, worst_case.threat
        for surrogate in self.surrogates:
            self.run("targeted", *self._targeted(self.apgd()), surrogate=surrogate)
        if worst_case.references and (worst_case.robust & ~worst_case.spared).any():
            self._match_logits(min(3, suite.rivals, worst_case.evaluated.classes - 1))
        if not isinstance(domain, MotionDomain):
            return
        smart = SMART(domain, threat=threat, steps=4 * suite.short)
        self.run("smart", "SMART within the threat", smart, surrogate=best)
        if isinstance(threat, Linf):
            ciasa = CIASA(domain, threat=threat, steps=suite.short, naturalness=0)  # a discriminator would hold it back
            self.run("ciasa", "CIASA within the threat", ciasa, surrogate=best)

    def _match_logits(self, runs: int) -> None:
        """The references are the surer half of those that the model gives each class."""
        worst_case, evaluated = self.worst_case, self.worst_case.evaluated
        assert worst_case.references is not None
        references, surrogate = worst_case.references.limit(_REFERENCES), evaluated.victim or self.best_surrogate
        answers = evaluated.answers(references, "references")
        rivals = answers.prediction[:, None] == answers.prediction
        sure = 2 * (rivals & (answers.score > answers.score[:, None])).sum(1) < rivals.sum(1)
        logits = answers.logits if surrogate is None else predict(surrogate, references, evaluated.batch_size)
        attack = LogitMatching(
            worst_case.domain,
            threat=worst_case.threat,
            steps=self.suite.short,
            restarts=runs,
            logits=logits[sure],
            classes=answers.prediction[sure],
        )
        self.run("logit-matching", "Logit matching", attack, surrogate=surrogate)

    def attack_through_parts(self, model: nn.Module) -> None:
        """Through each classifier within a model that gives gradients. The whole still gives the verdict."""
        for title, part in parts_of(model).items():
            if title not in self.titles.values() and self.worst_case.evaluated.gives_gradients(part):
                self.titles[part] = title
                self._attack_through_part("part", part)

    def _attack_through_part(self, name: str, part: nn.Module) -> None:
        self.parts.append(part)
        self.run(name, _MARGIN, self.apgd(), surrogate=part)
        if self.suite.rivals:
            self.run(name, *self._targeted(self.apgd()), surrogate=part)

    def attack_for_diagnostics(self) -> None:
        """Most of these take broken examples too, as they are compared with the first attack or give a curve."""
        worst_case = self.worst_case
        domain, threat, correct = worst_case.domain, worst_case.threat, worst_case.correct & self.checked
        if self.gradients is not None:
            chosen = (correct | worst_case.robust) & ~worst_case.spared
            self.run("ce", "APGD on the cross-entropy", replace(self.apgd(), loss="ce"), chosen)
            self.run("fgsm", "FGSM", FGSM(domain, threat=threat), correct & ~worst_case.skipped)
        if not self.surrogates:
            return
        plain = replace(effort.screening_attack(worst_case, self.suite), rivals=0) if self.drops else self.apgd()
        double = replace(plain, threat=replace(threat, eps=2 * threat.eps))
        title = f"{'PGD' if self.drops else 'APGD'} at twice the budget"
        self.run("double", title, double, correct, surrogate=self.best_surrogate)

        huge = PGD(domain, threat=self.huge, steps=self.suite.steps, stride=0.1, restarts=2)
        self.unbounded = worst_case.robust & self.checked
        for surrogate in [self.best_surrogate, *self.parts]:
            outcome = self.run("huge", "PGD with a huge budget", huge, self.unbounded, surrogate=surrogate)
            self.unbounded = self.unbounded & (outcome.accuracy >= 0.5)

        if threat.norm != "l0":
            norm = cast(Literal["linf", "l2", "l1"], threat.norm)
            steps = max(1, self.suite.short // 2) if self.drops else self.suite.short  # warm starts then refine it
            fmn = FMN(domain, norm=norm, steps=steps, rivals=self.suite.rivals or 1)
            for surrogate in self.strong_surrogates:
                title = "FMN, the nearest adversarial examples"
                self.nearest[surrogate] = self.run("fmn", title, fmn, correct, surrogate=surrogate)

    def run_custom_attacks(self, attacks: Sequence[CustomAttack]) -> list[NamedAccuracy]:
        """On every correct example, so that each attack has an accuracy of its own.

        Those that take gradients come first, and take the model's own as well as any that serve better.
        """
        correct, rows = self.worst_case.correct, dict[int, NamedAccuracy]()
        surrogates = list(dict.fromkeys([None] * (self.gradients is not None) + self.strong_surrogates))
        for number, custom in sorted(enumerate(attacks), key=lambda pair: -pair[1].attack.access):
            attack, found = custom.attack, []
            earlier = sum(other.attack.name == attack.name for other in attacks[:number])
            name = attack.name + f" ({earlier + 1})" * bool(earlier)
            for surrogate in surrogates if attack.access is Access.GRADIENTS else [None]:
                with custom.guard():
                    found.append(self.run(f"own:{name}", name, attack, correct, key=custom.key, surrogate=surrogate))
            if not found:
                log.warning("%s: %s is left out, as it needs gradients.", self.worst_case.storage.title, name)
            left = torch.stack([outcome.accuracy for outcome in found]).amin(0) if found else torch.empty(0)
            rows[number] = {"name": name, "title": name, **mean_accuracy(left)}
        return [rows[number] for number in sorted(rows)]

    def attack_without_gradients(self) -> None:
        """In a full suite on broken examples too, which gives the accuracy against an attacker of scores alone."""
        worst_case, queries = self.worst_case, self.suite.queries
        domain, threat = worst_case.domain, worst_case.threat
        chosen = self.checked & ~worst_case.skipped & (worst_case.correct if self.suite.rivals else worst_case.robust)
        kind, title = (Square, "Square") if isinstance(threat, Linf) else (RandomSampling, "Random sampling")
        self.run("gradient-free", f"{title}, {queries} queries", kind(domain, threat=threat, queries=queries), chosen)
        if not self.surrogates and isinstance(domain, MotionDomain) and worst_case.references:
            labels_only = BASAR(domain, threat=threat, queries=queries, manifold=False)
            self.run("basar", f"BASAR, {queries} queries", labels_only)
            if self.suite.rivals and (worst_case.robust & ~worst_case.spared).any():
                self._attack_through_substitute(domain, worst_case.references.limit(_REFERENCES))

    def _attack_through_substitute(self, domain: MotionDomain, references: Examples) -> None:
        updates = 10 * self.suite.short
        substitute = fit_substitute(self.worst_case.evaluated, domain, references, updates)
        self.titles[substitute] = "a substitute"
        attack = SmoothFGSM(domain, threat=self.worst_case.threat, steps=self.suite.short)
        key = {"substitute": [digest(references.ids.tolist()), updates]}
        self.run("substitute", "Smooth FGSM", attack, surrogate=substitute, key=key)

    def count_stored_results(self, stored: Sequence[ResultFolder]) -> None:
        """The worst case must not ignore an adversarial example that any other attack has found."""
        worst_case, taken = self.worst_case, {results.path for _, results in self.worst_case.folders}
        groups: dict[Access, list[tuple[str, ResultFolder]]] = {}
        for results in (results for results in stored if results.path not in taken):
            record = cast(AttackRecord, results.read_record())
            groups.setdefault(_access_of(record), []).append((f"Stored {record['attack']['name']}", results))
        for access in sorted(groups, reverse=True):
            before, seen = worst_case.robust, access.name.lower()
            for title, results in groups[access]:
                worst_case.take(title, results)
            worst_case.note("stored", f"Stored results of other attacks on {seen}", seen, int(before.sum()), before)


def _access_of(record: AttackRecord) -> Access:
    """An early record does not say. If it is of a custom attack, it is taken to have had scores, so that it can raise
    the alarm that gradients miss something."""
    if "access" in record:
        return Access[record["access"].upper()]
    return Access.SCORES if "code" in record else ATTACKS.get(record["attack"]["name"], Attack).access
