"""Time the NTU parser and the store's batched reading against their plain forms, on synthetic files.

python benchmarks/loaders.py [--files 100] [--repeats 5]
"""

import argparse
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from ntu_data import BATCH, parsers, write_files
from timing import hardware, race

from skelbbc import datasets
from skelbbc.motion import NTU
from skelbbc.training.loop import batch_rows


def parsing(folder: Path, files: int, repeats: int) -> None:
    steps = list(parsers(write_files(folder / "raw", files)).values())
    *plains, ours = (taken / files for taken in race(steps, repeats))
    for fields, taken in zip(("all 12 fields", "x, y and z only"), plains, strict=True):
        print(f"| Parsing an NTU file | A line at a time, {fields} | {taken:.2f} | {ours:.2f} | {taken / ours:.1f} |")


def reading(folder: Path, count: int, repeats: int) -> None:
    random = np.random.default_rng(0)
    about = datasets.Description("synthetic", ["a", "b"], NTU, 30, [], synthetic=True)
    clips = (
        datasets.Clip(f"{n:020}", random.random((2, 60, 25, 3), np.float32), n % 2, "1", "train", 60, np.zeros(3))
        for n in range(count)
    )
    examples = datasets.write_store(folder / "store.h5", about, clips).split("train")
    rows = batch_rows(count, BATCH, 0, 0)
    steps = lambda: torch.stack([examples[row][0] for row in rows]), lambda: examples.batch(rows).inputs
    torch.testing.assert_close(steps[0](), steps[1]())
    taken, ours = race(steps, 10 * repeats)
    print(f"| Reading {BATCH} shuffled clips | A clip at a time | {taken:.2f} | {ours:.2f} | {taken / ours:.1f} |")


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--files", type=int, default=100)
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args(arguments)
    print(f"{hardware()}\nSynthetic files, in the system's cache\n")
    print("| Job | Plain form | Plain (ms) | Ours (ms) | Ratio |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        parsing(Path(scratch), options.files, options.repeats)
        reading(Path(scratch), BATCH * options.files // 4, options.repeats)


if __name__ == "__main__":
    main()
