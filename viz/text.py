"""Literal text, shrunk and wrapped to fit a width."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path

from PIL import ImageDraw, ImageFont


@cache
def _font(size: int, bold: bool) -> ImageFont.FreeTypeFont:
    import matplotlib  # slow to import, and needed only for the font that it ships

    name = "DejaVuSans-Bold.ttf" if bold else "DejaVuSans.ttf"
    return ImageFont.truetype(Path(matplotlib.get_data_path(), "fonts", "ttf", name), size)


@dataclass(frozen=True)
class Text:
    """Centred lines in one font. An empty text has no lines and no height."""

    lines: tuple[str, ...]
    font: ImageFont.FreeTypeFont

    @classmethod
    def fitting(cls, text: str, width: int, size: int, *, bold: bool = False) -> "Text":
        """Shrink `text` by up to a fifth to keep it on one line of `width` pixels, and wrap it if that fails."""
        rest = " ".join(text.split())
        sizes = range(size, round(0.8 * size) - 1, -1)
        font = _font(next((each for each in sizes if _font(each, bold).getlength(rest) <= width), sizes[-1]), bold)
        lines = []
        while rest:
            end = 1
            while end < len(rest) and font.getlength(rest[: end + 1]) <= width:
                end += 1
            if end < len(rest) and " " in rest[: end + 1]:
                end = rest.rindex(" ", 0, end + 1)
            lines.append(rest[:end])
            rest = rest[end:].lstrip()
        return cls(tuple(lines), font)

    @property
    def height(self) -> int:
        return round(1.4 * self.font.size) * len(self.lines)

    def draw(self, pen: ImageDraw.ImageDraw, x: int, top: int, colour: tuple[int, int, int]) -> None:
        for number, line in enumerate(self.lines):
            y = top + (number + 0.5) * self.height / len(self.lines)
            pen.text((x, round(y)), line, fill=colour, font=self.font, anchor="mm")
