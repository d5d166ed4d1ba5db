import json
import os
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from helpers.commands import call, document
from PIL import Image

from skelbbc import runs
from skelbbc.attacks import ResultFolder
from skelbbc.datasets import open_data

CHEAP_BBC = ["--heads", "2", "--set", "negative_steps=1", "--set", "adversary_steps=2", "--set", "sghmc_steps=3"]
QUICK = ["--size", "tiny", "--epochs", "40", "--iterations", "6", "--batch-size", "8", "--device", "cpu", *CHEAP_BBC]


def files(folder):
    return {path.relative_to(folder) for path in Path(folder).rglob("*")}


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def trained(tmp_path_factory, clip_folder):
    path = tmp_path_factory.mktemp("trained") / "run"
    call("train", "--classifier", "stgcn", "--data", clip_folder, *QUICK, "--run", path)
    return path


@pytest.fixture
def run(trained):
    return shutil.copytree(trained, Path("runs/first"))


@pytest.mark.slow
def test_attack_and_render_take_the_newest_run_and_agree_with_the_stored_results(run, clip_folder):
    table = call("attack", "smart", "--set", "rate=0.5", "--set", "max_step=0.2")
    again = call("attack", "smart", "--set", "rate=0.5", "--set", "max_step=0.2", "--json")
    (picture,) = document("render")["pictures"]

    models = json.loads(again.stdout)["models"]
    assert list(models) == ["victim", "bbc"]
    assert f"Run: {run}" in table.stderr
    assert "reusing 12 of 12" in again.stderr
    for name, row in models.items():
        result, model = ResultFolder(Path(row["results"])).read(), runs.load_model(run, name)
        store = open_data(clip_folder)
        clean = store.batch([list(store.ids).index(clip) for clip in result.ids])
        before, after = (model(clips).argmax(1) == clean.labels for clips in (clean.inputs, result.adversarial))
        shift = (result.adversarial - clean.inputs).norm(dim=-1).mean((1, 2, 3))[before & ~after].quantile(0.5)
        assert row["count"] == 12
        assert row["clean_accuracy"] == pytest.approx(before.float().mean())
        assert row["robust_accuracy"] == pytest.approx((before & after).float().mean())
        assert row["robust_accuracy"] < 0.5 < row["clean_accuracy"]
        assert f"{1000 * shift:.2f} mm" in next(line for line in table.stdout.splitlines() if line.startswith(name))
    assert picture["model"] == "bbc"
    assert Path(picture["file"]).is_relative_to(run)
    with Image.open(picture["file"]) as gif:
        assert gif.n_frames > 10


@pytest.mark.slow
def test_results_are_reused_only_for_the_same_attack(run):
    variants = (
        [],
        ["--loss", "ce"],
        ["--recipe", "authors"],
        ["--eps", "1mm"],
        ["--seed", 1],
        ["--limit", 3],
        ["--on", "val"],
    )
    variants += ["--top", 2], ["--target", "wave"], ["--target", "0"], ["--mode", "specified"]
    found = [document("attack", "smart", "--model", "victim", "--steps", 2, *more) for more in variants]

    assert len({each["models"]["victim"]["results"] for each in found}) == len(variants)
    published = found[2]["attack"]["settings"]
    assert (published["loss"], published["rate"], published["max_step"]) == ("ce", 0.01, 0.005)
    assert found[8]["attack"]["settings"]["target"] == 2


def test_weights_skip_training_and_defend_adds_to_the_run(run, clip_folder):
    weights = run / "victim/weights.safetensors"
    made = document("train", "--data", clip_folder, "--weights", weights, "--defense", "none")
    added = document("defend", "bbc", "--recipe", "authors", "--name", "authors", "--iterations", 2, *CHEAP_BBC)

    assert list(made["models"]) == ["victim"]
    assert (added["run"], list(added["models"])) == (made["run"], ["victim", "authors"])
    assert (Path(made["run"]) / "victim/weights.safetensors").read_bytes() == weights.read_bytes()
    assert runs.load_model(made["run"], "authors").settings.ensemble == "logits"
    assert [(each["run"], each["status"]) for each in document("runs")["runs"]] == [
        (str(run), "done"),
        (made["run"], "done"),
    ]
    assert made["run"] in call("runs").stdout


