"""The one loop that prepares a store: in parallel, a shard at a time, and from where a stopped job left off.

It also keeps the account of what is skipped.
"""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Generic, TypedDict, TypeVar

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from skelbbc.core.errors import DataError, SkelbbcError, reason
from skelbbc.core.files import atomic
from skelbbc.core.progress import log, track
from skelbbc.datasets.formats.text import plain_name
from skelbbc.datasets.store.reader import Clip, Description, Skipped, Store
from skelbbc.datasets.store.splits import Index, Texts, with_validation
from skelbbc.datasets.store.workers import cores, map_in_workers
from skelbbc.datasets.store.writer import staged, write_store
from skelbbc.datasets.transforms.persons import doubts_about

J = TypeVar("J")

MAX_WORKERS = 8  # by default; more wait for the disk
_SHOWN = 10  # damaged clips that get a warning each
_ARRAYS = ("joints", "scores", "origin", "rotation")


@dataclass(frozen=True)
class Plan(Generic[J]):
    """How one dataset is read. A job is a file or a row, and prints as its name."""

    description: Description
    frames: int
    jobs: Sequence[J]
    read: Callable[[J], Iterable[Clip | DataError]]  # `Flow.clips`: raises for a bad job, yields for a bad part
    divide: Callable[[Index], tuple[Texts, list[str]]] = with_validation
    persons: int = 1  # at least
    per_shard: int = 256
    parallel: bool = True


def build(
    plan: Plan[J], path: Path, key: str, *, strict: bool = False, workers: int | None = None, keep: Path | None = None
) -> Store:
    """Write the store at `path`. `key` stands for the raw files and the options: shards with another are stale.

    A different store that is at `path` already goes to the folder `keep`, as runs may need it.
    """

    def make(work: Path) -> Store:
        for stale in work.glob("[!.]*"):
            if not stale.name.startswith(key):
                stale.unlink()
        shards = [work / f"{key}-{start}" for start in range(0, len(plan.jobs), plan.per_shard)]
        refuse_damage(plan.description.skipped if strict else ())
        _fill(plan, shards, strict, workers)
        return _gather(plan, shards, work / "store.h5", strict)

    return staged(path, make, keep)


class _Work(Generic[J]):
    """The missing shards."""

    def __init__(self, plan: Plan[J], shards: list[Path], strict: bool) -> None:
        self.plan, self.strict = plan, strict
        self.missing = [(number, shard) for number, shard in enumerate(shards) if not _is_whole(shard)]

    def __len__(self) -> int:
        return len(self.missing)

    def write(self, place: int) -> Exception | None:
        """An error is returned, as raising it would wrap it in a traceback."""
        number, shard = self.missing[place]
        try:
            self._write(shard, self.plan.jobs[number * self.plan.per_shard : (number + 1) * self.plan.per_shard])
        except (SkelbbcError, OSError, MemoryError) as error:
            return error
        return None

    def _write(self, shard: Path, jobs: Sequence[J]) -> None:
        clips, skipped = [], []
        for job in jobs:
            try:
                results = list(self.plan.read(job))
            except DataError as error:
                results = [error]
            clips += [result for result in results if isinstance(result, Clip)]
            skipped += [skip(job, result) for result in results if isinstance(result, DataError)]
            refuse_damage(skipped if self.strict else ())
        arrays: dict[str, NDArray[np.generic]] = {}
        rows = []
        for row, clip in enumerate(clips):
            parts = {name: value for name, value in vars(clip).items() if value is not None}
            arrays |= {f"{row}.{name}": np.ascontiguousarray(parts[name]) for name in _ARRAYS if name in parts}
            rows.append(parts | {name: parts[name].shape for name in _ARRAYS if name in parts})
        with atomic(shard) as partial:
            partial.write_bytes(save(arrays, {"index": json.dumps({"clips": rows, "skipped": skipped})}))


def _fill(plan: Plan[J], shards: list[Path], strict: bool, workers: int | None) -> None:
    work, title = _Work(plan, shards, strict), f"Reading {plan.description.name}"
    if done := len(shards) - len(work):
        log.info("%s: resuming after %d of %d parts", title, done, len(shards))
    count = min(workers or MAX_WORKERS, cores()) if plan.parallel else 1
    with closing(map_in_workers(work.write, len(work), count)) as results, track(title, len(shards), done) as report:
        for finished, error in enumerate(results, done + 1):
            if error is not None:
                raise error
            report(finished, "")


