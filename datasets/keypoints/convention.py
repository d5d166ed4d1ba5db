"""The units, axes and order of joints that a store's files had, for arrays that do not state their own."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from skelbbc.core.errors import UsageError
from skelbbc.datasets.catalog.spec import StoreSpec
from skelbbc.datasets.formats.recording import Floats, Integers, Recording
from skelbbc.datasets.options import METRES
from skelbbc.datasets.store.reader import SourceLayout
from skelbbc.datasets.transforms.coordinates import UPRIGHT, Convention, scores_of


@dataclass(frozen=True, kw_only=True)
class KeypointConvention(Convention):
    """A store's joints are `((keypoints[..., columns, :axes] - shift) * scale) @ turn.T`."""

    columns: Integers  # where the keypoints have each of the skeleton's joints
    shift: Floats
    scale: Floats
    turn: Floats
    in_pixels: bool
    most_persons: int
    has_scores: bool  # the store has
    needs_scores: bool  # the model takes them

    @classmethod
    def of(cls, spec: StoreSpec, source: SourceLayout) -> Self:
        """That which `source` undoes, but for the units, the image size and the up axis that `spec` changes."""
        persons, _, joints, axes = spec.shape
        matrix = np.array(source.get("matrix") or np.eye(axes))
        stored = cls(
            spec.domain.skeleton,
            spec.options.fps or spec.record["fps"],
            columns=np.argsort(source.get("order") or range(joints)),
            shift=np.array(source.get("shift") or np.zeros(axes)),
            scale=1 / np.abs(matrix).max(0),
            turn=np.sign(matrix),
            in_pixels=spec.domain.units == "px",
            most_persons=persons,
            has_scores=spec.record["has_scores"],
            needs_scores=spec.needs_scores,
        )
        return stored._changed(spec)

    def _changed(self, spec: StoreSpec) -> Self:
        changes, turn, scale = spec.changes, self.turn, self.scale
        if (changes.units or changes.pixels) and (changes.units in (None, "px")) != self.in_pixels:
            raise UsageError(f"This run was trained on {self.axes} axes in {self.units}, so those units do not fit.")
        if changes.up and "xyz".index(changes.up[-1]) >= self.axes:
            raise UsageError("This run's clips have only x and y, so z cannot be up.")
        order = ["xyz".index(name) for name in self.axis_names(spec)]
        if changes.up:
            turn = np.array(UPRIGHT[changes.up], dtype=np.float64)[: self.axes, order]
        if changes.pixels:
            scale = np.array(changes.pixels, dtype=np.float64)[order]
        elif (units := changes.units) is not None:
            scale = np.full(self.axes, METRES.get(units, 1.0) if isinstance(units, str) else units)
        return replace(self, turn=turn, scale=scale)

    def axis_names(self, spec: StoreSpec) -> list[str]:
        """In the keypoints' order. Some tools put y first."""
        upright = np.array(UPRIGHT[spec.record["options"].get("up") or "y"])[:2, :2]
        y_first = self.axes == 2 and not np.array_equal(np.abs(upright), np.abs(self.turn))
        return ["y", "x"] if y_first else ["x", "y", "z"][: self.axes]

    @property
    def axes(self) -> int:
        return len(self.scale)

    @property
    def units(self) -> str:
        return "px" if self.in_pixels else "m"

    @property
    def persons(self) -> int:
        return self.most_persons

    def select(self, source: object, recording: Recording) -> Recording:
        joints, scores = recording.joints[:, :, self.columns, : self.axes], None
        if self.in_pixels:
            joints[(joints == -1).all(-1)] = np.nan
        if self.shift.any():  # after which a lost joint would no longer be zero
            joints[~joints.any(-1)] = np.nan
        if self.has_scores:
            scores = recording.joints[..., -1] if self.needs_scores else scores_of(recording, self.axes)
            scores = np.ones(joints.shape[:3]) if scores is None else scores[:, :, self.columns]
        return replace(recording, joints=joints, scores=scores)

    def convert(self, recording: Recording) -> Floats:
        with np.errstate(all="ignore"):
            return ((recording.joints - self.shift) * self.scale) @ self.turn.T

    def restore(self, joints: Floats) -> Floats:
        """Undoes `select` and `convert`."""
        return np.asarray((joints @ self.turn / self.scale + self.shift)[..., np.argsort(self.columns), :])
