"""What a user can say about raw data."""

import math
import re
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TypedDict, cast

from skelbbc.core.errors import UsageError, choose, suggestion
from skelbbc.datasets import limits
from skelbbc.datasets.pose_tools import TOOLS

METRES = {"m": 1.0, "dm": 0.1, "cm": 0.01, "mm": 0.001, "in": 0.0254, "ft": 0.3048, "asf": 0.0254 / 0.45}
READING = ("tool", "skeleton", "units", "up", "fps", "image_size", "order", "columns", "persons")
LABELLING = ("manifest", "pattern", "window", "stride", "test_subjects", "test_on")
_SPELLINGS = {"met": "m", "centimet": "cm", "millimet": "mm", "inch": "in", "feet": "ft", "pixel": "px"}


class GivenOptions(TypedDict, total=False):
    """Fields of `DataOptions` as JSON data, which is how stores and runs keep them."""

    frames: int | None
    split: str | None
    pipeline: str | None
    align: bool | None
    skeleton: str | None
    units: str | float | None
    up: str | None
    fps: float | None
    image_size: str | None
    order: str | None
    persons: int | None
    manifest: str | None
    pattern: str | None
    window: str | int | None
    stride: str | int | None
    test_subjects: str | None
    flips: bool | None
    tool: str | None
    columns: str | None
    test_on: str | None