class _ShardIndex(TypedDict):
    clips: list[dict[str, Any]]  # the fields of each `Clip` as JSON, with the shape in place of each array
    skipped: list[Skipped]


def _open(shard: Path) -> tuple[safe_open, _ShardIndex]:
    try:
        file = safe_open(shard, "numpy")
        return file, json.loads(file.metadata()["index"])
    except (SafetensorError, ValueError) as error:
        raise DataError(f"{shard}: this part of a stopped job is damaged ({reason(error)}). Try again.") from None


def _is_whole(shard: Path) -> bool:
    try:
        return shard.exists() and bool(_open(shard))
    except DataError:
        return False


def _gather(plan: Plan[J], shards: list[Path], path: Path, strict: bool) -> Store:
    about, rows, persons, padded = plan.description, [], plan.persons, False
    skipped, unrestorable, counts = list(about.skipped), [], Counter[str]()
    sum_of_frames = 0
    for shard in shards:
        index = _open(shard)[1]
        skipped += index["skipped"]
        for clip in index["clips"]:
            rows.append((clip["label"], clip["subject"], clip["recording"] or clip["id"], clip["split"]))
            sum_of_frames += clip["length"]
            counts.update(clip.get("counts", {}))
            unrestorable += [] if clip.get("restorable", True) else [clip["id"]]
            persons, padded = max(persons, clip["joints"][0]), padded or clip["joints"][1] < plan.frames
    report_damage(about.name, "clips", skipped, len(rows), strict)

    if unrestorable:
        about = replace(
            about, source={**about.source, "differs": {"count": len(unrestorable), "example": unrestorable[0]}}
        )
    splits, notes = plan.divide(Index(*map(np.array, zip(*rows, strict=True))))
    notes += [f"The {name} split is empty." for name in ("train", "test") if name not in splits]
    del rows

    def clips(report: Callable[[float, str], None]) -> Iterator[Clip]:
        parts = iter(splits.tolist())
        for finished, shard in enumerate(shards, 1):
            file, index = _open(shard)
            for row, clip in enumerate(index["clips"]):
                arrays = {name: file.get_tensor(f"{row}.{name}") for name in _ARRAYS if name in clip}
                yield Clip(**clip | arrays | {"split": next(parts)})
            report(finished, "")

    with track("Writing the store", len(shards)) as report:
        warnings = [*about.warnings, *doubts_about(counts, sum_of_frames)]
        about = replace(about, skipped=skipped, notes=[*about.notes, *notes], warnings=warnings, counts=dict(counts))
        return write_store(path, about, clips(report), pad_to=(persons, plan.frames), compress=padded)


def skip(source: object, error: DataError) -> Skipped:
    """The entry of `Description.skipped` for a damaged clip or image."""
    return left_out(source, str(error).removeprefix(f"{source}: ")) | {"damaged": True}


def left_out(source: object, why: str) -> Skipped:
    """An entry for a clip that is not damaged, so that `strict` lets it pass."""
    return {"source": plain_name(str(source)), "reason": plain_name(why), "damaged": False}


def refuse_damage(skipped: Iterable[Skipped]) -> None:
    for entry in skipped:
        if entry["damaged"]:
            raise DataError(f"{entry['source']}: {entry['reason']}")


def report_damage(name: str, what: str, skipped: Sequence[Skipped], usable: int, strict: bool) -> None:
    """Warn of the damaged ones. Raise instead if `strict`, or if nothing is `usable`."""
    damaged = [entry for entry in skipped if entry["damaged"]]
    if strict or (len(damaged) == 1 and not usable):
        refuse_damage(damaged)
    if not usable:
        first = " The first: {source}: {reason}".format(**damaged[0]) if damaged else ""
        raise DataError(f"None of the {len(skipped)} {what} of {name} can be used.{first}")
    for entry in damaged[:_SHOWN]:
        log.warning("Skipped %s: %s", entry["source"], entry["reason"])
