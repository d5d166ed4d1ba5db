"""How attacks and samplers get their model: a frozen copy, in its faster folded form where it has one."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal, TypeVar, overload

import numpy as np
import torch
from torch import Tensor, nn

from skelbbc.core.allocator import keep_freed_memory
from skelbbc.core.capabilities import can_fold
from skelbbc.core.errors import UsageError, choose
from skelbbc.core.recurrent import compact_weights

M = TypeVar("M", bound=nn.Module)


@dataclass(frozen=True, kw_only=True)
class FastPath:
    """How `freeze` treats the models that have a `folded()` form. Verdicts never come from that form."""

    enabled: bool = True
    compile: bool = True  # with torch.compile on CUDA; on a CPU, whether the kernels may be built and used
    bfloat16: bool | None = None  # None leaves it to a measurement, which each attack and training job makes


_fast_path: ContextVar[FastPath | None] = ContextVar("fast_path", default=None)


def fast_path_settings() -> FastPath:
    return _fast_path.get() or FastPath()


@contextmanager
def fast_path(**settings: bool | None) -> Iterator[None]:
    """Change some of `FastPath`'s settings within the block. The others keep the values of the enclosing block.

    Args:
        **settings: `enabled`, whether to use faster forms at all; `compile`, whether they may use compiled code; and
            `bfloat16`, whether they compute in that type. With its default, `None`, `freeze` gives float32, and
            attacks and training take their gradients in bfloat16 on a CPU where that is faster and as good.

    Example:
        >>> with fast_path(bfloat16=True), fast_path(compile=False):
        ...     fast_path_settings()
        FastPath(enabled=True, compile=False, bfloat16=True)
    """
    outer = fast_path_settings()
    for name, value in settings.items():
        choose("fast path setting", name, asdict(outer))
        if value is None and name == "bfloat16":
            continue
        if not isinstance(value, int | np.bool_) or value not in (True, False):
            raise UsageError(f"The fast path setting {name} must be True or False, not {value!r}.")
    changes: dict[str, Any] = {name: None if value is None else bool(value) for name, value in settings.items()}
    token = _fast_path.set(replace(outer, **changes))
    try:
        yield
    finally:
        _fast_path.reset(token)


@overload
def freeze(model: M, *, fold: Literal[False]) -> M: ...
@overload
def freeze(model: nn.Module, *, fold: bool = True) -> nn.Module: ...
def freeze(model: nn.Module, *, fold: bool = True) -> nn.Module:
    """Copy a model for an attack or a sampler: in eval mode, and with no weight gradients.

    Args:
        model: The classifier. It is left as it is.
        fold: Whether to use the model's faster `folded()` form, if it has one and `fast_path` allows it.

    Returns:
        The frozen copy.

    Example:
        >>> model = nn.Linear(3, 2)
        >>> freeze(model).weight.requires_grad, model.weight.requires_grad
        (False, True)
    """
    kept = (value for module in model.modules() for value in vars(module).values() if isinstance(value, Tensor))
    with torch.no_grad():  # results that a module keeps, as `weight_norm` does, cannot be copied with their graph
        frozen = copy.deepcopy(model, {id(value): value.clone() for value in kept if not value.is_leaf}).eval()
    for weight in frozen.parameters():  # TorchScript refuses `requires_grad_`
        weight.requires_grad = False
    if fold and fast_path_settings().enabled:
        keep_freed_memory()
        frozen = frozen.folded().eval().requires_grad_(False) if can_fold(frozen) else frozen
    for module in frozen.modules():
        if isinstance(module, nn.RNNBase):  # cuDNN gives input gradients only in train mode
            module.dropout, module.training = 0.0, True
        elif getattr(module, "original_name", "") in ("RNN", "GRU", "LSTM") and not getattr(module, "dropout", 1):
            module.train()  # TorchScript, whose dropout is a constant
    compact_weights(frozen)
    return frozen
