"""Time the drawing and writing of a 60-frame clip beside its perturbed copy, in each format.

python benchmarks/render.py [--repeats 5] [--formats gif mp4 png svg pdf]
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from timing import hardware, race

from skelbbc import viz
from skelbbc.datasets import open_data


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--formats", nargs="+", default=["gif", "mp4", "png", "svg", "pdf"])
    options, store = parser.parse_args(), open_data("synthetic")
    one = store[0][0][:1].numpy()
    print(hardware())
    for clean in (one, np.concatenate([one, one + np.array([1, 0, 0])])):
        change = np.random.default_rng(0).normal(0, 0.003, clean.shape)
        moved = viz.Panel(clean + change, "Adversarial", displacement=1000 * np.linalg.norm(change, axis=-1))
        for kind in options.formats:
            write = {"gif": viz.write_gif, "mp4": viz.write_mp4}.get(kind, viz.write_strip)
            with tempfile.TemporaryDirectory() as folder:
                path = Path(folder, f"clip.{kind}")
                step = partial(write, path, [viz.Panel(clean, "Clean"), moved], store.description.skeleton)
                (time,) = race([step], options.repeats)
                print(f"{kind}, {len(clean)} person(s): {time / 1000:.2f} s, {path.stat().st_size / 1000:.0f} kB")


if __name__ == "__main__":
    main()
