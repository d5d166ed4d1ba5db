"""Kills, full disks, damaged files and commands that meet. Nothing finished is lost, and nothing corrupt accepted."""

import errno
import json
import os
import random
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers.commands import call

from skelbbc import datasets, runs
from skelbbc.attacks import ResultFolder
from skelbbc.core.errors import DataError
from skelbbc.datasets import Store
from skelbbc.evaluation import SUITES, Suite

if os.name == "nt" or torch.cuda.is_available():
    pytest.skip("needs to fork, which neither Windows nor CUDA allows", allow_module_level=True)

from helpers.forks import Job, signalled

FIXTURES = Path(__file__).parents[1] / "fixtures/format-1"
KILLS = int(os.environ.get("SKELBBC_TEST_KILLS", 2))  # for each command
BBC = "--heads 2 --iterations 3 --set negative_steps=1 --set adversary_steps=1 --set sghmc_steps=2"
COMMANDS = {
    "prepare": "data prepare made ../raw --frames 8 --units m --up y --skeleton ntu --workers 1",
    "train": f"train --data ../motion.h5 --run new --size tiny --epochs 3 --batch-size 3 {BBC}",
    "attack": "attack pgd --run run --data ../motion.h5 --eps 20mm --steps 2 --batch-size 3",
    "evaluate": "evaluate --run run --data ../motion.h5 --eps 50mm --model victim --suite quick",
}
FINISHED = "home/made.h5", "home/.*/[!.]*-*", "*/*/weights.safetensors", "*/*/attacks/**/shard-*.h5"


def words(name):
    return COMMANDS[name].split()


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Synthetic raw clips for two shards, and a store. Every step saves a checkpoint."""
    root, threads = tmp_path_factory.mktemp("faults"), torch.get_num_threads()
    for number, joints in enumerate(np.random.default_rng(0).random((260, 8, 25, 3))):
        (root / f"raw/{number % 3}").mkdir(parents=True, exist_ok=True)
        np.save(root / f"raw/{number % 3}/{number}.npy", joints)
    shutil.copy(FIXTURES / "motion.h5", root)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SKELBBC_DATA", "home")
        patch.setenv("SKELBBC_CHECKPOINT_SECONDS", "0")
        patch.setitem(SUITES, "quick", Suite("quick", steps=3, short=2, queries=3, eot=1))
        torch.set_num_threads(1)  # a fork has no other threads
        yield root
        torch.set_num_threads(threads)


@pytest.fixture(autouse=True)
def start_again(root, monkeypatch):
    """Work in a folder that holds only the fixtures' run."""

    def start():
        monkeypatch.chdir(root)
        shutil.rmtree("work", ignore_errors=True)
        shutil.copytree(FIXTURES / "run", "work/run")
        monkeypatch.chdir(root / "work")

    start()
    return start


def content(path):
    """Without the times that files note."""
    if path.name == "made.h5":
        store = Store(path)
        return store.fingerprint, store.read(np.arange(len(store))).numpy().tobytes()
    if path.suffix == ".json":
        record = json.loads(path.read_text())
        times = "created", "started", "finished", "seconds", "ratio", "recommendation"  # the last has a call's cost
        return {key: value for key, value in record.items() if key not in times}
    return path.read_bytes() if path.suffix != ".html" else path.read_text().endswith("</html>\n")


def outcome():
    """All that a command has left, but for its locks and for small files that it was writing as it was killed."""
    paths = [path for path in Path().rglob("*") if path.is_file() and path.name != ".lock"]
    return {path: content(path) for path in paths if not (path.suffix == ".partial" and len(path.parts) == 2)}


def finished():
    return {path: path.stat().st_mtime_ns for pattern in FINISHED for path in Path().glob(pattern)}


@pytest.fixture(scope="module")
def known():
    return {}


@pytest.fixture
def undisturbed(known, start_again):
    """What a command leaves if nothing goes wrong. This also imports what its forks will need."""

    def run(name):
        if name not in known:
            call(*words(name))
            known[name] = outcome()
            start_again()
        return known[name]

    return run


