"""Each backbone through `train`, `predict` and `export`, and official checkpoints."""

import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers.commands import call, document
from helpers.motion_files import ID, actor, keypoints, write, write_ntu
from torch.testing import assert_close

from skelbbc import classifiers, runs
from skelbbc.core.models import predict
from skelbbc.datasets import open_data
from skelbbc.motion import NTU

QUICK = "--size", "tiny", "--epochs", 1, "--defense", "none"
CHEAP_BBC = "--heads", 1, "--iterations", 1, "--set", "negative_steps=1", "--set", "adversary_steps=1"


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch, own_home):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def raw():
    for subject in (1, 3):
        write_ntu(Path("raw"), (ID, 0, actor(24, subject)), subject=subject)
        write_ntu(Path("raw"), (ID + 1, 9, actor(15, at=(-1, -1, 3))), (ID, 0, actor(30)), subject=subject, action=55)
    return sorted(Path("raw").iterdir())


def assert_predicted_as_stored(files, store, rows):
    found = document("predict", *files)["predictions"]
    expected = predict(runs.load_model(name=found[0]["model"]), store.subset(rows)).double().softmax(1)
    expected = expected.topk(min(5, expected.shape[1]))
    assert [[t["label"] for t in f["top"]] for f in found] == np.array(store.description.classes)[
        expected.indices
    ].tolist()
    assert_close(torch.tensor([[t["confidence"] for t in f["top"]] for f in found]), expected.values.float())


@pytest.mark.slow
@pytest.mark.parametrize("name", ["stgcn", "ctrgcn", "sgn", "msg3d"])
def test_each_backbone_trains_on_ntu_by_its_official_recipe(raw, name):
    call("data", "prepare", "ntu120", "raw", "--frames", 20)
    made = runs.Run(document("train", "--classifier", name, "--data", "ntu120", "--epochs", 1, *CHEAP_BBC)["run"])

    settings = made.job["training"]
    expected = {"stgcn": (0.1, 64), "ctrgcn": (0.1, 64), "sgn": (0.001, 64), "msg3d": (0.05, 32)}[name]
    assert made.job["size"] == "full"
    assert (settings["lr"], settings["batch_size"] * settings["accumulate"]) == expected
    assert_predicted_as_stored(raw, open_data("ntu120"), range(4))
    assert document("attack", "smart", "--steps", 1, "--model", "bbc")["models"]["bbc"]["count"] == 2


@pytest.mark.slow
@pytest.mark.parametrize("name", ["stgcn", "ctrgcn", "sgn", "msg3d"])
def test_each_backbone_exports_with_its_streams_and_its_defence(raw, name):
    runtime = pytest.importorskip("onnxruntime")
    call("train", "--data", "raw", "--classifier", name, "--stream", "bone-motion", *QUICK[:4], *CHEAP_BBC)
    store = open_data(Path("raw"))

    written = document("export", "--format", "onnx")

    assert written["shape"] == [None, 2, 60, 25, 3]
    (logits,) = runtime.InferenceSession(written["file"]).run(None, {"clips": store.read(np.arange(4)).numpy()})
    assert_close(torch.tensor(logits), predict(runs.load_model(name="bbc"), store), atol=1e-4, rtol=1e-4)


def test_the_narrowest_strided_maps_train_on_long_clips(raw):
    """With oneDNN's own strided 1×1 convolution, this ends the process."""
    assert (
        document("train", "--data", "raw", "--frames", 100, "--classifier", "msg3d", *QUICK)["models"]["victim"][
            "count"
        ]
        == 2
    )


@pytest.mark.slow
def test_an_export_that_differs_is_not_kept(raw, monkeypatch):
    call("train", "--data", "raw", *QUICK)
    monkeypatch.setitem(
        runs.exporting._WRITERS, "pt2", lambda program, *_: lambda clips: program.module()(clips) + 0.01
    )
    assert "was not kept" in call("export", "--out", "a.pt2", status=1).stderr
    assert not Path("a.pt2").exists()


