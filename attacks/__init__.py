"""The attack engine, and one file per attack."""

from skelbbc.attacks.engine import Attack
from skelbbc.attacks.goals import ConfidentError, FirstError, Goal, OutsideTop, Target
from skelbbc.attacks.result import AttackResult
from skelbbc.attacks.rule import Access, Oracle, State, Task
from skelbbc.attacks.shards import ResultFolder
from skelbbc.attacks.smart import SMART
from skelbbc.core.threats import L2, Linf

__all__ = [
    "L2",
    "SMART",
    "Access",
    "Attack",
    "AttackResult",
    "ConfidentError",
    "FirstError",
    "Goal",
    "Linf",
    "Oracle",
    "OutsideTop",
    "ResultFolder",
    "State",
    "Target",
    "Task",
]
