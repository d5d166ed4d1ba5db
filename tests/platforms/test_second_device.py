"""The stand-in for a GPU refuses what CUDA refuses, and allows what it allows. With a GPU, the same cases run on it."""

import contextlib
import copy
import warnings

import numpy as np
import pytest
import torch
from helpers.second_device import second_device
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence


@pytest.fixture(params=["stand-in", pytest.param("cuda", marks=pytest.mark.cuda)])
def names(request):
    """What the cases use: `here` is on the host, and `there` on the device."""
    with second_device() if request.param == "stand-in" else contextlib.nullcontext(), warnings.catch_warnings():
        warnings.filterwarnings("error", "RNN module weights")
        here, lstm = torch.arange(3.0), nn.LSTM(3, 2).cuda()
        tensors = {"here": here, "there": here.to("cuda"), "steps": torch.ones(4, 1, 3, device="cuda"), "lstm": lstm}
        yield globals() | tensors | {"copy": copy, "np": np, "pack": pack_padded_sequence, "pad": pad_packed_sequence}


REFUSED = {
    "here + there": "same device",
    "(2 * there.exp()[1:]).view(2, 1) * here": "same device",
    "torch.cat([there, here])": "same device",
    "torch.stack([there[0], here[0]])": "same device",
    "torch.where(here > 0, there, 0)": "same device",
    "here.sum().add_(there.sum())": "same device",
    "there.index_select(0, here.long())": "same device",
    "there[here > 0] = here[1:]": "same device",
    "here[there > 0]": "indices should be",
    "nn.Linear(3, 2)(there)": "same device",
    "nn.Linear(3, 2).cuda()(here)": "same device",
    "copy.deepcopy(nn.Linear(3, 2).cuda())(here)": "same device",
    "torch.zeros_like(there) + torch.zeros(3)": "same device",
    "torch.as_tensor(np.ones(3)) + there": "same device",
    "torch.autograd.grad(there.requires_grad_().square().sum(), there)[0] + here": "same device",
    "there.requires_grad_().square().sum().backward(); there.grad + here": "same device",
    "there.numpy()": "to numpy",
    "np.asarray(there)": "to numpy",
    "np.ones(3)[there.long()]": "to numpy",
    "torch.randn(3, device='cuda', generator=torch.Generator())": "device type for generator",
    "there.normal_(generator=torch.Generator())": "device type for generator",
    "there.long()[None] @ there.long()[:, None]": "not implemented for",
    "there.apply_(abs)": "CUDA|CPU tensors",
    "lstm.eval()(steps)[0].sum().backward()": "only be called in training mode",
    "copy.deepcopy(lstm)(steps)": "single contiguous chunk",
    "pack(steps, there[2:].long())": "CPU int64",
}
ON_THE_DEVICE = [
    "there * here.sum()",
    "there[here > 0]",
    "there[np.arange(2)]",
    "here.to(there)",
    "here.type_as(there)",
    "there.double().to(torch.float32)",
    "there.new_zeros(2)",
    "there.max(0).indices",
    "torch.as_tensor(there)",
    "torch.tensor([1.0], device=there.device)",
    "there.copy_(here)",
    "nn.Linear(3, 2).to('cuda')(there)",
    "nn.Linear(3, 2).to(there)(there)",
    "torch.autograd.grad(lstm(steps.requires_grad_())[0].sum(), steps)[0]",
    "pad(lstm(pack(steps, [2]))[0])[0]",
]
ON_THE_HOST = [
    "there.cpu()",
    "there.to(here)",
    "here.copy_(there)",
    "here[there.long()[1]]",
    "here.view_as(there)",
    "torch.from_numpy(there.numpy(force=True))",
    "torch.zeros_like(there, device='cpu')",
    "torch.tensor([there[0], there[1]])",
    "torch.autograd.grad(here.requires_grad_().cuda().sum(), here)[0]",
]


@pytest.mark.parametrize("code", REFUSED)
def test_it_refuses(names, code):
    with pytest.raises((RuntimeError, TypeError, UserWarning), match=REFUSED[code]):
        exec(code, names)


@pytest.mark.parametrize("code", ON_THE_DEVICE + ON_THE_HOST)
def test_it_allows_and_puts_the_result_in_its_place(names, code):
    result, there = eval(code, names), code in ON_THE_DEVICE

    assert (result.device.type, result.is_cuda, result.is_cpu) == ("cuda" if there else "cpu", there, not there)
    assert (names["here"].device.type, names["there"].device.type) == ("cpu", "cuda")


def test_a_move_makes_a_copy(names):
    names["there"].cpu().zero_()
    names["here"].zero_()
    assert names["there"].tolist() == [0, 1, 2]
