"""Choosing clips or images from an attack's results, and drawing them."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from skelbbc.api.playback import playback
from skelbbc.attacks import AttackResult, ResultFolder
from skelbbc.core import plugins
from skelbbc.core.domain import Domain
from skelbbc.core.errors import DataError, UsageError, suggestion
from skelbbc.core.examples import check_counts
from skelbbc.core.progress import log
from skelbbc.datasets import DataOptions, Store
from skelbbc.datasets.options import flag
from skelbbc.image import ImageDomain
from skelbbc.motion.floor import Floor, tilted_floor
from skelbbc.runs.commands.render_dataset import as_recorded
from skelbbc.runs.commands.render_recordings import levelling_note, preview
from skelbbc.runs.picture_files import Output, Picture, RenderDocument
from skelbbc.runs.results import attack_names
from skelbbc.runs.run import Run
from skelbbc.viz import Pair, Panel, write_grid
from skelbbc.viz.drawing.pixels import MOST_MAGNIFIED
from skelbbc.viz.tables.words import image_change

IN_GRID = 6
_TIPPED = 45  # degrees


class _Chosen(NamedTuple):
    """What to draw of one attack on one model."""

    model: str
    folder: ResultFolder
    result: AttackResult  # without the adversarial examples
    rows: list[int]

    @property
    def stem(self) -> str:
        return f"{self.model}-{self.folder.path.name}"


@plugins.one_command()
def render(
    files: str | Path | Sequence[str | Path] = (),
    *,
    run: Run | str | Path | None = None,
    models: tuple[str, ...] = (),
    attack: str | None = None,
    clips: tuple[str, ...] = (),
    limit: int | None = None,
    magnify: float | None = None,
    out: str | Path | None = None,
    format: str | None = None,
    frames: int | None = None,
    turn: float = 0.0,
    data: str | Path | None = None,
    data_options: DataOptions | None = None,
    start: float = 0.0,
    seconds: float | None = None,
) -> RenderDocument:
    """Draw clean inputs beside their adversarial examples, or draw raw recordings, as `skelbbc render` does.

    Each clip gets an animation or a strip of frames. Images share one grid for each model.

    Args:
        files: Raw recordings to draw in place of an attack's results. They need no run, but are labelled by one if
            `run` or `models` is given.
        run: The run whose attack to draw. By default the newest.
        models: Draw the newest attack on each of these. By default, the model that was attacked last.
        attack: Draw the newest result of this attack, and not of any.
        clips: The ids of the clips or images to draw. By default, the successes of most typical size.
        limit: How many of those successes. By default one clip, or six images.
        magnify: Draw perturbations this many times as large. By default 1, and for images enough to see them.
        out: A folder, or a file if there is one picture. By default `renders` in the run, or here if there is none.
        format: `"gif"` or `"mp4"`, or `"png"`, `"svg"` or `"pdf"` for a strip or grid. By default as `out` ends, or
            else GIF for motion and PNG for images.
        frames: How many frames a strip shows. By default six.
        turn: Degrees by which to move the camera around the people.
        data: Where the run's dataset is now, if it has moved.
        data_options: What the `files` do not say, such as their skeleton or frame rate.
        start: The second at which to begin in each of the `files`.
        seconds: How much of each to draw. By default all, but at most 60 in an animation.

    Returns:
        The document that `--json` prints. `pictures` gives each one's `file`, `model` and `attack`, and what it shows.

    Example:
        >>> clip, _ = skelbbc.open_data("synthetic").split("test")[0]
        >>> np.save("clip.npy", clip.numpy())
        >>> options = skelbbc.datasets.DataOptions(skeleton="ntu", fps=30)
        >>> skelbbc.runs.render("clip.npy", data_options=options, frames=4, out="clip.svg")["pictures"]
        [{'file': 'clip.svg', 'model': None, 'clip': 'clip.npy', 'attack': None}]
    """
    check_counts(limit=limit)
    options = data_options or DataOptions()
    if paths := [Path(file).expanduser() for file in ([files] if isinstance(files, str | Path) else files)]:
        output, sizes = Output.of(out, format, frames, turn), {"limit": limit, "magnify": magnify}
        changed = {name: value not in (None, 1) for name, value in sizes.items()}
        _refuse("an attack's results", attack=attack, clip=clips, **changed, data=data)
        labelling = Run.open(run) if run is not None or models else None
        return preview(paths, output, options, labelling, models, start, seconds)
    _refuse("raw files", start=start, seconds=seconds is not None, **options.given)
    if magnify is not None and not 1 <= magnify <= MOST_MAGNIFIED:
        raise UsageError(f"--magnify must be from 1 to {MOST_MAGNIFIED:,}, not {magnify:g}.")

    run = Run.open(run)
    has_images = isinstance(run.problem.domain, ImageDomain)
    output = (Output.of_grid if has_images else Output.of)(out, format, frames, turn)
    newest, store = _newest(run, models, attack, "pgd" if has_images else "smart"), run.data(data)
    limit = (IN_GRID if has_images else 1) if limit is None else limit
    chosen = [_choose(model, folder, clips, limit, store.domain) for model, folder in newest.items()]
    if has_images:
        pictures = _grids(run, store, chosen, output, clips, magnify)
    else:
        pictures = _clips(run, store, chosen, output, magnify or 1.0)
    return {"run": str(run.path), "pictures": pictures}


def _clips(run: Run, store: Store, chosen: list[_Chosen], output: Output, magnify: float) -> list[Picture]:
    clips, suffix = [(each, row) for each in chosen for row in each.rows], f"-x{magnify:g}" if magnify != 1 else ""
    names = [f"{each.stem}-{each.result.ids[row]}{suffix}" for each, row in clips]
    pictures: list[Picture] = []
    for ((model, folder, result, _), row), path in zip(clips, output.paths(names, run.renders), strict=True):
        _draw(output, path, store, model, folder, result, row, magnify)
        pictures.append({"file": str(path), "model": model, "clip": str(result.ids[row]), "attack": _name(folder)})
    return pictures


def _grids(
    run: Run, store: Store, chosen: list[_Chosen], output: Output, ids: tuple[str, ...], magnify: float | None
) -> list[Picture]:
    suffix = "".join(f"-{each}" for each in dict.fromkeys(ids)) + ("" if magnify is None else f"-x{magnify:g}")
    paths = output.paths([each.stem + suffix for each in chosen], run.renders)
    source = "synthetic images" if store.description.synthetic else store.description.name
    pictures: list[Picture] = []
    for (model, folder, result, rows), path in zip(chosen, paths, strict=True):
        pairs = [_pair(store, folder, result, row) for row in rows]
        factor = write_grid(path, pairs, magnify=magnify, heading=f"{_name(folder).upper()} against {model} ({source})")
        images = result.ids[rows].tolist()
        pictures.append(
            {"file": str(path), "model": model, "attack": _name(folder), "images": images, "magnify": factor}
        )
    return pictures


def _refuse(purpose: str, **given: object) -> None:
    if name := next((name for name, value in given.items() if value), None):
        raise UsageError(f"{flag(name)} applies only when drawing {purpose}.")


def _name(folder: ResultFolder) -> str:
    return str(folder.read_record()["attack"]["name"])


def _newest(run: Run, models: tuple[str, ...], attack: str | None, usual: str) -> dict[str, ResultFolder]:
    """For each named model, or for the one that was attacked last."""
    stored = {model.name: model.attacks() for model in run.models(models)}
    newest = {
        name: folder
        for name, folders in stored.items()
        for folder in folders
        if attack is None or attack.lower() in map(str.lower, attack_names(folder))
    }
    if not newest or len(newest) < len(set(models)):
        lacking = min(set(models) - set(newest), default="")
        others = {_name(folder) for name, folders in stored.items() if lacking in ("", name) for folder in folders}
        if attack is not None and others:
            raise DataError(f"{run.path / lacking}: there is no finished '{attack}' here. {suggestion(attack, others)}")
        raise DataError(
            f"{run.path / lacking}: there is no finished attack here yet. Run `skelbbc attack {attack or usual}` first."
        )
    return newest if models else dict([max(newest.items(), key=lambda item: item[1].read_record()["finished"])])


def _choose(model: str, folder: ResultFolder, clips: tuple[str, ...], limit: int, domain: Domain) -> _Chosen:
    result = folder.read(adversarial=False)
    if missing := [clip for clip in clips if clip not in result.ids]:
        raise DataError(
            f"{folder.path}: this attack did not take '{missing[0]}'. Its {domain.noun}s have ids like {result.ids[0]}."
        )
    if clips:
        named = [int(np.flatnonzero(result.ids == clip)[0]) for clip in dict.fromkeys(clips)]
        return _Chosen(model, folder, result, named)
    rows = np.flatnonzero((result.success & result.correct).numpy())
    if not len(rows):
        log.warning(
            "%s: the attack fooled no %s that was classified correctly; drawing the others.", folder.path, domain.noun
        )
        rows = np.arange(len(result))
    sizes = result.sizes["mean"].numpy()[rows]
    typical = rows[np.lexsort((result.ids[rows], np.abs(sizes - np.median(sizes))))]
    return _Chosen(model, folder, result, list(typical[:limit]))


def _answers(store: Store, result: AttackResult, row: int) -> list[tuple[str, bool]]:
    """Before and after the attack: the prediction with its confidence, and whether it is wrong."""
    sides = (result.clean_prediction, result.clean_confidence), (result.prediction, result.confidence)
    names, label = store.description.classes, int(result.labels[row])
    return [(f"{names[int(given[row])]} ({sure[row]:.0%})", int(given[row]) != label) for given, sure in sides]


def _pair(store: Store, folder: ResultFolder, result: AttackResult, row: int) -> Pair:
    image, label = str(result.ids[row]), store.description.classes[int(result.labels[row])]
    clean, adversarial = (
        store.read(np.flatnonzero(store.ids == image))[0].numpy(),
        folder.adversarial_example(image).numpy(),
    )
    change = image_change({name: float(sizes[row]) for name, sizes in result.sizes.items()})
    captions, alarms = zip(*_answers(store, result, row), strict=True)
    return Pair(clean, adversarial, f"True class: {label} ({image})", captions, alarms, change)


def _upright(store: Store, row: int, clip: np.ndarray) -> tuple[np.ndarray, Floor | None]:
    """The rotation with which to draw a stored clip, and the floor that this levels.

    A pipeline that turned the clip has undone the camera's tilt, unless it tipped the clip further than any camera is.
    Those that go by the first pose do so if it lies or bends, and MS-G3D's also if it faces away.
    """
    back, unturned = store.rotations(np.array([row]))[0].double().numpy(), np.eye(clip.shape[-1])
    if not np.array_equal(back, unturned) and back[1, 1] > math.cos(math.radians(_TIPPED)):
        return unturned, None
    floor = tilted_floor(as_recorded(store, row, clip), store.motion.skeleton)
    return back @ floor.rotation if floor else back, floor


def _draw(
    output: Output,
    path: Path,
    store: Store,
    model: str,
    folder: ResultFolder,
    result: AttackResult,
    row: int,
    magnify: float,
) -> None:
    about, clip, label = store.description, str(result.ids[row]), int(result.labels[row])
    stored, (unit, length) = np.flatnonzero(store.ids == clip), store.motion.display_unit
    frames, fps = playback(store, int(stored[0]))
    both = store.read(stored)[0], folder.adversarial_example(clip)
    clean, adversarial = (each[:, :frames].double().numpy() for each in both)
    turn, floor = _upright(store, int(stored[0]), clean)
    clean, adversarial = clean @ turn, adversarial @ turn
    sides = (clean, "Clean"), (clean + magnify * (adversarial - clean), "Adversarial")
    before, after = (Panel(*side, *answer) for side, answer in zip(sides, _answers(store, result, row), strict=True))
    after = replace(after, displacement=np.linalg.norm(adversarial - clean, axis=-1) / length)
    mean, largest = (float(result.sizes[name][row]) / length for name in ("mean", "max"))
    footer = f"Joints moved {mean:.2f} {unit} on average, and {largest:.1f} {unit} at most"
    if magnify != 1:
        after = replace(after, title=f"Adversarial, magnified ×{magnify:g}", ghost=clean)
        footer += f"\nDrawn {magnify:g} times as large, over the clean pose in grey. Colours show true sizes."
    source = "synthetic motion" if about.synthetic else clip
    output.write(
        path,
        [before, after],
        store.motion.skeleton,
        fps=fps,
        heading=f"{_name(folder).upper()} against {model}: {about.classes[label]} ({source})",
        footer=footer + levelling_note(floor),
        unit=unit,
    )
