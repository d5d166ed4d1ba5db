"""Which model is recommended, from made-up results whose right reading is plain; and the data's jitter."""

from dataclasses import replace

import pytest
import torch

from skelbbc import SKELETONS, Linf, MotionDomain
from skelbbc.evaluation.choice import Candidate
from skelbbc.evaluation.jitter import jitter
from skelbbc.evaluation.recommendation import Circumstances, Commands, recommend
from skelbbc.motion.resample import resample

GIVEN = Circumstances(
    domain=MotionDomain(SKELETONS["ntu"]),
    threat=Linf(0.01),
    coordinates=4500,
    commands=Commands("defend", "evaluate", "export {}".format),
    cost=lambda name: {"seconds": 0.004, "ratio": 1.25},
    jitter=0.002,
)


def model(name, clean, robust, certified=None, falls=0.9, **more):
    """Of 200 examples, the first are robust."""
    rows = [
        {"class": label, "count": 100, "recall": clean, "robust_recall": robust * factor}
        for label, factor in (("ok", 1.1), ("fall", falls))
    ]
    metrics = {"count": 200, "clean_accuracy": clean, "robust_accuracy": robust, "robust_interval": (0, 1)}
    metrics |= {"balanced_accuracy": clean, "balanced_robust_accuracy": robust * (1.1 + falls) / 2}
    if certified is not None:
        metrics |= {"certified_accuracy": certified, "certified_interval": (0, 1)}
    accuracy = (torch.arange(200) < round(200 * robust)).double()
    return Candidate(name, {**metrics, "reliable": True, "per_class": rows, **more}, accuracy)


VICTIM = model("victim", 0.95, 0.2)


@pytest.mark.parametrize(
    ("defenses", "shipped", "command"),
    [
        ([], None, "defend"),
        ([model("bbc", 0.95, 0.21)], None, "defend"),
        ([model("masking", 0.95, 0.9, reliable=False)], None, "defend"),
        ([model("blind", 0.9, 0.9, lost_classes=["fall"])], None, "defend"),
        ([model("masking", 0.95, 0.95, reliable=False), model("guard", 0.9, 0.8)], "guard", "export guard"),
        ([model("guard", 0.9, 0.81), model("proved", 0.9, 0.8, 0.7)], "proved", "export proved"),
        ([model("guard", 0.9, 0.85), model("proved", 0.7, 0.6, 0.5)], "guard", "export guard"),
        ([model("proved", 0.9, 0.9, 0.7, reliable=False)], "proved", "export proved"),
    ],
)
def test_only_robustness_that_can_be_trusted_is_recommended(defenses, shipped, command):
    found = recommend(VICTIM, defenses, GIVEN)

    assert (found["model"], found["next"][0]) == (shipped, command)


def test_a_high_accuracy_does_not_hide_a_class_that_breaks():
    found = recommend(VICTIM, [model("guard", 0.9, 0.8, falls=0)], GIVEN)

    assert found["model"] is None and found["headline"].endswith("guard misses most of 'fall'.")


def test_a_lead_that_may_be_chance_asks_for_the_rest_of_the_examples():
    victim, defenses = model("victim", 0.95, 0.8), [model("guard", 0.95, 0.81)]

    of_all, of_some = (recommend(victim, defenses, replace(GIVEN, is_subset=flag)) for flag in (False, True))

    assert (of_all["model"], of_some["model"], of_some["next"]) == ("victim", None, ["evaluate"])


def test_the_reasons_give_the_certified_gain_and_what_it_costs():
    found = recommend(VICTIM, [model("proved", 0.9, 0.8, 0.7)], GIVEN)

    reasons = {each["topic"]: each["text"] for each in found["reasons"]}
    assert found["headline"].startswith("Ship proved. It is certified on 70.0%")
    assert "gives up 5.0 points" in reasons["Clean accuracy"]
    assert "certified gain on the victim's 20.0% is at least 50.0 points" in reasons["Robustness"]
    assert reasons["Weakest class"].startswith("'fall' keeps 72.0%")
    assert "4 ms" in reasons["Cost"] and "5 times that, so well above" in reasons["Budget"]


@pytest.mark.parametrize("recorded", [25, 60, 150])
def test_jitter_is_the_noise_that_was_added_before_resampling(recorded):
    torch.manual_seed(0)
    walk = 1 + torch.linspace(0, 2, recorded)[:, None, None]
    clips = resample(walk + 0.003 * torch.randn(8, 2, recorded, 25, 3))
    clips[:, 1, 20:] = 0

    assert jitter(clips, [torch.linspace(0, recorded - 1, 60).double()] * 8) == pytest.approx(0.003, rel=0.05)
