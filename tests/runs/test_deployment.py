"""From a user's own detector to a file that their service calls, on synthetic recordings in MediaPipe's CSV layout."""

import csv
import json
import runpy
import shlex
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers.commands import call, document
from helpers.fall_detector import recording
from helpers.motion_files import write
from torch.testing import assert_close

from skelbbc.motion import SKELETONS

SOURCE = """
import torch
from torch import nn

class Detector(nn.Module):
    "Takes (windows, 15, 33 × (x, y, visibility)), and gives the logits of 'no fall' and 'fall'."
    def __init__(self):
        super().__init__()
        self.hidden, self.out = nn.Linear(99, 8), nn.Linear(8, 2)

    def forward(self, windows):
        return self.out(self.hidden(4 * windows - 2).tanh().mean(1))

class Branching(Detector):
    def forward(self, windows):
        return super().forward(windows if windows.mean() > 0 else -windows)

def as_function(windows):
    return (windows[:, -1, 1] > 0.6).astype(int)
"""
DATA = "--data", "poses", "--image-size", "1280x720", "--window", 15, "--fps", 10
VICTIM = "--layout", "NT(VC)", "--classes", "no fall,fall", "--defense", "none"
OWN = *VICTIM, "--coordinates", "source"
GUARD = "defend", "guard", "--epochs", 10, "--set", "width=8"
EVALUATE = "evaluate", "--suite", "quick", "--eps", "4px", "--limit", 2, "--allow-code"
CLOSE = {"atol": 1e-4, "rtol": 0}


def night(seed):
    """(75 frames, 33, 3) at 10 a second. The last 15 are a fall."""
    return recording(seed)[::3]


def write_table(path, points):
    channels = ("x", "y", "visibility")
    header = [f"{joint.upper()}_{channel}" for joint in SKELETONS["mediapipe-33"].joints for channel in channels]
    with write(Path(path), "").open("w", newline="") as file:
        csv.writer(file).writerows([["frame", *header], *([n, *pose.ravel()] for n, pose in enumerate(points))])
    return path


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A folder with the recordings, the detector's code and its weights; and the detector."""
    folder, manifest = tmp_path_factory.mktemp("deployment"), "file,label,subject,start,end\n"
    for n in range(8):
        write_table(folder / f"poses/room{n}.csv", night(n))
        manifest += f"room{n}.csv,no fall,p{n},0,60\nroom{n}.csv,fall,p{n},60,75\n"
    write(folder / "poses/manifest.csv", manifest)
    torch.manual_seed(0)
    detector = runpy.run_path(write(folder / "detector.py", SOURCE))["Detector"]()
    inputs = torch.tensor(np.array([night(n) for n in range(20, 28)])).float().view(-1, 15, 99)
    optimizer = torch.optim.Adam(detector.parameters(), 0.02)
    for _ in range(40):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(detector(inputs), (torch.arange(40) % 5 == 4).long()).backward()
        optimizer.step()
    torch.save(detector.state_dict(), folder / "detector.pt")
    return folder, detector.eval()


@pytest.fixture
def detector(trained, monkeypatch):
    monkeypatch.chdir(trained[0])
    return trained[1]


def windows(lost=0.0):
    """(5, 1, 15, 33, 3) of a new night, with this fraction of the joints lost."""
    points = night(8).reshape(5, 1, 15, 33, 3).astype(np.float32)
    points[np.random.default_rng(0).random(points.shape[:4]) < lost] = np.nan
    return points


def predicted(keypoints, *flags):
    """(windows, 2): what `predict` gives a file of each window for 'no fall' and 'fall'."""
    files = [write_table(f"window{n}x.csv", each[0].astype(np.float64)) for n, each in enumerate(keypoints)]
    found = document("predict", *files, "--allow-code", *flags)["predictions"]
    ranked = [{each["label"]: each["confidence"] for each in row["top"]} for row in found]
    return torch.tensor([[row["no fall"], row["fall"]] for row in ranked]), [row["rejected"] for row in found]


def run_onnx(path, inputs):
    session = pytest.importorskip("onnxruntime").InferenceSession(path)
    return torch.from_numpy(session.run(None, {session.get_inputs()[0].name: inputs})[0])


