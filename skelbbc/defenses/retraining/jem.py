"""A joint energy model (Grathwohl et al. 2020): a classifier whose logits also give the density of inputs."""

import math
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from skelbbc.attacks import Oracle
from skelbbc.core.norms import per_example
from skelbbc.core.recurrent import differentiable_eval
from skelbbc.core.sgld import sgld
from skelbbc.defenses.retraining.method import Retrain, Retraining, TrainingStep
from skelbbc.training.divergence import RUN_STAYS_USABLE

_PENALTY = 0.1  # at least, after divergence


class _Recovering(Retrain):
    """Each time it goes back: half the learning rate, longer and fresh chains, and a penalty on the energies."""

    recovers, safe_rate = True, 1e-4
    method: "JEM"
    last_loss = math.nan

    def diverged(self, loss: float) -> bool:
        self.last_loss = loss
        return not abs(loss) < self.method.limit

    def recover(self) -> dict[str, Tensor] | None:
        if (count := _setbacks(self)) == self.method.recoveries:
            return None
        return {"setbacks": torch.tensor(count + 1), "chains": torch.zeros(0)}

    def advice(self) -> str:
        if self.step == 0 and math.isfinite(self.last_loss):
            return f"It starts beyond its limit, so try --set limit={10 * abs(self.last_loss):.0f}. {RUN_STAYS_USABLE}"
        return super().advice()

    def rate(self, planned: float) -> float:
        return planned * 0.5 ** _setbacks(self)


def _setbacks(objective: Retrain) -> int:
    return int(objective.state.get("setbacks", 0))


@dataclass(frozen=True, kw_only=True)
class JEM(Retraining):
    """A joint energy model (Grathwohl et al. 2020): a classifier whose logits also give the density of inputs.

    Give `fit` a trained model. It stays in eval mode, as an energy cannot depend on its batch. Lengths are multiples of
    the domain's `unit`.

    Args:
        domain: The kind of data, such as a store's `.domain`.
        negative_steps: The Langevin steps that draw each batch of negatives, which are samples of the model's density.
        buffer: The number of persistent chains.
        restart: The chance that a chain starts again from noise.
        max_drift: The most that a gradient moves a chain in one step, as a root mean square.
        data_noise: The standard deviation of the noise on the training examples.
        penalty: The weight of the squared energies.
        limit: A loss of this size counts as divergence.
        recoveries: How often it may go back after divergence, each time with half the learning rate.

    Example:
        >>> data = skelbbc.open_data("synthetic")
        >>> model = nn.Sequential(nn.Flatten(), nn.Linear(60 * 25 * 3, 13))
        >>> brief = skelbbc.training.TrainingSettings(epochs=1, lr=1e-4)
        >>> robust = JEM(data.domain, negative_steps=2, buffer=32).fit(model, data.split("train").limit(64), brief)
        >>> robust(data.batch(range(4)).inputs).shape
        torch.Size([4, 13])
    """

    kind = "jem"
    continues = True
    training: ClassVar = {"optimizer": "adam", "lr": 1e-4, "weight_decay": 0.0, "epochs": 20}
    positive = "negative_steps", "buffer", "max_drift", "limit"
    shares = ("restart",)

    negative_steps: int = 20
    buffer: int = 1000
    restart: float = 0.05
    max_drift: float = 0.02
    data_noise: float = 0.03
    penalty: float = 0.0
    limit: float = 1e4
    recoveries: int = 5

    def objective(self) -> type[Retrain]:
        return _Recovering

    def loss(self, lesson: TrainingStep) -> Tensor:
        clean, noise = lesson.inputs, self.data_noise * self.domain.unit * torch.randn_like(lesson.inputs)
        with differentiable_eval(lesson.model):
            logits = lesson.logits(self.domain.constrain(clean + noise, clean))
            real, sampled = logits.logsumexp(1), lesson.logits(self.negatives(lesson)).logsumexp(1)
        penalty = max(self.penalty, _PENALTY * bool(_setbacks(lesson.objective)))
        return lesson.cross_entropy(logits) + sampled - real + penalty * (real.square() + sampled.square())

    def negatives(self, lesson: TrainingStep) -> Tensor:
        """Persistent chains of `x ← x + ∇f + 0.01·N(0, I)`."""
        state, like, domain = lesson.objective.state, lesson.inputs, self.domain
        if len(state.get("chains", ())) < len(like):
            state["chains"] = domain.noise(like[torch.arange(max(self.buffer, len(like))) % len(like)])
        rows = torch.randperm(len(state["chains"]), device=like.device)[: len(like)]
        restarts = per_example(torch.rand(len(like), device=like.device) < self.restart, like)
        start, oracle = torch.where(restarts, domain.noise(like), state["chains"][rows]), Oracle(lesson.frozen)
        state["chains"][rows] = sampled = sgld(
            start,
            lambda at: domain.constrain_gradient(oracle.gradient(lambda logits: logits.logsumexp(1), at), start),
            steps=round(self.negative_steps * (1 + _setbacks(lesson.objective) / 2)),
            rate=domain.unit**2,
            noise=0.01 / 2**0.5,
            max_drift=self.max_drift * domain.unit,
            constrain=lambda at: domain.constrain(at, start),
        )
        return sampled
