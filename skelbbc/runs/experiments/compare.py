"""Training and evaluating a list of defences, on several runs, into one table."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from skelbbc.attacks.engine.attack import BATCH_SIZE
from skelbbc.core import parallel, plugins
from skelbbc.core.domain import Domain
from skelbbc.core.errors import UsageError, choose
from skelbbc.core.examples import check_counts
from skelbbc.core.progress import log
from skelbbc.core.threats import Threat
from skelbbc.datasets.store.reader import SPLITS
from skelbbc.evaluation import SUITES
from skelbbc.evaluation.comparison import inference_cost
from skelbbc.evaluation.suites import CustomAttack
from skelbbc.runs import attack_spec
from skelbbc.runs.commands.evaluate import custom_attack
from skelbbc.runs.documents import out_folder, write_document
from skelbbc.runs.experiments import spec
from skelbbc.runs.experiments.controls import Stored, with_untrained_heads
from skelbbc.runs.experiments.dry_run import ComparisonCommands, compare_commands, flags
from skelbbc.runs.experiments.jobs import Evaluator, Fitter, make_run, model_lock, without_seed
from skelbbc.runs.experiments.results import DivergedModel
from skelbbc.runs.experiments.spec import DefenseSpec, RunSpec, listed
from skelbbc.runs.experiments.summary import ComparedModel, tabulate
from skelbbc.runs.models.storage import load_model
from skelbbc.runs.options import JobOptions, pick_device
from skelbbc.runs.run import ROOT, VICTIM, Run, shared_store
from skelbbc.training.divergence import Diverged
from skelbbc.viz.documents import ComparisonDocument
from skelbbc.viz.tables import comparison


@plugins.one_command()
def compare(
    defenses: Sequence[str] = (),
    *,
    runs: Sequence[Run | str | Path] = (),
    data: Sequence[str | Path] = (),
    classifiers: Sequence[str] = (),
    size: str | None = None,
    seeds: str | int | Sequence[int] | None = None,
    settings: Mapping[str, object] | None = None,
    against: str = VICTIM,
    suite: str = "standard",
    published: bool = True,
    attacks: Sequence[str] = (),
    eps: str | None = None,
    norm: str = "linf",
    on: str = "test",
    limit: int | None = None,
    out: str | Path | None = None,
    dry_run: bool = False,
    allow_code: bool = False,
    batch_size: int = BATCH_SIZE,
    device: str = "auto",
) -> ComparisonDocument | ComparisonCommands:
    """Train and evaluate several defences, and write one table of them, as `skelbbc compare` does.

    Whatever the runs already hold is reused, so the same call resumes an interrupted one.

    Args:
        defenses: The rows. Each is a defence (`"trades"`, `"bbc,heads=1"`, `"file.py:Class"`), a model of the runs, or
            one of the groups `all`, `baselines`, `post-train` and `ablations`. By default, the models that the runs
            hold, or BBC if there is `data`. A guard brings its control along, and BBC its untrained heads.
        runs: Existing runs. By default the newest, unless there is `data`.
        data: Datasets to make new runs on, one for each backbone and seed.
        classifiers: The backbones of the new runs.
        size: Their size: `"full"`, `"small"` or `"tiny"`.
        seeds: A count (3 is the seeds 0, 1 and 2) or a list. By default 0, or the seed of an existing run.
        settings: For new victims, and for every defence that has a setting of that name.
        against: The row that the others are tested against.
        suite: The attacks of the worst case: `"quick"`, `"standard"`, `"thorough"` or `"paper"`.
        published: Whether to run the attacks of the published protocol too.
        attacks: Further attacks, built in or `file.py:Class`. Each gets a column.
        eps: The budget to train and evaluate at, such as `"5mm"`. By default 10 mm, or 8/255 for images.
        norm: Its norm: `"linf"`, `"l2"`, `"l1"` or `"l0"`.
        on: The split to evaluate on, `"test"` or `"val"`.
        limit: Evaluate on a class-balanced subset of this many examples.
        out: The folder for the tables and new runs. By default the run if there is only one, else `./runs`.
        dry_run: Check the request and list its jobs, but train nothing.
        allow_code: Whether the Python files that the runs name may be imported.
        batch_size: The examples in each pass of the evaluation.
        device: `"cpu"`, `"cuda"` or `"cuda:N"`. By default a GPU if there is one.

    Returns:
        The document that `--json` prints. `tables` has one for each dataset and backbone, `diverged` names the rows
        whose training failed, and `files` has the paths of what was written. A dry run gives only `commands`, which
        can run in any order, or at once.

    Example:
        >>> plan = skelbbc.runs.compare(["bbc", "trades,beta=3"], data=["synthetic"], eps="5mm", dry_run=True)
        >>> print(*plan["commands"], sep="\\n")
        skelbbc compare bbc --data synthetic --classifier stgcn --seeds 0, --eps 5mm
        skelbbc compare trades,beta=3 --data synthetic --classifier stgcn --seeds 0, --eps 5mm
    """
    plan, common = choose("suite", suite, SUITES), dict(settings or {})
    plan = replace(plan, published=published, brief=not plan.published, stress=False, details=False)
    check_counts(limit=limit, batch_size=batch_size)
    choose("split", on, SPLITS)
    attacks = list(dict.fromkeys(listed(attacks)))
    if (classifiers or size) and not data:
        raise UsageError("--classifier and --size are for new runs, so they need --data.")
    root, chosen = out_folder(out, ROOT), None if seeds is None else spec.parse_seeds(seeds)
    opened = spec.open_runs(listed(runs) or ([] if data else [None]), allow_code)
    run_specs = spec.stored_run_specs(list(opened.values()), chosen)
    spec.check_victims(listed(classifiers), size, common)

    defense_specs = spec.parse_defenses(listed(defenses) or ["bbc"]) if defenses or data else None
    names = {model.name for run in opened.values() for model in run.all_models() if model.finished}
    held = names | set(map(without_seed, names))
    spec.check_defenses(defense_specs or [], common, held, bool(data))
    fitters = [Fitter(opened[each.path], each.seed, common, device) for each in run_specs]
    lookups: list[Stored] = [fitter.record for fitter in fitters] or [lambda _: None]
    named = (row.name for stored in lookups for row in with_untrained_heads(defense_specs or [], common, stored))
    choose("row to compare against", against, dict.fromkeys([VICTIM, *(held if defense_specs is None else named)]))
    budget = {key: value for key, value in {"eps": eps, "norm": norm}.items() if value not in (None, "linf")}

    def rows_of(run_spec: RunSpec, run: Run) -> tuple[Fitter, list[DefenseSpec]]:
        fitter = Fitter(run, run_spec.seed, budget | common, device)
        if defense_specs is None:
            rows = fitter.stored_defenses()
        else:
            rows = with_untrained_heads(defense_specs, common, fitter.record)
        for defense in rows:
            fitter.check(defense)
        return fitter, rows

    with parallel.joined(pick_device("cpu" if dry_run else device)):
        problems = [(run.problem.domain, len(run.problem.classes)) for run in opened.values()]
        stores = {source: shared_store(source) for source in listed(data)}
        run_specs += spec.new_run_specs(root, stores, listed(classifiers), size, chosen or [0], common)
        problems += [(store.domain, len(store.description.classes)) for store in stores.values()]
        for domain, classes in problems:
            _check_attacks(attacks, domain, classes, domain.threat(norm, eps))
            spec.check_values(defense_specs or [], budget | common, domain)
        checked = [[] if each.job else rows_of(each, opened[each.path])[1] for each in run_specs]
        if dry_run:  # the command for a row of BBC brings its untrained heads along
            work = zip(run_specs, checked if defense_specs is None else [defense_specs] * len(checked), strict=True)
            values = {"suite": suite, "eps": eps, "norm": norm, "on": on, "limit": limit, "out": out}
            words = flags(values | {"batch-size": batch_size, "device": device})
            words += ["--allow-code"] * allow_code + ["--no-published"] * (not published)
            words += [word for name in attacks for word in ("--attack", name)]
            return {"commands": [line for each, rows in work for line in compare_commands(each, rows, common, words)]}

        options = JobOptions(on=on, batch_size=batch_size, device=device)
        results: list[ComparedModel | DivergedModel] = []
        for run_spec in run_specs:
            run = make_run(run_spec, allow_code, device) if run_spec.job else opened[run_spec.path]
            (fitter, rows), store = rows_of(run_spec, run), run.shared_data()
            examples, threat = attack_spec.pick_examples(run, store, on, limit), store.domain.threat(norm, eps)
            added = [custom_attack(name, run, store) for name in attacks]
            evaluator = Evaluator(run, store, examples, plan, options, added)
            results += [_result(fitter, each, evaluator, threat) for each in (DefenseSpec(VICTIM, VICTIM), *rows)]
        tables = tabulate(results, against, norm, eps)
        failed = [row["name"] for table in tables for row in table["rows"] if row["diverged"]]
        document = ComparisonDocument(
            suite=suite, split=on, against=against, tables=tables, diverged=list(dict.fromkeys(failed))
        )
        target = run_specs[0].path if out is None and not data and len(opened) == 1 else root
        return parallel.on_rank_zero(
            lambda: write_document(target / "comparison.json", document, comparison.write(target, document))
        )


def _check_attacks(names: Sequence[str], domain: Domain, classes: int, threat: Threat) -> None:
    """Refuse an attack that does not suit the data or the threat now, and not once the victim is trained."""
    for name in names:
        attack = attack_spec.build_attack(name, domain, "default", {})
        with plugins.guarded(name):
            attack.check(attack.goal, classes)
            CustomAttack(attack).within(threat)


def _result(
    fitter: Fitter, defense: DefenseSpec, evaluator: Evaluator, threat: Threat
) -> ComparedModel | DivergedModel:
    """Fit the defence if the run lacks it, evaluate it, and time it."""
    run, name, options = fitter.run, without_seed(defense.name), evaluator.options
    try:
        folder = run.model(fitter.fit(defense))
    except Diverged as error:
        log.warning("%s", error)
        return DivergedModel(run, name, fitter.seed, str(error))
    with model_lock(run.path, folder.name):
        found = evaluator.evaluate(folder, threat)
    victim = load_model(run, VICTIM, options.device)
    model = victim if folder.name == VICTIM else load_model(run, folder.name, options.device)
    cost = inference_cost(model, victim, next(evaluator.examples.batches(options.batch_size)))
    return ComparedModel(run, name, folder, found.metrics, found.accuracy, cost)
