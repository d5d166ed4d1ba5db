"""The flags that describe raw data, for every command that can prepare it."""

from typing import TYPE_CHECKING, Any, NamedTuple

import click

from skelbbc.cli.options import F

if TYPE_CHECKING:
    from skelbbc.datasets import DataOptions


class _Flag(NamedTuple):
    metavar: str
    kind: type
    help: str
    default: str = ""  # in words, for the help


_SKELETONS = (
    "ntu, kinect-v1, azure-kinect, utd-mhad, hdm05, sbu, coco-17, halpe-26, openpose-15, openpose-18, openpose-25, "
    "mediapipe-33, h36m, smpl or hand-21"
)
_TOOLS = "openpose, alphapose, mediapipe, mediapipe-world, mmpose, yolo, movenet, kinect or azure-kinect"
_FLAGS = {
    "frames": _Flag("N", int, "The length of a stored clip.", "60"),
    "split": _Flag(
        "NAME",
        str,
        "NTU: xsub, xview or xset. HDM05: actor or published. SBU: fold1 to fold5. NW-UCLA: view1 to view3.",
    ),
    "pipeline": _Flag("NAME", str, "Prepare NTU as stgcn, msg3d, sgn, ctrgcn or pyskl does; pyskl takes any clips."),
    "tool": _Flag("TOOL", str, f"What wrote the files, which sets their joints, units and axes: {_TOOLS}."),
    "skeleton": _Flag("NAME|FILE.json", str, f"{_SKELETONS}.", "from the clips"),
    "units": _Flag("UNIT", str, "m, cm, mm, in, asf, px, or the metres in one unit.", "m, or px in 2-D"),
    "up": _Flag("AXIS", str, "The axis that points up, such as z or -y.", "as the bodies stand"),
    "fps": _Flag("N", float, "Frames a second.", "as the files say, else 30"),
    "image_size": _Flag(
        "WxH", str, "For keypoints that run from 0 to 1, with y down; or the size to store pictures at."
    ),
    "order": _Flag("LETTERS", str, "An array's axes: M persons, T frames, V joints, C coordinates; such as CTV."),
    "columns": _Flag("LIST", str, "A table's columns of joints, by number from 1 or by name: 2-76, or '*_x,*_y'."),
    "persons": _Flag("N", int, "The most persons to keep.", "2"),
    "manifest": _Flag("FILE", str, "A table with the columns file and label.", "manifest.csv among the clips"),
    "pattern": _Flag("TEXT", str, "Labels and subjects from file names, such as '{label}_s{subject}_*'."),
    "window": _Flag("LENGTH", str, "Cut recordings into windows, of frames (45) or seconds (1.5s)."),
    "stride": _Flag("LENGTH", str, "From one window to the next.", "the window"),
    "test_subjects": _Flag("A,B", str, "Who is held out for testing.", "a quarter of the subjects"),
    "test_on": _Flag("FIELD=A,B", str, "Test on the clips with these values in a field of --pattern, such as view=3."),
}


def add(command: F) -> F:
    click.option("--strict", is_flag=True, help="Stop at a damaged clip or image, in place of skipping it.")(command)
    click.option("--align/--no-align", default=None, help="Turn NTU's clips upright and to the front.  [default: on]")(
        command
    )
    click.option("--flips/--no-flips", default=None, help="Training may mirror these images.  [default: on]")(command)
    return _with(command, *reversed(_FLAGS))


def for_new_files(command: F) -> F:
    return _with(
        command,
        "stride",
        "window",
        "columns",
        "order",
        "image_size",
        "fps",
        "up",
        "units",
        "tool",
        default="as in training",
    )


def for_a_recording(command: F) -> F:
    return _with(command, "persons", "columns", "order", "image_size", "fps", "up", "units", "skeleton", "tool")


def _with(command: F, *names: str, default: str = "") -> F:
    for name in names:
        flag = _FLAGS[name]
        text = f"{flag.help}  [default: {shown}]" if (shown := default or flag.default) else flag.help
        spelt = "--from" if name == "tool" else f"--{name.replace('_', '-')}"
        click.option(spelt, name, metavar=flag.metavar, type=flag.kind, help=text)(command)
    return command


def take(arguments: dict[str, Any]) -> "DataOptions":
    """Remove these flags from a command's arguments, and give them as `DataOptions`."""
    from skelbbc.datasets import DataOptions

    return DataOptions(**{name: arguments.pop(name, None) for name in (*_FLAGS, "align", "flips")})
