"""Evaluations in a few plain sentences, and against what a user requires of them."""

import re
from collections.abc import Mapping, Sequence

from torch import Tensor

from skelbbc.core.errors import UsageError, choose
from skelbbc.evaluation.comparison import LEVEL, sign_test
from skelbbc.evaluation.evaluation import Evaluation
from skelbbc.evaluation.records import GateResult, Metrics

Gate = tuple[str | None, float]  # a class, or None for all, and the least worst-case accuracy


def sentences(evaluations: Mapping[str, Evaluation], threat: str, baseline: str) -> list[str]:
    lines = []
    for name, evaluation in evaluations.items():
        found = evaluation.metrics
        low, high = found["robust_interval"]
        line = (
            f"{name} keeps {'at most ' * (not found['reliable'])}{found['robust_accuracy']:.1%} at {threat} "
            f"({low:.1%} to {high:.1%}, on {found['count']} examples), against {found['clean_accuracy']:.1%} clean."
        )
        if "certified_accuracy" in found:
            line += f" No attack can take it below the certified {found['certified_accuracy']:.1%}."
        if name != baseline and baseline in evaluations and found["reliable"]:
            line += f" That is {_compared(evaluation.accuracy, evaluations[baseline].accuracy)} the {baseline}."
        if alarms := [row["title"].lower() for row in found["diagnostics"] if row["status"] == "alarm"]:
            line += f" Weaker attacks would overstate it (alarms: {', '.join(alarms)})."
        lost = [row["class"] for row in found["per_class"] if row["count"] >= 5 and row["robust_recall"] == 0]
        if lost and found["robust_accuracy"] > 0.5:
            line += f" No example is robust in: {', '.join(lost[:5])}{' and others' * (len(lost) > 5)}."
        if gone := found.get("lost_classes"):
            line += (
                f" It has lost {', '.join(gone)}: even on clean examples it misses most of those that the {baseline} "
                "recognises, so its accuracy and its RErr flatter it."
            )
        lines.append(line)
    return lines


def _compared(accuracy: Tensor, baseline: Tensor) -> str:
    """By a sign test on the examples that are robust for only one of the two."""
    signs = (accuracy - baseline).round()
    if sign_test(signs) >= LEVEL:
        return "not measurably different from"
    return f"{100 * abs(float((accuracy - baseline).mean())):.1f} points {'above' if signs.sum() > 0 else 'below'}"


def parse_gate(text: str | float, classes: Sequence[str]) -> Gate:
    """`0.8`, `80%`, `80` or `fall=90%`."""
    name, named, number = str(text).rpartition("=")
    match = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*(%?)\s*", number)
    if not match or float(match[1]) > 100:
        raise UsageError(f"Cannot read the requirement '{text}'. Write a fraction such as 0.8 or 80%, or CLASS=80%.")
    least = float(match[1]) / (100 if match[2] or float(match[1]) > 1 else 1)
    return choose("class", name, {each: each for each in classes}) if named else None, least


def check_gates(gates: Sequence[Gate], models: Mapping[str, Metrics]) -> list[GateResult]:
    """An unreliable accuracy passes no gate above what is certified, and a class without examples none above 0."""
    rows: list[GateResult] = []
    for model, metrics in models.items():
        recalls = {row["class"]: row["robust_recall"] for row in metrics["per_class"]}
        proved: dict[str | None, float | None] = {None: metrics.get("certified_accuracy")}
        proved |= {row["class"]: row.get("certified_recall") for row in metrics["per_class"]}
        for name, least in gates:
            found = metrics["robust_accuracy"] if name is None else recalls[name]
            trusted = found if metrics["reliable"] else proved.get(name)
            passed = not least or (trusted is not None and trusted >= least - 1e-12)
            rows.append({"model": model, "class": name, "required": least, "found": found, "passed": passed})
    return rows
