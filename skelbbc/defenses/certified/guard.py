"""The certified guard: any frozen victim, and a proof for each clip that no attack in a budget changes the answer."""

import math
from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Self, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from skelbbc.core.capabilities import has_hooks
from skelbbc.core.domain import Domain
from skelbbc.core.errors import DataError, UsageError
from skelbbc.core.examples import Examples, LabelledData, as_examples
from skelbbc.core.models import device_of, predict, weights_error
from skelbbc.core.precision import full_precision
from skelbbc.core.progress import log
from skelbbc.core.threats import L2, Linf, Threat
from skelbbc.defenses.certified import proofs
from skelbbc.defenses.certified.network import BoundedNetwork
from skelbbc.defenses.certified.settings import CertifiedGuardSettings
from skelbbc.defenses.certified.shortlist import chosen, shortlisted, smallest_tau
from skelbbc.defenses.certified.training import CertifiedObjective, TrainingForm
from skelbbc.defenses.loading import required_weight
from skelbbc.defenses.post_train.base import WithSmallNetwork
from skelbbc.defenses.post_train.guard import BothBranches
from skelbbc.motion import MotionDomain
from skelbbc.training.loop import seeded

_HELD_OUT = 8  # one training example in this many chooses τ, if there are no validation examples
_FEW = 3  # validation clips: a τ that gains no more over 0 gets a warning


