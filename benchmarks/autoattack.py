"""The thorough suite beside the reference AutoAttack, on one model of an image run. Needs the `autoattack` extra.

python benchmarks/autoattack.py RUN MODEL [--limit 100] [--eps 8/255] [--on test]
"""

import argparse

import torch
from pyautoattack import AutoAttack
from timing import hardware, timed

import skelbbc
from skelbbc import runs
from skelbbc.core.models import freeze


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("run")
    parser.add_argument("model")
    parser.add_argument("--limit", type=int, default=100)
    parser.add_argument("--eps", default="8/255")
    parser.add_argument("--on", default="test")
    options = parser.parse_args()
    run = runs.Run(options.run)
    model, store = freeze(runs.load_model(run, options.model), fold=False), run.data()
    examples, threat = store.split(options.on).limit(options.limit), store.domain.threat(eps=options.eps)
    batch, parts = next(examples.batches(len(examples))), {name: store.split(name) for name in ("train", "val")}
    print(f"{hardware()}; {len(examples)} images at {store.domain.format_threat(threat)}")

    # The whole evaluation is timed: its diagnostics, curves, rejection and unseen threats too.
    found, our_time = timed(
        lambda: skelbbc.evaluate(model, examples, store.domain, threat=threat, suite="thorough", **parts)
    )
    print(f"thorough suite: {int((ours := found.accuracy > 0).sum())} stand, in {our_time:.0f} s", flush=True)

    reference = AutoAttack(model, eps=threat.eps, seed=0)
    (moved, _), their_time = timed(lambda: reference.run_standard_evaluation(batch.inputs, batch.labels, batch_size=32))
    with torch.no_grad():
        theirs = model(moved).argmax(1) == batch.labels
    print(f"AutoAttack: {int(theirs.sum())} stand, in {their_time:.0f} s")
    print(f"Only we broke {int((theirs & ~ours).sum())}, and only it broke {int((ours & ~theirs).sum())}.")
    print(f"Our time over theirs: {our_time / their_time:.2f}")


if __name__ == "__main__":
    main()
