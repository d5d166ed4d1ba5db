"""The control flow of benchmarks/gpu.py, with steps that need no GPU."""

import importlib
import json
from pathlib import Path

import pytest
import torch
from filelock import FileLock
from helpers.manual import parse

from skelbbc.datasets import Store

HANGS = """
import filelock, os, signal, time
signal.signal(signal.SIGINT, signal.SIG_IGN)
if not os.fork():
    (lock := filelock.FileLock({lock!r})).acquire()
    print("holding")
time.sleep(100)
"""


@pytest.fixture
def gpu(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    monkeypatch.chdir(tmp_path)
    return importlib.import_module("gpu")


def test_without_a_gpu_it_says_so_and_writes_nothing(gpu, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match="There is no GPU to check"):
        gpu.main([])
    assert not list(Path().iterdir())


@pytest.mark.slow
def test_it_goes_on_after_a_crash_and_a_hang_and_names_the_card(gpu, monkeypatch, tmp_path):
    document = {"models": {"victim": {"clean_accuracy": 0.5, "curve": [1, 2]}}}
    steps = [
        gpu.Step("hangs", 1, ["-c", HANGS.format(lock=str(tmp_path / "lock"))]),
        gpu.Step("crashes", 5, ["-c", "raise SystemExit('CUDA error')"]),
        gpu.Step("looks", 5, ["-c", f"print(open({str(tmp_path / 'gpu.json')!r}).read())"]),
        gpu.Step("works", 5, ["-c", f"print({json.dumps(document)!r})", "--json"]),
    ]
    monkeypatch.setattr(gpu, "steps", lambda device: steps)
    monkeypatch.setattr(gpu, "write_data", lambda *_: None)
    monkeypatch.setattr(gpu, "GRACE", 0.1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "A card")

    with pytest.raises(SystemExit, match="failed or ran out of time: hangs, crashes"):
        gpu.main(["--minutes", "1.5"])

    written = json.loads(Path("gpu.json").read_text())
    hangs, crashes, looks, works = written["steps"]
    assert written["card"] == "A card"
    assert [step["status"] for step in written["steps"]] == ["timed out", "failed", "passed", "passed"]
    assert (hangs["stdout"], crashes["stderr"]) == ("holding\n", "CUDA error\n")
    assert [step["status"] for step in json.loads(looks["stdout"])["steps"]][1:3] == ["failed", "not run"]
    assert works["models"] == {"victim": {"clean_accuracy": 0.5}}
    FileLock("lock").acquire(timeout=10)  # so the child of the step that hung has ended too


def test_a_step_gets_its_share_and_what_earlier_ones_left(gpu, monkeypatch, tmp_path):
    now, allowed = [0.0], []

    def run(step, seconds, folder):
        allowed.append(seconds)
        now[0] += min(seconds, 10 if step.name == "quick" else 1000)
        return gpu.planned(step) | {"seconds": 0}

    monkeypatch.setattr(gpu, "run", run)
    monkeypatch.setattr(gpu.time, "monotonic", lambda: now[0])
    steps = [gpu.Step(name, share, []) for name, share in (("quick", 2), ("slow", 1), ("slow", 1))]

    gpu.run_all(steps, 400, tmp_path, tmp_path / "out.json", {})

    assert (allowed, now) == ([200, 290, 100], [400])


@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_its_commands_parse_and_its_data_has_ntus_shape(gpu, device):
    gpu.write_data(Path("synthetic-ntu.h5"), 104)
    Path("run").mkdir()
    lines = [step.arguments[2:] for step in gpu.steps(device) if step.arguments[1] == "skelbbc"]
    store = Store("synthetic-ntu.h5")

    assert [parse(words).command.name for words in lines] == ["train", "basar", "render", "evaluate", "pgd"]
    assert store.shape == (2, 60, 25, 3)
    assert all(len(store.split(name).labels.unique()) == 13 for name in ("train", "val", "test"))
