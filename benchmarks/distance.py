"""Time the fused motion distance and its gradient against the same formula under autograd.

python benchmarks/distance.py [--device cuda] [--batch-size 32 256] [--repeats 100] [--threads 1]
"""

import argparse
from collections.abc import Callable, Sequence
from functools import partial

import torch
from timing import hardware, race
from torch import Tensor

from skelbbc.motion.distance import MotionDistance, motion_distance
from skelbbc.motion.kinematics import bone_lengths, presence, unbroken
from skelbbc.motion.layouts import NTU

FRAMES, JOINTS, BONES = 60, 25, 24
Step = Callable[[], tuple[Tensor, Tensor]]


class Plain:
    """The formula as one would write it for autograd. It pays for masks only where the clips have gaps."""

    def __init__(self, clean: Tensor, gaps: bool) -> None:
        self.clean, self.lengths = clean, bone_lengths(clean, NTU)
        self.masks = [unbroken(presence(clean), order).float() for order in range(3)] if gaps else None
        self.count = self.masks[0].sum((1, 2)).clamp(min=1) if self.masks else clean.shape[1] * FRAMES

    def __call__(self, moved: Tensor) -> Tensor:
        position = moved - self.clean
        velocity = position.diff(dim=2)
        derivatives = sum(self.total(term, k) for k, term in enumerate((position, velocity, velocity.diff(dim=2))))
        return (self.total(bone_lengths(moved, NTU) - self.lengths, 0) / BONES + derivatives / JOINTS) / self.count

    def total(self, term: Tensor, order: int) -> Tensor:
        if self.masks is None:
            return term.square().flatten(1).sum(1)
        return (term.square().flatten(3).sum(3) * self.masks[order]).sum((1, 2))


def differentiate(distance: Callable[[Tensor], Tensor], moved: Tensor) -> tuple[Tensor, Tensor]:
    moved = moved.detach().requires_grad_()
    value = distance(moved)
    return value.detach(), torch.autograd.grad(value.sum(), moved)[0]


def make_clips(batch: int, gaps: bool, device: torch.device) -> tuple[Tensor, Tensor]:
    """With gaps, there are two persons: the second is absent from half of the clips, and enters the others late."""
    torch.manual_seed(0)
    clean = 0.3 * torch.randn(batch, 1 + gaps, FRAMES, JOINTS, 3) + torch.tensor([0.0, 0.0, 3.0])
    moved = clean + 0.01 * torch.randn_like(clean)
    if gaps:
        for clips in (clean, moved):
            clips[::2, 1] = 0
            clips[:, 1, :10] = 0
            clips[::4, 0, 30:33] = 0
    return clean.to(device), moved.to(device)


def contests(clean: Tensor, moved: Tensor, gaps: bool) -> dict[str, tuple[Step, Step]]:
    """The plain and the fused step for each use. One-shot steps include the work on the clean clips."""
    plain, fused = Plain(clean, gaps), MotionDistance(clean, NTU)
    return {
        "one-shot": (
            lambda: differentiate(Plain(clean, gaps), moved),
            lambda: differentiate(partial(motion_distance, clean, skeleton=NTU), moved),
        ),
        "chain": (lambda: differentiate(plain, moved), lambda: fused.value_and_gradient(moved)),
    }


def bandwidth(batch: int, repeats: int, device: torch.device, copied: int = 2**30) -> str:
    """The least traffic is to read the clean and the moved clips, and to write the gradient.

    Calls are timed ten in a row, as a chain makes them, so that a launch overlaps the kernel before it.
    """
    clean, moved = make_clips(batch, False, device)
    fused, (source, target) = MotionDistance(clean, NTU), torch.zeros(2, copied // 4, device=device)

    def ten(call: Callable[[], object]) -> None:
        for _ in range(10):
            call()

    calls = partial(target.copy_, source), partial(fused.value_and_gradient, moved)
    copying, taken = race([partial(ten, call) for call in calls], repeats, device)
    peak, reached = 10 * 2 * copied / copying / 1e6, 10 * 3 * clean.nbytes / taken / 1e6
    return f"Batch {batch}, 1 person: {reached:.0f} GB/s, {reached / peak:.0%} of a large copy's {peak:.0f} GB/s"


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--batch-size", nargs="+", type=int, default=[32, 256])
    parser.add_argument("--repeats", type=int, default=100)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    options = parser.parse_args(arguments)
    torch.set_num_threads(options.threads)

    print(f"{hardware(options.device)}, torch {torch.__version__}")
    print(
        f"Value and gradient, synthetic clips, {FRAMES} frames, {JOINTS} joints, float32, median of {options.repeats}\n"
    )
    print("| Clips | Batch | Use | Autograd (ms) | Fused (ms) | Ratio |\n|---|---|---|---|---|---|")
    for gaps, name in ((False, "1 person"), (True, "2 persons, gaps")):
        for batch in options.batch_size:
            for use, steps in contests(*make_clips(batch, gaps, options.device), gaps).items():
                for expected, found in zip(steps[0](), steps[1](), strict=True):
                    torch.testing.assert_close(found, expected, rtol=0, atol=1e-4 * expected.abs().max().item())
                plain, fused = race(steps, options.repeats, options.device)
                print(f"| {name} | {batch} | {use} | {plain:.3f} | {fused:.3f} | {plain / fused:.1f} |", flush=True)
    if options.device.type == "cuda":
        print(f"\n{bandwidth(max(options.batch_size), options.repeats, options.device)}")


if __name__ == "__main__":
    main()
