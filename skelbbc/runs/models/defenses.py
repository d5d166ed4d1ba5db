"""Planning a defence: from its name and a user's settings to its class, its plan and its untrained object."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Protocol, runtime_checkable

from torch import nn

from skelbbc.core import plugins
from skelbbc.core.annotations import parameters_of
from skelbbc.core.domain import Domain
from skelbbc.core.errors import UsageError, choose
from skelbbc.core.examples import Examples
from skelbbc.core.settings import changed, setting_types, validate, values_of, with_field_names
from skelbbc.core.threats import Threat
from skelbbc.datasets import Store
from skelbbc.defenses import DEFENSES, Adversarial, Defense, Retraining
from skelbbc.runs.custom_classes import as_dataclass
from skelbbc.runs.models import victims
from skelbbc.runs.options import from_values, pick_device
from skelbbc.runs.records import DefensePlan, Job, NetworkPlan, NetworkSettings, RetrainingSettings, SettingValues
from skelbbc.runs.run import VICTIM
from skelbbc.training import TrainingSettings

Kind = type[Defense] | type[Retraining]

_THREAT = "norm", "eps", "reach"
_FRACTION = "train_share"  # a setting of every defence that has any: the fraction of the training split that it gets


@runtime_checkable
class _HasRecipes(Protocol):
    """A `Settings` class that offers named sets of values."""

    def recipe(self, name: str, /) -> object: ...


@runtime_checkable
class _HasOptionalSettings(Protocol):
    """A record leaves out these `Settings` while they have their defaults."""

    optional: Iterable[str]


def stages(text: str) -> list[str]:
    """`jem+bbc` is `jem`, and then `bbc` around it. A file's name may hold a plus too."""
    place, colon, _ = text.partition(":")
    plus = text.find("+", len(place) if colon and Path(place).expanduser().is_file() else 0)
    return [text] if plus < 0 else [text[:plus], *stages(text[plus + 1 :])]


def default_name(text: str) -> str:
    return "+".join(stage.rpartition(":")[2].lower() for stage in stages(text))


def exists(name: str) -> bool:
    """Whether it can name a defence at all."""
    return name in DEFENSES or plugins.is_custom(name)


def find(name: str) -> Kind:
    """A built-in defence, or a user's `file.py:Class`, which this imports."""
    if not plugins.is_custom(name):
        return choose("defence", name, DEFENSES)
    custom = plugins.load_object(name)
    if not (isinstance(custom, type) and issubclass(custom, Defense | Retraining)):
        raise UsageError(
            f"{name}: this is not a defence. Make it a subclass of skelbbc.defenses.Defense or Retraining."
        )
    if issubclass(custom, Retraining):
        with plugins.guarded(name):
            return as_dataclass(custom, bare_defaults=True)
    return custom


def find_wrapper(name: str) -> type[Defense]:
    """`find`, for a defence that goes around another model."""
    if not issubclass(kind := find(name), Defense):
        raise UsageError(f"{name} trains a new model, so it cannot go around another.")
    return kind


def plan_defense(
    name: str,
    recipe: str,
    settings: SettingValues,
    seed: int,
    parent: str = VICTIM,
    *,
    kind: type[Defense] | None = None,
) -> DefensePlan:
    """For the defence `name` around the model `parent`. Every setting is checked, and every default filled in.

    `kind` is its class, if that has been found already.
    """
    kind = kind or find_wrapper(name)
    with plugins.guarded(name):
        return {"kind": name, "parent": parent, "seed": seed, "settings": defense_values(kind, recipe, settings)}


def plan_retraining(
    job: Job, store: Store, name: str, kind: type[Retraining], settings: SettingValues, seed: int, device: str
) -> NetworkPlan:
    """For the method `name`, whose class is `kind`. It trains a new model of the victim's architecture.

    `settings` change the victim's training settings and the method's own, and give `eps`, `norm` and `reach`.
    """
    usual = job["training"] or victims.training(job["classifier"], job["size"], None, {}, store, pick_device(device))
    with plugins.guarded(name):
        values: NetworkSettings = {**job["victim"], **retraining_values(kind, store.domain, usual, settings)}
    return {"kind": name, "parent": None, "seed": seed, "settings": values}


@dataclasses.dataclass(frozen=True)
class _TrainingData:
    train_share: float = 1.0

    def __post_init__(self) -> None:
        validate(self, positive=(_FRACTION,), shares=(_FRACTION,))


def _split(kind: Kind, settings: SettingValues) -> tuple[dict[str, object], float]:
    """The defence's own settings, and the fraction of the training split that it gets."""
    own = with_field_names(settings, setting_names(kind))
    given = {_FRACTION: own.pop(_FRACTION)} if _FRACTION in own and _FRACTION not in _own_names(kind) else {}
    return own, changed(_TrainingData(), given).train_share


