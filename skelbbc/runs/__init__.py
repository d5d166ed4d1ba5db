"""Run folders, and the workflows behind the commands. Each workflow returns the document that `--json` prints."""

from skelbbc.runs.adversaries import export_adversaries
from skelbbc.runs.attacking import attack
from skelbbc.runs.certifying import certify
from skelbbc.runs.comparing import compare
from skelbbc.runs.defending import defend
from skelbbc.runs.demonstration import demo
from skelbbc.runs.evaluating import evaluate
from skelbbc.runs.exporting import export
from skelbbc.runs.folder import Run
from skelbbc.runs.listing import overview
from skelbbc.runs.models import load_model
from skelbbc.runs.predicting import predict
from skelbbc.runs.rendering import render
from skelbbc.runs.reproducing import reproduce
from skelbbc.runs.training import resume, train

__all__ = [
    "Run",
    "attack",
    "certify",
    "compare",
    "defend",
    "demo",
    "evaluate",
    "export",
    "export_adversaries",
    "load_model",
    "overview",
    "predict",
    "render",
    "reproduce",
    "resume",
    "train",
]
