"""Taking a frozen model's input gradients in bfloat16. A pass that takes no gradient stays in float32."""

import copy
from functools import partial

import torch
from torch import Tensor, nn

from skelbbc.core import machine
from skelbbc.core.trial import Trial

_GAIN = 1.2  # how many times faster bfloat16 must be, to be worth its rounding
# The least cosine between the gradients in the two precisions: for every example, and for the median one.
_WORST_COSINE, _USUAL_COSINE = 0.8, 0.95


class Bfloat16Switch:
    """A part of a frozen model that can compute in bfloat16 keeps one of these as an attribute."""

    def __init__(self) -> None:
        self.on = False
        self._copies: dict[torch.device, nn.Module] = {}

    def applies(self, inputs: Tensor) -> bool:
        return self.on and inputs.requires_grad and torch.is_grad_enabled()

    def copy_of(self, body: nn.Module, device: torch.device) -> nn.Module:
        """`body` in bfloat16. It is made at the first call."""
        if device not in self._copies:
            self._copies[device] = copy.deepcopy(body).bfloat16()
        return self._copies[device]


def switches_of(model: nn.Module) -> list[Bfloat16Switch]:
    return [each for module in model.modules() for each in vars(module).values() if isinstance(each, Bfloat16Switch)]


def set_bfloat16(model: nn.Module, on: bool) -> None:
    for switch in switches_of(model):
        switch.on = on


def cpu_is_faster_in_bfloat16() -> bool:
    """At one product. It is small, as a processor without bfloat16 takes over ten times as long for it."""
    square = torch.ones(256, 256, dtype=torch.float32, device="cpu")
    jobs = {"float32": square, "bfloat16": square.bfloat16()}
    return machine.fastest("a product", {name: partial(torch.mm, a, a) for name, a in jobs.items()}) == "bfloat16"


def is_faster_in_bfloat16(model: nn.Module, trial: Trial) -> bool:
    """For input gradients on a CPU. A small network is often faster in float32, even where a product is not."""
    if not (trial.inputs.is_cpu and switches_of(model) and cpu_is_faster_in_bfloat16()):
        return False

    def gradient(on: bool) -> None:
        set_bfloat16(model, on)
        try:
            trial.run(model)
        finally:
            set_bfloat16(model, False)

    jobs = {"float32": partial(gradient, False), "bfloat16": partial(gradient, True)}
    return machine.fastest(["precision", *trial.describe(model)], jobs, _GAIN) == "bfloat16"


def directions_agree(exact: Tensor, rounded: Tensor) -> bool:
    """Whether two batches of gradients point the same way. Two zeros do; NaN or infinity does not."""
    exact, rounded = exact.flatten(1).double(), rounded.flatten(1).double()
    lengths = exact.norm(dim=1), rounded.norm(dim=1)
    cosines = torch.where(lengths[0] + lengths[1] == 0, 1, (exact * rounded).sum(1) / (lengths[0] * lengths[1]))
    return bool((cosines >= _WORST_COSINE).all() and cosines.median() >= _USUAL_COSINE)
