"""How many cameras one core keeps up with: JSON lines of two persons, through a `Predictor` for each camera."""

import argparse
import json
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from timing import hardware
from workloads import clips

import skelbbc
from skelbbc.datasets import DataOptions
from skelbbc.datasets.keypoints.frames import parse_line

FPS, WINDOW = 30, 60


def _barely_trained(folder: Path, size: str, defenses: Sequence[str]) -> str:
    """A run whose models have their usual sizes and two persons' places."""
    for number, clip in enumerate(clips(16, persons=2).inputs):
        (folder / f"clips/{number % 4}").mkdir(parents=True, exist_ok=True)
        np.save(folder / f"clips/{number % 4}/{number}.npy", clip.numpy())
    run = folder / "run"
    skelbbc.runs.train(folder / "clips", run=run, size=size, defense="none", settings={"epochs": 1}, device="cpu")
    for name in defenses:
        skelbbc.runs.defend(name, run=run, settings={"epochs": 10}, device="cpu")
    return str(run)


def _lines(frames: int) -> list[bytes]:
    """Two persons who sway past each other, listed in a random order, with one joint in fifty lost."""
    random, pair = np.random.default_rng(0), clips(2).inputs[:, 0].numpy().astype(np.float64)
    people = np.resize(np.concatenate([pair, pair[:, ::-1]], 1).swapaxes(0, 1), (frames, 2, 25, 3))
    people[..., 0] += np.cos(np.arange(frames) / 50)[:, None, None] * [[1], [-1]]
    listed = [random.permutation(frame).round(4).tolist() for frame in people]
    lossy = ([[None if random.random() < 0.02 else joint for joint in body] for body in frame] for frame in listed)
    return [json.dumps(frame).encode() for frame in lossy]


def _cost(predictors: Sequence[skelbbc.Predictor], lines: Sequence[bytes]) -> tuple[float, int]:
    """CPU seconds after the first window, and the results in that time."""
    for line in lines[:WINDOW]:
        for predictor in predictors:
            predictor.push(parse_line(line))
    start, count = time.process_time(), 0
    for line in lines[WINDOW:]:
        for predictor in predictors:
            if result := predictor.push(parse_line(line)):
                assert result["label"] is not None, result["warning"]
                json.dumps(result)
                count += 1
    return time.process_time() - start, count


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--size", default="small", help="of the ST-GCN")
    parser.add_argument("--defenses", nargs="+", default=["guard", "certified-guard"])
    parser.add_argument("--strides", nargs="+", type=int, default=[30, 10], help="in frames")
    parser.add_argument("--cameras", type=int, default=10)
    parser.add_argument("--seconds", type=int, default=10, help="of video from each camera")
    parser.add_argument("--device", default="cpu")
    options, threads = parser.parse_args(arguments), torch.get_num_threads()
    torch.set_num_threads(1)
    print(hardware(torch.device(options.device)))
    print(f"Synthetic motion, {options.cameras} cameras at {FPS} fps, windows of {WINDOW}, a {options.size} ST-GCN\n")
    print("| Model | Stride | CPU for a result (ms) | Times real time | Cameras on one core |\n|---|---|---|---|---|")
    lines = _lines(WINDOW + FPS * options.seconds)
    with tempfile.TemporaryDirectory() as scratch:
        run = _barely_trained(Path(scratch), options.size, options.defenses)
        for name in options.defenses:
            for stride in options.strides:
                cut = DataOptions(window=WINDOW, stride=stride)
                cameras = [
                    skelbbc.Predictor(run, name, data_options=cut, device=options.device)
                    for _ in range(options.cameras)
                ]
                spent, results = _cost(cameras, lines)
                ratio = options.seconds / spent
                print(
                    f"| {name} | {stride} | {1000 * spent / results:.1f} | {ratio:.1f} | {ratio * len(cameras):.0f} |"
                )
    torch.set_num_threads(threads)


if __name__ == "__main__":
    main()
