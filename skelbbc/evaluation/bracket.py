"""The lower end of the bracket: the examples that a model certifies, of which a few are attacked as a check."""

import numpy as np
import torch
from torch import nn

from skelbbc.core.capabilities import has_certificate
from skelbbc.core.errors import SkelbbcError
from skelbbc.core.metadata import using_metadata
from skelbbc.core.models import freeze, full_precision
from skelbbc.evaluation.effort import random_audit
from skelbbc.evaluation.records import Bracket
from skelbbc.evaluation.summary import wilson_interval
from skelbbc.evaluation.worst_case import Certified, WorstCase

_CHECKED = 16  # certified examples that are attacked in full, at the least


class BrokenCertificate(SkelbbcError):
    """An attack has broken an example that the model had certified."""


@torch.no_grad()
def find_certified(worst_case: WorstCase, model: nn.Module) -> Certified | None:
    """The examples whose right answer is proved within the threat. None if the model proves nothing there."""
    proves = has_certificate(model, worst_case.threat)
    if not proves:
        return None
    evaluated, proved = worst_case.evaluated, torch.zeros_like(worst_case.correct)
    prover = freeze(model, fold=False)
    assert has_certificate(prover, worst_case.threat)
    for rows in (worst_case.clean.accuracy == 1).nonzero()[:, 0].split(evaluated.batch_size):
        if len(rows):
            batch = worst_case.examples.batch(np.asarray(rows)).to(evaluated.device)
            with using_metadata(batch.extras), full_precision(evaluated.device):
                proved[rows] = prover.certified(batch.inputs, worst_case.threat).cpu()
    return Certified(proved, random_audit(worst_case, proved, _CHECKED))


def check_certificates(worst_case: WorstCase) -> None:
    """Every attack counts, stored ones too, and so does a single wrong draw of a randomised model."""
    if worst_case.certified is None or not (broken := worst_case.certified.proved & (worst_case.accuracy < 1)).any():
        return
    row = int(broken.nonzero()[0])
    title, results = worst_case.folders[int(worst_case.source[row])]
    raise BrokenCertificate(
        f"{worst_case.storage.title}: its certificate is unsound, so trust none of its certified figures. "
        f"{int(broken.sum())} examples that it certifies at {worst_case.domain.format_threat(worst_case.threat)} were "
        f"broken within that budget, such as '{worst_case.examples.ids[row]}' by {title}"
        + (f", in {results.path}." if worst_case.storage.key else ".")
    )


def bracket(worst_case: WorstCase) -> Bracket:
    if worst_case.certified is None:
        return {}
    proved = worst_case.certified.proved
    return {
        "certified_accuracy": float(proved.double().mean()),
        "certified_interval": wilson_interval(int(proved.sum()), len(proved)),
        "certificates_checked": int(worst_case.certified.checked.sum()),
    }
