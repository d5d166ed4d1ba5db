"""An attack's results on disk: a folder of immutable HDF5 shards, one for each finished batch."""

import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from skelbbc.attacks.engine.precision_note import PrecisionNote
from skelbbc.attacks.engine.result import AttackResult
from skelbbc.core.errors import DataError
from skelbbc.core.files import Format, digest
from skelbbc.core.hdf5 import put, reading, writing

FORMAT = Format("attack result", 1)
_ADVICE = "Delete it, and run the attack again to replace it."


class ResultFolder:
    """An attack's results on disk: an HDF5 shard for each finished batch, and `attack.json`, which says what was run.

    That record is written last, so a folder without it is unfinished.

    Args:
        path: The folder. It is made when the first result is added.

    Example:
        >>> from pathlib import Path
        >>> model, images = nn.Flatten(), torch.tensor([[0.51, 0.49], [0.8, 0.2]]).view(2, 1, 1, 2)
        >>> result = skelbbc.attacks.FGSM(skelbbc.image.ImageDomain())(model, images, torch.tensor([0, 0]))
        >>> ResultFolder(Path("results")).add(result)
        >>> ResultFolder(Path("results")).read().success
        tensor([ True, False])
    """

    def __init__(self, path: Path) -> None:
        self.path, self.record = path, path / "attack.json"
        self.precision = PrecisionNote(path)

    @classmethod
    def keyed(cls, parent: Path, name: str, key: Mapping[str, object]) -> "ResultFolder":
        """The folder for all that `key` describes, so that nothing stale is reused."""
        return cls(parent / f"{name}-{digest(key)}")

    def finish(self, record: Mapping[str, object]) -> None:
        noted = {"precision": precision} if (precision := self.precision.read()) else {}
        FORMAT.write_json(self.record, {**record, **noted, "finished": time.time()})

    def read_record(self) -> dict[str, Any]:
        return FORMAT.read_json(self.record, required=("attack", "finished"), advice=_ADVICE)

    @property
    def shards(self) -> list[Path]:
        return sorted(self.path.glob("shard-*.h5"))

    def add(self, result: AttackResult) -> None:
        with writing(self.path / f"shard-{digest(result.ids.tolist())}.h5", FORMAT) as file:
            columns = {name: getattr(result, name).numpy() for name in result.tensor_fields()}
            columns |= {f"sizes/{name}": size.numpy() for name, size in result.sizes.items()}
            put(file, columns | {"ids": np.char.encode(result.ids, "utf-8")})

    def ids(self) -> NDArray[np.str_]:
        """The examples that are done."""
        found = [np.array([], dtype=np.str_)]
        for shard in self.shards:
            with reading(shard, FORMAT, _ADVICE) as file:
                found.append(_ids(file))
        return np.concatenate(found)

    def read(self, *, adversarial: bool = True) -> AttackResult:
        """All results, in no particular order. Without `adversarial`, that column is left empty."""
        return AttackResult.join(list(self.parts(adversarial=adversarial)))

    def parts(self, *, adversarial: bool = True) -> Iterator[AttackResult]:
        """The rows of `read` in the same order, one shard at a time."""
        if not (shards := self.shards):
            raise DataError(f"{self.path}: holds no results. Run the attack again.")
        return self._counted(_read_shard(shard, adversarial) for shard in shards)

    def _counted(self, parts: Iterator[AttackResult]) -> Iterator[AttackResult]:
        """A finished attack that has lost a shard must not pass for a smaller one."""
        count, expected = 0, self.record.exists() and self.read_record().get("summary", {}).get("count")
        for part in parts:
            count += len(part)
            yield part
        if count < (expected or 0):
            raise DataError(f"{self.path}: holds only {count} of its {expected} results. Run the attack again.")

    def adversarial_example(self, example: str) -> Tensor:
        """The adversarial example that has this id, without loading the others."""
        for shard in self.shards:
            with reading(shard, FORMAT, _ADVICE) as file:
                for row in np.flatnonzero(_ids(file) == example):
                    return torch.from_numpy(file["adversarial"][row])
        raise DataError(f"{self.path}: holds no result for '{example}'.")


def _ids(file: h5py.File) -> NDArray[np.str_]:
    return np.char.decode(file["ids"][:], "utf-8")


def _read_shard(path: Path, adversarial: bool) -> AttackResult:
    with reading(path, FORMAT, _ADVICE) as file:
        columns = {
            name: torch.from_numpy(file[name][:]) if adversarial or name != "adversarial" else torch.empty(0)
            for name in AttackResult.tensor_fields()
        }
        sizes = {name: torch.from_numpy(values[:]) for name, values in file["sizes"].items()}
        return AttackResult(ids=_ids(file), sizes=sizes, **columns)
