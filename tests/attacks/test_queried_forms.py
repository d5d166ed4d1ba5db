"""The measured choice of a model's form and precision. Speeds are made up here, so these run on any processor."""

import copy
import json

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from skelbbc import classifiers
from skelbbc.attacks import PGD, Square
from skelbbc.attacks.engine.precision_note import PrecisionNote
from skelbbc.core import bfloat16, machine, tuning
from skelbbc.core.examples import Batch, TensorExamples
from skelbbc.core.models import fast_path, freeze
from skelbbc.core.threats import Linf
from skelbbc.core.trial import Trial
from skelbbc.training import TrainingSettings
from skelbbc.training.precision import training_precision


class Custom(nn.Module):
    """It logs, for each pass of its own or of a copy, whether that takes a gradient and in which type."""

    passes = set()  # noqa: RUF012

    def __init__(self, between=lambda hidden: hidden):
        super().__init__()
        self.first, self.norm, self.second = nn.Conv2d(3, 8, 1), nn.BatchNorm2d(8), nn.Conv2d(8, 8, 3, padding=1)
        self.head, self.between = nn.Linear(8 * 6 * 5, 3), between
        self.norm.running_mean.normal_()
        self.norm.running_var.uniform_(0.5, 2)

    def forward(self, clips):
        hidden = self.second(self.norm(self.first(clips[:, 0].permute(0, 3, 1, 2).contiguous())).relu())
        Custom.passes.add((hidden.requires_grad, hidden.dtype))
        return self.head(self.between(hidden).flatten(1))


def favour(monkeypatch, *names):
    """As if the first of these names that is on offer were the fastest way."""
    monkeypatch.setattr(
        machine, "fastest", lambda _, jobs, gain=1: next(name for name in (*names, *jobs) if name in jobs)
    )
    monkeypatch.setattr(Custom, "passes", set())


def attack(domain, model, clips, note):
    parts, labels = [], model.eval()(clips).argmax(1)
    PGD(domain, threat=Linf(0.02), steps=20).stream(model, TensorExamples(clips, labels), parts.append, precision=note)
    return torch.cat([part.success for part in parts]), torch.cat([part.adversarial for part in parts]), labels


def test_a_measurement_is_made_once_and_a_damaged_one_again(tmp_path, monkeypatch):
    monkeypatch.setenv("SKELBBC_CACHE", str(tmp_path))
    now, calls = [0.0], []
    monkeypatch.setattr(machine, "_clock", lambda: now[0])

    def choice(question, usual, other):
        monkeypatch.setattr(machine, "_chosen", {})  # a new process
        jobs = {"usual": usual, "other": other}
        spend = {name: lambda name=name: (calls.append(name), now.append(now.pop() + jobs[name])) for name in jobs}
        return machine.fastest(question, spend, gain=1.1)

    assert choice("a", 2, 1) == "other"
    calls.clear()
    assert (choice("a", 1, 2), calls) == ("other", [])
    (stored,) = tmp_path.glob("measurements/*.json")
    stored.write_text(json.dumps({"choice": "gone"}))
    assert choice("a", 1, 2) == "usual"
    assert choice("b", 1.05, 1) == "usual"  # too small a gain


def test_gradients_take_bfloat16_where_it_is_faster_and_verdicts_never_do(domain, clips, monkeypatch):
    model = Custom().eval()
    model.head.bias.data -= model(clips).mean(0)
    favour(monkeypatch, "float32")
    exact, _, _ = attack(domain, model, clips, note := PrecisionNote())
    assert note.read() is None and (True, torch.bfloat16) not in Custom.passes

    favour(monkeypatch, "bfloat16")
    success, adversarial, labels = attack(domain, model, clips, note := PrecisionNote())

    assert note.read() == "bfloat16" and (True, torch.bfloat16) in Custom.passes
    assert (False, torch.bfloat16) not in Custom.passes
    assert torch.equal(success, model(adversarial).argmax(1) != labels)
    assert 0 < exact.sum() < len(clips) and (success != exact).sum() <= 1


def test_a_built_in_backbone_does_so_too(domain, clips, monkeypatch):
    favour(monkeypatch, "bfloat16")
    attack(domain, classifiers.create("stgcn", domain.skeleton, 3, size="tiny"), clips[:3], note := PrecisionNote())
    assert note.read() == "bfloat16"


def test_score_queries_and_no_bfloat16_stay_in_float32(domain, clips, monkeypatch):
    favour(monkeypatch, "bfloat16")
    model = Custom().eval()
    Square(domain, threat=Linf(0.02), queries=30)(model, clips, model(clips).argmax(1))
    with fast_path(bfloat16=False):
        attack(domain, model, clips, PrecisionNote())
    assert {dtype for _, dtype in Custom.passes} == {torch.float32}


