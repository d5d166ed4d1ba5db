"""A model as one module from a file's input to its output, and the tracing of that."""

import io
import logging
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.fx.experimental.proxy_tensor import make_fx

from skelbbc.core.metadata import using_metadata
from skelbbc.runs.deployment.inputs import Front

_LEAD = 100.0  # of a logit that is to leave the others no probability


class Reordered(nn.Module):
    order: Tensor

    def __init__(self, model: nn.Module, order: Tensor) -> None:
        super().__init__()
        self.model = model
        self.register_buffer("order", order)

    def forward(self, clips: Tensor) -> Tensor:
        logits: Tensor = self.model(clips)
        return logits.index_select(1, self.order)


class _WithMetadata(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, clips: Tensor, metadata: dict[str, Tensor]) -> Tensor:
        with using_metadata(metadata):
            logits: Tensor = self.model(clips)
        return logits


class Standalone(nn.Module):
    """If `front` says whether anybody is there, a last logit wins where nobody is, and else is too small to count."""

    def __init__(self, front: Front, model: nn.Module) -> None:
        super().__init__()
        self.front = front
        self.core: Callable[[Tensor, dict[str, Tensor]], Tensor] = _WithMetadata(model)
        self.training = False

    def forward(self, inputs: Tensor) -> Tensor:
        clips, metadata, somebody = self.front(inputs)
        logits = self.core(clips, metadata)
        if somebody is None:
            return logits
        logits = torch.where(somebody[:, None], logits, 0)
        return torch.cat([logits, (logits.amax(1) + torch.where(somebody, -_LEAD, _LEAD))[:, None]], 1)

    def fix_graphs(self, inputs: Tensor) -> None:
        """PyG reads sizes from a graph's indices, which are constants once the batch size is."""
        self.core = make_fx(self.core, _error_on_data_dependent_ops=False)(*self.front(inputs)[:2])


def traced(
    model: Standalone, several: Tensor, one: Tensor, free_axes: Iterable[int] = (), is_graph: bool = False
) -> tuple[ExportedProgram, bool]:
    """The program, and whether it takes any batch size."""
    sizes = dict.fromkeys(free_axes, torch.export.Dim.DYNAMIC)
    if len(several) > len(one):
        with suppress(Exception):
            any_batch = ({0: torch.export.Dim.DYNAMIC, **sizes},)
            return torch.export.export(model, (several,), dynamic_shapes=any_batch, strict=False), True
    if is_graph:
        model.fix_graphs(one)
    return torch.export.export(model, (one,), dynamic_shapes=(sizes or None,), strict=False), False


@contextmanager
def quiet() -> Iterator[None]:
    """The exporters print pages of their own affairs."""
    before = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(before)


def first_cause(error: BaseException) -> BaseException:
    while isinstance(error.__cause__, Exception):
        error = error.__cause__
    return error