def assert_resumes(name, expected):
    """The same command ends as if nothing had happened, and writes no finished store or shard again."""
    before = finished()
    call(*words(name))
    assert outcome() == expected
    after = finished()
    assert [path for path in before if after.get(path) != before[path] and path.suffix == ".h5"] == []


def error_of(job):
    assert job.status == 1, job.output
    assert "Traceback" not in job.output
    (error,) = (line for line in job.output.splitlines() if line.startswith("Error: "))
    return error


@pytest.mark.slow
@pytest.mark.parametrize("name", COMMANDS)
def test_a_command_killed_at_any_change_to_its_files_resumes_to_the_same_end(name, undisturbed, start_again):
    expected = undisturbed(name)
    whole = Job(*words(name), before_change=lambda *_: print("<change>")).wait()
    changes = whole.output.count("<change>")
    assert whole.status == 0 and changes >= 10

    for moment in {*random.Random(name).sample(range(changes), min(KILLS, changes)), changes - 1}:
        start_again()
        assert Job(*words(name), before_change=signalled(signal.SIGKILL, moment)).wait().status == -signal.SIGKILL
        assert_resumes(name, expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "room", "file"),
    [
        ("prepare", 100_000, "home/.made.work/"),
        ("prepare", 900_000, "store.h5"),
        ("prepare", 1_170_000, "store.h5"),
        ("train", 0, "new/run.json"),
        ("train", 100_000, "new/victim/checkpoint.pt"),
        ("attack", 100_000, "/shard-"),
        ("attack", 530_000, "/shard-"),
        ("evaluate", 1000, "/checkpoint.pt"),
    ],
)
def test_a_full_disk_is_named_and_leaves_no_part_of_a_file(name, room, file, undisturbed):
    expected = undisturbed(name)

    error = error_of(Job(*words(name), room=room).wait())

    assert file in error and os.strerror(errno.EFBIG) in error
    assert not list(Path().rglob("*.partial"))
    assert_resumes(name, expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "path", "skip"),
    [("train", "victim/checkpoint.pt", 2), ("train", "bbc/weights", 0), ("evaluate", "report.html", 0)],
)
def test_a_disk_that_fills_late_keeps_the_work_so_far(name, path, skip, undisturbed):
    expected, calls = undisturbed(name), iter(range(-skip, 999))

    def fill(event, changed):
        if event == "os.rename" and path in changed and next(calls) >= 0:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    assert path in error_of(Job(*words(name), before_change=fill).wait())
    assert ("resuming after" if name == "train" else "reusing") in call(*words(name)).stderr
    assert outcome() == expected


def cut(path, share):
    os.truncate(path, int(share * path.stat().st_size))


@pytest.mark.parametrize("share", [0, 0.99])
@pytest.mark.parametrize(
    ("file", "command"),
    [
        ("motion.h5", "attack pgd"),
        ("run/run.json", "evaluate"),
        ("run/bbc/model.json", "attack pgd"),
        ("run/victim/weights.safetensors", "defend noise"),
        ("run/victim/attacks/*/attack.json", "evaluate"),
        ("run/victim/attacks/*/shard-*", "attack pgd --eps 100mm --steps 10"),
        ("run/bbc/attacks/*/shard-*", "render"),
    ],
)
def test_a_truncated_file_is_named_and_nothing_is_deleted(file, command, share):
    shutil.copy("../motion.h5", ".")
    cut(path := next(Path().glob(file)), share)
    before = finished()

    result = call(*command.split(), "--run", "run", "--data", "motion.h5", status=1)

    assert f"{path}: cannot read" in result.stderr.splitlines()[-1]
    assert finished() == before


@pytest.mark.parametrize("model", ["victim", "bbc"])
def test_a_run_whose_weights_are_truncated_does_not_pass_for_trained(model):
    cut(Path(f"run/{model}/weights.safetensors"), 0.99)
    with pytest.raises(DataError, match=f"{model}/weights.safetensors: cannot read"):
        runs.resume("run", data="../motion.h5")


