"""The most that is read. Readers check before they allocate, so that a huge or hostile file is refused quickly."""

from skelbbc.core.errors import DataError

FRAMES = 200_000  # in a recording: nearly two hours at 30 frames a second
JOINTS = 256
BODIES = 16  # in a frame
POINTS = 20_000_000  # bodies × frames × joints in a recording
STORED_FRAMES = 2_000
WINDOWS = 20_000  # cut from one recording
PIXELS = 64_000_000  # in a picture's file
STORED_SIDE = 1_024  # of a stored image
FILES = 1_000_000
CLIP_BYTES = 128 * 2**20  # a clip's file, or its array, unpacked
BATCH_BYTES = 2**30  # a file of a published image set, which is read whole
PICKLE_BYTES = 8 * 2**30  # a pickle can only be read whole
ARCHIVE_BYTES = 128 * 2**30  # all that a zip archive unpacks to


def check(source: object, count: float, limit: int, what: str) -> None:
    if count > limit:
        raise DataError(f"{source}: has {count:,.0f} {what}, but the limit is {limit:,}.")


def check_shape(source: object, bodies: int, frames: int, joints: int) -> None:
    check(source, bodies, BODIES, "bodies")
    check(source, frames, FRAMES, "frames")
    check(source, joints, JOINTS, "joints")
    check(source, bodies * frames * joints, POINTS, "joint positions")
    if not bodies * frames * joints:
        raise DataError(f"{source}: this clip is empty.")
