"""Running an attack into a folder of results, so that it resumes, shares its work and is never done twice."""

import time
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TypeVar

import numpy as np
from torch import nn

from skelbbc.attacks import Access, Attack, AttackResult, Goal, ResultFolder
from skelbbc.attacks.engine.attack import BATCH_SIZE
from skelbbc.core import parallel
from skelbbc.core.examples import Examples
from skelbbc.core.files import locked
from skelbbc.core.freezing import fast_path_settings
from skelbbc.core.progress import log
from skelbbc.evaluation.progress import Tally
from skelbbc.evaluation.recheck import still_holds
from skelbbc.evaluation.summary import summarize

T = TypeVar("T")


def key_for(attack: Attack, key: Mapping[str, T]) -> dict[str, T]:
    """Queries of scores and labels never run in bfloat16, so that setting is no part of their key."""
    unused = attack.access is not Access.GRADIENTS and key.get("gradients") == "bfloat16"
    return {name: value for name, value in key.items() if not (unused and name == "gradients")}


def complete(
    results: ResultFolder,
    record: Mapping[str, object],
    attack: Attack,
    model: nn.Module,
    examples: Examples,
    *,
    title: str,
    force: bool = False,
    seed: int = 0,
    batch_size: int = BATCH_SIZE,
    surrogate: nn.Module | None = None,
    references: Examples | None = None,
    goal: Goal | None = None,
    tally: Tally | None = None,
) -> AttackResult:
    """Attack the examples that `results` lacks, or all with `force`. Gives every result, without its inputs.

    Stored results count only if a sample of them holds for the model as it is now. Finished ones need no writing.
    Within `parallel.joined`, each process attacks some of the examples.
    """

    def files() -> list[Path]:
        return [results.record, *results.shards, *results.path.glob("checkpoint*.pt"), *results.precision.files()]

    def begin() -> np.ndarray:
        rounded = fast_path_settings().bfloat16 is False and results.precision.used_bfloat16()
        stale = not force and (rounded or not still_holds(results, model, examples, seed, batch_size))
        if not force and not stale and results.record.exists() and (done := np.isin(examples.ids, results.ids())).all():
            return done
        held.enter_context(locked(results.path))
        if stale:
            aside = results.path.parent / "stale" / f"{results.path.name}-{time.time_ns()}"
            cause = "bfloat16 was used for" if rounded else "the model now answers otherwise than in"
            log.warning("%s: %s the stored results, which go to %s.", title, cause, aside)
            aside.mkdir(parents=True)
            for file in filter(Path.exists, files()):
                file.rename(aside / file.name)
        for file in files() if force else ():
            file.unlink(missing_ok=True)
        if not (done := np.isin(examples.ids, results.ids())).all():
            results.record.unlink(missing_ok=True)
        return done

    def finish() -> AttackResult:
        result, again = results.read(adversarial=False), results.record.exists()
        with suppress(*[OSError] * again):  # a finished attack becomes the newest, where its run can be written
            results.finish({**record, "access": attack.access.name.lower(), "summary": summarize(result)})
            for left in results.path.glob("checkpoint*.pt"):
                left.unlink()
        return result

    with ExitStack() as held:
        if (done := parallel.on_rank_zero(begin)).any():
            log.info("%s: reusing %d of %d results", title, done.sum(), len(examples))
        if tally is not None:
            tally.needed += len(examples)
            tally.reused += int(done.sum())
        assigned = np.arange(len(examples)) % parallel.size() == parallel.rank()
        if waiting := examples.subset(np.flatnonzero(assigned & ~done)):
            checkpoint = results.path / f"checkpoint{parallel.rank() or ''}.pt"
            attack.stream(
                model,
                waiting,
                results.add,
                seed=seed,
                batch_size=batch_size,
                surrogate=surrogate,
                references=references,
                goal=goal,
                checkpoint=checkpoint,
                title=title,
                precision=results.precision,
            )
        parallel.wait()
        return parallel.on_rank_zero(finish)
