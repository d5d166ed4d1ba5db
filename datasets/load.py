"""From what a user names to a store: finding a prepared one, or recognising raw data and preparing it."""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import platformdirs

from skelbbc.core.errors import DataError, UsageError, suggestion
from skelbbc.core.files import digest
from skelbbc.core.progress import log
from skelbbc.datasets.catalog import NAMED, custom, how_to_get, toolkits
from skelbbc.datasets.catalog.labels import find_manifest
from skelbbc.datasets.catalog.synthetic import generator as synthetic
from skelbbc.datasets.files import CLIPS, PICKLES, Entry, could_be_motion, is_hidden, scan
from skelbbc.datasets.formats.reader import hints_for, needed_beside
from skelbbc.datasets.images import detect, published
from skelbbc.datasets.images import synthetic as synthetic_images
from skelbbc.datasets.images.builder import ImagePlan, build_images
from skelbbc.datasets.images.published import PUBLISHED
from skelbbc.datasets.options import DataOptions
from skelbbc.datasets.store.builder import Plan, build, refuse_damage
from skelbbc.datasets.store.reader import FORMAT, Store, is_from_later_release
from skelbbc.datasets.store.writer import tidy

VERSION = 2  # of the preparation: raise it when the same files and options would give other clips
SYNTHETIC = (*synthetic.SETS, synthetic_images.NAME)  # these need no files
_COMPANIONS = tuple(known.companion for known in NAMED.values() if known.companion)
_NAME = re.compile(r"\w[\w.+-]{0,99}")


def data_home() -> Path:
    """The folder where prepared stores are kept.

    Returns:
        The folder in `$SKELBBC_DATA`, or else the platform's user data folder. It may not exist yet.

    Example:
        >>> skelbbc.open_data("synthetic").path.parent.relative_to(data_home()).name
        'cache'
    """
    return Path(os.environ.get("SKELBBC_DATA") or platformdirs.user_data_dir("skelbbc", appauthor=False)).expanduser()


def replaced_stores() -> Path:
    """Where a store goes, under its fingerprint, when its name is prepared anew."""
    return data_home() / "replaced"


def _locate(source: str | Path) -> tuple[str | None, Path]:
    """The name that `source` could be, and its path."""
    name = source if isinstance(source, str) and _NAME.fullmatch(source) else None
    named = data_home() / f"{name}.h5"
    return name, named if name and named.is_file() else Path(source).expanduser()


def is_prepared(source: str | Path) -> bool:
    """Whether `source` is a store, and not raw data."""
    return _is_store(_locate(source)[1])


def open_data(source: str | Path, options: DataOptions | None = None, *, strict: bool = False) -> Store:
    """Open a dataset, preparing raw files on first use.

    Args:
        source: `synthetic`, `synthetic-fine` or `synthetic-images`; the name of a prepared dataset; a store file; or
            raw data: a folder, an archive or a file. A name wins over a path that is spelt the same, and `./name` is
            always the path.
        options: What raw files do not say, such as their units or skeleton, and how to prepare them.
        strict: Whether a damaged clip or image is an error. By default it is skipped and counted.

    Returns:
        A torch `Dataset` of `(input, label)` pairs that reads from disk as it goes.

    Example:
        >>> data = open_data("synthetic")
        >>> clip, label = data.split("test")[0]
        >>> clip.shape  # persons, frames, joints, axes
        torch.Size([1, 60, 25, 3])
    """
    options = options or DataOptions()
    name, path = _locate(source)
    if name in synthetic.SETS:
        options.only("synthetic motion", "frames")
        key = digest([FORMAT.version, VERSION, synthetic.VERSION, options.given])
        kind = synthetic.SETS[name]
        return _current(data_home() / "cache" / f"{name}-{key}.h5", key, lambda: synthetic.plan(options, kind))
    if name == synthetic_images.NAME:
        options.only("synthetic images")
        key = digest([FORMAT.version, VERSION, synthetic_images.VERSION])
        return _current(data_home() / "cache" / f"{name}-{key}.h5", key, synthetic_images.plan)
    if name in PUBLISHED and not path.exists():
        raise DataError(f"{name} is not prepared. {published.how_to_get(name)}")
    if name in NAMED and not path.exists():
        raise DataError(f"{name} is not prepared. {how_to_get(name)}")
    if name and not path.exists() and not path.suffix:
        names = {*SYNTHETIC, *NAMED, *PUBLISHED, *(store.stem for store in data_home().glob("*.h5"))}
        raise UsageError(f"'{source}' is neither a dataset's name nor a file or folder. {suggestion(name, names)}")
    if _is_store(path):
        options.only(f"{source}, which is prepared already. Give it to `skelbbc data prepare`, with the raw data")
        return Store(path)

    entries = _entries([path], options)
    stem = re.sub(r"[^\w.+-]+", "-", path.resolve().stem)[:60].strip(".") or "data"
    if images := detect.find([path], entries, data_home()):
        key = _key(None, images.entries, options)
        target = data_home() / "cache" / f"{images.known or stem}-{key}.h5"
        return _current(target, key, partial(images.plan, stem, path, options), strict=strict)
    known, key = _named_set(entries, options), _key(None, entries, options)
    name = known or stem
    strict = strict or (known is not None and NAMED[known].strict)
    target = data_home() / "cache" / f"{name}-{key}.h5"
    return _current(target, key, lambda: _motion_plan(name, known, path, entries, options), strict=strict)


