"""What the benchmarks share."""

import platform
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

CPU = torch.device("cpu")


def race(steps: Sequence[Callable[[], object]], repeats: int, device: torch.device = CPU) -> list[float]:
    """Median milliseconds of each step. They take turns, so that both meet the same load on the machine."""
    wait = partial(torch.cuda.synchronize, device) if device.type == "cuda" else lambda: None
    times: list[list[float]] = [[] for _ in steps]
    for _ in range(repeats):
        for step, record in zip(steps, times, strict=True):
            wait()
            start = time.perf_counter()
            step()
            wait()
            record.append(1000 * (time.perf_counter() - start))
    return [statistics.median(record) for record in times]


def timed(job: Callable[[], Any]) -> tuple[Any, float]:
    start = time.perf_counter()
    return job(), time.perf_counter() - start


def hardware(device: torch.device = CPU) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return f"{next(names, platform.processor() or platform.machine())}, {torch.get_num_threads()} thread(s)"