def held(kind: Kind, values: SettingValues, train: Examples) -> Examples:
    """The training examples that a defence with these values gets: class-balanced, and the same for every seed."""
    return train.limit(math.ceil(_split(kind, values)[1] * len(train)))


def setting_names(kind: Kind) -> dict[str, object]:
    """All that `--set` takes for this defence, with their types."""
    own = _own_names(kind)
    return {_FRACTION: float, **own} if own else {}


def _own_names(kind: Kind) -> Mapping[str, object]:
    if issubclass(kind, Defense):
        return setting_types(kind.Settings) if kind.Settings else {}
    threat = dict.fromkeys(_THREAT * issubclass(kind, Adversarial), str)
    return {**setting_types(TrainingSettings), **threat, **setting_types(kind)}


def check_names(name: str, kind: Kind, recipe: str | None, settings: SettingValues) -> None:
    known = setting_names(kind)
    if settings and not known:
        raise UsageError(f"{name} has no settings, so it cannot take {next(iter(settings))}.")
    for key in with_field_names(settings, known):
        choose("setting", key, known)
    if recipe not in (None, "paper") and not has_recipes(kind):
        raise UsageError(f"{name} has no recipes.")


def has_recipes(kind: Kind) -> bool:
    return issubclass(kind, Defense) and isinstance(kind.Settings, _HasRecipes)


def check_place(name: str, kind: Kind, around_another: bool) -> None:
    if around_another and not issubclass(kind, Defense):
        raise UsageError(f"{name} trains a new model, so it cannot go around another.")


def defense_values(kind: type[Defense], recipe: str, settings: SettingValues) -> dict[str, object]:
    """The `settings` of its plan."""
    if kind.Settings is None:
        return {}
    base = kind.Settings.recipe(recipe) if isinstance(kind.Settings, _HasRecipes) else kind.Settings()
    own, fraction = _split(kind, settings)
    optional = base.optional if isinstance(base, _HasOptionalSettings) else ()
    values = values_of(changed(base, own))
    kept = {
        name: value for name, value in values.items() if name not in optional or value != getattr(kind.Settings, name)
    }
    return {**kept, **({_FRACTION: fraction} if fraction < 1 else {})}


def build_defense(kind: type[Defense], victim: nn.Module, domain: Domain, values: SettingValues) -> Defense:
    """A constructor takes the victim, and may take the domain, and then its `Settings`."""
    construct: Callable[..., Defense] = kind
    if kind.Settings:
        return construct(victim, domain, from_values(kind.Settings, _split(kind, values)[0]))
    return construct(victim, domain) if "domain" in parameters_of(kind) else construct(victim)


def retraining_values(
    kind: type[Retraining], domain: Domain, usual: SettingValues, settings: SettingValues
) -> RetrainingSettings:
    """What a method adds to the victim's `settings` in its plan. `usual` are the victim's training settings."""
    (changes, fraction), threat = _split(kind, settings), None
    if issubclass(kind, Adversarial):
        norm, eps, reach = changes.pop("norm", "linf"), changes.pop("eps", None), changes.pop("reach", None)
        threat = domain.threat(str(norm), _text(eps), _text(reach))
    own = {name: changes.pop(name) for name in setting_types(kind) if name in changes}
    method = changed(_method(kind, domain, threat, {}), own)
    training = changed(from_values(TrainingSettings, usual), {**kind.training, **changes})
    values: RetrainingSettings = {"training": values_of(training), "method": values_of(method)}
    if threat is not None:
        values["threat"] = threat.describe()
    if fraction < 1:
        values["train_share"] = fraction
    return values


def _text(value: object) -> str | None:
    return None if value is None else str(value)


def check_values(name: str, domain: Domain, recipe: str, settings: SettingValues) -> None:
    """Refuse bad values before there is a run to plan for."""
    with plugins.guarded(name):
        if issubclass(kind := find(name), Retraining):
            retraining_values(kind, domain, {}, settings)
        else:
            values = defense_values(kind, recipe, settings)
            if name in DEFENSES:  # a custom defence may look into its victim
                build_defense(kind, nn.Identity(), domain, values)


def build_method(kind: type[Retraining], domain: Domain, values: RetrainingSettings) -> Retraining:
    threat = Threat.from_description(values["threat"]) if values.get("threat") else None
    return _method(kind, domain, threat, values.get("method", {}))


def _method(kind: Callable[..., Retraining], domain: Domain, threat: Threat | None, own: SettingValues) -> Retraining:
    return kind(domain, **own) if threat is None else kind(domain, threat=threat, **own)
