"""Time logits and their input gradient on the fast path, against the same model in eval mode with frozen parameters.

python benchmarks/fast_path.py [stgcn ...] [--device cuda] [--bfloat16] [--size small] [--batch-size 32] [--profile]
"""

import argparse
from collections.abc import Callable, Sequence

import torch
from timing import costliest, hardware, race
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from skelbbc import classifiers
from skelbbc.core.models import fast_path, freeze
from skelbbc.motion import NTU


def step(model: nn.Module, clips: Tensor) -> Callable[[], tuple[Tensor, Tensor]]:
    def run() -> tuple[Tensor, Tensor]:
        logits = model(points := clips.detach().requires_grad_().view_as(clips))
        return logits.detach(), torch.autograd.grad(logits.logsumexp(1).sum(), points)[0]

    return run


def operations(run: Callable[[], object]) -> int:
    """Floating-point operations in products and convolutions."""

    def product(_: object, first: tuple[int, ...], second: tuple[int, ...], **more: object) -> int:
        return 2 * torch.Size(first).numel() * second[-1]

    in_place = dict.fromkeys((torch.ops.aten.addmm_, torch.ops.aten.baddbmm_), product)
    with FlopCounterMode(display=False, custom_mapping=in_place) as counter:
        run()
    return counter.get_total_flops()


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", default=list(classifiers.CLASSIFIERS))
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--size", default="full")
    parser.add_argument("--batch-size", type=int, default=30)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--bfloat16", action="store_true")
    parser.add_argument("--no-compile", action="store_true")
    parser.add_argument("--profile", action="store_true", help="also list the fast path's costliest operations")
    options = parser.parse_args(arguments)
    square = torch.randn(2048, 2048, device=options.device)
    peak = 2 * len(square) ** 3 / race([lambda: square @ square], 2 * options.repeats - 1, options.device)[0]

    print(f"{hardware(options.device)}, torch {torch.__version__}; a large product runs at {peak / 1e6:.0f} GFLOP/s")
    print(f"Size {options.size}, {options.batch_size} synthetic clips of 60 frames and 2 slots, ", end="")
    print(f"median of {options.repeats}\n")
    print("| Backbone | Clips | Plain (ms) | Fast (ms) | Ratio | Share of that rate |\n|---|---|---|---|---|---|")
    for name in options.names:
        torch.manual_seed(0)
        model = classifiers.create(name, NTU, 60, size=options.size).to(options.device)
        with fast_path(bfloat16=options.bfloat16, compile=not options.no_compile):
            plain, fast = freeze(model, fold=False), freeze(model)
        for mix in ("two persons", "80% one person"):
            clips = 0.3 * torch.randn(options.batch_size, 2, 60, 25, 3, device=options.device)
            if mix != "two persons":
                clips[torch.arange(len(clips)) % 5 > 0, 1] = 0
            steps = step(plain, clips), step(fast, clips)
            expected, found = (run()[0] for run in steps)
            assert (found - expected).norm() < (0.1 if options.bfloat16 else 0.005) * expected.norm()
            slow, quick = race(steps, options.repeats, options.device)
            with fast_path(compile=False):
                share = operations(step(freeze(model), clips)) / quick / peak
            print(f"| {name} | {mix} | {slow:.1f} | {quick:.1f} | {slow / quick:.2f} | {share:.0%} |", flush=True)
        if options.profile:
            print(costliest(steps[1]))


if __name__ == "__main__":
    main()
