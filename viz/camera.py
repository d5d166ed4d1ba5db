"""One steady orthographic camera that keeps whole clips in view. It assumes no unit of length."""

import math
from dataclasses import dataclass

import numpy as np

_AZIMUTH, _ELEVATION = math.radians(32), math.radians(14)
_MARGIN = 0.07  # of the picture's height, on every side


@dataclass(frozen=True)
class Camera:
    """Maps points in the world to pixels, with y down."""

    axes: np.ndarray  # (axes, 3): from the world to right, down and away
    middle: np.ndarray  # (3,): what is in the middle of the picture, along those axes
    scale: float  # pixels per unit of length
    body: float  # a typical pose's longest side, in the world
    size: tuple[int, int]
    grid: np.ndarray  # (lines, 2, axes): the floor's lines in the world

    @classmethod
    def framing(cls, poses: np.ndarray, height: int, widths: tuple[int, int]) -> "Camera":
        """Frame `poses` (poses, joints, axes) and the floor below them, in a picture with a width within `widths`."""
        if not len(poses):
            poses = np.zeros((1, *poses.shape[1:]))
        body = float(np.median(np.ptp(poses, axis=1).max(-1))) or 1.0
        points = poses.reshape(-1, poses.shape[-1])
        axes, grid = _axes(points.shape[-1]), _grid(points.min(0), points.max(0), body)
        seen = np.concatenate([points, grid.reshape(-1, len(axes))]) @ axes
        low, high = seen.min(0), seen.max(0)
        across, down = np.maximum(high - low, 0.1 * body)[:2]
        margins = 2 * _MARGIN * height
        scale = min((widths[1] - margins) / across, (height - margins) / down)
        width = max(widths[0], round(scale * across + margins))
        return cls(axes, (low + high) / 2, scale, body, (width, height), grid)

    def project(self, points: np.ndarray) -> np.ndarray:
        """(..., 3): pixels from the left and from the top, and a depth that grows with distance."""
        return (points @ self.axes - self.middle) * self.scale + (self.size[0] / 2, self.size[1] / 2, 0)

    def shadow(self, points: np.ndarray) -> np.ndarray:
        """Like `project`, for the spots on the floor straight below the points."""
        below = points.copy()
        below[..., 1] = self.grid[0, 0, 1]
        return self.project(below)


def _axes(count: int) -> np.ndarray:
    """A flat view of two axes, or a three-quarter view from above of someone who faces -z."""
    if count == 2:
        return np.array([[1.0, 0.0, 0.0], [0.0, -1.0, 0.0]])
    level = math.cos(_ELEVATION)
    away = np.array([-math.sin(_AZIMUTH) * level, -math.sin(_ELEVATION), math.cos(_AZIMUTH) * level])
    right = np.array([-math.cos(_AZIMUTH), 0.0, -math.sin(_AZIMUTH)])
    return np.stack([right, np.cross(away, right), away], -1)


def _grid(low: np.ndarray, high: np.ndarray, body: float) -> np.ndarray:
    """Square tiles under the box from `low` to `high`. Seen flat, the floor is a line with a tick for each tile."""
    tile = max(body / 6, float((high - low).max()) / 24)

    def edges(axis: int) -> np.ndarray:
        count = max(4, math.ceil((high[axis] - low[axis]) / tile))
        return (low[axis] + high[axis]) / 2 + tile * (np.arange(count + 1) - count / 2)

    xs, y = edges(0), low[1]
    if len(low) == 2:
        return np.array([[(xs[0], y), (xs[-1], y)], *([(x, y), (x, y - tile / 8)] for x in xs)])
    zs = edges(2)
    return np.array([[(x, y, zs[0]), (x, y, zs[-1])] for x in xs] + [[(xs[0], y, z), (xs[-1], y, z)] for z in zs])
