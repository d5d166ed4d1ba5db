"""The machine's peak: the best rate of a large matrix product, by any routine that torch or the fast path has."""

from functools import partial

import torch
from timing import race

from skelbbc.classifiers.folded.products import product, run_by
from skelbbc.classifiers.folded.routines import available
from skelbbc.core.bfloat16 import cpu_is_faster_in_bfloat16

_ROUNDS = 5


def peaks(device: torch.device, compile: bool = True, cpu_time: bool = False) -> dict[str, dict[str, float]]:
    """GFLOP/s, by precision and then by routine."""

    def rate(routine: str, dtype: torch.dtype, shapes: list[tuple[int, int]]) -> float:
        best = 0.0
        for rows, side in shapes:
            a, b = (torch.randn(count, side, device=device, dtype=dtype) for count in (rows, side))
            job = partial(run_by, routine, partial(product, b=b), a)
            times = [race([job], 1, device, cpu_time)[0] for _ in range(_ROUNDS)]
            best = max(best, 2 * rows * side**2 / min(times) / 1e6)
        return best

    if device.type != "cpu":
        return {
            name: {"torch": rate("torch", getattr(torch, name), [(4096, 4096)])} for name in ("float32", "bfloat16")
        }
    large = [(1536 * torch.get_num_threads(), side) for side in (256, 768)]
    return {
        "float32": {routine: rate(routine, torch.float32, large) for routine in available(compile)},
        "bfloat16": {"torch": rate("torch", torch.bfloat16, large if cpu_is_faster_in_bfloat16() else [(256, 256)])},
    }
