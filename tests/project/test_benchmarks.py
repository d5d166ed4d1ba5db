"""The benchmarks run, and their baselines do the work that they claim. No time is judged."""

import importlib
from collections import Counter
from pathlib import Path

import pytest
import torch
from torch import nn

from skelbbc.attacks import PGD
from skelbbc.core.examples import Batch
from skelbbc.defenses import BBCSettings
from skelbbc.runs.experiments.reproduce.recipes import RECIPES
from skelbbc.runs.experiments.spec import parse_entries


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    return importlib.import_module


SMALLEST = {
    "distance": ("--batch-size 2 --repeats 1", "| 2 persons, gaps | 2 | chain |"),
    "fast-path": ("stgcn --size tiny --batch-size 2 --repeats 1", "| stgcn | 80% one person |"),
    "fast-path-small": ("sgn --size tiny --batch-size 2 --repeats 1", "| sgn | 80% one person | tiny |"),
    "custom-models": ("--batch-size 2 --repeats 1", "| A graph network | query | float32 |"),
    "training": ("--size tiny --batch-size 2 --steps 1", "| TRADES | tiny stgcn | one person |"),
    "bbc": (
        "--size tiny --persons 2 --repeats 1 --set heads=2 --set batch_size=2 --set negative_steps=1 "
        "--set adversary_steps=1 --set sghmc_steps=1",
        "| tiny stgcn | two slots",
    ),
    "attacks": ("--limit 16 --steps 2 --epochs 1", "in the model"),
    "evaluation": ("--limit 2 --shorten 100 --epochs 1 --survivors", "| tiny stgcn, synthetic clips | 2 |"),
    "throughput": ("--size tiny --batch-size 2 --steps 1", "| CIASA | tiny stgcn | 2 |"),
    "stream": ("--size tiny --cameras 2 --seconds 2 --defenses guard --strides 30", "| guard | 30 |"),
    "loaders": ("--files 4 --repeats 1", "| Reading 32 shuffled clips |"),
}


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("name", SMALLEST)
def test_each_part_takes_its_arguments_and_names_the_hardware(script, capsys, name, device):
    part, (smallest, row) = script("all").PARTS[name], SMALLEST[name]
    given, own = script("all").arguments_of(part, device, quick=True, no_compile=True), smallest.split()

    script(Path(part.script).stem).main([own.pop(0), *given, *own] if "fast-path" in name else [*given, *own])

    printed = capsys.readouterr().out
    assert script("timing").hardware(torch.device(device if part.takes_device else "cpu")) in printed
    assert row in printed
    assert "synthetic" in printed.lower()
    assert set(script("all").PARTS) == set(SMALLEST)


def test_a_part_that_crashes_does_not_stop_the_others(script, monkeypatch, tmp_path, capfd):
    everything = script("all")
    (tmp_path / "bad.py").write_text("import os; os._exit(3)")
    (tmp_path / "good.py").write_text("print('measured')")
    parts = {name: everything.Part(str(tmp_path / f"{name}.py"), "", "", "") for name in ("bad", "good")}
    monkeypatch.setattr(everything, "PARTS", parts)

    with pytest.raises(SystemExit, match=r"These parts failed: bad\.$"):
        everything.main([])
    assert "measured" in capfd.readouterr().out


def test_bbcs_baseline_asks_as_much_of_the_victim_as_ours(script):
    bbc, clips = script("bbc"), script("workloads").clips(12)
    victim = nn.Sequential(nn.Flatten(), nn.Linear(clips.inputs[0].numel(), bbc.CLASSES))
    victim.register_forward_pre_hook(lambda _, given: seen.update({given[0].requires_grad: len(given[0])}))
    sizes = {"heads": 3, "batch_size": 4, "negative_steps": 2, "adversary_steps": 5, "sghmc_steps": 2}

    for form, shared, chains in ((bbc.baseline, False, 12), (bbc.ours, False, 12), (bbc.ours, True, 4)):
        seen = Counter()
        form(victim, clips, BBCSettings(**sizes, shared_chains=shared), torch.device("cpu"))()
        assert seen == {True: chains * (2 + 5), False: 12 + 2 * chains}


def test_the_projection_counts_a_gradient_for_each_step_of_an_attack(script):
    ledger = script("projection").Ledger()

    for steps in (3, 11):
        passes = ledger._attacked(PGD(script("workloads").DOMAIN, steps=steps), "motion")
        assert passes["fast", "gradient"] == steps


@pytest.mark.parametrize(("sharing", "chains"), [("", 3 * 4), (",shared_chains=true", 4)])
def test_the_projection_counts_the_chains_of_bbc(script, sharing, chains):
    projection = script("projection")
    sizes = "iterations=2,heads=3,batch_size=4,negative_steps=2,adversary_steps=5,sghmc_steps=1"
    (entry,) = parse_entries([f"bbc,{sizes}{sharing}"])

    _, passes = projection.trained(entry, projection.stand_in("motion"), RECIPES["motion"], "NTU60")

    assert passes["fast", "gradient"] == 2 * chains * (2 + 5)


def test_the_projection_counts_the_authors_epochs_over_the_whole_dataset(script):
    projection = script("projection")
    (entry,) = parse_entries(["bbc,recipe=authors,heads=2,negative_steps=1,adversary_steps=2"])

    _, passes = projection.trained(entry, projection.stand_in("motion"), RECIPES["motion"], "NTU60")

    assert passes["fast", "gradient"] == 20 * 2 * 40_091 * (1 + 2)


def test_the_everyday_hours_count_the_official_epochs_over_ntu_60(script):
    rows = script("job_hours").training_passes("stgcn")

    assert rows["`train --defense none`"] == {("plain", "training"): 80 * 40_091}
    assert rows["`defend trades`"].total() > 3 * 80 * 40_091 > 100 * rows["`defend bbc`"].total() > 0


def test_the_search_counts_a_clip_as_robust_only_if_no_attack_reaches_the_boundary(script, domain):
    model = nn.Sequential(nn.Flatten(), nn.Linear(90, 4, bias=False)).requires_grad_(False)
    clips = torch.randn(40, 1, 6, 5, 3)
    logits, weights = model(clips), model[1].weight
    labels = logits.argmax(1)
    reach = (logits.amax(1, keepdim=True) - logits) / (weights[labels, None] - weights).abs().sum(2)

    found = script("bbc_search").robust(model, model, Batch(clips, labels), domain, "50mm")

    assert 0 < found.sum() < len(clips)
    assert torch.equal(found, reach.nan_to_num(torch.inf).amin(1) > 0.05)
