"""Sharing the preparation of a dataset among processes, on every system."""

import signal
import sys
from collections.abc import Callable, Generator
from typing import Generic, TypeVar

import loky
import torch
from torch.utils.data import DataLoader, Dataset

T = TypeVar("T")

CAN_FORK = sys.platform == "linux"  # Windows cannot, and the system libraries of macOS crash after a fork
TASKS_FOR_A_START = 4  # a worker that is not forked first imports torch, which takes seconds

_function: Callable[[int], object]  # in a worker that is not forked


def cores() -> int:
    """How many this process may use."""
    return int(loky.cpu_count())


def map_in_workers(function: Callable[[int], T], tasks: int, workers: int) -> Generator[T, None, None]:
    """`map(function, range(tasks))` in up to so many processes. `function` may be a closure. Closing this ends them."""
    workers = min(workers, tasks if CAN_FORK else tasks // TASKS_FOR_A_START)
    if workers < 2:
        yield from map(function, range(tasks))
    elif CAN_FORK:
        yield from DataLoader(
            _Tasks(function, tasks), None, collate_fn=_unchanged, num_workers=workers, multiprocessing_context="fork"
        )
    else:
        # Unlike `multiprocessing`, loky passes closures, and does not run the user's script again in each worker.
        pool = loky.ProcessPoolExecutor(workers, initializer=_receive, initargs=(function,))
        try:
            yield from pool.map(_call, range(tasks))
        finally:
            pool.shutdown(kill_workers=True)


class _Tasks(Dataset[T], Generic[T]):
    """A dataset of results, so that `DataLoader` looks after the forked processes."""

    def __init__(self, function: Callable[[int], T], tasks: int) -> None:
        self.function, self.tasks = function, tasks

    def __len__(self) -> int:
        return self.tasks

    def __getitem__(self, task: int) -> T:
        return self.function(task)


def _unchanged(result: T) -> T:
    return result


def _receive(function: Callable[[int], object]) -> None:
    """The function comes once for each worker, as it may hold the names of 100,000 files."""
    global _function
    _function = function
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches every process, and the parent ends the others
    torch.set_num_threads(1)


def _call(task: int) -> object:
    return _function(task)
