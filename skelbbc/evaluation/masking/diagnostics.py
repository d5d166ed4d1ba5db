"""The known ways in which attacks fail on a model that is not robust, each with a verdict in plain words."""

from collections.abc import Callable
from dataclasses import dataclass

from scipy.stats import binom

from skelbbc.evaluation.masking.path_integral import MISSED
from skelbbc.evaluation.records import Diagnosis, Diagnostic, Status
from skelbbc.evaluation.runner import SuiteRunner, broken_late, notable

_NO_GRADIENTS = "Not checked: the model gives no gradients."
_CUTS = 4  # that an alarm names


@dataclass(frozen=True)
class Finding:
    status: Status
    verdict: str
    evidence: str = ""
    unresolved: bool = False  # no attack got around it


def _found(alarm: bool, evidence: str, fine: str, problem: str, unresolved: bool = False) -> Finding:
    return Finding("alarm" if alarm else "ok", problem if alarm else fine, evidence, alarm and unresolved)


def _only(runner: SuiteRunner, first: str, second: str) -> int:
    """The checked examples that the first attack broke and the second did not."""
    broken = [runner.outcomes[name].accuracy[runner.checked] < 0.5 for name in (first, second)]
    return int((broken[0] & ~broken[1]).sum())


def _dead_gradients(runner: SuiteRunner) -> Finding:
    found, bypassed = runner.gradients, runner.bypass.complete
    through = bypassed or runner.worst_case.evaluated.victim is not None or runner.named_parts_help()
    remedy = (
        f"Gradients were taken {'around the cut' if bypassed else 'through the bare victim or its parts'} instead."
        if through
        else "No attack got around that, so the worst case is probably too high. Give the model's differentiable part."
    )
    if found is None:
        return _found(
            True, "Its output is detached from its input.", "", f"There are no gradients. {remedy}", not through
        )
    evidence = (
        f"Of {found.count} correct examples, the cross-entropy is zero on {found.zero_loss}. Its gradient is zero or "
        f"not finite on {found.dead_ce}, and the margin's on {found.dead_margin}."
    )
    if found.blocked:
        problem = f"Gradients are blocked, as rounding or a broken backward pass does. Trust no direct attack. {remedy}"
        return _found(True, evidence, "", problem, not through)
    worst_case = runner.worst_case
    if notable(blind := int((runner.outcomes["apgd"].blind & worst_case.robust).sum()), len(worst_case.examples), 0.02):
        evidence += f" APGD met such a gradient on {blind} examples that count as robust."
        return _found(True, evidence, "", f"Some examples were not really attacked. {remedy}", not through)
    problem = "Large logits saturate the cross-entropy. Trust no attack that uses it; the worst case uses the margin."
    return _found(found.saturated, evidence, "Gradients flow.", problem)


def _path_integral(runner: SuiteRunner) -> Finding:
    found, bypass = runner.integral, runner.bypass
    if found is None:
        one_class = "Not checked: the model gives all these examples one class."
        return Finding("skipped", _NO_GRADIENTS if runner.gradients is None else one_class)
    evidence = (
        f"On {found.unexplained} of {len(found.missed)} lines between classes, the integral of the gradient misses "
        f"over {MISSED:.0%} of the change in the logits; in the median it misses {found.missed.median():.1%}."
    )
    shown = ", ".join(bypass.cuts[:_CUTS]) + " and elsewhere" * (len(bypass.cuts) > _CUTS)
    where = f"The graph is cut by {shown}." if shown else "No cut was found in its Python code."
    through_parts = runner.named_parts_help()
    if bypass.complete:
        remedy = "Attacks went through what precedes the cut, and they count."
    elif through_parts:
        remedy = "Attacks went through the parts that the model names, and they count."
    else:
        remedy = "No attack is known to have got around that. Let the model's parts() name the hidden branch."
    problem = f"The gradients tell only part of the story. Trust no direct attack. {where} {remedy}"
    fine = "The gradients account for the change in the logits."
    return _found(not found.holds, evidence, fine, problem, not (bypass.complete or through_parts))


def _loss_gap(runner: SuiteRunner) -> Finding:
    if "ce" not in runner.outcomes:
        return Finding("skipped", _NO_GRADIENTS)
    margin, ce = _only(runner, "apgd", "ce"), _only(runner, "ce", "apgd")
    chance = float(binom.sf(margin - 1, margin + ce, 0.5))
    return _found(
        chance < 0.01,
        f"Only the margin broke {margin} examples, and only the cross-entropy {ce} (sign test, p = {chance:.2g}).",
        "The margin loss does no better than the cross-entropy.",
        "Attacks on the cross-entropy, as most papers use, overstate this model. The worst case uses both losses.",
    )


def _transfer(runner: SuiteRunner) -> Finding:
    if (broken := runner.worst_case.broken_by("transfer")) is None:
        return Finding("skipped", "Not checked: there is no bare victim apart from this model.")
    return _found(
        notable(broken, len(runner.worst_case.examples)),
        f"Gradients of the bare victim broke {broken} examples that the direct attack left.",
        "The bare victim's gradients add little to the model's own.",
        "The model's own gradients mislead. Trust no direct attack; the worst case counts those through the victim.",
        unresolved=runner.worst_case.evaluated.victim is None,
    )


def _parts(runner: SuiteRunner) -> Finding:
    if (broken := runner.worst_case.broken_by("part")) is None:
        return Finding("skipped", "Not checked: the model declares no parts.")
    return _found(
        notable(broken, len(runner.worst_case.examples)),
        f"Gradients of its parts broke {broken} examples that the other gradient attacks left.",
        "Attacks on its parts add little to those on the whole.",
        "The whole model's gradients hide a weak part. Trust no direct attack; the worst case counts those on parts.",
    )


