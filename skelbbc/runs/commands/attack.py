"""Attacking the models of a run, and keeping the results."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from torch import nn

from skelbbc.attacks import ATTACKS, Attack, AttackResult, FirstError, Goal, ResultFolder, Target
from skelbbc.attacks.blind import BlindTarget
from skelbbc.attacks.engine.attack import BATCH_SIZE
from skelbbc.core import parallel, plugins
from skelbbc.core.errors import UsageError
from skelbbc.core.examples import check_counts
from skelbbc.core.files import locked
from skelbbc.core.models import is_randomized
from skelbbc.core.settings import changed, setting_types
from skelbbc.evaluation import summarize
from skelbbc.evaluation.records import AttackSummary
from skelbbc.evaluation.stored import complete
from skelbbc.motion import MotionDomain, MotionRestriction
from skelbbc.runs import attack_spec
from skelbbc.runs.documents import header
from skelbbc.runs.options import JobOptions, pick_device
from skelbbc.runs.records import AttackDocument, AttackedModel
from skelbbc.runs.results import attack_job, clips_key
from skelbbc.runs.run import VICTIM, Run
from skelbbc.runs.surrogates import StoredModel, Surrogate

__all__ = ["ATTACKS", "attack"]


@plugins.one_command()
def attack(
    name: str = "smart",
    *,
    run: Run | str | Path | None = None,
    models: tuple[str, ...] = (),
    recipe: str = "default",
    settings: Mapping[str, object] | None = None,
    eps: str | None = None,
    norm: str | None = None,
    reach: str | None = None,
    joints: str | None = None,
    frames: str | None = None,
    bone_cap: str | None = None,
    target: str | int | None = None,
    confident: bool = False,
    surrogate: str | Path | Sequence[str | Path] | None = None,
    blind: bool = False,
    source_classes: Sequence[str | int] = (),
    on: str = "test",
    limit: int | None = None,
    data: str | Path | None = None,
    force: bool = False,
    seed: int = 0,
    batch_size: int = BATCH_SIZE,
    device: str = "auto",
) -> AttackDocument:
    """Run one attack on the models of a run, and keep its adversarial examples there.

    Stored results are reused, so the same call resumes an interrupted one.

    Args:
        name: A built-in attack such as `smart`, `pgd` or `basar`, or your own as `file.py:Class`.
        run: The run, or its folder. The default is the newest under `./runs`.
        models: The names of the models to attack. The default is all.
        recipe: A named set of the attack's settings, such as `authors`.
        settings: The attack's settings by name, such as `steps`.
        eps: The budget with its unit, such as `5mm`, `2px`, `0.5%` of body height or `8/255`; or `none`. The default
            is the attack's.
        norm: The budget's norm: `linf`, `l2`, `l1` or `l0`.
        reach: How far `l0` may move each coordinate.
        joints: Move only these, such as `left_arm,head`.
        frames: Move only these, such as `0-9,30`.
        bone_cap: The most that a bone's length may change, such as `2%`.
        target: Aim at this class: a name, a number from 0, `random` or `least-likely`. The default is any wrong one.
        confident: Go on after the first error, to the most confident one.
        surrogate: A model of this run, or another run, that the attack queries in place of the target model. Several
            are an ensemble, whose logits are the mean of theirs.
        blind: Craft the examples on the surrogate alone, and show each to the target model once.
        source_classes: Attack only the examples of these classes.
        on: The split to measure on, `test` or `val`.
        limit: Take a class-balanced subset of this many examples.
        data: Where the run's dataset is now, if it has moved.
        force: Attack again, though there are stored results.
        seed: Seeds all random choices.
        batch_size: Examples in each pass through the model.
        device: `cpu`, `cuda`, `cuda:N`, or `auto` for a GPU if there is one.

    Returns:
        The document that `--json` prints. Each entry of `models` has the `clean_accuracy`, the `robust_accuracy`, the
        `sizes` of the perturbations, and the folder of its `results`.

    Example:
        >>> made = skelbbc.runs.train("synthetic", size="tiny", defense="none", settings={"epochs": 1})
        >>> victim = attack("fgsm", run=made["run"], eps="5mm", limit=13)["models"]["victim"]
        >>> victim["count"], victim["robust_accuracy"] <= victim["clean_accuracy"]
        (13, True)
    """
    check_counts(limit=limit, batch_size=batch_size)
    named_surrogates = [surrogate] if isinstance(surrogate, str | Path) else list(surrogate or ())
    if blind and not named_surrogates:
        raise UsageError("--blind needs a model to craft the examples on: give --surrogate too.")
    run = Run.open(run)
    with parallel.joined(pick_device(device)):
        folders, store, changes = run.models(models), run.shared_data(data), dict(settings or {})
        classes, domain = store.description.classes, store.domain
        if name == "smart" and isinstance(named := changes.get("target"), str):
            changes["target"] = attack_spec.class_number(named, classes)
        chosen = _within(attack_spec.build_attack(name, domain, recipe, changes), eps, norm, reach)
        if (joints, frames, bone_cap) != (None,) * 3:
            if not isinstance(domain, MotionDomain):
                raise UsageError(f"--joints, --frames and --bone-cap are for motion, not for {domain.subject}.")
            limits = MotionRestriction.parse(domain.skeleton, store.shape[1], joints, frames, bone_cap)
            chosen = replace(chosen, restriction=limits)
        goal = attack_spec.build_goal(target, confident, classes)
        if goal and chosen.goal != FirstError():
            raise UsageError(f"These settings give {chosen.name} a goal of its own: leave out --confident or --target.")
        chosen.check(aim := goal or chosen.goal, len(classes))
        chosen = attack_spec.with_effective_settings(chosen, len(classes))
        examples = attack_spec.pick_examples(run, store, on, limit, source_classes)
        options = JobOptions(on=on, seed=seed, batch_size=batch_size, device=device, force=force)
        others = [StoredModel(*attack_spec.find_surrogate(run, each)) for each in named_surrogates]
        queried = Surrogate(others, store, options, run.model(VICTIM).attacks_folder) if others else None
        chosen = attack_spec.with_discriminator(chosen, run, store)
        chosen = queried.equip(chosen) if queried else chosen

        job, crafted = attack_job(chosen, goal, name, seed, on), None
        if queried and blind:
            with plugins.guarded(name):
                crafted = queried.craft(chosen, job, examples, f"{chosen.name.upper()} on the surrogate", goal)
        rows: dict[str, AttackedModel] = {}
        for folder in folders:
            own = Surrogate([StoredModel(run, folder)], store, options, folder.attacks_folder)
            model, ready = own.model, chosen if queried else own.equip(chosen)
            key = {**job, "attack": ready.describe(), "model": own.key, "clips": clips_key(store, examples)}
            if queried:
                key |= {"surrogate": queried.key} | ({"blind": True} if blind else {})
            results = ResultFolder.keyed(folder.attacks_folder, chosen.name, key)
            with plugins.guarded(name):
                if crafted:
                    target_model = BlindTarget(model, examples, seed, batch_size)
                    result = parallel.on_rank_zero(partial(_shown_once, results, key, crafted, target_model, aim))
                else:
                    result = complete(
                        results,
                        key,
                        ready,
                        model,
                        examples,
                        title=f"{chosen.name.upper()} on {folder.name}",
                        force=force,
                        seed=seed,
                        batch_size=batch_size,
                        references=store.split("train"),
                        goal=goal,
                        surrogate=queried.model if queried else None,
                    )
                rows[folder.name] = _row(summarize(result), model, results)
    number = aim.target if isinstance(aim, Target) else None
    return {
        **header(run),
        **job,
        "access": chosen.access.name.lower(),
        "loss": attack_spec.loss_name(chosen, aim),
        "budget": domain.format_threat(chosen.threat) if chosen.threat else None,
        "surrogate": " + ".join(dict.fromkeys(str(other.folder.path) for other in others)) or None,
        "blind": blind,
        "target": classes[number] if number is not None else "random" if aim == Target() else target,
        "in_target_class": 0 if number is None else int((examples.labels == number).sum()),
        "source_classes": [classes[attack_spec.class_number(each, classes)] for each in source_classes],
        "units": domain.units,
        "models": rows,
    }


def _shown_once(
    results: ResultFolder, key: Mapping[str, object], crafted: ResultFolder, target: BlindTarget, goal: Goal
) -> AttackResult:
    """Keep the target model's answers to the crafted examples as an attack on it. Gives them without their inputs."""
    with locked(results.path):
        for file in (results.record, *results.shards):
            file.unlink(missing_ok=True)
        for part in crafted.parts():
            results.add(target.show(part, goal))
        result = results.read(adversarial=False)
        results.finish({**key, "access": crafted.read_record()["access"], "summary": summarize(result)})
    return result