@pytest.mark.slow
@pytest.mark.parametrize(("name", "moment"), [("train", "bbc/checkpoint.pt"), ("attack", "bbc/attacks")])
def test_deleting_a_truncated_checkpoint_costs_only_its_own_work(name, moment, undisturbed):
    expected = undisturbed(name)
    Job(*words(name), before_change=signalled(signal.SIGKILL, 1, "rename", moment)).wait()
    (path,) = Path().rglob("checkpoint.pt")
    cut(path, 0.9)

    assert f"{path}: this checkpoint is damaged. Delete it" in call(*words(name), status=1).stderr
    path.unlink()
    assert_resumes(name, expected)


def test_prepare_reads_again_only_the_truncated_shard_and_replaces_a_truncated_store(undisturbed):
    expected = undisturbed("prepare")
    Job(*words("prepare"), before_change=signalled(signal.SIGKILL, 0, "rename", "store.h5")).wait()
    cut(next(Path("home").glob(".*/*-256")), 0.9)

    assert "resuming after 1 of 2 parts" in call(*words("prepare")).stderr
    assert outcome() == expected

    cut(Path("home/made.h5"), 0.9)
    call(*words("prepare"))
    assert content(Path("home/made.h5")) == expected[Path("home/made.h5")]


def test_a_store_that_is_cut_short_while_in_use_gives_no_blank_clips():
    store = datasets.prepare("made", "../raw", datasets.DataOptions(frames=8, units="m", up="y", skeleton="ntu"))
    assert store.read(np.arange(260)).flatten(1).any(1).all()

    cut(store.path, 0.5)

    with pytest.raises(DataError, match=r"made\.h5: .*cut short"):
        store.read(np.array([250]))


def test_an_attack_that_has_lost_a_shard_is_refused_until_it_is_run_again(undisturbed):
    expected, before = undisturbed("attack"), set(finished())
    call(*words("attack"))
    (shard := min(set(finished()) - before)).unlink()

    with pytest.raises(DataError, match="holds only 3 of its 6 results"):
        ResultFolder(shard.parent).read()
    assert_resumes("attack", expected)


@pytest.fixture
def paused():
    """Starts a command, and stops it just before it writes a file."""
    jobs = []

    def start(arguments, path):
        jobs.append(job := Job(*arguments, before_change=signalled(signal.SIGSTOP, 0, "", path)))
        return job.wait_until_paused()

    yield start
    for job in jobs:
        if not hasattr(job, "status"):
            os.kill(job.pid, signal.SIGKILL)
            job.wait()


def continued(job):
    os.kill(job.pid, signal.SIGCONT)
    return job.wait()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "moment"),
    [("prepare", "store.h5"), ("train", "checkpoint.pt"), ("attack", "shard-"), ("evaluate", "shard-")],
)
def test_a_second_command_on_the_same_work_is_refused_and_does_no_harm(name, moment, undisturbed, paused):
    expected = undisturbed(name)
    first = paused(words(name), moment)

    assert "another skelbbc command is working here" in error_of(Job(*words(name)).wait())
    assert continued(first).status == 0
    assert outcome() == expected


def test_of_two_commands_that_make_one_run_the_slower_does_not_overwrite_its_record(undisturbed, paused):
    expected = undisturbed("train")
    slower = paused([*words("train"), "--seed", 1], "run.json")
    call(*words("train"))

    assert continued(slower).status == 2
    assert "this run has other settings" in slower.output
    assert outcome() == expected


def test_commands_on_other_parts_of_a_run_work_at_once(undisturbed, paused):
    expected = undisturbed("attack")
    attack = paused(words("attack"), "shard-")
    call("defend", "noise", "--run", "run", "--data", "../motion.h5")

    assert continued(attack).status == 0
    assert {path: found for path, found in outcome().items() if "noise" not in path.parts} == expected
    assert Path("run/noise/model.json").exists()