@pytest.mark.slow
def test_an_official_checkpoint_needs_its_pipeline(raw):
    weights = classifiers.create("ctrgcn", NTU, 120).state_dict()
    weights["fc.weight"] /= 1000  # untrained logits are in the thousands, where rounding shows in the probabilities
    torch.save(weights, "official.pt")
    command = "train", "--classifier", "ctrgcn", "--weights", "official.pt", "--defense", "none", "--data", "ntu120"
    for flags, message in (([], "the default pipeline"), (["--pipeline", "ctrgcn", "--frames", 30], "--frames 30")):
        call("data", "prepare", "ntu120", "raw", *flags)
        assert f"{message}. Run `skelbbc data prepare ntu120 PATH --pipeline ctrgcn" in call(*command, status=1).stderr
    call(*command, "--expects", "store")
    call("data", "prepare", "ntu120", "raw", "--pipeline", "ctrgcn")

    assert "near chance" in call(*command).stderr

    lone, network = open_data("ntu120")[0][0][None], classifiers.load(Path("official.pt"), "ctrgcn", NTU, 120)[0]
    assert_close(runs.load_model()(lone), network(lone[:, [0, 0]]))
    assert_predicted_as_stored(raw, open_data("ntu120"), range(4))


def test_a_runs_weights_remember_their_streams_and_their_preparation(raw):
    first = document("train", "--data", "raw", "--classifier", "sgn", "--stream", "joint,bone", *QUICK)
    again = (
        "train",
        "--data",
        "raw",
        "--classifier",
        "sgn",
        "--defense",
        "none",
        "--weights",
        f"{first['run']}/victim/weights.safetensors",
    )
    assert "another way (" not in call(*again).stderr
    assert list(runs.load_model().networks) == ["joint", "bone"]
    assert "another way (" in call(*again, "--no-align").stderr
    assert "streams joint, bone, not bone" in call(*again, "--stream", "bone", status=2).stderr


def test_no_fast_is_kept_apart_and_finds_the_same(raw):
    call("train", "--data", "raw", *QUICK)
    fast, plain = (
        document("attack", "smart", "--steps", 3, flag)["models"]["victim"] for flag in ("--fast", "--no-fast")
    )
    assert fast.pop("results") != plain.pop("results")
    assert fast["robust_accuracy"] == plain["robust_accuracy"]


@pytest.mark.slow
def test_files_of_the_named_sets_are_predicted_as_they_were_stored(unpacked, clip_folder):
    hdm05, sbu = unpacked("hdm05/cuts_amc.tar.xz"), unpacked("sbu/skeletons.tar.xz")
    for folder, pattern in ((clip_folder, "{}_skeleton.mat"), (hdm05, "**/{}.amc"), (sbu, "**/{}/skeleton_pos.txt")):
        call("data", "prepare", name := {clip_folder: "utd-mhad", hdm05: "hdm05", sbu: "sbu"}[folder], folder)
        call("train", "--data", name, *QUICK)
        store = open_data(name)
        assert_predicted_as_stored([next(folder.glob(pattern.format(store.ids[3])))], store, [3])


def test_a_raw_clip_meets_a_run_on_a_preprocessed_set(raw):
    clips = [{"frame_dir": str(n), "label": n % 2, "keypoint": actor(24, n)[None].astype("f4")} for n in range(1, 7)]
    call("train", "--data", write(Path("set.pkl"), pickle.dumps(clips)), *QUICK)
    assert_predicted_as_stored(raw[:1], open_data(Path("set.pkl")), [0])


def test_a_long_recording_gets_a_timeline_that_ends_with_it_and_shows_absence(raw):
    call("train", "--data", "raw", *QUICK)
    path = write_ntu(Path("long"), (ID, 0, actor(60)), (ID, 130, actor(50)))

    (found,) = runs.predict(path)["predictions"]

    assert [(window["start"], window["end"]) for window in found["timeline"]][::11] == [(0, 27), (143, 170)]
    assert found["timeline"][-1]["end"] == 180
    assert [window["start"] for window in found["timeline"] if window["label"] is None] == [65, 78, 91]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.npy", keypoints(), "found 17 joints, but the skeleton ntu has 25"),
        ("a.npy", actor()[..., :2] * 200, "has 2 axes in px, but this run was trained on 3 in m"),
        ("a.npy", actor() * 100, "--units"),
        ("a.npy", actor() * 0, "nobody"),
        ("a.mp4", b"", "one recording each"),
    ],
    ids=range(5),
)
def test_a_file_that_does_not_fit_the_run(raw, name, content, message):
    call("train", "--data", "raw", *QUICK)
    error = call("predict", write(Path(name), content), status=1).stderr.splitlines()[-1]
    assert name in error
    assert message in error
