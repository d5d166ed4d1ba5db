"""Training and evaluating a list of defences, on several runs, into one table."""

import json
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import filelock

from skelbbc.attacks.engine import BATCH_SIZE
from skelbbc.core import parallel
from skelbbc.core.errors import UsageError, choose
from skelbbc.core.files import atomic, digest
from skelbbc.core.models import FastPath, fast_path_settings
from skelbbc.core.progress import log
from skelbbc.evaluation import SUITES
from skelbbc.evaluation.comparison import inference_cost
from skelbbc.runs import choosing, kinds, lineup
from skelbbc.runs.defending import defend
from skelbbc.runs.evaluating import evaluate_model
from skelbbc.runs.folder import ROOT, VICTIM, Run
from skelbbc.runs.lineup import Entry, Site
from skelbbc.runs.models import load_model, pick_device
from skelbbc.runs.tabulating import Cell, tabulate
from skelbbc.runs.training import train
from skelbbc.training.divergence import Diverged
from skelbbc.viz import comparison

_SEEDED = re.compile(r"\.seed\d+$")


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
    eps: str | None = None,
    norm: str = "linf",
    on: str = "test",
    limit: int | None = None,
    out: str | Path | None = None,
    dry_run: bool = False,
    allow_code: bool = False,
    batch_size: int = BATCH_SIZE,
    device: str = "auto",
) -> dict[str, Any]:
    """Fit what is missing, evaluate it, and write the table. The same call resumes. The arguments are the command's."""
    plan, entries, common = (
        choose("suite", suite, SUITES),
        lineup.parse_entries(_listed(defenses)),
        dict(settings or {}),
    )
    plan = replace(plan, published=published, protocol=plan.protocol if plan.published else ("smart",))
    if (classifiers or size) and not data:
        raise UsageError("--classifier and --size are for new runs, so they need --data.")
    if out is not None and any(path.is_file() for path in (Path(out), *Path(out).parents)):
        raise UsageError(f"{out}: --out must be a folder.")
    chosen, root = None if seeds is None else lineup.parse_seeds(seeds), ROOT if out is None else Path(out).expanduser()
    given = [Run.open(run) for run in _listed(runs) or [None] * (not data)]
    opened = {run.path: run if run in runs else Run(run.path, allow_code=allow_code) for run in given}
    sites = lineup.stored_sites(list(opened.values()), chosen)
    sites += lineup.new_sites(root, _listed(data), _listed(classifiers) or ["stgcn"], size, chosen or [0], common)
    held = {_SEEDED.sub("", model.name) for run in opened.values() for model in run.all_models() if model.finished}
    entries = entries if defenses or not data else lineup.parse_entries(["bbc"])
    lineup.check_entries(entries, common, held, bool(data))
    choose(
        "row to compare against", against, dict.fromkeys([VICTIM, *([e.name for e in entries] if entries else held)])
    )
    if dry_run:
        flags = {"suite": suite, "eps": eps, "norm": norm, "on": on, "limit": limit, "out": out}
        words = _flags(flags | {"batch-size": batch_size, "device": device}) + ["--allow-code"] * allow_code
        words += ["--no-published"] * (not published)
        rows = entries if defenses or data else [Entry(name, name) for name in sorted(held - {VICTIM})]
        return {"commands": lineup.commands(sites, rows, common, words)}

    threat = {key: value for key, value in {"eps": eps, "norm": norm}.items() if value not in (None, "linf")}
    cells: list[Cell] = []
    with parallel.joined(pick_device(device)):
        for site in sites:
            run = opened.get(site.path) or _made(site, allow_code, device)
            fitter = _Fitter(run, run.job["seed"] if site.seed is None else site.seed, threat | common, device)
            store = run.shared_data()
            examples, ball = choosing.pick_examples(run, store, on, limit), store.domain.threat(norm, eps)
            rows = entries if defenses or data else fitter.held(site.seed is None)
            for entry in rows:
                fitter.check(entry)
            for entry in [Entry(VICTIM, VICTIM), *rows]:
                cell = Cell(run, _SEEDED.sub("", entry.name), fitter.seed)
                try:
                    folder = run.model(fitter.fitted(entry))
                except Diverged as error:
                    log.warning("%s", error)
                    cells.append(replace(cell, diverged=str(error)))
                    continue
                with _turn(run.path, folder.name):
                    how: Any = {"on": on, "force": False, "seed": 0, "batch_size": batch_size, "device": device}
                    found = evaluate_model(run, folder, store, examples, ball, plan, **how)
                victim = load_model(run, VICTIM, device)
                model = victim if folder.name == VICTIM else load_model(run, folder.name, device)
                cost = inference_cost(model, victim, next(examples.batches(batch_size)))
                cells.append(
                    replace(cell, folder=folder, accuracy=found.accuracy, figures=found.figures | {"cost": cost})
                )
        document = {"suite": suite, "split": on, "against": against} | tabulate(cells, against, norm, eps)
        target = sites[0].path if out is None and not data and len(opened) == 1 else root
        return parallel.lead(lambda: _write(target, document))


