"""Bare keypoints, through NumPy and through the module that exports hold, against files that `predict` would read."""

import logging
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pytest
import torch
from helpers.motion_files import COCO_OF_NTU, ID, actor, opened, wide_table, write, write_ntu
from helpers.named_set_files import ucla_text, write_ucla
from torch.testing import assert_close

from skelbbc.core.errors import DataError, UsageError
from skelbbc.datasets import DataOptions, prepare
from skelbbc.datasets.inference import Preparation, preparation_of
from skelbbc.datasets.keypoints.traced import TracedPreparation
from skelbbc.datasets.keypoints.windows import KeypointWindows
from skelbbc.motion import NTU

FRAMES = 21


def people(frames, seed, persons):
    """(persons, frames, 25, 3) in metres, well apart, as a tilted camera sees them."""
    tilt = np.array([[1, 0, 0], [0, 0.96, 0.28], [0, -0.28, 0.96]])
    return np.array([actor(frames, seed + n, at=(0.3 + 4 * n, -0.9, 3)) for n in range(persons)]) @ tilt


def filmed(joints, seed):
    points = joints[:, :, COCO_OF_NTU, :2] * [200, -200] + [300, 220]
    return np.concatenate([points, np.random.default_rng(seed).uniform(0.3, 1, (*points.shape[:3], 1))], -1)


def array(folder, name, keypoints):
    return write(folder / f"{name}.npy", keypoints)


def named_backwards(folder, name, keypoints):
    return write(folder / f"{name}.csv", wide_table(keypoints[0], NTU.joints[::-1]))


def sbu(folder, name, keypoints):
    rows = keypoints.swapaxes(0, 1).reshape(keypoints.shape[1], 90).tolist()
    return write(folder / f"{name}.txt", "".join(",".join(map(str, [n, *row])) + "\n" for n, row in enumerate(rows)))


class Case(NamedTuple):
    numbers: Callable  # from `people` and a seed to the numbers in the files
    options: dict
    stated: dict
    file: Callable = array
    persons: int = 1  # in the training files
    given: int = 1  # in the new ones


CASES = {
    "centimetres, z up, joints backwards": Case(
        lambda joints, _: joints[:, :, ::-1][..., [0, 2, 1]] * [100, -100, 100],
        {"units": "cm", "frames": 12},
        {"units": "cm", "up": "z", "joints": list(NTU.joints[::-1]), "channels": ["x", "y", "z"]},
        named_backwards,
    ),
    "fractions, y first, windows": Case(
        lambda joints, seed: filmed(joints, seed)[..., [1, 0, 2]] / [480, 640, 1],
        {"tool": "movenet", "image_size": "640x480", "window": FRAMES, "stride": 7, "frames": 25, "order": "MTVC"},
        {"units": "image", "image_size": [640, 480], "up": "-y", "channels": ["y", "x", "score"], "stride": 7},
    ),
    "pixels, two of three persons, 4 fps": Case(
        filmed,
        {"order": "MTVC", "fps": 4, "frames": 9},
        {"units": "px", "persons": 2, "fps": 4},
        persons=2,
        given=3,
    ),
    "one person where there were two": Case(lambda joints, _: joints, {"order": "MTVC"}, {"persons": 2}, persons=2),
}