def test_weights_that_score_near_chance_get_a_warning(run, clip_folder):
    weights = runs.load_model(run).state_dict()
    weights["fcn.bias"][-1] = 1e4
    torch.save(weights, "other.pt")
    assert "near chance" in call("train", "--data", clip_folder, "--weights", "other.pt", "--defense", "none").stderr


def test_a_run_follows_its_data_but_refuses_other_data(clip_folder, write_mat):
    shutil.copytree(clip_folder, "here")
    call("train", "--data", "here", "--size", "tiny", "--epochs", 1, "--defense", "none")
    open_data("here").path.unlink()
    Path("here").rename("there")

    assert "--data" in call("attack", "smart", "--steps", 1, status=1).stderr
    (run,) = Path("runs").iterdir()
    shutil.rmtree(run / "victim")
    assert "victim" in document("train", "--run", run, "--data", "there")["models"]
    call("attack", "smart", "--steps", 1, "--data", "there")
    write_mat(Path("there"), frames=30)
    assert "not the clips" in call("attack", "smart", "--data", "there", status=1).stderr


@pytest.mark.parametrize(
    ("command", "status", "message"),
    [
        ("train --data no/folder", 1, "no/folder: there is no such file or folder"),
        ("train --data empty", 1, "empty: found no clips"),
        ("train --data cut", 1, "a2_s1_t1_skeleton.mat: cannot read"),
        ("train --data nan", 1, "a2_s1_t1_skeleton.mat: nobody is in this clip"),
        ("train --data runs/first/victim/weights.safetensors", 1, "cannot read this as a skelbbc store"),
        ("train --data sinthetic", 2, "Did you mean 'synthetic'?"),
        ("train --data CLIPS --classifier st-gcn", 2, "Did you mean 'stgcn'?"),
        ("train --data CLIPS --size smal", 2, "Did you mean 'small'?"),
        ("train --data CLIPS --defense bcc", 2, "Did you mean 'bbc'?"),
        ("train --data CLIPS --set head_s=3", 2, "Did you mean 'heads'?"),
        ("train --data CLIPS --defense none --iterations 3", 2, "iterations is a setting of BBC"),
        ("train --data CLIPS --set lr=nan", 2, "lr must be above 0"),
        ("train --data CLIPS --set lr=1e30 --set optimizer=sgd", 1, "diverged"),
        ("train --data CLIPS --device cuda:99", 2, "no device"),
        ("train --data CLIPS --weights gone.pt", 1, "gone.pt: there is no such file"),
        ("train --data CLIPS --weights runs/first/bbc/weights.safetensors", 1, "keys of no built-in backbone"),
        ("train --data CLIPS --weights runs/first/victim/weights.safetensors --size full", 1, "do not fit the full"),
        ("train --data CLIPS --run runs/first", 2, "other settings"),
        ("train --data CLIPS --run cut", 1, "neither a run nor an empty folder"),
        ("train", 2, "--data"),
        ("trian", 2, "Did you mean 'train'?"),
        ("defend bbc --recipe authors", 2, "--name"),
        ("defend bbc --name ../outside", 2, "cannot be named"),
        ("defend bbc --name victim", 2, "cannot be named"),
        ("attack smrt", 2, "Did you mean 'smart'?"),
        ("attack smart --run empty", 1, "empty: this is not a run"),
        ("attack smart --model bcc", 2, "Did you mean 'bbc'?"),
        ("attack smart --eps 10", 2, "such as 10mm"),
        ("attack smart --target wav", 2, "Did you mean 'wave'?"),
        ("attack smart --target 27", 2, "from 0 to 26"),
        ("render", 1, "no finished attack here yet"),
    ],
)
def test_bad_input_gets_one_message_and_leaves_nothing(
    run, clip_folder, write_mat, data_home, command, status, message
):
    Path("empty").mkdir()
    for name in ("cut", "nan"):
        write_mat(Path(name))
    os.truncate(write_mat(Path("cut"), action=2), 500)
    write_mat(Path("nan"), action=2, edit=lambda joints: joints * float("nan"))
    before = files("."), files(data_home)

    result = call(*(clip_folder if word == "CLIPS" else word for word in command.split()), status=status)

    (error,) = (line for line in result.stderr.splitlines() if line.startswith("Error: "))
    assert message in error
    assert not result.stdout
    assert (files("."), files(data_home)) == before


