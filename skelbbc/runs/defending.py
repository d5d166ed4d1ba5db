"""Adding a defence to a run."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from skelbbc.core import parallel
from skelbbc.core.errors import UsageError, choose
from skelbbc.core.settings import values_of
from skelbbc.datasets import Store
from skelbbc.defenses import BBC, BBCSettings
from skelbbc.runs.folder import VICTIM, Run
from skelbbc.runs.models import Fitted, add_model, clean_report, load_model, pick_device, require_gradients
from skelbbc.runs.retraining import PGD_AT, retrain

DEFENSES = {BBC.kind: BBCSettings}


def plan_defense(kind: str, recipe: str, settings: Mapping[str, object], seed: int) -> dict[str, Any]:
    resolved = choose("defence", kind, DEFENSES).recipe(recipe, **settings)
    return {"kind": kind, "parent": VICTIM, "seed": seed, "settings": values_of(resolved)}


def fit_defense(run: Run, store: Store, name: str, plan: dict[str, Any], device: str) -> None:
    folder, settings = run.model(name), BBCSettings(**plan["settings"])
    victim = load_model(run, plan["parent"], device)
    require_gradients(victim)

    def fit() -> Fitted:
        defended = BBC(victim, store.domain, settings)
        defended.fit(store.split("train"), store.split("val"), seed=plan["seed"], checkpoint=folder.checkpoint)
        return defended, defended.weights(), defended.summary

    add_model(folder, plan, store, fit, settings.batch_size)


def defend(
    kind: str = "bbc",
    *,
    run: Run | str | Path | None = None,
    name: str | None = None,
    recipe: str = "paper",
    settings: Mapping[str, object] | None = None,
    data: str | Path | None = None,
    seed: int = 0,
    device: str = "auto",
) -> dict[str, Any]:
    """Fit a defence behind the run's victim, or train `pgd-at` beside it. The same call resumes an interrupted one."""
    retrains = choose("defence", kind, dict.fromkeys(DEFENSES, False) | {PGD_AT: True})
    plan, name = {} if retrains else plan_defense(kind, recipe, settings or {}, seed), name or kind
    if name.lower() == VICTIM:
        raise UsageError(f"A defence cannot be named '{name}'.")
    run = Run.open(run)
    with parallel.joined(pick_device(device)):
        if retrains:
            retrain(run, run.shared_data(data), run.model(name), settings or {}, seed, device)
        else:
            fit_defense(run, run.shared_data(data), name, plan, device)
        return parallel.lead(lambda: clean_report(run, (VICTIM, name)))
