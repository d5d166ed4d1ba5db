"""Run folders, and the workflows behind the commands. Each workflow returns the document that `--json` prints."""

from skelbbc.runs.commands.attack import attack
from skelbbc.runs.commands.certify import certify
from skelbbc.runs.commands.defend import defend
from skelbbc.runs.commands.demo import demo
from skelbbc.runs.commands.evaluate import evaluate
from skelbbc.runs.commands.export import export
from skelbbc.runs.commands.export_examples import export_adversarial_examples
from skelbbc.runs.commands.predict import predict
from skelbbc.runs.commands.render import render
from skelbbc.runs.commands.runs import overview
from skelbbc.runs.commands.train import resume, train
from skelbbc.runs.commands.transfer import transfer
from skelbbc.runs.deployment.predictor import Predictor
from skelbbc.runs.experiments.compare import compare
from skelbbc.runs.experiments.reproduce import reproduce
from skelbbc.runs.models.storage import load_model
from skelbbc.runs.run import Run

__all__ = [
    "Predictor",
    "Run",
    "attack",
    "certify",
    "compare",
    "defend",
    "demo",
    "evaluate",
    "export",
    "export_adversarial_examples",
    "load_model",
    "overview",
    "predict",
    "render",
    "reproduce",
    "resume",
    "train",
    "transfer",
]
