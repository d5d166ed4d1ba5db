"""Writes the benchmark's tables into the README and the manual, from the records in `results/`.

python benchmarks/tables.py

A page marks a table's place by the lines `<!-- table: NAME -->` and `<!-- end -->`.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import combinations
from pathlib import Path
from typing import NamedTuple

import records
import torch
from records import Row
from robustness_plan import BACKBONE, DEFENSES, PROTOCOLS, whole_benchmark
from robustness_row import BUDGETS, NO_DEFENSE

from skelbbc.core.errors import DataError
from skelbbc.core.files import atomic
from skelbbc.evaluation.comparison import LEVEL, paired, spread

PAGES = records.ROOT / "README.md", records.ROOT / "docs" / "results.md"
TITLES = {
    "utd-mhad": "UTD-MHAD",
    "nw-ucla": "NW-UCLA",
    "msrc-12": "MSRC-12",
    NO_DEFENSE: "Victim",
    "bbc": "BBC",
    "trades": "TRADES",
    "purifier": "Purifier",
    "certified-guard": "Certified guard",
}
PLACE = re.compile(r"(<!-- table: ([\w-]+) -->\n).*?(<!-- end -->)", re.S)
NO_RECORD = "There is no record of these yet."

Models = dict[str, list[Row]]  # each defence's rows, one for each seed


class Difference(NamedTuple):
    gain: float
    p_groups: float  # of a sign test over the groups of clips
    clear: bool  # both uncorrected tests show it, and nothing casts doubt on the figures


def title(name: str) -> str:
    return TITLES.get(name, f"`{name}`")


def grouped(rows: Iterable[Row]) -> dict[tuple[str, str], Models]:
    """By dataset and backbone, in the benchmark's order. Rows that were measured on other clips are refused."""

    def place(row: Row) -> tuple[int, str, int, str, int]:
        defense = [*DEFENSES, row["defense"]].index(row["defense"])
        return list(PROTOCOLS).index(row["data"]), row["classifier"], defense, row["defense"], row["seed"]

    groups: dict[tuple[str, str], Models] = defaultdict(lambda: defaultdict(list))
    first: dict[str, Row] = {}
    for row in sorted(rows, key=place):
        other = first.setdefault(row["data"], row)
        if any(row[key] != other[key] for key in ("clips", "frames", "size", "suite")):
            raise DataError(f"{name_of(row)} and {name_of(other)} differ in their test clips, frames, size or suite.")
        groups[row["data"], row["classifier"]][row["defense"]].append(row)
    return {key: dict(models) for key, models in groups.items()}


def name_of(row: Row) -> str:
    return records.name(row["data"], row["classifier"], row["defense"], row["seed"])


def markdown(header: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *lines))


def cell(values: Sequence[float | None], scale: float = 100, digits: int = 1, deviation: bool = True) -> str:
    """The mean over the seeds, and their deviation if there are several."""
    if (found := spread(values)) is None:
        return "-"
    apart = f" ± {scale * found['deviation']:.{digits}f}" if deviation and found["deviation"] is not None else ""
    return f"{scale * found['mean']:.{digits}f}{apart}"


def worst_case(rows: Sequence[Row], eps: str, deviation: bool = True) -> str:
    figures = [row["budgets"][eps] for row in rows]
    text = cell([each["robust_accuracy"] for each in figures], deviation=deviation)
    return text if all(each["reliable"] for each in figures) else f"{text} (unreliable)"


def certified(rows: Sequence[Row], eps: str, deviation: bool = True) -> str:
    return cell([row["budgets"][eps].get("certified_accuracy") for row in rows], deviation=deviation)


def first_row(models: Models) -> Row:
    return next(iter(models.values()))[0]


def seeds_of(counts: Iterable[int]) -> str:
    fewest, *others = sorted(set(counts))
    return f"{fewest} to {others[-1]} seeds" if others else f"{fewest} seed{'s' * (fewest > 1)}"


def accuracy_table(models: Models) -> str:
    """With a note of each alarm, lost class and other copy of the data."""
    row, lines, notes = first_row(models), [], []
    for defense, rows in models.items():
        under = [figure(rows, eps) for figure in (worst_case, certified) for eps in BUDGETS]
        basar = cell([each["basar"]["mean_distance"] for each in rows], 1000, 0)
        lines.append([title(defense), str(len(rows)), cell([each["clean_accuracy"] for each in rows]), *under, basar])
        for each in rows:
            found = [f"the alarm `{alarm}` at {eps}" for eps in BUDGETS for alarm in each["budgets"][eps]["alarms"]]
            found += [f"the lost class `{name}`" for name in each["lost_classes"]]
            found += ["another copy of the data"] * (each["fingerprint"] != row["fingerprint"])
            notes += [f"{title(defense)}, seed {each['seed']}, has {' and '.join(found)}."] * bool(found)
    sizes = [eps.replace("mm", " mm") for eps in BUDGETS]
    columns = [f"{kind}, {size}" for kind in ("Worst case", "Certified") for size in sizes]
    header = ["In %", "Seeds", "Clean", *columns, "BASAR's `l` (mm)"]
    caption = "**{name}**: {count} test clips of {frames} frames, the {size} `{classifier}`."
    caption = caption.format(name=title(row["data"]), **row)
    return "\n\n".join(filter(None, [caption, markdown(header, lines), " ".join(notes)]))


def benchmark(rows: Sequence[Row]) -> str:
    return "\n\n".join(accuracy_table(models) for (_, name), models in grouped(rows).items() if name == BACKBONE)


def backbones(rows: Sequence[Row]) -> str:
    return "\n\n".join(accuracy_table(models) for (_, name), models in grouped(rows).items() if name != BACKBONE)


