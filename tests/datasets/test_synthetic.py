"""The synthetic actions are checked against what their names mean, in metres."""

import pytest
import torch

from skelbbc.core.errors import UsageError
from skelbbc.datasets import open_data
from skelbbc.datasets.catalog.synthetic.generator import CLASSES, FINE, generate
from skelbbc.motion.kinematics import bone_lengths
from skelbbc.motion.layouts import NTU


@pytest.fixture(scope="module")
def data():
    return generate(subjects=12, takes=2)


@pytest.fixture(scope="module")
def track(data):
    """The paths (clips, frames, joints, 3) of some joints in all clips of an action."""
    clips, labels, _ = data
    return lambda action, *joints: clips[labels == CLASSES.index(action), 0][:, :, list(map(NTU.joints.index, joints))]


def height(track, action, *joints):
    """(clips, frames) for the highest of the joints, above the lower foot, so that the camera's place cancels."""
    return track(action, *joints)[..., 1].amax(-1) - track(action, "left_foot", "right_foot")[..., 1].amin(-1)


def test_every_subject_gives_the_same_number_of_takes_of_every_class():
    clips, labels, subjects = generate(subjects=3, takes=2, frames=9)

    assert clips.shape == (6 * len(CLASSES), 1, 9, 25, 3)
    assert (clips.dtype, labels.dtype, subjects.dtype) == (torch.float32, torch.int64, torch.int64)
    expected = [(subject, label) for subject in (1, 2, 3) for label in range(len(CLASSES)) for _ in range(2)]
    assert list(zip(subjects.tolist(), labels.tolist(), strict=True)) == expected


def test_the_seed_alone_decides_the_clips_and_the_global_stream_is_left_alone():
    def clips(seed):
        return generate(subjects=1, takes=1, seed=seed)[0]

    before = torch.get_rng_state()
    first = clips(3)
    assert torch.equal(torch.get_rng_state(), before)
    torch.rand(1)
    assert torch.equal(clips(3), first)
    assert (clips(4) - first).abs().mean() > 0.05


@pytest.mark.parametrize("setting", [{"subjects": 0}, {"takes": -1}, {"frames": 1}])
def test_impossible_sizes_are_refused(setting):
    with pytest.raises(UsageError, match=next(iter(setting))):
        generate(**setting)


def test_bones_keep_their_length_apart_from_noise_and_belong_to_the_subject(data):
    clips, _, subjects = data
    lengths = bone_lengths(clips[:, 0], NTU)
    assert lengths.std(1).min() > 0.0005
    assert lengths.std(1).max() < 0.035
    thighs = lengths[..., NTU.bones[0].tolist().index(NTU.joints.index("left_knee"))].mean(1)
    by_subject = torch.stack([thighs[subjects == subject] for subject in subjects.unique()])
    assert by_subject.std(1).max() < 0.005 < 0.015 < by_subject.mean(1).std()


def test_people_stand_upright_and_face_the_camera_from_about_three_metres(track):
    head, left, right, ankle, foot = (
        track("clap", "head", "left_hip", "right_hip", "left_ankle", "left_foot").mean(1).unbind(1)
    )
    assert ((head[:, 2] - 3).abs() < 0.8).all()
    assert (((head - foot)[:, 1] - 1.6).abs() < 0.35).all()
    assert (right[:, 0] > left[:, 0]).all()
    assert (foot[:, 2] < ankle[:, 2]).all()


@pytest.mark.parametrize("action", ["wave", "clap", "punch", "throw", "squat", "pick up", "sit down", "stand up"])
def test_both_feet_stay_where_they_are(track, action):
    ankles = track(action, "left_ankle", "right_ankle")
    assert (ankles[..., 1] - ankles[:, :1, :, 1]).abs().max() < 0.06
    assert (ankles - ankles[:, :1]).norm(dim=-1).max() < 0.2


def test_a_walk_travels_and_a_run_travels_further(track):
    walked, ran = ((path[:, -1] - path[:, 0]).norm(dim=-1) for path in (track("walk", "head"), track("run", "head")))
    assert walked.min() > 1.2
    assert ran.mean() > 1.15 * walked.mean()


