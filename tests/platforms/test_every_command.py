"""Every command runs once on the stand-in for a GPU. A new command needs one more line in `COMMANDS`."""

import itertools
import json
from dataclasses import replace
from functools import partial
from pathlib import Path

import click
import numpy as np
import pytest
from helpers.commands import call
from helpers.manual import parse
from helpers.motion_files import actor, write
from helpers.second_device import second_device

from skelbbc import runs
from skelbbc.cli.main import main
from skelbbc.evaluation import SUITES
from skelbbc.runs.commands import demo
from skelbbc.training import train_discriminator

pytestmark = pytest.mark.slow

HEADS = "--iterations 1 --heads 2 --set sghmc_steps=1"
BBC = f"{HEADS} --set negative_steps=1 --set adversary_steps=1"
BRIEF = dict.fromkeys(("epochs", "iterations", "sghmc_steps", "negative_steps", "adversary_steps"), 1)
LEARN = "--epochs 8 --batch-size 4 --set lr=0.02 --set precision=float32 --set augment=no"
GCN, LSTM, IMAGES = "--run gcn", "--run lstm --allow-code", "--run images"
FEW = f"{GCN} --model victim --limit 4 --eps 100mm"
RETRAIN = f"{LSTM} --epochs 1 --steps 1"
POST_TRAIN = f"{LSTM} --steps 1 --set updates=2 --set width=8"

# These make the runs that the others use: a folded backbone, a custom recurrent model, and an image classifier.
SETUP = [
    "data prepare moves clips --frames 8 --units m --up y --skeleton ntu",
    f"train {GCN} --data moves --size tiny {LEARN} {BBC}",
    f"train {LSTM} --data moves --classifier net.py:Net {LEARN} --defense none",
    f"train {IMAGES} --data tints.npz --classifier resnet20 --size tiny {LEARN} {BBC} --set perception=victim",
    f"attack pgd {GCN} --limit 4 --eps 500mm --steps 12",
]
COMMANDS = [
    "demo --run demo",
    "data list",
    "data info moves",
    "data export moves --out moves.npz --format npz",
    f"train --run msg3d --data moves --classifier msg3d --size tiny --epochs 1 {BBC}",
    f"train --run ctrgcn --data moves --classifier ctrgcn --size tiny --epochs 1 {BBC}",
    f"train --run sgn --data moves --classifier sgn --size tiny --epochs 1 {BBC}",
    f"defend purifier {POST_TRAIN}",
    f"defend guard {POST_TRAIN}",
    f"defend control {POST_TRAIN}",
    f"defend denoised {LSTM} --draws 2 --set updates=2 --set width=8",
    f"defend certified-guard {LSTM} --set updates=2 --set width=8",
    f"defend bbc {LSTM} {BBC}",
    f"defend bbc-trades {LSTM} {HEADS} --steps 1",
    f"defend bbc-ccat {LSTM} {HEADS} --steps 1",
    f"defend noise {LSTM}",
    f"defend flip {LSTM} --draws 2",
    f"defend smoothing {LSTM} --draws 2",
    f"defend aaa {LSTM}",
    f"defend pgd-at {RETRAIN}",
    f"defend smart-at {RETRAIN}",
    f"defend trades {RETRAIN}",
    f"defend mart {RETRAIN}",
    f"defend fat {RETRAIN}",
    f"defend awp {RETRAIN}",
    f"defend rat {RETRAIN}",
    f"defend lbgat {RETRAIN}",
    f"defend las-at {RETRAIN}",
    f"defend ccat {RETRAIN}",
    f"defend adv-bnn {RETRAIN} --draws 2",
    f"defend ig-bnn {RETRAIN} --particles 2",
    f"defend jem {LSTM} --epochs 1 --set negative_steps=1 --set buffer=8",
    f"defend smoothing-trained {LSTM} --epochs 1 --draws 2",
    f"defend purifier {IMAGES} --steps 1 --set updates=2 --set width=8",
    f"attack smart {FEW} --steps 3",
    f"attack smart {FEW} --steps 3 --recipe authors",
    f"attack ciasa {FEW} --steps 3 --mode advanced",
    f"attack ciasa {FEW} --steps 3 --recipe authors",
    f"attack basar {GCN} --model victim --limit 4 --queries 40 --set scouting=15 --set project_every=10",
    f"attack bone-length {GCN} --model victim --limit 4 --steps 3",
    f"attack frame {IMAGES} --limit 4 --steps 3",
    f"attack autoattack {IMAGES} --model victim --limit 2 --eps 255/255",
    f"attack fgsm {FEW} --target random --joints 3 --frames 2-5",
    f"attack pgd {GCN} --model bbc --limit 4 --eps 100mm --norm l2 --steps 3 --surrogate victim --confident",
    f"attack apgd {FEW} --steps 6 --loss targeted --bone-cap 5%",
    f"attack mi-fgsm {FEW} --steps 2 --dim --mig --set mig_points=2",
    f"attack smooth-fgsm {FEW} --steps 2 --surrogate victim --surrogate bbc --blind",
    f"attack tasar {LSTM} --model victim --limit 4 --steps 2",
    "transfer gcn --limit 4 --steps 2",
    f"attack fmn {GCN} --model victim --limit 4 --steps 6",
    f"attack square {FEW} --queries 12",
    f"attack bandits {FEW} --queries 12",
    f"attack query-limited {FEW} --queries 20 --set pairs=4",
    f"attack simple {FEW} --queries 12",
    f"attack geometry {FEW} --queries 9",
    f"attack random {FEW} --queries 12",
    f"evaluate {GCN} --model bbc --suite quick --limit 2",
    f"evaluate {LSTM} --model victim --suite standard --limit 4",
    f"evaluate {IMAGES} --model victim --suite standard --limit 2",
    f"certify {LSTM} --draws 16 --limit 4 --set updates=2 --set width=8",
    f"compare noise {LSTM} --suite quick --limit 4 --no-published",
    f"reproduce basar {GCN} --row victim --suite quick --limit 4 --steps 3",
    f"render {GCN} --model victim --attack pgd --frames 2 --format png",
    f"predict clips/0/0.npy {GCN}",
    f"export {GCN} --model victim --attack pgd --format npz",
    f"export {GCN} --model victim",
    "runs",
]
NOT_RUN = {"data fetch"}  # it downloads, and then is `data prepare`

