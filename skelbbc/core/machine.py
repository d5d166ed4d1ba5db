"""Choosing among ways to compute one thing by timing them, once for each kind of machine."""

import json
import os
import platform
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TypeVar

import platformdirs
import torch

from skelbbc.core.files import atomic, digest

Name = TypeVar("Name", bound=str)

_ROUNDS, _SECONDS = 5, 1.0  # the most of each, but there are always two rounds
_chosen: dict[Path, str] = {}


def cache_home() -> Path:
    """`$SKELBBC_CACHE`, or else the platform's user cache folder. All in it can be made again."""
    return Path(os.environ.get("SKELBBC_CACHE") or platformdirs.user_cache_dir("skelbbc", appauthor=False)).expanduser()


@cache
def processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.processor() or platform.machine())


@cache
def _hardware() -> list[str]:
    """A cloud may give several processors one name, so their instruction sets count too."""
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    features = next((line for line in lines if line.startswith(("flags", "Features"))), "")
    return [processor(), digest(features), torch.backends.cpu.get_cpu_capability(), torch.__version__]


def shortest_times(jobs: Mapping[Name, Callable[[], object]]) -> dict[Name, float]:
    """Seconds. The jobs take turns, so that all meet the same load, and the first round also warms them up."""
    times, begun = dict.fromkeys(jobs, float("inf")), time.perf_counter()
    for done in range(_ROUNDS):
        if done >= 2 and time.perf_counter() - begun > _SECONDS:
            break
        for name, job in jobs.items():
            start = time.perf_counter()
            job()
            times[name] = min(times[name], time.perf_counter() - start)
    return times


def fastest(question: object, jobs: Mapping[Name, Callable[[], object]], gain: float = 1.1) -> Name:
    """The name of the fastest job. The answer is kept in `cache_home`, for this processor and number of threads.

    Args:
        question: JSON data that says what the jobs compute.
        jobs: The ways to compute it, by name. The first is the usual one.
        gain: How many times faster than the usual way another must be.
    """
    key = {"question": question, "among": list(jobs), "machine": _hardware(), "threads": torch.get_num_threads()}
    path = cache_home() / "measurements" / f"{digest(key)}.json"
    if path not in _chosen:
        _chosen[path] = _stored_choice(path, key["among"]) or _measured_choice(path, key, jobs, gain)
    return next(name for name in jobs if name == _chosen[path])


def _stored_choice(path: Path, names: object) -> str | None:
    with suppress(OSError, ValueError, KeyError, TypeError):  # a damaged file is measured again
        choice: str = json.loads(path.read_text())["choice"]
        if isinstance(names, list) and choice in names:
            return choice
    return None


def _measured_choice(
    path: Path, key: Mapping[str, object], jobs: Mapping[Name, Callable[[], object]], gain: float
) -> str:
    times, usual = shortest_times(jobs), next(iter(jobs))
    choice = min(times, key=lambda name: times[name] * (1 if name == usual else gain))
    with suppress(OSError), atomic(path, exclusive=True) as partial:  # without a cache, each process measures
        partial.write_text(json.dumps({**key, "seconds": times, "choice": choice}, indent=1))
    return _stored_choice(path, list(jobs)) or choice  # of processes that measure at once, the first decides
