"""Making a run: its victim, then the defence behind it."""

import platform
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

import skelbbc
from skelbbc import classifiers
from skelbbc.core.errors import DataError, UsageError, choose
from skelbbc.core.progress import log
from skelbbc.core.settings import changed, setting_types, values_of
from skelbbc.core.weights import fingerprint
from skelbbc.datasets import DataOptions, Store, data_home, open_data
from skelbbc.runs.defending import DEFENSES, fit_defense, plan_defense
from skelbbc.runs.folder import VICTIM, Run, list_runs
from skelbbc.runs.models import Fitted, add_model, clean_report, pick_device
from skelbbc.training import TrainingSettings, train_classifier
from skelbbc.training.loop import Diverged, seeded


def train(
    data: str | Path,
    *,
    classifier: str = "stgcn",
    size: str | None = None,
    weights: str | Path | None = None,
    defense: str = "bbc",
    recipe: str = "paper",
    settings: Mapping[str, object] | None = None,
    run: str | Path | None = None,
    seed: int = 0,
    device: str = "auto",
    data_options: DataOptions | None = None,
    strict: bool = False,
) -> dict[str, Any]:
    """Train a victim, or take its `weights`, and fit `defense` behind it. The same call resumes an unfinished run.

    Each of `settings` goes to the victim's training or to the defence, whichever has it, or to both. `data_options`
    and `strict` are for raw data.
    """
    choose("classifier", classifier, classifiers.CLASSIFIERS)
    on_gpu = pick_device(device).type == "cuda"
    training, plan = _divide(settings or {}, defense, recipe, seed)
    store = open_data(data, data_options, strict=strict)
    for split in ("test",) if weights and plan is None else ("train", "test"):
        if not store.split(split):
            raise DataError(f"{data}: none of these clips belongs to the {split} split. Add more subjects.")
    if len(store.description.classes) < 2:
        raise DataError(f"{data}: has only the class '{store.description.classes[0]}'. A classifier needs two.")
    source = None
    if weights is not None:
        victim, size = _load_victim(Path(weights), classifier, size, store)
        source = {"file": str(Path(weights).absolute()), "fingerprint": fingerprint(victim.state_dict())}
    size = size or ("full" if on_gpu or store.description.name in ("ntu60", "ntu120") else "small")
    choose("size", size, dict.fromkeys(classifiers.SIZES))
    job = {
        "classifier": classifier,
        "size": size,
        "seed": seed,
        "weights": source,
        "training": training,
        "defense": plan,
    }
    return _carry_out(_find_or_create(run, job, data, data_options or DataOptions(), store), store, device)


def resume(
    run: Run | str | Path | None = None, *, data: str | Path | None = None, device: str = "auto"
) -> dict[str, Any]:
    """Finish a run with the settings that it was started with."""
    run = Run.open(run)
    return _carry_out(run, run.data(data), device)


def _divide(
    settings: Mapping[str, object], defense: str, recipe: str, seed: int
) -> tuple[dict[str, Any], dict[str, Any] | None]:
    kind = choose("defence", defense, {**DEFENSES, "none": None})
    for_victim, for_defense = setting_types(TrainingSettings), setting_types(kind) if kind else {}
    for name in settings:
        choose("setting", name, for_victim | for_defense)
    training = changed(TrainingSettings(), {name: value for name, value in settings.items() if name in for_victim})
    rest = {name: value for name, value in settings.items() if name in for_defense}
    return values_of(training), plan_defense(defense, recipe, rest, seed) if kind else None


def _load_victim(path: Path, classifier: str, size: str | None, store: Store) -> tuple[torch.nn.Module, str]:
    classes = len(store.description.classes)
    return classifiers.load(path, classifier, store.domain.skeleton, classes, axes=store.shape[-1], size=size)


def _find_or_create(
    path: str | Path | None, job: dict[str, Any], source: str | Path, options: DataOptions, store: Store
) -> Run:
    def same(run: Run) -> bool:
        return bool(run.job == job and run.record["data"]["fingerprint"] == store.fingerprint)

    if path is not None and (Path(path) / "run.json").exists():
        if not same(run := Run.open(path)):
            raise UsageError(
                f"{path}: this run has other settings or data. Name a new folder, or finish this run as it was "
                f"started with `skelbbc train --run {path}`."
            )
        return run
    if path is None and (stopped := [run for run in list_runs() if same(run) and run.status == "unfinished"]):
        log.info("Resuming the unfinished run %s, which has the same settings.", stopped[-1].path)
        return stopped[-1]
    is_name = source == "synthetic" or store.path == (data_home() / f"{source}.h5").absolute()
    about = store.description
    data = {
        "name": about.name,
        "synthetic": about.synthetic,
        "source": str(source if is_name else Path(source).expanduser().absolute()),
        "options": options.given,
        "store": str(store.path),
        "fingerprint": store.fingerprint,
        "steps": list(about.steps),
        "shape": store.shape,
        "classes": list(about.classes),
        "domain": store.domain.describe(),
    }
    versions = {"skelbbc": skelbbc.__version__, "torch": str(torch.__version__), "python": platform.python_version()}
    return Run.open(
        Run.create(None if path is None else Path(path), {"job": job, "data": data, "versions": versions}).path
    )


def _carry_out(run: Run, store: Store, device: str) -> dict[str, Any]:
    job, counts = run.job, (len(store.split(name)) for name in ("train", "val", "test"))
    log.info("Data: %s, %d train, %d val and %d test clips", store.description.name, *counts)
    log.info("Classifier: %s, size %s, on %s", job["classifier"], job["size"], pick_device(device))
    if not run.model(VICTIM).finished:
        _add_victim(run, store, device)
    if job["defense"] and not run.model(job["defense"]["kind"]).finished:
        fit_defense(run, store, job["defense"]["kind"], job["defense"], device)
    return clean_report(run)


def _add_victim(run: Run, store: Store, device: str) -> None:
    job, folder, classes = run.job, run.model(VICTIM), len(store.description.classes)
    settings = TrainingSettings(**job["training"])

    def fit() -> Fitted:
        if job["weights"]:
            model, _ = _load_victim(Path(job["weights"]["file"]), job["classifier"], job["size"], store)
            return model.to(pick_device(device)), model.state_dict(), {}
        with seeded(torch.device("cpu"), job["seed"], 0):
            model = classifiers.create(
                job["classifier"], store.domain.skeleton, classes, axes=store.shape[-1], size=job["size"]
            )
        model.to(pick_device(device))
        parts = store.split("train"), store.split("val")
        outcome = train_classifier(
            model, store.domain, *parts, settings, seed=job["seed"], checkpoint=folder.checkpoint
        )
        return model, model.state_dict(), {"steps": outcome.steps, "selected_step": outcome.selected_step}

    plan = {"kind": job["classifier"], "parent": None, "seed": job["seed"], "settings": {"size": job["size"]}}
    try:
        add_model(folder, plan, store, fit, settings.batch_size)
    except Diverged:
        if [entry.name for entry in run.path.iterdir()] == ["run.json"]:
            shutil.rmtree(run.path)
        raise
    reached = folder.read()["metrics"]["test"]["clean_accuracy"]
    if reached < min(2 / classes, 0.6):
        cause = (
            "Were the weights trained on data prepared in another way?" if job["weights"] else "Train it for longer."
        )
        log.warning(
            "The victim is right on only %.1f%% of the test clips, which is near chance. %s", 100 * reached, cause
        )
