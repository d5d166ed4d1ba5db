"""Deterministic certificates for a set of examples: each one's radius, and the accuracy that is proved at a budget."""

from pathlib import Path
from typing import NamedTuple, NotRequired, TypedDict, cast

import torch
from torch import Tensor, nn

from skelbbc.core import parallel
from skelbbc.core.capabilities import HasCertificate
from skelbbc.core.checkpoint import Checkpoint
from skelbbc.core.errors import DataError
from skelbbc.core.examples import Batch, Examples
from skelbbc.core.metadata import using_metadata
from skelbbc.core.models import accuracies_of, check_logits, device_of, freeze, full_precision
from skelbbc.core.progress import track
from skelbbc.core.threats import Threat
from skelbbc.defenses import CertifiedGuard
from skelbbc.defenses.certified.shortlist import STEPS, chosen, shortlisted

_WIDEST_TAU = 3.0  # that is tried, unless twice the guard's own is more
_MOST_TAUS = 200


class TauRow(TypedDict):
    """What a certified guard would reach with this τ."""

    tau: float
    clean_accuracy: float
    balanced_accuracy: float
    certified_accuracy: float


class ProofDetails(TypedDict):
    """What a deterministic certificate reports beyond one from smoothing."""

    norm: str  # of the budget and the radii
    threshold: NotRequired[float]  # below which the model rejects
    accepted_accuracy: NotRequired[float]  # also proved never to fall below that
    tau: NotRequired[float]  # this and the rest are a certified guard's
    victim_accuracy: NotRequired[float]
    by_tau: NotRequired[list[TauRow]]


class Proved(NamedTuple):
    prediction: Tensor
    radius: Tensor
    details: ProofDetails


def prove(
    model: nn.Module,
    examples: Examples,
    threat: Threat,
    threshold: float | None,
    batch_size: int,
    checkpoint: Path | None,
    title: str,
) -> Proved:
    """For a model that has a certificate for `threat`. The radii are about its class, whatever the `threshold`."""
    frozen, device, saver = freeze(model, fold=False), device_of(model), Checkpoint(checkpoint, shared=True)
    state = saver.load() or {"done": 0, "table": torch.empty(0)}
    with saver.catching_signals(), track(title, len(examples), state["done"]) as report:
        while (start := state["done"]) < len(examples):
            end = min(start + batch_size * parallel.size(), len(examples))
            batch = examples.batch(range(start, end)).to(device)
            rows = parallel.map_rows(lambda own: _rows(frozen, batch[own], threat, threshold), end - start)  # noqa: B023
            if not start:
                state["table"] = rows.new_zeros(len(examples), rows.shape[1])
            state["table"][start:end], state["done"] = rows, end
            report(end, "")
            saver.offer(lambda: state)
    table, labels = state["table"], examples.labels
    prediction, radius, accepted = table[:, 0].long(), table[:, 1], table[:, 2].bool()
    details: ProofDetails = {"norm": threat.norm}
    if threshold is not None:
        details["threshold"] = threshold
        details["accepted_accuracy"] = float((accepted & (prediction == labels)).double().mean())
    if isinstance(frozen, CertifiedGuard):
        small, victim = table[:, 4:].float().chunk(2, 1)
        details["tau"], details["victim_accuracy"] = frozen.tau, accuracies_of(victim.argmax(1), labels)["accuracy"]
        details["by_tau"] = _by_tau(small, victim, table[:, 3], labels, frozen.tau)
    return Proved(prediction, radius, details)


@torch.no_grad()
def _rows(model: nn.Module, batch: Batch, threat: Threat, threshold: float | None) -> Tensor:
    """The prediction, its radius, and whether it is certified above the threshold. A certified guard adds its least
    margin, and both networks' logits."""
    inputs, more = batch.inputs, list[Tensor]()
    with using_metadata(batch.extras), full_precision(inputs.device):
        if isinstance(model, CertifiedGuard):
            margins, radius = model.proof(inputs, threat)
            small, victim = model.network(inputs), model.victim(inputs)
            logits, accepted = shortlisted(small, victim, model.shortlist_width), model.holds(margins, threshold)
            more = [margins.amin(1), small, victim]
        else:
            prover = cast(HasCertificate, model)
            radius, accepted = prover.certified_radius(inputs, threat), prover.certified(inputs, threat, threshold)
            logits = model(inputs)
    if logits.isnan().any():
        raise DataError("The model gives NaN for an example, so it has no certificate.")
    check_logits(logits, batch.labels)
    return torch.column_stack([column.double().cpu() for column in (logits.argmax(1), radius, accepted, *more)])


def _by_tau(small: Tensor, victim: Tensor, margin: Tensor, labels: Tensor, own: float) -> list[TauRow]:
    steps = round(STEPS * max(_WIDEST_TAU, 2 * own))
    rows: list[TauRow] = []
    for tau in sorted({own, *(step / STEPS for step in range(0, steps + 1, 1 + steps // _MOST_TAUS))}):
        predictions = chosen(small, victim, width := small.new_tensor(tau))
        clean, certified = accuracies_of(predictions, labels), (predictions == labels) & (margin > float(width))
        rows.append(
            {
                "tau": tau,
                "clean_accuracy": clean["accuracy"],
                "balanced_accuracy": clean["balanced"],
                "certified_accuracy": int(certified.sum()) / len(labels),
            }
        )
    return rows
