"""Training CIASA's pose discriminator, once and before any attack."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.utils.data import Dataset

from skelbbc.core.examples import Batch, as_examples
from skelbbc.core.norms import per_example
from skelbbc.motion import MotionDomain
from skelbbc.motion.discriminator import PoseDiscriminator
from skelbbc.motion.kinematics import presence
from skelbbc.motion.manifold import Manifold
from skelbbc.training.loop import Objective, Schedule, Update, fit, seeded

_CLIPS, _POSES = 32, 128  # in a batch


class RealOrForged(Objective):
    """Least squares. A forgery is a recorded pose with noise of up to half a unit, and its bone lengths restored."""

    def __init__(self, domain: MotionDomain) -> None:
        super().__init__()
        self.domain = domain

    def losses(self, model: nn.Module, batch: Batch) -> Iterator[Update]:
        poses = batch.inputs[presence(batch.inputs)]
        real = poses[torch.randint(len(poses), (_POSES,))]
        noise = per_example(self.domain.unit / 2 * torch.rand(_POSES), real) * (2 * torch.rand_like(real) - 1)
        forged = real + Manifold(real, self.domain.skeleton).realign(noise)
        yield (model(real) - 1).square().mean() + model(forged).square().mean()


def train_discriminator(
    domain: MotionDomain, train: Dataset[Any], *, steps: int = 200, seed: int = 0
) -> PoseDiscriminator:
    """On the CPU, in about ten seconds."""
    examples = as_examples(train)
    with seeded(torch.device("cpu"), seed, 0):
        model = PoseDiscriminator(domain.skeleton)
    model.choose_bones(next(examples.limit(_CLIPS).batches(_CLIPS)).inputs)
    optimizer, schedule = torch.optim.Adam(model.parameters(), 1e-3), Schedule(steps, min(_CLIPS, len(examples)), steps)
    fit(model, examples, RealOrForged(domain), optimizer, schedule, seed=seed, title="Training the pose discriminator")
    return model.requires_grad_(False)
