"""What the benchmarks share."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from skelbbc.core.machine import features, processor

CPU = torch.device("cpu")


def clock(device: torch.device = CPU) -> float:
    """Seconds, once the device has done all that it was given."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def race(
    steps: Sequence[Callable[[], object]], repeats: int, device: torch.device = CPU, cpu_time: bool = False
) -> list[float]:
    """Median milliseconds of each step. They take turns, so that both meet the same load on the machine."""
    now = time.process_time if cpu_time else lambda: clock(device)
    times: list[list[float]] = [[] for _ in steps]
    for _ in range(repeats):
        for step, record in zip(steps, times, strict=True):
            start = now()
            step()
            record.append(1000 * (now() - start))
    return [statistics.median(record) for record in times]


def gradient_pass(model: nn.Module, inputs: Tensor) -> Callable[[], tuple[Tensor, Tensor]]:
    def run() -> tuple[Tensor, Tensor]:
        logits = model(points := inputs.detach().requires_grad_().view_as(inputs))
        return logits.detach(), torch.autograd.grad(logits.logsumexp(1).sum(), points)[0]

    return run


def query_pass(model: nn.Module, inputs: Tensor) -> Callable[[], Tensor]:
    return torch.no_grad()(lambda: model(inputs))


def timed(job: Callable[[], Any]) -> tuple[Any, float]:
    start = time.perf_counter()
    return job(), time.perf_counter() - start


def costliest(step: Callable[[], object]) -> str:
    """The operations in which `step` spends most of its time."""
    with torch.profiler.profile() as profile:
        step()
    spent = {e.key: e.self_device_time_total or e.self_cpu_time_total for e in profile.key_averages()}
    top = sorted(spent, key=spent.__getitem__, reverse=True)[:12]
    return ", ".join(f"{key.removeprefix('aten::')} {spent[key] / sum(spent.values()):.0%}" for key in top)


def hardware(device: torch.device = CPU) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    # A cloud gives several processors one name, and bfloat16 changes both speed and rounding.
    native = any(name.endswith("bf16") for name in features())
    return f"{processor()}{' with bfloat16' * native}, {torch.get_num_threads()} thread(s)"
