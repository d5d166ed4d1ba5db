"""Settings are frozen dataclasses. This changes them by name, as `--set key=value` does, and checks their values."""

import dataclasses
import math
import types
from collections.abc import Mapping
from typing import Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

from skelbbc.core.errors import UsageError, choose

T = TypeVar("T")

_TRUTHS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}


def _options(kind: Any) -> tuple[Any, ...]:
    return get_args(kind) if get_origin(kind) in (Union, types.UnionType) else (kind,)


def setting_types(owner: type) -> dict[str, Any]:
    """The fields of a dataclass that hold a plain value, with their types."""
    hints = get_type_hints(owner)
    kinds = {field.name: hints[field.name] for field in dataclasses.fields(owner)}
    return {
        name: kind
        for name, kind in kinds.items()
        if _options(kind)[0] in (bool, int, float, str) or get_origin(_options(kind)[0]) is Literal
    }


def values_of(settings: Any) -> dict[str, Any]:
    """The plain values, as JSON data."""
    return {name: getattr(settings, name) for name in setting_types(type(settings))}


def _convert(name: str, value: object, declared: Any) -> Any:
    kind, *others = _options(declared)
    text = str(value).strip()
    if others and text.lower() == "none":
        return None
    if get_origin(kind) is Literal:
        return choose(name, text, {choice: choice for choice in get_args(kind)})
    try:
        return _TRUTHS[text.lower()] if kind is bool else kind(text)
    except (KeyError, ValueError):
        wanted = {bool: "true or false", int: "a whole number", float: "a number"}[kind]
        raise UsageError(f"The setting {name} must be {wanted}, not '{text}'.") from None


def changed(settings: T, changes: Mapping[str, object]) -> T:
    """A copy with some settings changed. Text is converted to each setting's type."""
    kinds = setting_types(type(settings))
    values = {name: _convert(name, value, choose("setting", name, kinds)) for name, value in changes.items()}
    return dataclasses.replace(settings, **values)  # type: ignore[type-var]


def validate(settings: Any, *, positive: tuple[str, ...] = (), shares: tuple[str, ...] = ()) -> None:
    """Check that choices are known, and numbers finite and not negative; `positive` ones above 0, `shares` up to 1."""
    for name, kind in setting_types(type(settings)).items():
        value = getattr(settings, name)
        if get_origin(kind) is Literal:
            _convert(name, value, kind)
        if not isinstance(value, int | float):
            continue
        if not 0 <= value < math.inf or (name in positive and value == 0) or (name in shares and value > 1):
            lowest = "above 0" if name in positive else "0 or more"
            highest = " and at most 1" if name in shares else ""
            raise UsageError(f"The setting {name} must be {lowest}{highest}, not {value}.")
