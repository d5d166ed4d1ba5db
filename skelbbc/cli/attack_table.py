"""What `skelbbc attack` prints."""

from collections.abc import Iterator
from itertools import groupby
from typing import TYPE_CHECKING, Any

import click

from skelbbc.cli.output import clips, percent, table

if TYPE_CHECKING:
    from skelbbc.runs.records import AttackDocument, AttackedModel

_ENDLESS = 10**9  # steps
# Settings whose names could mean something else in a custom attack.
_SPECIAL_FORMS = {"bone-length": {"change": "bones ±{:.0%}"}, "frame": {"width": "a frame of {:.0%} of the side"}}


def attack_table(document: "AttackDocument") -> None:
    from skelbbc.viz.tables.words import display_unit

    models, noun = document["models"], document["noun"]
    _, factor, unit = display_unit(document["units"])

    def number(value: float | None, form: str) -> str:
        return "-" if value is None else form.format(value)

    def size(value: float | None) -> str:
        return number(value and factor * value, f"{{:.2f}}{unit}")

    def outcome(model: "AttackedModel") -> tuple[object, ...]:
        interval = "{:.1%} to {:.1%}".format(*model["robust_interval"])
        accuracies = percent(model["clean_accuracy"]), percent(model["robust_accuracy"]), interval
        return *accuracies, model["fooled"], size(model["sizes"]["mean"]), size(model["sizes"]["max"]), model["count"]

    def of_images(model: "AttackedModel") -> tuple[object, ...]:
        means, queries = model["means"], None if _external(document) else model["queries"]
        return number(means["l2"], "{:.3f}"), number(means["psnr"], "{:.1f} dB"), number(queries, "{:.0f}")

    def of_motion(model: "AttackedModel") -> tuple[object, ...]:
        lengths = size(model["l"]), size(model["delta_a"]), number(model["delta_alpha"], "{:.2f}°")
        fractions = number(model["delta_bone"], "{:.2%}"), percent(model["on_manifold"])
        return *lengths, *fractions, number(model["queries"], "{:.0f}")

    click.echo(f"\n{document['attack']['name'].upper()} ({', '.join(_manner(document))}) on {clips(document)}\n")
    header = "Model", "Clean", "Under attack", "95% interval", "Fooled", "Mean shift", "Max shift", "Count"
    table(header, [(name, *outcome(model)) for name, model in models.items()])
    click.echo()
    columns, measures, shifts = {
        "clip": (["l", "Δa", "Δα", "ΔB/B", "On manifold"], of_motion, "joint displacements"),
        "image": (["L2", "PSNR"], of_images, "changes of a value"),
    }[noun]
    table(["Model", *columns, "Queries"], [(name, *measures(model)) for name, model in models.items()])
    click.echo(f"\nShifts are {shifts}, as medians over the fooled {noun}s; the second table has their means.")
    click.echo("One attack gives only an upper bound on robustness.")
    if already := document["in_target_class"]:
        click.echo(f"{already} {noun}s are of the target class, so they were not attacked; --source-class omits them.")
    for name, model in models.items():
        for warning in _warnings(document, name, model):
            click.echo(f"Warning: {warning}")


def _external(document: "AttackDocument") -> bool:
    from skelbbc.attacks import ATTACKS, Attack

    return ATTACKS.get(document["attack"]["name"], Attack).external


def _manner(document: "AttackDocument") -> Iterator[str]:
    """The main settings, the threat model and the goal."""
    attack = document["attack"]
    settings = attack["settings"]
    limits: dict[str, Any] = dict(attack.get("restriction", {}))  # each kind of restriction has its own
    if document.get("loss"):
        settings = {**settings, "loss": document["loss"]}
    forms = {"mode": "{}", "loss": "{} loss", "norm": "least {}", "steps": "{} steps", "restarts": "{} runs"}
    forms |= {"eot": "EoT over {} draws", "queries": "{} queries"} | _SPECIAL_FORMS.get(attack["name"], {})
    if attack["name"] != "fmn":  # a custom attack's `norm` need not be one that it minimises
        forms["norm"] = "norm {}"
    if _external(document):
        del forms["steps"], forms["eot"]
    yield from (form.format(settings[key]) for key, form in forms.items() if settings.get(key, _ENDLESS) != _ENDLESS)
    yield from (option.upper() for option in ("dim", "mig") if settings.get(option) is True)
    if settings.get("manifold") is False:
        yield "no manifold"
    if document["budget"] or attack["name"] != "bone-length":
        yield document["budget"] or "no budget"
    if limits.get("joints"):
        yield f"only {' '.join(limits['joints'])}"
    if limits.get("frames"):
        spans = [[frame for _, frame in run] for _, run in groupby(enumerate(limits["frames"]), lambda p: p[1] - p[0])]
        yield "frames " + " ".join(f"{span[0]}-{span[-1]}" if span[1:] else str(span[0]) for span in spans)
    if limits.get("bone_cap"):
        yield f"bones within {100 * limits['bone_cap']:g}%"
    if document["source_classes"]:
        yield f"from {' and '.join(document['source_classes'])}"
    if document["target"] is not None:
        yield f"towards {document['target']}"
    elif "goal" in document:
        yield "most confident error"
    if document["surrogate"]:
        yield f"{'blind, from' if document.get('blind') else 'through'} {document['surrogate']}"


def _warnings(document: "AttackDocument", name: str, model: "AttackedModel") -> Iterator[str]:
    settings, access = document["attack"]["settings"], document["access"]
    if model["stalled"]:
        cause = {"gradients": "the gradient vanished", "scores": "the scores never changed", "labels": "no start found"}
        advice = " Use --loss margin." * (access == "gradients" and settings.get("loss") == "ce")
        count = f"{model['stalled']} of the {document['noun']}s that seem robust"
        yield f"on {name} {cause[access]} for {count}, so they were not really tested.{advice}"
    if model["non_finite"]:
        yield f"{name} gave NaN or infinity on {model['non_finite']} {document['noun']}s; do not trust its accuracy."
    single = access == "gradients" and "eot" not in settings and not (_external(document) or document.get("blind"))
    if model["randomized"] and single:
        yield f"{name} is randomised, so single gradients mislead. Use --eot 20."
