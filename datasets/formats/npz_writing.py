"""Writing an `.npz` file whose large arrays are never whole in memory."""

import zipfile
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Large:
    blocks: Iterable[Any]
    shape: tuple[int, ...]
    dtype: str = "<f4"


def write_arrays(path: Path, small: Mapping[str, Any], large: Mapping[str, Large]) -> None:
    with zipfile.ZipFile(path, "w") as archive:
        for name, values in small.items():
            with archive.open(f"{name}.npy", "w") as file:
                np.save(file, np.asarray(values), allow_pickle=False)
        for name, array in large.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                header = {"descr": array.dtype, "fortran_order": False, "shape": array.shape}
                np.lib.format.write_array_header_1_0(file, header)
                for block in array.blocks:
                    file.write(np.asarray(block).astype(array.dtype, copy=False).tobytes())
