"""Time an iteration of BBC's training against the algorithm as its paper prints it, on synthetic clips.

python benchmarks/bbc.py [--backbone stgcn] [--size small] [--persons 1 2] [--device cuda] [--no-compile] [--profile]
"""

import argparse
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
import workloads
from distance import Plain
from timing import costliest, hardware, race
from torch import Tensor, nn
from workloads import CLASSES, DOMAIN, MIXES

from skelbbc import classifiers
from skelbbc.core.examples import Batch, Examples
from skelbbc.core.models import fast_path, freeze
from skelbbc.core.settings import changed
from skelbbc.core.sghmc import SGHMC
from skelbbc.defenses import BBC, BBCSettings
from skelbbc.defenses.bbc.heads import Heads
from skelbbc.motion.kinematics import presence
from skelbbc.training.loop import Schedule, batch_rows, fit

_BURN_IN = 450  # SGHMC steps, as in a default fit


class PlainHead:
    """One head, its chains and its sampler. The victim is the plain frozen one, the distance is under autograd, and the
    victim's logits are computed once for all SGHMC steps. It pays for none of our guards against divergence."""

    def __init__(self, victim: nn.Module, settings: BBCSettings, examples: int, device: torch.device) -> None:
        self.victim, self.settings = victim, settings
        self.layers = nn.Sequential(nn.Linear(CLASSES, CLASSES), nn.ReLU(), nn.Linear(CLASSES, CLASSES)).to(device)
        self.sampler = SGHMC(self.layers.parameters(), lr=settings.sghmc_lr, burn_in=_BURN_IN, scale=examples)
        self.buffer: Tensor | None = None

    def corrected(self, logits: Tensor) -> Tensor:
        return logits + self.layers(logits)

    def chain(self, clips: Tensor, density: Callable[[Tensor], Tensor], steps: int, rate: float) -> Tensor:
        present, rate = presence(clips)[..., None, None], rate * DOMAIN.unit**2
        for _ in range(steps):
            clips = clips.detach().requires_grad_()
            (gradient,) = torch.autograd.grad(density(clips).sum(), clips)
            clips = (clips.detach() + rate * gradient + math.sqrt(2 * rate) * torch.randn_like(clips)) * present
        return clips

    def negatives(self, clean: Tensor) -> Tensor:
        settings, count = self.settings, len(clean)
        if self.buffer is None:
            self.buffer = DOMAIN.noise(clean[torch.arange(max(settings.buffer, count)) % count])
        rows = torch.randperm(len(self.buffer), device=clean.device)[:count]
        restarts = torch.rand(count, 1, 1, 1, 1, device=clean.device) < settings.restart
        self.buffer[rows] = self.chain(
            torch.where(restarts, DOMAIN.noise(clean), self.buffer[rows]),
            lambda clips: self.corrected(self.victim(clips)).logsumexp(1),
            settings.negative_steps,
            settings.negative_rate,
        )
        return self.buffer[rows]

    def adversaries(self, clean: Tensor, labels: Tensor) -> Tensor:
        settings, distance = self.settings, Plain(clean, gaps=clean.shape[1] > 1)

        def density(clips: Tensor) -> Tensor:
            own = self.corrected(self.victim(clips)).gather(1, labels[:, None])[:, 0]
            return own - settings.distance_weight / DOMAIN.unit**2 * distance(clips)

        start = clean + settings.start_radius * DOMAIN.unit * (2 * torch.rand_like(clean) - 1)
        return self.chain(DOMAIN.constrain(start, clean), density, settings.adversary_steps, settings.adversary_rate)

    def learn(self, batch: Batch) -> None:
        samples = batch.inputs, self.negatives(batch.inputs), self.adversaries(batch.inputs, batch.labels)
        with torch.no_grad():
            logits = torch.stack([self.victim(clips) for clips in samples])
        for _ in range(self.settings.sghmc_steps):
            clean, negatives, adversaries = self.corrected(logits)
            loss = nn.functional.cross_entropy(clean, batch.labels) + negatives.mean() - clean.mean()
            self.sampler.zero_grad()
            (loss - adversaries.gather(1, batch.labels[:, None]).mean()).backward()
            self.sampler.step()


def baseline(victim: nn.Module, examples: Examples, settings: BBCSettings, device: torch.device) -> Callable[[], None]:
    """Each call is an iteration: every head in turn, on a batch of its own."""
    frozen, batches = freeze(victim, fold=False), itertools.count()
    heads = [PlainHead(frozen, settings, len(examples), device) for _ in range(settings.heads)]

    def iteration() -> None:
        for head in heads:
            rows = batch_rows(len(examples), settings.batch_size, 0, next(batches))
            head.learn(DOMAIN.augment_batch(examples.batch(rows).to(device)))

    return iteration


def ours(victim: nn.Module, examples: Examples, settings: BBCSettings, device: torch.device) -> Callable[[], object]:
    """Each call is an iteration of the loop that `BBC.fit` runs."""
    heads, seeds = Heads(CLASSES, CLASSES, settings).to(device), itertools.count()
    objective = BBC(victim, DOMAIN, settings).objective(heads, len(examples))
    sampler = SGHMC(heads.parameters(), lr=settings.sghmc_lr, burn_in=_BURN_IN, scale=len(examples))
    schedule = Schedule(1, settings.heads * settings.batch_size, 1)
    return lambda: fit(heads, examples, objective, sampler, schedule, seed=next(seeds))


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--backbone", nargs="+", choices=list(classifiers.CLASSIFIERS), default=["stgcn"])
    parser.add_argument("--size", nargs="+", choices=classifiers.SIZES, default=["small"])
    parser.add_argument("--persons", nargs="+", type=int, choices=list(MIXES), default=list(MIXES))
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="a count, such as heads=1")
    parser.add_argument("--cpu-time", action="store_true", help="for one thread of a machine that has other work")
    parser.add_argument("--no-compile", action="store_true")
    parser.add_argument("--profile", action="store_true", help="also list our costliest operations")
    options = parser.parse_args(arguments)
    settings, device = changed(BBCSettings(), dict(pair.split("=", 1) for pair in options.set)), options.device

    print(f"{hardware(device)}, torch {torch.__version__}")
    print(
        f"An iteration on synthetic clips: {settings.heads} heads, batch {settings.batch_size}, "
        f"{settings.negative_steps} + {settings.adversary_steps} SGLD and {settings.sghmc_steps} SGHMC steps, "
        f"median of {options.repeats}{', in CPU time' * options.cpu_time}\n"
    )
    print("| Victim | Clips | Plain (ms) | Ours (ms) | Ratio | Shared chains (ms) | Ratio |\n" + "|---" * 7 + "|")
    for backbone, size, persons in itertools.product(options.backbone, options.size, options.persons):
        examples = workloads.clips(settings.heads * settings.batch_size, persons)
        victim = workloads.untrained(backbone, size, examples, device)
        with fast_path(compile=not options.no_compile):
            steps = [baseline(victim, examples, settings, device)]
            steps += [ours(victim, examples, replace(settings, shared_chains=each), device) for each in (False, True)]
        if device.type == "cuda":  # the first calls compile kernels and choose algorithms
            race(steps, 2, device)
        plain, *others = race(steps, options.repeats, device, options.cpu_time)
        cells = " | ".join(f"{taken:.0f} | {plain / taken:.2f}" for taken in others)
        print(f"| {size} {backbone} | {MIXES[persons]} | {plain:.0f} | {cells} |", flush=True)
        for step in steps[1:] * options.profile:
            print(costliest(step))


if __name__ == "__main__":
    main()
