"""What only happens with a GPU: Triton's first launch, compiling, and cuDNN's recurrent layers. On the stand-in."""

import copy
from unittest import mock

import pytest
import torch
from helpers.attack_cases import make
from helpers.distance_cases import CASES, assert_matches_formula
from helpers.second_device import second_device
from torch import nn
from torch.testing import assert_close

from skelbbc import classifiers
from skelbbc.classifiers.folded import compiling
from skelbbc.core.examples import TensorExamples
from skelbbc.core.models import freeze
from skelbbc.core.recurrent import differentiable_eval
from skelbbc.defenses import JEM
from skelbbc.motion import MotionDistance, distance
from skelbbc.training import TrainingSettings


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.out = nn.LSTM(15, 4, 2, batch_first=True, dropout=0.5), nn.Linear(4, 3)

    def forward(self, clips):
        return self.out(self.lstm(clips[:, 0].flatten(2))[0][:, -1])


@pytest.fixture
def device(monkeypatch):
    monkeypatch.setattr(distance._Kernel, "works", True)
    monkeypatch.setattr(compiling, "_failed", set())
    with second_device() as device:
        yield device


@pytest.mark.slow
def test_a_kernel_that_cannot_be_launched_gives_one_warning_and_the_right_distance(device, caplog):
    kernels, launcher = pytest.importorskip("skelbbc.motion.distance_triton"), mock.MagicMock()
    launcher.__getitem__().side_effect = RuntimeError("Failed to find C compiler. Please specify via CC.")
    case = CASES["absences"].to("cuda")

    with (
        mock.patch.object(distance, "_fused_version", lambda: kernels.FusedDistance),
        mock.patch.object(kernels, "_distance_kernel", launcher),
        mock.patch.object(torch.cuda, "device_of", mock.MagicMock()),
    ):
        for _ in range(2):
            measure = MotionDistance(clean := case.clean.clone(), case.skeleton, **case.weights)
            clean.zero_()  # the distance has its own copy
            assert_matches_formula(case, *measure.value_and_gradient(case.moved), tolerance=1e-5)

    (warning,) = caplog.messages
    assert "Failed to find C compiler" in warning and "python3-dev" in warning
    assert launcher.__getitem__().call_count == 1


@pytest.mark.parametrize(("name", "compiles"), [("basar", 0), ("square", 0), ("bandits", 0), ("pgd", 1)])
def test_only_an_attack_that_takes_gradients_compiles_the_victim(device, domain, clips, name, compiles):
    model = classifiers.create("stgcn", domain.skeleton, 2, size="tiny").eval()
    with torch.no_grad():
        model.head.bias -= model(clips).mean(0)  # so that both classes occur
    labels = model(clips).argmax(1)
    attack = make(name, domain) if compiles else make(name, domain, queries=8)

    result = attack(model.cuda(), clips[:4], labels[:4], references=TensorExamples(clips, labels))

    assert not torch.equal(result.adversarial, clips[:4])
    assert len(device.compiled) == compiles


def test_a_victim_that_does_not_compile_is_tried_once_for_all_its_copies(device, domain, clips, caplog):
    model, points = classifiers.create("stgcn", domain.skeleton, 2, size="tiny").cuda().eval(), clips.cuda()

    with mock.patch.object(torch, "compile", side_effect=RuntimeError("no Python.h")) as failing:
        for _ in range(2):
            assert_close(freeze(model)(points.requires_grad_()), model(points), atol=1e-4, rtol=1e-4)

    assert failing.call_count == 1
    assert caplog.messages == ["The victim runs uncompiled, as torch.compile failed (no Python.h)."]


def test_a_recurrent_model_gives_the_gradients_of_eval_mode(device, clips):
    model = Recurrent()
    expected = torch.autograd.grad(copy.deepcopy(model).eval()(clips.requires_grad_()).sum(), clips)

    with differentiable_eval(model.cuda()):
        logits = model(clips.cuda())

    assert_close(torch.autograd.grad(logits.sum(), clips), expected)
    assert_close(torch.autograd.grad(freeze(model)(clips.cuda()).sum(), clips), expected)
    assert (model.lstm.dropout, model.lstm.training) == (0.5, False)


def test_jem_trains_a_recurrent_model(device, domain, clips):
    model, settings = Recurrent().cuda(), TrainingSettings(epochs=1, lr=1e-3, precision="float32")
    before = model.lstm.weight_ih_l0.clone()

    JEM(domain, negative_steps=2, buffer=8).fit(model, TensorExamples(clips, torch.arange(24) % 3), settings)

    assert not torch.equal(model.lstm.weight_ih_l0, before)
    assert model.lstm.dropout == 0.5