def _row(summary: AttackSummary, model: nn.Module, results: ResultFolder) -> AttackedModel:
    means = summary["means"]
    return {
        **summary,
        "l": means.get("l"),
        "delta_a": means.get("acceleration"),
        "delta_alpha": means.get("angular"),
        "delta_bone": means.get("bone_ratio"),
        "on_manifold": means.get("on_manifold"),
        "randomized": is_randomized(model),
        "results": str(results.path),
    }


def _within(chosen: Attack, eps: str | None, norm: str | None, reach: str | None) -> Attack:
    """Give the attack the user's budget. For one that minimises a norm, `norm` chooses that too."""
    minimises = "norm" in setting_types(type(chosen))
    if minimises and norm:
        chosen = changed(chosen, {"norm": norm.lower()})
    if eps is not None and str(eps).strip().lower() == "none":
        if (chosen := replace(chosen, threat=None)).threat is not None:
            raise UsageError(f"{chosen.name} needs a budget.")
        return chosen
    if eps is None and (chosen.threat is None or (norm, reach) == (None, None)):
        if reach or (norm not in (None, "linf") and not minimises):
            raise UsageError("--norm needs a budget: give --eps too.")
        return chosen
    usual = getattr(chosen, "norm", chosen.threat.norm if chosen.threat else "linf")
    return replace(chosen, threat=chosen.domain.threat(norm or usual, eps, reach))
