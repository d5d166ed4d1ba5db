"""From per-example results to the figures of a table."""

from statistics import NormalDist
from typing import Any

from torch import Tensor

from skelbbc.attacks import AttackResult


def wilson_interval(hits: float, count: int, confidence: float = 0.95) -> tuple[float, float]:
    z = NormalDist().inv_cdf((1 + confidence) / 2)
    middle = (hits + z**2 / 2) / (count + z**2)
    half = z / (count + z**2) * (hits * (count - hits) / count + z**2 / 4) ** 0.5
    return max(0.0, middle - half), min(1.0, middle + half)


def share(values: Tensor) -> float | None:
    return float(values.double().mean()) if len(values) else None


def figure(accuracy: Tensor) -> dict[str, Any]:
    """From each example's accuracy."""
    interval = wilson_interval(float(accuracy.sum()), len(accuracy)) if len(accuracy) else None
    return {"count": len(accuracy), "accuracy": share(accuracy), "interval": interval}


def summarize(result: AttackResult) -> dict[str, Any]:
    """Accuracies are over all examples, with clean errors counted as broken.

    `fooled` counts the examples that were classified correctly until the attack reached its goal. `sizes` and
    `steps` are medians over those, `means` and `queries` their means, and all are `None` where there are none.
    """
    count, robust = len(result), int(result.robust.sum())
    fooled = result.correct & result.success
    medians = {
        name: float(values[fooled].double().quantile(0.5)) if fooled.any() else None
        for name, values in (result.sizes | {"steps": result.steps}).items()
    }
    means = {name: share(values[fooled]) for name, values in (result.sizes | {"queries": result.queries}).items()}
    return {
        "count": count,
        "clean_accuracy": int(result.correct.sum()) / count,
        "robust_accuracy": robust / count,
        "robust_interval": wilson_interval(robust, count),
        "fooled": int(fooled.sum()),
        "stalled": int((result.stalled & result.correct).sum()),
        "non_finite": int(result.non_finite.sum()),
        "steps": medians.pop("steps"),
        "queries": means.pop("queries"),
        "sizes": medians,
        "means": means,
    }