@dataclass(frozen=True, kw_only=True)
class DataOptions:
    """What raw files do not say about themselves, and how they are to be prepared.

    Each field is the flag of the same name. None leaves the choice to the data. An option that a dataset would ignore
    is refused when it is prepared.

    Args:
        frames: The number of frames that every clip is resampled to. The default is 60.
        split: Which of a named or preprocessed set's splits to use, such as `xsub` or `xview`.
        pipeline: For NTU, whose preprocessing to follow: `default`, `stgcn`, `msg3d`, `sgn`, `ctrgcn` or `pyskl`.
            For other clips, `pyskl` keeps up to 300 frames as they were recorded.
        align: For NTU's default pipeline, False keeps the camera's view. Otherwise bodies are turned to the front.
        skeleton: The name of a built-in skeleton, or a JSON file that describes one.
        units: The files' unit of length: `m`, `dm`, `cm`, `mm`, `in`, `ft`, `asf`, `px`, or the metres in one unit.
        up: The axis that points up in the files, such as `z` or `-y`.
        fps: The files' frames a second.
        image_size: `WIDTHxHEIGHT`. It scales keypoints that run from 0 to 1, and for images it is the stored size.
        order: The axes of an array, from T (frames), V (joints), C (coordinates) and perhaps M (persons).
        persons: The most persons to keep in a clip. The default is the 2 who are seen most.
        manifest: A table that gives each file's label, and perhaps its subject, split and labelled intervals.
        pattern: How to find labels and subjects in the files' names, such as `{label}_s{subject}_*`.
        window: The length of the clips to cut from each recording, in frames (`45`) or seconds (`"1.5s"`).
        stride: The distance from the start of one window to the next. By default, windows do not overlap.
        test_subjects: The subjects of the test split, with commas between them.
        flips: For images, whether a mirrored one keeps its class, so that training may mirror it.
        tool: The flag `--from`: the pose estimator or sensor that wrote the files, such as `mediapipe` or `movenet`.
        columns: The columns of a table that hold the joints, by number from 1 or by name, as in `2-76` or `*_x,*_y`.
        test_on: A field of `pattern` and its values in the test split, such as `view=3` or `room=a,b`.

    Example:
        >>> options = DataOptions(units="centimetres", window="1.5s", stride=15)
        >>> options.given
        {'units': 'cm', 'window': '1.5s', 'stride': 15}
        >>> options.window_frames(fps=30)
        (45, 15)
    """

    frames: int | None = None
    split: str | None = None
    pipeline: str | None = None
    align: bool | None = None
    skeleton: str | None = None
    units: str | float | None = None
    up: str | None = None
    fps: float | None = None
    image_size: str | None = None
    order: str | None = None
    persons: int | None = None
    manifest: str | None = None
    pattern: str | None = None
    window: str | int | None = None
    stride: str | int | None = None
    test_subjects: str | None = None
    flips: bool | None = None
    tool: str | None = None
    columns: str | None = None
    test_on: str | None = None

    def __post_init__(self) -> None:
        for name, most in (("frames", limits.STORED_FRAMES), ("persons", limits.BODIES), ("fps", 10_000)):
            if (value := getattr(self, name)) is not None and not 0 < value <= most:
                raise UsageError(f"{flag(name)} must be above 0 and at most {most}, not {value}.")
        for name in ("manifest", "skeleton"):  # a run keeps its options, and may be opened from elsewhere
            if (value := getattr(self, name)) and (name == "manifest" or str(value).lower().endswith(".json")):
                object.__setattr__(self, name, str(Path(value).expanduser().absolute()))
        if self.units is not None:
            object.__setattr__(self, "units", _unit(self.units))
        if self.up is not None:
            axes = {axis: axis for axis in ("x", "y", "z", "-x", "-y", "-z")}
            object.__setattr__(self, "up", choose("up axis", self.up.lower().lstrip("+"), axes))
        if self.order and not re.fullmatch(r"(?!.*(.).*\1)(?=.*T)(?=.*V)(?=.*C)[MTVC]+", self.order.upper()):
            raise UsageError(
                "--order takes T (frames), V (joints), C (coordinates) and perhaps M (persons), "
                f"once each, as in TVC. Found '{self.order}'."
            )
        if self.pixels and self.units not in (None, "px"):
            raise UsageError(f"--image-size gives pixels, so it does not go with --units {self.units}.")
        if self.tool is not None:
            object.__setattr__(
                self, "tool", choose("tool for --from", self.tool.lower(), {name: name for name in TOOLS})
            )
        if self.test_on is not None and not re.fullmatch(r"\s*[A-Za-z_]\w*\s*=.*[^\s,].*", self.test_on):
            raise UsageError(
                f"--test-on takes a field of --pattern and its values, as in view=3, not '{self.test_on}'."
            )
        if self.stride is not None:
            _frames("stride", self.stride, 30.0)
        self.window_frames(30.0)

    @property
    def given(self) -> GivenOptions:
        """The fields that are not None."""
        return cast(GivenOptions, {name: value for name, value in asdict(self).items() if value is not None})

    def restricted_to(self, *names: str) -> "DataOptions":
        """The same with every other field None."""
        return DataOptions(**{name: getattr(self, name) for name in names})

    @property
    def pipeline_name(self) -> str:
        """However it was spelt, as in MS-G3D."""
        return (self.pipeline or "default").lower().replace("-", "")

    @property
    def files(self) -> list[Path]:
        """The files that the options name."""
        return [Path(value) for value in (self.manifest, self.skeleton) if value and Path(value).is_absolute()]

    def only(self, data: str, *names: str) -> None:
        """Refuse an option that would be ignored."""
        if unused := [name for name in self.given if name not in names]:
            takes = f", which takes {', '.join(map(flag, names))}" if names else ""
            raise UsageError(f"{flag(unused[0])} does not apply to {data}{takes}.")

    @property
    def pixels(self) -> tuple[int, int] | None:
        """The image's width and height."""
        if self.image_size is None:
            return None
        if not (match := re.fullmatch(r"\s*([1-9]\d{0,4})\s*[x×, ]\s*([1-9]\d{0,4})\s*", self.image_size.lower())):
            raise UsageError(f"--image-size is WIDTHxHEIGHT, such as 1920x1080, not '{self.image_size}'.")
        return int(match[1]), int(match[2])

    def window_frames(self, fps: float) -> tuple[int, int] | None:
        """The window and its stride, which by default is the window."""
        if self.window is None:
            return None
        stride = self.window if self.stride is None else self.stride
        return _frames("window", self.window, fps), _frames("stride", stride, fps)


def flag(name: str) -> str:
    return "--from" if name == "tool" else f"--{name.replace('_', '-')}"


def _unit(units: str | float) -> str | float:
    text = str(units).lower().strip()
    text = next((short for start, short in _SPELLINGS.items() if text.startswith(start)), text)
    if text in (*METRES, "px"):
        return text
    if re.fullmatch(r"[\d.]*\d(e-?\d+)?", text) and text.count(".") < 2 and 0 < float(text) < math.inf:
        return float(text)
    raise UsageError(f"Unknown unit '{units}'. {suggestion(text, [*METRES, 'px'])} Or give the metres in one unit.")


def _frames(name: str, length: str | int, fps: float) -> int:
    match = re.fullmatch(r"(\d{1,9})|(\d{0,9}\.?\d{1,9})\s*s", str(length).strip())
    if not match or not float(match[1] or match[2]):
        raise UsageError(
            f"{flag(name)} is a number of frames, such as 45, or of seconds, such as 1.5s; not '{length}'."
        )
    return int(match[1]) if match[1] else max(1, round(float(match[2]) * fps))
