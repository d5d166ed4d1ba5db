"""Project the hours that each published table takes on this machine, from throughput on synthetic inputs.

python benchmarks/projection.py [TABLE...] [--device cuda] [--batch-size 32] [--limit N] [--no-compile]

Each row's training and attacks run on a stand-in that counts their passes. The counts are scaled to the published
dataset, and priced at the speed of the full backbone.
"""

import argparse
import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any, NamedTuple

import torch
import workloads
from counting import Passes, StandIn, counted
from timing import hardware, race
from torch import Tensor, nn

import skelbbc
from skelbbc.attacks import Access, Attack
from skelbbc.classifiers import images
from skelbbc.classifiers.recipes import training_recipe
from skelbbc.core.bfloat16 import is_faster_in_bfloat16, set_bfloat16
from skelbbc.core.examples import Batch, TensorExamples
from skelbbc.core.generators import PerExampleGenerator
from skelbbc.core.models import call, fast_path, freeze, is_randomized
from skelbbc.core.threats import Threat
from skelbbc.core.trial import Trial
from skelbbc.defenses import BBCSettings, Defense
from skelbbc.evaluation import SUITES
from skelbbc.image import ImageDomain
from skelbbc.runs.experiments.reproduce.columns import column
from skelbbc.runs.experiments.reproduce.published import DATASETS, NETWORKS
from skelbbc.runs.experiments.reproduce.recipes import RECIPES, Recipe, Row
from skelbbc.runs.experiments.spec import Entry
from skelbbc.runs.models import defenses as kinds
from skelbbc.training import TrainingSettings, train_classifier
from skelbbc.training.precision import training_precision


class Size(NamedTuple):
    train: int  # with the validation examples, which come out of it
    test: int
    classes: int
    extent: int  # persons, or an image's side


SIZES = {
    "HDM05": Size(1_400, 900, 65, 1),  # roughly: three of five actors train
    "NTU60": Size(40_091, 16_487, 60, 2),
    "NTU120": Size(63_026, 50_919, 120, 2),
    "CIFAR-10": Size(50_000, 10_000, 10, 32),
    "CIFAR-100": Size(50_000, 10_000, 100, 32),
    "STL-10": Size(5_000, 8_000, 10, 96),
    "SVHN": Size(73_257, 26_032, 10, 32),
}
_DOMAINS = {"motion": workloads.DOMAIN, "image": ImageDomain()}
_FEW, _EPOCHS = 32, 4  # a stand-in's examples, and its training
_LONG_JOB = 10_000  # steps
GRADIENT = "fast", "gradient"
_SUITE = replace(SUITES["thorough"], stress=False, details=False)  # as `reproduce` runs it, if it drops nothing


@cache
def speeds(
    backbone: str, size: str, extent: int, batch: int, device: torch.device, cpu_time: bool = False
) -> dict[tuple[str, str], float]:
    """Seconds an example, for each kind of pass, in the precision that a long job would choose."""
    if backbone in images.CLASSIFIERS:
        domain, examples = _DOMAINS["image"], _unlabelled(torch.rand(batch, 3, extent, extent))
        model: nn.Module = images.create(backbone, (3, extent, extent), 10, size=size).to(device)
    else:
        domain, examples = _DOMAINS["motion"], workloads.clips(batch, extent)
        model = workloads.untrained(backbone, size, examples, device)
    inputs = examples.inputs.to(device)

    def gradient(frozen: nn.Module) -> None:
        torch.autograd.grad(frozen(points := inputs.clone().requires_grad_()).sum(), points)

    steps: dict[tuple[str, str], Any] = {}
    fast = freeze(model)
    set_bfloat16(fast, is_faster_in_bfloat16(fast, Trial.within(domain, Batch(inputs, examples.labels), True)))
    for form, frozen in (("plain", freeze(model, fold=False)), ("fast", fast)):
        steps |= {(form, "forward"): partial(frozen, inputs), (form, "gradient"): partial(gradient, frozen)}
    precision = training_precision(TrainingSettings(), model, examples, _LONG_JOB, None, "Training")
    epoch = TrainingSettings(epochs=1, batch_size=batch, precision=str(precision).removeprefix("torch."))
    steps["plain", "training"] = partial(train_classifier, model, domain, examples, None, epoch)
    medians = race(list(steps.values()), 3, device, cpu_time)  # they leave out the first call's preparations
    return {name: taken / 1000 / batch for name, taken in zip(steps, medians, strict=True)}


