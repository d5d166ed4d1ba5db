"""Certificates as tables: a row for each model, or for each example."""

from pathlib import Path

from skelbbc.core.files import atomic
from skelbbc.viz.documents import CertificateDocument, ModelCertificates
from skelbbc.viz.tables.formats import Table, csv_text, one_line
from skelbbc.viz.tables.phrases import percent, rounded, scope, span
from skelbbc.viz.tables.words import display_unit, radius_unit, words

NORMS = {"linf": "L∞", "l2": "L2"}
_SHOWN_TAUS = 0, 0.5, 1, 2


def summary(document: CertificateDocument) -> list[Table]:
    """The deterministic certificates, what each guard would reach with another τ, and the certificates of smoothing."""
    deterministic = {name: model for name, model in document["models"].items() if "proof" in model}
    smoothed = {name: model for name, model in document["models"].items() if "proof" not in model}
    found = [_deterministic({**document, "models": deterministic})] if deterministic else []
    found += [_by_tau(name, model) for name, model in deterministic.items() if "by_tau" in model["proof"]]
    return found + ([_smoothed({**document, "models": smoothed})] if smoothed else [])


def _certified(model: ModelCertificates) -> str:
    return f"{percent(model['robust_accuracy'])} ({span(model['robust_interval'])}) at {model['threat']}"


def _deterministic(document: CertificateDocument) -> Table:
    said, unit, rows = words(document), display_unit(document.get("units")), []
    notes = [
        f"No change within {said.one}'s radius alters the answer, whatever the victim does. The proof is "
        "deterministic. The attacker may not add or remove a person. Errors count as a radius of 0."
    ]
    for name, model in document["models"].items():
        proof = model["proof"]
        radius = f"{NORMS.get(proof['norm'], proof['norm'])} {rounded(model['median_radius'], factor=unit.factor)}"
        rows.append([one_line(name), percent(model["clean_accuracy"]), radius + unit.suffix, _certified(model)])
        if "threshold" in proof:
            notes.append(
                f"{one_line(name)} rejects answers below a confidence of {rounded(proof['threshold'])}, which an "
                f"attacker may bring about. {percent(proof['accepted_accuracy'])} are right and also proved never to "
                "be rejected."
            )
    header = ["Model", "Right", "Median radius", "Certified (95% interval)"]
    return Table(f"Deterministic certificates for {scope(document)}", header, rows, notes)


def _by_tau(name: str, model: ModelCertificates) -> Table:
    proof = model["proof"]
    rows = [
        [
            f"{row['tau']:g}" + " (chosen)" * (row["tau"] == proof["tau"]),
            *map(percent, (row["clean_accuracy"], row["balanced_accuracy"], row["certified_accuracy"])),
        ]
        for row in proof["by_tau"]
        if row["tau"] in (proof["tau"], *_SHOWN_TAUS)
    ]
    note = (
        f"With τ = 0 the small network answers alone. The victim alone gets {percent(proof['victim_accuracy'])} right. "
        "To pick another, compare them with `certify --on val`, and give it to `defend certified-guard` as --tau."
    )
    header = ["τ", "Right", "Mean over classes", f"Certified at {model['threat']}"]
    return Table(f"{one_line(name)}, by the width τ of its shortlist", header, rows, [note])


def _smoothed(document: CertificateDocument) -> Table:
    said, (measure, unit), rows = words(document), radius_unit(document.get("units")), []
    for name, model in document["models"].items():
        radius = rounded(model["median_radius"], factor=unit.factor) + unit.suffix
        fractions = percent(model["clean_accuracy"]), percent(model["abstained"])
        rows.append([one_line(name), model["sigma_text"], *fractions, radius, _certified(model)])
    terms = dict.fromkeys(f"{100 * m['confidence']:g}% from {m['draws']:,} draws" for m in document["models"].values())
    return Table(
        f"Certificates for {scope(document)}",
        ["Model", "Noise", "Right", "Abstains", "Median radius", "Certified (95% interval)"],
        rows,
        [
            f"No change within {said.one}'s radius, an {measure}, alters the majority over the noise. Each certificate "
            f"holds with a confidence of {' or '.join(terms)}. Errors and abstentions count as a radius of 0."
        ],
    )


def write_certificates(path: Path, document: CertificateDocument) -> Path:
    """A CSV file with a row for each example. Sizes are in the data's units, but the radius is as tables show it."""
    (_, unit), classes = radius_unit(document.get("units")), document["classes"]
    rows: list[dict[str, object]] = []
    for name, model in document["models"].items():
        examples, norm = model["examples"], model["proof"]["norm"] if "proof" in model else None
        covered = examples["radius" if norm else "linf"]
        for row, prediction in enumerate(examples["prediction"]):
            answer = "" if prediction < 0 else classes[prediction]
            rows.append(
                {
                    "model": name,
                    "id": examples["ids"][row],
                    "label": classes[examples["labels"][row]],
                    "prediction": answer,
                    "abstained": int(not answer),
                    "votes": examples["votes"][row],
                    "draws": model["draws"],
                    "radius" + unit.suffix.replace(" ", "_"): float(f"{unit.factor * examples['radius'][row]:.15g}"),
                    "l2": examples["l2"][row],
                    "linf": examples["linf"][row],
                    "radius_measure": norm or ("l2" if document.get("units") == "intensity" else "rms"),
                    "certified": int(covered[row] > 0 and covered[row] >= model["budget"]),
                }
            )
    with atomic(path) as partial:
        partial.write_bytes(csv_text(rows).encode(errors="replace"))
    return path
