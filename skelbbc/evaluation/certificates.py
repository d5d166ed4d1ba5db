"""Proved radii: for a vote over Gaussian noise (Cohen, Rosenfeld and Kolter 2019), or from a model's own bounds."""

from dataclasses import dataclass, fields
from html import escape
from pathlib import Path
from typing import Self, cast

import numpy as np
import torch
from scipy import stats
from torch import Tensor, nn

from skelbbc.attacks.engine.attack import BATCH_SIZE
from skelbbc.core import parallel
from skelbbc.core.capabilities import Certifiable, has_certificate, has_domain, is_certifiable, shares_draws
from skelbbc.core.checkpoint import Checkpoint
from skelbbc.core.errors import DataError, UsageError
from skelbbc.core.examples import Batch, Examples, LabelledData, as_examples
from skelbbc.core.examples import check_counts as check_sizes
from skelbbc.core.generators import PerExampleGenerator
from skelbbc.core.metadata import using_metadata
from skelbbc.core.models import check_logits, device_of, freeze, full_precision
from skelbbc.core.progress import track
from skelbbc.core.seeds import check_seed
from skelbbc.core.threats import Threat
from skelbbc.evaluation.proofs import ProofDetails, prove
from skelbbc.evaluation.records import Accuracy, CertificateSummary
from skelbbc.evaluation.summary import mean_accuracy, wilson_interval

ABSTAIN = -1
DRAWS, CONFIDENCE = 1000, 0.999
_MOST_DRAWS = 10**7
_CHOOSING = 100  # further draws at most, which choose the class to certify


@dataclass(frozen=True)
class Certificates:
    """What `certify` proved, with one row for each example. No change within a radius alters the vote.

    Args:
        labels: The true classes.
        prediction: The class that is proved to have the majority, or -1 (`ABSTAIN`) if none is. Then the radii are 0.
        votes: How many draws gave the likeliest class.
        l2: The radius as the length of the whole change.
        radius: The same in the domain's measure: for motion, the root mean square of the joints' displacements.
        linf: The same as the largest change of every coordinate at once.

    Example:
        >>> labels, prediction, votes = torch.tensor([[0, 1], [0, -1], [990, 510]])
        >>> radii = torch.tensor([0.25, 0.0])
        >>> found = Certificates(labels, prediction, votes, 4 * radii, radii, radii / 2)
        >>> found
        <Certificates of 2 examples: certified accuracy 50.0%, abstained 50.0%, mean radius 0.125, median radius 0.125>
        >>> found.accuracy_at(0.2)["accuracy"], found.accuracy_at(0.2, "linf")["accuracy"]
        (0.5, 0.0)
    """

    labels: Tensor
    prediction: Tensor
    votes: Tensor
    l2: Tensor
    radius: Tensor
    linf: Tensor

    @classmethod
    def from_summary(cls, summary: CertificateSummary) -> Self:
        """Undoes `summarize_certificates`."""
        columns = dict(summary["examples"])
        return cls(*(torch.from_numpy(np.array(columns[each.name])) for each in fields(cls)))

    def accuracy_at(self, size: float, measure: str = "radius") -> Accuracy:
        """The examples that are right, and proved to stay so within `size`. `measure` is radius, l2 or linf."""
        return mean_accuracy(((self.prediction == self.labels) & (getattr(self, measure) >= size)).double())

    def _headline(self) -> dict[str, str]:
        """An example that is not right has a radius of 0."""
        if not len(right := self.prediction == self.labels):
            return {}
        radii = (self.radius * right).double()
        return {
            "certified accuracy": f"{right.double().mean():.1%}",
            "abstained": f"{(self.prediction == ABSTAIN).double().mean():.1%}",
            "mean radius": f"{radii.mean():.3g}",
            "median radius": f"{radii.quantile(0.5):.3g}",
        }

    def __repr__(self) -> str:
        metrics = ", ".join(f"{name} {value}" for name, value in self._headline().items())
        return f"<{type(self).__name__} of {len(self.labels)} examples{': ' * bool(metrics)}{metrics}>"

    def _repr_html_(self) -> str:
        """The table that a notebook shows."""
        caption = f"{type(self).__name__} of {len(self.labels)} examples, with radii in the data's units"
        rows = "".join(
            f"<tr><th>{escape(name.capitalize())}</th><td>{escape(value)}</td></tr>"
            for name, value in self._headline().items()
        )
        return f"<table><caption>{escape(caption)}</caption>{rows}</table>"


