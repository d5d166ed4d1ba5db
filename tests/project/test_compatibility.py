"""What earlier releases stored still opens, and what they offered still works."""

import importlib
import inspect
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from fixtures.write import BBC, SPLITS, clips, pixels
from helpers import public_interface
from helpers.commands import call, document
from numpy.testing import assert_allclose, assert_array_equal

from skelbbc import runs
from skelbbc.attacks.engine import shards
from skelbbc.compat import aliases
from skelbbc.core import checkpoint
from skelbbc.datasets import Store
from skelbbc.datasets.store import reader as store
from skelbbc.runs.run import MODEL_FORMAT, RUN_FORMAT

HERE = Path(__file__).parent
RELEASES = sorted(HERE.parent.glob("fixtures/format-*"))
OLD_RUN = "--run", "run", "--data", "motion.h5", "--device", "cpu"


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def noted(request, tmp_path, monkeypatch):
    """Work in a copy of a release's files. Gives what that release found in them."""
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "copy"))
    return json.loads(Path("expected.json").read_text())


def test_every_format_version_has_its_files():
    formats = store.FORMAT, RUN_FORMAT, MODEL_FORMAT, shards.FORMAT, checkpoint.FORMAT
    assert len(RELEASES) >= max(each.version for each in formats)


def test_stores_hold_what_was_put_in(noted):
    motion, images = Store("motion.h5"), Store("images.h5")
    batch, about = motion.batch(range(15)), motion.description

    assert_array_equal(batch.inputs, clips())
    assert_array_equal(batch.labels, np.arange(15) % 3)
    assert_array_equal(batch.extras["scores"], np.ones((15, 2, 8, 5)))
    assert_array_equal(batch.extras["origins"], np.arange(15).repeat(3).reshape(15, 3))
    assert_array_equal(batch.extras["rotations"], np.tile(np.eye(3), (15, 1, 1)))
    assert motion.split("val").ids.tolist() == [f"clip-{n}" for n, split in enumerate(SPLITS) if split == "val"]
    assert (motion.subjects[14], motion.lengths[14], motion.lost.sum()) == ("s4", 34, 0)
    assert (list(about.classes), about.fps, about.units, about.synthetic) == (["c", "d", "é"], 30, "m", True)
    assert list(about.skeleton.parents) == [-1, 0, 1, 1, 1]

    assert_allclose(images.read(np.arange(12)), pixels() / 255, atol=1e-7)
    assert_array_equal(images.labels, np.arange(12) % 2)
    assert images.split("test").ids.tolist() == [f"test-{n:05}" for n in range(4)]
    assert [document("data", "info", name)["synthetic"] for name in ("motion.h5", "images.h5")] == [True, True]


@pytest.mark.parametrize("name", ["victim", "bbc"])
def test_models_give_the_same_logits_and_their_stored_adversaries_still_fool_them(noted, name):
    model, (results,) = runs.load_model("run", name), runs.Run("run").model(name).attacks()
    result, clean = results.read(), torch.from_numpy(clips())

    with torch.no_grad():
        assert_allclose(model(clean), noted[name]["logits"], atol=1e-3)
        assert model(result.adversarial).argmax(1).tolist() == result.prediction.tolist() == noted[name]["prediction"]
    assert result.ids.tolist() == [f"clip-{n}" for n in range(9, 15)]
    assert result.correct.all() and result.success.all()
    assert_allclose(result.sizes["linf"], (result.adversarial - clean[9:]).abs().flatten(1).amax(1), atol=1e-6)
    assert results.read_record()["summary"]["robust_accuracy"] == noted[name]["robust_accuracy"]


def test_commands_go_on_with_an_old_run(noted):
    settings = [word for name, value in BBC.items() for word in ("--set", f"{name}={value}")]

    attacked = call("attack", "pgd", "--eps", "100mm", "--steps", 10, *OLD_RUN)
    defended = call("defend", "bbc", *settings, *OLD_RUN)
    trained = call("train", "--size", "tiny", "--epochs", 60, *settings, *OLD_RUN)

    assert attacked.stderr.count("reusing 6 of 6") == 2
    assert "already fitted" in defended.stderr
    assert "100.0%" in trained.stdout and "Training" not in trained.stderr


def test_a_job_that_an_old_release_stopped_is_finished(noted, caplog):
    shutil.rmtree("run/bbc")
    Path("stopped").rename("run/bbc")

    with caplog.at_level("INFO", "skelbbc"):
        runs.resume("run", data="motion.h5", device="cpu")

    assert "resuming after step 1 of 3" in caplog.text
    assert runs.load_model("run", "bbc")(torch.from_numpy(clips())).argmax(1).tolist() == [0, 1, 2] * 5


def test_no_public_name_argument_or_flag_is_lost():
    promised = public_interface.read(HERE / "public_interface.txt")
    assert {"skelbbc attack smart", "skelbbc.runs.train", "skelbbc.defenses.BBC.fit"} <= set(promised)
    assert list(public_interface.broken(promised, public_interface.current(promised))) == []


def test_every_alias_leads_to_something():
    for place, names in aliases.NAMES.items():
        assert all(hasattr(importlib.import_module(f"skelbbc.{place}"), name) for name in names), place
    for place, functions in aliases.ARGUMENTS.items():
        for name, renamed in functions.items():
            parameters = inspect.signature(getattr(importlib.import_module(f"skelbbc.{place}"), name)).parameters
            assert parameters.keys() & {*renamed, *renamed.values()} == set(renamed.values()), name


def test_a_renamed_argument_takes_either_name_but_not_both():
    notable = importlib.import_module("skelbbc.evaluation.suites").notable
    assert (notable(50, 100, share=0.1), notable(50, 100, share=0.9)) == (True, False)
    assert not notable(50, 100, fraction=0.9)
    with pytest.raises(TypeError, match="multiple values"):
        notable(50, 100, share=0.1, fraction=0.9)


@pytest.mark.parametrize(
    ("changed", "passes"),
    [
        (lambda a, b=1, new=2, *, c=3, newer=4: 0, True),
        (lambda a=0, b=1, c=3: 0, True),
        (lambda a, b=1: 0, False),
        (lambda a, b, *, c=3: 0, False),
        (lambda a, new=2, b=1, *, c=3: 0, False),
        (lambda renamed, b=1, *, c=3: 0, False),
        (lambda a, b=1, *, c=3, needed: 0, False),
    ],
)
def test_additions_to_a_function_pass_and_other_changes_fail(changed, passes):
    before, after = ({"f": list(public_interface.arguments(f))} for f in (lambda a, b=1, *, c=3: 0, changed))
    assert any(public_interface.broken(before, after)) != passes
