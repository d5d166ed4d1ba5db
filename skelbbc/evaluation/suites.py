"""What an evaluation runs: the suites, a user's custom attacks, and the parts of a model to attack through."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace

from torch import nn

from skelbbc.attacks import Attack
from skelbbc.core.models import Defense
from skelbbc.core.parts import declared_parts
from skelbbc.core.threats import Threat


@dataclass(frozen=True)
class Suite:
    """How much effort an evaluation spends, and on what. `SUITES` holds "quick", "standard", "thorough" and "paper".

    Args:
        name: What reports call it.
        steps: The steps of the main APGD attack.
        short: The steps in each run of the later attacks.
        queries: The queries of each attack that uses no gradients.
        eot: Over how many draws the gradients of a randomised model are averaged.
        rivals: How many of the likeliest wrong classes targeted attacks aim at. With 0, the targeted attacks, logit
            matching, SMART and CIASA are left out.
        stress: Whether to measure all unseen threats and the distal examples, which are no part of the worst case.
        published: Whether to run the attacks of BBC's published protocol.
        brief: Whether to run only the main attack of that protocol.
        details: Whether to measure the curve against budget, any unseen threat, and the false alarms under attack.
            These take most of the time.
        resolution: The precision of the curve against budget, as a fraction of the budget at each point.
        sample: The size of the fixed sample on which the diagnostics, Square, the curve against budget and the unseen
            threats run. A large test set gets a tenth of its examples, up to 1000. With `None`, they run on all.
        audit: If above 0, attacks drop the examples that stay far from an error, and so many of those are attacked in
            full as a check. A large test set gets a fiftieth of them, up to 1000.

    Example:
        >>> from dataclasses import replace
        >>> longer = replace(skelbbc.evaluation.SUITES["quick"], name="longer", steps=200)
        >>> longer.steps, longer.queries
        (200, 200)
    """

    name: str
    steps: int
    short: int
    queries: int
    eot: int
    rivals: int = 0
    stress: bool = False
    published: bool = False
    brief: bool = False
    details: bool = True
    resolution: float = 0.02
    sample: int | None = None
    audit: int = 0


_THOROUGH = Suite("thorough", steps=100, short=50, queries=1000, eot=8, rivals=5, stress=True)
_STANDARD = replace(_THOROUGH, name="standard", sample=48, audit=16)
SUITES = {
    "quick": Suite("quick", steps=50, short=20, queries=200, eot=4, resolution=0.05),
    "standard": _STANDARD,
    "thorough": _THOROUGH,
    "paper": replace(_STANDARD, name="paper", published=True),
}


@dataclass(frozen=True)
class CustomAttack:
    """An attack that a user adds to the suite. `key` tells its versions apart, and `guard` surrounds its run."""

    attack: Attack
    key: Mapping[str, object] = field(default_factory=dict)
    guard: Callable[[], AbstractContextManager[object]] = nullcontext

    def within(self, threat: Threat) -> "CustomAttack":
        with self.guard():
            return replace(self, attack=replace(self.attack, threat=threat))


def parts_of(model: nn.Module) -> dict[str, nn.Module]:
    """The parts of a defence and of all that it goes around. An inner defence that has any is a part too.

    The titles enter the keys of stored results.
    """
    found: dict[str, nn.Module] = {}
    stage: nn.Module | None = model
    while stage is not None:
        parts = declared_parts(stage)
        if parts and isinstance(stage, Defense) and stage is not model:
            parts = {f"the {getattr(stage, 'kind', 'inner defence')} alone": stage} | parts
        found |= {title + " within" * (title in found): part for title, part in parts.items()}
        stage = stage.victim if isinstance(stage, Defense) else None
    return found
