"""The import hook that applies the table of aliases. It imports no module before it is asked for."""

import importlib.util
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

from skelbbc.compat.aliases import ARGUMENTS, METHODS, MODULES, NAMES, SPLIT

_PREFIX = "skelbbc."
_EXTENDED = {*SPLIT, *NAMES, *METHODS, *ARGUMENTS, *(old.rpartition(".")[0] for old in MODULES)}


def install() -> None:
    if not any(isinstance(finder, _Finder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Finder())


def current_path(name: str) -> str:
    """Where the module `name` is today."""
    if name in MODULES:
        return MODULES[name]
    package, dot, leaf = name.rpartition(".")
    return f"{current_path(package)}.{leaf}" if dot else name


class _Finder(MetaPathFinder):
    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if not fullname.startswith(_PREFIX):
            return None
        name = fullname.removeprefix(_PREFIX)
        if (today := current_path(name)) != name:
            found = importlib.util.find_spec(_PREFIX + today)
            return found and ModuleSpec(fullname, _Redirect(today), origin=found.origin)
        if name not in _EXTENDED and name not in map(current_path, _EXTENDED):
            return None
        specs = (finder.find_spec(fullname, path, target) for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, specs), None)
        if spec and spec.loader:
            spec.loader = _Extending(name, spec.loader)
        return spec


class _Redirect(Loader):
    def __init__(self, name: str) -> None:
        self.name = name

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = _load(self.name)


class _Extending(Loader):
    """Loads a module as usual, and then lets it answer to its earlier names."""

    def __init__(self, name: str, loader: Loader) -> None:
        self.name, self.loader = name, loader

    def __getattr__(self, name: str) -> object:
        return getattr(self.loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self.loader.exec_module(module)
        vars(module)["__getattr__"] = self._earlier
        vars(module).get("__all__", []).extend(NAMES.get(self.name, ()))
        for owner, renamed in METHODS.get(self.name, {}).items():
            _alias_methods(getattr(module, owner), renamed)
        for function, renamed in ARGUMENTS.get(self.name, {}).items():
            vars(module)[function] = _alias_arguments(vars(module)[function], renamed)

    def _earlier(self, name: str) -> object:
        if today := NAMES.get(self.name, {}).get(name):
            place, _, attribute = today.rpartition(":")
            return getattr(_load(place or self.name), attribute)
        for old, new in MODULES.items():
            package, _, leaf = old.rpartition(".")
            if leaf == name and current_path(package) == self.name:
                return _load(new)
        for place in () if name.startswith("__") or self._has_module(name) else SPLIT.get(self.name, ()):
            if hasattr(module := _load(place), name):
                return getattr(module, name)
        raise AttributeError(f"module {_PREFIX + self.name!r} has no attribute {name!r}")

    def _has_module(self, name: str) -> bool:
        """`from package import module` asks for the attribute first, and must not be given one of that name."""
        is_package = "__path__" in vars(_load(self.name))
        return is_package and importlib.util.find_spec(f"{_PREFIX}{self.name}.{name}") is not None


def _load(name: str) -> ModuleType:
    return importlib.import_module(_PREFIX + name)


def _alias_arguments(function: Callable[..., object], renamed: Mapping[str, str]) -> Callable[..., object]:
    @wraps(function)
    def call(*given: object, **named: object) -> object:
        earlier = {renamed[name]: named.pop(name) for name in renamed.keys() & named.keys()}
        return function(*given, **named, **earlier)

    return call


def _alias_methods(owner: type, renamed: Mapping[str, str]) -> None:
    """Wherever `owner` or a subclass defines one name of a pair, it gets the other too."""

    def mirror(kind: type) -> None:
        for pair in renamed.items():
            for defined, missing in (pair, pair[::-1]):
                if defined in vars(kind) and missing not in vars(kind):
                    setattr(kind, missing, vars(kind)[defined])

    def init_subclass(kind: type, /, **options: object) -> None:
        super(owner, kind).__init_subclass__(**options)  # type: ignore[arg-type]
        mirror(kind)

    mirror(owner)
    owner.__init_subclass__ = classmethod(init_subclass)  # type: ignore[assignment, method-assign]
