"""The networks of pyskl, MMAction2 and STTFormer against their own programs' outputs, and their preprocessing."""

import json
import runpy
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers.pyskl_files import Attribute, checkpoint, save_as_mmengine
from torch.testing import assert_close

from skelbbc import classifiers
from skelbbc.classifiers.pyskl.checkpoint import Checkpoint
from skelbbc.classifiers.pyskl.preprocessing import Preprocessing
from skelbbc.classifiers.pyskl.sampling import frame_table, uniform_views
from skelbbc.classifiers.recipes import training_recipe
from skelbbc.classifiers.recognition import recognise
from skelbbc.core.errors import DataError
from skelbbc.core.metadata import using_metadata
from skelbbc.core.models import freeze
from skelbbc.core.weights import read_weights
from skelbbc.datasets import open_data
from skelbbc.motion.layouts import COCO_17, HAND_21, NTU
from skelbbc.training import TrainingSettings

GATES = "conv_sa", "conv_ta", "fc1c", "fc2c"


@pytest.fixture
def golden(shared):
    def read(name):
        with np.load(shared(f"golden/{name}.npz")) as file:
            return {key: torch.tensor(value) if value.dtype.kind in "fi" else value for key, value in file.items()}

    return read


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file", "name", "skeleton", "prefix"),
    [
        ("stgcnpp", "stgcnpp", NTU, ""),
        ("stgcnpp-coco", "stgcnpp", COCO_17, ""),
        ("hagrid", "stgcnpp", HAND_21, ""),
        ("pyskl-stgcn", "stgcn", NTU, ""),
        ("pyskl-ctrgcn", "ctrgcn", NTU, ""),
        ("aagcn", "aagcn", NTU, ""),
        ("aagcn", "2s-agcn", NTU, "plain_"),
        ("sttformer", "sttformer", NTU, ""),
        ("sttformer", "sttformer", NTU, "long_"),
    ],
    ids=lambda value: getattr(value, "name", value),
)
def test_checkpoints_are_recognised_and_match_their_programs(shared, golden, tmp_path, file, name, skeleton, prefix):
    path, expected = shared("golden/hagrid.pth"), golden(file)
    if file != "hagrid":
        made = runpy.run_path(shared("golden/weights.py"))["make_weights"](file)
        kept = [key for key in made if name != "2s-agcn" or not any(gate in key for gate in GATES)]
        torch.save({key: torch.tensor(made[key]) for key in kept}, path := tmp_path / "weights.pth")
    rows = slice(None) if file in ("hagrid", "pyskl-ctrgcn") or name == "aagcn" else slice(1, 2)  # it has one person
    clips, logits, gradient = (expected[key][rows] for key in ("x", f"{prefix}logits", f"{prefix}grad"))

    model, size = classifiers.load(path, name, skeleton, logits.shape[1])
    model = classifiers.with_official_inputs(model, name, 60) if prefix == "long_" else model

    assert (recognise(path, read_weights(path)), size) == (name, "custom" if file == "hagrid" else "full")
    for fold in (False, True)[: 1 + (name != "sttformer")]:
        found = freeze(model, fold=fold)(points := clips.clone().requires_grad_())
        (slope,) = torch.autograd.grad(found, points, expected["cotangent"][rows].float())
        present = clips.any((2, 3, 4))
        assert (found - logits).abs().max() < 1e-4
        assert (slope - gradient)[present].norm() < 1e-2 * gradient[present].norm()


@pytest.mark.parametrize(("name", "count"), [("stgcnpp", 1_403_144), ("aagcn", 3_781_668), ("sttformer", 6_233_588)])
def test_full_sizes_have_the_official_parameters_and_graphs(golden, name, count):
    theirs = replace(NTU, parents=[{21: 7, 23: 11}.get(joint, parent) for joint, parent in enumerate(NTU.parents)])
    model = classifiers.create(name, theirs, 60)
    assert sum(weight.numel() for weight in model.parameters()) == count
    if name != "sttformer":
        assert_close(model.gcn[3].gcn.A.detach(), golden(name)["graph.A"].float())


