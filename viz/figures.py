"""Stick figures on a floor, drawn large and reduced so that their edges are smooth."""

import numpy as np
from PIL import Image, ImageDraw

from skelbbc.motion.parts import sides
from skelbbc.motion.skeleton import Skeleton
from skelbbc.viz.camera import Camera

Colour = tuple[int, int, int]

STAGE: Colour = (244, 244, 248)
GRID: Colour = (208, 213, 223)
SHADOW: Colour = (220, 224, 232)
GHOST: Colour = (184, 190, 203)
# Left, right and neutral, for the first person and the second. Further persons take them in turn.
LIMBS: tuple[dict[str, Colour], ...] = (
    {"left": (24, 116, 205), "right": (236, 130, 20), "": (52, 61, 80)},
    {"left": (16, 160, 140), "right": (196, 82, 160), "": (112, 104, 128)},
)
_ZOOM = 3


def present(poses: np.ndarray) -> np.ndarray:
    """(...) for poses (..., joints, axes): an absent person is all zeros."""
    return np.asarray(poses.any((-2, -1)))


class Stage:
    """Draws single frames of one skeleton through one camera."""

    def __init__(self, skeleton: Skeleton, camera: Camera) -> None:
        self.skeleton, self.camera = skeleton, camera
        self.sides = sides(skeleton.joints)
        self.heads = [number for number, name in enumerate(skeleton.joints) if name.lower().endswith("head")]
        self.stroke = float(np.clip(0.017 * camera.body * camera.scale, 2, 5.5))
        self.floor = Image.new("RGB", (camera.size[0] * _ZOOM, camera.size[1] * _ZOOM), STAGE)
        pen = ImageDraw.Draw(self.floor)
        for start, end in camera.project(camera.grid):
            _line(pen, start, end, 1, GRID)

    def draw(self, poses: np.ndarray, ghosts: np.ndarray | None = None) -> Image.Image:
        """One frame's `poses` (persons, joints, axes), in front of the faint `ghosts`."""
        image = self.floor.copy()
        pen = ImageDraw.Draw(image)
        if poses.shape[-1] == 3:
            self._silhouettes(pen, self.camera.shadow(poses[present(poses)]), SHADOW, heads=False)
        if ghosts is not None:
            self._silhouettes(pen, self.camera.project(ghosts[present(ghosts)]), GHOST, heads=True)
        spots, parents = self.camera.project(poses), self.skeleton.parents
        bones = [
            (person, joint, parent if parent >= 0 else joint)
            for person in np.flatnonzero(present(poses))
            for joint, parent in enumerate(parents)
        ]
        for person, joint, parent in sorted(bones, key=lambda bone: -spots[bone[0], bone[1:], 2].sum()):
            colours = LIMBS[person % len(LIMBS)]
            _line(pen, spots[person, parent], spots[person, joint], self.stroke, colours[self.sides[joint]])
            for end in (parent, joint):
                _disc(pen, spots[person, end], self._radius(end), colours[self.sides[end]])
        return image.reduce(_ZOOM)

    def _radius(self, joint: int) -> float:
        return self.stroke * (2.6 if joint in self.heads else 0.75)

    def _silhouettes(self, pen: ImageDraw.ImageDraw, spots: np.ndarray, colour: Colour, *, heads: bool) -> None:
        for pose in spots:
            for joint, parent in enumerate(self.skeleton.parents):
                _disc(pen, pose[joint], self._radius(joint) if heads else self.stroke / 2, colour)
                if parent >= 0:
                    _line(pen, pose[parent], pose[joint], self.stroke, colour)


def _line(pen: ImageDraw.ImageDraw, start: np.ndarray, end: np.ndarray, width: float, colour: Colour) -> None:
    pen.line([round(_ZOOM * value) for value in (*start[:2], *end[:2])], fill=colour, width=round(_ZOOM * width))


def _disc(pen: ImageDraw.ImageDraw, spot: np.ndarray, radius: float, colour: Colour) -> None:
    x, y, reach = (round(_ZOOM * value) for value in (spot[0], spot[1], radius))
    pen.ellipse((x - reach, y - reach, x + reach, y + reach), fill=colour)
