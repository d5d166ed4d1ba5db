"""Fills the report's templates, and inlines its style and script."""

import base64
import hashlib
from collections.abc import Mapping, Sequence
from functools import cache
from importlib import resources
from pathlib import Path
from typing import TypeVar

import jinja2

from skelbbc import __version__
from skelbbc.core.files import atomic
from skelbbc.evaluation.records import ClassRow
from skelbbc.motion.skeleton import Skeleton
from skelbbc.viz.documents import CertificateDocument, EvaluationDocument
from skelbbc.viz.report import plots
from skelbbc.viz.report.examples import Example, Fooled, packed
from skelbbc.viz.report.gallery import ImageExample, exhibit
from skelbbc.viz.tables import certificates, phrases
from skelbbc.viz.tables.words import display_unit, words

Row = TypeVar("Row", bound=Mapping[str, object])


def write_report(
    path: str | Path, document: EvaluationDocument, examples: Sequence[Fooled] = (), skeleton: Skeleton | None = None
) -> Path:
    """Write an evaluation as one HTML file that works offline.

    Args:
        path: The file to write.
        document: What `skelbbc.runs.evaluate` returns. One of your own needs only `models`, with the metrics of each
            model by name, `threat` and `suite`; `skelbbc.viz.documents.EvaluationDocument` has the optional keys.
        examples: Adversarial examples to show: each `Example` in a viewer, and each `ImageExample` in a gallery.
        skeleton: How the joints of the clips are connected. Without it the viewer draws the joints alone.

    Returns:
        The path of the file.

    Example:
        >>> data = skelbbc.open_data("synthetic")
        >>> model = nn.Sequential(nn.Flatten(), nn.Linear(60 * 25 * 3, len(data.description.classes)))
        >>> suite = skelbbc.evaluation.Suite("brief", steps=2, short=2, queries=2, eot=2, stress=False)
        >>> found = skelbbc.evaluation.evaluate(model, data.split("test").limit(8), data.domain, suite=suite)
        >>> threat = {"norm": "linf", "eps": 0.01, "text": "L∞ 10 mm"}
        >>> document = {"models": {"linear": found.metrics}, "threat": threat, "suite": "brief", "units": "m"}
        >>> "<title>Robustness, L∞ 10 mm</title>" in write_report("report.html", document).read_text("utf-8")
        True
    """
    clips = [example for example in examples if isinstance(example, Example)]
    exhibits = [exhibit(example) for example in examples if isinstance(example, ImageExample)]
    unit = display_unit(document.get("units"))
    return _write(
        path,
        document,
        script=_asset("viewer.js") if clips else "",
        sources="; img-src data:" * bool(exhibits),
        subject="Robustness",
        facts={"Threat": document["threat"]["text"], "Suite": document["suite"]},
        parts=("summary", "certificates", "details", "viewer", "gallery"),
        certified={**document, "models": document.get("certificates", {})},
        unit=unit.suffix,
        factor=unit.factor,
        curves=plots.curves(document),
        histogram=plots.histogram(document),
        classes=_weakest_first(document),
        examples=clips,
        exhibits=exhibits,
        clips=packed(clips, skeleton) | {"unit": unit.name, "factor": unit.factor},
    )


def write_certificate_report(path: str | Path, document: CertificateDocument) -> Path:
    """Write certificates as one HTML file that works offline: their table, and certified accuracy by radius.

    Args:
        path: The file to write.
        document: What `skelbbc.runs.certify` returns.

    Returns:
        The path of the file.

    Example:
        >>> model = {"count": 20, "clean_accuracy": 0.9, "abstained": 0.05, "median_radius": 0.012}
        >>> model |= {"robust_accuracy": 0.6, "robust_interval": [0.387, 0.781], "threat": "L∞ 5 mm"}
        >>> model |= {"sigma_text": "50 mm", "draws": 1000, "confidence": 0.999}
        >>> model |= {"curve": {"x": [0, 0.012, 0.02], "y": [0.9, 0.5, 0]}}
        >>> page = write_certificate_report("certificates.html", {"models": {"denoised": model}, "units": "m"})
        >>> "60.0% (38.7–78.1) at L∞ 5 mm" in page.read_text("utf-8")
        True
    """
    return _write(path, document, subject="Certification", facts={}, parts=("certificates",), certified=document)


def _write(
    path: str | Path,
    document: EvaluationDocument | CertificateDocument,
    script: str = "",
    sources: str = "",
    **content: object,
) -> Path:
    style, script = _asset("report.css"), _asset("print.js") + script
    policy = f"default-src 'none'; style-src {_hash(style)}; script-src {_hash(script)}; base-uri 'none'{sources}"
    page = _templates().get_template("page.html")
    text = page.render(
        document=document,
        models=document["models"],
        scope=phrases.scope(document),
        words=words(document),
        policy=f"{policy}; form-action 'none'",
        style=style,
        script=script,
        version=__version__,
        **content,
    )
    with atomic(Path(path)) as partial:
        partial.write_bytes(text.encode(errors="replace"))
    return Path(path)


@cache
def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.FunctionLoader(_asset),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {
        each.__name__: each
        for each in (phrases.percent, phrases.span, phrases.rounded, phrases.alarms, phrases.effort_notes)
    }
    templates.filters |= {"across": _across, "thousands": "{:,}".format, "effort_notes": phrases.effort_notes}
    templates.filters |= {"certificate_summary": certificates.summary, "certified_accuracy": plots.certified_accuracy}
    return templates


def _asset(name: str) -> str:
    return (resources.files("skelbbc.viz.report") / "assets" / name).read_text(encoding="utf-8")


def _hash(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"


def _across(models: Mapping[str, Mapping[str, Sequence[Row]]], field: str, key: str) -> list[dict[str, Row]]:
    """The entries of each model's list `field`, regrouped: one row for each `key`, with its entries by model."""
    rows: dict[object, dict[str, Row]] = {}
    for name, model in models.items():
        for entry in model[field]:
            rows.setdefault(entry[key], {})[name] = entry
    return list(rows.values())


def _weakest_first(document: EvaluationDocument) -> list[dict[str, ClassRow]]:
    """A row for each class, with its entries by model. Classes without examples come last."""

    def strength(row: dict[str, ClassRow]) -> float:
        recalls = [entry["robust_recall"] for entry in row.values() if entry["robust_recall"] is not None]
        return sum(recalls) / len(recalls) if recalls else 2

    models = {name: {"per_class": model["per_class"]} for name, model in document["models"].items()}
    return sorted(_across(models, "per_class", "class"), key=strength)
