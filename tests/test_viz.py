"""GIFs are checked by reading their pixels back."""

import numpy as np
import pytest
from PIL import Image, ImageSequence
from scipy.io import loadmat

from skelbbc.core.errors import DataError, UsageError
from skelbbc.motion.layouts import UTD_MHAD
from skelbbc.motion.skeleton import Skeleton
from skelbbc.viz import Panel, write_gif
from skelbbc.viz.figures import LIMBS, STAGE, sides
from skelbbc.viz.text import Text

STICK = Skeleton("stick", ("hip", "head", "left_foot", "right_foot"), (-1, 0, 0, 0), center=0)
POSE = np.array([[0, 0.9, 3], [0, 1.7, 3], [-0.3, 0, 3], [0.3, 0, 3]], dtype=np.float32)


def sliding(frames=4, axes=3, distance=0.5):
    """One person who moves along x."""
    return (POSE + np.linspace(0, distance, frames)[:, None, None] * [1, 0, 0])[None, ..., :axes]


@pytest.fixture
def film(tmp_path):
    """Writes a GIF, and reads its frames (frames, height, width, RGB) and delays."""

    def make(*panels, skeleton=STICK, **settings):
        write_gif(tmp_path / "clip.gif", panels, skeleton, **settings)
        with Image.open(tmp_path / "clip.gif") as gif:
            assert gif.info["loop"] == 0
            read = [(np.array(frame.convert("RGB")), frame.info["duration"]) for frame in ImageSequence.Iterator(gif)]
        return np.stack([pixels for pixels, _ in read]).astype(np.int16), [delay for _, delay in read]

    return make


def painted(pixels, colour):
    return np.abs(pixels - colour).max(-1) < 12


def pictures(frames):
    """Each panel's picture without its text, found by its background."""
    stage = (frames[0] == STAGE).all(-1)
    rows, columns = np.flatnonzero(stage.mean(1) > 0.5), np.flatnonzero(stage.mean(0) > 0.1)
    runs = np.split(columns, np.flatnonzero(np.diff(columns) > 1) + 1)
    return [frames[:, rows[0] : rows[-1] + 1, run[0] : run[-1] + 1] for run in runs]


@pytest.mark.parametrize(("fps", "shown"), [(30, 12), (12.5, 12), (50, 12), (120, 5)])
def test_a_gif_lasts_as_long_as_its_clip_with_delays_that_browsers_honour(film, fps, shown):
    frames, delays = film(Panel(sliding(12), "Clean"), fps=fps)
    assert len(frames) == shown
    assert sum(delays) == pytest.approx(12_000 / fps, abs=5)
    assert min(delays) >= 20


@pytest.mark.parametrize("axes", [2, 3])
def test_equal_clips_give_equal_pixels_and_a_moved_one_does_not(film, axes):
    clip = sliding(axes=axes)
    frames, _ = film(Panel(clip, "A"), Panel(clip.copy(), "B"), Panel(clip + 0.01, "C"))
    first, same, moved = pictures(frames)
    assert np.array_equal(first, same)
    assert (first != moved).any((1, 2, 3)).all()


def test_the_camera_and_the_colours_hold_still_while_another_panel_moves(film):
    frames, _ = film(Panel(sliding(distance=0), "Still"), Panel(sliding(distance=2), "Moving"))
    still, moving = pictures(frames)
    assert (still == still[0]).all()
    assert (moving[1:] != moving[:-1]).any((1, 2, 3)).all()


@pytest.mark.parametrize(("axes", "unit"), [(3, 1), (2, 400)])
def test_a_long_journey_stays_in_view_the_right_way_up(film, axes, unit):
    (picture,) = pictures(film(Panel(unit * sliding(axes=axes, distance=6), "Far"))[0])
    assert (picture[:, [0, -1]] == STAGE).all() and (picture[:, :, [0, -1]] == STAGE).all()
    for frame in picture:
        left, right, trunk = (np.argwhere(painted(frame, LIMBS[0][side])).mean(0) for side in ("left", "right", ""))
        assert trunk[0] < min(left[0], right[0])
        assert (left[1] > right[1]) == (axes == 3)  # from the front, a person's left is on our right


