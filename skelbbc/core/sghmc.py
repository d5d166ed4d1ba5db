"""Scale-adapted stochastic gradient Hamiltonian Monte Carlo over weights (Springenberg et al. 2016)."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

_FLOOR = 1e-12  # keeps the step finite for a weight whose gradient has always been zero


class SGHMC(torch.optim.Optimizer):
    """An optimiser whose iterates sample `exp(−scale·loss)`.

    With `h` the gradient of `scale·loss`, `C` a moving average of `h²` and σ the rate `lr`:

        v ← (1 − friction)·v − σ²·C^(−1/2)·h + N(0, 2·friction·σ²·C^(−1/2) − σ⁴),    θ ← θ + v

    `friction` is the share of the velocity lost per step, `σ·F·C^(−1/2)` for a friction term `F`. The window of `C`
    adapts during the first `burn_in` steps; then `C` is fixed, as valid sampling needs. For a loss that is a mean
    over examples, `scale` is the size of the dataset.
    """

    def __init__(
        self, params: Iterable[Tensor], *, lr: float, burn_in: int, friction: float = 0.05, scale: float = 1.0
    ) -> None:
        super().__init__(params, {"lr": lr, "burn_in": burn_in, "friction": friction, "scale": scale})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None:
                    self._move(weight, group["scale"] * weight.grad, group)

    def _move(self, weight: Tensor, gradient: Tensor, group: dict[str, Any]) -> None:
        state = self.state[weight]
        if not state:
            # One more than the gradient's square, so that the first steps are cautious and the window can grow.
            state.update(step=0, window=torch.ones_like(weight), velocity=torch.zeros_like(weight))
            state.update(mean=torch.zeros_like(weight), square=gradient.square() + 1)
        state["step"] += 1
        window, mean, square = state["window"], state["mean"], state["square"]
        if state["step"] <= group["burn_in"]:
            share = 1 / (window + 1)
            window.mul_(1 - mean.square() / (square + _FLOOR)).add_(1)
            mean.lerp_(gradient, share)
            square.lerp_(gradient.square(), share)
        stride = group["lr"] ** 2 * (square + _FLOOR).rsqrt()
        variance = (2 * group["friction"] * stride - group["lr"] ** 4).clamp(min=0)
        velocity = state["velocity"].mul_(1 - group["friction"])
        velocity.addcmul_(stride, gradient, value=-1).addcmul_(variance.sqrt(), torch.randn_like(weight))
        weight.add_(velocity)
