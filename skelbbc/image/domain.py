"""Images as a domain."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from skelbbc.core.domain import Corruption, DistanceForm, Domain, LocalThreat, window
from skelbbc.core.errors import DataError, UsageError
from skelbbc.core.generators import PerExampleGenerator
from skelbbc.core.json_types import JsonObject
from skelbbc.core.threats import Linf, Restriction, Threat
from skelbbc.image import corruptions
from skelbbc.image.augment import crop, flip, shrink
from skelbbc.image.distance import ImageDistance
from skelbbc.image.perception import Perception, find_perception
from skelbbc.image.small import SmallImageNetwork

_BUDGETS = {"linf": "8/255", "l2": "128/255", "l1": "12"}
# BBC's λ is set for motion. With this factor it gives chains on images about the same pull towards the clean example.
_PAPER_SCALE = 0.05


@dataclass(frozen=True)
class Border(Restriction):
    """Confines an attack to a frame around the image. Give it to an attack as `restriction`.

    Args:
        width: The frame's width, as a fraction of the image's shorter side. It is at least one pixel.

    Example:
        >>> int(Border(0.1).movable(torch.zeros(1, 3, 10, 10)).sum())  # 10² − 8² pixels
        36
    """

    width: float = 0.1

    def movable(self, clean: Tensor) -> Tensor:
        pixels = max(1, round(self.width * min(clean.shape[2:])))
        frame = torch.ones(clean.shape[2:], dtype=torch.bool, device=clean.device)
        frame[pixels:-pixels, pixels:-pixels] = False
        return frame

    def describe(self) -> JsonObject:
        return {"border": self.width}


@dataclass(frozen=True)
class ImageDomain(Domain):
    """Images, as attacks, defences and evaluations need to know them.

    A batch is float32 `(images, channels, height, width)` in [0, 1], so normalise inside the model.

    Args:
        flips: Whether a mirrored image keeps its class, so that training may mirror it. Digits do not.
        perception: The network whose features the perceptual distance compares. `perceiving` sets it. The default is
            an ImageNet ResNet-18, which is downloaded when the distance is first needed.

    Example:
        >>> domain = ImageDomain()
        >>> domain.format_threat(domain.threat())
        'L∞ 8/255'
    """

    noun: ClassVar[str] = "image"
    subject: ClassVar[str] = "images"
    layout: ClassVar[str] = "NCHW"
    other_layouts: ClassVar[tuple[str, ...]] = ("NHWC",)
    units: ClassVar[str] = "intensity"

    flips: bool = True
    perception: Perception | None = field(default=None, compare=False, repr=False)

    @property
    def unit(self) -> float:
        return 0.25

    def check(self, inputs: Tensor) -> None:
        if inputs.ndim != 4 or inputs.shape[1] not in (1, 3) or not inputs.is_floating_point():
            raise DataError(
                "Images must be a float tensor (images, 1 or 3 channels, height, width), "
                f"not {inputs.dtype} {tuple(inputs.shape)}."
            )
        if not ((inputs >= 0) & (inputs <= 1)).all():
            raise DataError(
                f"Images must lie in [0, 1], but these run from {inputs.min():.4g} to {inputs.max():.4g}. "
                "Divide bytes by 255, and normalise inside the model."
            )

    def constrain(self, moved: Tensor, clean: Tensor) -> Tensor:
        return moved.clamp(0, 1)

    def perceiving(self, network: str, victim: nn.Module) -> tuple["ImageDomain", str]:
        found = find_perception(network, victim)
        return replace(self, perception=found), found.name

    def distance(self, clean: Tensor, recipe: DistanceForm = "paper") -> ImageDistance:
        perception = self.perception or find_perception("resnet18")
        return ImageDistance(clean, perception.to(clean.device), _PAPER_SCALE if recipe == "paper" else 1.0)

    def noise(self, like: Tensor) -> Tensor:
        return torch.rand_like(like)

    def augment(self, inputs: Tensor) -> Tensor:
        return crop(flip(inputs) if self.flips else inputs)

    def diversify(self, inputs: Tensor, streams: PerExampleGenerator) -> Tensor:
        return shrink(inputs, streams)

    def sizes(self, moved: Tensor, clean: Tensor) -> dict[str, Tensor]:
        """`psnr` is in decibels, and at most 100."""
        change = (moved - clean).flatten(1).abs()
        psnr = -10 * change.square().mean(1).clamp(min=1e-10).log10()
        return {"mean": change.mean(1), "max": change.amax(1), "l2": change.norm(dim=1), "psnr": psnr}

    def format_size(self, size: float) -> str:
        levels = 255 * size
        return f"{round(levels)}/255" if 0 < size < 1 and abs(levels - round(levels)) < 1e-6 else f"{size:.3g}"

    def threat(self, norm: str = "linf", eps: str | None = None, reach: str | None = None) -> Threat:
        """In L0, a value may change freely unless there is a `reach`."""
        norm = norm.lower()
        threat = super().threat(norm, _BUDGETS.get(norm) if eps is None else eps, reach or {"l0": "1"}.get(norm))
        if isinstance(threat, Linf) and threat.eps > 1:
            raise UsageError(f"Images lie in [0, 1], so a value changes by at most 1. Did you mean {threat.eps:g}/255?")
        return threat

    def coarse(self, shape: torch.Size, factor: int) -> tuple[int, ...]:
        """At its coarsest it keeps the columns apart, for the vertical stripes that Square starts from."""
        channels, height, width = shape
        return channels, math.ceil(height / factor), width if factor >= shape.numel() else math.ceil(width / factor)

    def patch(self, clean: Tensor, share: float, streams: PerExampleGenerator) -> Tensor:
        """A square, with one sign for each channel."""
        _, channels, height, width = clean.shape
        side = min(height, width, max(1, round(math.sqrt(share * height * width))))
        draws = streams.uniform((2 + channels,)).double()
        rows = window(torch.arange(height, device=clean.device), side, draws[:, 0])
        columns = window(torch.arange(width, device=clean.device), side, draws[:, 1])
        square = rows[:, None, :, None] & columns[:, None, None]
        return square * (draws[:, 2:, None, None] - 0.5).sign().to(clean)

    def small_network(self, shape: torch.Size, classes: int, width: int, passing: float | None) -> SmallImageNetwork:
        return SmallImageNetwork(shape, classes, width, passing, self.unit)

    def corruptions(self) -> dict[str, tuple[str, Corruption]]:
        return corruptions.catalogue()

    def local_threats(self, shape: torch.Size) -> dict[str, LocalThreat]:
        return {"frame": LocalThreat("a frame, a tenth of the side wide", Border(), Linf(1.0))}

    def describe(self) -> JsonObject:
        return {"kind": "image", "flips": self.flips}

    @classmethod
    def from_description(cls, description: Mapping[str, Any]) -> "ImageDomain":
        return cls(description["flips"])