@dataclass(frozen=True, repr=False)
class DeterministicCertificates(Certificates):
    """Those of a model that bounds its own outputs. It never abstains, takes no `votes`, and `radius` is in the norm of
    `threat`. `l2` and `linf` are what follows from that radius in each norm.

    Args:
        threat: The budget that was asked for.
        details: For a certified guard, among others, the clean and certified accuracy `by_tau`.
    """

    threat: Threat
    details: ProofDetails

    @property
    def certified(self) -> Tensor:
        """Whether each answer, right or wrong, is proved to stay the same within `threat`."""
        return (self.radius >= self.threat.eps) & (self.radius > 0)

    @property
    def robust_accuracy(self) -> float:
        """The fraction that is right and certified."""
        return float((self.certified & (self.prediction == self.labels)).double().mean())

    def _headline(self) -> dict[str, str]:
        return {
            "clean accuracy": f"{(self.prediction == self.labels).double().mean():.1%}",
            f"certified accuracy at {self.threat.norm} {self.threat.eps:g}": f"{self.robust_accuracy:.1%}",
            "median radius": super()._headline()["median radius"],
        }


def can_certify(model: nn.Module) -> bool:
    """Whether it has a `domain`, and `draw(inputs, streams)`, the logits under Gaussian noise of deviation `sigma`."""
    return is_certifiable(model)


def check_counts(draws: int, confidence: float) -> None:
    if not 0.5 <= confidence < 1:
        raise UsageError(f"The confidence must be at least 0.5 and below 1, not {confidence}.")
    fewest = int(np.log2(1 / (1 - confidence))) + 1
    if not fewest <= draws <= _MOST_DRAWS:
        raise UsageError(f"At a confidence of {confidence}, a certificate takes {fewest} to {_MOST_DRAWS:,} draws.")


def proved_radius(votes: Tensor, draws: int, sigma: float, confidence: float) -> Tensor:
    """`σ·Φ⁻¹` of the Clopper-Pearson lower bound on the class's probability, or 0 where that is not above a half."""
    won = votes.numpy()
    bound = np.where(won > 0, stats.beta.ppf(1 - confidence, won.clip(min=1), draws - won + 1), 0)
    return torch.from_numpy(sigma * stats.norm.ppf(bound.clip(min=0.5)))


def certify(
    model: nn.Module,
    test: LabelledData,
    *,
    eps: float | str | None = None,
    norm: str | None = None,
    threshold: float | None = None,
    draws: int = DRAWS,
    confidence: float = CONFIDENCE,
    seed: int = 0,
    batch_size: int = BATCH_SIZE,
    checkpoint: Path | None = None,
    title: str = "Certifying",
) -> Certificates:
    """Prove for each example a radius within which no change alters a model's prediction.

    A `CertifiedGuard`'s certificates are deterministic. A smoothed model's are about the vote over endless draws of
    noise, which its own few draws approximate; only these use `draws`, `confidence` and `seed`.

    Args:
        model: A `CertifiedGuard`, or a defence that votes over Gaussian noise: a `Denoised` or a `Smoothing`.
        test: The examples: a split of a store, a pair `(inputs, labels)`, or a `Dataset` of such pairs.
        eps, norm: For a certified guard, the budget to give `robust_accuracy` at, such as `"10mm"`, and `linf` or `l2`.
            The default is the domain's L∞ budget.
        threshold: For a certified guard that rejects below this confidence. Its `details` then also have the accuracy
            that is proved never to be rejected.
        draws: The draws of noise for each example. More can prove larger radii.
        confidence: Each certificate is wrong with a chance of at most `1 - confidence`.
        seed: Decides the noise.
        batch_size: How many draws or examples are classified at once.
        checkpoint: A file that keeps the progress, so that the same call resumes.
        title: What the progress bar says.

    Returns:
        Each example's proved class and radius.

    Example:
        >>> images = torch.tensor([0.1, 0.9]).view(2, 1, 1, 1).expand(2, 3, 8, 8)
        >>> class IsBright(nn.Module):
        ...     def forward(self, images):
        ...         return (images.mean((1, 2, 3))[:, None] - 0.5) * torch.tensor([-1, 1])
        >>> smoothed = skelbbc.defenses.Smoothing(IsBright(), skelbbc.image.ImageDomain())
        >>> found = certify(smoothed, (images, [0, 1]), draws=100)
        >>> found.prediction.tolist(), found.votes.tolist(), round(float(found.l2[0]) / smoothed.sigma, 1)
        ([0, 1], [100, 100], 1.5)
    """
    if not can_certify(model):
        return _from_bounds(model, as_examples(test), eps, norm, threshold, batch_size, checkpoint, title)
    if (eps, norm, threshold) != (None, None, None):
        raise UsageError("Smoothing takes no eps, norm or threshold. Ask the result for `accuracy_at(size, measure)`.")
    check_counts(draws, confidence)
    check_seed(seed)
    if not (examples := as_examples(test)):
        raise DataError("There are no examples to certify.")
    frozen = freeze(model, fold=False)
    voter = cast(Certifiable, frozen)
    domain = voter.domain
    if any(map(shares_draws, frozen.modules())):
        batch_size = 1  # the bound needs independent votes
    device, saver = device_of(model), Checkpoint(checkpoint, shared=True)
    state = saver.load() or {"done": 0, "table": torch.zeros(len(examples), 4, dtype=torch.float64)}
    with saver.catching_signals(), track(title, len(examples), state["done"]) as report:
        for row in range(state["done"], len(examples)):  # each example's draws fill many batches
            one, streams = examples.batch([row]).to(device), PerExampleGenerator.of(examples.ids[[row]], seed, device)
            domain.check(one.inputs)
            chosen = _votes(voter, one, streams.fold_in("choose"), min(draws, _CHOOSING), batch_size).mode().values
            won = (_votes(voter, one, streams.fold_in("prove"), draws, batch_size) == chosen).sum()
            free = domain.constrain_gradient(torch.ones_like(one.inputs), one.inputs).sum()
            state["table"][row] = torch.stack([x.double() for x in (chosen, won, domain.points(one.inputs)[0], free)])
            state["done"] = row + 1
            report(row + 1, "")
            saver.offer(lambda: state)
    chosen, won, points, free = state["table"].unbind(1)
    l2 = proved_radius(won.long(), draws, voter.sigma, confidence)
    prediction = torch.where(l2 > 0, chosen.long(), ABSTAIN)
    return Certificates(examples.labels, prediction, won.long(), l2, l2 / points.sqrt(), l2 / free.sqrt())


