"""BBC's training objective: the two samplers, and the three terms on their samples."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor, nn

from skelbbc.core import parallel
from skelbbc.core.examples import Batch
from skelbbc.core.extras import Extras, beside
from skelbbc.core.losses import cross_entropy, label_logit
from skelbbc.core.norms import per_example
from skelbbc.core.sgld import sgld
from skelbbc.defenses.bbc.head_objective import HeadObjective, Outputs
from skelbbc.defenses.bbc.heads import victim_outputs
from skelbbc.defenses.bbc.settings import BBCSettings


class BBCObjective(HeadObjective):
    """Each head learns from its own chains."""

    settings: BBCSettings

    def losses(self, model: nn.Module, batch: Batch) -> Iterator[Tensor]:
        settings, (batch, labels, parts) = self.settings, self._divided(batch)
        clean, negatives, adversaries = self._outputs([part.inputs for part in parts], parts), None, None
        if settings.negative_weight:
            samples = [self.sample_negatives(head, part.inputs, part.extras) for head, part in enumerate(parts)]
            negatives = self._outputs(samples, parts)
        if settings.adversary_weight:
            moved = [self.sample_adversaries(n, part.inputs, part.labels, part.extras) for n, part in enumerate(parts)]
            adversaries = self._outputs(moved, parts)
            self._record(torch.cat(moved), batch.inputs, (adversaries[0].argmax(-1) != labels).flatten())
        for _ in range(settings.sghmc_steps):  # the samples are constants now, so these steps touch only the heads
            yield self.loss(labels, clean, negatives, adversaries)

    def loss(self, labels: Tensor, clean: Outputs, negatives: Outputs | None, adversaries: Outputs | None) -> Tensor:
        """Minus the weighted terms, plus the guards: a mean over examples, summed over heads.

        Term 3's `−λ·d` is left out, as it does not depend on the heads.
        """
        settings, penalties = self.settings, []

        def corrected(outputs: Outputs) -> Tensor:
            correction = self.heads(outputs[1])
            penalties.append(correction.square().sum(-1))
            return outputs[0] + correction

        logits = corrected(clean)
        loss = settings.clean_weight * cross_entropy(logits, labels)
        if negatives is not None:
            pool = torch.mean if settings.negative_term == "mean" else torch.logsumexp
            loss = loss + settings.negative_weight * (pool(corrected(negatives), -1) - pool(logits, -1))
        if adversaries is not None:
            moved = corrected(adversaries)
            term = cross_entropy(moved, labels) if settings.adversary_term == "ce" else -label_logit(moved, labels)
            loss = loss + settings.adversary_weight * term
        loss = loss + settings.correction_penalty * torch.stack(penalties).mean(0)
        return loss.mean(1).sum() + self.heads.prior_energy(settings.prior_scale) / self.examples

    def sample_negatives(self, head: int, like: Tensor, extras: Extras | None = None) -> Tensor:
        """Continue some of this head's persistent chains on `log Σ_y exp g(x)[y]`; a few restart from noise."""
        settings, name, count = self.settings, f"chains {head}", len(like)
        if settings.restart == 1 or not settings.buffer:
            return self._advance_negatives(head, self.domain.noise(like), extras)
        if name not in self.state:
            self.state[name] = self.domain.noise(like[torch.arange(max(settings.buffer, count)) % count])
        chains = self.state[name]
        rows = torch.randperm(len(chains), device=like.device)[:count]
        restarts = per_example(torch.rand(count, device=like.device) < settings.restart, like)
        start = torch.where(restarts, self.domain.noise(like), chains[rows])
        chains[rows] = self._advance_negatives(head, start, extras)
        return chains[rows]

    def _advance_negatives(self, head: int, start: Tensor, extras: Extras | None) -> Tensor:
        settings = self.settings
        gradient = self._gradient(head, lambda logits, rows: logits.logsumexp(-1), extras)
        return self._chain(
            start, start, gradient, settings.negative_steps, settings.negative_rate, settings.negative_noise
        )

    def sample_adversaries(self, head: int, clean: Tensor, labels: Tensor, extras: Extras | None = None) -> Tensor:
        """Chains on `g(x̃)[y] − λ·d(x, x̃)`, from a random perturbation of each example."""
        settings = self.settings
        if settings.adversary_class == "random":
            labels = torch.randint_like(labels, self.heads.second.shape[-1])
        distance = self.domain.distance(clean, settings.distance)
        climb = self._gradient(head, lambda logits, rows: label_logit(logits, labels[rows]), extras)

        def gradient(moved: Tensor) -> Tensor:
            return climb(moved).sub(distance.value_and_gradient(moved)[1], alpha=settings.distance_weight)

        start = clean + settings.start_radius * self.domain.unit * (2 * torch.rand_like(clean) - 1)
        return self._chain(
            start, clean, gradient, settings.adversary_steps, settings.adversary_rate, settings.adversary_noise
        )

    def _chain(
        self, start: Tensor, clean: Tensor, gradient: Callable[[Tensor], Tensor], steps: int, rate: float, noise: float
    ) -> Tensor:
        domain = self.domain
        return sgld(
            domain.constrain(start, clean),
            lambda moved: domain.constrain_gradient(gradient(moved), clean),
            steps=steps,
            rate=rate * domain.unit**2,
            noise=noise,
            max_drift=self.settings.max_drift * domain.unit,
            constrain=lambda moved: domain.constrain(moved, clean),
        )

    def _gradient(
        self, head: int, density: Callable[[Tensor, slice], Tensor], extras: Extras | None
    ) -> Callable[[Tensor], Tensor]:
        """The input gradient of `density` of the logits that this head's chains follow.

        Several processes draw the same random numbers, and divide only these passes through the victim.
        """
        settings = self.settings

        def gradient(points: Tensor, rows: slice) -> Tensor:
            points = points[rows].detach().requires_grad_()
            with beside(extras or {}, rows):
                logits, features = victim_outputs(self.victim, points, settings)
            each = logits + self.heads(features)
            if settings.follow == "head":
                followed = each[head]
            else:  # averaged probabilities have no energy to follow, so those ensembles use their mean logits
                followed = each.sum(0) if settings.ensemble == "logits" else each.mean(0)
            return torch.autograd.grad(density(followed, rows).sum(), points)[0]

        return lambda points: parallel.map_rows(partial(gradient, points), len(points))
