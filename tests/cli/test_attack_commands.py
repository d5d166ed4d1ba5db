"""`attack`, `evaluate` and `defend pgd-at` from the command line, on a small model of a user's own."""

import csv
import json
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers.commands import call, document, torchrun
from helpers.motion_files import write

from skelbbc import runs
from skelbbc.attacks import ATTACKS, ResultFolder
from skelbbc.cli.attack import attack as attack_group
from skelbbc.evaluation import SUITES, Suite
from skelbbc.motion import UTD_MHAD, MotionDomain
from skelbbc.training import train_discriminator

NET = """
import torch
from torch import nn

def build(classes):
    return nn.Sequential(nn.Flatten(), nn.Linear(600, classes))

def box(classes):
    return lambda clips: clips[:, 0, :, 4:13:4, 0].std(1) @ torch.eye(3, classes).numpy()
"""
OWN = """
from skelbbc.attacks import Attack

class Nudge(Attack):
    steps = 7
    share: float = 0.5

    def step(self, model, task, state):
        slope = model.gradient(task.loss, state["current"])
        return {"current": state["current"] - self.share * self.threat.eps * slope.sign()}

class Broken(Nudge):
    def step(self, model, task, state):
        return 1 / 0
"""
CAREFUL = """
class Careful(nn.Linear):
    randomized = True

    def __init__(self, classes):
        super().__init__(600, classes)

    def forward(self, clips, streams=None):
        return super().forward(clips.flatten(1) + (0 if streams is None else 1e-3 * streams.normal((600,))))

    def rejection_score(self, clips):
        return clips.diff(dim=2).square().flatten(1).mean(1)
"""
CHEAP_BBC = "--heads", 2, "--iterations", 2, "--set", "negative_steps=1", "--set", "adversary_steps=1"
CODE = "--allow-code"


@pytest.fixture(scope="module")
def trained(tmp_path_factory, clip_folder):
    folder = tmp_path_factory.mktemp("trained")
    write(folder / "net.py", NET)
    data = "--data", clip_folder, "--frames", 10, "--run", folder / "run"
    call("train", "--classifier", f"{folder}/net.py:build", *data, "--epochs", 80, "--set", "augment=no", *CHEAP_BBC)
    return folder / "run"


@pytest.fixture
def run(trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    for name in ("quick", "standard"):
        monkeypatch.setitem(
            SUITES, name, Suite(name, 8, 4, 10, 2, rivals=2 * (name != "quick"), stress=name != "quick")
        )
    return shutil.copytree(trained, Path("runs/first"))


def stored(found, model="victim"):
    result = ResultFolder(Path(found["models"][model]["results"])).read()
    store = runs.Run(found["run"]).data()
    return result, store.read(np.array([store.ids.tolist().index(name) for name in result.ids]))


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name, kind in ATTACKS.items() if kind.suits(MotionDomain(UTD_MHAD))])
def test_each_attack_has_a_command_whose_help_is_true(run, name):
    attack, text = ATTACKS[name](MotionDomain(UTD_MHAD)), " ".join(call("attack", name, "--help").stdout.split())
    assert re.search(f"Access: [^.]*{attack.access.name.lower()}\\. Threat model: ", text)
    for option in attack_group.commands[name].params:
        if option.name in ("steps", "queries", "loss", "restarts", "eot", "change", "mode", "top"):
            assert option.help.endswith(f"[default: {getattr(attack, option.name)}]")
        if option.name == "eps":
            assert f"[default: {'10mm' if attack.threat else 'none'}" in option.help

    short = ("--steps", 2) if attack.access.name == "GRADIENTS" else ("--queries", 60)
    table = call("attack", name, CODE, *short, *("--set", "naturalness=0") * (name == "ciasa")).stdout

    assert len(re.findall(r"^(victim|bbc) ", table, re.M)) == 4
    assert "ΔB/B" in table


