"""Gathering what a recommendation needs from a run: the cost of a prediction, the data's jitter, the next commands."""

import json
import platform
import shlex
from collections.abc import Mapping
from contextlib import suppress
from functools import partial

import numpy as np
import torch

from skelbbc.classifiers.custom import factory
from skelbbc.core import plugins
from skelbbc.core.errors import UsageError
from skelbbc.core.examples import Examples
from skelbbc.core.files import atomic, digest, is_writable
from skelbbc.core.models import is_randomized
from skelbbc.core.threats import Threat
from skelbbc.datasets import DataOptions, Store
from skelbbc.evaluation import Evaluation
from skelbbc.evaluation.choice import Candidate
from skelbbc.evaluation.comparison import inference_cost
from skelbbc.evaluation.jitter import jitter
from skelbbc.evaluation.recommendation import Circumstances, Commands, Recommendation, recommend
from skelbbc.evaluation.records import InferenceCost
from skelbbc.runs.deployment.preparation import keypoint_windows, preparation_for
from skelbbc.runs.models.storage import identity, load_model
from skelbbc.runs.options import JobOptions, pick_device
from skelbbc.runs.run import VICTIM, Run
from skelbbc.viz.documents import EvaluationDocument

_JITTER_CLIPS = 64
_CERTIFIED_NORMS = ("linf", "l2")


def recommendation_for(
    run: Run,
    store: Store,
    examples: Examples,
    found: Mapping[str, Evaluation],
    document: EvaluationDocument,
    threat: Threat,
    flags: Mapping[str, str | None],
    options: JobOptions,
) -> Recommendation:
    """`flags` are those of `evaluate` that gave the threat, by their names."""
    candidates = {
        name: Candidate(name, each.metrics, each.accuracy, name != VICTIM and is_randomized(load_model(run, name)))
        for name, each in found.items()
    }
    given = Circumstances(
        domain=store.domain,
        threat=threat,
        coordinates=int(np.prod(store.shape[1:])),
        commands=_commands(run, threat, flags),
        cost=partial(_cost, run, examples, options),
        device="CPU" if pick_device(options.device).type == "cpu" else "GPU",
        jitter=_jitter(run, store, examples) if run.problem.joints else None,
        is_subset=len(examples) < len(store.split(document["split"])),
        left_out=[folder.name for folder in run.all_models() if folder.finished and folder.name not in found],
        smoothing=_smoothing(document, candidates),
        doubts=_doubts(run, document),
    )
    return recommend(candidates.pop(VICTIM, None), list(candidates.values()), given)


def _cost(run: Run, examples: Examples, options: JobOptions, name: str) -> InferenceCost:
    """For one example at a time. It is kept with the model, so that a repeated evaluation gives the same document."""
    folder, device = run.model(name), str(pick_device(options.device))
    file = folder.path / "cost.json"
    key = digest([identity(run, folder), device, platform.node(), torch.get_num_threads()])
    with suppress(OSError, ValueError, KeyError, TypeError):  # it is measured again
        if not options.force and (kept := json.loads(file.read_bytes()))["key"] == key:
            return {"seconds": float(kept["seconds"]), "ratio": float(kept["ratio"])}
    victim = load_model(run, VICTIM, device)
    cost = inference_cost(victim if name == VICTIM else load_model(run, name, device), victim, examples.batch([0]))
    if is_writable(folder.path):
        with atomic(file) as written:
            written.write_text(json.dumps({"key": key, **cost}))
    return cost


def _jitter(run: Run, store: Store, examples: Examples) -> float | None:
    rows = np.flatnonzero(np.isin(store.ids, examples.limit(_JITTER_CLIPS).ids))
    shaper = preparation_for(run, DataOptions()).shaper
    times = [torch.tensor(shaper.times(int(length), shaper.frames)) for length in store.lengths[rows]]
    return jitter(store.read(rows), times)


def _smoothing(document: EvaluationDocument, candidates: Mapping[str, Candidate]) -> dict[str, str]:
    return {
        name: f"`certify` has certified {each['robust_accuracy']:.1%} of {each['count']:,} examples."
        for name, each in document.get("certificates", {}).items()
        if name in candidates and candidates[name].certified is None and each["threat"] == document["threat"]["text"]
    }


def _doubts(run: Run, document: EvaluationDocument) -> list[str]:
    victim = document["models"].get(VICTIM)
    doubts = {
        "The data are synthetic, and say nothing about real ones.": document.get("synthetic"),
        "The quick suite has few attacks; confirm with --suite standard.": document["suite"] == "quick",
        "The victim's classes seem to be in another order, which would make every figure here wrong.": (
            victim and victim["class_order"] and run.job["weights"]
        ),
    }
    return [sentence for sentence, holds in doubts.items() if holds]


def _commands(run: Run, threat: Threat, flags: Mapping[str, str | None]) -> Commands:
    kinds, victim = [folder.read()["kind"] for folder in run.all_models() if folder.finished], run.job["classifier"]
    has_code = (factory.is_custom(victim) and not factory.is_onnx(victim)) or any(
        plugins.is_custom(kind) and not factory.is_onnx(kind) for kind in kinds
    )
    changed = {name: value for name, value in flags.items() if value is not None and (name, value) != ("norm", "linf")}

    def command(*words: str) -> str:
        return shlex.join(["skelbbc", *words, "--run", str(run.path), *["--allow-code"] * has_code])

    defense = "certified-guard" if run.problem.joints and threat.norm in _CERTIFIED_NORMS else "guard"
    settings = [word for name, value in changed.items() for word in ("--set", f"{name}={value}")]
    try:
        keypoint_windows(run)
        raw = ["--input", "raw"]
    except UsageError:
        raw = []
    return Commands(
        defend=None if defense in kinds else command("defend", defense, *settings),
        evaluate=command("evaluate", *(word for name, value in changed.items() for word in (f"--{name}", str(value)))),
        export=lambda name: command("export", "--model", name, *raw, "--format", "onnx"),
    )
