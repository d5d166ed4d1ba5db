"""Attacks on classifiers of motion and of images: one file for each, and the `engine` that runs them all.

An attack is a frozen dataclass of settings. Call it on a model, inputs and labels to get an `AttackResult`. `ATTACKS`
has the built-in ones under the names that the command line uses.
"""

from skelbbc.attacks.apgd import APGD
from skelbbc.attacks.autoattack import AutoAttack
from skelbbc.attacks.bandits import Bandits
from skelbbc.attacks.basar import BASAR
from skelbbc.attacks.blind import blind_transfer
from skelbbc.attacks.bone_length import BoneLength
from skelbbc.attacks.ciasa import CIASA, AuthorsCIASA
from skelbbc.attacks.engine.attack import Attack
from skelbbc.attacks.engine.budgeted import Budgeted
from skelbbc.attacks.engine.goals import ConfidentError, FirstError, Goal, LeastLikely, OutsideTop, Target
from skelbbc.attacks.engine.result import AttackResult
from skelbbc.attacks.engine.rule import Access, Oracle, Rule, State, Task
from skelbbc.attacks.engine.shards import ResultFolder
from skelbbc.attacks.ensemble import Ensemble
from skelbbc.attacks.fgsm import FGSM
from skelbbc.attacks.fmn import FMN
from skelbbc.attacks.frame import Frame
from skelbbc.attacks.geometry import Geometry
from skelbbc.attacks.logit_matching import LogitMatching
from skelbbc.attacks.mi_fgsm import MIFGSM
from skelbbc.attacks.pgd import PGD
from skelbbc.attacks.query_limited import QueryLimited
from skelbbc.attacks.random_sampling import RandomSampling
from skelbbc.attacks.simple import Simple
from skelbbc.attacks.smart import SMART
from skelbbc.attacks.smooth_fgsm import SmoothFGSM
from skelbbc.attacks.square import Square
from skelbbc.attacks.tasar import TASAR
from skelbbc.core.threats import L0, L1, L2, Linf

_MOTION = SMART, CIASA, BASAR, BoneLength
_IMAGE = Frame, AutoAttack
_GENERIC = FGSM, PGD, APGD, FMN, Square, Bandits, QueryLimited, Simple, Geometry, RandomSampling
_TRANSFER = MIFGSM, TASAR, SmoothFGSM
ATTACKS: dict[str, type[Attack]] = {kind.name: kind for kind in (*_MOTION, *_IMAGE, *_GENERIC, *_TRANSFER)}

__all__ = [
    "APGD",
    "ATTACKS",
    "BASAR",
    "CIASA",
    "FGSM",
    "FMN",
    "L0",
    "L1",
    "L2",
    "MIFGSM",
    "PGD",
    "SMART",
    "TASAR",
    "Access",
    "Attack",
    "AttackResult",
    "AuthorsCIASA",
    "AutoAttack",
    "Bandits",
    "BoneLength",
    "Budgeted",
    "ConfidentError",
    "Ensemble",
    "FirstError",
    "Frame",
    "Geometry",
    "Goal",
    "LeastLikely",
    "Linf",
    "LogitMatching",
    "Oracle",
    "OutsideTop",
    "QueryLimited",
    "RandomSampling",
    "ResultFolder",
    "Rule",
    "Simple",
    "SmoothFGSM",
    "Square",
    "State",
    "Target",
    "Task",
    "blind_transfer",
]
