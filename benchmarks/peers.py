"""Our attacks beside Foolbox's and AutoAttack's, on a run's victim and with equal budgets. Needs the `peers` extra.

python benchmarks/peers.py RUN [pgd apgd square boundary] [--limit 108] [--eps 10mm] [--queries 1000] [--on test]
"""

import argparse
from collections.abc import Callable
from typing import Any

import foolbox
import torch
from pyautoattack.autopgd_base import APGDAttack
from pyautoattack.square import SquareAttack
from timing import hardware, timed
from torch import Tensor, nn

from skelbbc import runs
from skelbbc.attacks import APGD, BASAR, L2, PGD, Linf, Square
from skelbbc.core.models import freeze

SPAN, BATCH = 8.0, 32  # metres that AutoAttack's [0, 1] stands for; clips in a pass


class AsImage(nn.Module):
    """AutoAttack needs images in [0, 1]: here the axes are channels, and frames and joints the sides."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> Any:
        return self.model(as_clips(images))


def as_images(clips: Tensor) -> Tensor:
    return clips[:, 0].permute(0, 3, 1, 2).contiguous() / SPAN + 0.5


def as_clips(images: Tensor) -> Tensor:
    return (images.permute(0, 2, 3, 1)[:, None] - 0.5) * SPAN


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("run")
    parser.add_argument("names", nargs="*", default=["pgd", "apgd", "square", "boundary"])
    parser.add_argument("--limit", type=int, default=108)
    parser.add_argument("--eps", default="10mm")
    parser.add_argument("--queries", type=int, default=1000)
    parser.add_argument("--on", default="test")
    options = parser.parse_args()
    run = runs.Run(options.run)
    store, model = run.data(), freeze(runs.load_model(run), fold=False)
    batch, domain = next(store.split(options.on).limit(options.limit).batches(options.limit)), store.domain
    clips, labels, eps, queries = batch.inputs, batch.labels, domain.parse_size(options.eps), options.queries
    assert clips.shape[1] == 1, "the other libraries would move absent persons"
    assert clips.abs().max() + eps < SPAN / 2
    boxed, right = foolbox.PyTorchModel(model, bounds=(-SPAN, SPAN), device="cpu"), model(clips).argmax(1) == labels
    torch.manual_seed(0)

    def theirs(attack: Callable[[Tensor, Tensor], Tensor]) -> Callable[[], int]:
        """Like ours, they get only the clips that are classified correctly."""

        def standing() -> int:
            moved = torch.cat([*map(attack, clips[right].split(BATCH), labels[right].split(BATCH))])
            assert (moved - clips[right]).abs().max() < 1.001 * eps
            return int((model(moved).argmax(1) == labels[right]).sum())

        return standing

    def on_images(attack: Any) -> Callable[[], int]:
        return theirs(lambda x, y: as_clips(attack.perturb(as_images(x), y)))

    scaled, threat = {"eps": eps / SPAN, "seed": 0, "device": "cpu"}, Linf(eps)
    pgd = foolbox.attacks.LinfPGD(steps=100, rel_stepsize=0.1)
    square = SquareAttack(AsImage(model), n_queries=queries, resc_schedule=True, **scaled)
    contests = {
        "pgd": (PGD(domain, threat=threat), "Foolbox", theirs(lambda x, y: pgd(boxed, x, y, epsilons=eps)[1])),
        "apgd": (APGD(domain, threat=threat), "AutoAttack", on_images(APGDAttack(AsImage(model), **scaled))),
        "square": (Square(domain, threat=threat, queries=queries), "AutoAttack", on_images(square)),
    }
    print(f"{hardware()}; {len(clips)} {options.on} clips, of which {right.sum()} are correct; L∞ {options.eps}\n")
    print("| Attack | Peer | Standing: ours | Theirs | Seconds: ours | Theirs | Ratio |\n|---|---|---|---|---|---|---|")
    for name in (name for name in options.names if name in contests):
        attack, peer, other = contests[name]
        (result, quick), (left, slow) = timed(lambda attack=attack: attack(model, clips, labels)), timed(other)
        print(f"| {name} | {peer} | {result.robust.sum()} | {left} | {quick:.1f} | {slow:.1f} | {slow / quick:.2f} |")

    if "boundary" in options.names:
        clips, labels, train, calls = clips[right], labels[right], store.split("train"), []
        starts = BASAR(domain, queries=40, manifold=False, scouting=0, exploration=1e-4, probe=1e-5)
        first = starts(model, clips, labels, references=train).adversarial
        model.register_forward_hook(lambda *_: calls.append(1))
        found = foolbox.attacks.BoundaryAttack(steps=int(queries / 1.1)).run(
            boxed, clips, labels, starting_points=first
        )
        spent = len(calls)
        ours = BASAR(domain, queries=spent, manifold=False)(model, clips, labels, references=train).adversarial
        print(f"\n| {spent} queries | Mean l (mm) | Mean L2 (mm) |\n|---|---|---|")
        for name, moved in (("The start", first), ("Foolbox's boundary attack", found), ("BASAR, no manifold", ours)):
            assert (model(moved).argmax(1) != labels).all()
            sizes = domain.sizes(moved, clips)["l"].mean(), L2(0).measure(moved, clips).mean()
            print(f"| {name} | {1000 * sizes[0]:.0f} | {1000 * sizes[1]:.0f} |")


if __name__ == "__main__":
    main()
