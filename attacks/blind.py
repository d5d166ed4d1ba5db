"""Blind transfer: examples are crafted on a surrogate alone, and the target model sees each of them once.

The engine never gets the target model, so nothing that it answers can stop a search or choose a point.
"""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from skelbbc.attacks.engine.attack import BATCH_SIZE, Attack
from skelbbc.attacks.engine.goals import Goal
from skelbbc.attacks.engine.result import AttackResult
from skelbbc.core.adapters import Model, arranged_examples, as_classifier, explaining_failures
from skelbbc.core.errors import DataError
from skelbbc.core.examples import Examples, LabelledData
from skelbbc.core.generators import PerExampleGenerator
from skelbbc.core.metadata import using_metadata
from skelbbc.core.models import call, check_logits, device_of, freeze, full_precision


def crafting_goal(attack: Attack, goal: Goal | None = None) -> Goal:
    """The goal with which an attack goes on to its last step, and gives its last point.

    Examples that only just fool the surrogate seldom fool another model. An attack with restarts gives the point of
    any run that fooled the surrogate best. One that seeks the nearest adversarial example, or that another library
    runs, ends as it always does.
    """
    goal = goal or attack.goal
    if attack.minimal or attack.external:
        return goal
    changes: dict[str, object] = {"stops": False}
    if attack.restarts == 1:
        changes["met"] = lambda self, logits, labels, targets: torch.zeros_like(labels, dtype=torch.bool)
    endless: Goal = object.__new__(type(type(goal).__name__, (type(goal),), changes))  # attacks look at its class
    vars(endless).update(vars(goal))
    return endless


class BlindTarget:
    """A model that is shown crafted examples. It answers the clean ones once, however many attacks it is shown."""

    def __init__(self, model: nn.Module, examples: Examples, seed: int, batch_size: int) -> None:
        self.model, self.device = freeze(model, fold=False), device_of(model)
        self.examples, self.seed, self.batch_size = examples, seed, batch_size
        self._rows = {name: row for row, name in enumerate(examples.ids.tolist())}
        self.clean_logits = self._logits(np.arange(len(examples)))
        check_logits(self.clean_logits, examples.labels)
        if not (finite := self.clean_logits.isfinite().all(1)).all():
            first = examples.ids[int(finite.int().argmin())]
            raise DataError(f"The model gives NaN or infinity for the clean example {first}.")

    def show(self, crafted: AttackResult, goal: Goal) -> AttackResult:
        """`crafted`, with this model's answers in place of the surrogate's."""
        rows = np.array([self._rows[name] for name in crafted.ids.tolist()])
        clean, logits = self.clean_logits[rows], self._logits(rows, crafted.adversarial)
        finite = logits.isfinite().all(1)
        success = goal.met(logits, crafted.labels, crafted.targets) & finite
        return replace(
            crafted,
            success=success,
            clean_prediction=clean.argmax(1),
            clean_confidence=clean.softmax(1).amax(1),
            prediction=logits.argmax(1),
            confidence=logits.softmax(1).amax(1),
            stalled=crafted.stalled & ~success,
            non_finite=crafted.non_finite | ~finite,
        )

    @torch.no_grad()
    def _logits(self, rows: np.ndarray, inputs: Tensor | None = None) -> Tensor:
        """Of the examples at these rows, or of `inputs` in their place. A randomised model has the same draw for both:
        the one of the engine's final check."""
        found = []
        for start in range(0, len(rows), self.batch_size):
            some = slice(start, start + self.batch_size)
            batch = self.examples.batch(rows[some]).to(self.device)
            streams = PerExampleGenerator.of(self.examples.ids[rows[some]], self.seed, self.device).fold_in("clean")
            points = batch.inputs if inputs is None else inputs[some].to(self.device)
            with using_metadata(batch.extras), full_precision(self.device):
                found.append(call(self.model, points, streams).float().cpu())
        return torch.cat(found)


def blind_transfer(
    attack: Attack,
    model: Model,
    examples: LabelledData,
    *,
    surrogate: Model,
    seed: int = 0,
    batch_size: int = BATCH_SIZE,
    references: LabelledData | None = None,
    goal: Goal | None = None,
) -> AttackResult:
    """Craft adversarial examples on a surrogate, and show each to the target model once.

    Published transfer rates are of this kind. An attack that is called with `surrogate=` is stronger, as it asks the
    target model for its verdict at every step.

    Args:
        attack: Any attack, such as `MIFGSM`. It goes on to its last step, even once the surrogate is fooled.
        model: The target model: an `nn.Module`, or a function of a tensor or an array. It needs no gradients.
        examples: A split of a store, a `Dataset`, or a pair `(inputs, labels)`.
        surrogate: The only model that the attack queries. For several, give an `Ensemble`.
        seed: Decides the random choices.
        batch_size: How many examples are attacked at a time.
        references: Other examples, for the attacks that start from them.
        goal: What counts as success. By default, any error.

    Returns:
        The crafted examples, with the target model's answers. `success[correct]` says which of them transferred.

    Example:
        The surrogate's logits are an image's two pixels, and the target model leans towards the first.

        >>> images, labels = torch.tensor([[0.55, 0.45], [0.58, 0.42]]).view(2, 1, 1, 2), [0, 0]
        >>> def target(images):
        ...     return images.flatten(1) + torch.tensor([0.07, 0.0])
        >>> attack = skelbbc.attacks.MIFGSM(skelbbc.image.ImageDomain(), eps=0.1)
        >>> blind_transfer(attack, target, (images, labels), surrogate=nn.Flatten()).success
        tensor([ True, False])
    """
    chosen = arranged_examples(examples, attack.domain, None)[0]
    endless = crafting_goal(attack, goal) if isinstance(goal, Goal | None) else goal  # which the call refuses
    crafted = attack(surrogate, chosen, seed=seed, batch_size=batch_size, references=references, goal=endless)
    target_model = as_classifier(model, chosen, attack.domain, None)
    with explaining_failures(target_model, chosen):
        return BlindTarget(target_model, chosen, seed, batch_size).show(crafted, goal or attack.goal)
