"""Adversarial training (Madry et al. 2018): a model that has learnt from its own adversaries."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from skelbbc.attacks import PGD, Attack
from skelbbc.core.domain import Domain
from skelbbc.core.examples import Batch
from skelbbc.core.extras import beside
from skelbbc.core.models import freeze
from skelbbc.core.settings import validate
from skelbbc.core.streams import Streams
from skelbbc.core.threats import Threat
from skelbbc.training import Outcome, TrainingSettings, train_classifier
from skelbbc.training.supervised import CrossEntropy


@dataclass(frozen=True, kw_only=True)
class AdversarySettings:
    attack_steps: int = 3
    attack_stride: float | None = None  # as a share of the budget; by default all steps together make 2.5

    def __post_init__(self) -> None:
        validate(self, positive=("attack_steps", "attack_stride"))

    def attack(self, domain: Domain, threat: Threat | None) -> PGD:
        """Plain PGD from a random start."""
        plain = PGD(domain, threat=threat, steps=self.attack_steps, momentum=0, backtrack=1, random_start=True)
        return replace(plain, stride=self.attack_stride or 2.5 / self.attack_steps)


class AdversarialCrossEntropy(CrossEntropy):
    """The cross-entropy of the adversaries that `attack` finds against the model as it is, in eval mode."""

    def __init__(self, *usual: Any, attack: Attack) -> None:
        super().__init__(*usual)
        self.attack = attack

    def inputs(self, model: nn.Module, batch: Batch) -> Tensor:
        streams = Streams(torch.randint(2**62, batch.labels.shape).to(batch.inputs.device))
        with beside(batch.extras):
            return self.attack.perturb(freeze(model, fold=False), batch.inputs, batch.labels, streams)


def train_adversarially(
    model: nn.Module,
    domain: Domain,
    train: Dataset[Any],
    settings: TrainingSettings | None = None,
    *,
    threat: Threat | None = None,
    adversary: AdversarySettings | None = None,
    seed: int = 0,
    checkpoint: Path | None = None,
) -> Outcome:
    """PGD-AT, in place. It keeps the last epoch, as clean validation accuracy would favour an early, brittle one."""
    objective = partial(AdversarialCrossEntropy, attack=(adversary or AdversarySettings()).attack(domain, threat))
    how = {"seed": seed, "checkpoint": checkpoint, "objective": objective, "title": "Training adversarially"}
    return train_classifier(model, domain, train, None, settings, **how)  # type: ignore[arg-type]