@pytest.mark.parametrize(
    "name", ["run.json", "victim/model.json", "victim/weights.safetensors", "bbc/weights.safetensors"]
)
def test_a_damaged_file_of_a_run_is_named(run, name):
    os.truncate(run / name, 100)
    assert f"Error: {run / name}: " in call("attack", "smart", "--run", run, "--steps", 1, status=1).stderr


def interrupt(arguments, when, stop):
    """Run a command in a process of its own, and signal it once a file matching `when` exists."""
    environment = os.environ | {"SKELBBC_CHECKPOINT_SECONDS": "0", "OMP_NUM_THREADS": str(torch.get_num_threads())}
    command = [sys.executable, "-m", "skelbbc", *map(str, arguments)]
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as process:
        while not list(Path().glob(when)):
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.002)
        process.send_signal(stop)
        assert "Traceback" not in process.communicate(timeout=120)[1]
    assert process.returncode == (-stop if stop == signal.SIGKILL else 130)


@pytest.mark.slow
@pytest.mark.skipif(os.name == "nt", reason="needs POSIX signals")
@pytest.mark.parametrize("stops", [("SIGKILL", "SIGINT"), ("SIGTERM", "SIGKILL")])
def test_train_resumes_to_the_same_weights(trained, clip_folder, stops):
    arguments = ["train", "--data", clip_folder, *QUICK]
    for model, stop in zip(("victim", "bbc"), stops, strict=True):
        interrupt(arguments, f"runs/*/{model}/checkpoint.pt", getattr(signal, stop))
        (listed,) = document("runs")["runs"]
        assert listed["status"] == "unfinished"

    assert "Fitting BBC: resuming" in call("train", "--run", listed["run"], "--device", "cpu").stderr

    for name in ("victim/weights.safetensors", "bbc/weights.safetensors"):
        assert Path(listed["run"], name).read_bytes() == (trained / name).read_bytes()
    assert files(listed["run"]) == files(trained)


@pytest.mark.slow
@pytest.mark.skipif(os.name == "nt", reason="needs POSIX signals")
def test_attack_resumes_after_a_kill_with_the_same_results(run, trained):
    arguments = ["attack", "smart", "--model", "victim", "--steps", 60, "--batch-size", 3, "--device", "cpu"]
    interrupt(arguments, "runs/*/victim/attacks/*/shard-*.h5", signal.SIGKILL)
    assert "no finished attack" in call("render", status=1).stderr

    resumed, whole = (
        document(*arguments, "--run", path)["models"]["victim"] for path in (run, shutil.copytree(trained, "other"))
    )

    first, second = (ResultFolder(Path(each.pop("results"))).read() for each in (resumed, whole))
    assert resumed == whole
    assert torch.equal(first.adversarial, second.adversarial)


@pytest.mark.slow
def test_the_demo_does_the_whole_job_and_calls_its_data_synthetic(monkeypatch):
    monkeypatch.setattr(runs.demonstration, "SETTINGS", {"epochs": 2, "iterations": 1, "heads": 1})
    monkeypatch.setattr(runs.demonstration, "PURIFIER", {"epochs": 1, "width": 8})
    monkeypatch.setattr(runs.demonstration, "CERTIFIED_GUARD", {"epochs": 1, "width": 8})
    monkeypatch.setattr(runs.demonstration, "CLIPS", 8)
    monkeypatch.setattr(runs.demonstration, "SMART", {"steps": 50})
    monkeypatch.setattr(runs.demonstration, "SUITE", replace(runs.demonstration.SUITE, steps=2, short=1, queries=2))

    printed = call("demo").stdout
    assert "synthetic motion" in printed and all(f"\n{name} " in printed for name in ("victim", "bbc", "purifier"))
    assert printed.count("\ncertified-guard ") == 3 and "Certified" in printed
    assert len(list(Path().glob("runs/*/report.html"))) == 1
    assert len(list(Path().glob("runs/*/renders/*.gif"))) == 1


@pytest.mark.cuda
def test_the_whole_job_on_a_gpu(clip_folder):
    made = call("train", "--data", clip_folder, "--epochs", 30, "--iterations", 2)
    models = document("attack", "smart", "--set", "rate=0.5", "--set", "max_step=0.2")["models"]

    assert "size full, on cuda" in made.stderr
    assert all(model["robust_accuracy"] < model["clean_accuracy"] for model in models.values())