NET = """
from torch import nn

class Net(nn.Module):
    def __init__(self, classes):
        super().__init__()
        self.lstm, self.out = nn.LSTM(75, 8, 2, batch_first=True, dropout=0.1), nn.Linear(8, classes)

    def forward(self, clips):
        return self.out(self.lstm(clips.sum(1).flatten(2))[0].mean(1))
"""


def write_files():
    """Synthetic clips of four classes, the last with two persons; synthetic images; and a custom model."""
    for label, take in itertools.product(range(4), range(8)):
        persons = np.stack([actor(8, take, swing=0.2 * label), actor(8, take, at=(1.5, -0.9, 3))])
        persons[0, :, 5 * label : 5 * label + 5, 2] += 0.5
        write(Path(f"clips/{label}/{take}.npy"), persons if label == 3 else persons[:1])
    labels = np.arange(32) % 4
    pixels = np.random.default_rng(0).uniform(0.3, 0.6, (32, 8, 8, 3)) + 0.3 * np.eye(4)[labels, None, None, :3]
    np.savez("tints.npz", images=pixels, labels=labels)
    write(Path("net.py"), NET)


def name_of(line):
    return " ".join(line.split()[: 2 if isinstance(main.commands[line.split()[0]], click.Group) else 1])


def run_on_device(line):
    """`--device` is left at its default, which takes a GPU if there is one."""
    with second_device() as device:
        printed = call(*line.split(), "--json").stdout
    takes_device = any("--device" in option.opts for option in parse(line.split()).command.params)
    assert device.operations or not takes_device or line.startswith("export"), "nothing ran on the device"
    return json.loads(printed)


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("device"))
        patch.setenv("SKELBBC_DATA", str(folder / "home"))
        patch.setattr(demo, "train", lambda _, **options: runs.train("moves", **options | {"settings": BRIEF}))
        patch.setattr(demo, "PURIFIER", {"updates": 2, "width": 8})
        patch.setattr(demo, "CERTIFIED_GUARD", {"epochs": 1, "width": 8})
        patch.setattr(demo, "SMART", {"steps": 2})
        patch.setattr(demo, "SUITE", replace(demo.SUITE, steps=2, short=1, queries=2))
        patch.setattr(demo, "render", partial(runs.render, format="png", frames=2))
        patch.setitem(train_discriminator.__kwdefaults__, "steps", 2)
        for name, suite in SUITES.items():
            patch.setitem(SUITES, name, replace(suite, steps=2, short=1, queries=2, eot=2, resolution=0.5))
        write_files()
        _, *trained, attacked = map(run_on_device, SETUP)
        assert min(each["models"]["victim"]["clean_accuracy"] for each in trained) >= 0.5  # or attacks have no work
        assert attacked["models"]["victim"]["fooled"]
        yield folder


@pytest.mark.parametrize("line", COMMANDS, ids=name_of)
def test_the_command_runs_on_a_second_device(prepared, line):
    if "autoattack" in line:
        pytest.importorskip("pyautoattack")
    run_on_device(line)
    if line.startswith("defend"):  # what was stored loads onto the device, and gives gradients there
        run_on_device(
            f"attack pgd {LSTM if LSTM in line else IMAGES} --model {line.split()[1]} --limit 4 --steps 2 --eot 2"
        )


def test_no_command_is_missing_from_the_list():
    groups = {name: command for name, command in main.commands.items() if isinstance(command, click.Group)}
    offered = {f"{name} {each}" for name, group in groups.items() for each in group.commands}
    offered |= main.commands.keys() - groups.keys()

    assert offered - set(map(name_of, SETUP + COMMANDS)) == NOT_RUN