def test_a_jump_leaves_the_floor_and_lands(track):
    feet = track("jump", "left_foot", "right_foot")[..., 1].amin(-1)
    assert (feet.amax(1) - feet[:, 0]).min() > 0.1
    assert (feet[:, -1] - feet[:, 0]).abs().max() < 0.05


def test_a_fall_ends_with_the_head_low(track):
    head = height(track, "fall", "head")
    assert head[:, 0].min() > 1.2
    assert head[:, -1].max() < 0.35


def test_sitting_ends_low_standing_ends_high_and_a_squat_comes_back(track):
    sit, stand, squat = (height(track, action, "spine_base") for action in ("sit down", "stand up", "squat"))
    assert (sit[:, 0] - sit[:, -1]).min() > 0.2
    assert (stand[:, -1] - stand[:, 0]).min() > 0.2
    assert (squat[:, [0, -1]].amin(1) - squat.amin(1)).min() > 0.2


def test_hands_meet_in_a_clap_and_near_the_floor_to_pick_up(track):
    left, right = track("clap", "left_hand", "right_hand").unbind(2)
    assert (left - right).norm(dim=-1).amin(1).max() < 0.1
    lowest = torch.minimum(*(height(track, "pick up", f"{side}_hand_tip") for side in ("left", "right")))
    assert lowest.amin(1).median() < 0.3


def test_a_kick_raises_one_foot_and_most_but_not_all_use_the_right(track):
    feet = track("kick", "left_foot", "right_foot")[..., 1]
    raised = (feet - feet[:, :1]).amax(1)
    assert raised.amin(1).max() < 0.06 < 0.2 < raised.amax(1).min()
    assert 0.5 < raised.argmax(1).float().mean() < 1


def test_a_simple_classifier_does_well_but_not_perfectly_on_other_subjects(data):
    clips, labels, subjects = data
    poses = clips[:, 0] - clips[:, 0, :, :1]
    features = torch.cat([poses.std(1), poses.mean(1), poses[:, -1] - poses[:, 0]], 1).flatten(1)
    known = subjects <= 8
    guesses = labels[known][torch.cdist(features[~known], features[known]).argmin(1)]
    assert 0.5 < (guesses == labels[~known]).float().mean() < 0.97


def test_the_first_set_is_what_release_0_1_0_generated():
    clips, _, _ = generate(subjects=2, takes=1, frames=9)
    assert clips.double().abs().mean((0, 1, 2, 3)).tolist() == pytest.approx([0.342257, 0.398437, 2.976518], abs=1e-5)


def test_the_fine_gaits_differ_from_a_stroll_as_their_names_say():
    clips, labels, _ = generate(subjects=12, takes=2, kind=FINE)

    def of(action, first, second):
        """The distance between two joints, as (clips, frames)."""
        chosen = clips[labels == list(FINE.actions).index(action), 0]
        return (chosen[:, :, NTU.joints.index(first)] - chosen[:, :, NTU.joints.index(second)]).norm(dim=-1)

    def step(action):
        return of(action, "left_ankle", "right_ankle").amax(1).mean()

    def asymmetry(action):
        """Of how far each leg bends. Some performers are mirrored."""
        left, right = (of(action, f"{side}_hip", f"{side}_ankle").amin(1) for side in ("left", "right"))
        return (left - right).abs().mean()

    assert step("shuffle") < 0.75 * step("stroll")
    assert asymmetry("limp") > 0.05 > 0.01 > asymmetry("stroll")
    assert of("waddle", "left_knee", "right_knee").mean() > of("stroll", "left_knee", "right_knee").mean() + 0.04


def test_the_fine_set_is_called_synthetic():
    about = (store := open_data("synthetic-fine")).description
    assert (about.name, about.synthetic, len(store), store.shape[1]) == ("synthetic-fine", True, 512, 30)
    assert {"fall", "stumble"} < set(about.classes) and open_data("synthetic").shape[1] == 60
