"""Every attack, with settings that make it quick."""

import torch

from skelbbc.attacks import ATTACKS, AuthorsCIASA, Linf
from skelbbc.defenses.bbc.heads import Heads
from skelbbc.defenses.bbc.posterior import HeadPosterior
from skelbbc.defenses.bbc.settings import HeadSettings
from skelbbc.motion.discriminator import PoseDiscriminator

BOX = Linf(0.25)
SETTINGS = {
    "smart": {"steps": 12, "rate": 0.2, "max_step": 0.2},
    "ciasa": {"steps": 6, "rate": 0.05, "smoothness": 0.1, "naturalness": 0.1},
    "authors-ciasa": {"steps": 12, "rate": 0.2, "max_step": 0.2},
    "basar": {"queries": 40, "scouting": 15, "project_every": 10, "threat": None},
    "bone-length": {"steps": 6, "change": 0.3, "restarts": 2, "threat": None},
    "fgsm": {},
    "pgd": {"steps": 4, "restarts": 2, "eot": 2},
    "apgd": {"steps": 6, "restarts": 2, "loss": "targeted"},
    "fmn": {"steps": 10, "threat": None},
    "query-limited": {"queries": 40, "pairs": 4},
    "mi-fgsm": {"steps": 8},
    "tasar": {"steps": 6, "draws": 2},
    "smooth-fgsm": {"steps": 8, "window": 0.5},
    "geometry": {"queries": 9},
}


def posterior(classes, heads=2, deviation=0.02):
    """Heads that were never fitted, and so change the logits little."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        means = Heads(classes, classes, HeadSettings(heads=heads)).state_dict()
    weights = {f"mean.{name}": mean for name, mean in means.items()}
    return HeadPosterior(weights | {f"deviation.{k}": torch.full_like(v, deviation) for k, v in means.items()})


def make(name, domain, classes=3, **changes):
    settings = {"threat": BOX} | SETTINGS.get(name, {"queries": 30}) | changes
    if name == "ciasa":
        settings["discriminator"] = PoseDiscriminator(domain.skeleton)
    if name == "tasar":
        settings["posterior"] = posterior(classes)
    return ATTACKS.get(name, AuthorsCIASA)(domain, **settings)
