"""Certified training, by interval bounds over a small box around an adversarial example (SABR, Müller et al. 2023).

Bounds over the whole budget are so loose that training on them costs much accuracy. A small box is enough to keep the
network easy to bound, and the adversarial example keeps it robust.
"""

from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor, nn

from skelbbc.core.examples import Batch
from skelbbc.defenses.certified.bounds import DUALS, Interval, first_layer_norms
from skelbbc.defenses.certified.network import TAPS, Moments, frames_in_a_moment, moments_of, views, windows
from skelbbc.defenses.post_train.base import SmallObjective

if TYPE_CHECKING:
    from skelbbc.defenses.certified.guard import CertifiedGuard  # noqa: F401

_MOVEMENT = 3.0  # the weight of a joint's distance from its own mean place, beside that of the pose
_RAMP = 0.4  # the fraction of training over which the budget rises from 0
_LONGEST_GRADIENT = 2.0
_MOMENTUM, _LEAST_VARIANCE = 0.05, 1e-5


class _Normalization(nn.Module):
    """Batch normalisation that leaves out absent persons, and that is given as a scale and a shift."""

    mean: Tensor
    variance: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.ones(width)), nn.Parameter(torch.zeros(width))
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("variance", torch.ones(width))

    def running(self) -> tuple[Tensor, Tensor]:
        return self._affine(self.mean, self.variance)

    def of_batch(self, values: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
        """From `values`, each of which counts as much as its entry in `counts`. The running statistics follow."""
        rows, shares = values.flatten(0, -2), counts.flatten() / counts.sum()
        mean = shares @ rows
        variance = shares @ (rows - mean).square()
        self.mean.lerp_(mean.detach(), _MOMENTUM)
        self.variance.lerp_(variance.detach(), _MOMENTUM)
        return self._affine(mean, variance)

    def _affine(self, mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
        scale = self.weight * (variance + _LEAST_VARIANCE).rsqrt()
        return scale, self.bias - scale * mean


class TrainingForm(nn.Module):
    """A `BoundedNetwork` as it is trained: normalised, and with a first layer that ignores where a person stands.

    That layer is the sum of two convolutions. One reads the pose, with weights that add up to zero over the joints. The
    other reads each joint's distance from its own mean place.
    """

    def __init__(self, shape: torch.Size, classes: int, width: int, unit: float) -> None:
        super().__init__()
        self.unit, bound = unit, (6 * shape[2:].numel()) ** -0.5
        self.pose, self.movement = (
            nn.Parameter(torch.empty(width, 3, *shape[2:]).uniform_(-bound, bound)) for _ in range(2)
        )
        self.second, self.head = nn.Linear(TAPS * width, width, bias=False), nn.Linear(width, classes)
        self.first_norm, self.second_norm = _Normalization(width), _Normalization(width)

    def first_weight(self) -> Tensor:
        movement = _MOVEMENT * self.movement
        taps = self.pose - self.pose.mean(2, keepdim=True) + movement
        return torch.cat([taps, -movement.sum(1, keepdim=True)], 1).flatten(1) / self.unit

    @torch.no_grad()
    def plain_weights(self) -> dict[str, Tensor]:
        """Those of a `BoundedNetwork`, with the running statistics folded in."""
        (first, first_bias), (second, second_bias) = self.first_norm.running(), self.second_norm.running()
        return {
            "first.weight": first[:, None] * self.first_weight(),
            "first.bias": first_bias,
            "second.weight": second[:, None] * self.second.weight,
            "second.bias": second_bias,
            **self.head.state_dict(prefix="head.", keep_vars=False),
        }

    def margin_gradient(self, moments: Moments, labels: Tensor) -> Tensor:
        """The direction in which the poses lose their label fastest."""
        weights, poses, present = self.plain_weights(), moments.poses.detach().requires_grad_(), moments.present

        def layer(name: str, inputs: Tensor) -> Tensor:
            return nn.functional.linear(inputs, weights[f"{name}.weight"], weights[f"{name}.bias"])

        hidden = layer("first", views(poses, present)).relu() * present
        logits = layer("head", (layer("second", windows(hidden)).relu() * moments.shares).sum((1, 2)))
        rivals = logits.scatter(1, labels[:, None], -torch.inf).logsumexp(1)
        return torch.autograd.grad(rivals.sum() - logits.gather(1, labels[:, None]).sum(), poses)[0]

    def worst_logits(self, moments: Moments, labels: Tensor, eps: float, dual: int) -> Tensor:
        """By how much each class can lead the label's within `eps`, by interval arithmetic.

        It only steers training, so it takes the first layer's norms to be those of a clip without gaps.
        """
        weight, present, shares = self.first_weight(), moments.present, moments.shares
        hidden = views(moments.poses, present) @ weight.T
        scale, shift = self.first_norm.of_batch(hidden, present)
        whole = Moments(moments.poses[:1, :1], moments.frames.amax().expand(1, 1, hidden.shape[2]))
        first = Interval(hidden * scale + shift, eps * scale.abs() * first_layer_norms(weight, whole, dual))
        centre, radius = (windows(part * present) for part in first.after_relu())
        local = self.second(centre)
        scale, shift = self.second_norm.of_batch(local, shares)
        second = Interval(local * scale + shift, radius @ (scale[:, None] * self.second.weight).abs().T)
        centre, radius = ((part * shares).sum((1, 2)) for part in second.after_relu())
        logits, differences = self.head(centre), self.head.weight - self.head.weight[labels, None]
        worst: Tensor = logits - logits.gather(1, labels[:, None]) + (differences.abs() @ radius[..., None])[..., 0]
        return worst


class CertifiedObjective(SmallObjective["CertifiedGuard"]):
    def example_losses(self, model: nn.Module, batch: Batch) -> Tensor:
        form, settings, threat = cast(TrainingForm, model), self.defense.settings, self.defense.threat
        eps = settings.overshoot * threat.eps * min(1, self.step / (_RAMP * self.steps))
        moments, dual = moments_of(batch.inputs), DUALS[threat.norm]
        reach = (1 - settings.box) * eps * frames_in_a_moment(batch.inputs.shape[2]) ** (1 / dual - 1)
        adversarial = moments.poses + reach * threat.steepest(form.margin_gradient(moments, batch.labels))
        worst = form.worst_logits(Moments(adversarial, moments.frames), batch.labels, settings.box * eps, dual)
        return self.cross_entropy(worst, batch.labels)

    def adjust(self, model: nn.Module) -> None:
        nn.utils.clip_grad_norm_(model.parameters(), _LONGEST_GRADIENT)
