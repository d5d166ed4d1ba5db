"""Which routine this machine's CPU runs the folded backbones' products by."""

from functools import cache, partial
from itertools import pairwise

import torch
from torch import Tensor

from skelbbc.classifiers.folded import kernels
from skelbbc.classifiers.folded.products import Routine, product, run_by
from skelbbc.core.machine import fastest
from skelbbc.core.progress import log

_VERSION = 1  # raise it when a routine's speed changes, so that machines are measured again
_JOINTS, _WIDTHS = 25, (64, 16, 64, 192, 64)


def is_ordinary(inputs: Tensor) -> bool:
    """Whether these are float32 numbers in the CPU's memory, and nothing records or transforms what is done to them."""
    return (
        not torch.compiler.is_compiling()
        and type(inputs) is Tensor
        and inputs.is_cpu
        and inputs.dtype is torch.float32
        and not (torch.jit.is_tracing() or torch.is_autocast_enabled("cpu"))
        and not (torch._C._are_functorch_transforms_active() or torch._C._len_torch_dispatch_stack())
    )


def sample_pass(routine: Routine, dtype: torch.dtype = torch.float32) -> Tensor:
    """The input gradient of a few layers with a backbone's shapes."""
    poses, weights, graphs = _sample(dtype)

    def body(rows: Tensor) -> Tensor:
        for weight in weights:
            rows = product(rows, weight, weight[0], relu=True)
        return product(graphs, rows.view(len(graphs), _JOINTS, -1))

    with torch.inference_mode(False), torch.enable_grad():
        outputs = run_by(routine, body, leaf := poses.detach().requires_grad_())
        return torch.autograd.grad(outputs, leaf, outputs.detach())[0]


@cache
@torch.inference_mode(False)
def _sample(dtype: torch.dtype) -> tuple[Tensor, list[Tensor], Tensor]:
    generator, poses = torch.Generator().manual_seed(0), 120

    def drawn(*shape: int) -> Tensor:
        return (torch.randn(shape, generator=generator, device="cpu") / shape[-2] ** 0.5).to(dtype)

    weights = [drawn(*shape) for shape in pairwise(_WIDTHS)]
    return drawn(poses * _JOINTS, _WIDTHS[0]), weights, drawn(poses, _JOINTS, _JOINTS)


@cache
def _kernels_work() -> bool:
    if kernels.library() is None:
        return False
    expected = sample_pass("torch")
    if not (agree := bool((sample_pass("kernels") - expected).norm() < 0.01 * expected.norm())):
        log.warning("The fast path runs without its CPU kernels, as this compiler's build gives wrong results.")
    return agree


def available(compile: bool) -> list[Routine]:
    usable: dict[Routine, bool] = {
        "torch": True,
        "onednn": torch.backends.mkldnn.is_available(),
        "kernels": compile and _kernels_work(),
    }
    return [name for name in usable if usable[name]]


def fastest_routine(compile: bool) -> Routine:
    """`compile` says whether the kernels may be used, which takes a few seconds on a machine's first job."""
    return _fastest_routine(compile, torch.get_num_threads())


@cache
def _fastest_routine(compile: bool, threads: int) -> Routine:
    return fastest(["products", _VERSION], {name: partial(sample_pass, name) for name in available(compile)}, 1.05)