@pytest.mark.parametrize(
    ("name", "published"),
    [("stgcnpp", (80, 128, 5e-4)), ("aagcn", (80, 128, 5e-4)), ("sttformer", (90, 64, 4e-4))],
)
def test_official_recipes_have_the_published_constants(name, published):
    settings = TrainingSettings(**training_recipe(name, "official"))
    assert (settings.optimizer, settings.lr) == ("sgd", 0.1)
    assert (settings.epochs, settings.batch_size, settings.weight_decay) == published


def test_a_narrow_ctrgcn_of_pyskl_gets_its_missing_relations_as_zeros(shared, tmp_path):
    """At the width 32 their relations are 4 wide, and the official ones 8."""
    layout = json.loads(shared("golden/pyskl-ctrgcn.json").read_text())
    sizes = {64: 32, 16: 8, 256: 32}
    weights = {
        key: torch.rand([4 if n == 8 and ".net.1." in key else sizes.get(n, n) for n in entry["shape"]])
        for key, entry in layout.items()
        if ".net." not in key or key.startswith(("backbone.net.0.", "backbone.net.1."))
    }
    torch.save(weights, tmp_path / "w")
    unit = classifiers.load(tmp_path / "w", "ctrgcn", NTU, 60)[0].l2.gcn1.convs[0]
    assert_close(unit.conv1.weight[:4], weights["backbone.net.1.gcn1.convs.0.conv2.weight"])
    assert not unit.conv4.weight[:, 4:].any()


@pytest.mark.parametrize("toolkit", ["pyskl", "mmaction2"])
def test_the_test_views_are_the_toolkits_own(golden, toolkit):
    expected = golden("stgcnpp")
    for length in (7, 60, 150, 260):
        np.testing.assert_array_equal(uniform_views(length, 100, toolkit), expected[f"frames.{toolkit}.{length}"])


def test_the_demo_takes_the_latest_frames_and_vanilla_pads():
    assert frame_table("latest", 6, 4, 1)[[2, 5], 0].tolist() == [[0, 1, 2, 0], [2, 3, 4, 5]]
    assert frame_table("padded", 6, 4, 1)[[2, 5], 0].tolist() == [[0, 1, 2, -1], [0, 1, 2, 3]]


def steps(coordinates, frames, **more):
    return {"coordinates": coordinates, "sampling": "padded", "frames": frames, "views": 1, "persons": 2} | more


def test_ntu_is_normalised_as_the_toolkits_do_however_the_store_placed_it(golden):
    expected = golden("stgcnpp")
    raw, origin, rotation = expected["raw"][None].float(), torch.randn(1, 3), torch.linalg.qr(torch.randn(1, 3, 3))[0]
    stored = (raw - origin) @ rotation[0].T * raw.any((3, 4))[..., None, None]
    whole = raw.any(4)[0].flip(0)[:, raw.any((3, 4))[0, 1]]  # a store has no joint that is lost

    with using_metadata({"origins": origin, "rotations": rotation}):
        (found,) = Preprocessing(steps("camera", 6, scores=False), NTU, 8)(stored, ["joint"])

    assert_close(found[0][whole], expected["normalised"][whole].float(), atol=1e-5, rtol=0)
    assert not found[0][~whole.any(2)].any()


@pytest.mark.parametrize(
    ("stream", "masked", "key"),
    [
        ("joint", False, "normalised.mmaction2"),
        ("joint", True, "normalised.pyskl"),
        ("bone", True, "bone"),
        ("joint-motion", True, "motion"),
    ],
)
def test_keypoints_are_normalised_as_the_toolkits_do(golden, stream, masked, key):
    expected = golden("stgcnpp-coco")
    raw, origin = expected["raw"][None].float(), torch.tensor([[800.0, -400]])
    stored = (raw[..., :2] * torch.tensor([1, -1]) - origin) * raw.any((3, 4))[..., None, None]
    given = steps("centred", 4, scores=True, picture=[1920, 1080], axes=[[1, 0], [0, -1]], masked=masked)

    with using_metadata({"origins": origin, "scores": raw[..., 2]}):
        (found,) = Preprocessing(given, COCO_17, 4)(stored, [stream])

    assert_close(found[0], expected[key].float())


