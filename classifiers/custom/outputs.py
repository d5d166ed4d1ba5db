"""From what a user's model returns to logits. The class that wins is always that of its real output."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import fields, is_dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from skelbbc.core.errors import DataError

_SIGMOIDS = {torch.sigmoid, Tensor.sigmoid, torch.special.expit}
_SQUASHING = {torch.softmax, Tensor.softmax, nn.functional.softmax, *_SIGMOIDS}
_PICKING = {Tensor.__getitem__, Tensor.index_select, torch.index_select, Tensor.flip, torch.flip}
_LEAST = 1e-30  # a smaller probability counts as this
_SLACK = 1e-4  # that a model may add to a probability, to keep its logarithm finite


class Squashed(NamedTuple):
    """A softmax or a sigmoid that a model took, as (rows, outputs) in float32."""

    before: Tensor
    after: Tensor
    is_sigmoid: bool

    @property
    def log_probabilities(self) -> Tensor:
        """Of each class, without the rounding of `after`."""
        if self.is_sigmoid and self.before.shape[1] > 1:
            return nn.functional.logsigmoid(self.before)
        return with_both_classes(self.before).log_softmax(1)


class LastSquashing(TorchFunctionMode):
    """Keeps what went into each softmax or sigmoid. A probability rounds to 0 or 1, and has no gradient then, so that a
    model would look robust; what went in has one."""

    before: Tensor | None = None
    after: Tensor | None = None

    def __init__(self) -> None:
        super().__init__()
        self.seen: list[list[Squashed]] = []  # each one, and then what was picked from it

    def __torch_function__(
        self,
        func: Callable[..., Any],  # any of torch's functions
        types: Iterable[type],
        args: tuple[Any, ...] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        result = func(*args, **(kwargs or {}))
        if func in _SQUASHING and args:
            self.before, self.after = args[0], result
            self.seen.append([Squashed(args[0], result, func in _SIGMOIDS)])
        elif func in _PICKING:
            for forms in self.seen:
                before, after, is_sigmoid = forms[0]
                if after is not args[0]:
                    continue
                if result.numel() != after.numel() and after.shape[-1] == 2 and not is_sigmoid:
                    before, is_sigmoid = before - before.flip(-1), True  # one of two probabilities is a sigmoid
                if is_sigmoid or result.numel() == after.numel():
                    forms.append(Squashed(func(before, *args[1:], **(kwargs or {})), result, is_sigmoid))
        return result

    def like(self, values: Tensor) -> list[Squashed]:
        """Those that have a number for each of these (rows, outputs), in their latest order, the last one last."""
        fitting = [[form for form in forms if form.after.numel() == values.numel()] for forms in self.seen]
        return [
            Squashed(before.reshape(values.shape).float(), after.reshape(values.shape).float(), is_sigmoid)
            for before, after, is_sigmoid in (forms[-1] for forms in fitting if forms)
        ]

    def gave(self, output: Tensor) -> bool:
        """Whether `output` is the last probabilities, their logarithm, or a second softmax's."""
        if self.after is None or self.after.numel() != output.numel():
            return False
        after, output = (values.reshape(*output.shape[:1], -1).float() for values in (self.after, output))
        pairs = (output, after), (output.exp(), after), *[(output, after.log_softmax(-1))] * (after.shape[-1] > 1)
        return any(torch.allclose(found, expected, rtol=0, atol=_SLACK) for found, expected in pairs)


def items_of(output: object) -> dict[str, Tensor]:
    """The tensors in what a model returns, by their keys, attributes or positions. Nested ones are as in `1.logits`."""
    if isinstance(output, Tensor):
        return {"": output}
    parts: Iterable[tuple[object, object]] = ()
    if isinstance(output, Mapping):
        parts = output.items()
    elif isinstance(output, tuple | list):
        parts = zip(getattr(output, "_fields", range(len(output))), output, strict=True)
    elif is_dataclass(output):
        parts = [(field.name, getattr(output, field.name)) for field in fields(output)]
    elif hasattr(output, "logits") or hasattr(output, "__dict__"):
        known = getattr(output, "__dict__", {}) | {"logits": getattr(output, "logits", None)}
        parts = [(name, value) for name, value in known.items() if isinstance(value, Tensor)]
    return {f"{key}.{inner}".rstrip("."): value for key, part in parts for inner, value in items_of(part).items()}