def _unlabelled(inputs: Tensor) -> TensorExamples:
    return TensorExamples(inputs, torch.zeros(len(inputs), dtype=torch.long))


@cache
def _few(kind: str) -> TensorExamples:
    return _unlabelled(workloads.clips(_FEW).inputs[:, :, ::10] if kind == "motion" else torch.rand(_FEW, 3, 8, 8))


def trained(entry: Entry, model: nn.Module, recipe: Recipe, data: str) -> tuple[nn.Module, Passes]:
    """A stage on top of `model`, and its passes: of all its iterations, or of a few epochs on a few examples."""
    kind, stage = DATASETS[data].kind, kinds.find(entry.text)
    domain, few, settings = _DOMAINS[kind], _few(kind), entry.settings(recipe.settings_on(data, kind))
    if issubclass(stage, Defense):
        settings |= {"perception": "victim"} if (kind, entry.text) == ("image", "bbc") else {}
        values = kinds.defense_values(stage, settings.pop("recipe", "paper"), settings)
        if values.get("procedure") == "authors" and values["iterations"] is None:  # it grows with the data
            epochs, values = values.get("head_epochs", BBCSettings.head_epochs), values | {"head_epochs": 1}
            defense, passes = counted(lambda: kinds.build_defense(stage, model, domain, values).fit(few))
            return defense, times(passes, epochs * SIZES[data].train / _FEW)
        defense = kinds.build_defense(stage, model, domain, values)
        return counted(lambda: defense.fit(_unlabelled(few.inputs.repeat_interleave(8, 0))))
    values = kinds.retraining_values(stage, domain, {"augment": False}, settings)
    brief = replace(TrainingSettings(**values["training"]), epochs=_EPOCHS, batch_size=_FEW)
    return counted(lambda: kinds.build_method(stage, domain, values).fit(model, few, brief))


def repeats(entry: Entry, epochs: int, data: str) -> float:
    """How many times the passes of `trained` a stage takes on `data`, if the victim has these `epochs`."""
    if issubclass(stage := kinds.find(entry.text), Defense):
        return 1
    return stage.training.get("epochs", epochs) * SIZES[data].train / (_EPOCHS * _FEW)


def stand_in(kind: str) -> StandIn:
    return StandIn(_few(kind).inputs[0].numel())


def times(passes: Passes, factor: float) -> Passes:
    return Passes({name: round(count * factor) for name, count in passes.items()})


