"""Giving a user's attack or retraining method its settings, so that they need not write `@dataclass`."""

import dataclasses
from functools import cache
from typing import TypeVar, cast

from skelbbc.core.annotations import own_annotations

T = TypeVar("T")

_MADE_BY_PYTHON = "__dict__", "__weakref__", "__slots__", "__abstractmethods__", "_abc_impl"


def as_dataclass(kind: type[T], *, bare_defaults: bool = False) -> type[T]:
    """`kind`, whose base is a dataclass, as a frozen dataclass with the fields that it annotates.

    With `bare_defaults`, a line such as `beta = 3` changes the default of an inherited field without an annotation.
    """
    return kind if "__dataclass_fields__" in vars(kind) else cast(type[T], _twin(cast(type, kind), bare_defaults))


@cache
def _twin(kind: type, bare_defaults: bool) -> type:
    """A subclass with the same body. The user's file is run only once, so their class must stay as it is: otherwise
    its subclasses would have other settings once it had been used."""
    fields = dataclasses.fields(kind) if bare_defaults else ()
    inherited = {field.name: field.type for field in fields if field.name in vars(kind)}
    body = {name: value for name, value in vars(kind).items() if name not in _MADE_BY_PYTHON}
    body |= {"__qualname__": kind.__qualname__, "__annotations__": inherited | own_annotations(kind)}
    return dataclasses.dataclass(frozen=True, kw_only=True)(type(kind.__name__, (kind,), body))