def prepare(
    name: str,
    paths: str | Path | Sequence[str | Path],
    options: DataOptions | None = None,
    *,
    store_as: str | None = None,
    strict: bool = False,
    workers: int | None = None,
) -> Store:
    """Prepare raw data as a store in `data_home()`, which `open_data` then finds by name.

    The same call resumes a stopped job on clips, and does nothing if the store is up to date.

    Args:
        name: The store's name. A known one, such as `ntu120` or `cifar10`, selects that set's rules.
        paths: The folders, archives or files that hold the raw data.
        options: What the files do not say, such as their units or skeleton, and how to prepare them.
        store_as: Another name for the store, to keep a second version of a known set.
        strict: Whether a damaged clip or image is an error. By default it is skipped and counted.
        workers: The most processes that read files. The default is 8.

    Returns:
        The store.

    Example:
        >>> from pathlib import Path
        >>> data = skelbbc.open_data("synthetic")
        >>> for row, label in enumerate(["wave", "wave", "kick", "kick"]):
        ...     Path("clips", label).mkdir(parents=True, exist_ok=True)
        ...     np.save(f"clips/{label}/{row}.npy", data[row][0].numpy())
        >>> store = prepare("example", "clips", skelbbc.datasets.DataOptions(frames=32))
        >>> store.description.classes, store.shape
        (['kick', 'wave'], (1, 32, 25, 3))
    """
    options, name = options or DataOptions(), name.lower() if name.lower() in NAMED | PUBLISHED else name
    for chosen in (name, store_as or name):
        if not _NAME.fullmatch(chosen) or chosen in SYNTHETIC:
            raise UsageError(f"A dataset cannot be named '{chosen}'. Use other letters, digits and . + - _ signs.")
    found = [Path(path).expanduser() for path in ([paths] if isinstance(paths, str | Path) else paths)]
    if not found:
        advice = how_to_get(name) if name in NAMED else published.how_to_get(name) if name in PUBLISHED else ""
        raise UsageError(f"Give the path of the raw data. {advice}".strip())
    if _is_store(found[0]):
        Store(found[0])
        raise UsageError(f"{found[0]}: this is prepared already. Use it with --data, or copy it into {data_home()}.")
    images: detect.Found | None
    if name in PUBLISHED:
        entries, images = [], detect.find_published(name, found, data_home())
    else:
        entries = _entries(found, options)
        images = None if name in NAMED else detect.find(found, entries, data_home())

    def plan() -> Plan[Any] | ImagePlan:
        if images:
            return images.plan(name, found[0], options, workers)
        if name in NAMED and NAMED[name].is_overruled(options) and _has_own_labels(entries, options):
            log.warning("With these options it is your own data, without the split of %s.", NAMED[name].title)
            return _motion_plan(name, None, found[0], entries, options)
        try:
            return _motion_plan(name, name if name in NAMED else None, found[0], entries, options)
        except custom.Unlabelled:
            if not (known := _named_set(entries, options)):
                raise
            return _motion_plan(known, known, found[0], entries, options)

    target, key = data_home() / f"{store_as or name}.h5", _key(name, images.entries if images else entries, options)
    return _current(target, key, plan, strict=strict, workers=workers, keep=replaced_stores())