def damaged(keypoints, kind, random):
    """In the way that has this number."""
    keypoints, (_, frames, joints, channels) = keypoints.copy(), keypoints.shape
    holes, person = random.random(keypoints.shape[:3]) < 0.15, random.integers(len(keypoints))
    keypoints[holes] = [np.nan, 0, np.nan, np.inf][kind % 4] if kind else keypoints[holes]
    match kind:
        case 2:
            keypoints[person, random.random(frames) < 0.4] = np.nan
        case 3:
            keypoints[:, :3] = keypoints[:, -4:] = 0
        case 4:
            keypoints[person, :, random.choice(joints, 4)] = np.nan
        case 5:  # a jump, and a joint that is lost from before it to the end
            keypoints[person, frames // 2 :, :, :2] += 1.5 * np.nanmax(np.abs(keypoints[0, 0, :, :2]))
            keypoints[person, frames // 2 - 2 :, 5] = np.nan
        case 6:  # a long absence, where the frame rate is low
            keypoints[:, 2:-3] = keypoints[:, -3, 5] = np.nan
        case 7:  # too few joints
            keypoints[:, :, 4:] = np.nan
        case 8:  # centred on a joint, whose zeros are real
            keypoints[..., :2] -= keypoints[:, :, 12:13, :2]
            keypoints[:, :, 12, 2:] *= channels == 3 and joints != 25
        case 9:  # bodies with low scores, or flat ones
            keypoints[:, 3:6, :, -1] /= 6
        case 10:
            keypoints[:, :, :, :2][holes] = -1
        case 12:
            keypoints *= 1e-3
        case 13:
            keypoints[:] = np.nan
    return keypoints.astype(np.float32).astype(np.float64)


def check(store, numbers, file, folder, changes=None, kinds=range(14)):
    """Gives how many windows had somebody in them."""
    preparation = Preparation(preparation_of(store), store.domain, store.shape, changes or DataOptions())
    windows, random, seen = KeypointWindows(preparation), np.random.default_rng(0), 0
    traced = TracedPreparation(windows)
    for kind, frames in [(kind, frames) for kind in kinds for frames in (FRAMES, 14)] + [(0, 1), (1, 2)]:
        with np.errstate(all="ignore"):
            keypoints = damaged(numbers(frames, kind), kind, random)
        found, own = traced(torch.tensor(keypoints[None]).float()), windows.prepare(keypoints)
        try:
            (window,) = preparation.read(file(folder, f"new{kind}x{frames}x", keypoints)).windows()
        except DataError:
            assert not found.somebody and own.clip is None, (kind, frames)
            continue
        expected, seen = preparation.batch([window.clip]), seen + 1
        close = {"atol": 1e-6 * store.domain.body_height, "rtol": 1e-6, "msg": lambda text: f"{kind}, {frames}: {text}"}  # noqa: B023
        assert found.somebody, (kind, frames)
        assert_close(found.clips, expected.inputs, **close)
        assert_close({name: found.metadata[name] for name in expected.extras}, dict(expected.extras), **close)
        assert_close(preparation.batch([own.clip]).inputs, expected.inputs, **close)
    assert found.clips.isfinite().all()
    return seen


@pytest.fixture(autouse=True)
def without_warnings(caplog, own_home):
    caplog.set_level(logging.ERROR, "skelbbc")


def custom_store(folder, case):
    for n in range(6):
        case.file(folder / "clips" / "ab"[n % 2], f"take{n}x", case.numbers(people(FRAMES, n, case.persons), n))
    return opened(folder / "clips", **case.options)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_keypoints_are_prepared_as_the_same_frames_in_a_file(tmp_path, name):
    case = CASES[name]
    store, changes = custom_store(tmp_path, case), DataOptions(fps=case.options.get("fps"))

    def numbers(frames, seed):
        return case.numbers(people(frames, seed, case.given), seed)

    assert 20 < check(store, numbers, case.file, tmp_path, changes) < 28
    described = KeypointWindows(Preparation(preparation_of(store), store.domain, store.shape, changes)).describe()
    assert {key: described[key] for key in case.stated} == case.stated


@pytest.mark.parametrize(
    ("name", "changes", "change"),
    [
        ("centimetres, z up, joints backwards", {"units": "mm", "up": "-z"}, [10, -10, -10]),
        ("fractions, y first, windows", {"image_size": "1280x720"}, [480 / 720, 640 / 1280, 1]),
        ("fractions, y first, windows", {"units": "px"}, [480, 640, 1]),
    ],
)
def test_other_units_and_axes_are_taken_as_for_a_file(tmp_path, name, changes, change):
    case = CASES[name]

    def numbers(frames, seed):
        return case.numbers(people(frames, seed, 1), seed) * change

    assert check(custom_store(tmp_path, case), numbers, case.file, tmp_path, DataOptions(**changes), kinds=[1]) == 4


@pytest.mark.parametrize("pipeline", ["default", "stgcn", "msg3d", "sgn", "ctrgcn", "pyskl"])
def test_each_of_ntus_pipelines_places_and_resamples_keypoints_as_it_does_a_file(tmp_path, pipeline):
    for subject in (1, 2, 3):
        write_ntu(tmp_path / "raw", (ID, 0, actor(50, subject)), subject=subject)
    store = prepare("ntu60", tmp_path / "raw", DataOptions(pipeline=pipeline))

    def numbers(frames, seed):
        return people(3 * frames, seed, 2)

    assert check(store, numbers, array, tmp_path, DataOptions(up="y", order="MTVC"), kinds=(1, 2, 3, 6)) == 10
    described = KeypointWindows(Preparation(preparation_of(store), store.domain, store.shape, DataOptions())).describe()
    assert "NTU's rule" in described["caveats"][0]


def test_named_sets_keep_their_own_numbers_and_do_not_end_a_track_at_a_jump(tmp_path):
    def normalised(frames, seed):
        joints = people(frames, seed, 2)[:, :, [3, 2, 1, 4, 5, 6, 8, 9, 10, 12, 13, 14, 16, 17, 18]]
        return (joints - [1.28, 0.96, 0]) / [-2.56, -1.92, 1.28]

    def ucla(folder, name, keypoints):
        return write(folder / f"{name}.json", ucla_text(keypoints[0]))

    for n, pair in enumerate(("s01s02", "s01s03", "s02s03", "s03s04")):
        sbu(tmp_path / "sbu" / pair / "01" / "001", "skeleton_pos", normalised(FRAMES, n))
        write_ucla(tmp_path / "ucla", view=1 + n % 3, take=n, joints=people(FRAMES, n, 1)[0, :, :20])

    assert check(prepare("sbu", tmp_path / "sbu"), normalised, sbu, tmp_path, kinds=(1, 2, 5)) == 8
    store = prepare("nw-ucla", tmp_path / "ucla")
    assert check(store, lambda *size: people(*size, 1)[:, :, :20], ucla, tmp_path, kinds=(1, 3, 5)) == 8


@pytest.mark.parametrize(
    ("record", "changes", "message"),
    [
        ({"rules": "smart"}, {}, "HDM05's published windows"),
        ({"rules": "hdm05", "options": {"split": "published"}}, {}, "HDM05's published windows"),
        ({"rules": "msg3d", "options": {}}, {}, "--pipeline msg3d"),
        ({}, {"image_size": "640x480"}, "3 axes in m"),
    ],
)
def test_what_cannot_be_done_to_a_window_is_refused_by_name(tmp_path, record, changes, message):
    store = custom_store(tmp_path, CASES["one person where there were two"])
    with pytest.raises(UsageError, match=message):
        KeypointWindows(Preparation(preparation_of(store) | record, store.domain, store.shape, DataOptions(**changes)))
