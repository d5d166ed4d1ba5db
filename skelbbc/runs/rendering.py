"""Choosing clips from an attack's results, and drawing them."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from skelbbc.attacks import AttackResult, ResultFolder
from skelbbc.core.errors import DataError, UsageError
from skelbbc.core.progress import log
from skelbbc.datasets import Store
from skelbbc.runs.folder import Run
from skelbbc.viz import Panel, write_gif


def render(
    *,
    run: Run | str | Path | None = None,
    models: tuple[str, ...] = (),
    clips: tuple[str, ...] = (),
    limit: int = 1,
    out: str | Path | None = None,
    data: str | Path | None = None,
) -> dict[str, Any]:
    """Write GIFs of clean clips beside their adversaries, from the newest attack on each named model, or on any.

    Without `clips`, it takes the `limit` successes whose size is nearest to the median. `out` is a folder, or a
    `.gif` file if there is one picture.
    """
    run = Run.open(run)
    newest = {model.name: attacks[-1] for model in run.models(models) if (attacks := model.attacks())}
    if not newest or len(newest) < len(set(models)):
        where = run.path / min(set(models) - set(newest), default="")
        raise DataError(f"{where}: there is no finished attack here yet. Run `skelbbc attack smart` first.")
    if not models:
        newest = dict([max(newest.items(), key=lambda item: item[1].read_record()["finished"])])
    store, target = run.data(data), run.renders if out is None else Path(out)
    results = {name: folder.read(adversarial=False) for name, folder in newest.items()}
    chosen = [(name, row) for name, result in results.items() for row in _choose(newest[name], result, clips, limit)]
    is_file = bool(target.suffix) and not target.is_dir()
    if is_file and (target.suffix.lower() != ".gif" or len(chosen) > 1):
        raise UsageError(f"{target}: --out must be a folder, or a .gif file if there is one picture.")

    pictures = []
    for name, row in chosen:
        clip = str(results[name].ids[row])
        path = target if is_file else target / re.sub(r"[^\w+.-]", "_", f"{name}-{newest[name].path.name}-{clip}.gif")
        _draw(path, store, name, newest[name], results[name], row)
        pictures.append({"file": str(path), "model": name, "clip": clip})
    return {"run": str(run.path), "pictures": pictures}


def _choose(folder: ResultFolder, result: AttackResult, clips: tuple[str, ...], limit: int) -> list[int]:
    if missing := [clip for clip in clips if clip not in result.ids]:
        raise DataError(
            f"{folder.path}: this attack did not take '{missing[0]}'. Its clips have ids like {result.ids[0]}."
        )
    if clips:
        return [int(np.flatnonzero(result.ids == clip)[0]) for clip in dict.fromkeys(clips)]
    rows = np.flatnonzero((result.success & result.correct).numpy())
    if not len(rows):
        log.warning("%s: the attack fooled no clip that was classified correctly; drawing the others.", folder.path)
        rows = np.arange(len(result))
    sizes = result.sizes["mean"].numpy()[rows]
    return list(rows[np.lexsort((result.ids[rows], np.abs(sizes - np.median(sizes))))][:limit])


def _draw(path: Path, store: Store, model: str, folder: ResultFolder, result: AttackResult, row: int) -> None:
    about, clip, label = store.description, str(result.ids[row]), int(result.labels[row])
    stored = np.flatnonzero(store.ids == clip)
    sides = (
        ("Clean", store.read(stored)[0], result.clean_prediction, result.clean_confidence),
        ("Adversarial", folder.adversary(clip), result.prediction, result.confidence),
    )
    panels = [
        Panel(
            joints.numpy(),
            title,
            f"{about.classes[int(classes[row])]} ({confidence[row]:.0%})",
            int(classes[row]) != label,
        )
        for title, joints, classes, confidence in sides
    ]
    unit, length = store.domain.display_unit
    mean, largest = (float(result.sizes[name][row]) / length for name in ("mean", "max"))
    attack = folder.read_record()["attack"]["name"].upper()
    write_gif(
        path,
        panels,
        about.skeleton,
        fps=about.fps * store.shape[1] / int(store.lengths[stored[0]]),
        heading=f"{attack} against {model}: {about.classes[label]} ({'synthetic motion' if about.synthetic else clip})",
        footer=f"Joints moved {mean:.2f} {unit} on average, and {largest:.1f} {unit} at most",
    )
