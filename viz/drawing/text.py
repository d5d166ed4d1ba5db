"""Literal text, shrunk and wrapped to fit a width."""

import unicodedata
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from PIL import ImageFont

from skelbbc.viz.drawing.colours import Colour
from skelbbc.viz.drawing.shapes import Label


@cache
def font(size: int, bold: bool) -> ImageFont.FreeTypeFont:
    import matplotlib  # slow to import, and needed only for the font that it ships

    name = "DejaVuSans-Bold.ttf" if bold else "DejaVuSans.ttf"
    path = Path(matplotlib.get_data_path(), "fonts", "ttf", name)
    return ImageFont.truetype(str(path), size)  # pillow 10.1 takes no `Path`


def printable(text: str) -> str:
    """On one line, with a mark for each control character or undecodable byte, which no SVG may hold."""
    words = " ".join(text.split())
    return "".join("\ufffd" if unicodedata.category(sign) in ("Cc", "Cs", "Cn") else sign for sign in words)


@dataclass(frozen=True)
class Text:
    """Centred lines in one font. An empty text has no lines and no height."""

    lines: tuple[str, ...]
    size: int
    bold: bool

    @classmethod
    def fitting(cls, text: str, width: int, size: int, *, bold: bool = False) -> "Text":
        """Shrink `text` by up to a fifth to keep it on one line of `width` pixels, and wrap it if that fails."""
        rest = printable(text)
        sizes = range(size, round(0.8 * size) - 1, -1)
        size = next((each for each in sizes if font(each, bold).getlength(rest) <= width), sizes[-1])
        lines = []
        while rest:
            end = 1
            while end < len(rest) and font(size, bold).getlength(rest[: end + 1]) <= width:
                end += 1
            if end < len(rest) and " " in rest[: end + 1]:
                end = rest.rindex(" ", 0, end + 1)
            lines.append(rest[:end])
            rest = rest[end:].lstrip()
        return cls(tuple(lines), size, bold)

    @classmethod
    def stacked(cls, text: str, width: int, size: int) -> "Text":
        """As `fitting`, but the text's own line breaks stay."""
        parts = [cls.fitting(line, width, size) for line in text.splitlines()]
        lines = tuple(line for part in parts for line in part.lines)
        return cls(lines, min((part.size for part in parts), default=size), False)

    @property
    def font(self) -> ImageFont.FreeTypeFont:
        return font(self.size, self.bold)

    @property
    def height(self) -> int:
        return round(1.4 * self.size) * len(self.lines)

    def labels(self, x: float, top: float, colour: Colour) -> list[Label]:
        return [
            Label(
                line, x, top + number * round(1.4 * self.size) + round(1.05 * self.size), self.size, self.bold, colour
            )
            for number, line in enumerate(self.lines)
        ]
