"""TRADES (Zhang et al. 2019): the clean cross-entropy, and the divergence that an attack can cause."""

from dataclasses import dataclass
from functools import partial

from torch import Tensor

from skelbbc.core.losses import divergence
from skelbbc.defenses.retraining.adversarial import Adversarial, Nudged
from skelbbc.defenses.retraining.method import Forward, TrainingStep


@dataclass(frozen=True, kw_only=True)
class TRADES(Adversarial):
    """TRADES (Zhang et al. 2019): the clean cross-entropy, plus the divergence that an attack can cause.

    Args:
        domain, threat, attack_steps, attack_stride: As for `Adversarial`.
        beta: The weight of the KL divergence between the clean and the attacked prediction.
            Raising it improves robustness and lowers clean accuracy.

    Example:
        >>> data = skelbbc.open_data("synthetic")
        >>> model = nn.Sequential(nn.Flatten(), nn.Linear(60 * 25 * 3, 13))
        >>> brief = skelbbc.training.TrainingSettings(epochs=1)
        >>> robust = TRADES(data.domain, beta=3).fit(model, data.split("train").limit(64), brief)
        >>> robust(data.batch(range(4)).inputs).shape
        torch.Size([4, 13])
    """

    kind = "trades"

    beta: float = 6.0

    def attack(self, clean_logits: Tensor) -> Nudged:
        """In float64, where the gradient survives a confident model's rounding."""
        reference = clean_logits.detach().double()
        return self.pgd(Nudged, gain=lambda logits: divergence(reference, logits.double()))

    def adversaries(self, lesson: TrainingStep, model: Forward | None = None) -> Tensor:
        model = lesson.fast() if model is None else model
        return lesson.attack(self.attack(model(lesson.inputs)), model)

    def loss(self, lesson: TrainingStep) -> Tensor:
        return self.at(lesson, self.adversaries(lesson))

    def at(self, lesson: TrainingStep, moved: Tensor, model: Forward | None = None) -> Tensor:
        clean, attacked = map(partial(lesson.logits, model=model), (lesson.inputs, moved))
        return lesson.cross_entropy(clean) + self.beta * divergence(clean, attacked)
