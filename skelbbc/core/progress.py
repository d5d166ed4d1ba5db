"""Progress with the time left, on stderr. Library calls are silent unless they run inside `shown()`."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

log = logging.getLogger("skelbbc")

Report = Callable[[float, str], None]  # the amount done so far, and a short note

_shown = ContextVar("shown", default=False)
_FIRST_LINE, _LATER_LINES = 4.0, 30.0  # seconds until a log line, where there is no terminal


@contextmanager
def shown() -> Iterator[None]:
    """Show progress and log messages."""
    handler, level, token = logging.StreamHandler(sys.stderr), log.level, _shown.set(True)
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
        _shown.reset(token)


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60} h {minutes % 60} min"
    return f"{minutes} min {rest} s" if minutes else f"{rest} s"


@contextmanager
def track(title: str, total: float, done: int = 0) -> Iterator[Report]:
    """A bar on a terminal, else a line now and then. `done` is where a resumed job starts."""
    if not _shown.get():
        yield lambda amount, note: None
        return
    started = time.monotonic()

    def time_left(amount: float) -> str:
        if amount <= done:
            return "estimating the time"
        return f"about {duration((time.monotonic() - started) * (total - amount) / (amount - done))} left"

    with (_bar if sys.stderr.isatty() else _lines)(title, total, done, time_left) as report:
        yield report
    log.info("%s: done in %s", title, duration(time.monotonic() - started))


@contextmanager
def _bar(title: str, total: float, done: int, time_left: Callable[[float], str]) -> Iterator[Report]:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

    name, status = TextColumn("{task.description}", markup=False), TextColumn("{task.fields[status]}", markup=False)
    columns = name, BarColumn(), TaskProgressColumn(), status
    with Progress(*columns, console=Console(stderr=True), transient=True, refresh_per_second=4) as bars:
        task = bars.add_task(title, total=total, completed=done, status=time_left(done))
        yield lambda amount, note: bars.update(task, completed=amount, status=f"{time_left(amount)}  {note}")


@contextmanager
def _lines(title: str, total: float, done: int, time_left: Callable[[float], str]) -> Iterator[Report]:
    due = time.monotonic() + _FIRST_LINE

    def report(amount: float, note: str) -> None:
        nonlocal due
        if time.monotonic() >= due:
            due = time.monotonic() + _LATER_LINES
            log.info("%s: %.0f%%, %s%s", title, 100 * amount / total, time_left(amount), note and f" ({note})")

    yield report
