"""A stream, and the events of a long recording, on synthetic pixels with a detector whose rule is known."""

import json
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from helpers.commands import call
from helpers.fall_detector import recording
from helpers.motion_files import write

import skelbbc
from skelbbc.cli.main import main
from skelbbc.datasets import DataOptions
from skelbbc.runs import Run
from skelbbc.runs.deployment.events import events_of

pytestmark = pytest.mark.slow

SOURCE = """
from torch import nn

class Lying(nn.Module):
    "A fall is a first person who, in some frame, is wider than tall."
    def forward(self, clips):
        sides = clips[:, 0].amax(2) - clips[:, 0].amin(2)
        lead = (sides[..., 0] - sides[..., 1]).where(sides[..., 0] > 0, -1e3).amax(1, keepdim=True) / 100
        return lead * lead.new_tensor([1, -1])
"""
WINDOW, STRIDE, PIXELS = 15, 5, (1280, 720, 1)


def night(seed):
    """(75 frames, 33, 3) at 10 a second. The last 15 are a fall."""
    return recording(seed)[::3] * PIXELS


def walking(frames, start, end, seed=0, lying=False):
    poses = np.resize(night(seed)[70:] if lying else night(seed)[:60], (frames, 33, 3))
    poses[..., 0] += (np.linspace(start, end, frames) - poses[..., 0].mean(1))[:, None]
    return poses


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder, manifest = tmp_path_factory.mktemp("stream"), "file,label,subject,start,end\n"
    for n in range(8):
        manifest += f"room{n}.npy,ok,p{n},0,60\nroom{n}.npy,fall,p{n},60,75\n"
        write(folder / "poses/manifest.csv", manifest)
        np.save(folder / f"poses/room{n}.npy", [night(n), walking(75, 1100, 1100, n) * (n % 2)])
    data = "--data", folder / "poses", "--fps", 10, "--window", WINDOW, "--stride", STRIDE, "--frames", 15
    victim = "--classifier", f"{write(folder / 'lying.py', SOURCE)}:Lying", "--pretrained", "--defense", "none"
    call("train", *data, "--skeleton", "mediapipe-33", *victim, "--run", folder / "run")
    settings = "--set", "width=16", "--set", "eps=2px", "--set", "tau=0.5", "--epochs", 30
    call("defend", "certified-guard", *settings, "--run", folder / "run", "--allow-code")
    return Run(folder / "run", allow_code=True)


def pushed(run, frames, model="victim", **options):
    predictor = skelbbc.Predictor(run, model, data_options=DataOptions(**options))
    return [result for frame in frames if (result := predictor.push(frame))]


def predicted(run, path, keypoints, model="victim"):
    np.save(path, keypoints)
    return skelbbc.runs.predict(path, run=run, models=(model,))["predictions"][0]


def piped(run, text, *flags):
    arguments = "predict", "-", "--run", str(run.path), "--allow-code", "--model", "victim", *flags
    return CliRunner().invoke(main, arguments, input=text, catch_exceptions=False)


@pytest.mark.parametrize("model", ["victim", "certified-guard"])
def test_each_result_is_that_of_a_file_with_just_its_frames(run, tmp_path, model):
    frames = night(9)[35:]
    frames[np.random.default_rng(0).random((40, 33)) < 0.1] = frames[7] = np.nan

    results = pushed(run, frames, model)

    assert [(each["start"], each["end_s"]) for each in results] == [(n, (n + 15) / 10) for n in range(0, 26, 5)]
    assert (results[0]["label"], results[0]["seen"], results[-1]["label"]) == ("ok", 14, "fall")
    for result in results:
        expected = predicted(run, tmp_path / "window.npy", frames[result["start"] : result["end"]], model)
        for key in ("label", "confidence", "rejected", "certified", "radius"):
            assert result.get(key) == pytest.approx(expected.get(key), abs=1e-6)
    assert any(each.get("certified") for each in results) == (model == "certified-guard")


def test_people_are_followed_as_they_cross_whatever_their_order_in_the_list(run):
    lying, upright = walking(60, 300, 900, lying=True), walking(60, 900, 300, seed=1)
    both, random = np.stack([lying, upright], 1), np.random.default_rng(0)
    shuffled = [both[0], *map(random.permutation, both[1:])]
    from_the_left = [frame[np.argsort(frame[..., 0].mean(1))] for frame in both]

    alone = [each["confidence"] for each in pushed(run, lying)]

    for frames in (both, shuffled, from_the_left):
        results = pushed(run, frames)
        assert {each["label"] for each in results} == {"fall"}
        assert [each["confidence"] for each in results] == pytest.approx(alone, abs=1e-5)
    assert {each["label"] for each in pushed(run, shuffled, window=15)} == {"fall"}  # windows that do not overlap
    assert {each["label"] for each in pushed(run, both[:, ::-1])} == {"ok"}


def test_a_newcomer_comes_second_even_if_listed_first_and_moves_up_when_alone(run):
    first, second = walking(40, 200, 300, lying=True), walking(40, 900, 1000)
    frames = [*first[:20], *zip(second[:20], first[20:], strict=True), *second[20:], *[[], None, [None]] * 5]

    results = pushed(run, frames)

    assert [each["label"] for each in results] == ["fall"] * 8 + ["ok"] * 4 + [None]
    assert [results[-1][key] for key in ("confidence", "seen", "event", "warning")] == [None, 0, None, None]


def test_it_says_when_somebody_is_left_out_or_has_no_human_size(run):
    crowd = np.stack([walking(15, x, x) for x in (100, 600, 1100)], 1)

    (crowded,), (tiny,) = pushed(run, crowd), pushed(run, night(0)[:15] / PIXELS)

    assert crowded["label"] == "ok" and "left out" in crowded["warning"]
    assert tiny["label"] is None and "--image-size" in tiny["warning"]
    assert pushed(run, night(0)[:15] / PIXELS, image_size="1280x720")[0]["label"] == "ok"


