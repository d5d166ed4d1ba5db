"""BBC's settings and its two recipes."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Literal

from skelbbc.core.domain import PERCEPTIONS, Recipe
from skelbbc.core.errors import choose
from skelbbc.core.settings import changed, validate

ITERATIONS = 50
SHARED_CHAINS = True


@dataclass(frozen=True, kw_only=True)
class HeadSettings:
    """The heads, and how they are sampled, whatever their objective."""

    heads: int = 5
    head: Recipe = "paper"  # Linear, ReLU, Linear; the authors' is ReLU, Linear, Linear, ReLU
    features: Literal["logits", "latent"] = "logits"  # what the heads read
    ensemble: Literal["probabilities", "logits"] = "probabilities"  # averaged, or summed

    iterations: int | None = None  # None: 50, or one for every 4 examples if that is fewer
    batch_size: int = 32  # for each head
    augment: bool = True

    sghmc_steps: int = 30
    sghmc_lr: float = 0.01
    friction: float = 0.05
    burn_in: float = 0.3  # the share of all SGHMC steps in which their scale adapts
    prior_scale: float = 1.0  # each weight's prior is Gaussian, with this deviation over √fan-in

    def __post_init__(self) -> None:
        counts = "heads", "iterations", "batch_size", "sghmc_steps"
        positive = *counts, "sghmc_lr", "friction", "prior_scale"
        validate(self, positive=positive, shares=("friction", "burn_in"))

    def iterations_for(self, examples: int) -> int:
        return self.iterations or min(ITERATIONS, math.ceil(examples / 4))


@dataclass(frozen=True, kw_only=True)
class BBCSettings(HeadSettings):
    """The paper's method, but for the shared chains. It gives no step sizes, counts or λ, so those are ours.

    Lengths are multiples of the domain's `unit`, and rates of its square.
    """

    optional: ClassVar[tuple[str, ...]] = ("shared_chains",)  # stored only if set, as earlier runs lack them

    clean_weight: float = 1.0
    negative_weight: float = 1.0
    adversary_weight: float = 1.0
    follow: Literal["head", "ensemble"] = "head"  # whose logits the chains climb
    shared_chains: bool | None = None  # all heads learn from one batch of chains; None: SHARED_CHAINS

    negative_term: Literal["mean", "logsumexp"] = "mean"
    negative_steps: int = 10
    negative_rate: float = 0.00125  # ε²/2, with ε = 0.05
    negative_noise: float = 1.0
    buffer: int = 100  # persistent chains for each head
    restart: float = 0.05

    adversary_term: Literal["logit", "ce"] = "logit"
    adversary_class: Literal["own", "random"] = "own"  # the logit that a chain climbs; the term keeps the true label
    adversary_steps: int = 10
    adversary_rate: float = 0.00005  # ε = 0.01
    adversary_noise: float = 1.0
    start_radius: float = 0.1
    distance: Recipe = "paper"
    perception: str = "auto"  # where the distance compares a network's features: resnet18, victim or a weights file
    distance_weight: float = 4e5  # λ, large because the distance is a mean over all joints and frames

    # Guards against divergence. Terms 2 and 3 are unbounded as published.
    max_drift: float = 0.02  # the most that a chain's gradient moves it in a step, as a root mean square
    correction_penalty: float = 0.25  # on the squared length of what a head adds to the logits

    def __post_init__(self) -> None:
        super().__post_init__()
        validate(self, positive=("max_drift",), shares=("restart",))
        if self.perception not in PERCEPTIONS:  # a run may go on in another folder
            object.__setattr__(self, "perception", str(Path(self.perception).expanduser().absolute()))

    @property
    def shares_chains(self) -> bool:
        return SHARED_CHAINS if self.shared_chains is None else self.shared_chains

    @classmethod
    def recipe(cls, name: str, /, **changes: object) -> "BBCSettings":
        """`paper`, or `authors` for the method as its authors' program runs it."""
        return changed(cls(), choose("recipe", name, RECIPES) | changes)


RECIPES: dict[str, dict[str, object]] = {
    "paper": {},
    "authors": {
        "head": "authors",
        "ensemble": "logits",
        "augment": False,
        "negative_weight": 0.1,
        "adversary_weight": 0.1,
        "follow": "ensemble",
        "negative_rate": 2.0,
        "negative_noise": 0.005,
        "restart": 1.0,
        "adversary_term": "ce",
        "adversary_rate": 2.0,
        "adversary_noise": 0.005,
        "distance": "authors",
        "distance_weight": 1.0,
        "sghmc_lr": 0.001,
        "correction_penalty": 0.0,
    },
}
