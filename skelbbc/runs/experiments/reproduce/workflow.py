"""Running a published table's recipe, or listing its jobs."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypedDict, final

from skelbbc.attacks.engine.attack import BATCH_SIZE
from skelbbc.core import parallel, plugins
from skelbbc.core.errors import UsageError, choose
from skelbbc.core.examples import check_counts
from skelbbc.core.progress import log
from skelbbc.core.threats import Threat
from skelbbc.defenses.bbc.settings import RECIPES as BBC_RECIPES
from skelbbc.evaluation import SUITES
from skelbbc.runs import attack_spec
from skelbbc.runs.documents import out_folder, write_document
from skelbbc.runs.experiments import spec
from skelbbc.runs.experiments.dry_run import flags, set_flags
from skelbbc.runs.experiments.jobs import Evaluator, Fitter, make_run, model_lock, without_seed
from skelbbc.runs.experiments.reproduce import recipes
from skelbbc.runs.experiments.reproduce.columns import Column, blank, column
from skelbbc.runs.experiments.reproduce.metrics import measure
from skelbbc.runs.experiments.reproduce.plan import Block, blocks
from skelbbc.runs.experiments.reproduce.published import DATASETS, slug
from skelbbc.runs.experiments.reproduce.recipes import Recipe, Row
from skelbbc.runs.experiments.reproduce.table import Result, tabulate
from skelbbc.runs.experiments.results import DivergedModel
from skelbbc.runs.experiments.spec import RunSpec, listed
from skelbbc.runs.options import JobOptions, pick_device
from skelbbc.runs.run import ROOT, VICTIM, Run
from skelbbc.training.divergence import Diverged
from skelbbc.viz.documents import ReproductionDocument
from skelbbc.viz.tables import reproduction


class ListedRecipe(TypedDict):
    name: str
    title: str
    source: str
    data: list[str]
    rows: list[str]
    columns: list[str]


@final
class RecipeList(TypedDict):
    """What `skelbbc reproduce --json` prints."""

    recipes: list[ListedRecipe]


class Omission(TypedDict):
    """A row or column that cannot be run."""

    data: str
    network: str
    name: str
    cause: str


@final
class ReproductionCommands(TypedDict):
    """What `skelbbc reproduce TABLE --dry-run --json` prints."""

    recipe: str
    title: str
    source: str
    commands: list[str]
    not_run: list[Omission]


@dataclass(frozen=True)
class _Part:
    """One dataset and backbone, with all that is to be done on it."""

    block: Block
    rows: list[Row]
    columns: list[Column]
    settings: dict[str, object]
    threat: Threat | None = None

    @property
    def runnable(self) -> list[Row]:
        return [row for row in self.rows if not (row.not_run or self.block.not_run)]


@plugins.one_command()
def reproduce(
    table: str | None = None,
    *,
    runs: Sequence[Run | str | Path] = (),
    data: Sequence[str | Path] = (),
    classifiers: Sequence[str] = (),
    rows: Sequence[str] = (),
    columns: Sequence[str] = (),
    beside: str | None = None,
    bbc_recipes: Sequence[str] = ("authors",),
    size: str | None = None,
    seeds: str | int | Sequence[int] | None = None,
    settings: Mapping[str, object] | None = None,
    suite: str = "standard",
    eps: str | None = None,
    steps: int | None = None,
    on: str = "test",
    limit: int | None = None,
    out: str | Path | None = None,
    dry_run: bool = False,
    allow_code: bool = False,
    batch_size: int = BATCH_SIZE,
    device: str = "auto",
) -> ReproductionDocument | ReproductionCommands | RecipeList:
    """Train and attack what a published table needs, and write our results beside it, as `skelbbc reproduce` does.

    Whatever the runs already hold is reused, so the same call resumes an interrupted one.

    Args:
        table: Its name, such as `"motion"`, or its number in the BBC paper, such as `"VI"`. None lists the tables.
        runs: Existing runs, whose victims and defences are taken up in place of new ones.
        data: Some of the table's datasets, or others of the same kind. By default all of the table's.
        classifiers: Some of its backbones, or others. By default all of the table's.
        rows: Only these, such as `"victim"` and `"bbc"`.
        columns: Only these, such as `"smart"`.
        beside: The published dataset whose results stand beside other data. By default the table's first.
        bbc_recipes: `"authors"`, `"paper"` or both. Each gives a row wherever the table has BBC.
        size: Of new victims: `"full"`, `"small"` or `"tiny"`. By default full on the published data.
        seeds: A count (3 is the seeds 0, 1 and 2) or a list. By default 0, or the seed of an existing run.
        settings: For new victims, and for every defence that has a setting of that name. They override the recipe's.
        suite: The attacks of our worst case, which is the last column: `"quick"`, `"standard"` or `"thorough"`.
        eps: Its L∞ budget, such as `"5mm"`. By default 10 mm, or 8/255 for images.
        steps: The most steps, or queries, that a published attack may take.
        on: The split to attack, `"test"` or `"val"`.
        limit: Attack a class-balanced subset of this many examples.
        out: The folder for the tables and new runs. By default `./runs`.
        dry_run: List the jobs, but train nothing. It needs no data.
        allow_code: Whether the Python files that the runs name may be imported.
        batch_size: The examples in each pass of the attacks.
        device: `"cpu"`, `"cuda"` or `"cuda:N"`. By default a GPU if there is one.

    Returns:
        The document that `--json` prints. `tables` has one for each dataset and backbone, in whose rows `ours` and
        `published` give the two results by column, and `files` has the paths of what was written. A dry run gives
        `commands`, which can run in any order or at once, and `not_run`. Without a `table` there is only `recipes`.

    Example:
        >>> plan = skelbbc.runs.reproduce("basar", data=["ntu60"], classifiers=["sgn"], dry_run=True)
        >>> print(plan["source"], *plan["commands"], sep="\\n")
        Wang and Diao, Table VII
        skelbbc reproduce basar --data ntu60 --classifier sgn --row victim
        skelbbc reproduce basar --data ntu60 --classifier sgn --row bbc
    """
    if table is None:
        return {"recipes": [_listing(recipe) for recipe in recipes.RECIPES.values()]}
    recipe, changes = recipes.find(table), dict(settings or {})
    plan = replace(choose("suite", suite, SUITES), published=False, stress=False, details=False)
    root, chosen = out_folder(out, ROOT), None if seeds is None else spec.parse_seeds(seeds)
    bbc = [choose("recipe", name, {each: each for each in BBC_RECIPES}) for name in listed(bbc_recipes)]
    bbc, rows, columns = list(dict.fromkeys(bbc or ["authors"])), _slugs(rows), _slugs(columns)
    if runs and not data and (classifiers or size):
        raise UsageError("--classifier and --size are for new runs, so beside --run they need --data.")
    check_counts(steps=steps, limit=limit, batch_size=batch_size)
    spec.check_victims(listed(classifiers), size, changes)
    _check_names(recipe, rows, columns, changes)
    opened = list(spec.open_runs(listed(runs), allow_code).values())

    with parallel.joined(pick_device("cpu" if dry_run else device)):
        planned = blocks(recipe, listed(data), listed(classifiers), opened, beside, dry_run)
        parts = [_part(recipe, block, rows, columns, bbc, changes, eps, steps) for block in planned]
        if not (parts := [part for part in parts if part.rows]):
            raise UsageError(f"{recipe.source} has no row {rows[0]} for this data and backbone.")
        if dry_run:
            values = {
                "beside": beside,
                "suite": suite,
                "eps": eps,
                "steps": steps,
                "on": on,
                "limit": limit,
                "out": out,
            }
            words = [word for name in columns for word in ("--column", name)] + set_flags(changes)
            words += flags(values | {"batch-size": batch_size, "device": device}) + ["--allow-code"] * allow_code
            return ReproductionCommands(
                recipe=recipe.name,
                title=recipe.title,
                source=recipe.source,
                commands=[line for part in parts for line in _commands(recipe, part, size, chosen, words)],
                not_run=[each for part in parts for each in _left_out(part)],
            )

        options, tables = JobOptions(on=on, batch_size=batch_size, device=device), []
        for part in parts:
            measured: list[tuple[Row, list[Result]]] = [(row, []) for row in part.rows]
            for run_spec, run in _run_specs(part, root, size, chosen) if part.runnable else ():
                run = run or make_run(run_spec, allow_code, device)
                fitter, store = Fitter(run, run_spec.seed, part.settings, device), run.shared_data()
                evaluator = Evaluator(run, store, attack_spec.pick_examples(run, store, on, limit), plan, options)
                for row, results in measured:
                    results += [] if row.not_run else [_result(fitter, evaluator, part, row)]
            tables.append(tabulate(part.block, part.columns, measured, part.threat))
        failed = [row["name"] for each in tables for row in each["rows"] if row["diverged"]]
        document = ReproductionDocument(
            recipe=recipe.name,
            title=recipe.title,
            source=recipe.source,
            suite=suite,
            split=on,
            notes=list(recipe.notes),
            settings={key: str(value) for key, value in changes.items()},
            steps=steps,
            tables=tables,
            diverged=list(dict.fromkeys(failed)),
        )
        if not any(each["runs"] for each in tables):
            document["files"] = {}  # an earlier table is worth more than this one
            return document
        stem = root / f"reproduction-{recipe.name}"
        return parallel.on_rank_zero(
            lambda: write_document(stem.with_suffix(".json"), document, reproduction.write(stem, document))
        )


def _slugs(names: Sequence[str]) -> list[str]:
    return [slug(name) for word in listed(names) for name in word.split(",") if name]


def _contents(recipe: Recipe) -> tuple[list[Row], list[str]]:
    """Every row and column that it has anywhere."""
    places = [(data, network) for data, networks in recipe.figures.items() for network in networks]
    rows = {row.name: row for place in places for row in recipe.rows(*place, ["paper"])}
    return list(rows.values()), list(dict.fromkeys(slug(each) for place in places for each in recipe.columns(*place)))


def _listing(recipe: Recipe) -> ListedRecipe:
    rows, columns = _contents(recipe)
    return {
        "name": recipe.name,
        "title": recipe.title,
        "source": recipe.source,
        "data": [DATASETS[title].name for title in recipe.figures],
        "rows": [row.name for row in rows],
        "columns": columns,
    }


def _check_names(recipe: Recipe, rows: list[str], columns: list[str], changes: Mapping[str, object]) -> None:
    """Against the whole table, so that the job of one row takes the same flags as all."""
    known, names = _contents(recipe)
    for name in rows:
        choose("row", name, {row.name: row for row in known})
    for name in columns:
        choose("column", name, dict.fromkeys(names))
    spec.check_defenses([defense for row in known for defense in row.stages], changes, set(), trains=True)


def _part(
    recipe: Recipe,
    block: Block,
    rows: list[str],
    columns: list[str],
    bbc: list[str],
    changes: Mapping[str, object],
    eps: str | None,
    steps: int | None,
) -> _Part:
    """Refuses a bad value before any work is done."""
    kept = [row for row in recipe.rows(block.data, block.network, bbc) if not rows or row.name in rows]
    titles = [
        each for each in recipe.columns(block.data, block.network) if not columns or slug(each) in ("clean", *columns)
    ]
    settings = recipe.settings_on(block.data, block.source.kind) | dict(changes)
    if (store := block.source.store) is None:
        return _Part(block, kept, list(map(blank, titles)), settings)
    spec.check_values([defense for row in kept for defense in row.stages], settings, store.domain)
    threat = store.domain.threat("linf", eps or (recipe.eps if block.source.kind == "image" else None))
    if not threat.eps:
        raise UsageError("An evaluation needs a budget above 0.")
    built = [column(title, store.domain, len(store.description.classes), block.data, steps) for title in titles]
    return _Part(block, kept, built, settings, threat)


def _run_specs(part: _Part, root: Path, size: str | None, seeds: list[int] | None) -> list[tuple[RunSpec, Run | None]]:
    """New runs are those that `compare` would make. On the published data they have the published size."""
    block = part.block
    if block.runs:
        return [(run_spec, run) for run in block.runs for run_spec in spec.stored_run_specs([run], seeds)]
    assert block.source.store is not None
    stores, size = {block.source.given: block.source.store}, size or ("full" if block.is_its_data else None)
    return [
        (run_spec, None)
        for run_spec in spec.new_run_specs(root, stores, [block.classifier], size, seeds or [0], part.settings)
    ]


def _result(fitter: Fitter, evaluator: Evaluator, part: _Part, row: Row) -> Result:
    """Fit each of the row's stages around the one before, unless the run has it, and measure the last."""
    name = VICTIM
    try:
        for stage in row.stages:
            inner = without_seed(name)
            stacked = stage if name == VICTIM else replace(stage, name=f"{inner}+{stage.name}", around=inner)
            name = fitter.fit_by_settings(stacked)
    except Diverged as error:
        log.warning("%s", error)
        return DivergedModel(fitter.run, row.name, fitter.seed, str(error))
    (folder,) = fitter.run.models((name,))
    assert part.threat is not None  # only a part without data lacks it
    with model_lock(fitter.run.path, name):
        return measure(evaluator, row.name, folder, part.threat, part.columns)


def _commands(recipe: Recipe, part: _Part, size: str | None, seeds: list[int] | None, words: list[str]) -> list[str]:
    """One for each run, seed and row."""
    block = part.block
    new = [
        "--data",
        str(block.source.given),
        "--classifier",
        str(block.classifier),
        *(["--size", size] if size else []),
    ]
    places = [["--run", str(run.path)] for run in block.runs] or [new]
    seeded = [["--seeds", f"{seed},"] for seed in seeds or ()] or [[]]
    chosen = [["--row", row.name, *["--recipe", "paper"] * (row.bbc == "paper")] for row in part.runnable]
    return [
        shlex.join(["skelbbc", "reproduce", recipe.name, *place, *seed, *row, *words])
        for place in places
        for seed in seeded
        for row in chosen
    ]


def _left_out(part: _Part) -> list[Omission]:
    causes = [(row.title, row.not_run or part.block.not_run) for row in part.rows]
    causes += [(each.title, each.not_run) for each in part.columns]
    data, network = part.block.source.name, part.block.network
    return [{"data": data, "network": network, "name": title, "cause": cause} for title, cause in causes if cause]
