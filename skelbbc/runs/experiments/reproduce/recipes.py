"""For each published table, the defences and settings that make its rows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from skelbbc.core.errors import choose
from skelbbc.runs.experiments.reproduce import published
from skelbbc.runs.experiments.spec import DefenseSpec, parse_defenses
from skelbbc.runs.run import VICTIM


def _of_height(units: float) -> str:
    """The authors' normalised unit is a sixth of body height."""
    return f"{100 * units / 6:.4g}%"


_SWEEP = 0.005, 0.01, 0.02, 0.05
_STAGES = {  # innermost first, as `compare` takes them
    VICTIM: (),
    "AT": ("pgd-at,half=true,name=pgd-at-half",),
    "RS": ("smoothing-trained",),
    "PB+TRADES": ("bbc-trades",),
    "JEM+BBC": ("jem", "bbc"),
    "BBC heads 5": ("bbc,heads=5,name=bbc",),
    **{f"BBC heads {count}": (f"bbc,heads={count}",) for count in (1, 3, 7)},
    **{f"BBC noise {sigma}": ("bbc", f"noise,sigma={sigma}") for sigma in (0.02, 0.03)},
    **{f"TRADES {eps}": (f"trades,eps={_of_height(eps)},name=trades-{eps}",) for eps in _SWEEP},
}
_AS_PUBLISHED = {"shared_chains": False}  # where our defaults depart from a paper
_LACKING = dict.fromkeys(("Gowal", "Gowal L2"), "skelbbc has neither the training nor the weights of Gowal et al.")


@dataclass(frozen=True)
class Row:
    title: str
    published: Mapping[str, float]
    stages: tuple[DefenseSpec, ...] = ()
    bbc: str | None = None  # its recipe
    not_run: str | None = None

    @property
    def name(self) -> str:
        return published.slug(self.title)


@dataclass(frozen=True)
class Recipe:
    name: str
    table: str
    title: str
    notes: tuple[str, ...] = ()  # where we had to choose, or differ
    settings: Mapping[str, object] = field(default_factory=dict)  # for every defence that has them
    on_data: Mapping[str, Mapping[str, object]] = field(default_factory=dict)  # more, by dataset or its kind
    only: Mapping[str, str | None] | None = None  # its rows, with their published names, if not all that are printed
    eps: str | None = None  # of the worst case on images, if not the default
    any_kind: bool = False  # it runs on motion and on images alike

    @property
    def source(self) -> str:
        return "Stutz, Hein and Schiele 2020" if self.table == "CCAT" else f"Wang and Diao, Table {self.table}"

    @property
    def figures(self) -> dict[str, dict[str, published.Figures]]:
        return published.table(self.table)

    def columns(self, data: str, network: str) -> list[str]:
        printed = (column for row in self.figures[data][network].values() for column in row)
        return list(dict.fromkeys(["clean", *printed]))

    def rows(self, data: str, network: str, bbc: Sequence[str]) -> list[Row]:
        """One that has BBC in it comes once for each of its recipes."""
        figures, rows = self.figures[data][network], []
        for title, printed in (self.only or {title: title for title in figures}).items():
            row = Row(title, figures[printed] if printed else {}, not_run=_LACKING.get(title))
            words = () if row.not_run else _STAGES.get(title, (title.lower(),))
            stages = [defense for word in words for defense in parse_defenses([word])]
            for name in bbc if any(defense.text == "bbc" for defense in stages) else [None]:
                rows.append(replace(row, stages=tuple(_following(name, defense) for defense in stages), bbc=name))
        return rows

    def settings_on(self, data: str, kind: str) -> dict[str, object]:
        """For data of this `kind`, beside the published dataset `data`, whose own settings suit only its kind."""
        own = self.on_data.get(data, {}) if published.DATASETS[data].kind == kind else {}
        return {**_AS_PUBLISHED, **self.settings, **self.on_data.get(kind, {}), **own}


