"""A study of blind transfer: every attack from every surrogate to every model of some runs."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from skelbbc.attacks import Access, ResultFolder
from skelbbc.attacks.blind import BlindTarget
from skelbbc.attacks.engine.attack import BATCH_SIZE
from skelbbc.core import parallel, plugins
from skelbbc.core.errors import DataError, UsageError
from skelbbc.core.examples import Examples, check_counts
from skelbbc.core.progress import log, track
from skelbbc.datasets import Store
from skelbbc.evaluation.transfer import transfer_rates
from skelbbc.motion import MotionDomain
from skelbbc.runs import attack_spec
from skelbbc.runs.documents import out_folder, write_document
from skelbbc.runs.experiments.spec import listed, open_runs
from skelbbc.runs.models.storage import asks_black_box, checked_model, identity
from skelbbc.runs.options import JobOptions, pick_device
from skelbbc.runs.results import attack_job
from skelbbc.runs.run import ROOT, VICTIM, Run
from skelbbc.runs.surrogates import StoredModel, Surrogate
from skelbbc.viz.documents import Overlap, TransferDocument, TransferRow
from skelbbc.viz.heat_map import write_heat_map
from skelbbc.viz.tables import transfer as tables

ENSEMBLE = "ensemble"


class _Crafted(NamedTuple):
    """One row of one attack's matrix."""

    attack: str
    surrogate: str
    members: Sequence[StoredModel]
    results: ResultFolder


@plugins.one_command()
def transfer(
    runs: Sequence[Run | str | Path],
    *,
    attacks: Sequence[str] = (),
    surrogates: Sequence[str | Path] = (),
    ensemble: bool = False,
    settings: Mapping[str, object] | None = None,
    eps: str | None = None,
    norm: str = "linf",
    reach: str | None = None,
    on: str = "test",
    limit: int | None = None,
    out: str | Path | None = None,
    data: str | Path | None = None,
    force: bool = False,
    allow_code: bool = False,
    seed: int = 0,
    batch_size: int = BATCH_SIZE,
    device: str = "auto",
) -> TransferDocument:
    """Craft adversarial examples on each run's victim, and show them once to every model of every run.

    The examples are kept with their surrogate, so the same call resumes an interrupted one.

    Args:
        runs: The runs, or their folders. All must be on the same data.
        attacks: A matrix for each: a built-in attack or `file.py:Class`, with any settings of its own as in
            `"mi-fgsm,dim=true"`. The default is `smooth-fgsm` for motion, and `mi-fgsm` for images.
        surrogates: Craft on these, in place of every victim: runs, or the folders of models in them.
        ensemble: Also craft on the mean of all surrogates' logits.
        settings: For every attack that has a setting of that name, such as `steps`.
        eps: The budget of all attacks, such as `5mm`. The default is 10 mm, 0.6% of body height in 2-D, or 8/255.
        norm: The budget's norm: `linf`, `l2`, `l1` or `l0`.
        reach: How far `l0` may move each coordinate.
        on: The split to measure on, `test` or `val`.
        limit: Take a class-balanced subset of this many examples.
        out: The folder for the tables and the heat map. By default the run if there is only one, else `./runs`.
        data: Where the runs' dataset is now, if it has moved.
        force: Craft again, though there are stored examples.
        allow_code: Whether the Python files that the runs name may be imported.
        seed: Seeds all random choices.
        batch_size: Examples in each pass through a model.
        device: `cpu`, `cuda`, `cuda:N`, or `auto` for a GPU if there is one.

    Returns:
        The document that `--json` prints. Each of its `rows` has an `attack`, a `surrogate`, a `target`, the `count` of
        examples that the target had right, and the `success` on those as a fraction. `files` has what was written.

    Example:
        >>> quick = {"size": "tiny", "defense": "none", "settings": {"epochs": 1}}
        >>> made = [skelbbc.runs.train("synthetic", classifier=name, run=name, **quick) for name in ("stgcn", "sgn")]
        >>> found = transfer(["stgcn", "sgn"], attacks=["mi-fgsm,steps=2"], limit=4)
        >>> [(row["surrogate"], row["target"]) for row in found["rows"]]
        [('stgcn', 'stgcn'), ('stgcn', 'sgn'), ('sgn', 'stgcn'), ('sgn', 'sgn')]
    """
    check_counts(limit=limit, batch_size=batch_size)
    if not (opened := list({run.path.resolve(): run for run in open_runs(listed(runs), allow_code).values()}.values())):
        raise UsageError("Give the runs to transfer between. `skelbbc runs` lists them.")
    first, folder = opened[0], out_folder(out, ROOT if opened[1:] else opened[0].path)
    targets = [StoredModel(run, model) for run in opened for model in run.models()]
    sources = [_find(Path(each), opened, allow_code) for each in listed(surrogates)]
    _check_same_data([*opened, *(source.run for source in sources)])
    names = _names([*targets, *sources])
    options = JobOptions(on=on, seed=seed, batch_size=batch_size, device=device, force=force)

    with parallel.joined(pick_device(device)):
        store = first.shared_data(data)
        threat, examples = store.domain.threat(norm, eps, reach), attack_spec.pick_examples(first, store, on, limit)
        words = listed(attacks) or ["smooth-fgsm" if isinstance(store.domain, MotionDomain) else "mi-fgsm"]
        chosen = attack_spec.parse_attacks(words, dict(settings or {}), first, store, threat)
        if not sources:
            needs_gradients = any(attack.access is Access.GRADIENTS for _, attack in chosen.values())
            sources = _victims(opened, needs_gradients, store, options)
        groups = {names[source.folder.path]: [source] for source in sources}
        if ensemble and len(groups) < 2:
            raise UsageError("An ensemble needs two surrogates or more.")
        if ensemble:
            groups[ENSEMBLE + " of all" * (ENSEMBLE in groups)] = [source for (source,) in groups.values()]

        crafted = []
        for label, members in groups.items():
            surrogate = Surrogate(members, store, options, folder)
            for word, (name, attack) in chosen.items():
                job = attack_job(attack, None, name, seed, on)
                with plugins.guarded(name):
                    results = surrogate.craft(attack, job, examples, f"{word} on {label}")
                crafted.append(_Crafted(word, label, members, results))
        crafted.sort(key=lambda each: list(chosen).index(each.attack))

        def finish() -> TransferDocument:
            shown, about = {names[target.folder.path]: target for target in targets}, first.record["data"]
            rows = _rows(crafted, shown, store, examples, options)
            document: TransferDocument = {
                "data": about["name"],
                "synthetic": about["synthetic"],
                "noun": store.domain.noun,
                "split": on,
                "seed": seed,
                "examples": len(examples),
                "threat": {**threat.describe(), "text": store.domain.format_threat(threat)},
                "attacks": {word: attack.describe() for word, (_, attack) in chosen.items()},
                "surrogates": {label: [str(each.folder.path) for each in group] for label, group in groups.items()},
                "targets": {label: str(target.folder.path) for label, target in shown.items()},
                "rows": rows,
                "mean_success": {word: _mean_success(rows, word) for word in chosen},
            }
            files = tables.write(folder, document) | {"heat_map": write_heat_map(folder / "transfer.png", document)}
            return write_document(folder / "transfer.json", document, files)

        return parallel.on_rank_zero(finish)