def _listed(values: Any) -> list[Any]:
    return [values] if isinstance(values, str | Path | Run) else list(values)


def _flags(values: Mapping[str, Any]) -> list[Any]:
    """Those that differ from the defaults."""
    usual, path = (None, "linf", "test", "standard", "auto"), fast_path_settings()
    given = {
        key: value for key, value in values.items() if value not in usual and (key, value) != ("batch-size", BATCH_SIZE)
    }
    switches = {"enabled": "--no-fast", "compile": "--no-compile", "bfloat16": "--bfloat16"}
    changed = [flag for name, flag in switches.items() if getattr(path, name) != getattr(FastPath(), name)]
    return [word for key, value in given.items() for word in (f"--{key}", value)] + changed


@contextmanager
def _turn(run: Path, name: str) -> Iterator[None]:
    """Wait for any other comparison that is at work on this model."""
    run.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(run / f".compare-{digest(name)}.lock")
    with nullcontext() if parallel.rank() else _announced(lock, run / name):
        yield


def _announced(lock: filelock.BaseFileLock, model: Path) -> Any:
    try:
        return lock.acquire(timeout=0)
    except filelock.Timeout:
        log.info("%s: waiting for another comparison.", model)
        return lock.acquire()


def _made(site: Site, allow_code: bool, device: str) -> Run:
    assert site.job is not None and site.seed is not None
    job = dict(site.job)
    try:
        with _turn(site.path, VICTIM):
            train(job.pop("data"), **job, defense="none", run=site.path, seed=site.seed, device=device)
    finally:
        if not parallel.rank() and not any(site.path.glob("[!.]*")):
            shutil.rmtree(site.path, ignore_errors=True)
    return Run(site.path, classifier=job["classifier"], allow_code=allow_code)


class _Fitter:
    """Makes the models of one run and seed. Those of a seed other than the run's have it in their names."""

    def __init__(self, run: Run, seed: int, common: Mapping[str, Any], device: str) -> None:
        self.run, self.seed, self.common, self.device = run, seed, common, device
        self.suffix = f".seed{seed}" * (seed != run.job["seed"])

    def held(self, every_seed: bool) -> list[Entry]:
        names = [model.name for model in self.run.models() if model.name != VICTIM]
        if not every_seed:
            names = [_SEEDED.sub("", name) for name in names if _SEEDED.sub("", name) + self.suffix == name]
        return [Entry(name, name) for name in names]

    def check(self, entry: Entry) -> None:
        """Refuse a name or a value now, and not once the rows above it are trained."""
        self.run.model(entry.name + self.suffix)
        if kinds.exists(last := kinds.stages(entry.text)[-1]):
            settings = entry.settings(self.common)
            kinds.check_values(last, self.run.problem.domain, settings.pop("recipe", "paper"), settings)

    def fitted(self, entry: Entry, inner: bool = False) -> str:
        """A model that is only named, and that the run holds, is taken as it is."""
        if entry.text == VICTIM:
            return VICTIM
        run, name, stages = self.run, entry.name + self.suffix, kinds.stages(entry.text)
        for stage in stages:
            run.trust(stage)
        with _turn(run.path, name):
            held = parallel.lead(lambda: run.model(name).finished)
            if held and not entry.own and (inner or not kinds.exists(stages[-1]) or not entry.settings(self._asked)):
                return name
            if not kinds.exists(stages[-1]):
                raise UsageError(f"{run.path}: has no model '{name}'. Name a defence, or leave this run out.")
            around = "+".join(stages[:-1])
            parent = self.fitted(lineup.parse_entries([around])[0], True) if around not in ("", VICTIM) else None
            settings = entry.settings(self.common)
            how: Any = {"recipe": settings.pop("recipe", "paper"), "seed": self.seed, "device": self.device}
            defend(stages[-1], run=run, name=name, model=parent, settings=settings, **how)
        return name

    @property
    def _asked(self) -> dict[str, Any]:
        return {key: value for key, value in self.common.items() if key not in ("eps", "norm")}


def _write(folder: Path, document: dict[str, Any]) -> dict[str, Any]:
    files = comparison.write(folder, document) | {"json": folder / "comparison.json"}
    document = json.loads(json.dumps(document | {"files": {kind: str(path) for kind, path in files.items()}}))
    with atomic(files["json"]) as partial:
        partial.write_text(json.dumps(document, indent=2) + "\n", encoding="utf-8")
    return document
