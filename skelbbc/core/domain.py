"""The contract that holds everything that differs between kinds of input."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import ClassVar, Literal, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from skelbbc.core.errors import UsageError, choose
from skelbbc.core.examples import Batch
from skelbbc.core.generators import PerExampleGenerator
from skelbbc.core.small import SmallNetwork
from skelbbc.core.threats import L0, THREATS, Restriction, Threat

Recipe = Literal["paper", "authors"]
DistanceForm = Literal["paper", "authors", "mse"]
Corruption = Callable[[Tensor, PerExampleGenerator], Tensor]  # spoils a batch, as the world might without an attacker

PERCEPTIONS = "auto", "resnet18", "victim"  # see `perceiving`; any other is a weights file

_BUDGETS = {"linf": 1, "l2": 20, "l1": 100}  # in multiples of the L∞ one
_CHANGED_COORDINATES = 10
_LARGEST_SIZE = 1e15  # far beyond any data, and sums of its square are still finite in float32


class LocalThreat(NamedTuple):
    """An attacker who is confined to a part of each example."""

    title: str
    restriction: Restriction
    threat: Threat | None = None  # its own budget, if it has one


class Distance(Protocol):
    """A perceptual distance from a fixed batch of clean examples."""

    def __call__(self, moved: Tensor) -> Tensor:
        """One differentiable value per example."""

    def value_and_gradient(self, moved: Tensor) -> tuple[Tensor, Tensor]:
        """The values and their gradients, with no autograd graph."""


def window(places: Tensor, size: int, draws: Tensor) -> Tensor:
    """(examples, places): true on `size` consecutive ones of `places`, from where a draw between 0 and 1 falls."""
    offsets = places.to(draws.device) - (draws[:, None] * (len(places) - size + 1)).long()
    return (offsets >= 0) & (offsets < size)


def checked_size(size: float, text: str) -> float:
    """The `size` that was read from `text`, unless it is too large to compute with."""
    if abs(size) > _LARGEST_SIZE:
        raise UsageError(f"The size '{text}' is too large: a size must be finite, and at most {_LARGEST_SIZE:g}.")
    return size


class Domain(ABC):
    """What training, samplers, defences and generic attacks may know about their inputs.

    A store has its own, as `.domain`. For arrays, make a `MotionDomain` or an `ImageDomain`.

    Example:
        >>> domain = skelbbc.open_data("synthetic").domain
        >>> domain.format_threat(domain.threat("l2", "5cm"))
        'L2 50 mm'
    """

    noun: ClassVar[str] = "example"  # what messages call one input
    subject: ClassVar[str] = "examples"  # and the data as a whole
    layout: ClassVar[str] = ""  # a letter for each axis of a batch
    other_layouts: ClassVar[tuple[str, ...]] = ()  # in which people often keep such data

    @property
    def axis_sizes(self) -> dict[str, int]:
        """The usual lengths of those axes that tell one layout from another, by letter."""
        return {}

    @property
    @abstractmethod
    def unit(self) -> float:
        """The typical spread of a coordinate. Step sizes are multiples of it, so they suit any scale of data."""

    @abstractmethod
    def check(self, inputs: Tensor) -> None:
        """Raise `DataError` unless `inputs` is a batch of this domain."""

    @abstractmethod
    def constrain(self, moved: Tensor, clean: Tensor) -> Tensor:
        """The nearest valid inputs that perturbing `clean` can give."""

    def constrain_gradient(self, gradient: Tensor, clean: Tensor) -> Tensor:
        """The gradient with zeros on the coordinates that can never move."""
        return gradient

    @abstractmethod
    def distance(self, clean: Tensor, recipe: DistanceForm = "paper") -> Distance:
        """The perceptual distance from `clean`, in a form that BBC's `distance` names. Lengths count in `unit`s."""

    def perceiving(self, network: str, victim: nn.Module) -> tuple["Domain", str | None]:
        """This domain with the named network's features behind `distance`, and that network's full name."""
        if network != "auto":
            raise UsageError(f"The distance between {self.noun}s uses no network, so perception cannot be set.")
        return self, None

    @abstractmethod
    def noise(self, like: Tensor) -> Tensor:
        """Valid inputs of pure noise, for chains to start from."""

    @abstractmethod
    def augment(self, inputs: Tensor) -> Tensor:
        """Random variants with the same labels."""

    def augment_batch(self, batch: Batch, kind: str = "default") -> Batch:
        """`augment`, or another `kind` that the domain offers, with the metadata kept in step."""
        return replace(batch, inputs=choose("augmentation", kind, {"default": self.augment})(batch.inputs))

    def diversify(self, inputs: Tensor, streams: PerExampleGenerator) -> Tensor:
        """A mild random transform of each example, through which an attack can take gradients."""
        raise UsageError(f"There is no random transform of {self.subject}, and DIM needs one.")

    @abstractmethod
    def sizes(self, moved: Tensor, clean: Tensor) -> dict[str, Tensor]:
        """Named measures of how perceptible each example's perturbation is, in the data's units."""

    def parse_size(self, text: str) -> float:
        """A size as a user writes it, in the data's units. Data without a unit takes `0.03` or `8/255`."""
        numerator, slash, denominator = str(text).replace(" ", "").partition("/")
        try:
            size = float(numerator) / float(denominator if slash else 1)
        except (ValueError, ZeroDivisionError):
            size = math.nan
        if math.isnan(size):
            raise UsageError(f"Cannot read the size '{text}'. Write a number or a fraction, such as 8/255.")
        return checked_size(size, text)

    def format_size(self, size: float) -> str:
        return f"{size:.3g}"

    @property
    def budget(self) -> float:
        """The default L∞ budget."""
        return 8 / 255

    def threat(self, norm: str = "linf", eps: str | None = None, reach: str | None = None) -> Threat:
        """A threat model in a user's words. L0 counts coordinates, each of which moves by at most `reach`."""
        if (kind := choose("norm", norm.lower(), THREATS)) is not L0:
            if reach is not None:
                raise UsageError("A reach goes only with the norm l0.")
            return kind(_BUDGETS[norm.lower()] * self.budget if eps is None else self.parse_size(eps))
        if eps is not None and not str(eps).strip().isdecimal():
            raise UsageError(f"An l0 budget is a number of coordinates, such as 10, not '{eps}'.")
        count = _CHANGED_COORDINATES if eps is None else int(checked_size(float(eps), eps))
        return L0(count, self.unit if reach is None else self.parse_size(reach))

    def checked_threat(self, threat: Threat | None, eps: float | str | None = None, norm: str | None = None) -> Threat:
        """The threat model that a caller means by either `threat`, or `eps` and `norm`. With none, the default."""
        if threat is None:
            if eps is None or isinstance(eps, str):
                return self.threat(norm or "linf", eps)
            return replace(self.threat(norm or "linf"), eps=eps)
        if not isinstance(threat, Threat):
            raise UsageError(f"A threat must be such as Linf('5mm'), not {threat!r}. For a budget alone, give eps=.")
        if eps is not None or norm is not None:
            raise UsageError("Give either threat=, or eps= and norm=, but not both.")
        if threat.written is not None:
            self.threat(threat.norm if threat.norm in THREATS else "linf", threat.written)  # refuses a foreign unit
        return threat

    def format_threat(self, threat: Threat) -> str:
        if isinstance(threat, L0):
            return f"L0 {threat.eps:g} coordinates of up to {self.format_size(threat.reach)}"
        return f"{type(threat).__name__.replace('inf', '∞')} {self.format_size(threat.eps)}"

    def blur(self, inputs: Tensor, width: int) -> Tensor:
        """A Gaussian filter of `width` taps along time, where there is time."""
        return inputs

    def coarse(self, shape: torch.Size, factor: int) -> tuple[int, ...]:
        """An example's shape at a resolution `factor` times lower, along the axes on which gradients are smooth."""
        return tuple(shape)

    def patch(self, clean: Tensor, share: float, streams: PerExampleGenerator) -> Tensor:
        """For each example, ±1 on a random window that covers about this fraction of it, and 0 elsewhere."""
        places = torch.arange(clean[0].numel(), device=clean.device)
        inside = window(places, max(1, round(share * len(places))), streams.uniform().double())
        return (inside * streams.fold_in("sign").rough((1,)).sign()).view_as(clean).to(clean)

    def points(self, clean: Tensor) -> Tensor:
        """For each example, the points over which a certified radius is a root mean square. With 1, it is in L2."""
        return clean.new_ones(len(clean))

    def small_network(self, shape: torch.Size, classes: int, width: int, passing: float | None) -> SmallNetwork:
        """For examples of this shape. It decodes if given `passing`, the fraction of its input that it keeps."""
        raise UsageError(f"There is no small network for {self.subject}, and this defence needs one.")

    def corruptions(self) -> dict[str, tuple[str, Corruption]]:
        """Corruptions by name, with their titles. `noise` is what a sensor adds."""
        return {}

    def local_threats(self, shape: torch.Size) -> dict[str, LocalThreat]:
        """Parts of an example of this shape to which an attacker might be confined, by name."""
        return {}

    @abstractmethod
    def describe(self) -> Mapping[str, object]:
        """JSON data that is equal for equal domains."""


def check_domain(domain: object) -> None:
    """For the mistake of giving a store, a skeleton or a model in its place."""
    if not hasattr(domain, "constrain"):
        raise UsageError(
            f"This needs a domain, not a {type(domain).__name__}. Give a store's `.domain`, or for arrays one such as "
            "MotionDomain(SKELETONS['ntu']) or ImageDomain()."
        )
