"""Whether training on a CPU is to be in mixed precision, when its settings leave that open."""

import copy
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from skelbbc.core import bfloat16, machine, parallel
from skelbbc.core.checkpoint import Checkpoint
from skelbbc.core.examples import Batch, Examples
from skelbbc.core.metadata import using_metadata
from skelbbc.core.models import device_of, fast_path_settings
from skelbbc.core.progress import log
from skelbbc.core.trial import architecture
from skelbbc.training.loop import seeded
from skelbbc.training.settings import TrainingSettings

_LONG = 100  # steps, below which measuring would cost more than it saves
_GAIN = 1.2  # how many times faster bfloat16 must be
_EXAMPLES = 16


def training_precision(
    settings: TrainingSettings, model: nn.Module, examples: Examples, steps: int, checkpoint: Path | None, title: str
) -> torch.dtype:
    """A job that is resumed from `checkpoint` keeps the choice that it began with."""
    device = device_of(model)
    if settings.precision != "auto" or device.type != "cpu":
        return settings.dtype_on(device)
    if saved := Checkpoint(checkpoint, shared=True).load():
        chosen = bool(saved.get("cpu_bfloat16"))
        if chosen and not bfloat16.cpu_is_faster_in_bfloat16():
            log.warning("%s began in bfloat16, and so goes on in it, though it is slow on this processor.", title)
    else:
        path = fast_path_settings()
        allowed = steps >= _LONG and path.enabled and path.bfloat16 is not False
        chosen = allowed and parallel.on_rank_zero(partial(_suits_bfloat16, model, examples, settings.batch_size))
        if chosen:
            log.info("%s in bfloat16, which is faster on this processor. --set precision=float32 avoids it.", title)
    return torch.bfloat16 if chosen else torch.float32


def _suits_bfloat16(model: nn.Module, examples: Examples, batch_size: int) -> bool:
    """Whether a step is faster so, and moves the weights the same way."""
    if not bfloat16.cpu_is_faster_in_bfloat16():
        return False
    with suppress(Exception):  # if the model fails in float32 too, its training says why
        count = min(_EXAMPLES, batch_size, len(examples))
        batch = examples.batch([number * len(examples) // count for number in range(count)])
        gradient = partial(_weight_gradient, copy.deepcopy(model).train(), batch)
        jobs = {"float32": partial(gradient, False), "bfloat16": partial(gradient, True)}
        faster = machine.fastest(["training", architecture(model), list(batch.inputs.shape)], jobs, _GAIN)
        return faster == "bfloat16" and bfloat16.directions_agree(gradient(False), gradient(True))
    return False


def _weight_gradient(model: nn.Module, batch: Batch, mixed: bool) -> Tensor:
    """Of the cross-entropy, as one row."""
    with seeded(batch.inputs.device, 0), torch.enable_grad(), using_metadata(batch.extras):
        with torch.autocast("cpu", torch.bfloat16, enabled=mixed):
            logits = model(batch.inputs)
        weights = [each for each in model.parameters() if each.requires_grad]
        loss = nn.functional.cross_entropy(logits.float(), batch.labels)
        return torch.cat([each.flatten() for each in torch.autograd.grad(loss, weights, materialize_grads=True)])[None]
