"""`transfer` and `attack --blind`, on small models of a user's own."""

import csv
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers.commands import call, document
from helpers.motion_files import write
from PIL import Image

from skelbbc import runs
from skelbbc.attacks import ResultFolder
from skelbbc.evaluation.summary import wilson_interval

NETS = """
import os
import numpy as np
from torch import nn

def flat(classes):
    return nn.Sequential(nn.Flatten(), nn.Linear(600, classes))

def deep(classes):
    return nn.Sequential(nn.Flatten(), nn.Linear(600, 8), nn.Tanh(), nn.Linear(8, classes))

def box(classes):
    def answer(clips):
        if "SEEN" in os.environ:
            with open(os.environ["SEEN"], "a") as file:
                file.writelines(f"{np.asarray(clip).tobytes().hex()}\\n" for clip in clips)
        return np.asarray(clips)[:, 0, :, 4:13:4, 0].std(1) @ np.eye(3, classes)
    return answer
"""
CODE = "--allow-code"
STUDY = "transfer", "flat", "deep", "box", CODE, "--steps", 4, "--eps", "15cm"


@pytest.fixture(scope="module")
def trained(tmp_path_factory, clip_folder):
    folder = tmp_path_factory.mktemp("trained")
    write(folder / "nets.py", NETS)
    for name, defense in {"flat": "noise", "deep": "none", "box": "none"}.items():
        where = "--data", clip_folder, "--frames", 10, "--run", folder / name, "--defense", defense
        training = ("--epochs", 40, "--set", "augment=no") * (name != "box")
        call("train", "--classifier", f"{folder}/nets.py:{name}", *where, *training)
    return folder


