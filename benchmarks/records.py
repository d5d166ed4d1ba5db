"""The records in `results/`, from which `tables.py` writes the benchmark's tables."""

import json
import subprocess
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import NotRequired, TypedDict, cast

import torch
from timing import CPU, hardware
from torch import Tensor

import skelbbc
from skelbbc.core.errors import DataError
from skelbbc.core.files import atomic

ROOT = Path(__file__).resolve().parents[1]
RESULTS = ROOT / "benchmarks" / "results"


class Provenance(TypedDict):
    commit: str  # ends in "+changes" if the source differed from it
    version: str
    torch: str
    hardware: str
    time: str  # when the record was made, in UTC


class UnderBudget(TypedDict):
    """The figures at one L∞ budget."""

    robust_accuracy: float
    certified_accuracy: NotRequired[float]
    reliable: bool
    alarms: list[str]
    outcomes: str  # see `encode`


class Basar(TypedDict):
    count: int
    queries: int
    fooled: int  # of the clips that were classified correctly
    mean_distance: float | None  # its `l` over the fooled clips, in metres


class Row(Provenance):
    """One model of the robustness benchmark. Accuracies are fractions."""

    data: str
    classifier: str
    defense: str  # "none" for the victim
    seed: int
    count: int
    size: str
    frames: int
    settings: dict[str, str]  # those that differ from the defaults
    fingerprint: str  # of the prepared data
    clips: str  # a digest of the test clips' ids, in the order of the outcomes
    suite: str
    clean_accuracy: float
    clean_outcomes: str
    lost_classes: list[str]
    budgets: dict[str, UnderBudget]
    basar: Basar
    training_seconds: float | None  # CPU time, or on a GPU wall time; a defence's is without its victim's
    prediction_seconds: float  # for a clip, in a batch


def provenance(device: torch.device = CPU) -> Provenance:
    def git(*arguments: str) -> str:
        return subprocess.run(["git", *arguments], cwd=ROOT, capture_output=True, text=True).stdout.strip()

    changed = git("status", "--porcelain", "--", "*.py", "*.cpp", ":!tests")
    return {
        "commit": (git("rev-parse", "--short=10", "HEAD") or "unknown") + "+changes" * bool(changed),
        "version": skelbbc.__version__,
        "torch": torch.__version__,
        "hardware": hardware(device),
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
    }


def encode(accuracy: Tensor) -> str:
    """A character for each clip: its accuracy in tenths, in hexadecimal. So 0 is wrong, and a is right."""
    return "".join(f"{tenths:x}" for tenths in (10 * accuracy.float()).round().int().tolist())


def decode(outcomes: str) -> Tensor:
    return torch.tensor([int(each, 16) for each in outcomes], dtype=torch.float64) / 10


def name(data: str, classifier: str, defense: str, seed: int) -> str:
    """Of a row, and with `.json` of its record."""
    return f"{data}_{classifier}_{defense}_seed{seed}"


def write(path: Path, record: Mapping[str, object]) -> None:
    with atomic(path) as partial:
        partial.write_text(json.dumps(record, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")


def read(path: Path) -> Row:
    try:
        row = json.loads(path.read_text(encoding="utf-8"))
    except ValueError as error:
        raise DataError(f"{path}: is no record ({error}). Delete it, and run its row again.") from None
    if missing := sorted(Row.__required_keys__ - set(row if isinstance(row, dict) else ())):
        raise DataError(f"{path}: lacks {', '.join(missing)}. Delete it, and run its row again.")
    return cast(Row, row)


def rows(folder: Path = RESULTS) -> list[Row]:
    return [read(path) for path in sorted(folder.glob("*.json"))]


def write_groups(folder: Path, clips: str, groups: Sequence[int]) -> None:
    """For each of these test clips, the number of its person and action. Takes that share one are not independent."""
    write(folder / "groups" / f"{clips}.json", {"groups": " ".join(map(str, groups))})


def read_groups(clips: str) -> Tensor:
    text = (RESULTS / "groups" / f"{clips}.json").read_text(encoding="utf-8")
    return torch.tensor(list(map(int, json.loads(text)["groups"].split())))
