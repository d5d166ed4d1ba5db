"""Shapes as pixels, quickly enough for a film: drawn large, and reduced so that their edges are smooth."""

import numpy as np
from PIL import Image, ImageDraw

from skelbbc.viz.colours import PAPER
from skelbbc.viz.shapes import Drawing
from skelbbc.viz.text import font


def paint(drawing: Drawing, size: tuple[int, int], density: int = 1) -> Image.Image:
    """With `density` pixels for each of the drawing's."""
    fine = 3 if density == 1 else 2
    zoom = fine * density
    image = Image.new("RGB", (zoom * size[0], zoom * size[1]), PAPER)
    pen = ImageDraw.Draw(image)
    for plate in drawing.plates:
        pen.polygon((zoom * plate.corners).ravel().tolist(), fill=plate.colour)
    rows = (drawing.strokes * np.repeat([zoom, 1], [5, 3])).round().astype(int)
    for x0, y0, x1, y1, width, *colour in rows.tolist():
        fill, reach = tuple(colour), (width - 1) // 2
        pen.line((x0, y0, x1, y1), fill, width)
        for x, y in {(x0, y0), (x1, y1)}:
            pen.ellipse((x - reach, y - reach, x + reach, y + reach), fill)
    image = image.reduce(fine)
    pen = ImageDraw.Draw(image)
    for label in drawing.labels:
        place = round(density * label.x), round(density * label.baseline)
        pen.text(place, label.text, label.colour, font(density * label.size, label.bold), anchor="ms")
    return image