def _is_store(path: Path) -> bool:
    """Also true of a file that is nothing else, so that opening it says what is wrong."""
    if not path.is_file() or path.suffix.lower() in (*CLIPS, ".zip", ".npz", *PICKLES, *_COMPANIONS):
        return False
    if detect.is_image_file(path.name):
        return False
    if path.name.lower().endswith((".gz", ".xz", ".bz2", ".7z", ".rar")):
        raise DataError(f"{path}: of archives, only zip is read. Unpack it first.")
    try:
        with h5py.File(path, "r") as file:
            return "format" in file.attrs or "x" not in file
    except (OSError, KeyError, RuntimeError):
        return True


def _entries(paths: list[Path], options: DataOptions) -> list[Entry]:
    paths = list(dict.fromkeys(path.absolute() for path in paths))
    for file in [path for path in paths if path.is_file()]:
        beside = [Path(str(other)) for other in needed_beside(Entry.of(file), hints_for(options, None))]
        beside += _labels_beside(file)
        paths += [other for other in (*toolkits.companions(file), *beside) if other not in paths]
    return scan(paths, avoid=data_home(), wanted=_could_be_data)


def _could_be_data(name: str) -> bool:
    return could_be_motion(name) or (name.lower().endswith(_COMPANIONS) and not is_hidden(name))


def _labels_beside(clip: Path) -> list[Path]:
    """The file in which a named set keeps this clip's labels. Its name may differ in case."""
    file = Entry.of(clip)
    names = {f"{clip.stem}{e.companion}".lower() for e in NAMED.values() if e.companion and e.is_clip(file)}
    return [path for path in clip.parent.iterdir() if path.name.lower() in names] if names else []


def _has_own_labels(entries: list[Entry], options: DataOptions) -> bool:
    return bool(options.pattern or find_manifest(entries, options))


def _named_set(entries: list[Entry], options: DataOptions) -> str | None:
    """The named set that at least half of the clips are named for, unless a user has given them other labels."""
    if _has_own_labels(entries, options):
        return None
    count = sum(entry.suffix in CLIPS and entry.suffix != ".c3d" for entry in entries)
    for name, known in NAMED.items():
        if 2 * len(clips := list(filter(known.is_clip, entries))) >= max(count, 1) and known.claims(clips):
            return name
    return None


def _motion_plan(name: str, known: str | None, where: Path, entries: list[Entry], options: DataOptions) -> Plan[Any]:
    """Choose the catalog entry: the named set `known`, a set that another toolkit has prepared, or custom data."""
    if known and any(map(NAMED[known].is_clip, entries)):
        return NAMED[known].plan(known, where, entries, options)
    if toolkits.holds_one(entries):
        plan = toolkits.plan(name, where, entries, options)
        if known and not NAMED[known].accepts(known, plan.description):
            raise DataError(f"{where}: this is not {NAMED[known].title}. Prepare it under a name of your own.")
        return plan
    if known and not any(entry.suffix == ".c3d" for entry in entries):
        raise DataError(f"{where}: found no clips named like {NAMED[known].example}. {how_to_get(known)}")
    return custom.plan(name, where, entries, options)


def _key(name: str | None, entries: list[Entry], options: DataOptions) -> str:
    files = [digest([(str(e), e.size, e.stamp) for e in entries[n : n + 1000]]) for n in range(0, len(entries), 1000)]
    named = [(entry.size, entry.stamp) for entry in map(Entry.of, options.files)]
    return digest([FORMAT.version, VERSION, name, options.given, files, named])


def _current(
    path: Path,
    key: str,
    plan: Callable[[], Plan[Any] | ImagePlan],
    *,
    strict: bool = False,
    workers: int | None = None,
    keep: Path | None = None,
) -> Store:
    """The store at `path`, which is made first unless it has this key."""
    try:
        store = Store(path) if path.exists() else None
    except DataError:
        if is_from_later_release(path):
            raise
        store = None
    if store is None or store.description.key != key or toolkits.is_outdated(store.description):
        made = plan()
        made = replace(made, description=replace(made.description, key=key))
        if isinstance(made, ImagePlan):
            store = build_images(made, path, strict=strict, keep=keep)
        else:
            store = build(made, path, key, strict=strict, workers=workers, keep=keep)
        for note in store.description.notes:
            log.info("%s", note)
    else:
        tidy(store)
    for warning in store.description.warnings:
        log.warning("%s", warning)
    refuse_damage(store.description.skipped if strict else ())
    if damaged := sum(entry["damaged"] for entry in store.description.skipped):
        log.warning("Skipped as damaged: %d. `skelbbc data info` lists them; --strict stops at the first.", damaged)
    return store
