"""Running an attack into a folder of results, so that it resumes, shares its work and is never done twice."""

from contextlib import ExitStack
from typing import Any

import numpy as np
from torch import nn

from skelbbc.attacks import Attack, AttackResult, ResultFolder
from skelbbc.core import parallel
from skelbbc.core.examples import Examples
from skelbbc.core.files import locked
from skelbbc.core.progress import log
from skelbbc.evaluation.summary import summarize


def complete(
    results: ResultFolder,
    record: dict[str, Any],
    attack: Attack,
    model: nn.Module,
    examples: Examples,
    *,
    title: str,
    force: bool = False,
    **options: Any,
) -> AttackResult:
    """Attack the examples that `results` lacks, or all with `force`. Gives every result, without the adversaries.

    Within `parallel.joined`, each process takes its share.
    """

    def begin() -> np.ndarray:
        held.enter_context(locked(results.path))
        for stale in (results.record, *results.shards, *results.path.glob("checkpoint*.pt")) if force else ():
            stale.unlink(missing_ok=True)
        if not (done := np.isin(examples.ids, results.ids())).all():
            results.record.unlink(missing_ok=True)
        return done

    def finish() -> AttackResult:
        result = results.read(adversarial=False)
        results.finish(record | {"summary": summarize(result)})
        for left in results.path.glob("checkpoint*.pt"):
            left.unlink()
        return result

    with ExitStack() as held:
        if (done := parallel.lead(begin)).any():
            log.info("%s: reusing %d of %d results", title, done.sum(), len(examples))
        own = np.arange(len(examples)) % parallel.size() == parallel.rank()
        if waiting := examples.subset(np.flatnonzero(own & ~done)):
            checkpoint = results.path / f"checkpoint{parallel.rank() or ''}.pt"
            attack.stream(model, waiting, results.add, checkpoint=checkpoint, title=title, **options)
        parallel.wait()
        return parallel.lead(finish)
