"""Time logits and their input gradient on the fast path, against the same model in eval mode with frozen parameters.

python benchmarks/fast_path.py [stgcn ...] [--device cuda] [--bfloat16] [--size small] [--batch-size 32] [--profile]
"""

import argparse
from collections.abc import Callable, Sequence
from functools import partial

import torch
from peak import peaks
from timing import costliest, gradient_pass, hardware, query_pass, race
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode
from workloads import DOMAIN

from skelbbc import classifiers
from skelbbc.classifiers.folded.routines import fastest_routine
from skelbbc.core.bfloat16 import is_faster_in_bfloat16, set_bfloat16
from skelbbc.core.examples import Batch
from skelbbc.core.models import fast_path, freeze
from skelbbc.core.trial import Trial
from skelbbc.motion import NTU

MIXES = {"ntu": "80% one person", "two": "two persons"}
COLUMNS = "Backbone | Clips | Size | Gradients in | Plain (ms) | Fast (ms) | Ratio | Share of the peak | Queries: ratio"


def operations(run: Callable[[], object]) -> int:
    """Floating-point operations in products and convolutions. While they are counted, all go through torch."""

    def product(_: object, first: tuple[int, ...], second: tuple[int, ...], **more: object) -> int:
        return 2 * torch.Size(first).numel() * second[-1]

    in_place = dict.fromkeys((torch.ops.aten.addmm_, torch.ops.aten.baddbmm_), product)
    with FlopCounterMode(display=False, custom_mapping=in_place) as counter:
        run()
    return counter.get_total_flops()


def clips_of(mix: str, count: int, device: torch.device) -> Tensor:
    clips = 0.3 * torch.randn(count, 2, 60, 25, 3, device=device)
    if mix == "ntu":
        clips[torch.arange(count) % 5 > 0, 1] = 0
    return clips


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", default=["stgcn", "ctrgcn", "sgn", "msg3d"])
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--size", default="full")
    parser.add_argument("--mix", nargs="+", choices=list(MIXES), default=["two", "ntu"], help="of one and two persons")
    parser.add_argument("--batch-size", type=int, default=30)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--bfloat16", action=argparse.BooleanOptionalAction, help="by default, as an attack chooses")
    parser.add_argument("--no-compile", action="store_true")
    parser.add_argument("--cpu-time", action="store_true", help="for one thread of a machine that has other work")
    parser.add_argument("--profile", action="store_true", help="also list the fast path's costliest operations")
    return parser.parse_args(arguments)


def main(arguments: Sequence[str] | None = None) -> None:
    options = parse(arguments)
    device, compile = options.device, not options.no_compile
    timed = partial(race, repeats=options.repeats, device=device, cpu_time=options.cpu_time)
    rates = peaks(device, compile, options.cpu_time)

    print(f"{hardware(device)}, torch {torch.__version__}")
    for precision, found in rates.items():
        print(f"Peak GFLOP/s in {precision}: {', '.join(f'{name} {rate:.0f}' for name, rate in found.items())}")
    if device.type == "cpu":
        print(f"The routine chosen for float32: {fastest_routine(compile)}")
    print(f"{options.batch_size} synthetic clips of 60 frames and 2 slots, median of {options.repeats}\n")
    print(f"| {COLUMNS} |\n{'|---' * 9}|")
    for name in options.names:
        torch.manual_seed(0)
        model = classifiers.create(name, NTU, 60, size=options.size).to(device)
        with fast_path(bfloat16=False, compile=compile):
            plain, fast = freeze(model, fold=False), freeze(model)
        for mix in options.mix:
            clips, rounded = clips_of(mix, options.batch_size, device), options.bfloat16
            if rounded is None:
                rounded = is_faster_in_bfloat16(fast, Trial.within(DOMAIN, Batch(clips, clips[:, 0, 0, 0, 0]), True))
            set_bfloat16(fast, rounded)
            steps = gradient_pass(plain, clips), gradient_pass(fast, clips)
            expected, found = (run()[0] for run in steps)
            assert (found - expected).norm() < (0.1 if rounded else 0.005) * expected.norm()
            slow, quick, asked, answered = timed([*steps, query_pass(plain, clips), query_pass(fast, clips)])
            with fast_path(bfloat16=False, compile=False):
                work = operations(gradient_pass(freeze(model), clips))
            precision = "bfloat16" if rounded else "float32"
            share = work / quick / 1e6 / max(rates[precision].values())
            figures = f"{slow:.0f} | {quick:.0f} | {slow / quick:.2f} | {share:.0%} | {asked / answered:.2f}"
            print(f"| {name} | {MIXES[mix]} | {options.size} | {precision} | {figures} |", flush=True)
        if options.profile:
            print(costliest(steps[1]))


if __name__ == "__main__":
    main()
