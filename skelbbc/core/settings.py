"""Settings are frozen dataclasses. This changes them by name, as `--set key=value` does, and checks their values."""

import dataclasses
import math
import types
from collections.abc import Callable, Container, Mapping
from typing import Literal, TypeVar, Union, get_args, get_origin

from skelbbc.core.annotations import attribute_type
from skelbbc.core.errors import UsageError, choose
from skelbbc.core.json_types import JsonScalar

T = TypeVar("T")

# The usual word for a setting, and the name of its field, which records and cache keys hold.
SYNONYMS = {"step_size": "stride", "attack_step_size": "attack_stride", "train_fraction": "train_share"}

_TRUTHS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
_READERS: dict[object, Callable[[str], JsonScalar]] = {int: int, float: float, str: str}
_WANTED: dict[object, str] = {bool: "true or false", int: "a whole number", float: "a number"}


def _options(kind: object) -> tuple[object, ...]:
    return get_args(kind) if get_origin(kind) in (Union, types.UnionType) else (kind,)


def setting_types(owner: type) -> dict[str, object]:
    """The fields of a dataclass that hold a plain value, with their annotations."""
    kinds = {field.name: attribute_type(owner, field.name) for field in dataclasses.fields(owner)}
    return {
        name: kind
        for name, kind in kinds.items()
        if _options(kind)[0] in (bool, int, float, str) or get_origin(_options(kind)[0]) is Literal
    }


def values_of(settings: object) -> dict[str, JsonScalar]:
    """The plain values, as JSON data."""
    return {name: getattr(settings, name) for name in setting_types(type(settings))}


def _convert(name: str, value: object, declared: object) -> JsonScalar:
    kind, *others = _options(declared)
    text = str(value).strip()
    if others and text.lower() == "none":
        return None
    if get_origin(kind) is Literal:
        return choose(name, text, {choice: choice for choice in get_args(kind)})
    try:
        return _TRUTHS[text.lower()] if kind is bool else _READERS[kind](text)
    except (KeyError, ValueError):
        raise UsageError(f"The setting {name} must be {_WANTED[kind]}, not '{text}'.") from None


def with_field_names(changes: Mapping[str, T], known: Container[str]) -> dict[str, T]:
    """`changes` with each of the `SYNONYMS` replaced by the `known` setting that it stands for.

    A word that is itself a known setting, as `step_size` may be in a user's attack, stays. If both names of a setting
    occur, the later counts, so that a change overrides a recipe.
    """
    names = {word: name for word, name in SYNONYMS.items() if name in known and word not in known}
    return {names.get(name, name): value for name, value in changes.items()}


def changed(settings: T, changes: Mapping[str, object]) -> T:
    """A copy with some settings changed, by name or synonym. Text is converted to each setting's type."""
    kinds = setting_types(type(settings))
    changes = with_field_names(changes, kinds)
    kinds |= {word: kinds[name] for word, name in SYNONYMS.items() if name in kinds and word not in kinds}  # for hints
    values = {name: _convert(name, value, choose("setting", name, kinds)) for name, value in changes.items()}
    return dataclasses.replace(settings, **values)  # type: ignore[type-var]


def validate(settings: object, *, positive: tuple[str, ...] = (), shares: tuple[str, ...] = ()) -> None:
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
