"""What a model may offer beyond `forward`: a protocol for each capability, and a function that tests for it.

No model has to inherit from a protocol. Having the members is enough.

Use the functions, not `isinstance`. From Python 3.12 on, `isinstance` with a protocol ignores `__getattr__`, so it
misses whatever an `nn.Module` keeps as a submodule, a parameter or a buffer, and whatever a wrapper forwards.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Protocol, TypeGuard, cast

from skelbbc.core.annotations import parameters_of

if TYPE_CHECKING:
    import torch
    from torch import Tensor, nn
    from typing_extensions import TypeIs

    from skelbbc.core.domain import Domain
    from skelbbc.core.generators import PerExampleGenerator
    from skelbbc.core.threats import Threat


def _has_methods(model: object, *names: str) -> bool:
    return all(callable(getattr(model, name, None)) for name in names)


def _has_values(model: object, *names: str) -> bool:
    return all(getattr(model, name, None) is not None for name in names)


class Foldable(Protocol):
    """Has a faster form for eval mode, with the same outputs up to rounding. `freeze` uses it."""

    def folded(self) -> nn.Module: ...


def can_fold(model: object) -> TypeIs[Foldable]:
    return _has_methods(model, "folded")


class HasRejectionScore(Protocol):
    """Scores inputs, higher for those that should be rejected. `None` means that it has no score after all."""

    def rejection_score(self, inputs: Tensor, /) -> Tensor | None: ...


def has_rejection_score(model: object) -> TypeIs[HasRejectionScore]:
    """True of every `Defense`, as the base class has a method that returns `None`."""
    return _has_values(model, "rejection_score")  # one that cannot be called must fail, not be ignored


class HasParts(Protocol):
    """Names the classifiers within it, so that an evaluation can attack it through each."""

    def parts(self) -> Mapping[str, Callable[[Tensor], Tensor]]: ...


def has_parts(model: object) -> TypeIs[HasParts]:
    """Many skeleton models keep their body parts under this name, so only a method without arguments counts."""
    method = getattr(model, "parts", None)
    return inspect.ismethod(method) and all(each.default is not each.empty for each in parameters_of(method).values())


class HasVictim(Protocol):
    """Is built around another classifier."""

    victim: nn.Module


def has_victim(model: object) -> TypeIs[HasVictim]:
    return _has_methods(model, "victim")


class HasDomain(Protocol):
    """Knows what kind of data it takes."""

    domain: Domain


def has_domain(model: object) -> TypeIs[HasDomain]:
    return _has_values(model, "domain")


class Certifiable(Protocol):
    """Votes over Gaussian noise of standard deviation `sigma`. `draw` gives the logits under one draw of the noise."""

    domain: Domain

    @property
    def sigma(self) -> float: ...

    def draw(self, inputs: Tensor, streams: PerExampleGenerator, /) -> Tensor: ...


def is_certifiable(model: object) -> TypeIs[Certifiable]:
    return _has_methods(model, "draw") and hasattr(model, "sigma") and hasattr(model, "domain")


class HasCertificate(Protocol):
    """Can prove, without sampling, that its answer stays the same within a threat.

    `certified` gives a bool for each input, which is true only if no change within the threat alters the model's class.
    It does not say that the class is right. `certified_radius` gives, in float64, the largest budget in the threat's
    norm for which that is proved: at least `threat.eps` exactly where `certified` is true, and 0 where nothing is. With
    a `threshold`, both also prove that the answer is never rejected.
    """

    def covers(self, threat: Threat, /) -> bool: ...

    def certified(self, inputs: Tensor, threat: Threat, /, threshold: float | None = None) -> Tensor: ...

    def certified_radius(self, inputs: Tensor, threat: Threat, /, threshold: float | None = None) -> Tensor: ...


def has_certificate(model: object, threat: Threat) -> TypeGuard[HasCertificate]:
    """Whether the model can prove anything within threats of this kind.

    A proof is about the answers of the class that gives it. So none counts that a wrapper forwards, or that a model
    inherits whose answers a subclass, a patch or a hook may have changed.
    """
    classes = type(model).__mro__
    prover = next((place for place, each in enumerate(classes) if "certified" in vars(each)), None)
    if prover is None or not _has_methods(model, "covers", "certified", "certified_radius"):
        return False
    later = [getattr(model, "__dict__", {}), *map(vars, classes[:prover])]
    overridden = any(name in members for members in later for name in ("forward", "__call__", "rejection_score"))
    return not overridden and not has_hooks(model) and cast(HasCertificate, model).covers(threat)


def has_hooks(module: object) -> bool:
    """Whether a hook on this very module can change what it takes or gives."""
    return any(getattr(module, name, None) for name in ("_forward_hooks", "_forward_pre_hooks"))


class HasSeparateLogits(Protocol):
    """An ensemble whose members are each trained on a loss of their own."""

    def separate_logits(self, inputs: Tensor, /) -> Sequence[Tensor]: ...


def has_separate_logits(model: object) -> TypeIs[HasSeparateLogits]:
    return _has_methods(model, "separate_logits")


class HasFeatures(Protocol):
    """Gives its logits and its last latent features in one pass."""

    def logits_and_features(self, inputs: Tensor, /) -> tuple[Tensor, Tensor]: ...


def has_features(model: object) -> TypeIs[HasFeatures]:
    return _has_methods(model, "logits_and_features")


class HasBodyAndHead(Protocol):
    """Computes its logits in two steps, under the names that timm uses."""

    def forward_features(self, inputs: Tensor, /) -> Tensor: ...

    def forward_head(self, features: Tensor, /) -> Tensor: ...


def has_body_and_head(model: object) -> TypeIs[HasBodyAndHead]:
    return _has_methods(model, "forward_features", "forward_head")


class Resettable(Protocol):
    """Can draw its initial weights again, as torch's layers can."""

    def reset_parameters(self) -> None: ...


def can_reset(module: object) -> TypeIs[Resettable]:
    return _has_methods(module, "reset_parameters")


class HasInputDtype(Protocol):
    """Converts its input to this type before it computes."""

    input_dtype: torch.dtype


def has_input_dtype(model: object) -> TypeIs[HasInputDtype]:
    return _has_values(model, "input_dtype")


class HasLargestPass(Protocol):
    """Takes at most this many examples at a time."""

    largest_pass: int


def has_largest_pass(model: object) -> TypeIs[HasLargestPass]:
    return bool(getattr(model, "largest_pass", None))


# The rest are flags. A model that lacks the attribute counts as one that sets it to False.


def is_randomized(model: object) -> bool:
    """Whether it sets `randomized`, and so takes a `PerExampleGenerator` as the second argument of `forward`."""
    return bool(getattr(model, "randomized", False))


def shares_draws(model: object) -> bool:
    """Whether it sets `shares_draws`: one random draw serves a whole batch, so its examples are not independent."""
    return bool(getattr(model, "shares_draws", False))


def has_hidden_noise(model: object) -> bool:
    """Whether it sets `hidden_noise`: it stands for a model whose outputs vary, though that one does not say so."""
    return bool(getattr(model, "hidden_noise", False))
