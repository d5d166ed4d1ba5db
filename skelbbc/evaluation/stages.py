"""The stages of an evaluation, in their order, and the checks that decide whether its savings can be trusted."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor, nn

from skelbbc.evaluation import effort, rejection, stress
from skelbbc.evaluation.bracket import check_certificates
from skelbbc.evaluation.false_alarms import attack_each_class
from skelbbc.evaluation.masking.diagnostics import diagnose
from skelbbc.evaluation.nearest import find_nearest
from skelbbc.evaluation.records import Distal, Effort, NamedAccuracy, PublishedRow
from skelbbc.evaluation.runner import SuiteRunner
from skelbbc.evaluation.suites import CustomAttack


class Findings(NamedTuple):
    """What the stages found beside the worst case."""

    custom: list[NamedAccuracy]
    published: list[PublishedRow]
    unseen: list[stress.Unseen]
    distal: Distal | None


def run_stages(
    runner: SuiteRunner, model: nn.Module, attacks: Sequence[CustomAttack], scores: Tensor, threshold: float | None
) -> Findings:
    """Whatever any stage finds within the threat counts in the worst case. Their order decides which examples each
    attacks, and so which stored results it can reuse. The `threshold` for rejection was set on `scores`.

    Raises `FullEffortNeeded` as soon as dropping or sampling has proved unsafe, and `BrokenCertificate` as soon as
    a certificate has.
    """
    worst_case, details = runner.worst_case, runner.suite.details
    runner.screen(model)
    runner.attack_with_gradients()
    runner.attack_through_parts(model)
    if runner.screening:
        runner.screening.count(worst_case)
    check_certificates(worst_case)
    if runner.screening:
        runner.screening.check(worst_case)
    runner.attack_for_diagnostics()
    withstood = find_nearest(runner) if details else None
    custom = runner.run_custom_attacks(attacks)
    runner.attack_without_gradients()
    published = stress.published_protocol(runner)
    runner.count_stored_results(worst_case.storage.earlier)
    _check_savings(runner)

    unseen = [] if withstood is None else stress.unseen_threats(runner, withstood)
    if details:
        attack_each_class(runner)
    if threshold is not None:
        rejection.attack_the_score(runner, scores, threshold)
    distal = stress.distal_examples(runner, threshold)
    runner.count_stored_results(worst_case.storage.evaluated)  # last, so that a repeated call finds the same
    _check_savings(runner)
    return Findings(custom, published, unseen, distal)


def _check_savings(runner: SuiteRunner) -> None:
    check_certificates(runner.worst_case)
    if not runner.drops and runner.checked.all():
        return
    if runner.screening:
        runner.screening.check(runner.worst_case)
    if runner.full_effort:
        return
    if alarms := [row["title"] for row in diagnose(runner)["diagnostics"] if row["status"] == "alarm"]:
        raise effort.FullEffortNeeded(effort.alarm(alarms[0].lower()))
    if not runner.checked.all() and runner.worst_case.broken_by("gradient-free"):
        raise effort.FullEffortNeeded("an attack without gradients broke an example of the sample that gradients left")


def effort_of(runner: SuiteRunner) -> Effort:
    screening = runner.screening
    return {
        "passes": runner.worst_case.passes,
        "sample": int(runner.worst_case.sample.sum()),
        "checked": int(runner.checked.sum()),
        "dropped": int(screening.dropped.sum()) if screening else 0,
        "audited": int(screening.audited.sum()) if screening else 0,
        "full_effort": runner.full_effort,
    }
