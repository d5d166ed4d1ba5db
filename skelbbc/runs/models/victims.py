"""A run's victim: settling what it is, and building it from that record."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, Self, cast

import numpy as np
import torch
from torch import nn
from torch.nn.parameter import is_lazy

from skelbbc import classifiers
from skelbbc.attacks.engine.attack import BATCH_SIZE
from skelbbc.classifiers import Interface, Problem, images, official, recipes, recognition
from skelbbc.classifiers.custom import factory
from skelbbc.classifiers.custom.model import CustomModel
from skelbbc.classifiers.custom.source import obstacle
from skelbbc.classifiers.registry import JOINTS, check_network
from skelbbc.classifiers.streams import parse_streams
from skelbbc.core.black_box import BlackBox
from skelbbc.core.capabilities import has_input_dtype
from skelbbc.core.errors import DataError, UsageError, choose
from skelbbc.core.metadata import using_metadata
from skelbbc.core.models import device_of, freeze, full_precision
from skelbbc.core.progress import log
from skelbbc.core.settings import values_of
from skelbbc.core.weights import read_notes, read_weights
from skelbbc.datasets import Store
from skelbbc.datasets.transforms.ntu import PIPELINES
from skelbbc.defenses.retraining.adv_bnn import Variational
from skelbbc.motion import NTU, MotionDomain
from skelbbc.runs.models import checkpoints
from skelbbc.runs.options import batch_size_in, from_values
from skelbbc.runs.records import InterfaceRecord, SettingValues, VictimSettings
from skelbbc.runs.run import Run
from skelbbc.training import TrainingSettings

_DTYPES = {"float16": torch.float16, "bfloat16": torch.bfloat16, "float32": torch.float32, "float64": torch.float64}
_MANY_IMAGES = 10_000  # from which the long recipe pays
_SMALLER = {"full": "small", "small": "tiny"}


class Built(NamedTuple):
    model: nn.Module  # with any adapters, so that it takes the store's examples
    kept: nn.Module  # the part of it whose weights the run keeps


@dataclass(frozen=True)
class Architecture:
    """Builds models like a run's victim."""

    name: str  # of a built-in classifier, or `file.py:Name`
    settings: VictimSettings
    problem: Problem
    largest_pass: int | None = None  # the most examples that a custom model gets at a time

    @classmethod
    def of(cls, run: Run, settings: VictimSettings | None = None) -> Self:
        """A run that was started with fewer examples in a pass than is usual never gives a custom model more."""
        job = run.job
        largest_pass = job["batch_size"] if job["batch_size"] < BATCH_SIZE else None
        return cls(run.classifier, job["victim"] if settings is None else settings, run.problem, largest_pass)

    def smaller(self) -> Self:
        """The next size down, if there is one."""
        if (size := _SMALLER.get(self.settings.get("size", ""))) is None or "pyskl" in self.settings:
            return self
        return replace(self, settings={**self.settings, "size": size})

    def build(self, weights: Sequence[Path] = ()) -> Built:
        """Without `weights`, as it is initialised."""
        name, settings, problem = self.name, self.settings, self.problem
        if factory.is_custom(name):
            module = _custom_module(name, problem, Interface(**settings["factory"]), weights)
            interface, dtype = (
                Interface(**settings["interface"]),
                choose("type", settings.get("dtype", "float32"), _DTYPES),
            )
            custom = CustomModel(
                module, _short(name), problem, interface, settings["unsquash"], dtype, self.largest_pass
            )
            return Built(custom.eval(), module)
        if "pyskl" in settings:
            adapted = checkpoints.build(name, settings, problem, weights)
            return Built(adapted, adapted)
        size, classes = settings["size"], len(problem.classes)
        if name in images.CLASSIFIERS:
            shape, expects, stem = problem.shape, settings["expects"], settings.get("stem")
            if weights:
                network, _ = images.load(weights[0], name, shape, classes, size=size, normalisation=expects)
            else:
                network = images.create(name, shape, classes, size=size, normalisation=expects, stem=stem)
            return Built(network, network)
        (persons, _, _, axes), streams = problem.shape, settings["streams"]
        if weights:
            model, _ = _loaded(name, problem, weights, size, streams)
        else:
            skeleton = problem.motion.skeleton
            model = classifiers.create(name, skeleton, classes, axes=axes, persons=persons, size=size, streams=streams)
        return _adapted(model, name, settings, problem)

    def trainable(self, weights: Sequence[Path] = ()) -> Built:
        """`build`, and then a call that makes the weights of lazy layers."""
        built = self.build(weights)
        if any(map(is_lazy, built.kept.parameters())):
            with torch.no_grad(), _probe(self.problem, torch.device("cpu")) as clips:
                built.model(clips)
        return built

    def new(self) -> nn.Module:
        """A newly initialised model."""
        return self.trainable().model


