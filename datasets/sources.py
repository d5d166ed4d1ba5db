"""From what a user names with `--data` to a store, preparing it on first use."""

import os
import re
from pathlib import Path

import platformdirs

from skelbbc.core.errors import DataError, UsageError, suggestion
from skelbbc.core.files import digest
from skelbbc.datasets import synthetic, utd_mhad
from skelbbc.datasets.prepare import assign_splits, prepare_clip, steps
from skelbbc.datasets.store import FORMAT, Clip, Description, Store, write_store
from skelbbc.motion import NTU
from skelbbc.motion.resample import FRAMES


def data_home() -> Path:
    """Where prepared stores are kept."""
    return Path(os.environ.get("SKELBBC_DATA") or platformdirs.user_data_dir("skelbbc", appauthor=False)).expanduser()


def open_data(source: str | Path) -> Store:
    """Open `synthetic`, a store by name, a store file, or a folder of raw data.

    A name wins over a path that is spelt the same; `./name` is always the path.
    """
    is_name = isinstance(source, str) and re.fullmatch(r"[\w-]+", source)
    if is_name and source == "synthetic":
        return _synthetic()
    if is_name and (named := data_home() / f"{source}.h5").is_file():
        return Store(named)
    path = Path(source).expanduser()
    if path.is_dir():
        return _raw_folder(path)
    if path.suffix.lower() == ".mat" and path.exists():
        raise DataError(f"{path}: this is a single clip. Give the folder that holds the whole dataset.")
    if path.exists():
        return Store(path)
    if not is_name:
        raise DataError(f"{path}: there is no such file or folder.")
    if source == "utd-mhad":
        raise DataError("UTD-MHAD is not included. Unpack its publisher's Skeleton.zip, and give that folder's path.")
    names = {"synthetic", "utd-mhad", *(store.stem for store in data_home().glob("*.h5"))}
    raise UsageError(f"'{source}' is neither a dataset's name nor a file or folder. {suggestion(str(source), names)}")


def _cache(name: str, content: object) -> Path:
    return data_home() / "cache" / f"{name}-{digest([FORMAT.version, steps(FRAMES), content])}.h5"


def _raw_folder(folder: Path) -> Store:
    files = utd_mhad.find_files(folder).values()
    path = _cache("utd-mhad", [(str(file.resolve()), file.stat().st_size, file.stat().st_mtime_ns) for file in files])
    return Store(path) if path.exists() else utd_mhad.prepare(folder, path)


def _synthetic() -> Store:
    """Odd subjects train and even ones test. The generator's seed is fixed, so `--seed` does not change the data."""
    path = _cache("synthetic", synthetic.VERSION)
    if path.exists():
        return Store(path)
    raw, labels, subjects = (values.numpy() for values in synthetic.generate(frames=FRAMES))
    ids = [f"synthetic-{row:04d}" for row in range(len(raw))]
    splits = assign_splits(ids, labels.tolist(), (subjects % 2 == 1).tolist())

    def clip(row: int) -> Clip:
        joints, origin = prepare_clip(ids[row], raw[row], NTU, FRAMES)
        return Clip(ids[row], joints, labels[row], str(subjects[row]), splits[row], FRAMES, origin)

    made = [f"generate synthetic motion, version {synthetic.VERSION}", *steps(FRAMES)]
    description = Description("synthetic", synthetic.CLASSES, NTU, synthetic.FPS, made, synthetic=True)
    return write_store(path, description, map(clip, range(len(raw))))
