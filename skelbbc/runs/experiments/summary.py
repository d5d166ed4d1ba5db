"""From evaluated models to the tables of a comparison. Runs that differ only in their seed share rows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from skelbbc.evaluation.comparison import paired, spread
from skelbbc.evaluation.records import InferenceCost, Metrics, Spread
from skelbbc.runs.experiments.results import (
    DivergedModel,
    ModelResult,
    distinct,
    divergences,
    epochs_of,
    grouped,
    labelled,
    setting_of,
)
from skelbbc.viz.documents import ComparisonRow, ComparisonTable, ComparisonTest, Divergence

_ALONE = "fgsm", "ce", "apgd", "gradient-free"  # the attacks that can meet every clip of the sample


@dataclass(frozen=True)
class ComparedModel(ModelResult):
    accuracy: Tensor  # each example's, in the worst case
    cost: InferenceCost


def tabulate(
    results: Sequence[ComparedModel | DivergedModel], against: str, norm: str, eps: str | None
) -> list[ComparisonTable]:
    """A table for each dataset and backbone. Each row is tested against the one named `against`."""
    return [_table(group, against, norm, eps) for group in grouped(results, lambda result: setting_of(result.run))]


def _table(results: list[ComparedModel | DivergedModel], against: str, norm: str, eps: str | None) -> ComparisonTable:
    models = [each for each in results if isinstance(each, ComparedModel)]
    baselines, rows = [model for model in models if model.name == against], []
    for named in grouped(results, lambda result: result.name):
        name, fitted = named[0].name, [each for each in named if isinstance(each, ComparedModel)]
        # Models of one name get separate rows if their settings differ between runs.
        variants = grouped(fitted, lambda model: [(each["kind"], each["settings"]) for each in model.chain]) or [[]]
        for number, variant in enumerate(map(distinct, variants), 1):
            test = None if name == against else _test(variant, baselines)
            rows.append(_row(name + f" ({number})" * (len(variants) > 1), variant, divergences(named), test))
    run, victim = models[0].run, models[0].metrics
    domain, data = run.problem.domain, run.record["data"]
    return {
        "data": data["name"],
        "synthetic": data["synthetic"],
        "classifier": Path(run.job["classifier"]).name,
        "size": run.job["size"],
        "epochs": epochs_of(run),
        "threat": labelled(domain.threat(norm, eps), domain),
        "units": domain.units,
        "noun": domain.noun,
        "protocol": {
            row["name"]: {"title": row["title"], "budget": row["budget"], "count": row["count"]}
            for row in victim["paper"]
        },
        "own": {row["name"]: row["title"] for model in models for row in model.metrics.get("own", [])},
        "count": victim["count"],
        "sample": victim["effort"]["sample"],
        "runs": list(dict.fromkeys(str(result.run.path) for result in results)),
        "rows": rows,
    }


def _row(
    name: str, models: list[ComparedModel], diverged: list[Divergence], test: ComparisonTest | None
) -> ComparisonRow:
    """`models` has one for each seed."""
    seeds = [model.metrics for model in models]
    return {
        "name": name,
        "diverged": diverged,
        "seeds": [model.seed for model in models],
        "models": [str(model.folder.path) for model in models],
        "clean_accuracy": spread([each["clean_accuracy"] for each in seeds]),
        "robust_accuracy": spread([each["robust_accuracy"] for each in seeds]),
        "robust_interval": seeds[0]["robust_interval"] if len(seeds) == 1 else None,
        "published": _spreads([{row["name"]: row["accuracy"] for row in each["paper"]} for each in seeds]),
        "published_shift": _spreads([{row["name"]: row["mean_shift"] for row in each["paper"]} for each in seeds]),
        "attacks": _spreads([_single_attacks(each) for each in seeds]),
        "own": _spreads([{row["name"]: row["accuracy"] for row in each.get("own", [])} for each in seeds]),
        "rejection": _spreads([_rejection(each) for each in seeds]),
        "training_seconds": spread([_training_seconds(model) for model in models]),
        "inference_seconds": spread([model.cost["seconds"] for model in models]),
        "inference_ratio": spread([model.cost["ratio"] for model in models]),
        "trained_at": models[0].trained_at if models else None,
        "reliable": all(each["reliable"] for each in seeds),
        "lost_classes": _lost_classes(models),
        "paired": test,
    }


def _spreads(seeds: Sequence[Mapping[str, float | None]]) -> dict[str, Spread | None]:
    """From each seed's metrics by name, to each metric over the seeds."""
    return {name: spread([each.get(name) for each in seeds]) for name in (seeds[0] if seeds else ())}


def _single_attacks(metrics: Metrics) -> dict[str, float]:
    return {row["name"]: row["alone"] for row in metrics["attacks"] if row["name"] in _ALONE and "alone" in row}


def _rejection(metrics: Metrics) -> dict[str, float | None]:
    rates: dict[str, float | None] = {}
    for key in ("robust_error", "tpr", "fpr", "auroc", "noise_rejected"):
        rates[key] = metrics["rejection"][key] if metrics["rejection"] else None
    return rates


def _training_seconds(model: ComparedModel) -> float | None:
    """With those of the defences that it goes around. None if any is unknown."""
    known = [seconds for record in model.chain if (seconds := record.get("seconds")) is not None]
    return sum(known) if len(known) == len(model.chain) else None


def _lost_classes(models: list[ComparedModel]) -> list[str]:
    """Those that the model of any seed has stopped recognising."""
    return list(dict.fromkeys(name for model in models for name in model.metrics.get("lost_classes", [])))


def _test(models: list[ComparedModel], baselines: list[ComparedModel]) -> ComparisonTest | None:
    """Each model against the baseline of its own run and seed, or failing that of its run, or of its seed."""

    def nearness(model: ComparedModel, other: ComparedModel) -> tuple[bool, bool]:
        return other.run.path == model.run.path, other.seed == model.seed

    if not models or not baselines:
        return None
    partners = [max(baselines, key=partial(nearness, model)) for model in models]
    ours, theirs = (torch.stack([model.accuracy for model in side]) for side in (models, partners))
    test = paired(ours, theirs)
    # Never answering a rare class can raise the worst case, and makes a model useless.
    return {**test, "verdict": "mixed" if test["verdict"] == "better" and _lost_classes(models) else test["verdict"]}
