"""Finding out, on a few real clips, how a user's model is to be called and what it returns."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from skelbbc.classifiers.own.black_boxes import BlackBox
from skelbbc.classifiers.own.interface import Interface, Problem
from skelbbc.classifiers.own.model import OwnModel
from skelbbc.classifiers.own.outputs import LastSquashing
from skelbbc.core import plugins
from skelbbc.core.errors import DataError, UsageError
from skelbbc.core.examples import Batch
from skelbbc.core.extras import beside
from skelbbc.core.losses import margin
from skelbbc.core.models import device_of, freeze
from skelbbc.core.progress import log


def wrap(
    model: Callable[..., Any],
    problem: Problem,
    batch: Batch,
    interface: Interface | None = None,
    name: str = "The model",
) -> OwnModel:
    """An `nn.Module` or a function as a victim, in eval mode. It is tried on `batch`, which is a few of the clips."""
    (interface := interface or Interface()).check(problem)
    module = model if isinstance(model, nn.Module) else BlackBox(model, interface.classes or problem.classes)
    if interface.scores and not problem.has_scores:
        raise UsageError("--scores: this data has no keypoint scores.")
    if any(part.training and re.search("Dropout|BatchNorm", type(part).__name__) for part in module.modules()):
        log.info("%s: it came in train mode. It is measured and attacked in eval mode.", name)
    module.eval()
    if interface.layout is None:
        is_graph = any(kind.__name__ == "MessagePassing" for part in module.modules() for kind in type(part).__mro__)
        interface = replace(interface, layout="pyg" if is_graph and problem.joints else problem.layout)
    if problem.shape[0] > 1 and "T" in str(interface.layout) and "M" not in str(interface.layout):
        log.warning("%s: its layout has no M, so it sees only the first of %d persons.", name, problem.shape[0])
    batch = batch.to(device_of(module))
    with torch.no_grad(), torch.random.fork_rng(devices=[]), beside(batch.extras):
        own = _called(module, name, problem, interface, batch.inputs)
        with plugins.explained(f"{name}: cannot be copied, as attacks need"):
            freeze(module, fold=False)
        own = _understood(own, problem, batch.inputs)
        _check(own, batch)
    return own.eval()


def _called(module: nn.Module, name: str, problem: Problem, interface: Interface, clips: Tensor) -> OwnModel:
    """With the scores or without, whichever works. Source coordinates come with them by preference."""
    likely = problem.has_scores and interface.coordinates == "source"
    choices = [interface.scores] if interface.scores is not None else [likely, not likely][: 1 + problem.has_scores]
    errors = []
    for scores in choices:
        own = OwnModel(module, name, problem, replace(interface, scores=scores), False).to(clips.device)
        try:
            own.raw(inputs := own.feed(clips))
        except DataError as error:
            errors.append(error)
            continue
        values = f"{interface.coordinates} coordinates" if problem.joints else "[0, 1]"
        how = f"{own.layout} {tuple(inputs.shape)} in {values}{', with scores' * scores}"
        log.info("%s: takes %s", name, how)
        return own
    raise errors[0]


def _understood(own: OwnModel, problem: Problem, clips: Tensor) -> OwnModel:
    inputs, name, count = own.feed(clips), own.name, len(problem.classes)
    with LastSquashing() as last:
        output = own.raw(inputs)
    if output.numel() > 1 and (output.shape[0] != len(inputs) or output.squeeze().ndim > 2):
        raise DataError(
            f"{name}: returns {tuple(output.shape)} for {len(inputs)} {problem.domain.noun}s, not a row for each. "
            "Check --layout."
        )
    rows, kind = output.reshape(len(inputs), -1), own.interface.output
    if not rows.isfinite().all():
        raise DataError(f"{name}: returns NaN or infinity for clean {problem.domain.noun}s.")
    if kind is None and not rows.is_floating_point():
        kind = "labels"
    elif kind is None:
        # Logits may happen to lie between 0 and 1, but not for wild inputs too.
        wild = [own.raw(scale * inputs.abs().max() * torch.randn_like(inputs)) for scale in (1, 1e3, -1e3)]
        bounded = not any(((values < 0) | (values > 1)).any() for values in (rows, *wild))
        whole = rows.shape[1] == 1 or bool(((rows.sum(1) - 1).abs() < 1e-2).all())
        kind = "probabilities" if last.gave(output) or (bounded and whole) else "logits"
    if rows.shape[1] not in ((1,) if kind == "labels" else (count, *[1] * (count == 2))):
        shown = ", ".join(problem.classes[:8]) + ", …" * (count > 8)
        raise DataError(
            f"{name}: has {rows.shape[1]} outputs, but the data has {count} classes ({shown}). "
            "Use data with the model's classes, or change its outputs with --arg."
        )
    unsquash = kind == "probabilities" and own.has_gradients and last.gave(output)
    if unsquash:
        log.info("%s: returns probabilities. The logits before its last softmax or sigmoid are used.", name)
    elif kind != "logits":
        risk = " Where they round to 0 or 1, gradients vanish and robustness is overstated; return logits if you can."
        log.warning("%s: returns %s.%s", name, kind, risk * (own.has_gradients and kind == "probabilities"))
    if rows.shape[1] == 1 and kind != "labels":
        first, second = own.interface.classes or problem.classes
        log.warning(
            "%s: its one output is taken to mean '%s'. For the reverse, give --classes %s,%s.",
            name,
            second,
            second,
            first,
        )
    return OwnModel(own.model, name, problem, replace(own.interface, output=kind), unsquash).to(clips.device)


def _check(own: OwnModel, batch: Batch) -> None:
    logits = own(batch.inputs)
    if not torch.allclose(own(batch.inputs), logits, rtol=1e-4, atol=1e-5):
        log.warning(
            "%s: its outputs are random in eval mode too, as with F.dropout without training=self.training. "
            "Attacks are weak on such a model, so its robustness will be overstated.",
            own.name,
        )
        return
    with beside(batch.extras, slice(-1, None)):
        if not torch.allclose(own(batch.inputs[-1:]), logits[-1:], rtol=1e-2, atol=1e-2 * float(logits.abs().max())):
            raise DataError(
                f"{own.name}: a clip's output depends on the others in its batch. Check --layout, batch_first of "
                "recurrent layers, and normalisation over the batch."
            )
    if own.has_gradients:
        with torch.enable_grad(), plugins.explained(f"{own.name}: has no input gradient"):
            points = batch.inputs.clone().requires_grad_()
            if not (outputs := freeze(own)(points)).requires_grad:
                raise DataError(
                    f"{own.name}: its output is detached from its input, as by torch.no_grad or .numpy(). Remove that, "
                    "or give a plain function, which serves for attacks that need no gradient."
                )
            (gradient,) = torch.autograd.grad(margin(outputs, outputs.argmax(1)).sum(), points)
        if not gradient.flatten(1).any(1).all():
            log.warning("%s: its gradient is zero on some clean clips, so its robustness will be overstated.", own.name)
