"""`train --weights` with checkpoints of pyskl and MMAction2, against their preprocessing written out in NumPy."""

from pathlib import Path

import numpy as np
import pytest
import torch
from helpers.commands import call, document
from helpers.motion_files import ID, actor, write_ntu
from helpers.pyskl_files import STANDING, checkpoint, save_as_mmengine, write_annotations
from torch.testing import assert_close

from skelbbc import classifiers, runs
from skelbbc.classifiers.pyskl.sampling import uniform_views
from skelbbc.core.models import predict
from skelbbc.datasets import open_data
from skelbbc.motion.layouts import COCO_17, NTU

TRAIN = "train", "--defense", "none", "--weights"


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch, own_home):
    monkeypatch.chdir(tmp_path)


def logits_of(run=None, name="victim"):
    run = runs.Run.open(run)
    return predict(runs.load_model(run, name), run.data())


@pytest.fixture
def keypoints():
    """Clips that are shorter and longer than 100 frames, as (persons, frames, joints, x y score)."""
    random, clips = np.random.default_rng(0), []
    for persons, frames in ((1, 37), (2, 130), (1, 210), (2, 8)):
        places = np.array([[300, 150], [800, 200]])[:persons, None, None] + np.arange(frames)[:, None, None] / 2
        pixels = places + STANDING + random.normal(0, 2, (persons, frames, 17, 2))
        clips.append(np.concatenate([pixels, random.uniform(0.5, 1, (persons, frames, 17, 1))], -1).astype("f4"))
    write_annotations(Path("a.pkl"), [c[..., :2] for c in clips], [c[..., 2] for c in clips], img_shape=(720, 1280))
    return clips


def toolkit_input(clip, toolkit, motion=False):
    """(views, 2, 100, 17, 3)."""
    values = clip / [640, 360, 1] - [1, 1, 0]
    if motion:
        values = np.concatenate([np.diff(values[..., :2], axis=1), (values[:, 1:] + values[:, :-1])[..., 2:] / 2], -1)
        values = np.pad(values, [(0, 0), (0, 1), (0, 0), (0, 0)])
    values = np.pad(values, [(0, 2 - len(clip)), (0, 0), (0, 0), (0, 0)])
    return torch.tensor(values[:, uniform_views(clip.shape[1], 100, toolkit)]).float().transpose(0, 1)


@pytest.mark.slow
def test_keypoints_with_scores_reach_the_network_as_in_the_toolkit_and_can_be_defended(keypoints):
    network, weights = checkpoint(COCO_17, 2)
    torch.save(weights, "j.pth")

    said = call(*TRAIN, "j.pth", "--data", "a.pkl", "--run", "first").stderr

    assert "pyskl's stgcnpp of the joint stream" in said
    assert "arning" not in said.replace("Warning: The victim's", "")
    expected = torch.cat([network(toolkit_input(clip, "pyskl")[:1]) for clip in keypoints])
    assert_close(logits_of("first"), expected, atol=1e-4, rtol=1e-4)
    call(*TRAIN, "first/victim/weights.safetensors", "--data", "a.pkl", "--run", "second")
    assert_close(logits_of("second"), logits_of("first"))
    cheap = "--heads", 1, "--iterations", 1, "--set", "negative_steps=1", "--set", "adversary_steps=1"
    call("defend", "bbc", *cheap, "--run", "first")
    assert document("attack", "pgd", "--steps", 2, "--run", "first")["models"]["bbc"]["count"] == 2


@pytest.mark.slow
def test_mmengine_files_name_their_streams_which_are_fused_over_ten_views(keypoints):
    networks = []
    for feature in ("j", "jm"):
        network, weights = checkpoint(COCO_17, 2, head="fc")
        save_as_mmengine(
            f"{feature}.pth", weights, f"test_pipeline = [dict(type='PreNormalize2D'), feats=['{feature}']]"
        )
        networks.append(network)

    call(*TRAIN, "j.pth", "--weights", "jm.pth", "--data", "a.pkl", "--views", 10)

    expected = [
        sum(share * net(toolkit_input(clip, "mmaction2", motion)).softmax(1).mean(0) for net, share, motion in parts)
        for clip in keypoints
        for parts in [zip(networks, (2 / 3, 1 / 3), (False, True), strict=True)]
    ]
    assert_close(logits_of().exp(), torch.stack(expected), atol=1e-4, rtol=1e-4)
    said = call(*TRAIN, "jm.pth", "--data", "a.pkl", "--stream", "bone", status=2).stderr
    assert "trained on the joint-motion stream, not bone" in said