@pytest.mark.parametrize(
    ("spoil", "noted"),  # bfloat16 counts in fours near 1000
    [
        (lambda hidden: (hidden + 1000 - 1000).relu(), "float32"),
        (lambda hidden: 30 * (hidden + 1000 - 1000), "bfloat16, then float32"),
    ],
    ids=["gradients", "logits"],
)
def test_an_attack_falls_back_where_bfloat16_spoils_the(domain, clips, monkeypatch, spoil, noted):
    model = Custom(spoil)
    favour(monkeypatch, "float32")
    _, expected, _ = attack(domain, model, clips, PrecisionNote())
    favour(monkeypatch, "bfloat16")
    _, found, _ = attack(domain, model, clips, note := PrecisionNote())

    assert note.read() == noted
    assert torch.equal(found, expected)


@pytest.mark.parametrize(("began", "faster"), [("bfloat16", "float32"), ("float32", "bfloat16")])
def test_a_resumed_attack_keeps_its_precision(domain, clips, monkeypatch, tmp_path, began, faster):
    PrecisionNote(tmp_path).write(began)
    favour(monkeypatch, faster)
    attack(domain, Custom(), clips, note := PrecisionNote(tmp_path))
    assert note.read() == began and ((True, torch.bfloat16) in Custom.passes) == (began == "bfloat16")


def tuned(domain, clips, model):
    return tuning.tuned(model, Trial.within(domain, Batch(clips, torch.zeros(len(clips), dtype=torch.long)), True))


def test_a_tuned_form_is_the_same_function_without_its_batch_norm(domain, clips, monkeypatch):
    favour(monkeypatch, "merged, channels last")
    model = freeze(Custom())
    expected, form = model(clips), tuned(domain, clips, model)
    form.norm.running_mean += 1

    assert form is not model
    assert_close(form(clips), expected)
    assert torch.equal(model(clips), expected)


class Shortcut(Custom):
    def forward(self, clips):
        before = self.first(clips[:, 0].permute(0, 3, 1, 2))
        return self.head((self.norm(before) + before).flatten(1))


@pytest.mark.parametrize("make", [Shortcut, lambda: Custom(lambda hidden: hidden.view(len(hidden), -1))])
def test_a_form_that_differs_or_fails_is_not_used(domain, clips, monkeypatch, make):
    favour(monkeypatch, "merged, channels last")
    assert tuned(domain, clips, model := freeze(make())) is model


def test_directions_agree_by_their_cosines():
    east, near, far = torch.tensor([[[1.0, 0]], [[1, 0.1]], [[1, 1]]])
    assert bfloat16.directions_agree(east, 5 * near) and bfloat16.directions_agree(0 * east, 0 * east)
    assert not any(bfloat16.directions_agree(east, other) for other in (far, 0 * east, torch.nan * east))


@pytest.mark.parametrize(
    ("faster", "steps", "precision", "expected"),
    [
        ("bfloat16", 1000, "auto", torch.bfloat16),
        ("float32", 1000, "auto", torch.float32),
        ("bfloat16", 10, "auto", torch.float32),
        ("bfloat16", 1000, "float32", torch.float32),
    ],
)
def test_long_training_takes_bfloat16_where_it_is_faster(clips, monkeypatch, faster, steps, precision, expected):
    favour(monkeypatch, faster)
    examples, settings = TensorExamples(clips, torch.arange(24) % 3), TrainingSettings(precision=precision)
    assert training_precision(settings, Custom(), examples, steps, None, "Training") == expected


class Foldable(nn.Module):
    def __init__(self, fast):
        super().__init__()
        self.linear, self.fast = nn.Linear(180, 3), fast

    def forward(self, clips):
        Custom.passes.add((len(Custom.passes), len(clips)))
        return self.linear(clips.flatten(1))

    def folded(self):
        return nn.Sequential(nn.Flatten(), self.fast or self.linear)


@pytest.mark.parametrize("faithful", [True, False])
def test_a_transfer_finds_the_same_through_the_fast_form_and_drops_a_wrong_one(domain, clips, caplog, faithful):
    model = Foldable(None if faithful else nn.Linear(180, 3))
    surrogate, labels = nn.Sequential(nn.Flatten(), copy.deepcopy(model.linear)), model(clips).argmax(1)

    def transfer(fast):
        Custom.passes = set()
        with fast_path(enabled=fast):
            result = PGD(domain, threat=Linf(0.05), steps=20)(model, clips, labels, surrogate=surrogate)
        return result, sum(count for _, count in Custom.passes)

    (plain, asked_plainly), (found, asked) = transfer(False), transfer(True)

    assert 0 < plain.success.sum() < len(clips)
    assert torch.equal(found.adversarial, plain.adversarial) and torch.equal(found.steps, plain.steps)
    assert (asked < asked_plainly / 2) == faithful == ("gives other outputs" not in caplog.text)