@pytest.mark.slow
def test_basar_and_ciasa_report_the_published_metrics(run, monkeypatch):
    monkeypatch.setitem(train_discriminator.__kwdefaults__, "steps", 3)
    basar, ciasa = document("attack", "basar", CODE, "--queries", 150), document("attack", "ciasa", CODE, "--steps", 3)

    (result, clean), row = stored(basar), basar["models"]["victim"]
    fooled = result.correct & result.success
    assert row["l"] == pytest.approx((result.adversarial - clean)[fooled].flatten(3).norm(dim=3).mean().item())
    assert (row["queries"], row["robust_accuracy"]) == (150, 0)
    assert min(row[key] for key in ("delta_a", "delta_alpha", "on_manifold")) > 0
    assert ciasa["attack"]["threat"] == {"norm": "linf", "eps": 0.01}
    assert "reusing" in call("attack", "ciasa", CODE, "--steps", 3).stderr
    assert document("attack", "ciasa", CODE, "--recipe", "authors", "--steps", 2)["attack"]["threat"] is None


def test_the_threat_the_clips_and_the_target_are_the_users(run):
    classes = runs.Run(run).record["data"]["classes"]
    flags = "--eps", "50cm", "--joints", "left_arm,right_arm", "--frames", "2-8", "--source-class", classes[0]
    result, clean = stored(document("attack", "pgd", CODE, *flags, "--target", 1))

    change = (result.adversarial - clean).abs()
    assert set(result.labels.tolist()) == {0}
    assert set(result.prediction.tolist()) == {1}
    assert change.max() <= 0.5
    assert change.amax((0, 1, 2, 4)).nonzero()[:, 0].tolist() == list(range(4, 12))
    assert change.amax((0, 1, 3, 4)).nonzero()[:, 0].tolist() == list(range(2, 9))
    result, clean = stored(document("attack", "pgd", CODE, "--norm", "l0", "--eps", 3, "--reach", "1cm", "--steps", 2))
    assert (result.adversarial != clean).flatten(1).sum(1).max() == 3
    assert (result.adversarial - clean).abs().max() <= 0.01


def test_a_black_box_is_attacked_by_queries_or_through_another_run_and_its_figure_is_doubted(run, clip_folder):
    write(Path("net.py"), NET)
    call("train", "--classifier", "net.py:box", "--data", clip_folder, "--frames", 10)

    assert "gives no gradient" in call("attack", "pgd", CODE, status=2).stderr
    for flags in (["square", "--queries", 300], ["pgd", "--surrogate", run / "bbc"]):
        assert document("attack", *flags, CODE, "--eps", "50cm")["models"]["victim"]["fooled"]
    figures = document("evaluate", CODE)["models"]["victim"]
    assert [row["name"] for row in figures["attacks"]] == ["gradient-free", "basar", "substitute", "stored", "stored"]
    assert [row["access"] for row in figures["attacks"][3:]] == ["gradients", "scores"]
    assert "pgd is left out" in call("evaluate", CODE, "--attack", "pgd").stderr
    assert not figures["reliable"]
    call("train", "--classifier", "net.py:box", "--data", clip_folder, "--frames", 12)
    assert "shape of clips" in call("attack", "pgd", CODE, "--surrogate", run, status=1).stderr


