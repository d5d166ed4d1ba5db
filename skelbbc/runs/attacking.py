"""Attacking the models of a run, and keeping the results."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from skelbbc.attacks import SMART, Access, Attack, ResultFolder
from skelbbc.attacks.engine import BATCH_SIZE
from skelbbc.core.errors import DataError, UsageError, choose
from skelbbc.core.examples import Examples
from skelbbc.core.files import digest, locked
from skelbbc.core.models import fast_path_settings
from skelbbc.core.progress import log
from skelbbc.core.threats import THREATS
from skelbbc.evaluation import summarize
from skelbbc.runs.folder import Run
from skelbbc.runs.models import identity, load_model, pick_device, report, require_gradients

ATTACKS = {SMART.name: SMART}


def attack(
    name: str = "smart",
    *,
    run: Run | str | Path | None = None,
    models: tuple[str, ...] = (),
    recipe: str = "default",
    settings: Mapping[str, object] | None = None,
    eps: str | None = None,
    norm: str = "linf",
    on: str = "test",
    limit: int | None = None,
    data: str | Path | None = None,
    seed: int = 0,
    batch_size: int = BATCH_SIZE,
    device: str = "auto",
) -> dict[str, Any]:
    """Attack the named models, or all. Stored results are reused, so the same call resumes an interrupted one.

    The setting `target` may be a class's name.
    """
    kind, run = choose("attack", name, ATTACKS), Run.open(run)
    pick_device(device)
    folders, store, changes = run.models(models), run.data(data), dict(settings or {})
    classes = store.description.classes
    if isinstance(target := changes.get("target"), str) and (target in classes or not target.isdecimal()):
        changes["target"] = choose("class", target, {name: number for number, name in enumerate(classes)})
    chosen = kind.recipe(recipe, store.domain, **changes)
    if eps is not None:
        chosen = replace(chosen, threat=choose("norm", norm, THREATS)(store.domain.parse_size(eps)))
    chosen.goal.check(len(classes))
    if limit is not None and limit < 1:
        raise UsageError(f"The limit must be 1 or more, not {limit}.")
    if not (examples := store.split(on).limit(limit)):
        raise DataError(f"{run.path}: its data has no {on} clips.")

    job = {"attack": chosen.describe(), "seed": seed, "split": on}
    if not (path := fast_path_settings()).enabled or path.bfloat16:
        job["gradients"] = "bfloat16" if path.enabled else "plain"
    rows = {}
    for folder in folders:
        model = load_model(run, folder.name, device)
        if chosen.access is Access.GRADIENTS:
            require_gradients(model)
        key = job | {"model": identity(run, folder), "clips": [store.fingerprint, digest(examples.ids.tolist())]}
        results = ResultFolder.keyed(folder.attacks_folder, chosen.name, key)
        with locked(results.path):
            _complete(results, chosen, model, folder.name, examples, seed=seed, batch_size=batch_size)
            summary = summarize(results.read(adversarial=False))
            results.finish(key | {"summary": summary})
        rows[folder.name] = summary | {"results": str(results.path)}
    return report(run, rows, **job, units=store.domain.units)


def _complete(
    results: ResultFolder, chosen: Attack, model: nn.Module, name: str, examples: Examples, **options: Any
) -> None:
    waiting = examples.subset(np.flatnonzero(~np.isin(examples.ids, results.ids())))
    title = f"{chosen.name.upper()} on {name}"
    if len(waiting) < len(examples):
        log.info("%s: reusing %d of %d results", title, len(examples) - len(waiting), len(examples))
    if waiting:
        chosen.stream(model, waiting, results.add, checkpoint=results.path / "checkpoint.pt", title=title, **options)
