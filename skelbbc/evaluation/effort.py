"""Where an evaluation saves passes: a fixed sample for what is no part of the worst case, and screening for what is.

The screening decides only which examples are dropped. All others, and a random audit of the dropped ones, meet the same
attacks as at full effort.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from skelbbc.attacks import ResultFolder
from skelbbc.attacks.screening import ScreeningPGD, progress
from skelbbc.core.examples import Examples, TensorExamples, id_keys
from skelbbc.core.generators import PerExampleGenerator
from skelbbc.core.models import predict
from skelbbc.evaluation.suites import Suite
from skelbbc.evaluation.worst_case import WorstCase

NEAR = 0.8  # an example that loses this fraction of its lead over some class is not dropped
NORMS = "linf", "l2"  # in the others, a short attack says too little of what a long one finds

_TRANSFER_STEPS = 5  # through a bare victim, whose own margin says nothing of when to stop
_SAMPLED, _AUDITED, _MOST = 0.1, 0.02, 1000  # the fractions of a large test set, and the most examples of either


class FullEffortNeeded(Exception):
    """What was saved by dropping and sampling cannot be trusted for this model. The message says why."""


def alarm(check: str) -> str:
    """An alarm, as a reason for full effort."""
    return f"the {check} check raised an alarm"


def fixed_sample(examples: Examples, least: int | None) -> Tensor:
    """Marks `least` examples or more, with the classes in the proportions of the whole. Only the ids decide which."""
    count = len(examples)
    size = count if least is None else min(count, max(least, min(int(_SAMPLED * count), _MOST)))
    if size == count:
        return torch.ones(count, dtype=torch.bool)
    order = np.lexsort((id_keys(examples.ids), examples.labels.numpy()))
    chosen = order[(2 * np.arange(size) + 1) * count // (2 * size)]
    return torch.zeros(count, dtype=torch.bool).index_fill(0, torch.from_numpy(chosen), True)


def random_audit(worst_case: WorstCase, among: Tensor, least: int) -> Tensor:
    """Marks `least` or more of the examples that `among` marks, by the evaluation's seed."""
    size = min(int(among.sum()), max(least, min(int(_AUDITED * among.sum()), _MOST)))
    lots = PerExampleGenerator.of(worst_case.examples.ids, worst_case.evaluated.seed).fold_in("audit").uniform()
    return torch.zeros_like(among).index_fill(0, lots.masked_fill(~among, -1).topk(size).indices, True)


def screening_attack(worst_case: WorstCase, suite: Suite, *, transfer: bool = False) -> ScreeningPGD:
    """With `transfer`, for a bare victim whose gradients are not known to serve."""
    longest, rivals = (_TRANSFER_STEPS, 0) if transfer else (max(1, suite.short // 2), suite.rivals)
    return ScreeningPGD(worst_case.domain, threat=worst_case.threat, longest=longest, rivals=rivals)


@dataclass(frozen=True)
class Route:
    """One source of gradients for the screening."""

    title: str
    surrogate: nn.Module | None = None
    key: dict[str, str] | None = None
    transfer: bool = False


@dataclass(frozen=True)
class Screening:
    """`dropped` and `audited` mark examples. Those in the audit are among the dropped, but are attacked in full."""

    dropped: Tensor
    audited: Tensor
    results: list[tuple[str, int, ResultFolder]]  # with their title, and the number of examples attacked

    def count(self, worst_case: WorstCase) -> None:
        """Add its adversarial examples to the worst case. That comes after the other gradient attacks, whose
        diagnostics ask which of them was the first to break an example."""
        for title, attacked, results in self.results:
            before = worst_case.robust
            worst_case.take(title, results)
            worst_case.note("screening", title, "gradients", attacked, before)

    def check(self, worst_case: WorstCase) -> None:
        if broken := int((self.dropped & ~worst_case.robust).sum()):
            raise FullEffortNeeded(f"attacks broke {broken} of the examples that the screening had dropped")


def screen(worst_case: WorstCase, suite: Suite, routes: list[Route]) -> Screening:
    """Attack briefly by each route, and drop the examples that stay far from an error on all of them."""
    far, results = ~worst_case.spared, list[tuple[str, int, ResultFolder]]()
    for route in routes:
        if not far.any():
            break
        title, rows = f"Screening PGD{route.title}", far.nonzero()[:, 0]
        folder = worst_case.store(
            title,
            screening_attack(worst_case, suite, transfer=route.transfer),
            worst_case.examples.subset(rows.numpy()),
            surrogate=route.surrogate,
            key=route.key,
            listed=route.surrogate is None and bool(far.all()),
        )
        results.append((title, int((far & worst_case.correct).sum()), folder))
        far = far & worst_case.correct & ~_near(worst_case, folder, None if route.transfer else route.surrogate)
    far = far & ~worst_case.proved  # those that are attacked at all are there to check the certificate
    return Screening(far, random_audit(worst_case, far, suite.audit), results)


def _near(worst_case: WorstCase, results: ResultFolder, surrogate: nn.Module | None) -> Tensor:
    """The examples that the attack took near an error of the model or of the surrogate, or could not judge."""
    evaluated, near = worst_case.evaluated, torch.zeros_like(worst_case.correct)
    for part in results.parts():
        rows = worst_case.rows_of(part.ids)
        clean = worst_case.examples.subset(rows.numpy())
        attacked = TensorExamples(part.adversarial, part.labels, part.ids.tolist(), clean.extras(np.arange(len(rows))))
        lost = progress(evaluated.answers(attacked, "screening").logits, worst_case.clean.logits[rows], part.labels)
        if surrogate is not None:
            after, before = (predict(surrogate, each, evaluated.batch_size) for each in (attacked, clean))
            lost = lost.maximum(progress(after, before, part.labels))
        near[rows] = (lost >= NEAR) | (lost <= 0) | part.success | part.stalled | part.non_finite
    return near
