"""The momentum iterative method (Dong et al. 2018), with diverse inputs (Xie et al. 2019) and MIG (Ma et al. 2023)."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor

from skelbbc.attacks.engine.budgeted import Budgeted, vanished
from skelbbc.attacks.engine.goals import Loss
from skelbbc.attacks.engine.rule import Oracle, State, Task
from skelbbc.core.norms import select, unit_magnitude


@dataclass(frozen=True, kw_only=True)
class MIFGSM(Budgeted):
    """MI-FGSM (Dong et al. 2018): steps along the sum of all gradients so far, each over its mean magnitude.

    It is made for `blind_transfer`, and works in any norm. Its options combine. With `momentum=0` it is I-FGSM.

    `Rule` describes the settings that all attacks share.

    Args:
        loss: `"margin"` or `"ce"`. Their gradients point the same way, until that of the cross-entropy vanishes.
        stride: The step size, as a fraction of the budget. `--set` and `recipe` also take it as `step_size`.
        momentum: The weight of the earlier gradients in the sum, from 0 to 1.
        dim: Whether to take gradients through a random transform of the input (DIM, Xie et al. 2019).
        dim_chance: The chance that DIM transforms an example in a step.
        mig: Whether to average each gradient over the line from zero to the input (MIG, Ma et al. 2023).
        mig_points: The points on that line. A step costs as many gradients.

    Example:
        This model's logits are an image's two pixels. A budget of 0.1 can swap their order in the first image alone.

        >>> model, images = nn.Flatten(), torch.tensor([[0.55, 0.45], [0.8, 0.2]]).view(2, 1, 1, 2)
        >>> MIFGSM(skelbbc.image.ImageDomain(), eps=0.1, mig=True)(model, images, torch.tensor([0, 0])).success
        tensor([ True, False])
    """

    name = "mi-fgsm"
    recipes: ClassVar[Mapping[str, Mapping[str, object]]] = {
        "default": {},
        "published": {"steps": 200, "stride": 1, "loss": "ce"},
    }
    positive: ClassVar[tuple[str, ...]] = "stride", "mig_points"
    shares: ClassVar[tuple[str, ...]] = "momentum", "dim_chance"

    steps: int = 20
    loss: Loss = "margin"
    stride: float = 0.25
    momentum: float = 1.0
    dim: bool = False
    dim_chance: float = 0.7
    mig: bool = False
    mig_points: int = 20

    def start(self, model: Oracle, task: Task) -> State:
        point = self.random_point(task) if task.restart else task.clean
        return {"current": point, "velocity": torch.zeros_like(point)}

    def step(self, model: Oracle, task: Task, state: State) -> State:
        gradient = self.gradient(model, task, state["current"]) * self.free(task)
        velocity = self.momentum * state["velocity"] + unit_magnitude(gradient)
        stepped = state["current"] - self.stride * self.ball.scale * self.ball.steepest(velocity)
        return {"current": self.confine(stepped, task.clean), "velocity": velocity, "stalled": vanished(velocity)}

    def gradient(self, model: Oracle, task: Task, at: Tensor) -> Tensor:
        """What enters the momentum, at any scale.

        MIG's paper multiplies this by the input. That keeps the signs of an image's gradient, but would reverse those
        of every negative coordinate, so it is left out.
        """
        if self.dim:
            model = through(model, lambda points: self._diversified(task, points))
        count = self.mig_points if self.mig else 1
        total = torch.zeros_like(at)
        for number in range(1, count + 1):
            scaled = through(model, torch.tensor(number / count, dtype=at.dtype).mul)
            total += count / number * scaled.gradient(lambda logits: task.loss(logits, self.loss), at)
        return total

    def _diversified(self, task: Task, points: Tensor) -> Tensor:
        chosen = task.streams.fold_in("dim chance").uniform() < self.dim_chance
        return select(chosen, self.domain.diversify(points, task.streams.fold_in("dim")), points)


def through(model: Oracle, transform: Callable[[Tensor], Tensor]) -> Oracle:
    """The same oracle behind a differentiable transform. The engine still judges the points as they were before it."""
    return replace(model, model=lambda points: model.model(transform(points)))
