"""Defences: classifiers built around a frozen victim, and the methods that train a new model instead."""

from skelbbc.core.models import Defense
from skelbbc.defenses.aaa import AAA, AAASettings
from skelbbc.defenses.bbc import BBC, BBCSettings
from skelbbc.defenses.bbc.posterior import fit_head_posterior
from skelbbc.defenses.bbc.variants import CCATHeads, CCATHeadSettings, TRADESHeads, TRADESHeadSettings
from skelbbc.defenses.certified.guard import CertifiedGuard
from skelbbc.defenses.certified.settings import CertifiedGuardSettings
from skelbbc.defenses.flip import FlipDetection, FlipSettings
from skelbbc.defenses.noise import InputNoise, NoiseSettings
from skelbbc.defenses.post_train.denoised import Denoised, DenoisedSettings
from skelbbc.defenses.post_train.guard import Control, Guard, GuardSettings
from skelbbc.defenses.post_train.purifier import Purifier, PurifierSettings
from skelbbc.defenses.post_train.robust import RobustSettings
from skelbbc.defenses.retraining.adv_bnn import AdvBNN
from skelbbc.defenses.retraining.adversarial import Adversarial
from skelbbc.defenses.retraining.awp import AWP
from skelbbc.defenses.retraining.ccat import CCAT
from skelbbc.defenses.retraining.fat import FAT
from skelbbc.defenses.retraining.ig_bnn import IGBNN
from skelbbc.defenses.retraining.jem import JEM
from skelbbc.defenses.retraining.las_at import LASAT
from skelbbc.defenses.retraining.lbgat import LBGAT
from skelbbc.defenses.retraining.mart import MART
from skelbbc.defenses.retraining.method import Retraining, TrainingStep
from skelbbc.defenses.retraining.pgd_at import PGDAT, SMARTAT
from skelbbc.defenses.retraining.rat import RAT
from skelbbc.defenses.retraining.trades import TRADES
from skelbbc.defenses.smoothing import Smoothing, SmoothingSettings, TrainedSmoothing

_KINDS: tuple[type[Defense | Retraining], ...] = (
    *(CertifiedGuard, Purifier, Guard, Control, Denoised),
    *(BBC, TRADESHeads, CCATHeads, InputNoise, FlipDetection, Smoothing, AAA),
    *(PGDAT, SMARTAT, TRADES, MART, FAT, AWP, RAT, LBGAT, LASAT, CCAT, AdvBNN, IGBNN, JEM, TrainedSmoothing),
)
DEFENSES = {each.kind: each for each in _KINDS}

__all__ = [
    "AAA",
    "AWP",
    "BBC",
    "CCAT",
    "DEFENSES",
    "FAT",
    "IGBNN",
    "JEM",
    "LASAT",
    "LBGAT",
    "MART",
    "PGDAT",
    "RAT",
    "SMARTAT",
    "TRADES",
    "AAASettings",
    "AdvBNN",
    "Adversarial",
    "BBCSettings",
    "CCATHeadSettings",
    "CCATHeads",
    "CertifiedGuard",
    "CertifiedGuardSettings",
    "Control",
    "Defense",
    "Denoised",
    "DenoisedSettings",
    "FlipDetection",
    "FlipSettings",
    "Guard",
    "GuardSettings",
    "InputNoise",
    "NoiseSettings",
    "Purifier",
    "PurifierSettings",
    "Retraining",
    "RobustSettings",
    "Smoothing",
    "SmoothingSettings",
    "TRADESHeadSettings",
    "TRADESHeads",
    "TrainedSmoothing",
    "TrainingStep",
    "fit_head_posterior",
]
