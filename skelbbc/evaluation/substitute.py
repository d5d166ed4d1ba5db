"""A small network that imitates a model without gradients, and lends its own to an attack (Papernot et al. 2017)."""

import math

import torch
from torch import nn

from skelbbc import classifiers
from skelbbc.core.examples import Examples
from skelbbc.evaluation.evaluated_model import EvaluatedModel
from skelbbc.motion import MotionDomain
from skelbbc.training import TrainingSettings, train_classifier
from skelbbc.training.loop import seeded

_BATCH = 32


def fit_substitute(evaluated: EvaluatedModel, domain: MotionDomain, examples: Examples, updates: int) -> nn.Module:
    """The tiny ST-GCN, trained on the classes that the model gives these examples."""
    labelled, seed = examples.subset(range(len(examples))), evaluated.seed % 2**32
    labelled.labels = evaluated.answers(examples, "references").prediction
    persons, _, _, axes = examples[0][0].shape
    with seeded(torch.device("cpu"), seed):
        network = classifiers.create(
            "stgcn", domain.skeleton, evaluated.classes, size="tiny", persons=persons, axes=axes
        ).to(evaluated.device)
    epochs = math.ceil(updates / math.ceil(len(examples) / _BATCH))
    settings = TrainingSettings(epochs=epochs, batch_size=_BATCH, precision="float32")
    train_classifier(network, domain, labelled, None, settings, seed=seed, title="Training a substitute")
    return network
