"""Making a run: its victim, then the defence behind it."""

import platform
import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, cast

import torch

import skelbbc
from skelbbc.classifiers import CLASSIFIERS, Interface, Problem, images
from skelbbc.classifiers.custom import factory
from skelbbc.core import parallel, plugins
from skelbbc.core.black_box import NO_GRADIENT, BlackBox
from skelbbc.core.errors import DataError, UsageError
from skelbbc.core.json_types import Json
from skelbbc.core.progress import log
from skelbbc.core.weights import fingerprint
from skelbbc.datasets import DataOptions, Store, data_home
from skelbbc.datasets.inference import preparation_of
from skelbbc.datasets.load import SYNTHETIC, is_prepared
from skelbbc.datasets.store.duplicates import warn_of_copies
from skelbbc.defenses import Defense
from skelbbc.runs.commands.defend import add_defense, add_retrained
from skelbbc.runs.documents import clean_report
from skelbbc.runs.models import checkpoints, defenses, stacks, victims
from skelbbc.runs.models.checks import check_victim, warn_of_lost_classes
from skelbbc.runs.models.duration import warn_if_slow
from skelbbc.runs.models.fitting import fit_victim
from skelbbc.runs.models.source_data import lossless_options, options_for_pyskl, warn_of_changes
from skelbbc.runs.models.storage import claim, store_model
from skelbbc.runs.options import batch_size_in, pick_device
from skelbbc.runs.records import (
    CleanDocument,
    DataRecord,
    DefensePlan,
    DomainRecord,
    GivenWeights,
    Job,
    NetworkPlan,
    Plan,
    VictimSettings,
)
from skelbbc.runs.run import VICTIM, Run, list_runs, name_of, planned_defenses, shared_store
from skelbbc.training.divergence import Diverged
from skelbbc.training.loop import seeded

_CPU = torch.device("cpu")


