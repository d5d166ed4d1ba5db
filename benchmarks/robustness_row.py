"""Training and measuring one row of the robustness benchmark."""

import json
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import records
import torch
from records import Basar, Row, UnderBudget

from skelbbc import runs
from skelbbc.attacks.engine.attack import BATCH_SIZE
from skelbbc.core.errors import DataError
from skelbbc.core.examples import Examples
from skelbbc.core.files import digest
from skelbbc.datasets import Store, open_data
from skelbbc.evaluation import SUITES, Suite, evaluate
from skelbbc.evaluation.comparison import inference_cost
from skelbbc.evaluation.evaluated_model import EvaluatedModel
from skelbbc.runs.experiments import spec
from skelbbc.runs.experiments.jobs import Fitter, make_run, model_lock
from skelbbc.runs.results import storage_of
from skelbbc.runs.run import VICTIM, ModelFolder, Run

BUDGETS = "10mm", "20mm"  # rising, so that a clip which is broken at one needs no attack at the next
NO_DEFENSE = "none"


@dataclass(frozen=True)
class Protocol:
    """What all rows of one dataset share, so that they can be compared."""

    data: str
    frames: int
    size: str
    limit: int | None = None  # a class-balanced subset of the test split
    victim: Mapping[str, str] = field(default_factory=dict)  # its settings
    defenses: Mapping[str, Mapping[str, str]] = field(default_factory=dict)  # theirs
    suite: Suite = field(default=replace(SUITES["standard"], details=False, stress=False))  # the worst case alone
    basar_clips: int = 24
    basar_queries: int = 1000

    def open(self) -> Store:
        store = open_data(self.data)
        if store.shape[1] != self.frames:
            raise DataError(
                f"{store.path}: has clips of {store.shape[1]} frames, and the benchmark takes {self.frames}. "
                f"Prepare {self.data} again with --frames {self.frames}."
            )
        return store

    def test_clips(self, store: Store) -> Examples:
        return store.split("test").limit(self.limit)

    def clips_and_groups(self) -> tuple[str, list[int]]:
        """The digest of the test clips' ids, and for each clip a number for its person and action."""
        examples = self.test_clips(store := self.open())
        subjects = dict(zip(store.ids.tolist(), store.subjects.tolist(), strict=True))
        ids, labels = examples.ids.tolist(), examples.labels.tolist()
        keys = [f"{subjects[name]} {label}" for name, label in zip(ids, labels, strict=True)]
        return digest(ids), np.unique(keys, return_inverse=True)[1].tolist()


@dataclass(frozen=True)
class Job:
    protocol: Protocol
    classifier: str
    defense: str  # one row, as `skelbbc compare` takes it
    seed: int

    @property
    def defense_spec(self) -> spec.DefenseSpec:
        if self.defense == NO_DEFENSE:
            return spec.DefenseSpec(VICTIM, VICTIM)
        given = spec.parse_defenses([self.defense])[0]
        return replace(given, own={**self.protocol.defenses.get(given.text, {}), **given.own})

    @property
    def defense_name(self) -> str:
        return NO_DEFENSE if self.defense == NO_DEFENSE else self.defense_spec.name

    @property
    def name(self) -> str:
        return records.name(self.protocol.data, self.classifier, self.defense_name, self.seed)


