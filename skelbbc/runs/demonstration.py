"""The whole job on synthetic motion, sized for a laptop."""

from pathlib import Path
from typing import Any

from skelbbc.runs.attacking import attack
from skelbbc.runs.folder import Run
from skelbbc.runs.rendering import render
from skelbbc.runs.training import train

SETTINGS = {"epochs": 30, "iterations": 8}
CLIPS = 39


def demo(*, run: str | Path | None = None, seed: int = 0, device: str = "auto") -> dict[str, Any]:
    """Train a tiny ST-GCN, fit BBC behind it, attack both with SMART, and draw one adversary."""
    made = Run(train("synthetic", size="tiny", settings=SETTINGS, run=run, seed=seed, device=device)["run"])
    return attack("smart", run=made, limit=CLIPS, seed=seed, device=device) | render(run=made)
