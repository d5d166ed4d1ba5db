"""PGD that gives up where the margin settles far from zero (after Adaptive AutoAttack, Liu et al. 2022)."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from skelbbc.attacks.engine.budgeted import UNLIMITED, Budgeted, vanished
from skelbbc.attacks.engine.rule import Oracle, State, Task
from skelbbc.attacks.per_example_apgd import ball_of
from skelbbc.core import losses
from skelbbc.core.norms import per_example, select

WARM_START = "warm start"  # the name of the metadata that holds a first perturbation for each example

_PUSH = 0.75  # the new step's weight against the last
_HALF_LIFE = 4  # the steps after which the step size has halved
_WARM = 0.25  # the factor on the step size after a warm start, which is near its end already
# By norm: the least steps of a run, and its patience. Sparse attacks gain slowly, and in jumps.
_CAUTION = {"linf": (1, 4.0), "l2": (1, 4.0), "l1": (8, 32.0), "l0": (8, 32.0)}


def progress(logits: Tensor, clean_logits: Tensor, labels: Tensor) -> Tensor:
    """The greatest fraction of its clean lead over any class that the label has lost. Above 1 it is an error."""
    now, before = (losses.label_logit(each, labels)[:, None] - each for each in (logits, clean_logits))
    lost = torch.where(before > 0, 1 - now / before, 1).nan_to_num(0)
    return losses.other_logits(lost, labels).amax(1)


@dataclass(frozen=True, kw_only=True)
class ScreeningPGD(Budgeted):
    """One run on the goal's loss, then one towards each of the likeliest wrong classes, each as long as it deserves.

    After `t` steps, a run ends if the margin that is left exceeds `patience / t` times what the run has gained. No
    scaling of the logits changes that. Each run starts at the point that came nearest to an error so far, and where
    the attack fails, that point is its result. The examples may be `WithBudgets`, and have a `WARM_START`.

    Args:
        longest: The most steps of one run.
        rivals: The number of runs towards a wrong class.
    """

    name, refills, trusts_surrogate = "screening", True, True
    positive = ("longest",)

    steps: int = UNLIMITED
    longest: int = 25
    rivals: int = 0

    def start(self, model: Oracle, task: Task) -> State:
        """The first query is of the clean example, whose logits every run measures its gain from."""
        zeros = task.clean.new_zeros(len(task.clean))
        points = dict.fromkeys(("current", "trial", "previous"), task.clean)
        return points | {
            "clean_logits": zeros[:, None].expand(-1, task.classes),
            "progress": zeros - torch.inf,
            "least": zeros + torch.inf,
            "run": zeros.long(),
            "age": zeros.long() - int(WARM_START in task.extras),
            "stalled": zeros == 0,
            "done": zeros > 0,
        }

    def step(self, model: Oracle, task: Task, state: State) -> State:
        within = task.cached("within", lambda: replace(self, threat=ball_of(self.ball, task)))
        trial, run, age, first = state["trial"], state["run"], state["age"], state["progress"] == -torch.inf
        ranking = losses.other_logits(state["clean_logits"], task.labels).argsort(dim=1, descending=True, stable=True)
        aim = ranking.gather(1, (run - 1).clamp(min=0)[:, None])[:, 0]

        def lead(logits: Tensor) -> Tensor:
            return losses.label_logit(logits, task.labels) - losses.label_logit(logits, aim)

        def margin(logits: Tensor) -> Tensor:
            """What is left to gain. The smooth loss that leads to any wrong class does not end at zero."""
            whole = torch.where(task.targets >= 0, task.loss(logits), losses.rank_margin(logits, task.labels, 1))
            return torch.where(run == 0, whole, lead(logits))

        logits, gradient = model.logits_and_gradient(lambda z: torch.where(run == 0, task.loss(z), lead(z)), trial)
        clean_logits = select(first, logits.to(trial), state["clean_logits"])
        least, reached = state["least"].fmin(margin(logits)), progress(logits, clean_logits, task.labels).to(trial)
        nearest = select(reached >= state["progress"], trial, state["current"])

        down = -within.ball.scale * within.ball.steepest(gradient * self.free(task))
        size = 2 / (1 + age.clamp(min=0) / _HALF_LIFE)
        if WARM_START in task.extras:
            size = torch.where(run == 0, _WARM * size, size)
        stepped = within.confine(trial + per_example(size, down) * down, task.clean)
        pushed = select(age > 0, trial.lerp(stepped, _PUSH) + (1 - _PUSH) * (trial - state["previous"]), stepped)
        if WARM_START in task.extras:
            pushed = select(first, task.clean + task.extras[WARM_START], pushed)

        ended = self._settled(least, margin(clean_logits) - least, age) | (vanished(down) & (age >= 0))
        return {
            "current": nearest,
            "trial": select(ended, nearest, within.confine(pushed, task.clean)),
            "previous": trial,
            "clean_logits": clean_logits,
            "progress": reached.fmax(state["progress"]),
            "least": least.masked_fill(ended, torch.inf),
            "run": run + ended,
            "age": (age + 1).masked_fill(ended, 0),
            "stalled": state["stalled"] & vanished(down),
            "done": ended & (run >= min(self.rivals, task.classes - 1)),
        }

    def _settled(self, least: Tensor, gain: Tensor, age: Tensor) -> Tensor:
        """A run that has gained nothing has shown nothing, and goes on."""
        shortest, patience = _CAUTION[self.ball.norm]
        return ((age >= shortest) & (gain > 0) & (least * age > patience * gain)) | (age >= self.longest)
