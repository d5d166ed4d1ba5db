"""Where the report's lines and ticks go, in per cent of the plot's width and height."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from skelbbc.evaluation.records import Curve
from skelbbc.viz.documents import CertificateDocument, EvaluationDocument, ModelCertificates
from skelbbc.viz.drawing.ticks import powers_of_ten, round_step, whole_ticks
from skelbbc.viz.tables.phrases import percent
from skelbbc.viz.tables.words import Unit, display_unit, radius_unit

Ticks = list[tuple[float, str]]

_RAISED = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")
_NORMS = {"linf": "L∞", "l2": "L2", "l1": "L1", "l0": "L0"}


@dataclass(frozen=True)
class Plot:
    title: str
    x_label: str
    x_ticks: Ticks  # from the left
    y_ticks: Ticks  # from the top
    lines: dict[str, str]  # an SVG path for each model
    description: str  # for screen readers
    mark: tuple[float, str] | None = None


@dataclass(frozen=True)
class _Axis:
    """From 0 to just past `end`. With a `knee` it is linear up to there, and logarithmic beyond."""

    end: float
    knee: float | None = None

    def place(self, value: float) -> float:
        return round(97 * self._warp(value) / self._warp(self.end), 2)

    def ticks(self) -> Ticks:
        if self.knee is None:
            step = round_step(self.end)
            values = [step * number for number in range(int(self.end / step + 1e-6) + 1)]
        else:
            values = [0, *powers_of_ten(self.knee, self.end)]
        return [(self.place(value), f"{value:,.10g}") for value in values]

    def _warp(self, value: float) -> float:
        if self.knee is None:
            return value
        return value / self.knee if value < self.knee else 1 + math.log10(value / self.knee)


def curves(document: EvaluationDocument) -> list[Plot]:
    """Accuracy against budget, iterations and queries, for those that some model has."""
    threat, found = document["threat"], {name: model["curves"] for name, model in document["models"].items()}
    unit = Unit("count", 1.0, "") if threat["norm"] == "l0" else display_unit(document.get("units"))
    label = unit.label(f"{_NORMS.get(threat['norm'], threat['norm'])} budget")
    budgets = {name: each.get("budget") for name, each in found.items()}
    iterations = {name: each.get("iterations") for name, each in found.items()}
    queries = {name: each.get("queries") for name, each in found.items()}
    plots = [
        _curve(budgets, "Accuracy by budget", label, unit.factor, (unit.factor * threat["eps"], threat["text"])),
        _curve(iterations, "Accuracy by iterations", "Gradient steps"),
        _curve(queries, "Accuracy by queries", "Queries"),
    ]
    return [plot for plot in plots if plot]


def certified_accuracy(document: CertificateDocument) -> list[Plot]:
    """Certified accuracy against the radius, for each way in which radii are measured, and against each guard's τ."""
    by_norm: dict[str | None, dict[str, Curve]] = {}
    for name, model in document["models"].items():
        by_norm.setdefault(model["proof"]["norm"] if "proof" in model else None, {})[name] = model["curve"]
    measure, unit = radius_unit(document.get("units"))
    labels = {norm: f"{_NORMS.get(norm, norm)} radius" if norm else f"Radius, as an {measure}" for norm in by_norm}
    plots = [
        _curve(found, "Certified accuracy", unit.label(labels[norm]), unit.factor, counts=False)
        for norm, found in by_norm.items()
    ]
    plots += [_trade_off(name, model) for name, model in document["models"].items()]
    return [plot for plot in plots if plot]


def _trade_off(name: str, model: ModelCertificates) -> Plot | None:
    """A certified guard's clean and certified accuracy against τ, beside its victim's accuracy."""
    if "proof" not in model or "by_tau" not in (proof := model["proof"]):
        return None
    rows, taus = proof["by_tau"], [row["tau"] for row in proof["by_tau"]]
    lines: dict[str, Curve] = {
        "Clean": {"x": taus, "y": [row["clean_accuracy"] for row in rows]},
        f"Certified at {model['threat']}": {"x": taus, "y": [row["certified_accuracy"] for row in rows]},
        "The victim alone, clean": {"x": [0], "y": [proof["victim_accuracy"]]},
    }
    plot = _curve(lines, f"{name}: clean against certified accuracy", "τ, the width of the shortlist", counts=False)
    return plot and replace(plot, mark=(_Axis(taus[-1]).place(proof["tau"]), f"τ = {proof['tau']:g}"))


def histogram(document: EvaluationDocument) -> Plot | None:
    """The sizes of the input gradient's coordinates, an outline for each model."""
    found = {name: model["gradients"] for name, model in document["models"].items() if model["gradients"]}
    if not found:
        return None
    fractions = {name: [n / (sum(each["counts"]) or 1) for n in each["counts"]] for name, each in found.items()}
    edges = next(iter(found.values()))["edges"] or [0]
    low, width = edges[0], edges[-1] - edges[0] or 1
    highest = max((fraction for each in fractions.values() for fraction in each), default=0) or 1
    step = round_step(highest)
    top = step * math.ceil(highest / step)
    xs = [100 * (edge - low) / width for edge in edges]
    powers = whole_ticks(low, low + width)
    return Plot(
        "Fraction of the non-zero coordinates",
        "Size of the expected input gradient",
        [(100 * (power - low) / width, "10" + str(power).translate(_RAISED)) for power in powers],
        [(100 - 100 * n * step / top, f"{100 * n * step:g}%") for n in range(round(top / step) + 1)],
        {
            name: _steps([xs[0], *xs], [0, *(fraction / top for fraction in each), 0])
            for name, each in fractions.items()
        },
        "; ".join(
            f"{name}: most often near 10 to the power {edges[each.index(max(each))]:.0f}"
            for name, each in fractions.items()
            if any(each)
        ),
    )


def _curve(
    by_model: Mapping[str, Curve | None],
    title: str,
    label: str,
    factor: float = 1.0,
    mark: tuple[float, str] | None = None,
    counts: bool = True,
) -> Plot | None:
    """`factor` scales x. `mark` is the budget, already scaled, with its name. With `counts`, x is a whole number."""
    found, (budget, budget_name) = {}, mark or (0, "")
    for name, curve in by_model.items():
        pairs = zip(curve["x"], curve["y"], strict=True) if curve else ()
        if points := [(factor * x, y) for x, y in pairs if y is not None and math.isfinite(x)]:
            found[name] = points
    if not found:
        return None
    end = max(budget, *(points[-1][0] for points in found.values())) or 1
    if budget:
        axis = _Axis(end, 10 ** math.floor(math.log10(budget) - 0.3) if end > 12 * budget else None)
    else:
        axis = _Axis(max(end, 5), 1 if end > 200 else None) if counts else _Axis(end)
    return Plot(
        title,
        label + (", logarithmic" if axis.knee else ""),
        axis.ticks(),
        [(100 - height, f"{height}%") for height in range(0, 101, 25)],
        {
            name: _steps([axis.place(x) for x, _ in points], [y for _, y in points]) + "H100"
            for name, points in found.items()
        },
        "; ".join(f"{name}: from {percent(each[0][1])} to {percent(each[-1][1])}" for name, each in found.items()),
        (axis.place(budget), budget_name) if budget else None,
    )


def _steps(xs: Sequence[float], fractions: Sequence[float]) -> str:
    """A path that holds each fraction from its x on."""
    (x, y), *rest = dict.fromkeys((round(x, 1), round(100 - 100 * y, 1)) for x, y in zip(xs, fractions, strict=True))
    return f"M{x:g} {y:g}" + "".join(f"H{x:g}V{y:g}" for x, y in rest)