def check_name(name: str) -> None:
    choose("classifier", name, classifiers.CLASSIFIERS | images.CLASSIFIERS)


def recognised(name: str | None, weights: Sequence[Path]) -> str | None:
    """The backbone that `weights` are for, which a built-in `name` has to be. Other files leave `name` as it is."""
    if not weights or (name is not None and name not in classifiers.CLASSIFIERS):
        return name
    found = read_weights(weights[0])
    if name is not None:
        check_network(weights[0], found, name)
    return name or recognition.recognise(weights[0], found)


def named(name: str | None, store: Store, weights: Sequence[Path] = ()) -> str:
    """The classifier, if it suits this data; or else the one that `weights` are for, or the usual one."""
    if isinstance(store.domain, MotionDomain) and (name := recognised(name, weights)) is None and weights:
        raise DataError(f"{weights[0]}: these are the keys of no built-in backbone. {recognition.OWN_MODEL}")
    known = list(classifiers.CLASSIFIERS if isinstance(store.domain, MotionDomain) else images.CLASSIFIERS)
    if name is not None and name not in known and not factory.is_custom(name):
        subject = store.domain.subject
        raise UsageError(f"{store.description.name} holds {subject}, which {name} cannot take. Use {', '.join(known)}.")
    return name or known[0]


def settle_image_network(
    name: str, store: Store, weights: Sequence[Path], size: str | None, streams: Sequence[str], expects: str | None
) -> tuple[VictimSettings, Built | None]:
    """`expects` is the normalisation."""
    if streams or len(weights) > 1:
        raise UsageError(f"{name} has no streams, and takes one --weights.")
    noted = read_notes(weights[0]).get("expects") if weights else None
    settings: VictimSettings = {"size": size or "full", "expects": expects or noted or "imagenet"}
    if not weights:
        with torch.device("meta"):  # only to refuse bad settings before there is a run
            Architecture(name, settings, Problem.of(store)).build()
        return settings, None
    classes = len(store.description.classes)
    model, found = images.load(weights[0], name, store.shape, classes, size=size, normalisation=settings["expects"])
    if not expects and not noted:
        log.info("Taking %s to expect ImageNet's normalisation; --expects changes that.", weights[0])
    return {**settings, "size": found, "stem": images.stem_of(model.state_dict())}, Built(model, model)


