"""Which routine this machine's CPU runs the folded backbones' products by."""

from functools import cache, partial
from itertools import pairwise

import torch
from torch import Tensor

from skelbbc.classifiers.folded import kernels
from skelbbc.classifiers.folded.products import Routine, product, run_by
from skelbbc.core.machine import fastest
from skelbbc.core.progress import log

_VERSION = 3  # raise it when a routine's speed changes, so that machines are measured again
_FUSION = 1.2  # what the kernels gain on a whole backbone, by fusing steps, beyond what they gain on the sample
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


def sample_pass(routine: Routine, rounded: bool = False) -> Tensor:
    """The input gradient of a few layers with a backbone's shapes, perhaps in bfloat16."""
    poses, weights, graphs = _sample(torch.bfloat16 if rounded and routine == "torch" else torch.float32)

    def body(rows: Tensor) -> Tensor:
        for weight in weights:
            rows = product(rows, weight, weight[0], relu=True)
        return product(graphs, rows.view(len(graphs), _JOINTS, -1))

    with torch.inference_mode(False), torch.enable_grad():
        outputs = run_by(routine, body, leaf := poses.detach().requires_grad_(), rounded)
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
    """The usual one is first."""
    usable: dict[Routine, bool] = {
        "kernels": compile and _kernels_work(),
        "torch": True,
        "onednn": torch.backends.mkldnn.is_available(),
    }
    return [name for name in usable if usable[name]]


def fastest_routine(compile: bool) -> Routine:
    """`compile` says whether the kernels may be used, which takes a few seconds on a machine's first job."""
    return _fastest_routine(compile, torch.get_num_threads())


@cache
def _fastest_routine(compile: bool, threads: int) -> Routine:
    jobs = {name: partial(sample_pass, name) for name in available(compile)}
    return fastest(["products", _VERSION], jobs, _FUSION if "kernels" in jobs else 1.05)


def kernels_round_fastest(compile: bool) -> bool:
    """Whether products in bfloat16 are to be by the kernels. With matrix units, torch does them faster."""
    return compile and _kernels_round_fastest(torch.get_num_threads())


@cache
def _kernels_round_fastest(threads: int) -> bool:
    if not (_kernels_work() and kernels.can_round()):
        return False
    routines: tuple[Routine, ...] = "kernels", "torch"
    jobs = {name: partial(sample_pass, name, rounded=True) for name in routines}
    return fastest(["products in bfloat16", _VERSION], jobs, 1.3) == "kernels"
