"""The whole job on synthetic motion, sized for a laptop."""

from pathlib import Path

from skelbbc.runs.commands.attack import attack
from skelbbc.runs.commands.certify import certify
from skelbbc.runs.commands.defend import defend
from skelbbc.runs.commands.render import render
from skelbbc.runs.commands.train import train
from skelbbc.runs.records import DemoDocument
from skelbbc.runs.run import VICTIM, Run

SETTINGS = {"epochs": 30, "iterations": 8}
BUDGET = "30mm"  # the synthetic classes lie further apart than real ones
PURIFIER = {"updates": 600, "eps": BUDGET}
CERTIFIED_GUARD = {"updates": 600, "width": 48, "eps": BUDGET}
CLIPS = 39


def demo(*, run: str | Path | None = None, seed: int = 0, device: str = "auto") -> DemoDocument:
    """Do the whole job on synthetic motion, with no download.

    It trains a tiny ST-GCN, fits BBC, a purifier and a certified guard to it, and attacks all four. Then it certifies
    the guard, and draws one of the victim's adversarial examples. That takes minutes on a laptop.

    Args:
        run: The run's folder. The default is a new one under `./runs`.
        seed: Seeds all random choices.
        device: `cpu`, `cuda`, `cuda:N`, or `auto` for a GPU if there is one.

    Returns:
        The document of `attack`, with the `pictures` of `render`, and the document of `certify` as `certificates`.

    Example:
        >>> list(demo(run="tour")["models"])  # doctest: +SKIP
        ['victim', 'bbc', 'purifier', 'certified-guard']

        Its first step, in small:

        >>> list(skelbbc.runs.train("synthetic", size="tiny", defense="none", settings={"epochs": 1})["models"])
        ['victim']
    """
    made = Run(train("synthetic", size="tiny", settings=SETTINGS, run=run, seed=seed, device=device)["run"])
    defend("purifier", run=made, settings=PURIFIER, seed=seed, device=device)
    defend("certified-guard", run=made, settings=CERTIFIED_GUARD, seed=seed, device=device)
    attacked = attack("apgd", run=made, eps=BUDGET, limit=CLIPS, seed=seed, device=device)
    certificates = certify(run=made, eps=BUDGET, limit=CLIPS, seed=seed, device=device)
    return {**attacked, "certificates": certificates, "pictures": render(run=made, models=(VICTIM,))["pictures"]}
