"""The certified guard through the commands: defend, certify, predict and export, alone and in stacks."""

import csv
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers.commands import call, document
from helpers.motion_files import actor, opened, wide_table, write

from skelbbc import runs
from skelbbc.core.threats import Linf
from skelbbc.motion import NTU

pytestmark = pytest.mark.slow

CLASSES, CODE, EPS = ["calm", "step", "wave"], "--allow-code", ("--eps", "20mm")
QUICK = "--epochs", 50, "--set", "width=8", "--set", "lr=0.03", *EPS
VICTIMS = """
import numpy as np
import torch


class Net(torch.nn.Module):
    def forward(self, x):
        swing = x[:, 0, :, 7, 2].amax(1) - x[:, 0, :, 7, 2].amin(1)
        return -20 * (swing[:, None] - torch.tensor(SWINGS)).abs()


def labels(x):
    return Net()(torch.tensor(np.asarray(x))).argmax(1).numpy()
"""


def train(folder, name):
    flags = "--data", folder / "store.h5", "--classifier", f"{folder}/victims.py:{name}", "--defense", "none"
    call("train", *flags, *["--pretrained"] * (name == "Net"), "--run", folder / name)
    call("defend", "certified-guard", "--run", folder / name, *QUICK, CODE)
    return folder / name


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("certified")
    clips = np.array([actor(6, 44 * n, swing=(0.1, 0.2, 0.3)[n % 3] + n / 1200) for n in range(48)])
    for n, joints in enumerate(clips):
        write(folder / "clips" / f"{n // 12}_{CLASSES[n % 3]}_{n:02}.csv", wide_table(joints, NTU.joints))
    store = opened(folder / "clips", pattern="{subject}_{label}_*", units="m", frames=6, test_subjects="3")
    shutil.copy(store.path, folder / "store.h5")
    swings = np.ptp(clips[:, :, 7, 2], axis=1).reshape(-1, 3).mean(0).tolist()
    write(folder / "victims.py", f"SWINGS = {swings}\n{VICTIMS}")
    train(folder, "Net")
    return folder


@pytest.fixture
def run(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return shutil.copytree(folder / "Net", Path("runs/first"))


def files(folder):
    return sorted(folder.glob("clips/3_*.csv"))


def test_certify_and_predict_give_the_radii_of_the_model_itself(folder, run):
    found = document("certify", *EPS, CODE)["models"]["certified-guard"]
    rows = list(csv.DictReader((run / "certificates.csv").read_text().splitlines()))
    answers = document("predict", *files(folder), CODE)["predictions"]

    stored = runs.Run(run, allow_code=True)
    model, test = runs.load_model(stored, "certified-guard"), stored.data().split("test").batch(range(12))
    certified = model.certified(test.inputs, Linf("20mm"))
    assert found["robust_accuracy"] == (certified & (model(test.inputs).argmax(1) == test.labels)).sum().item() / 12
    assert 0 < certified.sum() < 12 and [int(row["certified"]) for row in rows] == certified.tolist()
    radii = model.certified_radius(test.inputs, Linf("20mm")).tolist()
    assert [float(row["radius_mm"]) / 1000 for row in rows] == pytest.approx(radii)
    assert sorted(each["radius"] for each in answers) == pytest.approx(sorted(radii))
    assert all(each["certified"] == (each["radius"] >= 0.02) and each["threat"] == "L∞ 20 mm" for each in answers)
    assert "clean against certified accuracy" in (run / "certificates.html").read_text("utf-8")
    assert "at L2 50 mm" in call("certify", "--norm", "l2", "--eps", "5cm", CODE).stdout
    assert "Not certified at L∞ 1000 mm" in call("predict", files(folder)[0], "--eps", "1m", CODE).stdout


def test_a_stored_threshold_is_part_of_what_is_proved(folder, run):
    before = document("certify", *EPS, CODE)["models"]["certified-guard"]
    stored = runs.Run(run, allow_code=True).model("certified-guard")
    stored.write({**stored.read(), "threshold": 1.0})

    after = document("certify", *EPS, CODE)["models"]["certified-guard"]

    assert after["robust_accuracy"] == before["robust_accuracy"] > after["proof"]["accepted_accuracy"] == 0
    answers = document("predict", *files(folder), CODE)["predictions"]
    assert {(each["rejected"], each["certified"], each["radius"]) for each in answers} == {(True, False, 0)}


def test_a_defence_around_the_guard_has_no_certificate_and_one_within_it_keeps_it(folder, run):
    call("defend", "certified-guard+aaa", CODE)
    assert "certified" not in document("predict", files(folder)[0], CODE)["predictions"][0]
    assert "no certificate" in call("predict", files(folder)[0], *EPS, CODE, status=2).stderr
    assert "put the guard last" in call("certify", "--model", "certified-guard+aaa", CODE, status=2).stderr

    call("defend", "aaa+certified-guard", *QUICK, CODE)
    found = document("certify", *EPS, CODE)["models"]
    assert found["aaa+certified-guard"]["robust_accuracy"] == found["certified-guard"]["robust_accuracy"] > 0


def test_a_victim_that_gives_only_labels_gets_the_same_certificates(folder, run):
    labelled = document("certify", "--run", train(folder, "labels"), *EPS, CODE)["models"]["certified-guard"]

    assert labelled["examples"] == document("certify", *EPS, CODE)["models"]["certified-guard"]["examples"]


@pytest.mark.parametrize("format", ["pt2", "onnx"])
def test_it_exports_with_its_rule(run, format):
    if format == "onnx":
        pytest.importorskip("onnxscript")
    call("defend", "certified-guard", "--name", "wide", *QUICK[2:], "--epochs", 2, "--tau", 0.4, CODE)

    about = document("export", "--model", "wide", "--format", format, CODE)

    assert about["difference"] < 1e-4 and about["shape"][0] is None