def test_a_reused_buffer_is_copied_and_memory_stays_flat(run):
    predictor, frames, buffer = skelbbc.Predictor(run, "victim"), night(9), np.empty((33, 3))

    def play():
        found = []
        for frame in frames:
            buffer[:] = frame
            found += filter(None, [predictor.push(buffer)])
        return [each["confidence"] for each in found]

    assert play() == [each["confidence"] for each in pushed(run, torch.tensor(frames))]
    tracemalloc.start()
    used = [play() and tracemalloc.get_traced_memory()[0] for _ in range(5)]
    tracemalloc.stop()
    assert used[-1] - used[0] < frames.nbytes


GARBLED = [b"[[1, 2", b"\xff\xfe\x00", b'{"a": 1}', b"7", b'"text"', b"[[1, 2, 1]]", b"[" * 10**5, b"true"]
GARBLED += [json.dumps(each).encode() for each in ([["1", "2"]] * 33, [[1]] * 33, [[1, 2]] * 32 + [[1, 2, 3]])]
GARBLED += [json.dumps(each).encode() for each in ([[10**400, 1]] * 33, [[[1, 2]] * 33] * 17, [[1] * 5] * 33)]


def test_garbled_lines_are_reported_and_skipped(run):
    frames = night(9)[48:]
    frames[::2, 3] = np.nan
    listed = [[None if np.isnan(joint[0]) else joint for joint in frame] for frame in frames.tolist()]
    lines = [json.dumps([None, frame] if n == 4 else frame).encode() for n, frame in enumerate(listed)]

    result = piped(run, b"\xef\xbb\xbf" + b"\r\n".join([*lines[:3], b"", *GARBLED, b" \t", *lines[3:]]))

    assert result.exit_code == 0
    assert list(map(json.loads, result.stdout.splitlines())) == pushed(run, frames)
    reported = [int(line.split()[2]) for line in result.stderr.splitlines() if line.startswith("Skipped line")]
    assert reported == list(range(5, 5 + len(GARBLED))) and "its last 2 frames are in no window" in result.stderr


def test_a_stream_that_gives_no_result_says_why(run):
    wrong, short = piped(run, json.dumps([[1, 2]] * 17)), piped(run, json.dumps(night(0)[0].tolist()))

    assert wrong.exit_code == 1 and "(17, 2). It should list 33 joints" in wrong.stderr
    assert not short.stdout and "before the first window was full" in short.stderr
    assert "one --model" in piped(run, "", "--model", "certified-guard").stderr
    assert "--order does not apply to a stream" in piped(run, "", "--order", "TVC").stderr


def test_each_result_comes_before_the_next_frame_and_a_closed_pipe_ends_it_quietly(run):
    command = sys.executable, "-m", "skelbbc", "predict", "-", "--run", run.path, "--allow-code"
    lines = [json.dumps(frame).encode() + b"\n" for frame in night(9).tolist()]
    with subprocess.Popen(command, **dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)) as process:
        process.stdin.write(b"".join(lines[:WINDOW]))
        process.stdin.flush()
        first = json.loads(process.stdout.readline())
        process.stdout.close()
        _, said = process.communicate(b"".join(lines[WINDOW : WINDOW + STRIDE]), timeout=120)

    assert (first["end"], first["label"], first["certified"]) == (WINDOW, "ok", True)
    assert b"`certified` is at" in said and b"Error" not in said


def test_each_short_fall_in_a_long_recording_is_one_event(run, tmp_path):
    frames = walking(600, 500, 700)
    for lying in (slice(200, 205), slice(225, 230), slice(400, 401)):  # two windows miss the first, in its middle
        frames[lying] = walking(600, 500, 700, lying=True)[lying]
    frames[500:530] = np.nan

    found, streamed = predicted(run, tmp_path / "night.npy", frames), pushed(run, frames)
    printed = call("predict", tmp_path / "night.npy", "--run", run.path, "--allow-code", "--model", "victim").stdout

    falls = [event for event in found["events"] if event["label"] == "fall"]
    assert found["label"] == "ok"
    assert [(each["start_s"], each["end_s"], each["windows"]) for each in falls] == [(19, 24, 6), (39, 41.5, 3)]
    assert falls[1]["confidence"] == max(each["confidence"] for each in found["timeline"][78:81])
    assert {each["event"]["start_s"] for each in streamed if each["label"] == "fall"} == {19, 39}
    rows = [line.split()[:2] for line in printed.splitlines()[4:]]
    assert [row for row in rows if row[0] != "ok"] == [["fall", "19.00"], ["fall", "39.00"], ["(nobody)", "50.00"]]


def test_an_event_has_the_proof_of_its_best_window_and_is_rejected_only_if_all_are():
    def window(n, label, rejected=False, radius=0):
        span = {"start": n, "end": n + 1, "start_s": n, "end_s": n + 1}
        proved = {"certified": radius > 1, "radius": radius, "radius_text": str(radius)}
        return {**span, "label": label, "confidence": label and 0.9, "rejected": rejected, **proved}

    rows = [window(0, "a", True), window(1, "b", True), window(2, "a", radius=2), window(3, "a", True, 1)]
    events = events_of([*rows, window(4, None), window(5, None), window(6, "a")], longest_break=1)

    told = [[each[key] for key in ("label", "start", "end", "rejected", "certified", "radius")] for each in events]
    assert told == [["a", 0, 4, False, True, 2], ["b", 1, 2, True, False, 0], ["a", 6, 7, False, False, 0]]
