"""From what a user's model returns to logits."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from skelbbc.core.errors import DataError

_SQUASHING = {torch.softmax, Tensor.softmax, nn.functional.softmax, torch.sigmoid, Tensor.sigmoid, torch.special.expit}


class LastSquashing(TorchFunctionMode):
    """Keeps what went into the last softmax or sigmoid. A probability rounds to 0 or 1, and has no gradient then, so
    that a model would look robust; what went in has one."""

    before: Tensor | None = None
    after: Tensor | None = None

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in _SQUASHING and args:
            self.before, self.after = args[0], result
        return result

    def gave(self, output: Tensor) -> bool:
        """Whether `output` is those probabilities, their logarithm, or a second softmax's."""
        if self.after is None or self.after.numel() != output.numel():
            return False
        after, output = (values.reshape(*output.shape[:1], -1).float() for values in (self.after, output))
        pairs = (output, after), (output.exp(), after), *[(output, after.log_softmax(-1))] * (after.shape[-1] > 1)
        return any(torch.allclose(found, expected, rtol=0, atol=1e-4) for found, expected in pairs)


def first_tensor(output: Any) -> Tensor:
    """Of a tuple, the first item; of a mapping or a record, the `logits`."""
    output = output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", output)
    output = output[0] if isinstance(output, tuple | list) and output else output
    if not isinstance(output, Tensor):
        raise DataError(
            f"The model must return a tensor, a tuple that starts with one, or `logits`; not {output!r:.40}."
        )
    return output


def as_logits(values: Tensor, kind: str, classes: int) -> Tensor:
    """From (rows, outputs). A single output is the odds of the second class."""
    if kind == "labels":
        if not ((values >= 0) & (values < classes)).all():
            raise DataError(f"The model gives the label {values.max():.0f}, but the data has 0 to {classes - 1}.")
        return 30 * (values == torch.arange(classes, device=values.device)).float()
    if kind == "probabilities":
        values = torch.cat([1 - values, values], 1) if values.shape[1] == 1 else values
        return values.clamp(min=1e-30).log()
    return torch.cat([torch.zeros_like(values), values], 1) if values.shape[1] == 1 else values
