"""From a user's words to an attack, its goal, its surrogate and its clips."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from skelbbc.attacks import APGD, ATTACKS, CIASA, Attack, AuthorsCIASA, ConfidentError, Goal, LeastLikely, Target
from skelbbc.attacks.engine.goals import FirstError, OutsideTop
from skelbbc.core import parallel, plugins
from skelbbc.core.domain import Domain
from skelbbc.core.errors import DataError, UsageError, choose
from skelbbc.core.examples import Examples, check_counts
from skelbbc.core.progress import log
from skelbbc.core.settings import setting_types, with_field_names
from skelbbc.core.threats import Threat
from skelbbc.core.weights import read_weights, write_weights
from skelbbc.datasets import Store
from skelbbc.evaluation.suites import CustomAttack
from skelbbc.motion.discriminator import PoseDiscriminator
from skelbbc.runs.custom_classes import as_dataclass
from skelbbc.runs.run import VICTIM, ModelFolder, Run
from skelbbc.training import train_discriminator


def build_attack(name: str, domain: Domain, recipe: str, settings: Mapping[str, object]) -> Attack:
    """A built-in attack, or a user's `file.py:Class`, which gets the default threat unless it sets its own."""
    if not plugins.is_custom(name):
        kind = choose("attack", name, ATTACKS)
        if kind is CIASA and choose("recipe", recipe, {"default": False, "authors": True}):
            kind, recipe = AuthorsCIASA, "default"
        return kind.recipe(recipe, domain, **settings)
    custom = plugins.load_object(name)
    if not (isinstance(custom, type) and issubclass(custom, Attack)):
        raise UsageError(f"{name}: this is not an attack. Make it a subclass of skelbbc.attacks.Attack.")
    if not re.fullmatch(r"\w[\w+.-]{0,63}", str(custom.name)):
        raise UsageError(f"{name}: its name must be up to 64 letters, digits and + - _ signs, not '{custom.name}'.")
    with plugins.guarded(name):
        custom = as_dataclass(custom)
        shadowed = {
            field.name: vars(custom)[field.name] for field in dataclasses.fields(custom) if field.name in vars(custom)
        }
        plain = {key: value for key, value in shadowed.items() if key in setting_types(custom) and key not in settings}
        attack: Attack = custom.recipe(recipe, domain, **plain | dict(settings))
        default = shadowed.get("threat") or (None if attack.minimal else domain.threat())
        return replace(attack, threat=attack.threat or default)


def parse_attacks(
    words: Sequence[str], common: Mapping[str, object], run: Run, store: Store, threat: Threat
) -> dict[str, tuple[str, Attack]]:
    """From words such as `mi-fgsm,dim=true`. Gives for each the attack's name, and the attack within the threat.

    Each takes those of the `common` settings that it has.
    """
    found: dict[str, tuple[str, Attack]] = {}
    unused, known = set(common), dict[str, object]()
    for word in words:
        name, *pairs = re.split(r",(?=[\w-]+=)", word)
        if "," in name and not plugins.is_custom(name):
            raise UsageError(f"Cannot read '{word}'. Repeat --attack for each, with settings as in mi-fgsm,dim=true.")
        own = {key.replace("-", "_"): value for key, value in (pair.split("=", 1) for pair in pairs)}
        if len(own) < len(pairs):
            raise UsageError(f"{word}: a setting is given twice.")
        recipe = own.pop("recipe", "default")
        known |= (kinds := setting_types(type(build_attack(name, store.domain, recipe, own))))
        shared = {key: value for key, value in common.items() if with_field_names({key: 0}, kinds).keys() <= set(kinds)}
        unused -= shared.keys()
        attack = build_attack(name, store.domain, recipe, {**shared, **own})
        with plugins.guarded(name):
            attack = CustomAttack(attack).within(threat).attack
            attack.check(attack.goal, classes := len(store.description.classes))
        if attack.goal != FirstError():
            raise UsageError(f"{word} has a goal of its own, but the matrix counts any error. Use `attack --blind`.")
        found[word] = name, with_effective_settings(attack, classes)
    for key in sorted(unused):
        choose("setting", key, known)
    return {word: (name, with_discriminator(each, run, store)) for word, (name, each) in found.items()}


