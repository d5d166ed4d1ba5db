"""Working out once what a model would otherwise ask of its input at every step of a chain, such as who is present.

On a GPU such a question makes the host wait.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

T = TypeVar("T")

Answers = list[Any]

_current: ContextVar[tuple[Answers, Iterator[Any]] | None] = ContextVar("answers", default=None)


@contextmanager
def steady(answers: Answers) -> Iterator[None]:
    """The first block that is given an empty list fills it. Later ones must make the same calls on the same examples,
    which may have moved, but in which nobody has come or gone."""
    token = _current.set((answers, iter(answers.copy())))
    try:
        yield
    finally:
        _current.reset(token)


def once(question: Callable[[], T]) -> T:
    """`question()`; or within `steady`, what it gave at this point of the first block."""
    if (current := _current.get()) is None:
        return question()
    answers, known = current
    if (answer := next(known, None)) is None:
        answers.append(answer := question())
    return answer
