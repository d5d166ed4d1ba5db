"""Running a frozen body under `torch.compile`, and without it where that fails."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn

from skelbbc.core.errors import reason
from skelbbc.core.freezing import fast_path_settings
from skelbbc.core.progress import log

_failed: set[str] = set()  # the architectures that did not compile, so that their copies do not try and warn again


class Compiler:
    """Runs one body: on CUDA, and if `FastPath` asks for it, compiled for each shape. A copy compiles anew.

    Compiling waits for the first pass that takes a gradient, so attacks on scores or labels never pay for it.
    """

    def __init__(self) -> None:
        self.enabled = fast_path_settings().compile
        self._compiled: dict[object, Callable[[Tensor], Tensor]] = {}

    def run(self, body: nn.Module, inputs: Tensor) -> Tensor:
        if not (inputs.is_cuda and self.enabled and inputs.requires_grad and torch.is_grad_enabled()):
            return torch.as_tensor(body(inputs))
        if (kind := (inputs.shape[1:], inputs.dtype)) not in self._compiled:
            self._compiled[kind] = body if repr(body) in _failed else compiled(body, inputs)
            if self._compiled[kind] is body:
                _failed.add(repr(body))
        return self._compiled[kind](inputs)

    def __getstate__(self) -> dict[str, object]:
        return self.__dict__ | {"_compiled": {}}


def compiled(body: nn.Module, sample: Tensor, backend: str = "inductor") -> Callable[[Tensor], Tensor]:
    """`body` under `torch.compile`, for any number of sequences; or as it is, unless the two agree on `sample`."""

    def outputs(function: Callable[[Tensor], Tensor]) -> Iterable[Tensor]:
        with torch.enable_grad():
            points = torch.cat([sample[:2], sample[:1]]).detach().requires_grad_()
            features = function(points)
            return features.detach().float(), torch.autograd.grad(features.sum(), points)[0].float()

    def give_up(cause: str) -> None:
        log.warning("The victim runs uncompiled, as torch.compile failed (%s).", cause)
        fused.clear()

    def function(sequences: Tensor) -> Tensor:
        if fused and len(sequences) > 1 and sequences.requires_grad:  # the other cases would each be compiled anew
            sequences = sequences.contiguous()
            torch._dynamo.maybe_mark_dynamic(sequences, 0)
            try:
                return torch.as_tensor(fused[0](sequences))
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # a later batch size may need a graph of its own
                give_up(reason(error))
        return torch.as_tensor(body(sequences))

    log.info("Compiling the victim, which may take minutes. --no-compile skips this.")
    expected, tolerance = outputs(body), 0.3 if sample.dtype == torch.bfloat16 else 0.05
    fused: list[Callable[[Tensor], Tensor]] = []
    try:
        fused.append(torch.compile(body, backend=backend, fullgraph=True))
        pairs = zip(expected, outputs(function), strict=True)
        if not all((found - plain).norm() <= tolerance * plain.norm() for plain, found in pairs):
            give_up("its results differ")
    except Exception as error:  # a missing compiler, an old GPU, or a fault of the compiler's own
        give_up(reason(error))
    return function if fused else body