@pytest.mark.slow
def test_a_detector_goes_from_its_weights_to_a_file_that_takes_raw_keypoints(detector):
    pytest.importorskip("onnxruntime")
    call("train", *DATA, "--classifier", "detector.py:Detector", "--weights", "detector.pt", *OWN)
    alone = document(*EVALUATE)["recommendation"]
    advised = shlex.split(alone["next"][0])[1:]
    assert "will refuse" not in call(*advised, "--epochs", 30, "--set", "width=16").stderr
    report = call(*EVALUATE).stdout
    printed = call("export", "--input", "raw", "--out", "service.onnx", "--allow-code").stdout

    # The service runs the very lines that were printed. Its last two windows have nobody, and the wrong units.
    keypoints = windows(lost=0.1)
    service = {"keypoints": np.concatenate([keypoints, np.full_like(keypoints[:1], np.nan), 1280 * keypoints[:1]])}
    exec("\n".join(line.strip() for line in printed.partition("To call it:")[2].splitlines()), service)
    logits, about, (expected, rejected) = torch.tensor(service["logits"]), service["about"], predicted(keypoints)

    assert about["classes"] == ["no fall", "fall", "rejected", "nobody"]
    assert_close(logits[:5, :2].softmax(1), expected, **CLOSE)
    assert expected.argmax(1).tolist() == [0, 0, 0, 0, 1]
    labels = ["rejected" if flag else name for flag, name in zip(rejected, ["no fall"] * 4 + ["fall"], strict=True)]
    assert service["labels"] == [*labels, "nobody", "nobody"]
    assert logits[5:].softmax(1)[:, 1].max() < 1e-9
    stated = {"fps": 10, "window": 15, "stride": 15, "units": "image", "channels": ["x", "y", "score"]}
    assert {key: about[key] for key in stated} == stated and 0.5 < about["threshold"] <= 1
    assert about["joints"] == list(SKELETONS["mediapipe-33"].joints)
    assert "The added class 'rejected'" in printed and "no certificate" in printed
    assert run_onnx("service.onnx", keypoints[:, :0]).argmax(1).tolist() == [3] * 5  # an empty list of persons
    with pytest.raises(Exception, match="out of data bounds"):  # the model needs the scores
        run_onnx("service.onnx", keypoints[..., :2])
    assert_close(
        run_onnx("service.onnx", keypoints[:, :, :9])[:, :2].softmax(1), predicted(keypoints[:, :, :9])[0], **CLOSE
    )

    # The recordings have noise of 0.002 of the picture: 2.6 px across and 1.4 px up.
    assert alone["next"][0].startswith("skelbbc defend certified-guard") and 1.4 < alone["jitter"] < 3.5
    written = json.loads(next(Path("runs").glob("*/evaluation.json")).read_text())["recommendation"]
    assert " ".join(report.split()).endswith(written["next"][-1])
    assert written["headline"] in " ".join(report.split())


@pytest.mark.slow
def test_a_guard_takes_the_input_of_a_victim_in_source_coordinates(detector):
    call("train", *DATA, "--classifier", "detector.py:Detector", "--weights", "detector.pt", *OWN)
    call("defend", "purifier", *GUARD[2:], "--allow-code")

    written = document("export", "--allow-code")

    logits = torch.export.load(written["file"]).module()(torch.tensor(windows()).view(5, 15, 99))
    assert written["shape"] == [None, 15, 99]
    assert_close(logits.softmax(1), predicted(windows())[0], **CLOSE)


@pytest.mark.slow
@pytest.mark.parametrize(("batch", "opset"), [("windows", 13), (2, 21)])
def test_an_onnx_victim_is_merged_into_the_export_of_its_guard(detector, batch, opset):
    onnx = pytest.importorskip("onnx")
    victim = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": {opset}]>
        detector (float[{batch}, 15, 99] clips) => (float[{batch}, 2] logits) <int64[2] rows = {{0, -1}}> {{
            flat = Reshape(clips, rows)
            scores = MatMul(flat, weights)
            logits = Softmax(scores)
        }}""")
    weights = np.random.default_rng(0).normal(0, 0.05 if batch == 2 else 1e-3, (15 * 99, 2)).astype(np.float32)
    victim.graph.initializer.append(onnx.numpy_helper.from_array(weights, "weights"))
    onnx.save(victim, "victim.onnx")
    flags = OWN if batch == 2 else (*VICTIM, "--scores", "--frames", 15)
    call("train", *DATA, "--classifier", "victim.onnx", *flags)
    assert "will refuse" not in call(*GUARD).stderr

    written, (expected, _) = document("export"), predicted(windows())
    assert "Give --format onnx" in call("export", "--format", "pt2", status=2).stderr
    Path("victim.onnx").unlink()

    inputs = windows().reshape(5, 15, 99)
    if batch != 2:  # prepared clips, with the scores
        inputs = windows() * np.float32([1280, -720, 1])
        inputs[..., :2] -= inputs[:, :, :1, SKELETONS["mediapipe-33"].center, None, :2].copy()
    assert_close(run_onnx(written["file"], inputs).softmax(1), expected, **CLOSE)
    assert written["shape"] == [None, *inputs.shape[1:]]
    onnx.checker.check_model(written["file"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("victim", "message"),
    [
        (["detector.py:as_function"], "neither an nn.Module nor an ONNX file"),
        (["detector.py:Branching", "--weights", "detector.pt"], "must not branch"),
    ],
)
def test_defend_says_before_it_trains_that_it_could_not_be_exported(detector, victim, message):
    call("train", *DATA, "--classifier", *victim, *OWN)

    said = call(*GUARD, "--allow-code").stderr

    assert said.index("`export` will refuse guard") < said.index(message) < said.index("Training guard")
