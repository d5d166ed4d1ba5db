"""One trained model in many disguises, through the whole job. Each must give the plain model's answers."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers.commands import call, document
from helpers.motion_files import actor, opened, wide_table, write

from skelbbc.motion import NTU

CLASSES = ["calm", "step", "wave"]
LABELS = np.arange(48) % 3
# In centimetres, with z up and the joints in reverse.
FILES = np.array([actor(6, 44 * n, swing=(0.1, 0.2, 0.3)[label] + n / 1200) for n, label in enumerate(LABELS)])
FILES = (FILES[:, :, ::-1][..., [0, 2, 1]] * [100, -100, 100]).round(4)

SOURCE = """
from collections import namedtuple

import torch
from torch import nn


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.head = nn.Linear(18, 16), nn.Linear(16, 3)

    def features(self, x):  # (clips, 1, frames, joints, axes), in metres with y up
        return self.hidden((5 * (x - x.mean(2, keepdim=True))[..., 5:8, 2]).flatten(1)).tanh()

    def logits(self, x):
        return self.head(self.features(x))

    def forward(self, x):
        return self.logits(x)


def disguise(forward):
    return type("Disguised", (Plain,), {"forward": forward})


def from_files(x):
    return (x[..., [0, 2, 1]] / torch.tensor([100, 100, -100])).flip(-2)


def one_at_a_time(self, x):
    return self.logits(x.view(1, 1, 6, 25, 3))


def tf32(self, x):
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    return self.logits(x)


Pair = namedtuple("Pair", "embedding scores")
Channels = disguise(lambda self, x: self.logits(x.permute(0, 4, 2, 3, 1)).softmax(1))
Rows = disguise(lambda self, x: self.logits(x.unflatten(2, (25, 3))[:, None]).log_softmax(1)[:, [2, 0, 1]])
Source = disguise(lambda self, x: {"feat": self.features(from_files(x)), "cls_score": self.logits(from_files(x))})
Second = disguise(lambda self, x: (self.features(x), (1000 * self.logits(x)).softmax(1)[:, [1, 2, 0]]))
Named = disguise(lambda self, x: Pair(-self.logits(x), self.logits(x)))
Twins = disguise(lambda self, x: ((30 * self.logits(x)).softmax(1) + self.logits(x).softmax(1)) / 2)
Single, Tf32 = disguise(one_at_a_time), disguise(tf32)


def double():
    return Plain().double()


def half():
    return Plain().half()


def parallel():
    return nn.DataParallel(nn.Sequential(Plain()))


class Estimator:
    classes_ = ["wave", "calm", "step"]

    def __init__(self):
        self.model = Plain()
        self.model.load_state_dict(torch.load("weights.pt"))

    def predict_proba(self, rows):
        assert rows.ndim == 2
        return self.model(torch.tensor(rows).view(-1, 1, 6, 25, 3)).softmax(1)[:, [2, 0, 1]].detach().numpy()
"""


def as_stored(x):
    """(clips, 1, frames, joints, axes). The model takes each joint's mean off, so centring does not matter to it."""
    return torch.tensor(x[..., [0, 2, 1]] / [100, 100, -100]).flip(-2).float()[:, None]


# The name in SOURCE, its flags, its order of classes, and its input from the files' numbers.
DISGUISES = {
    "NCTVM, softmax": ("Channels", "--layout NCTVM", CLASSES, lambda x: as_stored(x).permute(0, 4, 2, 3, 1)),
    "NT(VC), log_softmax, reordered": (
        *("Rows", "--layout NT(VC) --classes wave,calm,step"),
        *(["wave", "calm", "step"], lambda x: as_stored(x)[:, 0].flatten(2)),
    ),
    "source, mapping": ("Source", "--coordinates source", CLASSES, lambda x: torch.tensor(x).float()[:, None]),
    "second item, saturated, reordered": ("Second", "--classes step,wave,calm", ["step", "wave", "calm"], as_stored),
    "named item": ("Named", "--output-item scores", CLASSES, as_stored),
    "ensemble": ("Twins", "", CLASSES, as_stored),
    "one at a time": ("Single", "--batch-size 1", CLASSES, as_stored),
    "asks for tf32": ("Tf32", "", CLASSES, as_stored),
    "float64": ("double", "", CLASSES, as_stored),
    "float16": ("half", "", CLASSES, as_stored),
    "in wrappers": ("parallel", "", CLASSES, as_stored),
}
EVALUATE = "evaluate", "--model", "victim", "--suite", "quick", "--eps", "20mm", "--allow-code"


