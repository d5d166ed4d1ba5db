"""The stored models that an attack queries, and the examples that are crafted on them for a blind transfer."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from torch import nn

from skelbbc.attacks import TASAR, Access, Attack, Ensemble, Goal, ResultFolder
from skelbbc.attacks.blind import crafting_goal
from skelbbc.core import parallel
from skelbbc.core.examples import Examples
from skelbbc.core.files import digest, is_writable
from skelbbc.core.weights import read_weights, write_weights
from skelbbc.datasets import Store
from skelbbc.defenses.bbc.posterior import HeadPosterior, fit_head_posterior
from skelbbc.evaluation.stored import complete
from skelbbc.runs.models.storage import checked_model, identity, require_gradients
from skelbbc.runs.options import JobOptions
from skelbbc.runs.results import clips_key
from skelbbc.runs.run import ModelFolder, Run


class StoredModel(NamedTuple):
    run: Run
    folder: ModelFolder


class Surrogate:
    """One model, or an ensemble whose order does not matter.

    What is made for it is kept with its first member, or under `spare` if that one's folder is read-only.
    """

    def __init__(self, members: Sequence[StoredModel], store: Store, options: JobOptions, spare: Path) -> None:
        distinct = {member.folder.path.resolve(): member for member in members}.values()
        self.members = sorted(distinct, key=lambda member: digest(identity(*member)))
        self.store, self.options = store, options
        home = self.members[0].folder.attacks_folder
        self.folder = (home if is_writable(home) else spare) / "blind"

    @cached_property
    def model(self) -> nn.Module:
        options = self.options
        models = [checked_model(*member, self.store, options.device, options.batch_size) for member in self.members]
        return Ensemble(models) if models[1:] else models[0]

    @property
    def key(self) -> object:
        """All that decides its outputs. It holds only for a `model` that has been loaded."""
        identities = [identity(*member) for member in self.members]
        return identities if identities[1:] else identities[0]

    def equip(self, attack: Attack) -> Attack:
        """The attack, ready to query this surrogate. TASAR's heads are fitted when they are first needed."""
        model, store, seed = self.model, self.store, self.options.seed
        if attack.access is Access.GRADIENTS:
            require_gradients(model)
        if not isinstance(attack, TASAR) or attack.posterior is not None:
            return attack
        path = self.folder / f"heads-{digest([self.key, store.fingerprint, seed, TASAR.version])}.safetensors"

        def fit() -> None:
            if not path.exists():
                write_weights(path, fit_head_posterior(model, store.domain, store.split("train"), seed=seed).weights())

        parallel.on_rank_zero(fit)
        weights = read_weights(path, as_saved=True, advice="Delete it, and the heads are fitted again.")
        return replace(attack, posterior=HeadPosterior(weights))

    def craft(
        self, attack: Attack, job: Mapping[str, object], examples: Examples, title: str, goal: Goal | None = None
    ) -> ResultFolder:
        """Run the attack on this surrogate alone, or find its results. `job` is the part of their key that it adds."""
        attack, options = self.equip(attack), self.options
        key = {**job, "attack": attack.describe(), "model": self.key, "clips": clips_key(self.store, examples)}
        results = ResultFolder.keyed(self.folder, attack.name, key)
        complete(
            results,
            key,
            attack,
            self.model,
            examples,
            title=title,
            force=options.force,
            seed=options.seed,
            batch_size=options.batch_size,
            references=self.store.split("train"),
            goal=crafting_goal(attack, goal),
        )
        return results
