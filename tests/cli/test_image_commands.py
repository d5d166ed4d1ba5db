"""The commands on synthetic images."""

import csv

import numpy as np
import pytest
import torch
from helpers.commands import call, document
from PIL import Image

from skelbbc import runs
from skelbbc.defenses import DEFENSES
from skelbbc.evaluation import SUITES, Suite
from skelbbc.runs.models import defenses

OWN = """
from torch import nn

class Net(nn.Module):
    def __init__(self, num_classes, channels, height):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(channels, 2), nn.Flatten(), nn.Linear(2 * height**2, num_classes))

    def forward(self, images):
        return self.layers(images).softmax(1)
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Four classes of synthetic images: a bright channel, or none."""
    folder, random = tmp_path_factory.mktemp("images"), np.random.default_rng(0)
    labels = np.arange(96) % 4
    pixels = random.uniform(0.3, 0.6, (96, 12, 12, 3)) + 0.12 * np.eye(4)[labels, None, None, :3]
    arrays = {"x_train": pixels[:80], "y_train": labels[:80], "x_test": pixels[80:], "y_test": labels[80:]}
    np.savez(folder / "tints.npz", **arrays, classes=["red", "green", "blue", "grey"])
    Image.fromarray((255 * pixels[81]).astype(np.uint8)).save(folder / "green.png")
    return folder


@pytest.fixture(scope="module")
def run(folder):
    brief = "--set", "perception=victim", "--set", "negative_steps=1", "--set", "adversary_steps=2", "--iterations", 1
    job = "--classifier", "resnet20", "--size", "tiny", "--epochs", 12, "--batch-size", 16, "--set", "lr=0.02"
    found = document("train", "--data", folder / "tints.npz", *job, *brief, "--heads", 2, "--run", folder / "run")
    assert found["noun"] == "image"
    assert min(model["clean_accuracy"] for model in found["models"].values()) > 0.9
    return folder / "run"


@pytest.mark.slow
def test_an_attacks_images_are_exported_and_still_fool(run, tmp_path):
    text = call("attack", "pgd", "--eps", "32/255", "--run", run, "--model", "bbc").stdout
    exported = document("export", "--format", "npz", "--run", run, "--out", tmp_path / "a.npz")
    arrays = np.load(tmp_path / "a.npz")

    assert "L∞ 32/255) on the test images of tints" in text
    assert exported["still_fool"] == exported["fooled"] > 12
    assert 0 < np.abs(arrays["adversarial"] - arrays["clean"]).max() <= 32 / 255


@pytest.mark.slow
def test_the_published_protocol_and_corruptions_stand_beside_the_worst_case(run, monkeypatch):
    monkeypatch.setitem(SUITES, "paper", Suite("paper", 4, 2, 4, 2, rivals=2, stress=True, published=True))
    monkeypatch.setattr("skelbbc.evaluation.protocols.QUERIES", (4, 10))
    found = document("evaluate", "--suite", "paper", "--run", run, "--model", "victim", "--limit", 4)
    model = found["models"]["victim"]

    budgets = {row["title"]: row["budget"] for row in model["paper"]}
    assert (len(budgets), budgets["PGD-20"], budgets["PGD-20 L2"]) == (7, "L∞ 8/255", "L2 128/255")
    assert model["robust_accuracy"] <= min(row["accuracy"] for row in model["paper"] if row["budget"] == "L∞ 8/255")
    assert next(row for row in model["unseen"] if row["name"] == "frame")["accuracy"] < 1
    assert all((row["thresholded_error"] is None) == (row["rejected"] == 1) for row in model["faults"])
    assert next(csv.DictReader((run / "evaluation.csv").open(encoding="utf-8")))["threat"] == "L∞ 8/255"


@pytest.mark.slow
def test_every_defence_runs_on_images_but_that_of_smart(run, folder, tmp_path):
    runs.train(
        folder / "tints.npz",
        classifier="resnet20",
        weights=run / "victim" / "weights.safetensors",
        defense="none",
        run=tmp_path / "run",
    )
    victims = runs.load_model(run)(inputs := torch.rand(2, 3, 12, 12))
    few = {"epochs": 1, "batch_size": 70, "attack_steps": 1, "iterations": 1, "sghmc_steps": 1, "heads": 1}
    few |= {"draws": 2, "particles": 2, "negative_steps": 1}
    for name in sorted(set(DEFENSES) - {"bbc", "smart-at", "certified-guard"}):
        known = defenses.setting_names(defenses.find(name))
        runs.defend(name, run=tmp_path / "run", settings={key: few[key] for key in few if key in known})
        logits = runs.load_model(tmp_path / "run", name)(inputs)
        assert logits.isfinite().all()
        assert name == "flip" or not torch.equal(logits, victims), name
    for name in "smart-at", "certified-guard":
        assert f"{name} is for motion" in call("defend", name, "--run", run, status=2).stderr


@pytest.mark.slow
def test_a_file_is_classified_and_the_model_is_exported(run, folder, tmp_path):
    (found,) = document("predict", folder / "green.png", "--run", run)["predictions"]
    document("export", "--run", run, "--out", tmp_path / "model.pt2")
    image = torch.from_numpy(np.array(Image.open(folder / "green.png"))).permute(2, 0, 1)[None] / 255

    assert found["label"] == "green"
    probabilities = torch.export.load(tmp_path / "model.pt2").module()(image.contiguous()).softmax(1)
    assert probabilities[0, 1].item() == pytest.approx(found["confidence"], abs=1e-4)


@pytest.mark.slow
def test_a_users_own_network_takes_its_layout(folder, tmp_path):
    (tmp_path / "net.py").write_text(OWN)
    job = "--data", folder / "tints.npz", "--classifier", f"{tmp_path / 'net.py'}:Net", "--defense", "none"
    trained = document(
        "train", *job, "--layout", "NHWC", "--epochs", 40, "--set", "augment=no", "--run", tmp_path / "r"
    )
    attacked = document("attack", "apgd", "--eps", "0.2", "--run", tmp_path / "r", "--allow-code")

    assert trained["models"]["victim"]["clean_accuracy"] > 0.9
    assert attacked["models"]["victim"]["robust_accuracy"] == 0
    assert "fails on an input NCHW of shape (5, 3, 12, 12)" in call("train", *job, status=1).stderr
    assert "does not fit images" in call("train", *job, "--layout", "NCTVM", status=2).stderr


def test_what_is_meant_for_the_other_domain_is_refused(run, folder, clip_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for arguments, message in [
        (("attack", "ciasa", "--run", run), "ciasa attacks motion, not images"),
        (("evaluate", "--attack", "basar", "--run", run), "basar attacks motion, not images"),
        (("attack", "pgd", "--joints", "head", "--run", run), "are for motion, not for images"),
        (("train", "--data", folder / "tints.npz", "--classifier", "sgn"), "holds images, which sgn cannot take"),
        (("train", "--data", clip_folder, "--classifier", "vgg16"), "holds motion, which vgg16 cannot take"),
        (("train", "--data", folder / "tints.npz", "--classifier", "modela"), "needs at least 80 pixels"),
        (("train", "--data", folder / "tints.npz", "--batch-size", 1), "2 or more"),
        (("train", "--data", clip_folder, "--set", "perception=victim"), "uses no network"),
        (("defend", "noise", "--sigma", 8, "--run", run), "Did you mean 8/255"),
    ]:
        assert message in call(*arguments, status=2).stderr
    assert "no such file" in call("train", "--data", folder / "tints.npz", "--set", "perception=x", status=1).stderr
    assert not any(tmp_path.iterdir())