def measure(job: Job, root: Path, device: torch.device) -> Row:
    """Whatever the runs under `root` hold already is reused."""
    protocol, store, origin = job.protocol, job.protocol.open(), records.provenance(device)
    run, name = _train(job, store, root, device)
    examples = protocol.test_clips(store)
    model, victim = (runs.load_model(run, each, str(device)) for each in (name, VICTIM))
    clean = EvaluatedModel(model, examples, 0, BATCH_SIZE).answers(examples, "clean").accuracy
    basar = _basar(protocol, run, name, device)  # first, so that the worst case counts what it finds

    budgets: dict[str, UnderBudget] = {}
    accuracy, lost = torch.ones(len(examples)), list[str]()
    for eps in BUDGETS:
        left = accuracy.nonzero()[:, 0]
        budgets[eps] = figures = {"robust_accuracy": 0, "reliable": True, "alarms": [], "outcomes": ""}
        if len(left):
            found = evaluate(
                model,
                examples.subset(left.numpy()),
                store.domain,
                threat=store.domain.threat("linf", eps),
                suite=protocol.suite,
                train=store.split("train"),
                surrogate=None if name == VICTIM else victim,
                classes=list(store.description.classes),
                storage=storage_of(run, run.model(name), store, "test", 0),
            )
            accuracy[left] = accuracy[left].minimum(found.accuracy.float())
            metrics = found.metrics
            lost = metrics["lost_classes"] if eps == BUDGETS[0] else lost
            figures["reliable"] = metrics["reliable"]
            figures["alarms"] = [row["check"] for row in metrics["diagnostics"] if row["status"] == "alarm"]
            if "certified_accuracy" in metrics:
                figures["certified_accuracy"] = round(metrics["certified_accuracy"] * len(left) / len(examples), 6)
        figures["robust_accuracy"], figures["outcomes"] = _mean(accuracy), records.encode(accuracy)

    settings = protocol.victim if name == VICTIM else job.defense_spec.own
    return {
        "data": protocol.data,
        "classifier": job.classifier,
        "defense": job.defense_name,
        "seed": job.seed,
        "count": len(examples),
        "size": protocol.size,
        "frames": protocol.frames,
        "settings": {key: str(value) for key, value in settings.items()},
        "fingerprint": store.fingerprint,
        "clips": digest(examples.ids.tolist()),
        "suite": protocol.suite.name,
        "clean_accuracy": _mean(clean),
        "clean_outcomes": records.encode(clean),
        "lost_classes": lost,
        "budgets": budgets,
        "basar": basar,
        "training_seconds": _read_seconds(_seconds_file(run.path, name)),
        "prediction_seconds": _prediction_seconds(model, victim, examples),
        **origin,
    }


def _train(job: Job, store: Store, root: Path, device: torch.device) -> tuple[Run, str]:
    """The run, and the name of the job's model in it."""
    protocol, defense = job.protocol, job.defense_spec
    stores: dict[str | Path, Store] = {protocol.data: store}
    (run_spec,) = spec.new_run_specs(root, stores, [job.classifier], protocol.size, [job.seed], protocol.victim)
    with _timing(run_spec.path, VICTIM, device):
        run = make_run(run_spec, False, str(device))
    fitter = Fitter(run, job.seed, {}, str(device))
    fitter.check(defense)
    with _timing(run.path, defense.name, device):
        return run, fitter.fit(defense)


@contextmanager
def _timing(run: Path, name: str, device: torch.device) -> Iterator[None]:
    """Add to the time that an unfinished model has taken. A run notes only wall time, which other jobs lengthen."""
    clock, file = time.process_time if device.type == "cpu" else time.perf_counter, _seconds_file(run, name)
    with model_lock(run, f"timing {name}"):
        if ModelFolder(run / name).finished:
            yield
            return
        before, start = _read_seconds(file) if file.exists() else 0, clock()
        records.write(file, {"seconds": None})  # the time of a job that is killed stays unknown
        try:
            yield
        finally:
            if before is not None and run.exists():
                records.write(file, {"seconds": round(before + clock() - start, 1)})


def _seconds_file(run: Path, name: str) -> Path:
    return run / f".seconds-{name}.json"


def _read_seconds(file: Path) -> float | None:
    return json.loads(file.read_text())["seconds"] if file.exists() else None


def _basar(protocol: Protocol, run: Run, name: str, device: torch.device) -> Basar:
    settings = {"queries": protocol.basar_queries}
    document = runs.attack(
        "basar", run=run, models=(name,), settings=settings, limit=protocol.basar_clips, device=str(device)
    )
    found = document["models"][name]
    distance = None if found["l"] is None else round(found["l"], 6)
    return {
        "count": found["count"],
        "queries": protocol.basar_queries,
        "fooled": found["fooled"],
        "mean_distance": distance,
    }


def _prediction_seconds(model: torch.nn.Module, victim: torch.nn.Module, examples: Examples) -> float:
    return round(inference_cost(model, victim, next(examples.batches(BATCH_SIZE)))["seconds"], 7)


def _mean(accuracy: torch.Tensor) -> float:
    return round(float(accuracy.double().mean()), 6)
