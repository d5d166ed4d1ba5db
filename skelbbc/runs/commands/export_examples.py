"""An attack's adversarial examples as files, and whether they still fool the model when read back."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import NotRequired, TypedDict

import numpy as np
import torch
from numpy.typing import NDArray

from skelbbc.attacks import AttackResult, ResultFolder
from skelbbc.attacks.engine.attack import BATCH_SIZE
from skelbbc.core import plugins
from skelbbc.core.errors import DataError, UsageError, choose
from skelbbc.core.examples import check_counts
from skelbbc.core.files import atomic
from skelbbc.core.metadata import using_metadata
from skelbbc.core.models import device_of, full_precision
from skelbbc.core.progress import track
from skelbbc.datasets import DataOptions, Store
from skelbbc.datasets.catalog.toolkits.streams import Stream
from skelbbc.datasets.exporters import dataset
from skelbbc.datasets.exporters.clip_folder import ClipFolder
from skelbbc.datasets.exporters.source_recordings import Restorer, Values
from skelbbc.datasets.files import Entry
from skelbbc.datasets.inference import Preparation
from skelbbc.image import ImageDomain
from skelbbc.runs.commands.predict import predict
from skelbbc.runs.models.storage import load_model, pick_device
from skelbbc.runs.results import attack_names
from skelbbc.runs.run import ModelFolder, Run

_BLOCK = 128  # clips in memory
_MANIFEST_COLUMNS = "id", "target", "prediction", "read_back", "fools", "anchored"


class ExportedExample(TypedDict):
    """The labels are the names of classes."""

    id: str
    label: str
    target: str | None
    success: bool  # as the attack stored it
    prediction: str  # likewise
    read_back: str | None  # the prediction for its files, or None if they cannot be read
    fools: bool  # whether its files do
    anchored: bool
    problem: str | None  # with reading its files
    files: list[str]


class _Space(TypedDict):
    """The coordinates in the files."""

    units: str | float
    up: NotRequired[str]  # for motion


class ExamplesDocument(_Space):
    run: str
    model: str
    attack: str
    results: str  # the folder of the stored attack
    out: str
    format: str
    noun: str  # "clip" or "image"
    clips: int  # how many were written
    fooled: int  # the attack's successes among them
    still_fool: int
    no_longer_fool: int
    no_longer_fool_ids: list[str]
    anchored: int
    adversaries: list[ExportedExample]


@dataclass(frozen=True)
class _Verdict:
    """What the model makes of an exported example."""

    label: str | None
    problem: str | None = None


_Classify = Callable[[list[Path]], list[_Verdict]]


@dataclass(frozen=True)
class _Chosen:
    """The results to export. `places` count in `result`, and `rows` in the store."""

    store: Store
    folder: ResultFolder
    result: AttackResult  # without the adversarial examples
    places: NDArray[np.int64]
    rows: NDArray[np.int64]

    def adversarial(self) -> Iterator[Values]:
        start = 0
        for part in self.folder.parts():
            first, last = np.searchsorted(self.places, [start, start + len(part)])
            yield from part.adversarial.numpy()[self.places[first:last] - start]
            start += len(part)

    def blocks(self, title: str, size: int = _BLOCK) -> Iterator[range]:
        with track(title, len(self.rows)) as report:
            for start in range(0, len(self.rows), size):
                yield range(start, end := min(start + size, len(self.rows)))
                report(end, "")

    def describe(self, number: int, verdict: _Verdict, anchored: bool = False) -> ExportedExample:
        result, place, classes = self.result, self.places[number], self.store.description.classes
        label, prediction, target = (int(c[place]) for c in (result.labels, result.prediction, result.targets))
        wrong = verdict.label not in (None, classes[label])
        return {
            "id": str(result.ids[place]),
            "label": classes[label],
            "target": classes[target] if target >= 0 else None,
            "success": bool(result.success[place]),
            "prediction": classes[prediction],
            "read_back": verdict.label,
            "fools": wrong and (target < 0 or verdict.label == classes[target]),
            "anchored": anchored,
            "problem": verdict.problem,
            "files": [],
        }


@plugins.one_command()
def export_adversarial_examples(
    out: str | Path | None = None,
    format: str | None = None,
    *,
    run: Run | str | Path | None = None,
    model: str | None = None,
    attack: str | None = None,
    limit: int | None = None,
    everything: bool = False,
    anchor: bool = True,
    data: str | Path | None = None,
    batch_size: int = BATCH_SIZE,
    device: str = "auto",
) -> ExamplesDocument:
    """Write a stored attack's adversarial examples as files, read them back, and count those that still fool the model.

    Args:
        out: A new `.npz` file or folder. The default is a new one in the model's folder of the run.
        format: `npz`, `bvh`, `skeleton` or `csv`. It may be left out if `out` ends in `.npz`.
        run: The run, or its folder. The default is the newest under `./runs`.
        model: The model that was attacked. The default is the one that was attacked last.
        attack: The name of an attack, or of one result's folder. The default is the newest.
        limit: Take a class-balanced subset of this size.
        everything: Take every attacked example. The default is the successes on those that were classified correctly.
        anchor: Reading centres and turns a clip by a few of its coordinates, which can undo an attack that moved them.
            With `anchor`, these get their clean values where that makes a file fool the model again.
        data: Where the run's dataset is now, if it has moved.
        batch_size: Examples in each pass through the model.
        device: `cpu`, `cuda`, `cuda:N`, or `auto` for a GPU if there is one.

    Returns:
        What `skelbbc export --json` prints: the path as `out`, the counts `clips`, `fooled`, `still_fool` and
        `no_longer_fool`, and under `adversaries` each example's files, labels and verdict.

    Example:
        >>> _ = skelbbc.runs.train("synthetic", size="tiny", defense="none", settings={"epochs": 1}, run="run")
        >>> _ = skelbbc.runs.attack("fgsm", run="run", eps="5mm", limit=4)
        >>> export_adversarial_examples("examples.npz", run="run", everything=True)["clips"]
        4
        >>> np.load("examples.npz")["adversarial"].shape
        (4, 1, 60, 25, 3)
    """
    check_counts(limit=limit, batch_size=batch_size)
    format, run = dataset.pick_format(format, out), Run.open(run)
    pick_device(device)
    (attacked, results), store = _newest(run, model, attack), run.data(data)
    _check_format(run, store, format)
    path = _path(out, format, attacked, results)
    chosen = _choose(store, results, limit, everything)
    loaded = load_model(run, attacked.name, device)  # also refuses code that is not allowed, before any writing

    def classify(files: list[Path]) -> list[_Verdict]:
        found = predict(files, run=run, models=(attacked.name,), batch_size=batch_size, device=device)
        cut = "it is cut into windows on reading."
        return [_Verdict(one["label"], cut if one["timeline"] else None) for one in found["predictions"]]

    with atomic(path) as partial:
        if format == "npz":
            _write_npz(chosen, partial)
            clips = _read_npz(chosen, partial, loaded, batch_size)
            space = _Space(units=store.domain.units, up="y") if run.problem.joints else _Space(units=store.domain.units)
            for clip in clips:
                clip["files"] = [str(path)]
        else:
            record = run.record["data"]
            preparation = Preparation(record["preparation"], store.motion, record["shape"], DataOptions())
            restore, folder = Restorer(store, preparation, format), ClipFolder(store, partial, format, holds=False)
            clips = _write_files(chosen, folder, restore, classify, anchor)
            space = _Space(units=restore.units, up=restore.up)
            for clip, row in zip(clips, chosen.rows.tolist(), strict=True):
                clip["files"] = [str(path / name) for name in folder.files[row]]
    clips.sort(key=lambda clip: clip["id"])
    fooled = [clip for clip in clips if clip["success"]]
    lost = [clip["id"] for clip in fooled if not clip["fools"]]
    return {
        "run": str(run.path),
        "model": attacked.name,
        "attack": results.read_record()["attack"]["name"],
        "results": str(results.path),
        "out": str(path),
        "format": format,
        "noun": store.domain.noun,
        **space,
        "clips": len(clips),
        "fooled": len(fooled),
        "still_fool": len(fooled) - len(lost),
        "no_longer_fool": len(lost),
        "no_longer_fool_ids": lost,
        "anchored": sum(clip["anchored"] for clip in clips),
        "adversaries": clips,
    }


def _newest(run: Run, model: str | None, attack: str | None) -> tuple[ModelFolder, ResultFolder]:
    """`attack` is an attack's name, or that of one result's folder."""
    found = [(folder, results) for folder in run.models((model,) if model else ()) for results in folder.attacks()]
    if not found:
        where = run.path / (model or "")
        raise DataError(f"{where}: there is no finished attack here yet. Run `skelbbc attack smart` first.")
    found.sort(key=lambda pair: pair[1].read_record()["finished"])
    known = {name: pair for pair in found for name in (*attack_names(pair[1]), pair[1].path.name)}
    return choose("stored attack", attack if attack in known else attack.lower(), known) if attack else found[-1]


def _check_format(run: Run, store: Store, format: str) -> None:
    dataset.check_format(store, format)
    if format in ("bvh", "skeleton") and run.job["victim"].get("interface", {}).get("scores"):
        raise UsageError(
            f"{run.path}: its model takes keypoint scores, which a .{format} file cannot hold. Use --format csv or npz."
        )
    if format == "bvh" and (store.shape[3], store.domain.units) == (2, "m"):
        raise UsageError(
            f"{run.path}: its 2-D clips in metres would read back from BVH as 3-D. Use --format csv or npz."
        )


def _path(out: str | Path | None, format: str, attacked: ModelFolder, results: ResultFolder) -> Path:
    if out is None:
        ending = ".npz" if format == "npz" else f"-{format}"
        names = (f"{results.path.name}{f'-{n}' * (n > 1)}{ending}" for n in count(1))
        out = next(path for name in names if not (path := attacked.path / "adversaries" / name).exists())
    elif format != "npz" and Path(out).suffix.lower()[1:] in dataset.FORMATS and not Path(out).is_dir():
        raise UsageError(f"{out}: --format {format} writes a file for each clip, so --out must be a folder.")
    return dataset.new_path(out, format, f"{attacked.name}-{results.path.name}")


def _choose(store: Store, folder: ResultFolder, limit: int | None, everything: bool) -> _Chosen:
    result = folder.read(adversarial=False)
    places = np.flatnonzero((result.success & result.correct).numpy() | everything)
    if not len(places):
        raise DataError(
            f"{folder.path}: this attack fooled no {store.domain.noun} that was classified correctly. "
            "--all exports its attempts."
        )
    if not (known := np.isin(result.ids, store.ids)).all():
        raise DataError(f"{folder.path}: has a result for '{result.ids[known.argmin()]}', which is not in the data.")
    order = np.argsort(store.ids)
    rows = order[np.searchsorted(store.ids, result.ids[places], sorter=order)]
    kept = np.isin(result.ids[places], store.subset(rows).limit(limit).ids)
    return _Chosen(store, folder, result, places[kept], rows[kept])


def _write_npz(chosen: _Chosen, path: Path) -> None:
    store, rows = chosen.store, chosen.rows
    names = {"predictions": "prediction", "clean_predictions": "clean_prediction", "targets": "targets"}
    names |= {"confidences": "confidence", "clean_confidences": "clean_confidence", "success": "success"}
    columns = {name: getattr(chosen.result, field).numpy()[chosen.places] for name, field in names.items()}
    clean = (store.read(rows[block]) for block in chosen.blocks("Exporting"))
    adversarial = (one[None] for one in chosen.adversarial())
    dataset.write_npz(store, rows, path, {"adversarial": adversarial, "clean": clean}, columns)


@torch.no_grad()
def _read_npz(chosen: _Chosen, path: Path, model: torch.nn.Module, batch_size: int) -> list[ExportedExample]:
    """Its clips are prepared already."""
    store, device, clips = chosen.store, device_of(model), []
    names = "adversarial", *store.extras(chosen.rows[:1])
    streams = {name: Stream(Entry.of(path), name) for name in names}
    for block in chosen.blocks("Reading back", batch_size):
        arrays = {name: torch.from_numpy(np.stack([rows[n] for n in block])) for name, rows in streams.items()}
        inputs = arrays.pop("adversarial").to(device)
        if isinstance(store.domain, ImageDomain):  # the file has the channels last
            inputs = inputs.movedim(3, 1).contiguous()
        with using_metadata(arrays), full_precision(device):
            labels = model(inputs).argmax(1).tolist()
        clips += [chosen.describe(n, _Verdict(store.description.classes[labels[n - block.start]])) for n in block]
    return clips


def _write_files(
    chosen: _Chosen, folder: ClipFolder, restore: Restorer, classify: _Classify, anchor: bool
) -> list[ExportedExample]:
    store, rows, adversarial = chosen.store, chosen.rows.tolist(), chosen.adversarial()
    clips: dict[int, ExportedExample] = {}

    def write(number: int, clip: Values) -> Path:
        scores = store.scores(chosen.rows[[number]])
        folder.write(rows[number], *restore(rows[number], clip, None if scores is None else scores[0].numpy()))
        return folder.path / folder.files[rows[number]][0]

    def tried(versions: dict[int, Values], anchored: bool) -> dict[int, ExportedExample]:
        verdicts = _verdicts([write(*version) for version in versions.items()], classify)
        return {n: chosen.describe(n, verdict, anchored) for n, verdict in zip(versions, verdicts, strict=True)}

    for block in chosen.blocks("Exporting and reading back"):
        stored = {number: next(adversarial) for number in block}
        clips |= tried(stored, False)
        lost = [number for number in block if anchor and clips[number]["success"] and not clips[number]["fools"]]
        anchored = {n: restore.anchored(rows[n], stored[n], store[rows[n]][0].numpy()) for n in lost}
        for number, clip in tried(anchored, True).items():
            if clip["fools"]:
                clips[number] = clip
            else:
                write(number, stored[number])
    folder.finish({rows[n]: {key: dict(clip)[key] for key in _MANIFEST_COLUMNS} for n, clip in clips.items()})
    return list(clips.values())


def _verdicts(files: list[Path], classify: _Classify) -> list[_Verdict]:
    """A file that `predict` refuses fools nobody."""
    try:
        return classify(files) if files else []
    except DataError as error:
        if len(files) > 1:
            return [verdict for file in files for verdict in _verdicts([file], classify)]
        return [_Verdict(None, str(error).replace(str(files[0]), files[0].name))]
