"""Clips side by side, as a looping GIF."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from skelbbc.core.errors import DataError, UsageError
from skelbbc.core.files import atomic
from skelbbc.motion.skeleton import Skeleton
from skelbbc.viz.camera import Camera
from skelbbc.viz.figures import GHOST, GRID, LIMBS, SHADOW, STAGE, Colour, Stage, present
from skelbbc.viz.text import Text

_PAPER: Colour = (255, 255, 255)
_INK: Colour = (28, 33, 46)
_MUTED: Colour = (92, 100, 118)
_ALARM: Colour = (204, 32, 44)
_HEIGHT, _WIDTHS = 380, (340, 480)  # of a panel's picture
_GAP = 14
_FASTEST = 50  # frames a second; browsers replace a delay below 20 ms with 100 ms


@dataclass(frozen=True)
class Panel:
    """A clip, with a title above it and a caption below."""

    clip: np.ndarray  # (persons, frames, joints, axes), y up
    title: str
    caption: str = ""
    alarm: bool = False  # the caption in a warning colour
    ghost: np.ndarray | None = None  # another clip, drawn faintly behind


def write_gif(
    path: Path, panels: Sequence[Panel], skeleton: Skeleton, *, fps: float = 30.0, heading: str = "", footer: str = ""
) -> None:
    """Play the panels side by side, through one steady camera that keeps all their motion in view.

    Three axes are seen from the front at three quarters, for people who face -z, and two axes flat. Above 50 frames a
    second, frames are skipped to keep the speed.
    """
    if not panels:
        raise UsageError("A GIF needs at least one panel.")
    if not 0.01 <= fps < math.inf:
        raise UsageError(f"The frame rate must be a number from 0.01 up, not {fps}.")
    poses = np.concatenate([clip[present(clip)] for clip in _checked(panels, skeleton)], dtype=np.float64)
    stage = Stage(skeleton, Camera.framing(poses, _HEIGHT, _WIDTHS))
    page, corners = _page(panels, stage.camera.size, heading, footer)
    palette = _palette()
    numbers, delays = _schedule(panels[0].clip.shape[1], fps)
    frames = []
    for number in numbers:
        for panel, corner in zip(panels, corners, strict=True):
            page.paste(
                stage.draw(panel.clip[:, number], None if panel.ghost is None else panel.ghost[:, number]), corner
            )
        frames.append(page.quantize(palette=palette, dither=Image.Dither.NONE))
    with atomic(path) as partial:
        frames[0].save(partial, "GIF", save_all=True, append_images=frames[1:], duration=delays, loop=0, optimize=False)


def _checked(panels: Sequence[Panel], skeleton: Skeleton) -> list[np.ndarray]:
    """All clips and ghosts, which must fit the skeleton and each other."""
    named = [(panel.title, clip) for panel in panels for clip in (panel.clip, panel.ghost) if clip is not None]
    joints, first = len(skeleton.joints), panels[0].clip
    for title, clip in named:
        if clip.shape[2:] not in ((joints, 2), (joints, 3)) or not clip.size:
            raise DataError(
                f"Panel '{title}': found a clip of shape {clip.shape}, but {skeleton.name} needs "
                f"(persons, frames, {joints}, 2 or 3)."
            )
        if clip.shape[1:] != first.shape[1:]:
            raise DataError(
                f"Panel '{title}': found {clip.shape[1]} frames and {clip.shape[3]} axes, but the first panel has "
                f"{first.shape[1]} and {first.shape[3]}. Clips that play together must agree."
            )
        if not np.isfinite(clip).all():
            raise DataError(f"Panel '{title}': the clip has coordinates that are NaN or infinite.")
    return [clip for _, clip in named]


def _page(
    panels: Sequence[Panel], size: tuple[int, int], heading: str, footer: str
) -> tuple[Image.Image, list[tuple[int, int]]]:
    """The page with all its text, and the top left corner of each panel's picture."""
    width, height = size
    lefts = [_GAP + number * (width + _GAP) for number in range(len(panels))]
    full = lefts[-1] + width + _GAP
    above = [
        [(Text.fitting(heading, full - 2 * _GAP, 20, bold=True), full // 2, _INK)],
        [
            (Text.fitting(panel.title, width, 16, bold=True), left + width // 2, _MUTED)
            for panel, left in zip(panels, lefts, strict=True)
        ],
    ]
    below = [
        [
            (Text.fitting(panel.caption, width, 17, bold=True), left + width // 2, _ALARM if panel.alarm else _INK)
            for panel, left in zip(panels, lefts, strict=True)
        ],
        [(Text.fitting(footer, full - 2 * _GAP, 14), full // 2, _MUTED)],
    ]
    rows = [*above, [], *below]  # the pictures fill the empty one
    heights = [max((text.height for text, _, _ in row), default=height) for row in rows]
    tops = np.cumsum([_GAP, *(each + _GAP // 2 if each else 0 for each in heights)]).tolist()
    page = Image.new("RGB", (full, tops[-1] + _GAP // 2), _PAPER)
    pen = ImageDraw.Draw(page)
    for row, top in zip(rows, tops, strict=False):
        for text, x, colour in row:
            text.draw(pen, x, top, colour)
    return page, [(left, tops[len(above)]) for left in lefts]


def _palette() -> Image.Image:
    """One palette for all frames, so that nothing flickers: every colour, and its blends with those it borders on."""
    blends = [(_PAPER, ink, 16) for ink in (_INK, _MUTED, _ALARM)] + [
        (STAGE, grey, 4) for grey in (GRID, SHADOW, GHOST)
    ]
    for limbs in LIMBS:
        blends += [(STAGE, colour, 12) for colour in limbs.values()]
        blends += [(GHOST, colour, 6) for colour in limbs.values()]
        blends += [(first, second, 6) for first, second in combinations(limbs.values(), 2)]
    colours = np.concatenate([np.linspace(first, second, steps) for first, second, steps in blends])
    palette = Image.new("P", (1, 1))
    palette.putpalette(np.unique(colours.round().astype(np.uint8), axis=0).tobytes())
    return palette


def _schedule(frames: int, fps: float) -> tuple[list[int], list[int]]:
    """The frames to show, and their delays in ms. GIFs count in 10 ms, so the times are rounded and not the delays."""
    shown = max(1, min(frames, math.floor(frames * _FASTEST / fps)))
    ticks = np.floor(np.linspace(0, 100 * frames / fps, shown + 1) + 0.5)
    return [number * frames // shown for number in range(shown)], [10 * max(2, int(each)) for each in np.diff(ticks)]