def with_effective_settings(attack: Attack, classes: int) -> Attack:
    """The same attack, with the settings that it really uses on so many classes, so that its records are true."""
    if type(attack) is not APGD:
        return attack
    if attack.loss == "dlr" and classes < 3:
        log.warning("The DLR loss needs three classes and there are %d, so apgd uses the margin loss.", classes)
        return replace(attack, loss="margin")
    if attack.loss == "targeted" and attack.restarts >= classes:
        log.warning("The targeted loss makes one run for each wrong class, so apgd makes only %d.", classes - 1)
        return replace(attack, restarts=classes - 1)
    return attack


def loss_name(attack: Attack, goal: Goal) -> str | None:
    """The class loss that the attack follows, if it has a choice of them."""
    loss = getattr(attack, "loss", None)
    if loss == "ce" and isinstance(goal, OutsideTop):
        return "entropy"  # SMART's published form for this goal
    return loss if isinstance(loss, str) else None


def with_discriminator(attack: Attack, run: Run, store: Store) -> Attack:
    """CIASA's is trained on the training clips when it is first needed, and kept in the run."""
    if not isinstance(attack, CIASA) or not attack.naturalness or attack.discriminator is not None:
        return attack
    path = run.model(VICTIM).attacks_folder / "poses.safetensors"

    def train() -> None:
        if not path.exists():
            write_weights(path, train_discriminator(store.motion, store.split("train")).state_dict())

    parallel.on_rank_zero(train)
    discriminator = PoseDiscriminator(store.motion.skeleton)
    discriminator.load_state_dict(read_weights(path, as_saved=True, advice="Delete it, and it is trained again."))
    return replace(attack, discriminator=discriminator)


def class_number(text: str | int, classes: Sequence[str]) -> int:
    """From a name, or else a number from 0."""
    text = str(text)
    if text not in classes and text.isdecimal():
        if int(text) >= len(classes):
            raise UsageError(f"A class must be a name, or a number from 0 to {len(classes) - 1}, not {text}.")
        return int(text)
    return choose("class", text, {name: number for number, name in enumerate(classes)})


def build_goal(target: str | int | None, confident: bool, classes: Sequence[str]) -> Goal | None:
    if confident and target is not None:
        raise UsageError("--confident seeks the most confident error in any class, so it takes no --target.")
    if target is None:
        return ConfidentError() if confident else None
    rules = {"random": Target(), "least-likely": LeastLikely()}
    return rules[str(target)] if target in rules and target not in classes else Target(class_number(target, classes))


def find_surrogate(run: Run, name: str | Path) -> tuple[Run, ModelFolder]:
    """A model of this run, another run's victim, or a model's folder in another run."""
    path = Path(name)
    if str(name) in [model.name for model in run.all_models()] or (len(path.parts) == 1 and not path.exists()):
        return run, run.models((str(name),))[0]
    other, model = (run.other(path.parent), path.name) if (path / "model.json").exists() else (run.other(path), VICTIM)
    ours, theirs = (_inputs(each) for each in (run, other))
    if differing := [key for key in ours if ours[key] != theirs.get(key)]:
        raise DataError(f"{other.path}: it cannot stand in for {run.path}, as the two differ in their {differing[0]}.")
    return other, other.models((model,))[0]


def _inputs(run: Run) -> dict[str, object]:
    problem = run.problem
    return {
        "kind of data": problem.domain.noun,
        "joints": problem.joints,
        "units": problem.domain.units,
        f"shape of {problem.domain.noun}s": problem.shape,
        "classes": problem.classes,
    }


def pick_examples(run: Run, store: Store, on: str, limit: int | None, classes: Sequence[str | int] = ()) -> Examples:
    check_counts(limit=limit)
    examples = store.split(on)
    if classes:
        wanted = [class_number(name, store.description.classes) for name in classes]
        examples = examples.subset(np.flatnonzero(np.isin(examples.labels, wanted)))
    if not examples:
        raise DataError(f"{run.path}: its data has no {on} {store.domain.noun}s{' of that class' * bool(classes)}.")
    return examples.limit(limit)
