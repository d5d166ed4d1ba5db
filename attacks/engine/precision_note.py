"""A job's note of the precision of its gradients, by which it keeps that choice when it is resumed."""

from pathlib import Path
from typing import Literal

from skelbbc.core.files import Format

Precision = Literal["float32", "bfloat16", "bfloat16, then float32"]

FORMAT = Format("precision note", 1)


class PrecisionNote:
    """A file in the folder of an attack's results. A job that never tried bfloat16 has none.

    Without a folder, the note lasts as long as this object.
    """

    def __init__(self, folder: Path | None = None) -> None:
        self.folder = folder
        self._written: Precision | None = None

    def files(self) -> list[Path]:
        return [] if self.folder is None else [self.folder / "precision.json"]

    def read(self) -> Precision | None:
        for path in filter(Path.exists, self.files()):
            found: Precision = FORMAT.read_json(path, ("precision",), "Run the attack again with --force.")["precision"]
            return found
        return self._written

    def write(self, precision: Precision) -> None:
        """Once one process of a job has left bfloat16, the note keeps saying so."""
        if (kept := self.read()) not in (precision, "bfloat16, then float32"):
            self._written = "bfloat16, then float32" if kept == "float32" else precision
            for path in self.files():
                FORMAT.write_json(path, {"precision": self._written})

    def job_has_begun(self) -> bool:
        return self.folder is not None and any([*self.folder.glob("shard-*.h5"), *self.folder.glob("checkpoint*.pt")])

    def used_bfloat16(self) -> bool:
        return self.read() not in (None, "float32")