@pytest.mark.slow
def test_a_users_attack_gets_the_engine(run):
    write(Path("mine.py"), OWN)
    command = "attack", "mine.py:Nudge", CODE, "--set", "share=1", "--eot", 2

    found = document(*command)

    result, clean = stored(found)
    assert found["attack"]["settings"] == {"steps": 7, "eot": 2, "share": 1}
    assert result.queries.max() == 14
    assert 0.009 < (result.adversarial - clean).abs().max() <= 0.01
    assert "reusing" in call(*command).stderr
    write(Path("mine.py"), OWN + "\n")
    assert "reusing" not in call(*command).stderr
    assert "ZeroDivisionError at mine.py:14" in call("attack", "mine.py:Broken", CODE, status=1).stderr
    rows = document("evaluate", CODE, "--suite", "quick", "--attack", "mine.py:Nudge")["models"]["bbc"]["attacks"]
    assert "own:nudge" in [row["name"] for row in rows]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("attack pgd --eps 8/255", "units mm, cm, m, %"),
        ("attack pgd --eps none", "needs a budget"),
        ("attack pgd --norm l0 --eps 5mm", "number of coordinates"),
        ("attack square --norm l2", "works in linf"),
        ("attack basar --confident", "nearest adversarial example"),
        ("attack ciasa --mode localised", "--joints"),
        ("attack apgd --loss dlr --target 1", "use margin or ce"),
        ("attack pgd --surrogate bcc", "Did you mean 'bbc'"),
        ("attack pgd --source-class 99", "from 0 to"),
        ("attack json:loads", "not an attack"),
        ("evaluate --fail-under most", "Cannot read the requirement"),
        ("evaluate --fail-under fall=1", "Unknown class 'fall'"),
        ("attack smart --target 1 --confident", "a goal of its own"),
        ("evaluate --attack bone-length", "threat model of its own"),
        ("evaluate --attack square --norm l2", "works in linf"),
        ("evaluate --eps 0mm", "above 0"),
        ("defend pgd-at --set epoch=1", "Did you mean 'epochs'"),
    ],
)
def test_bad_usage_gets_one_message_and_leaves_nothing(run, arguments, message):
    before = set(run.rglob("*"))
    assert message in call(*arguments.split(), CODE, status=2).stderr
    assert set(run.rglob("*")) == before


def test_smart_names_its_target_and_the_clips_that_are_already_of_it(run):
    name = runs.Run(run).record["data"]["classes"][1]
    table = call("attack", "smart", CODE, "--steps", 1, "--target", 1).stdout
    assert f"towards {name}" in table
    assert "4 clips are of the target class" in table


def test_results_are_not_reused_after_the_victims_code_has_changed(run):
    command = "attack", "fgsm", "--classifier", "net.py:build"
    write(Path("net.py"), NET)
    call(*command)
    assert "reusing" in call(*command).stderr
    write(Path("net.py"), NET + "\n")
    assert "reusing" not in call(*command).stderr


@pytest.mark.slow
def test_a_users_model_brings_its_randomness_and_its_rejection_score(run, clip_folder):
    write(Path("net.py"), NET + CAREFUL)
    call("train", "--classifier", "net.py:Careful", "--data", clip_folder, "--frames", 10, "--defense", "none")

    figures = document("evaluate", CODE, "--suite", "quick")["models"]["victim"]

    assert figures["rejection"]["score"] == "own"
    assert "and says so" in next(row["verdict"] for row in figures["diagnostics"] if row["check"] == "randomness")


@pytest.mark.slow
def test_a_weaker_evaluation_counts_the_adversaries_of_an_earlier_one(run, monkeypatch):
    command = "evaluate", CODE, "--suite", "quick", "--model", "victim", "--eps", "30cm"
    first = document(*command)["models"]["victim"]
    shutil.rmtree(*(run / "victim/attacks").glob("apgd-*"))  # this one lies beside those of `attack`
    monkeypatch.setattr("skelbbc.evaluation.evaluation.survey", lambda *_: None)  # as if there were no gradients

    second = document(*command)["models"]["victim"]

    assert sum(row["broken"] for row in second["attacks"] if row["name"] == "stored") > 0
    assert second["robust_accuracy"] == first["robust_accuracy"]


@pytest.mark.slow
def test_two_processes_find_what_one_does(run):
    command = "attack", "apgd", CODE, "--steps", 5, "--eps", "8cm"
    one, _ = stored(document(*command))
    two, _ = stored(found := json.loads(torchrun(*command, "--force", "--json").stdout))

    assert len(ResultFolder(Path(found["models"]["victim"]["results"])).shards) == 2
    torch.testing.assert_close(two.adversarial[two.ids.argsort()], one.adversarial[one.ids.argsort()])