def _from_bounds(
    model: nn.Module,
    examples: Examples,
    eps: float | str | None,
    norm: str | None,
    threshold: float | None,
    batch_size: int,
    checkpoint: Path | None,
    title: str,
) -> DeterministicCertificates:
    domain = model.domain if has_domain(model) else None
    if domain is None or not has_certificate(model, threat := domain.checked_threat(None, eps, norm)):
        raise UsageError(
            f"A {type(model).__name__} has no certificate{f' in {norm}' * bool(norm)}. Put it behind Denoised or "
            "Smoothing. A fitted CertifiedGuard has one in linf and l2, with nothing around it."
        )
    if not examples:
        raise DataError("There are no examples to certify.")
    check_sizes(batch_size=batch_size)
    prediction, radius, details = prove(
        cast(nn.Module, model), examples, threat, threshold, batch_size, checkpoint, title
    )
    linf = radius / examples[0][0].numel() ** 0.5 if threat.norm == "l2" else radius
    votes = torch.zeros_like(prediction)
    return DeterministicCertificates(examples.labels, prediction, votes, radius, radius, linf, threat, details)


@torch.no_grad()
def _votes(model: Certifiable, one: Batch, streams: PerExampleGenerator, count: int, batch_size: int) -> Tensor:
    """The classes of `count` draws, each with a stream of its own, so that neither batches nor processes matter."""
    numbers = torch.arange(count, device=one.inputs.device)

    def classes(numbers: Tensor) -> Tensor:
        copies = one[torch.zeros_like(numbers)]
        with using_metadata(copies.extras), full_precision(numbers.device):
            logits = model.draw(copies.inputs, PerExampleGenerator(streams.keys + numbers).fold_in("draw"))
        if not logits.isfinite().all():
            raise DataError("The model gives NaN or infinity under noise, so it has no certificate.")
        check_logits(logits, one.labels)
        return logits.argmax(1)

    return parallel.map_rows(lambda rows: torch.cat([*map(classes, numbers[rows].split(batch_size))]), count)


def summarize_certificates(found: Certificates, ids: list[str], budget: float) -> CertificateSummary:
    """JSON data. `robust_accuracy` is certified against every change of up to `budget` in each coordinate.

    Deterministic certificates have a budget of their own, in either norm.
    """
    right, count = found.prediction == found.labels, len(found.labels)
    covered = found.certified if isinstance(found, DeterministicCertificates) else found.linf >= budget
    clean, robust = int(right.sum()), int((right & covered).sum())
    radii = found.radius * right
    steps = radii[right].unique()
    left = (right.sum() - torch.searchsorted(radii[right].sort().values, steps, right=True)).double() / count
    return {
        "count": count,
        "clean_accuracy": clean / count,
        "clean_interval": wilson_interval(clean, count),
        "abstained": float((found.prediction == ABSTAIN).double().mean()),
        "mean_radius": float(radii.mean()),
        "median_radius": float(radii.quantile(0.5)),
        "budget": budget,
        "robust_accuracy": robust / count,
        "robust_interval": wilson_interval(robust, count),
        "curve": {"x": [0.0, *steps.tolist()], "y": [clean / count, *left.tolist()]},
        "examples": {
            "ids": ids,
            "labels": found.labels.tolist(),
            "prediction": found.prediction.tolist(),
            "votes": found.votes.tolist(),
            "l2": found.l2.tolist(),
            "radius": found.radius.tolist(),
            "linf": found.linf.tolist(),
        },
    }
