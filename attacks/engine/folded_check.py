"""Checking the fast form that an attack queried against the target model, at the points where the attack ended."""

import torch
from torch import Tensor, nn

from skelbbc.attacks.engine.search import Answer, Search, Setup
from skelbbc.core.capabilities import can_fold
from skelbbc.core.freezing import fast_path_settings
from skelbbc.core.generators import PerExampleGenerator
from skelbbc.core.metadata import using_metadata
from skelbbc.core.models import call
from skelbbc.core.precision import full_precision
from skelbbc.core.stand_ins import smooth_values

_FLOAT32, _BFLOAT16 = 0.01, 0.15  # of the range of an example's logits, by which rounding may move one


def is_folded(setup: Setup) -> bool:
    fast = fast_path_settings().enabled and can_fold(setup.target_model)
    return fast and not setup.transfer and setup.surrogate is not setup.target_model


@torch.no_grad()
def forms_agree(search: Search, form: nn.Module, coarse: bool = False) -> bool:
    """The answers that the search has had anyway are compared first, so that the check costs no query. Where those
    differ, as they may by a close vote or by noise, both forms are asked again, for smooth values and equal draws.
    `coarse` says that the answers were in bfloat16."""
    if not search.last_answers:
        return True
    last = Answer(*(torch.cat(column)[-search.places :] for column in zip(*search.last_answers, strict=True)))
    setup, device = search.setup, last.points.device

    def logits(model: nn.Module) -> Tensor:
        taken = coarse and model is form  # only a pass that takes a gradient is in bfloat16
        with torch.random.fork_rng([device] * (device.type == "cuda")), torch.set_grad_enabled(taken):
            return call(model, last.points.detach().requires_grad_(taken), PerExampleGenerator(last.keys)).detach()

    def close(real: Tensor, fast: Tensor) -> bool:
        real, fast = (each.float().nan_to_num(0, 0, 0) for each in (real, fast))
        spans = (real.amax(1) - real.amin(1)).clamp(min=1)
        gaps = (fast - fast.mean(1, keepdim=True) - real + real.mean(1, keepdim=True)).abs().amax(1)
        return bool((gaps <= (_BFLOAT16 if coarse else _FLOAT32) * spans).all())

    with using_metadata(search.extras, last.rows), full_precision(device):
        if form is setup.surrogate and close(logits(setup.target_model), last.logits):
            return True
        with smooth_values():
            return close(logits(setup.target_model), logits(form))
