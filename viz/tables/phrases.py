"""The numbers and phrases that all tables and the report share."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from skelbbc.evaluation.records import Diagnostic, Interval, Metrics
from skelbbc.viz.documents import CertificateDocument, DataSource, EvaluationDocument, PublishedAttack
from skelbbc.viz.tables.formats import one_line
from skelbbc.viz.tables.words import Words, words

ALONE_NOTE = "Alone: accuracy under that added attack only; the worst case includes it. A dash: it could not run."
UNRELIABLE_NOTE = "Unreliable: no attack got around an alarm, so the true worst case may be far lower."


def percent(fraction: float | None) -> str:
    return "-" if fraction is None else f"{fraction:.1%}"


def rounded(value: float | None, digits: int = 3, factor: float = 1.0) -> str:
    """`factor` times `value`, to `digits` significant digits."""
    return "-" if value is None else f"{float(f'{factor * value:.{digits}g}'):g}"


def span(interval: Interval | None) -> str:
    """An interval in per cent, without the sign; empty where it is undefined."""
    return "" if not interval or None in interval else f"{100 * interval[0]:.1f}–{100 * interval[1]:.1f}"


def alarms(model: Metrics) -> list[Diagnostic]:
    return [check for check in model["diagnostics"] if check["status"] == "alarm"]


def counts_of(counts: Iterable[int]) -> str:
    """Such as '20 or 48'."""
    return " or ".join(map(str, sorted(set(counts))))


def scope(document: EvaluationDocument | CertificateDocument) -> str:
    """What was measured on, such as '430 test clips of utd-mhad'."""
    counts = " or ".join(f"{count:,}" for count in sorted({model["count"] for model in document["models"].values()}))
    return f"{counts} {source(document, document.get('split'))}"


def effort_notes(document: EvaluationDocument) -> list[str]:
    """What was not attacked in full, if anything. Documents of release 0.1.0 do not say, as all was."""
    many, notes = words(document).many, []
    spent = {name: (model, model["effort"]) for name, model in document["models"].items() if "effort" in model}
    if sampled := [effort["sample"] for model, effort in spent.values() if effort["sample"] < model["count"]]:
        notes.append(
            f"The diagnostics, Square, the curve against budget and the unseen threats ran on a fixed sample of "
            f"{counts_of(sampled)} {many}."
        )
    for name, (model, effort) in spent.items():
        if effort["full_effort"]:
            notes.append(f"{name} was attacked at full effort on all {many}, as {effort['full_effort']}.")
        elif effort["dropped"] > effort["audited"]:
            notes.append(
                f"{name}: {effort['dropped']:,} {many} stayed far from an error in a short attack, and were dropped. "
                f"A random {effort['audited']} of them were attacked in full, and held."
            )
        if checked := model.get("certificates_checked"):
            notes.append(f"{name}: {checked} certified {many} were attacked in full as a check, and held.")
    return [one_line(note) for note in notes]


def source(about: DataSource, split: str | None) -> str:
    """Such as 'test clips of utd-mhad', or only 'clips' if neither the split nor the dataset is known."""
    said, data = words(about), about.get("data")
    parts = ["validation" if split == "val" else split, said.many, data and f"of {data}"]
    return " ".join(filter(None, parts)) + f" (synthetic {said.mass})" * about.get("synthetic", False)


def attack_headers(titles: Mapping[str, str]) -> dict[str, str]:
    """From the titles of the attacks that a user added, by name, to headers that no other column has."""
    counts = Counter(titles.values())
    return {name: one_line(f"{title if counts[title] == 1 else name} alone") for name, title in titles.items()}


def budgets(attacks: Iterable[PublishedAttack]) -> str:
    """A note that gives the budget of each published attack."""
    titles: dict[str | None, list[str]] = {}
    for attack in attacks:
        titles.setdefault(attack["budget"], []).append(attack["title"])
    return "Budgets: " + "; ".join(f"{budget} for {', '.join(each)}" for budget, each in titles.items()) + "."


def subsets(attacks: Iterable[Sequence[PublishedAttack]], counts: Iterable[int], said: Words) -> list[str]:
    """A note, if any attack ran on fewer examples than the models' `counts`. Each attack comes once for each model."""
    everything = counts_of(counts)
    ran_on = [(runs[0]["title"], counts_of(run["count"] for run in runs)) for runs in attacks]
    fewer = [f"{title} on {count} {said.many}" for title, count in ran_on if count != everything]
    return [f"Measured on a subset: {', '.join(fewer)}."] if fewer else []