def headline(rows: Sequence[Row]) -> str:
    sets = [models for (_, name), models in grouped(rows).items() if name == BACKBONE]

    def figures(rows: Sequence[Row]) -> str:
        clean, proved = (
            cell([row["clean_accuracy"] for row in rows], deviation=False),
            certified(rows, BUDGETS[0], False),
        )
        return f"{clean} / **{worst_case(rows, BUDGETS[0], False)}**" + f" / {proved}" * (proved != "-")

    header = ["Clean / **worst case** / certified, in %"]
    for models in sets:
        row = first_row(models)
        header.append(f"{title(row['data'])}: {row['count']} clips, {seeds_of(map(len, models.values()))}")
    lines = [[title(name), *(figures(models[name]) if name in models else "-" for models in sets)] for name in DEFENSES]
    return markdown(header, lines)


def holm(values: Sequence[float]) -> list[bool]:
    """Which p-values are significant, when the chance of any false finding among them is held to the level."""
    passed = [False] * len(values)
    for rank, number in enumerate(sorted(range(len(values)), key=values.__getitem__)):
        if values[number] * (len(values) - rank) >= LEVEL:
            break
        passed[number] = True
    return passed


def difference(one: Sequence[Row], other: Sequence[Row], eps: str | None) -> Difference:
    """In the worst case at `eps`, or in clean accuracy. The rows are paired by their order."""

    def outcomes(rows: Sequence[Row]) -> torch.Tensor:
        texts = (row["budgets"][eps]["outcomes"] if eps else row["clean_outcomes"] for row in rows)
        return torch.stack([records.decode(text) for text in texts])

    members = torch.nn.functional.one_hot(records.read_groups(one[0]["clips"])).double()
    test = paired(outcomes(one) @ members, outcomes(other) @ members)  # of each group's count of correct clips
    rows = *one, *other
    doubtful = len({row["fingerprint"] for row in rows}) > 1
    doubtful |= any(row["lost_classes"] or not row["budgets"][eps]["reliable"] for row in rows) if eps else False
    gain = float((outcomes(one) - outcomes(other)).mean())
    return Difference(gain, test["p_clips"], test["verdict"] != "no better" and not doubtful)


def difference_table(models: Models) -> str:
    """Each defence against the victim, and against each other but BBC, on the seeds that both have."""
    pairs = {}
    for other, one in (pair for pair in combinations(models, 2) if pair[0] != "bbc"):
        if seeds := {row["seed"] for row in models[one]} & {row["seed"] for row in models[other]}:
            sides = [[row for row in models[name] if row["seed"] in seeds] for name in (one, other)]
            pairs[f"{title(one)} − {title(other)}"] = sides
    if not pairs:
        return ""
    columns = None, *BUDGETS
    found = [difference(one, other, eps) for one, other in pairs.values() for eps in columns]
    cells = (
        f"**{100 * each.gain:+.1f}**" if held and each.clear else f"{100 * each.gain:+.1f}"
        for each, held in zip(found, holm([each.p_groups for each in found]), strict=True)
    )
    heading = f"{title(first_row(models)['data'])}, {seeds_of(len(one) for one, _ in pairs.values())}"
    header = [heading, "Clean", *(f"Worst case, {eps.replace('mm', ' mm')}" for eps in BUDGETS)]
    return markdown(header, ([name, *(next(cells) for _ in columns)] for name in pairs))


def differences(rows: Sequence[Row]) -> str:
    return "\n\n".join(difference_table(models) for (_, name), models in grouped(rows).items() if name == BACKBONE)


def cost(rows: Sequence[Row]) -> str:
    """A table for each kind of hardware, as times on different ones have no mean."""
    tables = []
    for hardware in sorted({row["hardware"] for row in rows}):
        groups = grouped(row for row in rows if row["hardware"] == hardware)
        names = list(dict.fromkeys(name for models in groups.values() for name in models))

        def times(rows: Sequence[Row]) -> str:
            training = cell([row["training_seconds"] for row in rows], 1, 0, False)
            return f"{training} s, {cell([row['prediction_seconds'] for row in rows], 1000, 1, False)} ms"

        lines = (
            [f"{title(data)}, `{backbone}`", *(times(models[name]) if name in models else "-" for name in names)]
            for (data, backbone), models in groups.items()
        )
        tables.append(markdown([hardware, *map(title, names)], lines))
    return "\n\n".join(tables)


def provenance(rows: Sequence[Row]) -> str:
    present, planned = set(map(name_of, rows)), whole_benchmark()
    missing = [job for job in planned if job.name not in present]
    commits, torches = (", ".join(sorted({row[key] for row in rows})) for key in ("commit", "torch"))
    text = f"The {len(rows)} records are of the commits {commits}, with torch {torches}."
    if missing:
        cells = dict.fromkeys(f"{title(job.protocol.data)} `{job.classifier}` seed {job.seed}" for job in missing)
        text += f" **{len(missing)} of the {len(planned)} planned rows have not been run**, in {', '.join(cells)}."
    return text


TABLES: dict[str, Callable[[Sequence[Row]], str]] = {
    table.__name__: table for table in (headline, benchmark, backbones, differences, cost, provenance)
}


def filled(page: Path, rows: Sequence[Row]) -> str:
    """The page's text, with every table as these records give it."""
    text = page.read_text(encoding="utf-8")
    return PLACE.sub(lambda place: f"{place[1]}\n{TABLES[place[2]](rows).strip() or NO_RECORD}\n\n{place[3]}", text)


def update() -> None:
    rows = records.rows()
    for page in PAGES:
        text = filled(page, rows)
        with atomic(page) as partial:
            partial.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    update()