class CertifiedGuard(WithSmallNetwork[CertifiedGuardSettings]):
    """A small network with proven bounds draws up a shortlist of classes, and the victim chooses among them.

    The shortlist has every class whose logit is within `tau` of the best. Where one class leads by more than `tau` at
    every point within a budget, no output of the victim can change the answer. So the certificate is deterministic, and
    holds for any victim. `fit` trains the network and chooses `tau`, and needs no gradients of the victim. Assigning to
    `tau` trades clean against certified accuracy, with no new training. It is for motion only.

    Args:
        victim: The classifier to defend. A frozen copy is kept, so the original never changes.
        domain: The kind of data, such as a store's `.domain`.
        settings: A `CertifiedGuardSettings`.

    Example:
        >>> data = skelbbc.open_data("synthetic")
        >>> victim = nn.Sequential(nn.Flatten(), nn.Linear(60 * 25 * 3, 13))  # any classifier of its clips
        >>> quick = skelbbc.defenses.CertifiedGuardSettings(width=16, epochs=2, tau=0)
        >>> defended = CertifiedGuard(victim, data.domain, quick).fit(data.split("train").limit(130))
        >>> clips, threat = data.batch(range(4)).inputs, skelbbc.Linf("5mm")
        >>> torch.equal(defended.certified(clips, threat), defended.certified_radius(clips, threat) >= 0.005)
        True
    """

    kind, Settings, Objective = "certified-guard", CertifiedGuardSettings, CertifiedObjective
    shortlist_width: Tensor

    def __init__(self, victim: nn.Module, domain: Domain, settings: CertifiedGuardSettings | None = None) -> None:
        super().__init__(victim, domain, settings)
        if not isinstance(domain, MotionDomain):
            raise UsageError(
                f"{self.kind} is for motion, not {domain.subject}. The defence `guard` takes those too, and `certify` "
                "proves radii for them by smoothing."
            )
        self.threat = domain.threat(self.settings.norm, self.settings.eps)
        self.register_buffer("shortlist_width", torch.zeros((), device=device_of(self.victim)))

    @property
    def tau(self) -> float:
        """How far behind the small network's best logit a class may be, and still be open to the victim."""
        return float(str(np.float32(self.shortlist_width.item())))  # 0.35, and not 0.3499999940

    @tau.setter
    def tau(self, value: float) -> None:
        if not 0 <= value <= torch.finfo(torch.float32).max:
            raise UsageError(f"tau must be finite, and 0 or more, not {value}.")
        self.shortlist_width.fill_(value)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.logits_and_features(inputs)[0]

    def logits_and_features(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """The features are the small network's logits and the answer's. Heads that read them have no certificate."""
        # The proof allows for float32's rounding, and not for that of autocast or TF32. A traced graph has no switches.
        with nullcontext() if torch.compiler.is_compiling() else full_precision(inputs.device):
            small = self.network(inputs)  # first, as a victim might write to its input
        logits = shortlisted(small, self.victim(inputs), self.shortlist_width)
        return logits, torch.cat([small, logits], 1)

    def parts(self) -> dict[str, nn.Module]:
        return {"the small network": self.network, "both branches": BothBranches(self.victim, self.network)}

    def covers(self, threat: Threat) -> bool:
        """Whether it can prove anything within such a threat: an L∞ or L2 ball, for a network in float32 or float64."""
        if type(threat) not in (Linf, L2) or type(self.small) is not BoundedNetwork:
            return False
        unchanged = type(self).logits_and_features is CertifiedGuard.logits_and_features
        precise = all(weight.dtype in (torch.float32, torch.float64) for weight in self.small.parameters())
        return unchanged and precise and not any(map(has_hooks, self.small.modules()))

    def certified(self, inputs: Tensor, threat: Threat, threshold: float | None = None) -> Tensor:
        """For each clip, whether it is proved that no change within `threat` alters the answer, right or wrong.

        With a `threshold`, the answer's confidence must also be proved never to fall below it.
        """
        return self.holds(proofs.margins_within(self._bounded(inputs, threat), inputs, threat), threshold)

    def certified_radius(self, inputs: Tensor, threat: Threat, threshold: float | None = None) -> Tensor:
        """For each clip, the largest budget that is proved in the norm of `threat`, in the data's units."""
        return self.proof(inputs, threat, threshold).radius

    def proof(self, inputs: Tensor, threat: Threat, threshold: float | None = None) -> proofs.Proof:
        """The radii, and the bounds at the budget, from which `holds` tells what is certified."""
        network, tau = self._bounded(inputs, threat), float(self.shortlist_width)
        return proofs.prove(network, inputs, threat, tau, threshold, self.domain.unit)

    def holds(self, margins: Tensor, threshold: float | None = None) -> Tensor:
        return proofs.holds(margins, float(self.shortlist_width), threshold)

    def _bounded(self, inputs: Tensor, threat: Threat) -> BoundedNetwork:
        network = cast(BoundedNetwork, self.network)
        if not self.covers(self.domain.checked_threat(threat)):
            raise UsageError(
                f"This guard has no certificate for {self.domain.format_threat(threat)}. It proves L∞ and L2 budgets, "
                "for an unchanged network in float32."
            )
        self.domain.check(inputs)
        if inputs.shape[3:] != self.shape[2:]:
            raise DataError(f"This guard takes poses {tuple(self.shape[2:])}, not {tuple(inputs.shape[3:])}.")
        return network

    def fit(
        self,
        train: LabelledData | Tensor | NDArray[np.generic],
        val: LabelledData | None = None,
        *,
        seed: int = 0,
        checkpoint: Path | None = None,
    ) -> Self:
        """Train the network on `train`, and choose `tau` on `val` unless the settings give it.

        Without `val`, an eighth of `train` is held out for that. With `labels` off, `train` may be the inputs alone.
        """
        if self.settings.tau is not None:
            super().fit(train, seed=seed, checkpoint=checkpoint)
            self.tau = self.settings.tau
        else:
            if val is None or not len(val := as_examples(val)):
                train, val = self._divided(self._labelled(train))
            super().fit(train, seed=seed, checkpoint=checkpoint)
            self._choose_tau(self._labelled(val))
        self.summary["tau"] = self.tau
        return self

    def _divided(self, examples: Examples) -> tuple[Examples, Examples]:
        """No class loses its last example."""
        candidates = examples.limit(max(1, len(examples) // _HELD_OUT))
        spare = examples.labels.bincount()[candidates.labels] > candidates.labels.bincount()[candidates.labels]
        held = np.isin(examples.ids, candidates.ids[spare.numpy()])
        if not held.any():
            raise UsageError("There are no validation clips to choose tau on, and too few to hold any out. Set tau.")
        log.info("There are no validation clips, so %d training clips are held out to choose τ.", held.sum())
        return examples.subset(np.flatnonzero(~held)), examples.subset(np.flatnonzero(held))

    def _choose_tau(self, val: Examples) -> None:
        small, victim = (predict(model, val, self.settings.batch_size) for model in (self.network, self.victim))
        self.tau = smallest_tau(small, victim, val.labels, self.settings.max_loss)
        own, alone, victims = (
            int((predictions == val.labels).sum())
            for predictions in (chosen(small, victim, self.shortlist_width.cpu()), small.argmax(1), victim.argmax(1))
        )
        log.info(
            "τ is %g. Of %d validation clips it gets %d right, and the victim %d.", self.tau, len(val), own, victims
        )
        if self.tau and own - alone <= _FEW:
            log.warning(
                "This τ rests on very few clips: with τ = 0 it gets %d right, and certifies more. `certify --on val` "
                "shows the trade, and --tau sets another. More validation clips would make the choice surer.",
                alone,
            )

    def _build(self, shape: torch.Size, classes: int, seed: int) -> BoundedNetwork:
        with seeded(torch.device("cpu"), seed, 0):
            return BoundedNetwork(shape, classes, self.settings.width).to(device_of(self.victim))

    def _train(self, network: nn.Module, examples: Examples, seed: int, checkpoint: Path | None) -> None:
        with seeded(torch.device("cpu"), seed, 0):
            form = TrainingForm(self.shape, self.network.head.out_features, self.settings.width, self.domain.unit)
        super()._train(form.to(device_of(network)), examples, seed, checkpoint)
        network.load_state_dict(form.plain_weights())

    def weights(self) -> dict[str, Tensor]:
        """The small network's, the shape of an input, and `tau`."""
        return {**super().weights(), "tau": self.shortlist_width.clone()}

    def load_weights(self, weights: Mapping[str, Tensor]) -> Self:
        tau = required_weight(self, weights, "tau")
        if tau.ndim or not 0 <= tau < math.inf:
            raise weights_error(self, "'tau' should be one number, 0 or more")
        super().load_weights({key: value for key, value in weights.items() if key != "tau"})
        self.tau = float(tau)
        return self
