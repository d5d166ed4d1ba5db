"""Faster forms of a frozen model that has no `folded()` of its own, for a CPU.

Nothing is known of such a model's code. So each form is a copy, and counts only if a trial gives the same results.
"""

import copy
from collections import Counter
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval, fuse_linear_bn_eval

from skelbbc.core import machine
from skelbbc.core.bfloat16 import Bfloat16Switch
from skelbbc.core.capabilities import has_victim
from skelbbc.core.errors import reason
from skelbbc.core.progress import log
from skelbbc.core.trial import Trial, TrialResult

# These very types only: a subclass, or a layer with a parametrisation, may compute anything.
_PRODUCTS = nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d
_NORMS = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d
# Of an example's largest logit, and of its gradient's length. Rounding may put a ReLU's input across zero.
_LOGITS, _GRADIENT = 1e-4, 0.02


class _Call(NamedTuple):
    layer: Any
    fed_by: Any  # the layer whose unchanged output it was given, if there is one


def _calls(model: nn.Module, trial: Trial) -> list[_Call]:
    """Of the products and the BatchNorms, in their order."""
    calls: list[_Call] = []
    latest: list[tuple[nn.Module, Tensor, int]] = []

    def note(layer: nn.Module, given: tuple[Tensor, ...], output: Tensor) -> None:
        unchanged = ((source, made) for source, made, version in latest if made._version == version)
        feeding = (source for source, made in unchanged if given and given[0] is made)
        calls.append(_Call(layer, next(feeding, None)))
        latest[:] = [(layer, output, output._version)]

    hooks = [each.register_forward_hook(note) for each in model.modules() if type(each) in _PRODUCTS + _NORMS]
    try:
        trial.run(model)
    finally:
        for hook in hooks:
            hook.remove()
    return calls


def _merge_norms(model: nn.Module, trial: Trial) -> None:
    """Into the product before it, where each of the two runs once."""
    calls = _calls(model, trial)
    runs = Counter(call.layer for call in calls)
    for norm, product in calls:
        if type(norm) not in _NORMS or type(product) not in _PRODUCTS or runs[norm] + runs[product] > 2:
            continue
        hooked = any(each._forward_hooks or each._forward_pre_hooks for each in (norm, product))
        if not hooked and norm.running_var is not None and norm.affine and len(product.weight) == norm.num_features:
            fuse = fuse_linear_bn_eval if type(product) is nn.Linear else fuse_conv_bn_eval
            fused = fuse(product, norm)
            product.weight, product.bias, norm.forward = fused.weight, fused.bias, nn.Identity().forward


def _channels_last(model: nn.Module, trial: Trial) -> None:
    """Giving each convolution its input so also serves 1×1 kernels, whose weights look alike in both layouts."""
    for layer in model.modules():
        if type(layer) is nn.Conv2d:
            layer.weight.data = layer.weight.data.contiguous(memory_format=torch.channels_last)
            layer.register_forward_pre_hook(_input_channels_last)


def _input_channels_last(layer: nn.Module, given: tuple[Tensor, ...]) -> Tensor:
    return given[0].contiguous(memory_format=torch.channels_last)


_Change = Callable[[nn.Module, Trial], None]


def _same(expected: TrialResult, found: TrialResult) -> bool:
    largest = expected.logits.nan_to_num(0, 0, 0).abs().amax(1, keepdim=True)
    if not (((found.logits - expected.logits).abs() <= _LOGITS * largest) | (found.logits == expected.logits)).all():
        return False
    if expected.gradient is None or found.gradient is None:
        return True
    errors, lengths = ((found.gradient - expected.gradient).flatten(1), expected.gradient.flatten(1))
    return bool((errors.norm(dim=1) <= _GRADIENT * lengths.norm(dim=1)).all())


def checked_form(model: nn.Module, trial: Trial, *changes: _Change) -> nn.Module:
    """A changed copy of the model; or the model itself, if that copy fails or gives other results."""
    if not changes:
        return model
    try:
        form, expected = copy.deepcopy(model), trial.run(model)
        for change in changes:
            change(form, trial)
        return form if _same(expected, trial.run(form, expected)) else model
    except Exception as error:  # such as a `view` of a channels-last tensor
        log.debug("A faster form of the model is not used (%s).", reason(error))
        return model


def tuned(model: nn.Module, trial: Trial) -> nn.Module:
    """The fastest of the model itself and its copies with BatchNorm merged in, in channels-last layout, or both."""
    kinds = {type(each) for each in model.modules()}
    forms: dict[str, tuple[_Change, ...]] = {"plain": ()}
    if kinds.intersection(_NORMS) and kinds.intersection(_PRODUCTS):
        forms["merged"] = (_merge_norms,)
    if nn.Conv2d in kinds:
        forms |= {f"{name}, channels last": (*changes, _channels_last) for name, changes in forms.items()}
    if len(forms) == 1:
        return model

    @cache
    def form(name: str) -> nn.Module:
        return checked_form(model, trial, *forms[name])

    def job(name: str) -> None:
        trial.run(form(name))

    return form(machine.fastest(["form", *trial.describe(model)], {name: partial(job, name) for name in forms}))


def add_bfloat16_switch(model: nn.Module, trial: Trial) -> None:
    """Let the classifier within a frozen model take gradients under autocast, once the switch is on.

    Its first and last products stay in float32, as bfloat16 rounds 3 m by up to 8 mm, and ties close logits.
    """
    inner = model
    while has_victim(inner) or (type(inner).__module__.startswith("skelbbc") and hasattr(inner, "model")):
        inner = inner.victim if has_victim(inner) else inner.get_submodule("model")
    layers = {each for each in inner.modules() if type(each) in _PRODUCTS}
    called = [call.layer for call in _calls(model, trial) if call.layer in layers] if len(layers) > 2 else []
    if len(set(called)) > 2:
        switch = vars(inner)["_bfloat16_switch"] = Bfloat16Switch()
        vars(inner)["forward"] = partial(_under_autocast, switch, inner.forward)
        for layer in {called[0], called[-1]}:
            layer.forward = partial(_in_float32, layer.forward)


def _under_autocast(switch: Bfloat16Switch, forward: Callable[..., object], *given: object, **named: object) -> object:
    with torch.autocast("cpu", torch.bfloat16, enabled=switch.on and torch.is_grad_enabled()):
        outputs = forward(*given, **named)
    return outputs.float() if isinstance(outputs, Tensor) and outputs.dtype == torch.bfloat16 else outputs


def _in_float32(forward: Callable[[Tensor], Tensor], input: Tensor) -> Tensor:
    if not torch.is_autocast_enabled("cpu"):
        return forward(input)
    with torch.autocast("cpu", enabled=False):
        return forward(input.float())