@plugins.one_command()
def train(
    data: str | Path,
    *,
    classifier: str | None = None,
    size: str | None = None,
    streams: Sequence[str] = (),
    weights: str | Path | Sequence[str | Path] | None = None,
    expects: str | None = None,
    interface: Interface | None = None,
    pretrained: bool = False,
    training: str | None = None,
    defense: str | None = None,
    recipe: str = "paper",
    settings: Mapping[str, object] | None = None,
    run: str | Path | None = None,
    seed: int = 0,
    device: str = "auto",
    data_options: DataOptions | None = None,
    strict: bool = False,
    views: int | None = None,
    video_size: str | None = None,
) -> CleanDocument:
    """Make a run: train a victim or take its weights, and fit a defence behind it.

    The same call resumes an unfinished run.

    Args:
        data: `synthetic`, `synthetic-fine`, `synthetic-images`, a prepared dataset's name or file, or raw data.
        classifier: A built-in classifier, or your own as `file.py:Name`, `package.module:Name` or `model.onnx`. The
            default is the backbone that `weights` are for, else `stgcn`, or `resnet18` for images.
        size: Of a built-in classifier: `full`, `small` or `tiny`. The default is `full` on a GPU, for NTU and for
            images, and otherwise `small`.
        streams: What a built-in backbone reads: `joint` (the default), `bone`, `joint-motion`, `bone-motion` or `all`.
        weights: Take the victim from this file in place of training it. Several streams have a file each.
        expects: The clips that `weights` were trained on, `official` or `store`; or a toolkit's preprocessing by
            name, such as `pyskl-vanilla`. For images, the normalisation.
        interface: What your own model takes and gives, as far as trying it does not tell. Its `classes` also
            apply to a checkpoint of pyskl or MMAction2.
        pretrained: Your own model's code loads its weights, so it is not trained.
        training: The victim's recipe, `official` or `quick`. The default is `official` at full size.
        defense: Any that `defend` takes, such as `purifier` or the stack `jem+bbc`, or `none`. The default is `bbc`,
            unless the victim gives no gradients.
        recipe: For BBC: `paper`, or `authors` for exactly its authors' program.
        settings: By name, as for `--set`. Each goes to the victim's training, and to each stage of the defence, that
            has it. But `epochs` is the victim's alone, if that is trained.
        run: The run's folder. The default is a new one under `./runs`.
        seed: Seeds all random choices.
        device: `cpu`, `cuda`, `cuda:N`, or `auto` for a GPU if there is one.
        data_options: What raw files do not say, such as their units or skeleton.
        strict: Stop at a damaged raw file, in place of skipping it.
        views: For a checkpoint of pyskl or MMAction2, how many of the 10 test views to average. The default is 1.
        video_size: For such a checkpoint on keypoints in pixels, `WIDTHxHEIGHT`, if the data does not say.

    Returns:
        The document that `--json` prints: the folder as `run`, and each model's clean accuracy under `models`.

    Example:
        >>> made = train("synthetic", size="tiny", defense="none", settings={"epochs": 1}, run="first")
        >>> made["run"], made["models"]["victim"]["count"]
        ('first', 416)
    """
    files = [Path(path).expanduser() for path in ([weights] if isinstance(weights, str | Path) else weights or ())]
    is_custom, options, chosen = factory.is_custom(classifier or ""), data_options or DataOptions(), pick_device(device)
    is_pyskl = classifier in (None, *CLASSIFIERS) and checkpoints.are_checkpoints(files)
    if not is_pyskl and (views is not None or video_size is not None):
        raise UsageError("--views and --video-size are for --weights from pyskl or MMAction2.")
    classes = interface.classes if interface and is_pyskl else None
    if classifier and is_custom:
        if size or streams or expects:
            raise UsageError("--size, --stream and --expects are for the built-in classifiers.")
        classifier = factory.resolved(classifier)
        if options.frames is None and str(options.window).isdecimal():  # it was made for windows as they are
            options = replace(options, frames=int(str(options.window)))
    else:
        victims.check_name(classifier or "stgcn")
        if pretrained or interface not in (None, Interface(classes=classes)):
            raise UsageError("--layout, --coordinates and their like are for your own model, such as model.py:build.")
    stages = stacks.find_stages(defense or "bbc", recipe)
    changes = stacks.victim_changes(settings or {}, stages, recipe)
    with parallel.joined(chosen):
        store = shared_store(data, options, strict)
        if is_pyskl and not Problem.of(store).joints:
            raise UsageError(f"{files[0]} is a network for skeletons, but {store.description.name} holds images.")
        classifier = victims.named(classifier, store, files)
        built: victims.Built | None
        with seeded(_CPU, seed, 0):
            if is_custom:
                custom = _Custom(
                    classifier, files, interface or Interface(), pretrained, batch_size_in(changes), chosen
                )
                store, options, (victim, built) = _settle_custom(custom, data, store, options, strict, run, seed)
            elif is_pyskl:
                if expects != "store" and not is_prepared(data) and not _has_begun(run, store):
                    store, options = _as_recorded(data, store, options, strict)
                choices = checkpoints.Choices(size, streams, expects, classes, views, video_size)
                victim = checkpoints.settle(classifier, store, files, choices)
                built = victims.Architecture(classifier, victim, Problem.of(store)).build(files)
            elif classifier in images.CLASSIFIERS:
                victim, built = victims.settle_image_network(classifier, store, files, size, streams, expects)
            else:
                large = chosen.type == "cuda" or store.description.name in ("ntu60", "ntu120")
                size = size or ("" if files else "full" if large else "small")
                victim, built = victims.settle_backbone(classifier, store, files, size, streams, expects)
        is_black_box = built is not None and isinstance(built.kept, BlackBox)
        if is_black_box and any(stage.needs_gradients for stage in stages):
            if defense:
                raise UsageError(f"--defense {defense}: {NO_GRADIENT}")
            stages = []
        given: GivenWeights | None = None
        if built is not None and (files or pretrained or is_black_box):
            paths = [str(path.absolute()) for path in files]
            given = {"files": paths, "fingerprint": fingerprint(built.kept.state_dict())}
        elif built is not None and not any(weight.requires_grad for weight in built.kept.parameters()):
            raise UsageError(f"{classifier}: has no weights to train. Give --pretrained to take it as it is.")
        _check(data, store, victim, needs_training=not given or bool(stages))
        size = victim.get("size")
        job: Job = {
            "classifier": classifier,
            "size": size,
            "victim": victim,
            "code": plugins.source_hash(classifier) if is_custom and not given else None,
            "seed": seed,
            "weights": given,
            "training": None if given else victims.training(classifier, size, training, changes, store, chosen),
            "batch_size": batch_size_in(changes) or (8 if victim.get("expects") == "official" or is_pyskl else 32),
            "defense": None,
        }
        if plans := stacks.plan_stages(stages, job, store, recipe, settings or {}, device):
            job["defense"] = plans.pop()
        if plans:
            job["inner_defenses"] = plans
        found = parallel.on_rank_zero(lambda: _find_or_create(run, job, data, options, store))
        found = found.with_code(classifier=classifier if is_custom else None)
        for stage in stages:
            found.trust(stage.name)
        return _carry_out(found, store, device)


