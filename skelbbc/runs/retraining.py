"""Defences that train a new model of the victim's architecture. The victim stays as it is."""

from collections.abc import Mapping
from typing import Any

import torch

from skelbbc.classifiers.own import factory
from skelbbc.core.errors import choose
from skelbbc.core.settings import changed, setting_types, values_of
from skelbbc.datasets import Store
from skelbbc.defenses import AdversarySettings, train_adversarially
from skelbbc.runs import victims
from skelbbc.runs.folder import ModelFolder, Run
from skelbbc.runs.models import Fitted, add_model, load_model, pick_device, require_gradients
from skelbbc.training import TrainingSettings
from skelbbc.training.loop import seeded

PGD_AT = "pgd-at"


def retrain(run: Run, store: Store, folder: ModelFolder, settings: Mapping[str, Any], seed: int, device: str) -> None:
    """`settings` change the victim's training settings, and give the attack's, `eps`, `norm` and `reach`."""
    require_gradients(load_model(run, device=device))
    changes, problem, chosen = dict(settings), run.problem, pick_device(device)
    threat = store.domain.threat(changes.pop("norm", "linf"), changes.pop("eps", None), changes.pop("reach", None))
    of_attack = setting_types(AdversarySettings)
    for name in changes:
        choose("setting", name, setting_types(TrainingSettings) | of_attack)
    adversary = changed(AdversarySettings(), {name: changes.pop(name) for name in of_attack if name in changes})
    usual = run.job["training"] or victims.training(run.classifier, run.job["size"], None, {}, store, chosen)
    training = changed(TrainingSettings(**usual), changes)

    def fit() -> Fitted:
        with seeded(torch.device("cpu"), seed, 0):
            model, kept = victims.trainable(run.classifier, run.job["victim"], problem, [], store)
        how: Any = {"threat": threat, "adversary": adversary, "seed": seed, "checkpoint": folder.checkpoint}
        outcome = train_adversarially(model.to(chosen), store.domain, store.split("train"), training, **how)
        signature = victims.signature(model, problem) if factory.is_own(run.classifier) else None
        return model, kept.state_dict(), {"steps": outcome.steps, "signature": signature}

    recipe = {"training": values_of(training), "adversary": values_of(adversary), "threat": threat.describe()}
    plan = {"kind": PGD_AT, "parent": None, "seed": seed, "settings": run.job["victim"] | recipe}
    add_model(folder, plan, store, fit, training.batch_size)