def settle_backbone(
    name: str, store: Store, weights: Sequence[Path], size: str, streams: Sequence[str], expects: str | None
) -> tuple[VictimSettings, Built | None]:
    """With `weights`, an empty `size` is the one that fits. What their files note stands in for other flags."""
    every = [read_notes(path) for path in weights]
    notes, noted = next(filter(None, every), {}), [name for each in every for name in each.get("streams") or ()]
    chosen = parse_streams(streams or noted or JOINTS)
    if noted and all(every) and tuple(noted) != chosen:
        raise UsageError(f"--weights were trained on the streams {', '.join(noted)}, not {', '.join(chosen)}.")
    if not weights:
        if expects:
            raise UsageError("--expects says what --weights were trained on, so it needs them.")
        choose("size", size, dict.fromkeys(classifiers.SIZES))
        return {"size": size, "streams": list(chosen), "expects": "store"}, None
    problem = Problem.of(store)
    model, size = _loaded(name, problem, weights, size or None, chosen)
    fits_ntu = (
        size == "full" and store.motion.skeleton == NTU and store.shape[3] == 3 and len(problem.classes) in (60, 120)
    )
    has_pipeline = official.PIPELINES.get(name, name) in PIPELINES  # or else its authors' files are pyskl's
    assumed = expects or notes.get("expects") or ("official" if fits_ntu and has_pipeline else "store")
    if choose("value of --expects", assumed, {"store": False} | ({"official": True} if has_pipeline else {})):
        _check_pipeline(weights[0], name, store)
        log.info("Taking %s for an official %s checkpoint of the %s stream.", weights[0], name, ", ".join(chosen))
    elif not expects and notes.get("steps", (steps := list(store.description.steps))) != steps:
        log.warning(
            "%s was trained on clips prepared in another way (%s) than those of %s (%s).",
            *(weights[0], "; ".join(map(str, notes["steps"])), store.path.stem, "; ".join(steps)),
        )
    settings: VictimSettings = {"size": size, "streams": list(chosen), "expects": assumed}
    return settings, _adapted(model, name, settings, problem)


def _check_pipeline(weights: Path, name: str, store: Store) -> None:
    about, needed = store.description, official.PIPELINES.get(name, name)
    made_by = str(about.options.get("pipeline", "default")).lower().replace("-", "")
    if made_by == needed and not about.options.get("frames"):
        return
    found = f"--pipeline {needed} with --frames {store.shape[1]}" if made_by == needed else f"the {made_by} pipeline"
    dataset = "ntu120" if len(about.classes) > 60 else "ntu60"
    raise DataError(
        f"{weights}: an official {name} checkpoint expects clips from the {needed} pipeline, but {store.path.stem} was "
        f"made by {found}. Run `skelbbc data prepare {dataset} PATH --pipeline {needed} --as {dataset}-{needed}`; or, "
        "if the weights were trained on clips like this store's, give --expects store."
    )


def settle_custom(
    name: str,
    store: Store,
    weights: Sequence[Path],
    interface: Interface,
    device: torch.device,
    batch_size: int | None = None,
    pretrained: bool = False,
) -> tuple[VictimSettings, Built]:
    problem = Problem.of(store)
    module = _custom_module(name, problem, interface, weights)
    batch = store.batch(np.linspace(0, len(store) - 1, 5).astype(int))
    to_train = not (weights or pretrained or isinstance(module, BlackBox))
    custom = classifiers.wrap(
        module.to(device), problem, batch, interface, _short(name), batch_size=batch_size, to_train=to_train
    )
    settings: VictimSettings = {
        "interface": cast(InterfaceRecord, custom.interface.describe()),
        "unsquash": custom.unsquash,
    }
    if custom.input_dtype != torch.float32:
        settings["dtype"] = str(custom.input_dtype).removeprefix("torch.")
    settings["factory"] = cast(InterfaceRecord, interface.describe())
    return settings, Built(custom, module)


def is_black_box(name: str, store: Store, interface: Interface) -> bool:
    return isinstance(factory.build(name, Problem.of(store), interface), BlackBox)


def warn_of_inexact_source(run: Path, settings: VictimSettings, problem: Problem) -> None:
    """`train` refuses such a model, but a run that holds one still opens."""
    if settings.get("interface", {}).get("coordinates") == "source" and (cause := obstacle(problem)):
        log.warning("%s: its victim does not get its files' own numbers, so its metrics may be wrong: %s", run, cause)