def _gradient_free(runner: SuiteRunner) -> Finding:
    if not runner.surrogates:
        return Finding("skipped", _NO_GRADIENTS)
    broken = runner.worst_case.broken_without_gradients()
    return _found(
        notable(broken, len(runner.worst_case.examples), 0.02),
        f"Attacks without gradients broke {broken} examples that those with gradients left.",
        "Scores alone find little that gradients miss.",
        "An attack without gradients beat those with them. Its results count, but more queries would find more.",
        unresolved=True,
    )


def _one_step(runner: SuiteRunner) -> Finding:
    if "fgsm" not in runner.outcomes:
        return Finding("skipped", _NO_GRADIENTS)
    one, many = _only(runner, "fgsm", "apgd"), _only(runner, "apgd", "fgsm")
    return _found(
        notable(one - many, int(runner.checked.sum()), 0.02),
        f"Only FGSM broke {one} examples, and only APGD {many}.",
        "One step does not beat many.",
        "One step beats many, so the gradients are noise at a small scale. FGSM's results count in the worst case.",
        unresolved=runner.surrogates[-1:] == [None] and not runner.named_parts_help(),
    )


def _unbounded(runner: SuiteRunner) -> Finding:
    if runner.unbounded is None:
        return Finding("skipped", _NO_GRADIENTS)
    worst_case = runner.worst_case
    budget, count = worst_case.domain.format_threat(runner.huge), int(runner.checked.sum())
    left = int((runner.unbounded & worst_case.robust & (worst_case.accuracy >= 0.5)).sum())
    return _found(
        left > 0.01 * count,
        f"At {budget}, {left} of {count} examples are robust.",
        "A huge budget breaks the model, as it must.",
        "Even a huge budget fails: the attack is not working, or the model ignores its input.",
        unresolved=True,
    )


def _monotonic(runner: SuiteRunner) -> Finding:
    if not {"double", "apgd"} <= runner.outcomes.keys():
        return Finding("skipped", _NO_GRADIENTS)
    at, twice = (runner.outcomes[name].accuracy[runner.checked] for name in ("apgd", "double"))
    return _found(
        notable(float((twice - at).sum()), len(at)),
        f"APGD leaves {at.mean():.1%} at the budget, and {twice.mean():.1%} at twice that.",
        "Accuracy does not rise with the budget.",
        "Accuracy rises with the budget, so the attack gets lost. Its accuracies at any budget may be too high.",
        unresolved=True,
    )


def _converged(runner: SuiteRunner) -> Finding:
    if "apgd" not in runner.outcomes:
        return Finding("skipped", _NO_GRADIENTS)
    steps, longer = runner.suite.steps, runner.outcomes.get("longer")
    evidence = f"The last quarter of {steps} steps broke {broken_late(runner.outcomes['apgd'], steps)} examples."
    again = 0 if longer is None else broken_late(longer, 4 * steps)
    return _found(
        longer is not None,
        evidence + f" That of {4 * steps} steps broke {again}." * (longer is not None),
        "The attack had converged.",
        "The attack was still gaining when it stopped, so it was run again with four times the steps.",
        unresolved=notable(again, len(runner.worst_case.examples)),
    )


def _randomness(runner: SuiteRunner) -> Finding:
    evaluated = runner.worst_case.evaluated
    remedy = f"Gradients were averaged over {runner.eot} draws, and accuracies are means over fresh draws."
    return _found(
        evaluated.hidden_noise,
        f"Two calls on the same input differ by up to {evaluated.difference:.2g} in a logit."
        * (not evaluated.declared),
        f"The model is randomised, and says so. {remedy}" if evaluated.declared else "The model is deterministic.",
        f"The model is randomised without saying so. Trust no attack on single draws. {remedy}",
    )


def _output(runner: SuiteRunner) -> Finding:
    squashed = runner.worst_case.evaluated.probabilities
    return _found(
        squashed,
        "Its outputs are never negative and add up to 1." if squashed else "Its outputs are not a distribution.",
        "The model gives logits.",
        "The model gives probabilities, which flatten every loss. All metrics here are for their logarithm.",
    )


CHECKS: dict[str, Callable[[SuiteRunner], Finding]] = {
    "dead-gradients": _dead_gradients,
    "path-integral": _path_integral,
    "loss-gap": _loss_gap,
    "transfer": _transfer,
    "parts": _parts,
    "gradient-free": _gradient_free,
    "one-step": _one_step,
    "unbounded": _unbounded,
    "monotonic": _monotonic,
    "converged": _converged,
    "randomness": _randomness,
    "output": _output,
}


def diagnose(runner: SuiteRunner) -> Diagnosis:
    """The robust accuracy is `reliable` unless an alarm is unresolved and some examples count as robust unproved."""
    findings = {name: check(runner) for name, check in CHECKS.items()}
    rows: list[Diagnostic] = [
        {
            "check": name,
            "title": name.capitalize() if name == "gradient-free" else name.replace("-", " ").capitalize(),
            "status": finding.status,
            "verdict": finding.verdict,
            "evidence": finding.evidence,
        }
        for name, finding in findings.items()
    ]
    unresolved = any(finding.unresolved for finding in findings.values())
    unproved = runner.worst_case.robust & ~runner.worst_case.proved
    return {"diagnostics": rows, "reliable": not (unresolved and bool(unproved.any()))}
