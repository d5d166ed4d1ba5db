"""The settings that decide how a model is computed: `fast_path` and `full_precision`."""

import itertools
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch import backends, nn

from skelbbc.core.errors import UsageError
from skelbbc.core.examples import TensorExamples
from skelbbc.core.models import FastPath, fast_path, fast_path_settings, full_precision, predict

CPU = torch.device("cpu")
new_interface = pytest.mark.skipif(not hasattr(backends, "fp32_precision"), reason="this torch has no fp32_precision")


def test_fast_path_settings_nest():
    with fast_path(enabled=False, bfloat16=True):
        with fast_path(compile=False):
            assert fast_path_settings() == FastPath(enabled=False, compile=False, bfloat16=True)
            with pytest.raises(KeyError), fast_path(enabled=True):
                assert fast_path_settings() == FastPath(enabled=True, compile=False, bfloat16=True)
                raise KeyError
            assert not fast_path_settings().enabled
        assert fast_path_settings() == FastPath(enabled=False, compile=True, bfloat16=True)
    assert fast_path_settings() == FastPath(enabled=True, compile=True, bfloat16=None)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"compiled": False}, "Did you mean 'compile'"),
        ({"compile": "false"}, "compile must be True or False, not 'false'"),
        ({"enabled": None}, "enabled must be True or False, not None"),
        ({"bfloat16": 2}, "bfloat16 must be True or False, not 2"),
    ],
)
def test_fast_path_refuses_bad_settings(settings, message):
    with pytest.raises(UsageError, match=message), fast_path(**settings):
        pass


def owners():
    """Everything in torch that has an `fp32_precision`."""
    cudnn, mkldnn = backends.cudnn, backends.mkldnn
    return [
        backends,
        cudnn,
        backends.cuda.matmul,
        cudnn.conv,
        cudnn.rnn,
        mkldnn,
        mkldnn.matmul,
        mkldnn.conv,
        mkldnn.rnn,
    ]


def readings():
    """What the old getters give, then the new ones."""
    found = []
    for getter in (
        torch.get_float32_matmul_precision,
        lambda: backends.cuda.matmul.allow_tf32,
        lambda: backends.cudnn.allow_tf32,
    ):
        try:
            found.append(getter())
        except RuntimeError:
            found.append("raises")
    return found + [owner.fp32_precision for owner in owners()]


def reset():
    torch.set_float32_matmul_precision("highest")
    for owner in owners():
        owner.fp32_precision = "none"
    backends.mkldnn.set_flags(_fp32_precision="none")
    backends.cudnn.allow_tf32 = True


@pytest.fixture
def user_lines():
    """Each line by which a user's code can change the precision."""
    lines = [partial(torch.set_float32_matmul_precision, level) for level in ("highest", "high", "medium")]
    for owner, allowed in itertools.product((backends.cuda.matmul, backends.cudnn), (True, False)):
        lines.append(partial(setattr, owner, "allow_tf32", allowed))
    for owner, precision in itertools.product(owners(), ("tf32", "ieee", "none")):
        lines.append(partial(setattr, owner, "fp32_precision", precision))
    lines += [partial(setattr, owner, "fp32_precision", "bf16") for owner in owners()[5:]]
    lines.append(partial(backends.mkldnn.set_flags, _fp32_precision="bf16"))
    reset()
    yield lines
    reset()


@new_interface
def test_full_precision_overrides_any_two_settings_and_leaves_no_trace(user_lines):
    def history(lines, block):
        """The readings in the block, after it, and after later changes that show what each switch inherits."""
        reset()
        for line in lines:
            line()
        with block:
            seen = [readings()]
        seen.append(readings())
        for owner, precision in itertools.product(owners()[:2], ("ieee", "tf32")):
            owner.fp32_precision = precision
            seen.append([owner.fp32_precision for owner in owners()])
        for owner in owners():
            owner.fp32_precision = "ieee"
        return [*seen, readings()]

    mixed = 0
    for lines in itertools.product(user_lines, repeat=2):
        (inside, *after), (_, *untouched) = history(lines, full_precision(CPU)), history(lines, nullcontext())
        assert inside == ["highest", False, False, *["ieee"] * 9], lines
        assert after == untouched, lines
        mixed += "raises" in untouched[0]
    assert 0 < mixed < len(user_lines) ** 2


@new_interface
def test_a_model_predicts_and_exports_after_one_line_of_the_new_interface(user_lines):
    torch.manual_seed(0)
    model, inputs = nn.Linear(256, 64), torch.randn(64, 256)
    exact = inputs.double() @ model.weight.double().T + model.bias.double()
    backends.cuda.matmul.fp32_precision = "tf32"
    backends.cudnn.conv.fp32_precision = "ieee"
    backends.mkldnn.matmul.fp32_precision = "bf16"  # errors of 1e-2, on a processor that has it
    before = readings()

    with torch.autocast("cpu"):
        logits = predict(model, TensorExamples(inputs, torch.zeros(64, dtype=torch.long)))
    with pytest.raises(KeyError), full_precision(CPU), full_precision(CPU):
        exported = torch.export.export(model, (inputs,)).module()(inputs)
        raise KeyError

    assert (logits - exact).abs().max() < 1e-5
    assert (exported - exact).abs().max() < 1e-5
    assert readings() == before
