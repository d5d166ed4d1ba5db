"""Draws the diagrams of the concept pages. They illustrate, and show no measurement.

python docs/tools/diagrams.py
"""

from pathlib import Path

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Circle, Polygon, Rectangle

FOLDER = Path(__file__).resolve().parents[1] / "pictures"
BLUE, RED, GREEN, GREY = "#1f5fa8", "#c0392b", "#1e7b4f", "#555555"
PALE = {BLUE: "#e3edf9", RED: "#fbe6e3", GREEN: "#e2f3ea", GREY: "#eeeeee"}
Point = tuple[float, float]


def panels(
    *titles: str, height: float = 2.8, limits: tuple[Point, Point] = ((-1.6, 1.6), (-1.5, 1.5))
) -> tuple[Figure, list[Axes]]:
    figure = Figure(figsize=(9, height), layout="constrained")
    axes = [figure.add_subplot(1, len(titles), number + 1) for number in range(len(titles))]
    for each, title in zip(axes, titles, strict=True):
        each.set(title=title, xlim=limits[0], ylim=limits[1], xticks=[], yticks=[])
        each.spines[:].set_visible(False)
    return figure, axes


def label(axes: Axes, place: Point, text: str, colour: str = GREY) -> None:
    axes.text(*place, text, color=colour, ha="center", va="center")


def box(axes: Axes, place: Point, text: str, colour: str) -> None:
    axes.text(
        *place, text, ha="center", va="center", bbox={"boxstyle": "round,pad=0.5", "fc": PALE[colour], "ec": colour}
    )


def arrow(axes: Axes, start: Point, end: Point, colour: str = GREY) -> None:
    axes.annotate("", end, start, arrowprops={"arrowstyle": "->", "color": colour, "shrinkA": 0, "shrinkB": 0})


def threat_models() -> Figure:
    figure, axes = panels("L∞", "L2", "L1", "L0")
    style = {"facecolor": PALE[BLUE], "edgecolor": BLUE}
    axes[0].add_patch(Rectangle((-1, -1), 2, 2, **style))
    axes[1].add_patch(Circle((0, 0), 1, **style))
    axes[2].add_patch(Polygon([(1, 0), (0, 1), (-1, 0), (0, -1)], **style))
    axes[3].plot([-1, 1, np.nan, 0, 0], [0, 0, np.nan, -1, 1], color=BLUE, linewidth=3)
    notes = (
        "Every coordinate\nmoves a little",
        "The total length\nis limited",
        "The sum of the moves\nis limited",
        "A few coordinates\nmove far",
    )
    for each, note in zip(axes, notes, strict=True):
        each.set(aspect="equal", ylim=(-1.9, 1.2))
        each.plot(0, 0, "o", color="black")
        label(each, (0, -1.5), note)
    return figure


def masking() -> Figure:
    figure, axes = panels(
        "Robust",
        "Not robust, and the attack shows it",
        "Not robust, but the attack fails",
        limits=((-0.05, 1.05), (-0.75, 1.25)),
    )
    x = np.linspace(0, 1, 400)
    margins = 0.9 - 0.35 * x**2 - 0.15 * x, 0.9 - 0.6 * x**2 - 0.7 * x, np.where(x < 0.7, 0.9, -0.35)
    notes = "No error lies within reach", "The slope leads to the error", "A flat slope hides the error"
    for each, margin, note, end in zip(axes, margins, notes, (399, 350, 0), strict=True):
        each.axhspan(-0.75, 0, color=PALE[RED])
        each.plot(x, margin, color=BLUE)
        each.plot(x[end], margin[end], "o", color=RED, markersize=9)
        each.set(xticks=[0, 1], xticklabels=["clean clip", "budget"])
        label(each, (0.5, 1.12), note)
        label(each, (0.25, -0.6), "wrong answer", RED)
    axes[0].set_ylabel("Lead of the right class")
    return figure


def certificate() -> Figure:
    figure, axes = panels("Certified", "Not known", "Broken", height=3.1, limits=((-1.3, 2.1), (-1.7, 1.3)))
    y = np.linspace(-1.1, 1.3, 100)
    notes = (
        "The bound proves that the\nwhole budget is safe",
        "No attack succeeds,\nand the bound is too loose",
        "An attack finds\nan adversarial example",
    )
    for each, distance, proved, note in zip(axes, (1.5, 1.0, 0.35), (1.05, 0.5, 0.2), notes, strict=True):
        each.set(aspect="equal")
        each.fill_betweenx(y, distance + 0.25 * (y - 0.3) ** 2, 2.1, color=PALE[RED])
        each.add_patch(Rectangle((-proved, -proved), 2 * proved, 2 * proved, color=PALE[GREEN]))
        each.add_patch(Rectangle((-0.75, -0.75), 1.5, 1.5, fill=False, edgecolor=BLUE, linestyle="--"))
        each.plot(0, 0, "o", color="black")
        label(each, (0.4, -1.45), note)
    label(axes[0], (0, 0.55), "budget", BLUE)
    label(axes[0], (0, -0.92), "proved", GREEN)
    label(axes[2], (1.45, 0.3), "wrong\nanswer", RED)
    axes[2].plot(0.6, 0.3, "X", color=RED, markersize=9)
    return figure


def bbc() -> Figure:
    figure, (axes,) = panels("", height=3.4, limits=((0, 10), (0, 4)))
    box(axes, (0.5, 2.6), "Clip", GREY)
    box(axes, (2.3, 2.6), "Victim\n(frozen)", GREY)
    box(axes, (7.7, 2.6), "Mean of the\nprobabilities", GREY)
    box(axes, (9.45, 2.6), "Answer", GREY)
    label(axes, (3.25, 2.8), "logits")
    for start, end in ((0.85, 1.75), (8.4, 8.97)):
        arrow(axes, (start, 2.6), (end, 2.6))
    axes.plot([2.83, 3.6], [2.6, 2.6], color=GREY, linewidth=1)
    for height, head in ((3.5, "1"), (2.6, "2"), (1.7, "5")):
        box(axes, (5.2, height), f"logits + head {head}", BLUE)
        arrow(axes, (3.6, 2.6), (4.35, height))
        arrow(axes, (6.05, height), (7.0, 2.6))
    label(axes, (5.2, 2.15), "⋮")
    for across, text in (
        (2.4, "Clean clips:\nraise the label"),
        (5.2, "Negatives:\nlower all logits"),
        (8.0, "Adversarial examples:\nraise the label"),
    ):
        box(axes, (across, 0.45), text, GREEN)
        arrow(axes, (across, 0.85), (5.2 + 0.2 * (across - 5.2), 1.42), GREEN)
    label(axes, (0.6, 0.45), "Training", GREEN)
    return figure


if __name__ == "__main__":
    with mpl.rc_context({"svg.hashsalt": "skelbbc"}):  # the same drawing then gives the same file
        for draw in (threat_models, masking, certificate, bbc):
            draw().savefig(FOLDER / f"{draw.__name__.replace('_', '-')}.svg", metadata={"Date": None, "Creator": None})