class _Custom(NamedTuple):
    """A user's model, as they gave it."""

    name: str
    weights: list[Path]
    interface: Interface
    pretrained: bool
    batch_size: int | None
    device: torch.device


def _has_begun(run: str | Path | None, store: Store) -> bool:
    """Whether there is such a run already, on this very store."""
    exists = run is not None and (Path(run) / "run.json").exists()
    return exists and Run(Path(str(run))).record["data"]["fingerprint"] == store.fingerprint


def _as_recorded(data: str | Path, store: Store, options: DataOptions, strict: bool) -> tuple[Store, DataOptions]:
    """Raw data is prepared again, if that keeps the frames from which a toolkit would pick."""
    if (lossless := options_for_pyskl(store, options)) is None:
        return store, options
    _announce(lossless)
    return shared_store(data, lossless, strict), lossless


def _announce(lossless: DataOptions) -> None:
    chosen = f"--pipeline {lossless.pipeline}" if lossless.pipeline else f"--frames {lossless.frames}"
    log.info("Preparing the data with %s, so that the model gets its files' own frames.", chosen)


def _settle_custom(
    custom: _Custom,
    data: str | Path,
    store: Store,
    options: DataOptions,
    strict: bool,
    run: str | Path | None,
    seed: int,
) -> tuple[Store, DataOptions, tuple[VictimSettings, victims.Built]]:
    """For a trained model in source coordinates, raw data is prepared again without resampling, where that can be."""

    def settle(clips: Store) -> tuple[VictimSettings, victims.Built]:
        with seeded(_CPU, seed, 0):
            return victims.settle_custom(
                custom.name,
                clips,
                custom.weights,
                custom.interface,
                custom.device,
                custom.batch_size,
                custom.pretrained,
            )

    if (
        custom.interface.coordinates == "source"
        and Problem.of(store).joints
        and not is_prepared(data)
        and not _has_begun(run, store)
        and (lossless := lossless_options(store, options))
        and (custom.weights or custom.pretrained or victims.is_black_box(custom.name, store, custom.interface))
    ):
        _announce(lossless)
        unchanged = shared_store(data, lossless, strict)
        with suppress(*[DataError] * (not lossless.pipeline)):  # the model may have been made for the usual length
            return unchanged, lossless, settle(unchanged)
    return store, options, settle(store)


@plugins.one_command()
def resume(
    run: Run | str | Path | None = None, *, data: str | Path | None = None, device: str = "auto"
) -> CleanDocument:
    """Finish a run that `train` has started, with the settings that it was started with.

    Args:
        run: The run, or its folder. The default is the newest under `./runs`.
        data: Where the run's dataset is now, if it has moved.
        device: `cpu`, `cuda`, `cuda:N`, or `auto` for a GPU if there is one.

    Returns:
        The same document as `train`.

    Example:
        >>> made = skelbbc.runs.train("synthetic", size="tiny", defense="none", settings={"epochs": 1})
        >>> resume(made["run"]) == made  # nothing was left to do
        True
    """
    run = Run.open(run)
    with parallel.joined(pick_device(device)):
        return _carry_out(run, run.shared_data(data), device)


def _check(data: str | Path, store: Store, victim: VictimSettings, needs_training: bool) -> None:
    advice = "Add more subjects." if Problem.of(store).joints else "Add more of each class."
    for split in ("train", "test") if needs_training else ("test",):
        if not store.split(split):
            raise DataError(f"{data}: none of these {store.domain.noun}s belongs to the {split} split. {advice}")
    if len(store.description.classes) < 2:
        raise DataError(f"{data}: has only the class '{store.description.classes[0]}'. A classifier needs two.")
    if victim.get("interface", {}).get("coordinates") == "source":
        warn_of_changes(store)
    warn_of_copies(store)


