"""What an experiment is asked for: its defence specs, its seeds and its run specs."""

import re
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import filterfalse, product
from numbers import Integral
from pathlib import Path
from typing import TypedDict, TypeVar, cast

from skelbbc import classifiers
from skelbbc.classifiers.custom import factory
from skelbbc.core import plugins
from skelbbc.core.domain import Domain
from skelbbc.core.errors import UsageError, choose
from skelbbc.core.files import digest
from skelbbc.core.settings import changed, setting_types, with_field_names
from skelbbc.datasets import Store
from skelbbc.defenses import DEFENSES, Control, Guard, Retraining
from skelbbc.runs.models import defenses as kinds
from skelbbc.runs.models import victims
from skelbbc.runs.run import VICTIM, Run, check_name
from skelbbc.training import TrainingSettings

T = TypeVar("T")

_ABLATIONS = (
    *(f"heads={count}" for count in (1, 3, 7)),
    "features=latent",
    *(f"{term}_weight=0" for term in ("clean", "negative", "adversary")),
)
_STACKED = {"noise": "bbc+noise", "flip": "bbc+flip", "jem": "jem+bbc"}
GROUPS = {
    "all": tuple(_STACKED.get(kind, kind) for kind in DEFENSES),
    "baselines": tuple(name for name, kind in DEFENSES.items() if issubclass(kind, Retraining) and name != "jem"),
    "post-train": ("bbc", "purifier", "guard"),
    "ablations": ("bbc", *(f"bbc,{change}" for change in _ABLATIONS)),
}
_MOST_SEEDS = 100


@dataclass(frozen=True)
class DefenseSpec:
    """One row of an experiment: a defence to fit, or a model that the runs already hold."""

    text: str  # the defence as `defend` takes it, such as "jem+bbc", or the name of the stored model
    name: str  # of the row, and of its model in each run
    own: Mapping[str, object] = field(default_factory=dict)  # the settings given with it, and its `recipe`
    stored: bool = False  # its name was found in a run, so it is never taken for code
    around: str | None = None  # the model of the run that it goes around, if `text` has only one stage

    def settings(self, common: Mapping[str, object], stage: str | None = None) -> dict[str, object]:
        """Those of the experiment's `common` settings that this defence has, overridden by its `own`.

        With `stage`, they are for that stage of a stacked defence, and only the common ones.
        """
        known = kinds.setting_names(kinds.find(stage or kinds.stages(self.text)[-1]))
        return _known(common, known) | ({} if stage else with_field_names(self.own, known))

    def word(self) -> str:
        """The command-line argument that `parse_defenses` turns back into this spec."""
        named = {} if self.name == row_name(self.text, self.own) else {"name": self.name}
        return ",".join([self.text, *(f"{key}={value}" for key, value in {**self.own, **named}.items())])


def _known(settings: Mapping[str, object], known: Container[str]) -> dict[str, object]:
    """Those of the `settings` that are among the `known`, under that name or a synonym."""
    return {key: value for key, value in with_field_names(settings, known).items() if key in known}


def split_recipe(settings: Mapping[str, object]) -> tuple[str, dict[str, object]]:
    """The recipe, which a defence spec gives like a setting, and the real settings."""
    return str(settings.get("recipe", "paper")), {key: value for key, value in settings.items() if key != "recipe"}


def row_name(text: str, settings: Mapping[str, object]) -> str:
    words = [str(value) if key == "recipe" else f"{key}-{value}" for key, value in settings.items()]
    name = re.sub(r"[^\w+.-]+", "-", "-".join([kinds.default_name(text) if plugins.is_custom(text) else text, *words]))
    return name if len(name) <= 48 else f"{name[:39]}-{digest(name)[:8]}"


def parse_defenses(words: Sequence[str]) -> list[DefenseSpec]:
    """`trades`, `bbc,heads=1,name=one`, `bbc,trades`, or a group. A guard brings its control along."""
    defenses: dict[str, DefenseSpec] = {}
    parts = (part for word in words for part in re.split(r",(?=[^=,]*[A-Za-z][^=,]*(?:,|$))", word.strip(",")))
    for word in (each for part in parts for each in GROUPS.get(part, [part])):
        text, *pairs = re.split(r",(?=[\w-]+=)", word)
        own: dict[str, str] = {}
        for key, value in (pair.split("=", 1) for pair in pairs):
            if (first := own.setdefault(key.replace("-", "_"), value)) != value:
                raise UsageError(f"{word}: {key} takes one value, but got '{first}' and '{value}'.")
        name = check_name(own.pop("name", "") or row_name(text, own))
        stages = kinds.stages(text)
        inner = {row_name("+".join(stages[:count]), {}) for count in range(1, len(stages))}
        if name in inner or (name.lower() == VICTIM and text != VICTIM):
            raise UsageError(f"{text} cannot be named '{name}', as that is a model that it needs.")
        if defenses.setdefault(name, defense := DefenseSpec(text, name, own)) != defense:
            raise UsageError(f"Two rows would be named '{name}'. Tell them apart, as in {text},name=other.")
    for defense in [defense for defense in defenses.values() if defense.text == Guard.kind]:
        shared = _known(defense.own, kinds.setting_names(Control))
        controls = [with_field_names(each.own, shared) for each in defenses.values() if each.text == Control.kind]
        if shared not in controls:
            defenses.setdefault(name := row_name(Control.kind, shared), DefenseSpec(Control.kind, name, shared))
    return [defense for defense in defenses.values() if defense != DefenseSpec(VICTIM, VICTIM)]