def test_an_mmengine_file_is_read_without_running_its_logs_or_its_configuration(tmp_path):
    network, weights = checkpoint(NTU, 4, head="fc")
    text = f"open({str(tmp_path / 'sprung')!r}, 'w')\nstep = dict(feats=[\n    'bm',\n])\nother = dict(clip_len=48)"
    for logs in (None, Attribute(torch.Size, "missing")):  # on which the real `getattr` would fail
        save_as_mmengine(path := tmp_path / "epoch_16.pth", weights, text, logs)
        found, clips = Checkpoint.of(path, "stgcnpp", read_weights(path)), torch.randn(2, 2, 9, 25, 3)

        assert_close(classifiers.load(path, "stgcnpp", NTU, 4)[0](clips), network(clips))
        assert (found.stated_stream, found.origin["toolkit"], found.origin["frames"]) == (
            "bone-motion",
            "mmaction2",
            48,
        )
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize("stream", ["joint", "bone", "joint-motion", "bone-motion"])
def test_the_statistics_of_a_bare_file_show_its_stream(tmp_path, stream):
    clips = open_data("synthetic").limit(104).batch(range(104)).inputs
    (inputs,) = Preprocessing(steps("upright", 60, scores=False), NTU, 60)(clips, [stream])
    weights = checkpoint(NTU, 4)[1]
    variance, mean = torch.var_mean(inputs.reshape(-1, 75), 0)
    weights |= {"backbone.data_bn.running_mean": mean, "backbone.data_bn.running_var": variance}
    torch.save(weights, tmp_path / "w")
    assert Checkpoint.of(tmp_path / "w", "stgcnpp", weights).likely_stream == stream


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["l1.gcn1.PA", "l1.gcn1.conv_a.0.weight"], "2s-AGCN of its authors"),
        (["backbone.st_gcn_networks.0.gcn.conv.weight"], "MMAction2 0.x"),
        (["backbone.gcn.0.gcn.beta", "backbone.gcn.0.tcn.transform.0.weight"], "DG-STGCN"),
        (["backbone.conv1.conv.weight", "cls_head.fc_cls.weight"], "PoseC3D"),
        (["backbone.gcn.0.tcn.transform.0.weight", "cls_head.fc.weight"], "not the usual stgcnpp"),
        (["encoder.weight"], "do not fit"),
    ],
)
def test_a_network_that_is_not_built_in_is_named_with_the_way_in(tmp_path, keys, message):
    torch.save(dict.fromkeys(keys, torch.ones(1, 1, 1, 1, 1)), tmp_path / "w")
    with pytest.raises(DataError, match=f"{message}.*--classifier FILE.py:NAME"):
        classifiers.load(tmp_path / "w", "stgcnpp", NTU, 60, size="tiny")


def test_a_leftover_key_another_skeleton_and_another_backbone_are_refused(tmp_path):
    torch.save(checkpoint(NTU, 4)[1] | {"backbone.gcn.0.gcn.PA": torch.ones(3, 25, 25)}, tmp_path / "both")
    torch.save(checkpoint(NTU, 4)[1] | {"backbone.gcn.0.tcn.add_coeff": torch.ones(25)}, tmp_path / "more")
    torch.save(checkpoint(NTU, 4)[1], tmp_path / "w")
    for file, name, skeleton, message in (
        ("more", "stgcnpp", NTU, "add_coeff' is unexpected"),
        ("both", "stgcn", NTU, "not the usual stgcn"),
        ("w", "stgcnpp", COCO_17, r"takes 25 joints \(NTU's\), but the data's skeleton, coco-17, has 17"),
        ("w", "ctrgcn", NTU, "for stgcnpp, not ctrgcn"),
    ):
        with pytest.raises(DataError, match=message):
            classifiers.load(tmp_path / file, name, skeleton, 4)
