"""Which classes an attacker can have each example taken for. The worst case stops at the first error, in any class."""

from dataclasses import replace

import torch

from skelbbc.attacks.engine.goals import Rival
from skelbbc.core.generators import PerExampleGenerator
from skelbbc.evaluation.effort import screening_attack
from skelbbc.evaluation.runner import SuiteRunner


def attack_each_class(runner: SuiteRunner) -> None:
    """Drive each broken example to its wrong classes, the likeliest first.

    That ends when it has resisted as many as the suite has rivals. What is found goes into the worst case's `reached`.
    """
    worst_case, suite = runner.worst_case, runner.suite
    attack = replace(screening_attack(worst_case, suite), rivals=0) if runner.drops else runner.apgd(suite.short)
    labels, every = worst_case.examples.labels, torch.arange(len(worst_case.examples))
    resisted = torch.zeros_like(labels)
    with worst_case.stage("False alarms under attack"):
        for rank in range(1, worst_case.evaluated.classes):
            trying = ~worst_case.robust & (resisted < max(1, suite.rivals))
            if not trying.any():
                break
            goal, title = Rival(rank=rank), f"{'PGD' if runner.drops else 'APGD'} towards wrong class number {rank}"
            targets = goal.aim(worst_case.clean.logits, labels, PerExampleGenerator(every))
            for surrogate in runner.strong_surrogates:
                chosen = trying & ~worst_case.reached[every, targets]
                runner.run("false-alarms", title, attack, chosen, surrogate=surrogate, goal=goal, noted=False)
            resisted += trying & ~worst_case.reached[every, targets]
