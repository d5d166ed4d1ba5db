"""Time models that have no folded form, as an attack prepares them, against the same in eval mode.

python benchmarks/custom_models.py [--batch-size 32] [--cpu-time]
"""

import argparse
from collections.abc import Sequence
from itertools import pairwise

import torch
import workloads
from timing import gradient_pass, hardware, query_pass, race
from torch import Tensor, nn

from skelbbc.core import bfloat16, tuning
from skelbbc.core.examples import Batch
from skelbbc.core.models import freeze
from skelbbc.core.trial import Trial
from skelbbc.image import ImageDomain


def unit(convolution: nn.Conv1d | nn.Conv2d) -> nn.Sequential:
    norm = nn.BatchNorm2d if isinstance(convolution, nn.Conv2d) else nn.BatchNorm1d
    return nn.Sequential(convolution, norm(convolution.out_channels), nn.ReLU())


class GraphNetwork(nn.Module):
    """As skeleton models are usually written: channels first, with an einsum for the graph."""

    def __init__(self, widths: Sequence[int] = (3, 32, 64, 64)) -> None:
        super().__init__()
        pairs = list(pairwise(widths))
        self.graph = nn.Parameter(torch.rand(25, 25) / 12)
        self.spatial = nn.ModuleList(unit(nn.Conv2d(before, width, 1)) for before, width in pairs)
        self.temporal = nn.ModuleList(unit(nn.Conv2d(width, width, (5, 1), (2, 1), (2, 0))) for _, width in pairs)
        self.head = nn.Linear(widths[-1], 60)

    def forward(self, clips: Tensor) -> Tensor:
        hidden = clips[:, 0].permute(0, 3, 1, 2).contiguous()
        for spatial, temporal in zip(self.spatial, self.temporal, strict=True):
            hidden = temporal(spatial(torch.einsum("nctv,vw->nctw", hidden, self.graph)))
        return self.head(hidden.mean((2, 3)))


class TemporalNetwork(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.body = nn.Sequential(*(unit(nn.Conv1d(before, 128, 5, padding=2)) for before in (75, 128, 128)))
        self.head = nn.Linear(128, 60)

    def forward(self, clips: Tensor) -> Tensor:
        return self.head(self.body(clips[:, 0].flatten(2).mT).mean(2))


def image_network() -> nn.Module:
    stages = [(3, 32), (32, 64), (64, 128)]
    layers = [
        each for before, width in stages for each in (unit(nn.Conv2d(before, width, 3, padding=1)), nn.MaxPool2d(2))
    ]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(128 * 4 * 4, 10))


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--cpu-time", action="store_true", help="for one thread of a machine that has other work")
    options = parser.parse_args(arguments)
    torch.manual_seed(0)
    clips, images = workloads.clips(options.batch_size), torch.rand(options.batch_size, 3, 32, 32)
    cases = {
        "A graph network": (GraphNetwork(), workloads.DOMAIN, clips.inputs),
        "A temporal CNN": (TemporalNetwork(), workloads.DOMAIN, clips.inputs),
        "An image CNN": (image_network(), ImageDomain(), images),
    }

    print(f"{hardware()}, torch {torch.__version__}; {options.batch_size} synthetic examples\n")
    print("| Model | Pass | In | Plain (ms) | Tuned (ms) | Ratio |\n|---|---|---|---|---|---|")
    for name, (model, domain, inputs) in cases.items():
        for kind, one_pass in ("gradient", gradient_pass), ("query", query_pass):
            trial = Trial.within(domain, Batch(inputs, clips.labels), kind == "gradient")
            plain, fast = freeze(model), tuning.tuned(freeze(model), trial)
            tuning.add_bfloat16_switch(fast, trial)
            rounded = trial.gradients and bfloat16.is_faster_in_bfloat16(fast, trial)
            bfloat16.set_bfloat16(fast, rounded)
            steps = one_pass(plain, inputs), one_pass(fast, inputs)
            slow, quick = race(steps, options.repeats, cpu_time=options.cpu_time)
            precision = "bfloat16" if rounded else "float32"
            print(f"| {name} | {kind} | {precision} | {slow:.1f} | {quick:.1f} | {slow / quick:.2f} |", flush=True)


if __name__ == "__main__":
    main()
