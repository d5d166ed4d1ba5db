"""The whole job on synthetic motion, sized for a laptop."""

from pathlib import Path
from typing import Any

from skelbbc.runs.attacking import attack
from skelbbc.runs.defending import defend
from skelbbc.runs.folder import VICTIM, Run
from skelbbc.runs.rendering import render
from skelbbc.runs.training import train

SETTINGS = {"epochs": 30, "iterations": 8}
PURIFIER = {"updates": 600}
CLIPS = 39


def demo(*, run: str | Path | None = None, seed: int = 0, device: str = "auto") -> dict[str, Any]:
    """Train a tiny ST-GCN, fit BBC and a purifier to it, attack all three, and draw one of the victim's adversaries."""
    made = Run(train("synthetic", size="tiny", settings=SETTINGS, run=run, seed=seed, device=device)["run"])
    defend("purifier", run=made, settings=PURIFIER, seed=seed, device=device)
    return attack("apgd", run=made, limit=CLIPS, seed=seed, device=device) | render(run=made, models=(VICTIM,))
