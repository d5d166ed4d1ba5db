"""Skeleton motion as a domain."""

import dataclasses
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor

from skelbbc.core.domain import Corruption, DistanceForm, Domain, LocalThreat, checked_size, window
from skelbbc.core.errors import DataError, UsageError, choose
from skelbbc.core.examples import Batch
from skelbbc.core.generators import PerExampleGenerator
from skelbbc.core.json_types import JsonObject
from skelbbc.motion import augment, corruptions, measures, parts
from skelbbc.motion.distance import MotionDistance
from skelbbc.motion.kinematics import presence, smoothed
from skelbbc.motion.restriction import MotionRestriction
from skelbbc.motion.skeleton import Skeleton
from skelbbc.motion.small import SmallMotionNetwork

_SIZE_UNITS = {"m": {"mm": 1e-3, "cm": 1e-2, "m": 1.0}, "px": {"px": 1.0}}


@dataclass(frozen=True)
class MotionDomain(Domain):
    """Skeleton motion, as attacks, defences and evaluations need to know it.

    A batch is float32 `(clips, persons, frames, joints, axes)`, with y up. A person who is absent in a frame is all
    zeros there, and stays so. A store has its own domain, as `.domain`; make one for your own arrays.

    Args:
        skeleton: The joints and their tree.
        body_height: From the lowest joint to the highest, in `units`. Step sizes and percentages scale with it.
        units: `"m"` for metres, or `"px"` for keypoints from video.

    Example:
        >>> domain = MotionDomain(skelbbc.motion.NTU, body_height=1.6)
        >>> domain.parse_size("5mm"), domain.format_size(domain.parse_size("1%"))
        (0.005, '16 mm')
    """

    noun: ClassVar[str] = "clip"
    subject: ClassVar[str] = "motion"
    layout: ClassVar[str] = "NMTVC"
    other_layouts: ClassVar[tuple[str, ...]] = ("NCTVM", "NTVC", "NCTV", "NT(VC)")

    skeleton: Skeleton
    body_height: float = 1.6
    units: Literal["m", "px"] = "m"

    def __post_init__(self) -> None:
        if self.units not in _SIZE_UNITS or not 0 < self.body_height < math.inf:
            raise DataError(f"Motion needs a positive body height in m or px, not {self.body_height} {self.units}.")

    @property
    def unit(self) -> float:
        """A sixth of the body's height: the 0.267 m by which the published SMART and BBC programs divide HDM05."""
        return self.body_height / 6

    @property
    def axis_sizes(self) -> dict[str, int]:
        return {"V": len(self.skeleton.joints), "C": 3 if self.units == "m" else 2}

    def check(self, inputs: Tensor) -> None:
        if inputs.ndim != 5 or inputs.shape[-1] not in (2, 3) or not inputs.is_floating_point():
            raise DataError(
                "Motion must be a float tensor (clips, persons, frames, joints, 2 or 3 axes), "
                f"not {inputs.dtype} {tuple(inputs.shape)}."
            )
        if inputs.shape[3] != len(self.skeleton.joints):
            raise DataError(
                f"Found {inputs.shape[3]} joints, but skeleton {self.skeleton.name} has {len(self.skeleton.joints)}."
            )
        if not inputs.isfinite().all():
            raise DataError("A clip holds NaN or infinity. Interpolate lost joints, and give absent persons zeros.")
        if not presence(inputs).flatten(1).any(1).all():
            raise DataError("A clip is all zeros: nobody is in it.")

    def constrain(self, moved: Tensor, clean: Tensor) -> Tensor:
        return torch.where(presence(clean)[..., None, None], moved, 0)

    def constrain_gradient(self, gradient: Tensor, clean: Tensor) -> Tensor:
        return self.constrain(gradient, clean)

    def distance(self, clean: Tensor, recipe: DistanceForm = "paper") -> MotionDistance:
        scale = self.unit**-2
        if recipe == "paper":
            return MotionDistance(clean, self.skeleton, orders=(scale,) * 3, bones=scale)
        if recipe == "mse":  # each a plain mean: over its own differences and the axes, or over a bone for every joint
            _, _, frames, joints, axes = clean.shape
            orders = [scale * frames / (max(frames - order, 1) * axes) for order in (1, 2, 3)]
            return MotionDistance(clean, self.skeleton, orders=(0, *orders), bones=scale * (joints - 1) / joints)
        derivative = 1e-5 * scale / clean.shape[-1]  # a mean over the axes too
        return MotionDistance(clean, self.skeleton, orders=(0, *[derivative] * 3), bones=scale)

    def noise(self, like: Tensor) -> Tensor:
        """Uniform within one unit of the batch's mean pose, for those who are present in `like`."""
        mean_pose = like.sum((0, 1, 2)) / presence(like).sum().clamp(min=1)
        return self.constrain(mean_pose + self.unit * (2 * torch.rand_like(like) - 1), like)

    def augment(self, inputs: Tensor) -> Tensor:
        return self.augment_batch(Batch(inputs, torch.zeros(len(inputs)))).inputs

    def augment_batch(self, batch: Batch, kind: str = "default") -> Batch:
        chosen = choose("augmentation", kind, augment.KINDS)
        clips, extras = batch.inputs, dict(batch.extras)
        if "scores" in extras:  # they follow their frames and joints
            clips = torch.cat([clips, extras["scores"][..., None]], -1)
        if chosen.shortest < 1:
            clips = augment.crop(clips, chosen.shortest)
        if chosen.mirrors:
            clips = augment.mirror(clips, self.skeleton)
        if "scores" in extras:
            clips, extras["scores"] = clips[..., :-1], clips[..., -1]
        clips = augment.scale(augment.rotate(clips, chosen.yaw, chosen.tilt), chosen.size)
        if chosen.offset:
            clips = augment.offset_joints(clips, chosen.offset * self.body_height)
        return Batch(clips, batch.labels, extras)

    def diversify(self, inputs: Tensor, streams: PerExampleGenerator) -> Tensor:
        return augment.diversify(inputs, streams)

    def sizes(self, moved: Tensor, clean: Tensor) -> dict[str, Tensor]:
        return measures.sizes(moved, clean, self.skeleton)

    def parse_size(self, text: str) -> float:
        units = _SIZE_UNITS[self.units] | {"%": self.body_height / 100}
        match = re.fullmatch(r"\s*((?:\d+(?:\.\d*)?|\.\d+)(?:e[-+]?\d+)?)\s*([a-z]+|%)\s*", str(text).lower())
        if not match or match[2] not in units:  # a bare number or 8/255 could be any length
            raise UsageError(
                f"Cannot read the size '{text}'. Write a number and one of the units {', '.join(units)} "
                f"(of body height), such as 10{next(iter(units))}."
            )
        return checked_size(float(match[1]) * units[match[2]], text)

    def format_size(self, size: float) -> str:
        unit, length = self.display_unit
        return f"{float(f'{size / length:.3g}'):g} {unit}"

    @property
    def budget(self) -> float:
        return 0.01 if self.units == "m" else 0.006 * self.body_height

    def blur(self, inputs: Tensor, width: int) -> Tensor:
        return smoothed(inputs, presence(inputs), width)

    def coarse(self, shape: torch.Size, factor: int) -> tuple[int, ...]:
        return shape[0], math.ceil(shape[1] / factor), *shape[2:]

    def patch(self, clean: Tensor, share: float, streams: PerExampleGenerator) -> Tensor:
        """One person's neighbouring joints over a run of frames, with one sign for each axis.

        Windows are long in time, as a joint's gradient changes slowly.
        """
        _, _, frames, joints, axes = clean.shape
        width = min(joints, max(1, round(joints * share**0.75)))
        duration = min(frames, max(1, round(frames * joints * share / width)))

        draws = streams.uniform((3 + axes,)).double()
        seen = presence(clean).any(2)
        person = seen & (seen.cumsum(1) == 1 + (draws[:, 2] * seen.sum(1)).long()[:, None])
        when = person[..., None] & window(torch.arange(frames), duration, draws[:, 0])[:, None]
        where = window(self.skeleton.walk.argsort(), width, draws[:, 1])[..., None] * (draws[:, None, 3:] - 0.5).sign()
        return (when.to(clean)[..., None] * where.to(clean).flatten(1)[:, None, None]).view_as(clean)

    def points(self, clean: Tensor) -> Tensor:
        return presence(clean).sum((1, 2)) * clean.shape[3]

    def small_network(self, shape: torch.Size, classes: int, width: int, passing: float | None) -> SmallMotionNetwork:
        return SmallMotionNetwork(shape, classes, width, passing, self.unit)

    def corruptions(self) -> dict[str, tuple[str, Corruption]]:
        return corruptions.catalogue(self.budget / 2, self.format_size(self.budget / 2))

    def local_threats(self, shape: torch.Size) -> dict[str, LocalThreat]:
        found = {
            limb: LocalThreat(f"the {limb.replace('_', ' ')} alone", MotionRestriction(self.skeleton, joints=joints))
            for limb, joints in parts.limbs(self.skeleton).items()
        }
        count = max(1, shape[1] // 12)
        middle = MotionRestriction(self.skeleton, frames=tuple(range(shape[1] // 2, shape[1] // 2 + count)))
        return {**found, "frames": LocalThreat(f"{count} frames in the middle alone", middle)}

    @property
    def display_unit(self) -> tuple[str, float]:
        """The unit that sizes are shown in, and its length in the data's units."""
        return next(iter(_SIZE_UNITS[self.units].items()))

    def describe(self) -> JsonObject:
        return {"kind": "motion", **dataclasses.asdict(self)}

    @classmethod
    def from_description(cls, description: Mapping[str, Any]) -> "MotionDomain":
        return cls(Skeleton(**description["skeleton"]), description["body_height"], description["units"])
