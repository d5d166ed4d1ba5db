"""Project the hours of the everyday commands on NTU 60, for each full backbone, from its speed on synthetic clips.

python benchmarks/job_hours.py RUN|synthetic [--models victim trades] [--backbones stgcn sgn] [--device cuda]

An evaluation's passes depend on how robust a model is, so they are counted on the given models, and then scaled.
"""

import argparse
import logging
from collections.abc import Sequence
from dataclasses import replace

import evaluation
import torch
from counting import Passes
from projection import GRADIENT, SIZES, repeats, rounded, speeds, stand_in, times, trained
from timing import hardware

from skelbbc.classifiers.recipes import training_recipe
from skelbbc.core.models import fast_path
from skelbbc.evaluation import SUITES, evaluate
from skelbbc.runs.experiments.reproduce.recipes import RECIPES
from skelbbc.runs.experiments.spec import parse_entries

DATA = "NTU60"
NTU = SIZES[DATA]
_SAMPLE, _AUDIT = 1000 / NTU.test, 0.02  # the fractions of that test set which the standard suite takes


def evaluation_passes(job: evaluation.Job) -> Passes:
    """Each is priced as a gradient, though Square's are cheaper."""
    count = len(job.test)
    suite = replace(SUITES["standard"], sample=max(1, round(_SAMPLE * count)), audit=max(1, round(_AUDIT * count)))
    effort = evaluate(job.model, job.test, job.domain, suite=suite, train=job.train).metrics["effort"]
    return Passes({GRADIENT: round(effort["passes"] * NTU.test / count)})


def training_passes(backbone: str) -> dict[str, Passes]:
    epochs = training_recipe(backbone, "official", classes=NTU.classes)["epochs"]
    rows = {"`train --defense none`": Passes({("plain", "training"): epochs * NTU.train})}
    for name, spec in {"bbc": "bbc,shared_chains=true", "trades": "trades"}.items():
        (entry,) = parse_entries([spec])
        defaults = replace(RECIPES["motion"], settings={}, on_data={})
        passes = trained(entry, stand_in("motion"), defaults, DATA)[1]
        rows[f"`defend {name}`"] = times(passes, repeats(entry, epochs, DATA))
    return rows


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("run", help="a run's folder, or the word synthetic")
    parser.add_argument("--models", nargs="+", default=["victim"])
    parser.add_argument("--backbones", nargs="+", default=["stgcn", "ctrgcn", "sgn", "msg3d"])
    parser.add_argument("--limit", type=int, default=200, help="the test examples on which passes are counted")
    parser.add_argument("--epochs", type=int, default=12, help="of the victim for synthetic clips")
    parser.add_argument("--size", choices=("full", "small", "tiny"), default="full")
    parser.add_argument("--batch-size", type=int, default=10, help="32 is what the commands take, and suits a GPU")
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--no-compile", action="store_true")
    parser.add_argument("--cpu-time", action="store_true", help="for one thread of a machine that has other work")
    options = parser.parse_args(arguments)
    print(f"{hardware(options.device)}; hours on {DATA}, from {options.size} backbones on synthetic clips\n")
    logging.disable(logging.WARNING)
    try:
        with fast_path(compile=not options.no_compile):
            attacks = {f"`evaluate`, like {job.name}": evaluation_passes(job) for job in evaluation.jobs(options)}
            attacks["`attack smart --limit 1000`, at most"] = Passes({GRADIENT: 1000 * 1000})
            attacks["`attack basar --limit 1000 --queries 1000`"] = Passes({("fast", "forward"): 1000 * 1000})
            hours: dict[str, list[str]] = {}
            for backbone in options.backbones:
                prices = speeds(
                    backbone, options.size, NTU.extent, options.batch_size, options.device, options.cpu_time
                )
                for row, passes in (training_passes(backbone) | attacks).items():
                    seconds = sum(count * prices[kind] for kind, count in passes.items())
                    hours.setdefault(row, []).append(rounded(seconds / 3600))
    finally:
        logging.disable(logging.NOTSET)
    print(f"| Command | {' | '.join(options.backbones)} |\n{'|---' * (len(options.backbones) + 1)}|")
    for row, cells in hours.items():
        print(f"| {row} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
