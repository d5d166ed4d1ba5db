"""The benchmark's records, and the tables that come from them."""

import importlib
import json
from dataclasses import replace

import pytest
import torch
from helpers.commands import document
from helpers.manual import ROOT

from skelbbc import DataError, UsageError
from skelbbc.evaluation import SUITES, Suite


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module


@pytest.fixture
def takes(script, monkeypatch):
    """Sets how many successive clips are of one person and action."""
    return lambda count: monkeypatch.setattr(script("records"), "read_groups", lambda _: torch.arange(100) // count)


def row(defense, seed, robust, count=100, **changes):
    """Of a model that is right on all clips, and withstands attacks on the first `robust`."""
    outcomes = "a" * robust + "0" * (count - robust)
    under = {"robust_accuracy": robust / count, "reliable": True, "alarms": [], "outcomes": outcomes}
    return {
        "data": "utd-mhad",
        "classifier": "stgcn",
        "defense": defense,
        "seed": seed,
        "count": count,
        "size": "small",
        "frames": 60,
        "clips": "same",
        "fingerprint": "ours",
        "suite": "standard",
        "lost_classes": [],
        "clean_accuracy": 1.0,
        "clean_outcomes": "a" * count,
        "basar": {"mean_distance": 0.1},
        "budgets": {"10mm": under, "20mm": under},
    } | changes


def test_the_tables_of_the_readme_and_the_manual_are_those_of_the_records(script):
    tables, rows = script("tables"), script("records").rows()
    texts = {page: page.read_text("utf-8") for page in tables.PAGES}

    assert {page: tables.filled(page, rows) for page in texts} == texts, "run python benchmarks/tables.py"
    assert {place[2] for text in texts.values() for place in tables.PLACE.finditer(text)} == set(tables.TABLES)
    rows[0]["clean_accuracy"] -= 0.01
    assert all(tables.filled(page, rows) != text for page, text in texts.items())


def test_each_record_agrees_with_its_name_and_its_clips(script):
    records = script("records")
    for path in records.RESULTS.glob("*.json"):
        found = json.loads(path.read_text("utf-8"))
        assert set(found) == set(records.Row.__annotations__) and path.stem == script("tables").name_of(found)
        assert "+changes" not in found["commit"], f"{path.name}: commit the source, and measure it again"
        before = records.decode(found["clean_outcomes"])
        assert (len(before), before.mean()) == pytest.approx((found["count"], found["clean_accuracy"]), abs=1e-6)
        for figures in found["budgets"].values():
            after = records.decode(figures["outcomes"])
            assert after.mean() == pytest.approx(figures["robust_accuracy"], abs=1e-6)
            assert figures.get("certified_accuracy", 0) <= figures["robust_accuracy"] + 1e-6 <= before.mean() + 2e-6
            before = after


def test_a_cell_has_the_mean_and_the_deviation_over_the_seeds(script):
    table = script("tables").benchmark([row("none", seed, robust) for seed, robust in enumerate((30, 32, 37))])
    assert "| Victim | 3 | 100.0 ± 0.0 | 33.0 ± 3.6 | 33.0 ± 3.6 | - | - | 100 ± 0 |" in table


def test_an_unreliable_figure_an_alarm_and_a_lost_class_are_shown(script):
    flawed = row("bbc", 0, 50, lost_classes=["fall"])
    flawed["budgets"]["10mm"] = flawed["budgets"]["10mm"] | {"reliable": False, "alarms": ["unbounded"]}
    table = script("tables").benchmark([flawed])

    assert "| 50.0 (unreliable) | 50.0 |" in table and "unreliable" in script("tables").headline([flawed])
    assert "BBC, seed 0, has the alarm `unbounded` at 10mm and the lost class `fall`." in table


def test_a_difference_is_bold_only_if_both_clips_and_seeds_show_it(script, takes):
    takes(1)
    robust = {"none": (30, 30, 30), "bbc": (32, 33, 31), "trades": (90, 30, 33), "purifier": (80, 82, 81)}
    rows = [row(name, seed, count) for name, counts in robust.items() for seed, count in enumerate(counts)]
    table = script("tables").differences(rows)

    assert "| Purifier − Victim | +0.0 | **+51.0** | **+51.0** |" in table
    assert "| BBC − Victim | +0.0 | +2.0 | +2.0 |" in table  # three clips
    assert "| TRADES − Victim | +0.0 | +21.0 | +21.0 |" in table  # one seed


def test_repeated_takes_count_once_and_a_doubtful_figure_is_never_bold(script, takes):
    def is_bold(**changes):
        return "**+12.0**" in script("tables").differences([row("none", 0, 40), row("trades", 0, 52, **changes)])

    takes(1)
    assert is_bold() and not is_bold(lost_classes=["fall"]) and not is_bold(fingerprint="theirs")
    takes(4)
    assert not is_bold()


def test_the_records_have_the_settings_of_the_plan(script):
    plan = {job.name: job for job in script("robustness_plan").whole_benchmark()}
    for found in script("records").rows():
        if job := plan.get(script("tables").name_of(found)):
            assert found["settings"] == (job.protocol.victim if job.defense == "none" else job.defense_spec.own)
            assert (found["size"], found["frames"]) == (job.protocol.size, job.protocol.frames)


def test_every_named_defence_gets_a_row_under_a_name_of_its_own(script):
    assert script("robustness").defenses_in(["bbc,trades", "victim", "guard"]) == [
        "none",
        "bbc",
        "trades",
        "guard",
        "control",
    ]
    with pytest.raises(UsageError, match="name of a built-in row"):
        script("robustness").defenses_in(["pgd-at,name=trades"])


@pytest.mark.parametrize("text", ["", "[]", '{"data": "utd-mhad"}'])
def test_a_damaged_record_is_named(script, tmp_path, text):
    (tmp_path / "row.json").write_text(text)
    with pytest.raises(SystemExit, match=r"row\.json: .* Delete it"):
        script("robustness").main(["--list", "--results", str(tmp_path)])


def test_holms_correction_stops_at_the_first_value_that_fails(script):
    assert script("tables").holm([0.04, 0.01, 0.03, 0.016]) == [False, True, False, True]


def test_rows_of_other_clips_share_no_table(script):
    with pytest.raises(DataError, match="utd-mhad_stgcn_bbc_seed0 and utd-mhad_stgcn_none_seed0 differ"):
        script("tables").benchmark([row("none", 0, 5), row("bbc", 0, 5, clips="others")])


@pytest.mark.slow
def test_one_command_adds_a_row_whose_worst_case_is_that_of_evaluate(script, tmp_path, monkeypatch, capsys):
    brief = Suite("brief", steps=5, short=2, queries=2, eot=1, details=False)
    protocol = script("robustness_row").Protocol(
        "synthetic-fine", 30, "tiny", 8, {"epochs": "12"}, suite=brief, basar_clips=2, basar_queries=10
    )
    monkeypatch.setitem(script("robustness_plan").PROTOCOLS, "synthetic-fine", protocol)
    monkeypatch.setitem(SUITES, "quick", brief)
    command = "--data synthetic-fine --classifier sgn --seed 1 --defense none certified-guard,updates=50,width=8"
    arguments = [*command.split(), "--runs", str(tmp_path / "runs"), "--results", str(tmp_path)]

    script("robustness").main(arguments)

    guard, victim = script("records").rows(tmp_path)
    (run,) = (tmp_path / "runs").glob("compare-*")
    for eps, figures in victim["budgets"].items():
        found = document("evaluate", "--run", run, "--model=victim", "--suite=quick", "--limit=8", "--eps", eps)
        assert figures["robust_accuracy"] == found["models"]["victim"]["robust_accuracy"] < victim["clean_accuracy"]
    assert (guard["seed"], guard["count"], guard["settings"]) == (1, 8, {"updates": "50", "width": "8"})
    assert "certified_accuracy" in guard["budgets"]["10mm"] and guard["training_seconds"] > 0
    capsys.readouterr()
    script("robustness").main([*arguments, "--list"])
    assert capsys.readouterr().out == ""

    for changes, message in ({"frames": 60}, "again with --frames 60"), ({"limit": 16}, "has other test clips"):
        monkeypatch.setitem(script("robustness_plan").PROTOCOLS, "synthetic-fine", replace(protocol, **changes))
        with pytest.raises(SystemExit, match=message):
            script("robustness").main([*arguments, "--seed", "2"])


def test_outcomes_keep_the_tenths_of_a_randomised_model(script):
    records = script("records")
    assert records.encode(torch.tensor([0, 0.3, 1])) == "03a"
    assert records.decode("03a").tolist() == [0, 0.3, 1]