def _find(path: Path, opened: Sequence[Run], allow_code: bool) -> StoredModel:
    """A run's victim, or the model in this folder. A run that is open already keeps its own trust."""
    home, name = (path.parent, path.name) if (path / "model.json").exists() else (path, VICTIM)
    run = next((run for run in opened if run.path.resolve() == home.resolve()), None)
    run = run or Run(home, allow_code=allow_code)
    return StoredModel(run, run.models((name,))[0])


def _check_same_data(runs: Sequence[Run]) -> None:
    ours = runs[0].record["data"]
    for run in runs:
        if (theirs := run.record["data"])["fingerprint"] != ours["fingerprint"]:
            other = "another version or preparation of " * (theirs["name"] == ours["name"]) + theirs["name"]
            raise DataError(
                f"{run.path}: it was trained on {other}, but {runs[0].path} on {ours['name']}. Transfer is measured "
                "between runs on the same data."
            )


def _names(models: Sequence[StoredModel]) -> dict[Path, str]:
    """By each model's folder: its run's name, or the run's path if that is not enough, and then a defence's name."""
    runs = {model.run.path.resolve() for model in models}
    unique = len({path.name for path in runs}) == len(runs)
    titles = {run.path: run.path.resolve().name if unique else str(run.path) for run, _ in models}
    return {folder.path: titles[run.path] + f"/{folder.name}" * (folder.name != VICTIM) for run, folder in models}


def _victims(runs: Sequence[Run], needs_gradients: bool, store: Store, options: JobOptions) -> list[StoredModel]:
    """Those that can be surrogates."""
    usable = []
    for victim in (StoredModel(run, run.model(VICTIM)) for run in runs):
        if needs_gradients and asks_black_box(checked_model(*victim, store, options.device, options.batch_size)):
            log.warning("%s gives no gradients, so it is only a target.", victim.folder.path)
        else:
            usable.append(victim)
    if not usable:
        raise UsageError("None of these victims gives gradients. Add a run whose victim does, or give --surrogate.")
    return usable


def _rows(
    crafted: Sequence[_Crafted],
    targets: Mapping[str, StoredModel],
    store: Store,
    examples: Examples,
    options: JobOptions,
) -> list[TransferRow]:
    """Row by row, though only one target is loaded at a time."""
    rows: list[list[TransferRow]] = [[] for _ in crafted]
    with track("Showing the examples to the targets", len(targets) * len(crafted)) as report:
        for label, target in targets.items():
            model = checked_model(*target, store, options.device, options.batch_size)
            shown = BlindTarget(model, examples, options.seed, options.batch_size)
            for each, row in zip(crafted, rows, strict=True):
                rates, overlap = transfer_rates(each.results.parts(), shown), _overlap(each.members, target)
                row.append(
                    TransferRow(
                        attack=each.attack,
                        surrogate=each.surrogate,
                        target=label,
                        overlap=overlap,
                        defended=target.folder.name != VICTIM,
                        **rates,
                    )
                )
                report(sum(map(len, rows)), label)
    return [cell for row in rows for cell in row]


def _overlap(members: Sequence[StoredModel], target: StoredModel) -> Overlap | None:
    """Models are told by their weights, so a copy of a run counts as that run."""
    lineage, others = identity(*target), [identity(*member) for member in members]
    if lineage in others:
        return "same"
    return "shared" if any(other[0] == lineage[0] for other in others) else None


def _mean_success(rows: Sequence[TransferRow], attack: str) -> float | None:
    """Over the victims that have nothing in common with the surrogate."""
    apart = [row for row in rows if row["attack"] == attack and not (row["overlap"] or row["defended"])]
    rates = [row["success"] for row in apart if row["success"] is not None]
    return sum(rates) / len(rates) if rates else None