def check_defenses(defenses: Sequence[DefenseSpec], common: Mapping[str, object], held: set[str], trains: bool) -> None:
    """Refuse a mistake before hours of work. `held` are the names of models that the runs have."""
    known: dict[str, object] = dict(setting_types(TrainingSettings)) if trains else {}
    for defense in (
        defense for defense in defenses if defense.own or defense.text not in held or defense.text in DEFENSES
    ):
        *inner, last = kinds.stages(defense.text)
        if not plugins.is_custom(last) and not inner:
            choose("defence or model", last, dict.fromkeys([*DEFENSES, *GROUPS, *held]))
        for stage in (stage for stage in (*inner, last) if stage not in held or stage in DEFENSES):
            known |= kinds.setting_names(kinds.find(stage))
        kinds.check_names(last, kinds.find(last), *split_recipe(defense.own))
        kinds.check_place(last, kinds.find(last), bool(inner))
    for key in with_field_names(common, known):
        choose("setting", key, known or {"none of these rows is trained here": None})


def check_values(defenses: Sequence[DefenseSpec], common: Mapping[str, object], domain: Domain) -> None:
    """Refuse a setting whose value does not suit the data."""
    for defense in defenses:
        if kinds.exists(last := kinds.stages(defense.text)[-1]):
            kinds.check_values(last, domain, *split_recipe(defense.settings(common)))


def parse_seeds(seeds: str | int | Sequence[int]) -> list[int]:
    """A count, or a list."""
    if isinstance(seeds, str | int | float):
        if not re.fullmatch(r"\d{1,9}(,\d{1,9})*,?", text := str(seeds).replace(" ", "")):
            raise UsageError(f"Cannot read the seeds '{seeds}'. Give a count such as 3, or a list such as 0,1,5.")
        seeds = [int(part) for part in text.split(",") if part] if "," in text else range(max(1, int(text)))
    if not 0 < len(seeds) <= _MOST_SEEDS:
        raise UsageError(f"A comparison takes 1 to {_MOST_SEEDS} seeds. For one given seed, end with a comma, as in 7,")
    if bad := [seed for seed in seeds if not isinstance(seed, Integral) or not 0 <= seed < 2**32]:
        raise UsageError(f"A seed must be a whole number from 0 to {2**32 - 1}, not {bad[0]!r}.")
    return list(dict.fromkeys(map(int, seeds)))


class VictimJob(TypedDict):
    """The arguments of `train` for a new run. A digest of them is in the name of its folder."""

    data: str
    classifier: str
    size: str | None
    settings: dict[str, str]


@dataclass(frozen=True)
class RunSpec:
    """A run, and the seed of the defences in it. With a `job`, the run is made if it is not there."""

    path: Path
    seed: int | None = None  # None is the run's own
    job: VictimJob | None = None


def _of_training(common: Mapping[str, object]) -> dict[str, str]:
    return {key: str(value) for key, value in common.items() if key in setting_types(TrainingSettings)}


def check_victims(backbones: Sequence[str], size: str | None, common: Mapping[str, object]) -> None:
    """What can be refused before any data is prepared."""
    changed(TrainingSettings(), _of_training(common))
    if size is not None:
        choose("size", size, dict.fromkeys(classifiers.SIZES))
    for backbone in filterfalse(factory.is_custom, backbones):
        victims.check_name(backbone)


def new_run_specs(
    root: Path,
    stores: Mapping[str | Path, Store],
    backbones: Sequence[str | None],
    size: str | None,
    seeds: Sequence[int],
    common: Mapping[str, object],
) -> list[RunSpec]:
    """A run for each dataset, backbone and seed.

    Their folders follow from their settings, so that every command with those settings finds them.
    """
    settings, run_specs = _of_training(common), []
    for (data, store), named, seed in product(stores.items(), backbones or [None], seeds):
        backbone = victims.named(named, store)
        is_custom = factory.is_custom(backbone)
        source = Path(data).expanduser()
        job: VictimJob = {
            "data": str(source.resolve()) if source.exists() else str(data),
            "classifier": factory.resolved(backbone) if is_custom else backbone,
            "size": None if is_custom else size,
            "settings": settings,
        }
        title = re.sub(r"[^\w-]+", "-", f"{Path(backbone).name}-{Path(job['data']).name}")[:80]
        run_specs.append(RunSpec(root / f"compare-{title}-{digest(job)[:6]}-seed{seed}", seed, job))
    return list({run_spec.path: run_spec for run_spec in run_specs}.values())


def open_runs(runs: Sequence[Run | str | Path | None], allow_code: bool) -> dict[Path, Run]:
    """None is the newest. One that is open already keeps its own trust."""
    given = [Run.open(run) for run in runs]
    return {run.path: run if run in runs else Run(run.path, allow_code=allow_code) for run in given}


def stored_run_specs(runs: Sequence[Run], seeds: Sequence[int] | None) -> list[RunSpec]:
    """Each existing run with each seed, or with its own if there are none."""
    chosen: Sequence[int | None] = seeds or [None]
    return [RunSpec(run.path, seed) for run in runs for seed in chosen]


def listed(values: Iterable[T]) -> list[T]:
    """A list of one, if a caller gave a single name, path or run in place of a sequence of them."""
    return [cast(T, values)] if isinstance(values, str | Path | Run) else list(values)
