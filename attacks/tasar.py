"""TASAR (Diao et al. 2025): transfer through Bayesian heads behind the surrogate, and the motion's dynamics."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import ClassVar, Protocol

import torch
from torch import Tensor

from skelbbc.attacks.engine.budgeted import Budgeted, vanished
from skelbbc.attacks.engine.goals import Loss
from skelbbc.attacks.engine.rule import Oracle, State, Task
from skelbbc.core.descriptions import AttackDescription
from skelbbc.core.errors import UsageError
from skelbbc.core.norms import unit_magnitude
from skelbbc.core.weights import fingerprint
from skelbbc.motion import MotionDomain
from skelbbc.motion.autoregression import autoregression


class Posterior(Protocol):
    """A distribution over heads, each of which corrects logits (examples, classes)."""

    def mean_logits(self, logits: Tensor) -> Tensor:
        """(heads, examples, classes), with each head at its mean weights."""

    def drawn_logits(self, logits: Tensor, draws: int, spread: float, key: int) -> Tensor:
        """(draws·heads, examples, classes), at `spread` times the standard deviation. `key` decides the draws."""

    def weights(self) -> Mapping[str, Tensor]: ...


@dataclass(frozen=True)
class TASAR(Budgeted):
    """TASAR (Diao et al. 2025), a transfer attack on motion in L∞. It is made for `blind_transfer`.

    It averages the gradient over many draws of small heads behind the surrogate. To that it adds the heads' plain
    gradient, passed back through autoregressions of the clean clip and summed over the steps. A step costs two
    gradients, whatever the number of draws.

    `Rule` describes the settings that all attacks share.

    Args:
        posterior: The heads, from `skelbbc.defenses.fit_head_posterior` on the surrogate.
        loss: `"ce"` for the cross-entropy, or `"margin"`.
        stride: The mean step size, as a fraction of the budget. `--set` and `recipe` also take it as `step_size`.
        draws: The versions of each head in a step.
        spread: Their distance from its mean, in standard deviations.
        dynamics: The weight of the motion's gradient in a step, from 0 to 1. The heads' has the rest.
        bandwidth: The standard deviation of the autoregressions' window, as a fraction of the clip.

    Example:
        >>> data = skelbbc.open_data("synthetic")
        >>> surrogate = nn.Sequential(nn.Flatten(), nn.Linear(60 * 25 * 3, 13))  # any classifier of its clips
        >>> posterior = skelbbc.defenses.fit_head_posterior(surrogate, data.domain, data.split("train"), iterations=2)
        >>> len(TASAR(data.domain, posterior=posterior, steps=2)(surrogate, data.split("test").limit(4)))
        4
    """

    recipes: ClassVar[Mapping[str, Mapping[str, object]]] = {"default": {}, "published": {"steps": 200, "stride": 1}}
    norms, positive, shares = ("linf",), ("stride", "draws", "bandwidth"), ("dynamics",)

    domain: MotionDomain
    _: KW_ONLY
    posterior: Posterior | None = field(default=None, repr=False)
    steps: int = 20
    loss: Loss = "ce"
    stride: float = 1.0
    draws: int = 20
    spread: float = 1.5
    dynamics: float = 0.2
    bandwidth: float = 0.1

    def describe(self) -> AttackDescription:
        weights = None if self.posterior is None else fingerprint(self.posterior.weights())
        return {**super().describe(), "posterior": weights}

    @property
    def _heads(self) -> Posterior:
        if self.posterior is None:
            raise UsageError("TASAR needs a `posterior` from skelbbc.defenses.fit_head_posterior, on its surrogate.")
        return self.posterior

    def start(self, model: Oracle, task: Task) -> State:
        point = self.random_point(task) if task.restart else task.clean
        (a,), (b, c) = (autoregression(task.clean, order, self.bandwidth) for order in (1, 2))
        reach = {"next": _ahead(a, 1), "after next": _ahead(a, 1) * _ahead(b, 2) + _ahead(c, 2)}
        return {"current": point, "motion": torch.zeros_like(point), **reach}

    def step(self, model: Oracle, task: Task, state: State) -> State:
        heads, current, free = self._heads, state["current"], self.free(task)

        def over_draws(logits: Tensor) -> Tensor:
            drawn = heads.drawn_logits(logits, self.draws, self.spread, task.restart * self.steps + task.step)
            goal, labels, targets = task.goal, task.labels.repeat(len(drawn)), task.targets.repeat(len(drawn))
            return goal.loss(drawn.flatten(0, 1), labels, targets, self.loss).view(len(drawn), -1).mean(0)

        bayesian, motion = model.gradient(over_draws, current) * free, state["motion"]
        if self.dynamics:
            plain = model.gradient(lambda logits: task.loss(heads.mean_logits(logits).mean(0), self.loss), current)
            motion = motion + free * (plain + state["next"] * _ahead(plain, 1) + state["after next"] * _ahead(plain, 2))
        up = unit_magnitude(bayesian).lerp(unit_magnitude(motion), self.dynamics)
        stepped = self.confine(current - self.stride * self.ball.scale * up, task.clean)
        return state | {"current": stepped, "motion": motion, "stalled": vanished(up)}


def _ahead(values: Tensor, frames: int) -> Tensor:
    """In each frame the value of so many frames later, and zero past the end."""
    return torch.cat([values[:, :, frames:], torch.zeros_like(values[:, :, :frames])], 2)