@pytest.fixture(autouse=True)
def copies(trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    for name in ("flat", "deep", "box"):
        shutil.copytree(trained / name, name)


def crafted_on(name):
    """The clean clips, their labels, and the examples of the only attack that was crafted on this run's victim."""
    (folder,) = Path(name, "victim/attacks/blind").glob("*/attack.json")
    result, store = ResultFolder(folder.parent).read(), runs.Run(name).data()
    return (
        store.read(np.array([store.ids.tolist().index(each) for each in result.ids])),
        result.labels,
        result.adversarial,
    )


def right(name, clips, labels):
    return runs.load_model(runs.Run(name, allow_code=True))(clips).argmax(1) == labels


def test_the_matrix_is_what_each_target_makes_of_the_stored_examples():
    found = document(*STUDY, "--attack", "mi-fgsm")

    cells = {(row["surrogate"], row["target"]): row for row in found["rows"]}
    assert list(cells) == [(a, b) for a in ("flat", "deep") for b in ("flat", "flat/noise", "deep", "box")]
    assert [row["overlap"] for row in found["rows"]] == ["same", "shared", None, None, None, None, "same", None]
    for (surrogate, target), row in cells.items():
        if not row["defended"]:
            clean, labels, adversarial = crafted_on(surrogate)
            before, wrong = right(target, clean, labels), ~right(target, adversarial, labels)
            assert row["count"] == before.sum()
            assert row["success"] == pytest.approx(wrong[before].double().mean().item())
            assert row["interval"] == pytest.approx(wilson_interval(int(wrong[before].sum()), row["count"]))
            assert row["published_success"] == pytest.approx(wrong[right(surrogate, clean, labels)].double().mean())
            assert 0.14 < (adversarial - clean).abs().max() <= 0.15
    apart = [cells[pair]["success"] for pair in [("flat", "deep"), ("flat", "box"), ("deep", "flat"), ("deep", "box")]]
    assert min(apart) < max(apart)
    assert found["mean_success"]["mi-fgsm"] == pytest.approx(np.mean(apart))
    with Path(found["files"]["csv"]).open(encoding="utf-8") as file:
        assert [float(row["success"]) for row in csv.DictReader(file)] == [row["success"] for row in found["rows"]]
    assert Image.open(found["files"]["heat_map"]).width > 500


@pytest.mark.slow
def test_examples_are_crafted_once_and_a_lost_batch_again():
    study = *STUDY, "--attack", "tasar", "--attack", "mi-fgsm,dim=true", "--ensemble", "--batch-size", 6
    first = document(*study)
    shards = {path: path.stat().st_mtime_ns for path in Path().rglob("shard-*.h5")}
    assert len(shards) == 3 * 2 * 2
    assert len(first["surrogates"]["ensemble"]) == 2

    (lost := min(shards)).unlink()
    again = document(*study)

    assert again == first
    assert [path for path, time in shards.items() if path.stat().st_mtime_ns != time] == [lost]
    assert len(list(Path().rglob("heads-*"))) == 3


def test_a_blind_attack_shows_the_target_only_the_examples_of_the_matrix(monkeypatch):
    study = document(*STUDY, "--attack", "pgd", "--surrogate", "flat")
    clean, _, adversarial = crafted_on("flat")
    attack = "attack", "pgd", "--run", "box", "--surrogate", "flat", *STUDY[4:]

    def seen_in(*command):
        monkeypatch.setenv("SEEN", f"{len(command)}.txt")
        found = document(*command)
        return found, Path(f"{len(command)}.txt").read_text().split()

    _, always = seen_in("attack", "fgsm", *attack[2:6], CODE, "--eps", "0mm")  # the clean clips, and the probes
    found, seen = seen_in(*attack, "--blind")
    _, asked = seen_in(*attack)

    assert sorted(each for each in seen if each not in always) == sorted(x.numpy().tobytes().hex() for x in adversarial)
    assert len(set(asked) - set(always)) > len(clean)
    assert torch.equal(crafted_on("flat")[2], adversarial)
    cell, model = study["rows"][-1], found["models"]["victim"]
    assert model["fooled"] == round(cell["success"] * cell["count"])
    assert len(runs.Run("box").model("victim").attacks()) == 3


def test_repeated_surrogates_are_one_ensemble_in_any_order():
    def results(*surrogates):
        flags = [word for name in surrogates for word in ("--surrogate", name)]
        return document("attack", "fgsm", "--run", "box", CODE, *flags)["models"]["victim"]["results"]

    both, flat = results("flat", "deep"), results("flat")

    assert both == results("deep", "flat")
    assert flat == results("flat", "flat/victim")
    assert not torch.equal(*(ResultFolder(Path(each)).read().adversarial for each in (both, flat)))


def test_names_stay_text_and_runs_of_one_name_are_told_apart():
    shutil.move("flat", "a/$x_1^$")
    shutil.move("deep", "b/$x_1^$")

    latex = call("transfer", "a/$x_1^$", "b/$x_1^$", "./a/$x_1^$", CODE, "--steps", 1, "--format", "latex").stdout

    assert "smooth-fgsm" in latex
    assert latex.count(r"\$x\_1") == 2 * 5


def test_runs_on_different_data_are_refused_by_name(trained, clip_folder):
    call("train", "--classifier", f"{trained}/nets.py:box", "--data", clip_folder, "--frames", 12, "--run", "longer")

    for command in (["flat", "longer"], ["flat", "--surrogate", "longer"]):
        message = call("transfer", *command, CODE, status=1).stderr.splitlines()[-1]
        assert message.startswith("Error: longer: it was trained on another version or preparation of")
        assert "but flat on" in message


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("transfer box", "None of these victims gives gradients"),
        ("transfer flat box --ensemble", "two surrogates or more"),
        ("transfer flat --attack tasar --set dim=true", "Unknown setting 'dim'"),
        ("transfer flat --attack tasar,mi-fgsm", "Repeat --attack"),
        ("transfer flat --attack mi-fgsm --attack tasar --norm l2", "works in linf"),
        ("transfer flat --attack smart,mode=specified", "a goal of its own"),
        ("attack pgd --run flat --blind", "give --surrogate too"),
    ],
)
def test_bad_usage_gets_one_message_before_anything_is_crafted(arguments, message):
    assert message in call(*arguments.split(), CODE, status=2).stderr
    assert not list(Path().rglob("shard-*"))