def test_an_absent_person_is_neither_drawn_nor_framed(film):
    one = sliding()
    padded = np.concatenate([one, np.zeros_like(one)])
    assert np.array_equal(film(Panel(padded, "A"))[0], film(Panel(one, "A"))[0])

    padded[1, 2:] = one[0, 2:] + [1, 0, 0]
    frames, _ = film(Panel(padded, "A"))
    assert painted(frames, LIMBS[1]["right"]).any((1, 2)).tolist() == [False, False, True, True]


def test_a_clip_of_nobody_gives_an_empty_floor(film):
    frames, _ = film(Panel(0 * sliding(), "Nobody"))
    assert not painted(frames, LIMBS[0]["left"]).any()


def test_a_ghost_shows_behind_the_figure(film):
    clip = sliding()
    frames, _ = film(Panel(clip, "A"), Panel(clip, "B", ghost=clip + np.array([0.1, 0, 0])))
    plain, haunted = pictures(frames)
    assert (haunted != plain).any(-1).sum() > 1000
    figure = (plain == LIMBS[0]["left"]).all(-1)
    assert figure.any() and painted(haunted[figure], LIMBS[0]["left"]).mean() > 0.95


@pytest.mark.parametrize("alarm", [False, True])
def test_only_an_alarm_is_red(film, alarm):
    frame = film(Panel(sliding(1), "A", "clap (48%)", alarm=alarm))[0][0]
    assert ((frame[..., 0] > 180) & (frame[..., 1:] < 60).all(-1)).any() == alarm


def test_long_texts_stay_on_the_page(film):
    long = "W" * 50 + " take off a jacket" * 4
    frame = film(Panel(sliding(1), long, long), heading=long, footer=long)[0][0]
    assert (frame[:, :10] == 255).all() and (frame[:, -10:] == 255).all()
    assert (frame[:5] == 255).all() and (frame[-5:] == 255).all()


@pytest.mark.parametrize("text", ["$a_b$ <b>Łódź</b> \\frac{", "W" * 50, "put on a jacket and a hat " * 4])
def test_fitting_a_text_keeps_every_character(text):
    fitted = Text.fitting(text, 200, 17)
    assert "".join(fitted.lines).replace(" ", "") == text.replace(" ", "")
    assert max(map(fitted.font.getlength, fitted.lines)) <= 200


@pytest.mark.parametrize(
    "pair",
    ["left_hip right_hip", "mixamorig:LeftArm mixamorig:RightArm", "lfemur rfemur", "hand.L hand.R", "HipL HipR"],
)
def test_sides_come_from_common_joint_names(pair):
    assert sides(["root", "lowerback", "skull", *pair.split()]) == ["", "", "", "left", "right"]


@pytest.mark.parametrize(
    ("clip", "message"),
    [
        (sliding()[0], "shape"),
        (sliding()[:, :, :3], "stick needs"),
        (sliding(0), "shape"),
        (sliding(5), "5 frames"),
        (sliding(axes=2), "2 axes"),
        (sliding() * np.nan, "NaN"),
    ],
)
def test_a_clip_that_does_not_fit_is_refused_by_its_title(tmp_path, clip, message):
    with pytest.raises(DataError, match=f"'Bad'.*{message}"):
        write_gif(tmp_path / "clip.gif", [Panel(sliding(), "Good"), Panel(clip, "Bad")], STICK)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("panels", "fps"), [(0, 30), (1, 0), (1, float("nan"))])
def test_a_gif_needs_a_panel_and_a_frame_rate(tmp_path, panels, fps):
    with pytest.raises(UsageError):
        write_gif(tmp_path / "clip.gif", [Panel(sliding(), "A")] * panels, STICK, fps=fps)


def test_a_real_right_hand_wave_moves_the_right_colour_in_a_small_file(film, shared, tmp_path):
    clip = loadmat(shared("data/utd-mhad/a3_s1_t1_skeleton.mat"))["d_skel"].transpose(2, 0, 1)[None]
    frames, _ = film(Panel(clip, "Clean"), skeleton=UTD_MHAD)
    left, right = (painted(frames, LIMBS[0][side]).any(2).argmax(1) for side in ("left", "right"))
    assert np.ptp(left) < 10 < 20 < np.ptp(right)
    assert (tmp_path / "clip.gif").stat().st_size < 8_000 * len(frames)
