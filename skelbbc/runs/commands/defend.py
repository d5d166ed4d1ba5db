"""Adding a defence to a run: plan it, fit it, store it."""

from collections.abc import Mapping
from pathlib import Path

from skelbbc.core import parallel, plugins
from skelbbc.core.errors import UsageError
from skelbbc.core.progress import log
from skelbbc.datasets import Store
from skelbbc.defenses import Defense, Retraining
from skelbbc.runs.deployment.readiness import warn_if_unexportable
from skelbbc.runs.documents import clean_report
from skelbbc.runs.models import defenses, fitting
from skelbbc.runs.models.checks import warn_of_lost_classes
from skelbbc.runs.models.defenses import plan_defense, plan_retraining
from skelbbc.runs.models.duration import warn_if_slow
from skelbbc.runs.models.storage import claim, load_model, require_gradients, store_model
from skelbbc.runs.options import JobOptions, from_values, pick_device
from skelbbc.runs.records import CleanDocument, DefensePlan, NetworkPlan
from skelbbc.runs.run import VICTIM, Run, check_name
from skelbbc.training import TrainingSettings


@plugins.one_command()
def defend(
    kind: str = "bbc",
    *,
    run: Run | str | Path | None = None,
    name: str | None = None,
    model: str | None = None,
    recipe: str = "paper",
    settings: Mapping[str, object] | None = None,
    data: str | Path | None = None,
    seed: int = 0,
    device: str = "auto",
) -> CleanDocument:
    """Add a defence to a run: fit it around one of the run's models, or train a new model. The victim stays as it is.

    The same call resumes an interrupted job, and does nothing if the run has the defence already.

    Args:
        kind: A built-in defence such as `bbc`, `guard` or `trades`, or your own as `file.py:Class`. `A+B` puts B around
            the run's model A, which is first made with its defaults if need be.
        run: The run, or its folder. The default is the newest under `./runs`.
        name: The new model's name in the run. The default is the defence's.
        model: The model to go around. The default is the victim.
        recipe: For BBC: `paper`, or `authors` for exactly its authors' program.
        settings: The defence's settings by name, as for `--set`. In `A+B` they are B's.
        data: Where the run's dataset is now, if it has moved.
        seed: Seeds all random choices.
        device: `cpu`, `cuda`, `cuda:N`, or `auto` for a GPU if there is one.

    Returns:
        The document that `--json` prints. Its `models` has the clean accuracy of the victim and of the new model.

    Example:
        >>> made = skelbbc.runs.train("synthetic", size="tiny", defense="none", settings={"epochs": 1})
        >>> list(defend("noise", run=made["run"], settings={"sigma": "5mm"})["models"])
        ['victim', 'noise']
    """
    *earlier, last = defenses.stages(kind)
    found, settings = defenses.find(last), settings or {}
    defenses.check_names(last, found, recipe, settings)
    if earlier and model:
        raise UsageError(f"{kind} already says what {last} goes around, so it takes no --model.")
    defenses.check_place(last, found, bool(earlier) or model not in (None, VICTIM))
    name = name or defenses.default_name(kind if model in (None, VICTIM) else f"{model}+{kind}")
    if name.lower() == VICTIM:
        raise UsageError(f"A defence cannot be named '{name}'.")
    run = Run.open(run)
    check_name(name)
    last = run.trust(last)
    with parallel.joined(pick_device(device)):
        if earlier:
            model = _inner(run, "+".join(earlier), JobOptions(data=data, seed=seed, device=device))
        if issubclass(found, Defense):
            plan = plan_defense(last, recipe, settings, seed, model or VICTIM, kind=found)
            store = run.shared_data(data)
            warn_if_slow(run.model(name), plan, lambda: load_model(run, plan["parent"]), store, device)
            add_defense(run, store, name, found, plan, device, try_tracing=True)
        else:
            store = run.shared_data(data)
            require_gradients(load_model(run, device=device))  # also refuses a victim whose code has changed
            network_plan = plan_retraining(run.job, store, last, found, settings, seed, device)
            add_retrained(run, store, name, found, network_plan, device)
        parallel.on_rank_zero(lambda: warn_of_lost_classes(run, store, name, device))
        return parallel.on_rank_zero(lambda: clean_report(run, (VICTIM, name)))


def add_defense(
    run: Run, store: Store, name: str, kind: type[Defense], plan: DefensePlan, device: str, try_tracing: bool = False
) -> None:
    """Fit and store a planned defence, unless the run has it. It first says if the defence could not be exported."""
    folder, defense = run.model(name), fitting.unfitted_defense(run, store, name, kind, plan, device)
    with claim(folder, plan, rejects=fitting.needs_threshold(run, kind, plan["parent"])) as record:
        if record is not None:
            warn_if_unexportable(run, name, defense, store.batch([0]) if try_tracing else None)
            fitted = fitting.fit_defense(defense, store, plan, folder.checkpoint, device)
            store_model(folder, record, fitted, store, fitting.batch_size_of(run, plan))


def add_retrained(run: Run, store: Store, name: str, kind: type[Retraining], plan: NetworkPlan, device: str) -> None:
    """Train and store a planned model, unless the run has it."""
    folder, method = run.model(name), defenses.build_method(kind, store.domain, plan["settings"])
    batch_size = from_values(TrainingSettings, plan["settings"]["training"]).batch_size
    with claim(folder, plan, rejects=kind.rejects) as record:
        if record is not None:
            fitted = fitting.retrain(run, method, store, plan, folder.checkpoint, device)
            store_model(folder, record, fitted, store, batch_size)


def _inner(run: Run, text: str, options: JobOptions) -> str:
    """The name of the model A in `A+B`. It is made if the run lacks it."""
    for stage in defenses.stages(text):
        run.trust(stage)
    name = text if not plugins.is_custom(text) and run.model(text).record_file.exists() else defenses.default_name(text)
    if not parallel.on_rank_zero(lambda: run.model(name).finished):
        log.info("The run has no %s yet, so that comes first.", name)
        defend(text, run=run, data=options.data, seed=options.seed, device=options.device)
    return name