def usual_item(items: Mapping[str, Tensor]) -> str | None:
    """The one that counts unless another is named: the `logits`, or else the first."""
    return next((key for key in ("logits", "logits.0", *items) if key in items), None)


def first_tensor(output: object, item: str | None = None) -> Tensor:
    items = items_of(output)
    if not items:
        raise DataError(f"The model must return a tensor, or a tuple or mapping that holds one; not {output!r:.40}.")
    if (key := item or usual_item(items)) not in items:
        found = "has only " + ", ".join(items) if any(items) else "is one tensor"
        raise DataError(f"--output-item {item}: the model's output {found}.")
    return items[key or ""]


def with_both_classes(logits: Tensor) -> Tensor:
    """A single output is the odds of the second class."""
    return torch.cat([torch.zeros_like(logits), logits], 1) if logits.shape[1] == 1 else logits


def _both_probabilities(values: Tensor) -> Tensor:
    return torch.cat([1 - values, values], 1) if values.shape[1] == 1 else values


def as_logits(values: Tensor, kind: str, classes: int) -> Tensor:
    """From (rows, outputs)."""
    if kind == "labels":
        if not torch.compiler.is_compiling() and not ((values >= 0) & (values < classes)).all():
            raise DataError(f"The model gives the label {values.max():.0f}, but the data has 0 to {classes - 1}.")
        return 30 * (values == torch.arange(classes, device=values.device)).float()
    return _both_probabilities(values).clamp(min=_LEAST).log() if kind == "probabilities" else with_both_classes(values)


def real_logits(output: Tensor, kind: str, classes: int, squashed: list[Squashed], unsquash: bool) -> Tensor:
    """Logits whose softmax is the model's own verdict, from its (rows, outputs) in their own precision.

    A row that the last softmax or sigmoid explains comes from what went into that, which is the same answer without its
    rounding; with `unsquash` it is those very numbers. Every other row follows the real output, as after a rule or in
    an ensemble.
    """
    values = output.float()
    if kind == "labels":
        return as_logits(values, kind, classes)
    if kind == "logits":
        return _won_by(with_both_classes(values), with_both_classes(output).argmax(1, keepdim=True))
    is_log = (values < 0).any(1, keepdim=True) & unsquash
    exact = _both_probabilities(torch.where(is_log, output.exp(), output))
    probabilities, winner = exact.float(), exact.argmax(1, keepdim=True)
    logits = probabilities.clamp(min=_LEAST).log()
    if not squashed:
        return _won_by(logits, winner)

    # The stand-ins rank the probabilities that have rounded to nothing, and give those a gradient.
    finer = torch.stack([each.log_probabilities for each in squashed]).logsumexp(0) - math.log(len(squashed))
    logits = torch.where(probabilities > _LEAST, logits, finer.clamp(max=math.log(_LEAST)) + finer / 100)
    last = squashed[-1]
    unrounded = with_both_classes(last.before) if unsquash else last.log_probabilities
    if unsquash and last.is_sigmoid and values.shape[1] > 1:  # one scale for both kinds of row, so that nothing jumps
        logits = logits - (1 - probabilities).clamp(min=1e-7).log()
    else:
        logits = logits + (unrounded - last.log_probabilities)[:, :1]
    explained = explains(last, values, _SLACK * (len(squashed) == 1)) & (unrounded.argmax(1, keepdim=True) == winner)
    return _won_by(torch.where(explained, unrounded, logits), winner)


def explains(last: Squashed, values: Tensor, slack: float = _SLACK) -> Tensor:
    """For each row, whether `values` are these probabilities, their logarithm, or a second softmax's."""

    def same(found: Tensor) -> Tensor:
        lowest = torch.where(last.after > 0.5, last.after - max(slack, 1e-6), 0.999 * last.after - 1e-37)
        return ((found >= lowest) & (found <= 1.001 * last.after + slack + 1e-37)).all(1, keepdim=True)

    twice = ((values - last.after.log_softmax(1)).abs() <= _SLACK).all(1, keepdim=True) & (values.shape[1] > 1)
    return same(values) | same(values.exp()) | twice


def _won_by(logits: Tensor, winner: Tensor) -> Tensor:
    """Ties go to the model's own winner, the first in its order of classes, whatever order they are put in next."""
    top = logits.gather(1, winner).detach()
    tied = (logits >= top) & (torch.arange(logits.shape[1], device=logits.device) != winner)
    return logits - torch.where(tied, logits.detach() - top + 1e-5 * top.abs().clamp(min=1), 0)