@dataclass
class Ledger:
    """Counts that several rows share."""

    stages: dict[Any, tuple[nn.Module, Passes]] = field(default_factory=dict)
    attacks: dict[Any, Passes] = field(default_factory=dict)

    def training(self, recipe: Recipe, row: Row, data: str, epochs: int) -> tuple[nn.Module, dict[Any, Passes]]:
        """The row's model, and the passes of the victim and of each stage."""
        model: nn.Module = stand_in(kind := DATASETS[data].kind)
        key: tuple[Any, ...] = (data, epochs)
        spent = {key: Passes({("plain", "training"): epochs * SIZES[data].train})}
        for entry in row.stages:
            key += (entry.text, str(entry.settings(recipe.settings_on(data, kind))))
            if (shared := (data, *key[2:])) not in self.stages:
                self.stages[shared] = trained(entry, model, recipe, data)
            model, passes = self.stages[shared]
            spent[key] = times(passes, repeats(entry, epochs, data))
        return model, spent

    def attacking(self, model: nn.Module, titles: list[str], data: str) -> tuple[Passes, Passes]:
        """For one example: the published attacks, and the worst case at each threat."""
        domain, few = _DOMAINS[kind := DATASETS[data].kind], _few(kind)
        columns, one = [column(title, domain, 10, data, None) for title in titles], few.inputs[:1]
        draws = counted(lambda: call(freeze(model), one, PerExampleGenerator.fresh(one)))[1].total()
        attacks = {str(each.attack.describe()): each.attack for each in columns if each.attack}.values()
        published = sum((self._attacked(attack, kind) for attack in attacks), Passes())
        worst = sum(
            (self._evaluated(each.threat, kind) for each in columns if each.threat), self._evaluated(None, kind)
        )
        averaged = Passes({GRADIENT: worst[GRADIENT] * (_SUITE.eot - 1) * is_randomized(model)})
        return times(published, draws), times(worst + averaged, draws)

    def _attacked(self, attack: Attack, kind: str) -> Passes:
        """An attack on labels would find no start on a stand-in, so it is charged all its queries."""
        if attack.access is Access.LABELS:
            return Passes({("fast", "forward"): attack.queries})
        few, key = _few(kind), (kind, str(attack.describe()))
        if key not in self.attacks:
            _, self.attacks[key] = counted(
                lambda: attack(stand_in(kind), few.inputs[:1], few.labels[:1], references=few)
            )
        return self.attacks[key]

    def _evaluated(self, threat: Threat | None, kind: str) -> Passes:
        if (key := (kind, str(threat))) not in self.attacks:
            job = partial(skelbbc.evaluate, stand_in(kind), _few(kind).subset([0]), _DOMAINS[kind])
            _, self.attacks[key] = counted(lambda: job(threat=threat, suite=_SUITE))
        return self.attacks[key]


def hours(recipe: Recipe, ledger: Ledger, options: argparse.Namespace) -> list[float]:
    """Of training, the published attacks, and the worst case. Tables are priced apart, though they share models."""
    seconds = [0.0, 0.0, 0.0]
    for data, networks in recipe.figures.items():
        size = SIZES[data]
        for network in filter(NETWORKS.get, networks):
            backbone, models = NETWORKS[network], {}
            prices = speeds(backbone, options.size, size.extent, options.batch_size, options.device)
            epochs = training_recipe(backbone, "official", classes=size.classes)["epochs"]
            tested, spent = min(size.test, options.limit or size.test), []
            for row in recipe.rows(data, network, ["authors"]):
                if not row.not_run:
                    model, stages = ledger.training(recipe, row, data, epochs)
                    models |= stages
                    each = ledger.attacking(model, recipe.columns(data, network), data)
                    spent += [(place, times(passes, tested)) for place, passes in enumerate(each, 1)]
            for place, passes in [*spent, *((0, passes) for passes in models.values())]:
                seconds[place] += sum(count * prices[name] for name, count in passes.items())
    return [each / 3600 for each in seconds]


def rounded(value: float) -> str:
    return f"{round(value, 1 - math.floor(math.log10(value))):,.12g}" if value else "0"


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tables", nargs="*", metavar="TABLE", help=f"by default all: {', '.join(RECIPES)}")
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--size", choices=("full", "small", "tiny"), default="full")
    parser.add_argument("--batch-size", type=int, default=5, help="32 is what the commands take, and suits a GPU")
    parser.add_argument("--limit", type=int, help="test examples of each dataset")
    parser.add_argument("--no-compile", action="store_true")
    options, ledger = parser.parse_args(arguments), Ledger()
    if unknown := [name for name in options.tables if name not in RECIPES]:
        parser.error(f"there is no table {unknown[0]}")
    logging.disable(logging.WARNING)  # the stand-in raises every alarm

    print(f"{hardware(options.device)}, torch {torch.__version__}")
    print(f"Hours, projected from {options.size} backbones on synthetic batches of {options.batch_size}")
    print(f"Attacks take {options.limit or 'all'} test examples, and none stops early\n")
    print("| Table | Training | Published attacks | Worst case |\n|---|---|---|---|")
    try:
        with fast_path(compile=not options.no_compile):
            for name in options.tables or RECIPES:
                print(f"| `{name}` | {' | '.join(map(rounded, hours(RECIPES[name], ledger, options)))} |", flush=True)
    finally:
        logging.disable(logging.NOTSET)


if __name__ == "__main__":
    main()
