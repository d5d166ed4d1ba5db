"""The whole job on synthetic motion, sized for a laptop."""

from dataclasses import replace
from pathlib import Path

from skelbbc.evaluation import SUITES
from skelbbc.runs.commands.attack import attack
from skelbbc.runs.commands.defend import defend
from skelbbc.runs.commands.evaluate import evaluate
from skelbbc.runs.commands.render import render
from skelbbc.runs.commands.train import train
from skelbbc.runs.records import DemoDocument
from skelbbc.runs.run import VICTIM, Run

DATA = "synthetic-fine"
SETTINGS = {"epochs": 60, "iterations": 8}
PURIFIER = {"updates": 600, "width": 48}
CERTIFIED_GUARD = {"updates": 900, "width": 48}
SMART = {"steps": 100}
BUDGET = "10mm"
CLIPS = 32
SUITE = replace(SUITES["quick"], details=False)  # the curve against budget would double the time


def demo(*, run: str | Path | None = None, seed: int = 0, device: str = "auto") -> DemoDocument:
    """Do the whole job on synthetic motion, with no download.

    It trains a tiny SGN, and fits BBC, a purifier and a certified guard to it. SMART attacks all four within 10 mm, and
    one of the victim's adversarial examples is drawn. Last comes a quick evaluation, with its report. That takes two
    or three minutes on a laptop.

    Args:
        run: The run's folder. The default is a new one under `./runs`.
        seed: Seeds all random choices.
        device: `cpu`, `cuda`, `cuda:N`, or `auto` for a GPU if there is one.

    Returns:
        The document of `attack`, with the `pictures` of `render`, and the document of `evaluate` as `evaluation`.

    Example:
        >>> list(demo(run="tour")["models"])  # doctest: +SKIP
        ['victim', 'bbc', 'purifier', 'certified-guard']

        Its first step, in small:

        >>> list(skelbbc.runs.train("synthetic", size="tiny", defense="none", settings={"epochs": 1})["models"])
        ['victim']
    """
    trained = train(DATA, classifier="sgn", size="tiny", settings=SETTINGS, run=run, seed=seed, device=device)
    made = Run(trained["run"])
    defend("purifier", run=made, settings=PURIFIER, seed=seed, device=device)
    defend("certified-guard", run=made, settings=CERTIFIED_GUARD, seed=seed, device=device)
    attacked = attack("smart", run=made, settings=SMART, eps=BUDGET, limit=CLIPS, seed=seed, device=device)
    pictures = render(run=made, models=(VICTIM,), attack="smart")["pictures"]
    evaluation = evaluate(SUITE, run=made, eps=BUDGET, limit=CLIPS, seed=seed, device=device)
    return {**attacked, "pictures": pictures, "evaluation": evaluation}