@pytest.mark.slow
def test_evaluate_gives_one_table_and_a_report_and_reuses_its_attacks(run):
    victim = (run / "victim/weights.safetensors").read_bytes()
    call("defend", "pgd-at", CODE, "--epochs", 5, "--eps", "3cm")
    strong = document("attack", "apgd", CODE, "--eps", "8cm", "--restarts", 2)["models"]
    command = "evaluate", CODE, "--eps", "8cm"

    first, again, forced = (
        call(*command),
        call(*command, "--json"),
        call(*command, "--force", "--model", "victim", "--out", "x"),
    )

    models = json.loads(again.stdout)["models"]
    assert list(models) == ["victim", "bbc", "pgd-at"]
    assert (run / "victim/weights.safetensors").read_bytes() == victim
    assert "done in" not in again.stderr
    assert "reusing" not in forced.stderr
    assert json.loads((run / "evaluation.json").read_text("utf-8")) == json.loads(again.stdout)
    assert Path("x/report.html").stat().st_size < (run / "report.html").stat().st_size
    assert len(list(csv.DictReader((run / "evaluation.csv").read_text("utf-8-sig").splitlines()))) == 3
    for name, model in models.items():
        assert re.search(f"^{name} +{model['clean_accuracy']:.1%} +{model['robust_accuracy']:.1%}", first.stdout, re.M)
        assert model["robust_accuracy"] == model["attacks"][-1]["accuracy"] <= strong[name]["robust_accuracy"]
        assert len(model["diagnostics"]) == 12
        assert {"l2", "l1", "l0", "left_arm", "frames"} <= {row["name"] for row in model["unseen"]}


@pytest.mark.slow
def test_the_published_protocol_stands_beside_the_worst_case(run, monkeypatch):
    monkeypatch.setitem(SUITES, "paper", Suite("paper", 8, 4, 10, 2, published=True))
    table = call("evaluate", CODE, "--suite", "paper", "--model", "victim", "--limit", 1, "--format", "markdown").stdout
    assert re.search("Worst case.*SMART.*CIASA.*BASAR", table)


@pytest.mark.slow
def test_fail_under_sets_the_exit_status(run):
    name, command = runs.Run(run).record["data"]["classes"][1], ("evaluate", CODE, "--suite", "quick", "--model", "bbc")
    found = document(*command, "--eps", "1mm")["models"]["bbc"]
    kept, recall = found["robust_accuracy"], found["per_class"][1]["robust_recall"]
    assert kept > 0.5
    call(*command, "--eps", "1mm", "--fail-under", f"{100 * kept - 0.1:.2f}%", "--fail-under", f"{name}={recall}")
    call(*command, "--eps", "1mm", "--fail-under", f"{100 * kept + 0.1:.2f}%", status=1 if kept < 1 else 2)
    failed = call(*command, "--eps", "30cm", "--fail-under", f"{name}=0.5", status=1)
    assert f"bbc, class {name} keeps 0.0%" in failed.stderr


@pytest.mark.slow
def test_predict_and_export_honour_the_threshold(run, clip_folder, write_mat):
    files = [*sorted(clip_folder.glob("a*_s2_t1*")), write_mat(Path("odd"), action=4), write_mat(Path("odd"), action=5)]
    assert not any(each["rejected"] for each in document("predict", CODE, *files)["predictions"])

    found = document("evaluate", CODE, "--suite", "quick", "--tpr", 0.5)["models"]["bbc"]["rejection"]

    val, model = runs.Run(run).data().split("val"), runs.load_model(runs.Run(run, allow_code=True), "bbc")
    clips = val.read(np.arange(len(val)))
    confidences = model(clips).softmax(1).amax(1)[model(clips).argmax(1) == val.labels]
    assert found["threshold"] == pytest.approx(confidences.sort().values[len(confidences) // 2].item())
    verdicts = document("predict", CODE, *files)["predictions"]
    assert [each["rejected"] for each in verdicts] == [each["confidence"] < found["threshold"] for each in verdicts]
    assert "rejected" in call("predict", CODE, files[-1]).stdout
    written, test = document("export", CODE), runs.Run(run).data().read(np.arange(36))
    expected = model(test).softmax(1).amax(1) - found["threshold"]
    rejected = torch.export.load(written["file"]).module()(test).argmax(1) == written["classes"].index("rejected")
    assert 0 < rejected.sum() < 36
    assert torch.equal(rejected[expected.abs() > 1e-5], expected[expected.abs() > 1e-5] < 0)
    assert "rejected" not in document("export", CODE, "--no-reject")["classes"]