def _following(recipe: str | None, defense: DefenseSpec) -> DefenseSpec:
    if defense.text != "bbc" or recipe == "paper":
        return defense
    return replace(defense, name=defense.name.replace("bbc", f"bbc-{recipe}", 1), own={"recipe": recipe, **defense.own})


_MOTION = {"eps": _of_height(_SWEEP[0]), "attack_steps": 20}
_IMAGES = {"attack_steps": 10}
_CCAT_SCHEDULE = {
    "epochs": 200,
    "batch_size": 100,
    "accumulate": 1,
    "optimizer": "sgd-plain",
    "warm_up": 0,
    "decay": "0.95^epoch",
    "weight_decay": 0,
}
_STEPS = "The step sizes and counts of the attacks, and any budget that a heading lacks, are ours."

_RECIPES = (
    Recipe("motion", "VI", "Defences of skeleton classifiers under SMART and CIASA", settings=_MOTION),
    Recipe(
        "basar",
        "VII",
        "The size of BASAR's perturbations",
        ("Our l and delta-a are in sixths of body height beside HDM05, else in the data's units; theirs may not be.",),
    ),
    Recipe(
        "eot-smart",
        "X",
        "BBC under SMART with averaged gradients",
        ("Our BBC is deterministic, so the gradients are averaged over points on the way from the clean clip.",),
    ),
    Recipe(
        "trades-budget",
        "VI",
        "TRADES at growing training budgets",
        (
            "Budgets are in sixths of body height. The paper tries up to 0.05; the two between are ours, and we hold "
            "its results for 0.005 alone.",
        ),
        settings=_MOTION,
        only={VICTIM: VICTIM, **{f"TRADES {eps}": "TRADES" if eps == _SWEEP[0] else None for eps in _SWEEP}},
    ),
    Recipe("heads", "XI", "The number of BBC's heads"),
    Recipe(
        "bayesian",
        "II",
        "Bayesian defences of image classifiers under EoT-PGD",
        (_STEPS,),
        settings=_IMAGES | {"deviation": 0.08, "alpha": 1},
        on_data={"STL-10": {"particles": 3}},
    ),
    Recipe("pgd", "III", "Adversarial training and BBC under PGD", (_STEPS,), settings=_IMAGES),
    Recipe(
        "gowal",
        "IV",
        "BBC beside the models of Gowal et al.",
        ("Our robust accuracies are PGD-50's, as BBC's published L∞ ones equal that column of Table III.", _STEPS),
    ),
    Recipe("bandits", "V", "Defences under a score attack", (_STEPS,), settings=_IMAGES),
    Recipe(
        "noise",
        "VIII",
        "BBC with input noise under AutoAttack, and detection",
        ("We flag an input if one draw of the noise changes its class. TPR is over the attacks that succeeded.",),
    ),
    Recipe("jem", "IX", "BBC behind a joint energy model, under AutoAttack", (_STEPS,)),
    Recipe("objective", "XII", "BBC's objective against TRADES, on the same heads", (_STEPS,), settings=_IMAGES),
    Recipe(
        "ccat",
        "CCAT",
        "Confidence-calibrated against plain adversarial training",
        (
            "RErr is the error among accepted inputs, at 99% TPR, over the authors' PGD and our suite at that threat. "
            "Lower is better.",
            "The worst case is an accuracy, and ignores rejection.",
        ),
        settings={"attack_steps": 40},
        on_data={"image": {"eps": "0.03", **_CCAT_SCHEDULE}, "SVHN": {"lr": 0.1}, "CIFAR-10": {"lr": 0.075}},
        eps="0.03",
        any_kind=True,
    ),
)
RECIPES = {recipe.name: recipe for recipe in _RECIPES}


def find(name: str) -> Recipe:
    """By its name, or its table's number."""
    numbered = {recipe.table: recipe for recipe in _RECIPES if recipe.only is None}
    return numbered.get(name.upper()) or choose("table", name.lower(), RECIPES)