def training(
    name: str, size: str | None, recipe: str | None, changes: SettingValues, store: Store, device: torch.device
) -> SettingValues:
    """The victim's `TrainingSettings`. An official recipe keeps its clips per update, however many fit in a pass."""
    few = name in images.CLASSIFIERS and len(store) < _MANY_IMAGES
    recipe, about = recipe or ("official" if size == "full" and not few else "quick"), store.description
    split = about.options.get("split")
    values = recipes.training_recipe(name, recipe, classes=len(about.classes), split=split, dataset=about.rules)
    asked = batch_size_in(changes)
    update = batch_size_in(values) or asked or TrainingSettings.batch_size
    in_pass = asked or recipes.clips_in_a_pass(name, size, device.type == "cuda") or update
    passes = {"batch_size": in_pass, "accumulate": math.ceil(update / in_pass)}
    settings = from_values(TrainingSettings, {**values, **passes, **changes})
    if name in images.CLASSIFIERS and settings.batch_size < 2:
        raise UsageError(f"Training {name} needs a --batch-size of 2 or more, for its BatchNorm.")
    with torch.random.fork_rng(devices=[]):
        store.domain.augment_batch(store.batch([0]), settings.augmentation)  # refuses a kind that it does not have
    if settings.class_weights not in ("none", "balanced") and settings.class_weights.count(",") + 1 != len(
        about.classes
    ):
        raise UsageError(f"class_weights needs a number for each of the {len(about.classes)} classes.")
    return values_of(settings)


def _short(name: str) -> str:
    return Path(name).name


def _custom_module(name: str, problem: Problem, interface: Interface, weights: Sequence[Path]) -> nn.Module:
    if len(weights) > 1:
        raise UsageError("Your own model takes one --weights.")
    module = factory.build(name, problem, interface)
    if weights:
        factory.load_into(module, weights[0], _short(name))
    return module


def _loaded(
    name: str, problem: Problem, weights: Sequence[Path], size: str | None, streams: Sequence[str]
) -> tuple[nn.Module, str]:
    (persons, _, _, axes), skeleton = problem.shape, problem.motion.skeleton
    return classifiers.load(
        weights, name, skeleton, len(problem.classes), axes=axes, size=size, persons=persons, streams=streams
    )


def _adapted(model: nn.Module, name: str, settings: VictimSettings, problem: Problem) -> Built:
    if settings["expects"] != "official":
        return Built(model, model)
    return Built(classifiers.with_official_inputs(model, name, len(problem.classes)), model)


@contextmanager
def _probe(problem: Problem, device: torch.device) -> Iterator[torch.Tensor]:
    """Two examples of seeded noise, with their metadata beside them."""
    noise, axes = torch.from_numpy(np.random.default_rng(0).random((2, *problem.shape), np.float32)), problem.shape[-1]
    if not problem.joints:
        yield noise.to(device)
        return
    with using_metadata(
        {"origins": torch.zeros(2, axes), "rotations": torch.eye(axes).expand(2, -1, -1), "scores": noise[..., 0]}
    ):
        yield noise.to(device) * problem.motion.body_height


@torch.no_grad()
def signature(model: nn.Module, problem: Problem) -> list[float] | None:
    """The logits of two clips of seeded noise, or None if they vary. It shows when a user's code has changed."""
    if isinstance(model, Variational):
        model = model.means
    frozen = freeze(model, fold=False)
    for custom in (part for part in frozen.modules() if isinstance(part, CustomModel)):
        custom.gives_signature, custom.largest_pass = True, 1
    with _probe(problem, device_of(model)) as clips, full_precision(clips.device):
        first, second = (frozen(clips).flatten() for _ in range(2))
    return first.tolist() if first.isfinite().all() and torch.allclose(first, second, atol=1e-5) else None


def check_signature(name: str, model: nn.Module, problem: Problem, stored: list[float] | None) -> None:
    if stored is None:
        return
    found = signature(model, problem)
    halved = any(has_input_dtype(part) and part.input_dtype.itemsize == 2 for part in model.modules())
    if (
        found is None
        or len(found) != len(stored)
        or not np.allclose(found, stored, 0, 1e-4 + (5e-2 if halved else 2e-3) * np.abs(stored).max())
    ):
        raise DataError(
            f"{name}: this model no longer gives the outputs that it gave in this run. "
            "Undo the change, or start a new run."
        )
