"""Evaluating the models of a run, and writing the report."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from skelbbc import evaluation
from skelbbc.api.exhibits import exhibit
from skelbbc.attacks.engine.attack import BATCH_SIZE
from skelbbc.core import parallel, plugins
from skelbbc.core.errors import UsageError, choose
from skelbbc.core.examples import Examples
from skelbbc.core.files import is_writable
from skelbbc.core.progress import log
from skelbbc.core.rejection import TPR
from skelbbc.core.threats import Threat
from skelbbc.datasets import Store
from skelbbc.evaluation import SUITES, Evaluation, Suite, verdict
from skelbbc.evaluation.evaluation import checked_request
from skelbbc.evaluation.records import Metrics
from skelbbc.evaluation.suites import CustomAttack
from skelbbc.runs import attack_spec
from skelbbc.runs.documents import header, write_document
from skelbbc.runs.models.checks import class_order_advice
from skelbbc.runs.models.storage import asks_black_box, checked_model
from skelbbc.runs.options import JobOptions, pick_device
from skelbbc.runs.recommending import recommendation_for
from skelbbc.runs.results import code_key, job_key, storage_of, stored_certificates
from skelbbc.runs.run import VICTIM, ModelFolder, Run
from skelbbc.viz.documents import EvaluationDocument
from skelbbc.viz.report import write_report
from skelbbc.viz.tables.evaluation import write_tables


@plugins.one_command()
def evaluate(
    suite: str | Suite = "standard",
    *,
    run: Run | str | Path | None = None,
    models: tuple[str, ...] = (),
    eps: str | None = None,
    norm: str = "linf",
    reach: str | None = None,
    attacks: Sequence[str] = (),
    fail_under: Sequence[str | float] = (),
    tpr: float = 0.99,
    store_threshold: bool = True,
    on: str = "test",
    limit: int | None = None,
    out: str | Path | None = None,
    data: str | Path | None = None,
    force: bool = False,
    seed: int = 0,
    batch_size: int = BATCH_SIZE,
    device: str = "auto",
) -> EvaluationDocument:
    """Measure the worst case of a run's models over a suite of attacks, and write `report.html` and the table.

    Stored results are reused, so the same call resumes an interrupted one.

    Args:
        suite: `quick`; `standard`; `thorough`, which attacks every example in full; `paper`, which adds the
            published attacks to `standard`; or a `Suite`.
        run: The run, or its folder. The default is the newest under `./runs`.
        models: The names of the models to evaluate. The default is all.
        eps: The budget with its unit, such as `5mm`. The default is 10 mm, 0.6% of body height in 2-D, or 8/255.
        norm: The budget's norm: `linf`, `l2`, `l1` or `l0`.
        reach: How far `l0` may move each coordinate.
        attacks: Further attacks, built in or as `file.py:Class`. Each gets a column of its own.
        fail_under: The robust accuracies that every model must reach, such as `80%`, or `fall=0.9` for one class.
        tpr: The fraction of correct validation examples that the threshold for rejection accepts.
        store_threshold: Keep that threshold with each model, for `predict` and `export`.
        on: The split to measure on, `test` or `val`.
        limit: Take a class-balanced subset of this many examples.
        out: A folder for the files, or the report's `.html` file. The default is the run.
        data: Where the run's dataset is now, if it has moved.
        force: Attack again, though there are stored results.
        seed: Seeds all random choices.
        batch_size: Examples in each pass through the model.
        device: `cpu`, `cuda`, `cuda:N`, or `auto` for a GPU if there is one.

    Returns:
        The document that `--json` prints. It has each model's metrics under `models`, the model to ship and the
        reasons under `recommendation`, the written `files`, and `passed`, which says whether `fail_under` was met.

    Example:
        >>> made = skelbbc.runs.train("synthetic", size="tiny", defense="none", settings={"epochs": 1})
        >>> found = evaluate("quick", run=made["run"], eps="5mm", limit=2)
        >>> found["threat"]["text"], found["models"]["victim"]["count"], sorted(found["files"])
        ('L∞ 5 mm', 2, ['csv', 'json', 'latex', 'markdown', 'report'])
    """
    plan = suite if isinstance(suite, Suite) else choose("suite", suite, SUITES)
    run = Run.open(run)
    target = run.path if out is None else Path(out).expanduser()
    page = target if target.suffix.lower() == ".html" and not target.is_dir() else target / "report.html"
    if any(folder.is_file() for folder in page.parents):
        raise UsageError(f"{target}: --out must be a folder, or an .html file in one.")
    with parallel.joined(pick_device(device)):
        folders, store = run.models(models), run.shared_data(data)
        domain, classes = store.domain, list(store.description.classes)
        threat, gates = domain.threat(norm, eps, reach), [verdict.parse_gate(text, classes) for text in fail_under]
        examples = attack_spec.pick_examples(run, store, on, limit)
        added = [custom_attack(name, run, store) for name in attacks]
        options = JobOptions(on=on, force=force, seed=seed, batch_size=batch_size, device=device)
        found = {
            folder.name: evaluate_model(run, folder, store, examples, threat, plan, options, attacks=added, tpr=tpr)
            for folder in folders
        }
        metrics, text = {name: each.metrics for name, each in found.items()}, domain.format_threat(threat)
        checked = verdict.check_gates(gates, metrics)
        order = metrics[VICTIM]["class_order"] if VICTIM in metrics else None
        advice = [class_order_advice(run, order)] if order and run.job["weights"] else []
        document: EvaluationDocument = {
            **header(run),
            **job_key(seed, on),
            "suite": plan.name,
            "threat": {**threat.describe(), "text": text},
            "units": domain.units,
            "classes": classes,
            "verdict": advice + verdict.sentences(found, text, VICTIM),
            "gates": checked,
            "certificates": stored_certificates(run, on),
            "passed": all(gate["passed"] for gate in checked),
            "models": metrics,
        }

        def write() -> EvaluationDocument:
            for folder in folders if store_threshold else ():
                _keep_threshold(folder, metrics[folder.name], tpr)
            flags = {"eps": eps, "norm": norm, "reach": reach}
            recommendation = recommendation_for(run, store, examples, found, document, threat, flags, options)
            return _write(page, {**document, "recommendation": recommendation}, found, store)

        return parallel.on_rank_zero(write)


def evaluate_model(
    run: Run,
    folder: ModelFolder,
    store: Store,
    examples: Examples,
    threat: Threat,
    suite: Suite,
    options: JobOptions,
    *,
    attacks: Sequence[CustomAttack] = (),
    tpr: float = TPR,
) -> Evaluation:
    """One model's evaluation, whose attacks' results are kept in its folder."""
    checked_request(threat, tpr, attacks)  # before anything is written
    victim = checked_model(run, run.model(VICTIM), store, options.device, options.batch_size)
    is_victim = folder.name == VICTIM
    model = victim if is_victim else checked_model(run, folder, store, options.device, options.batch_size)
    return evaluation.evaluate(
        model,
        examples,
        store.domain,
        threat=threat,
        suite=suite,
        train=store.split("train"),
        val=store.split("val"),
        surrogate=None if is_victim or asks_black_box(victim) else victim,
        attacks=attacks,
        classes=list(store.description.classes),
        tpr=tpr,
        seed=options.seed,
        batch_size=options.batch_size,
        storage=storage_of(run, folder, store, options.on, options.seed, options.force),
    )


def custom_attack(name: str, run: Run, store: Store) -> CustomAttack:
    attack = attack_spec.with_discriminator(attack_spec.build_attack(name, store.domain, "default", {}), run, store)
    with plugins.guarded(name):
        attack.check(attack.goal, len(store.description.classes))  # before the suite spends its time
    return CustomAttack(attack, {**code_key(name)}, partial(plugins.guarded, name))


def _keep_threshold(folder: ModelFolder, metrics: Metrics, tpr: float) -> None:
    """Not one that is of the logarithm of the model's outputs, which `predict` never sees."""
    rejection = metrics["rejection"]
    if not rejection or any(row["status"] != "ok" for row in metrics["diagnostics"] if row["check"] == "output"):
        return
    record = folder.read()
    if (record.get("threshold"), record.get("threshold_tpr")) != (rejection["threshold"], tpr):
        if not is_writable(folder.path):
            log.warning("%s is read-only, so its threshold is not stored.", folder.path)
            return
        record["threshold"], record["threshold_tpr"] = rejection["threshold"], tpr
        folder.write(record)
    rejection["stored"] = True


def _write(page: Path, document: EvaluationDocument, found: dict[str, Evaluation], store: Store) -> EvaluationDocument:
    about = store.description
    shown = [
        exhibit(model, one, store.domain, about.classes, store)
        for model, each in found.items()
        for one in each.adversarial_examples
    ]
    files = {"report": write_report(page, document, shown, about.skeleton), **write_tables(page.parent, document)}
    return write_document(page.with_name("evaluation.json"), document, files)