def _find_or_create(path: str | Path | None, job: Job, source: str | Path, options: DataOptions, store: Store) -> Run:
    def same(run: Run) -> bool:
        return run.job == job and run.record["data"]["fingerprint"] == store.fingerprint

    if path is not None and (Path(path) / "run.json").exists():
        if not same(run := Run.open(path)):
            raise UsageError(
                f"{path}: this run has other settings or data. Name a new folder, or finish this run as it was "
                f"started with `skelbbc train --run {path}`."
            )
        return run
    if path is None and (stopped := [run for run in list_runs() if same(run) and run.status == "unfinished"]):
        log.info("Resuming the unfinished run %s, which has the same settings.", stopped[-1].path)
        return stopped[-1]
    is_name = source in SYNTHETIC or store.path == (data_home() / f"{source}.h5").absolute()
    about = store.description
    data: DataRecord = {
        "name": about.name,
        "synthetic": about.synthetic,
        "source": str(source if is_name else Path(source).expanduser().absolute()),
        "options": options.given,
        "store": str(store.path),
        "fingerprint": store.fingerprint,
        "steps": list(about.steps),
        "preparation": preparation_of(store),
        "shape": list(store.shape),
        "classes": list(about.classes),
        "domain": cast(DomainRecord, store.domain.describe()),
    }
    versions = {"skelbbc": skelbbc.__version__, "torch": str(torch.__version__), "python": platform.python_version()}
    try:
        made = Run.create(None if path is None else Path(path), {"job": job, "data": data, "versions": versions})
    except FileExistsError:
        if path is None or not (Path(path) / "run.json").exists():
            raise
        return _find_or_create(path, job, source, options, store)
    log.info("Run: %s", made.path)
    return made


def _carry_out(run: Run, store: Store, device: str) -> CleanDocument:
    job, counts = run.job, (len(store.split(name)) for name in ("train", "val", "test"))
    log.info("Data: %s, %d train, %d val and %d test %ss", store.description.name, *counts, store.domain.noun)
    size, processes = (
        f", size {job['size']}" * bool(job["size"]),
        f", {parallel.size()} processes" * (parallel.size() > 1),
    )
    log.info("Classifier: %s%s, on %s%s", job["classifier"], size, pick_device(device), processes)
    plans = {name_of(plan): plan for plan in planned_defenses(job)}
    waiting = {name: plan for name, plan in plans.items() if not parallel.on_rank_zero(run.model(name).settled)}
    for name, plan in waiting.items():
        run.permitted(plan["kind"], run.model(name))
        warn_if_slow(run.model(name), plan, lambda: _stand_in(run), store, device)
    if not parallel.on_rank_zero(run.model(VICTIM).settled):
        _add_victim(run, store, device)
    for name, plan in waiting.items():
        _add_stage(run, store, name, plan, device)
    return parallel.on_rank_zero(lambda: clean_report(run))


def _stand_in(run: Run) -> torch.nn.Module:
    """The victim as it is before any training."""
    given = run.job["weights"]
    return victims.Architecture.of(run).trainable(list(map(Path, given["files"])) if given else []).model


def _add_stage(run: Run, store: Store, name: str, plan: Plan, device: str) -> None:
    if issubclass(kind := defenses.find(plan["kind"]), Defense):
        add_defense(run, store, name, kind, cast(DefensePlan, plan), device)
    else:
        add_retrained(run, store, name, kind, cast(NetworkPlan, plan), device)
    parallel.on_rank_zero(lambda: warn_of_lost_classes(run, store, name, device))


def _add_victim(run: Run, store: Store, device: str) -> None:
    job, folder, victim = run.job, run.model(VICTIM), run.job["victim"]
    architecture = victims.Architecture.of(run)  # refuses code that is not allowed, before anything is written
    plan: NetworkPlan = {"kind": job["classifier"], "parent": None, "seed": job["seed"], "settings": {**victim}}
    notes: dict[str, Json] = {
        "streams": victim.get("streams"),
        "expects": victim.get("expects"),
        "steps": list(store.description.steps),
        **({"pyskl": cast(Json, victim["pyskl"])} if "pyskl" in victim else {}),
    }
    try:
        with claim(folder, plan) as record:
            if record is None:
                return
            fitted = fit_victim(run, architecture, store, folder.checkpoint, device)
            store_model(folder, record, fitted, store, job["batch_size"], notes)
    except Diverged:
        parallel.on_rank_zero(lambda: _remove_if_empty(run))
        raise
    parallel.on_rank_zero(lambda: check_victim(run, store, fitted.model))


def _remove_if_empty(run: Run) -> None:
    if [entry.name for entry in run.path.iterdir()] == ["run.json"]:
        shutil.rmtree(run.path)