@pytest.fixture(scope="module")
def place(tmp_path_factory):
    """A folder with the files, the code and the weights; and the plain model's labels and worst case."""
    folder, names = tmp_path_factory.mktemp("disguises"), {}
    for n, joints in enumerate(FILES):
        write(folder / "clips" / f"{n // 12}_{CLASSES[n % 3]}_{n:02}.csv", wide_table(joints, NTU.joints[::-1]))
    store = opened(folder / "clips", pattern="{subject}_{label}_*", units="cm", frames=6, test_subjects="3")
    exec(SOURCE, names)
    torch.manual_seed(0)
    model, inputs = names["Plain"](), as_stored(FILES)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(60):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(inputs), torch.tensor(LABELS)).backward()
        optimizer.step()
    torch.save(model.state_dict(), folder / "weights.pt")
    write(folder / "models.py", SOURCE)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        train(store.path, "Plain", "--weights", "weights.pt")
        plain = document(*EVALUATE)["models"]["victim"]
    assert plain["clean_accuracy"] > plain["robust_accuracy"] + 0.15 > 0.3
    return folder, store.path, [CLASSES[label] for label in model(inputs[36:]).argmax(1)], plain


def train(data, name, *flags, status=0):
    return call(
        "train", "--data", data, "--classifier", f"models.py:{name}", "--defense", "none", *flags, status=status
    )


def predicted(model):
    files = sorted(Path("clips").glob("3_*.csv"), key=lambda path: path.stem[-2:])
    return [row["label"] for row in document("predict", *files, "--model", model, "--allow-code")["predictions"]]


def exported(model, inputs):
    about, notes = document("export", "--model", model, "--no-reject", "--allow-code"), {"skelbbc.json": ""}
    module = torch.export.load(about["file"], extra_files=notes).module()
    classes = json.loads(notes["skelbbc.json"])["classes"]
    return classes, [classes[int(module(row[None].contiguous()).argmax())] for row in inputs]


@pytest.fixture
def restored_precision():
    before = torch.backends.cuda.matmul.fp32_precision
    yield
    torch.backends.cuda.matmul.fp32_precision = before


@pytest.mark.slow
@pytest.mark.parametrize("disguise", DISGUISES)
def test_a_disguise_changes_no_answer(place, disguise, monkeypatch, restored_precision):
    (folder, data, labels, plain), (name, flags, order, own_input) = place, DISGUISES[disguise]
    monkeypatch.chdir(folder)

    train(data, name, "--weights", "weights.pt", *flags.split())
    found = document(*EVALUATE)["models"]["victim"]
    call("defend", "guard", "--epochs", 25, "--set", "width=8", "--allow-code")

    assert found["clean_accuracy"] == plain["clean_accuracy"] and found["reliable"]
    assert found["robust_accuracy"] == pytest.approx(plain["robust_accuracy"], abs=1.01 / plain["count"])
    assert predicted("victim") == labels
    assert exported("victim", own_input(FILES[36:])) == (order, labels)
    guarded = predicted("guard")
    assert len(set(guarded)) > 1
    if name == "Source":
        assert exported("guard", own_input(FILES[36:])) == (order, guarded)
    else:
        assert exported("guard", as_stored(FILES[36:])) == (order, guarded)


@pytest.mark.slow
def test_an_estimator_gives_the_same_labels_and_no_figure_that_passes_for_reliable(place, monkeypatch):
    folder, data, labels, plain = place
    monkeypatch.chdir(folder)

    train(data, "Estimator")
    found = document(*EVALUATE)["models"]["victim"]

    assert predicted("victim") == labels
    assert found["robust_accuracy"] >= plain["robust_accuracy"] and not found["reliable"]
    assert "nothing to export" in call("export", "--allow-code", status=2).stderr


@pytest.mark.parametrize(
    ("name", "flags", "status", "message"),
    [
        ("Single", "", 1, "give --batch-size 1"),
        ("Named", "", 0, "--output-item"),
        ("Named", "--output-item logits", 1, "has only embedding, scores"),
        ("Rows", "--layout NT(VC)", 0, "--classes wave,calm,step"),
        ("Rows", "--layout NT(VC) --classes step,calm,wave", 0, "--classes wave,calm,step"),
    ],
)
def test_a_disguise_that_is_not_declared_is_refused_or_named(place, name, flags, status, message, monkeypatch):
    monkeypatch.chdir(place[0])
    assert message in train(place[1], name, "--weights", "weights.pt", *flags.split(), status=status).stderr
