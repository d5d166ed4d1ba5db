"""A Gaussian around each of BBC's heads (SWAG, Maddox et al. 2019), from which TASAR draws."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from skelbbc.core.domain import Domain
from skelbbc.core.errors import DataError
from skelbbc.core.examples import LabelledData, check_counts
from skelbbc.core.generators import PerExampleGenerator
from skelbbc.core.models import freeze
from skelbbc.defenses.bbc.heads import Heads
from skelbbc.defenses.bbc.model import BBC
from skelbbc.defenses.bbc.objective import BBCObjective
from skelbbc.defenses.bbc.settings import BBCSettings, HeadSettings


class HeadPosterior:
    """The mean and the standard deviation of each weight of some heads that read logits. It takes its `weights()`."""

    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        self._weights, (heads, _, classes) = dict(weights), weights["mean.first"].shape
        with torch.random.fork_rng(devices=[]):  # only its layers serve, with the weights of each call
            self._heads = Heads(classes, classes, HeadSettings(heads=heads))

    def weights(self) -> dict[str, Tensor]:
        return dict(self._weights)

    def mean_logits(self, logits: Tensor) -> Tensor:
        """(heads, examples, classes), with each head at its mean weights."""
        return self.drawn_logits(logits, draws=1, spread=0, key=0)

    def drawn_logits(self, logits: Tensor, draws: int, spread: float, key: int) -> Tensor:
        """(draws·heads, examples, classes), at `spread` times the standard deviation. `key` decides the draws."""
        if (classes := self._heads.first.shape[1]) != logits.shape[1]:
            raise DataError(f"These heads were fitted on {classes} classes, but the model has {logits.shape[1]}.")
        streams, drawn = PerExampleGenerator(torch.arange(draws, device=logits.device)).fold_in(key), {}
        for name, _ in self._heads.named_parameters():
            mean, deviation = (self._weights[f"{part}.{name}"].to(logits) for part in ("mean", "deviation"))
            drawn[name] = (mean + spread * deviation * streams.fold_in(name).normal(mean.shape)).flatten(0, 1)
        corrections: Tensor = torch.func.functional_call(self._heads, drawn, (logits,))
        return logits + corrections


class _MomentsObjective(BBCObjective):
    """Also sums each weight and its square over the second half of the sampler's steps."""

    def adjust(self, model: nn.Module) -> None:
        super().adjust(model)
        if self.step >= self.steps // 2:
            for name, weight in self.heads.named_parameters():
                powers = torch.stack([weight.detach().double() ** power for power in range(3)])
                self.state[f"sums {name}"] = self.state.get(f"sums {name}", 0) + powers

    def posterior(self) -> HeadPosterior:
        weights = {}
        for name, _ in self.heads.named_parameters():
            count, total, squares = self.state[f"sums {name}"].cpu()
            weights[f"mean.{name}"] = (total / count).float()
            weights[f"deviation.{name}"] = (squares / count - (total / count) ** 2).clamp(min=0).sqrt().float()
        return HeadPosterior(weights)


class _RecordedBBC(BBC):
    title = "TASAR's heads"

    def objective(self, heads: Heads, examples: int) -> BBCObjective:
        self.moments = _MomentsObjective(freeze(self.victim), heads, self.domain, self.settings, examples)
        return self.moments


def fit_head_posterior(
    surrogate: nn.Module, domain: Domain, train: LabelledData, *, heads: int = 3, iterations: int = 20, seed: int = 0
) -> HeadPosterior:
    """Fit the heads that `TASAR` draws from, behind a frozen surrogate.

    They are BBC's heads and sampler on the cross-entropy alone. Each weight's mean and standard deviation are taken
    over the second half of the iterations (SWAG, Maddox et al. 2019).

    Args:
        surrogate: The classifier on which the attack will craft its examples. It is left as it is.
        domain: The kind of data, such as a store's `.domain`.
        train: The attacker's labelled examples: a split of a store, a `Dataset`, or a pair `(inputs, labels)`.
        heads: The number of heads.
        iterations: The batches of 32 examples for each head.
        seed: Decides all random draws.

    Returns:
        The `posterior` of `TASAR`.

    Example:
        >>> data = skelbbc.open_data("synthetic")
        >>> surrogate = nn.Sequential(nn.Flatten(), nn.Linear(60 * 25 * 3, 13))  # any classifier of its clips
        >>> posterior = fit_head_posterior(surrogate, data.domain, data.split("train"), iterations=2)
        >>> posterior.mean_logits(torch.zeros(4, 13)).shape
        torch.Size([3, 4, 13])
    """
    check_counts(heads=heads, iterations=iterations)
    plain = BBCSettings(heads=heads, iterations=iterations, negative_weight=0, adversary_weight=0, correction_penalty=0)
    return _RecordedBBC(surrogate, domain, plain).fit(train, seed=seed).moments.posterior()
