"""Reading the annotations of a user's code, which may name things that only a type checker imports.

Python 3.14 evaluates annotations when they are read, so `inspect.signature` raises a `NameError` on such code.
"""

import inspect
import sys
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any, get_type_hints

_SIGNATURE: dict[str, Any] = {}  # keyword arguments that only some versions of Python have
_ANNOTATIONS: dict[str, Any] = {}
if sys.version_info >= (3, 14):
    from annotationlib import Format

    _SIGNATURE, _ANNOTATIONS = {"annotation_format": Format.FORWARDREF}, {"format": Format.FORWARDREF}


def parameters_of(function: Callable[..., object]) -> Mapping[str, inspect.Parameter]:
    """The parameters of a function or a class, whether or not their annotations resolve."""
    return inspect.signature(function, **_SIGNATURE).parameters


def own_annotations(kind: type) -> dict[str, object]:
    """What the body of this class annotates, without its bases. One that does not resolve stays a reference."""
    return inspect.get_annotations(kind, **_ANNOTATIONS)


def attribute_type(kind: type, name: str) -> object:
    """The type with which `kind` or a base annotates `name`. If that does not resolve, the type of its default."""
    owner = next(base for base in kind.__mro__ if name in own_annotations(base))
    alone = SimpleNamespace(__annotations__={name: own_annotations(owner)[name]})
    module_names = getattr(sys.modules.get(owner.__module__), "__dict__", {})
    try:
        return get_type_hints(alone, dict(vars(owner)), module_names)[name]  # the module's names come first
    except (NameError, AttributeError, TypeError, SyntaxError):
        return type(getattr(kind, name, None))
