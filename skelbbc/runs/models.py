"""Putting models into a run, and getting them out."""

import shutil
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import nn

from skelbbc.classifiers.own import factory
from skelbbc.classifiers.own.black_boxes import NO_GRADIENT, BlackBox
from skelbbc.core import parallel
from skelbbc.core.errors import DataError, UsageError, reason
from skelbbc.core.examples import Examples
from skelbbc.core.files import locked
from skelbbc.core.models import accuracies
from skelbbc.core.progress import log
from skelbbc.core.weights import Weights, fingerprint, read_weights, write_weights
from skelbbc.datasets import Store
from skelbbc.defenses import BBC, BBCSettings
from skelbbc.runs import victims
from skelbbc.runs.folder import VICTIM, ModelFolder, Run
from skelbbc.training.loop import Diverged

Fitted = tuple[nn.Module, Weights, dict[str, Any]]  # a model, the weights to keep, and notes on its training


def pick_device(name: str = "auto") -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name)
    except RuntimeError:
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise UsageError(f"Unknown device '{name}'. Use auto, cpu, cuda or cuda:N.")
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise UsageError(f"There is no device '{name}': torch sees {torch.cuda.device_count()} GPUs. Use --device cpu.")
    return device


def add_model(
    folder: ModelFolder,
    plan: dict[str, Any],
    store: Store,
    fit: Callable[[], Fitted],
    batch_size: int,
    notes: dict[str, Any] | None = None,
) -> None:
    """Fit, measure and store the model that `plan` describes, unless that has been done. Safe to kill and repeat.

    Of several processes, all fit and the first writes. `notes` go into the weights' file.
    """
    record = {**plan, "threshold": None, "finished": None}

    def begin() -> bool:
        held.enter_context(locked(folder.path))
        if folder.record_file.exists():
            if any(folder.read().get(key) != value for key, value in plan.items()):
                raise UsageError(
                    f"{folder.path}: the run has a model of this name with other settings. Give this one a --name."
                )
            if folder.finished:
                log.info("%s is already fitted with these settings.", folder.path)
                return False
        folder.write(record)
        return True

    def finish() -> None:
        metrics = {name: _metrics(model, store.split(name), batch_size) for name in ("val", "test")}
        write_weights(folder.weights, weights, notes)
        done = {"weights": fingerprint(weights), "training": training, "metrics": metrics, "finished": time.time()}
        folder.write(record | done)
        folder.checkpoint.unlink(missing_ok=True)

    with ExitStack() as held:
        if not parallel.lead(begin):
            return
        try:
            model, weights, training = fit()
        except Diverged:
            parallel.lead(lambda: shutil.rmtree(folder.path, ignore_errors=True))
            raise
        parallel.lead(finish)


def _metrics(model: nn.Module, examples: Examples, batch_size: int) -> dict[str, Any]:
    found = accuracies(model, examples, batch_size) if examples else {}
    return {"count": len(examples), "clean_accuracy": found.get("accuracy"), "balanced_accuracy": found.get("balanced")}


def load_model(run: Run | str | Path | None = None, name: str = VICTIM, device: str = "cpu") -> nn.Module:
    """A model of a run, in eval mode. Its dataset is not needed."""
    run = Run.open(run)
    (folder,) = run.models((name,))
    record, problem, weights = folder.read(), run.problem, Weights()
    if record["weights"] != fingerprint(weights):  # a black box has none
        weights = read_weights(folder.weights, as_saved=True)
    if fingerprint(weights) != record["weights"]:
        raise DataError(f"{folder.weights}: these are not the weights that were stored here; the file has changed.")
    model: nn.Module
    if record["parent"] is None:
        model, _ = victims.build(run.classifier, record["settings"], problem, [folder.weights] * bool(weights))
        victims.check_signature(
            run.classifier, model.to(pick_device(device)), problem, record["training"].get("signature")
        )
    elif record["kind"] == BBC.kind:
        try:
            settings = BBCSettings(**record["settings"])
        except TypeError as error:
            raise DataError(f"{folder.record_file}: cannot use these settings ({reason(error)}).") from None
        model = BBC(load_model(run, record["parent"], device), problem.domain, settings).load_weights(weights)
    else:
        raise DataError(f"{folder.record_file}: this skelbbc knows no defence '{record['kind']}'. Upgrade skelbbc.")
    return model.to(pick_device(device))


def require_gradients(model: nn.Module) -> None:
    if any(isinstance(part, BlackBox) for part in model.modules()):
        raise UsageError(NO_GRADIENT)


def identity(run: Run, folder: ModelFolder) -> list[dict[str, Any]]:
    """All that decides a loaded model's outputs: its weights, settings and a user's code, and its ancestors'."""
    record = folder.read()
    found = {key: record[key] for key in ("kind", "settings", "weights")}
    if record["parent"]:
        return [*identity(run, run.model(record["parent"])), found]
    return [found | ({"code": factory.source_hash(run.classifier)} if factory.is_own(run.classifier) else {})]


def report(run: Run, models: dict[str, dict[str, Any]], **more: Any) -> dict[str, Any]:
    """The document that a workflow returns, and that `--json` prints."""
    data = run.record["data"]
    return {"run": str(run.path), "data": data["name"], "synthetic": data["synthetic"], **more, "models": models}


def clean_report(run: Run, names: tuple[str, ...] = ()) -> dict[str, Any]:
    metrics = {model.name: model.read()["metrics"] for model in run.models(names)}
    return report(run, {name: found["test"] | {"val": found["val"]} for name, found in metrics.items()}, split="test")