@pytest.mark.slow
def test_ntu_is_normalised_alike_in_the_pyskl_store_and_behind_any_other():
    for subject in (1, 3):
        write_ntu(Path("raw"), (ID, 0, actor(24, subject)), subject=subject)
        write_ntu(Path("raw"), (ID + 1, 0, actor(24, at=(-1, -1, 3))), (ID, 9, actor(15)), subject=subject, action=55)
    network, weights = checkpoint(NTU, 60)
    torch.save(weights, "j.pth")
    call("data", "prepare", "ntu60", "raw", "--frames", 24)
    call("data", "prepare", "ntu60", "raw", "--as", "resampled")

    assert "--pipeline pyskl" in call(*TRAIN, "j.pth", "--data", "raw", "--run", "raw-run").stderr
    call(*TRAIN, "j.pth", "--data", "ntu60", "--run", "placed")

    x, y, z = runs.Run.open("raw-run").data().read(np.arange(4))[:, :, np.arange(100) % 24].unbind(-1)
    assert_close(logits_of("raw-run"), network(torch.stack([x, -z, y], -1)))
    assert_close(logits_of("placed"), logits_of("raw-run"), atol=1e-3, rtol=1e-3)
    assert "resampled to 60 frames" in call(*TRAIN, "j.pth", "--data", "resampled").stderr


@pytest.mark.slow
def test_the_released_gesture_model_gives_its_own_outputs_and_is_attacked(shared):
    golden = np.load(shared("golden/hagrid.npz"))
    outputs = golden["logits"].argmax(1)
    for hand, name in zip(golden["x"][:, 0], golden["class_names"][outputs], strict=True):
        (folder := Path("hands", name.lower())).mkdir(parents=True)
        for take in range(4):  # what comes before the last ten frames is not read
            np.save(folder / f"{take}.npy", np.concatenate([hand[:take] + 0.01, hand]))

    made = call(*TRAIN, shared("golden/hagrid.pth"), "--data", "hands", "--image-size", "640x480")

    assert "chooses among the 6" in made.stderr
    order = np.argsort(golden["class_names"][outputs])
    expected = torch.tensor(golden["logits"][order][:, outputs[order]]).float()
    assert_close(logits_of(), expected[runs.Run.open(None).data().labels], atol=1e-3, rtol=0)
    gentle, strong = (
        document("attack", "pgd", "--steps", 10, "--eps", eps)["models"]["victim"] for eps in ("0.1px", "20px")
    )
    assert (gentle["clean_accuracy"], gentle["robust_accuracy"], strong["robust_accuracy"]) == (1, 1, 0)
    assert document("predict", "hands/fist/3.npy")["predictions"][0]["top"][0]["label"] == "fist"


def test_what_a_checkpoint_and_its_data_do_not_share_is_refused(keypoints):
    torch.save(checkpoint(COCO_17, 5)[1], "five.pth")
    torch.save(checkpoint(NTU, 2)[1], "ntu.pth")
    torch.save({"encoder.weight": torch.ones(1)}, "other.pth")
    save_as_mmengine("auto.pth", checkpoint(COCO_17, 2)[1], "pipeline=[dict(type='PreNormalize2D', mode='auto')]")
    save_as_mmengine("offset.pth", checkpoint(COCO_17, 2)[1], "backbone=dict(gcn_adaptive='offset')")
    write_annotations(Path("bare.pkl"), [clip[..., :2] for clip in keypoints], img_shape=(720, 1280))
    for file, data, flags, status, message in (
        ("five.pth", "bare.pkl", (), 1, "has no keypoint scores"),
        ("five.pth", "a.pkl", ("--classes", "0=4,1=5"), 1, "which of this network's 5 outputs is '1'"),
        ("five.pth", "a.pkl", ("--classes", "0=4,1=4"), 2, "the same output"),
        ("five.pth", "a.pkl", ("--views", 11), 2, "--views is from 1 to 10"),
        ("five.pth", "a.pkl", ("--classifier", "stgcn"), 1, "for stgcnpp, not stgcn"),
        ("ntu.pth", "a.pkl", (), 1, "takes 25 joints"),
        ("other.pth", "a.pkl", (), 1, "no built-in backbone"),
        ("auto.pth", "a.pkl", (), 1, "mode='auto'"),
        ("offset.pth", "a.pkl", (), 1, "gcn_adaptive='offset'"),
    ):
        assert message in call(*TRAIN, file, "--data", data, *flags, status=status).stderr
    assert not Path("runs").exists()


@pytest.mark.parametrize("name", classifiers.CLASSIFIERS)
def test_a_built_in_backbone_is_recognised_without_its_name(name):
    store = open_data(data := Path(__file__).parents[1] / "fixtures/format-1/motion.h5")
    (persons, _, _, axes), classes = store.shape, len(store.description.classes)
    network = classifiers.create(name, store.motion.skeleton, classes, axes=axes, size="tiny", persons=persons).eval()
    torch.save(network.state_dict(), "w.pt")
    run = runs.Run(document(*TRAIN, "w.pt", "--data", data)["run"])
    assert (run.classifier, run.job["size"]) == (name, "tiny")
