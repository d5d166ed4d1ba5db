"""HDF5 files that carry a format version, appear whole or not at all, and fail with one clear message."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import h5py

from skelbbc.core.errors import DataError, reason
from skelbbc.core.files import Format, atomic


@contextmanager
def writing(path: Path, kind: Format) -> Iterator[h5py.File]:
    with atomic(path) as partial, h5py.File(partial, "w", libver="v110") as file:  # that layout checksums its index
        file.attrs.update(kind.header)
        yield file


@contextmanager
def explained(path: Path, kind: Format, advice: str) -> Iterator[None]:
    """Turn the many errors that a damaged file can cause into one `DataError`."""
    try:
        yield
    except DataError:
        raise
    except (OSError, KeyError, ValueError, TypeError, RuntimeError) as error:
        raise DataError(f"{path}: cannot read this as a skelbbc {kind.name} ({reason(error)}). {advice}") from None


@contextmanager
def reading(path: Path, kind: Format, advice: str) -> Iterator[h5py.File]:
    with explained(path, kind, advice), h5py.File(path, "r") as file:
        kind.check(path, dict(file.attrs))
        yield file
