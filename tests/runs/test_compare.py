"""`defend` with every defence, and `compare`, from the command line on a small model of a user's own."""

import csv
import json
import shlex
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from helpers import reports
from helpers.commands import call, document
from helpers.manual import PAGES, blocks
from helpers.motion_files import write
from helpers.toys import linear
from scipy import stats

from skelbbc import runs
from skelbbc.attacks import SMART
from skelbbc.cli.defend import defend as defend_group
from skelbbc.core.examples import TensorExamples
from skelbbc.defenses import AAA, DEFENSES, InputNoise
from skelbbc.evaluation import SUITES, Suite, stress
from skelbbc.evaluation.comparison import paired, spread
from skelbbc.evaluation.evaluated_model import EvaluatedModel
from skelbbc.runs.experiments import jobs, spec
from skelbbc.runs.models import defenses as kinds

NET = """
from torch import nn

def build(classes):
    return nn.Sequential(nn.Flatten(), nn.LazyLinear(classes))

def wide(classes):
    return nn.Sequential(nn.Flatten(), nn.Linear(600, 8), nn.Linear(8, classes))
"""
OWN = """
import torch
from skelbbc.defenses import TRADES, Defense, Retraining

class Centred(Defense):
    def __init__(self, victim):
        super().__init__(victim)
        self.register_buffer("mean", torch.zeros(()))

    def fit(self, train, val=None, **how):
        self.mean += train[0][0].mean()

    def forward(self, clips):
        return self.victim(clips) + self.mean

class Gentle(TRADES):
    beta = 0.5

class Exploding(Retraining):
    until: int = 3

    def loss(self, lesson):
        return lesson.usual_loss(lesson.inputs) / (lesson.objective.step < self.until)

class Broken(Retraining):
    def loss(self, lesson):
        return 1 / 0
"""
ATTACK = """
from skelbbc.attacks import Attack

class Idle(Attack):
    steps = 1

    def step(self, model, task, state):
        return state
"""
CHEAP = {"epochs": 2, "iterations": 1, "sghmc_steps": 2, "heads": 2, "particles": 2, "draws": 2}
CHEAP |= {f"{kind}_steps": 1 for kind in ("attack", "negative", "adversary")}
CODE, QUICK = "--allow-code", ("--suite", "quick", "--limit", 3)


@pytest.fixture(scope="module")
def trained(tmp_path_factory, clip_folder):
    folder = tmp_path_factory.mktemp("trained")
    write(folder / "net.py", NET)
    call("data", "prepare", "compared", clip_folder, "--frames", 10)
    job = "--data", "compared", "--run", folder / "run", "--epochs", 40, "--set", "augment=no", "--defense", "none"
    call("train", "--classifier", f"{folder}/net.py:build", *job)
    return folder


@pytest.fixture(autouse=True)
def run(trained, tmp_path, monkeypatch):
    """A copy of that run, and attacks of a few steps."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(SUITES, "quick", Suite("quick", steps=3, short=2, queries=3, eot=2))
    monkeypatch.setitem(SMART.recipes, "authors", SMART.recipes["authors"] | {"steps": 3})
    monkeypatch.setattr(stress, "under_corruptions", lambda *_: [])
    write(tmp_path / "own.py", OWN)
    return shutil.copytree(trained / "run", Path("runs/first"))


def record(folder):
    return json.loads((folder / "model.json").read_text())


def rows(found, table=0):
    return {row["name"]: row for row in found["tables"][table]["rows"]}


def test_every_defence_has_a_command_whose_flags_are_its_settings():
    assert list(defend_group.commands) == list(DEFENSES)
    for name, command in defend_group.commands.items():
        steps = [flag for flag in command.params if flag.name == "attack_steps"]
        settings = getattr(DEFENSES[name], "Settings", DEFENSES[name])
        assert all(flag.help.endswith(f"[default: {settings.attack_steps}]") for flag in steps)


@pytest.mark.parametrize("kind", DEFENSES)
def test_each_defence_is_stored_and_loads_as_it_was_fitted(run, kind, monkeypatch):
    victim, fitted, measure = (run / "victim/weights.safetensors").read_bytes(), [], runs.models.storage._metrics
    monkeypatch.setattr(
        runs.models.storage, "_metrics", lambda model, *rest: fitted.append(model) or measure(model, *rest)
    )
    known = kinds.setting_names(DEFENSES[kind])
    settings = [word for key, value in CHEAP.items() if key in known for word in ("--set", f"{key}={value}")]
    found = document("defend", kind, CODE, *settings)["models"]

    opened, outputs = runs.Run(run, allow_code=True), []
    for model in (fitted[0], runs.load_model(opened, kind)):
        torch.manual_seed(0)
        outputs.append(model(opened.data().batch(range(4)).inputs))
    assert torch.equal(*outputs)
    assert list(found) == ["victim", kind] and (run / "victim/weights.safetensors").read_bytes() == victim
    assert (found[kind]["threshold"] is not None) == (kind in ("ccat", "bbc-ccat", "flip"))


def test_ccat_rejects_in_predict_without_an_evaluation(run, clip_folder, write_mat, tmp_path):
    call("defend", "ccat", CODE, "--steps", 2, "--eps", "3cm", "--epochs", 40)
    opened = runs.Run(run, allow_code=True)
    val = opened.data().split("val")
    batch = val.batch(range(len(val)))
    confidence, labels = runs.load_model(opened, "ccat")(batch.inputs).softmax(1).max(1)
    assert record(run / "ccat")["threshold"] == pytest.approx(confidence[labels == batch.labels].min().item())

    still = write_mat(tmp_path / "still", edit=lambda joints: joints[..., :1].repeat(12, 2))
    found = document("predict", CODE, still, *clip_folder.glob("*_s1_*"))["predictions"]
    assert found[0]["rejected"] and not all(each["rejected"] for each in found)


def test_a_stack_makes_its_inner_model_first_and_hides_neither_noise_nor_rejection(run):
    call("defend", "own.py:Centred+noise", CODE, "--sigma", "1mm")
    call("defend", "flip", "--model", "centred", CODE)
    parents = [record(run / name)["parent"] for name in ("centred", "centred+noise", "centred+flip")]
    assert parents == ["victim", "centred", "centred"]
    assert "randomised" in call("export", CODE, "--model", "centred+noise", status=2).stderr
    for inner in ("centred+noise", "centred+flip"):
        assert "must come last" in call("defend", "aaa", "--model", inner, CODE, status=2).stderr

    call("defend", "ccat", CODE, "--epochs", 30, "--steps", 1)
    assert document("defend", "ccat+aaa", CODE)["models"]["ccat+aaa"]["threshold"] is not None


def test_only_a_stack_that_keeps_its_victims_labels_is_attacked_through_it(domain, clips):
    examples, victim = TensorExamples(clips, torch.zeros(24).long()), linear(2)
    for inner, keeps in ((victim, True), (AAA(victim, domain), True), (InputNoise(victim, domain), False)):
        assert EvaluatedModel(AAA(inner, domain), examples, 0, 32).keeps_labels == keeps


def test_a_held_model_never_stands_in_for_another_and_an_edit_is_noticed(run):
    call("defend", "own.py:Gentle", CODE, "--epochs", 1, "--name", "mart")
    for row in ("mart", "own.py:Gentle,name=mart,beta=2"):
        assert "name=other" in call("compare", "aaa", row, CODE, status=2).stderr
    assert not (run / "aaa").exists()

    write(Path("own.py"), OWN + "# edited")
    assert "has changed" in call("defend", "own.py:Gentle", CODE, "--epochs", 1, "--name", "mart").stderr


def test_a_dry_run_lists_what_each_run_holds_and_imports_no_name_from_it(run):
    bare = shutil.copytree(run, "bare")
    call("defend", "aaa", CODE, "--name", "kept")
    lines = call("compare", "--run", run, "--run", bare, "--dry-run").stdout.splitlines()
    assert lines == [f"skelbbc compare kept --run {run}", "skelbbc compare victim --run bare"]

    shutil.copytree(run / "kept", run / "marker:X")
    write(Path("marker.py"), "open('imported', 'w')")
    call("compare", "--dry-run", status=2)
    assert not Path("imported").exists()


def test_own_defences_are_imported_only_when_named_or_allowed(run, trained):
    named = "--classifier", f"{trained}/net.py:build"
    call("defend", "own.py:Centred", *named)
    call("defend", "own.py:Gentle", *named, "--epochs", 1, "--eps", "2mm")

    settings = record(run / "gentle")["settings"]
    assert (settings["method"]["beta"], settings["threat"]["eps"]) == (0.5, 0.002)
    assert runs.load_model(runs.Run(run, allow_code=True), "centred").mean != 0
    assert "--allow-code" in call("attack", "fgsm", *named, "--model", "centred", status=2).stderr
    assert "ZeroDivisionError at own.py" in call("defend", "own.py:Broken", CODE, status=1).stderr


def test_the_manuals_own_defences_work(run):
    (example,) = [text for _, _, text in blocks(PAGES["guides/extend"]) if "class Blurred" in text]
    write(Path("manual.py"), example)
    assert document("defend", "manual.py:Blurred", CODE)["models"]["blurred"]["clean_accuracy"] > 0.9
    found = document("defend", "manual.py:LogitPairing", CODE, "--set", "weight=0.01", "--steps", 1)
    assert found["models"]["logitpairing"]["clean_accuracy"] > 0.9
    assert all(f"`{kind}`" in PAGES["reference/defenses"].read_text("utf-8") for kind in DEFENSES)


@pytest.mark.slow
def test_a_diverged_defence_keeps_its_checkpoint_and_spoils_no_other_row(run):
    failed = call("compare", "own.py:Exploding", "aaa", CODE, *QUICK, status=1)
    assert "the loss is inf" in failed.stderr and "diverged with seed 0" in failed.stdout and "aaa" in failed.stdout
    assert (run / "exploding/checkpoint.pt").exists() and document("runs")["runs"][0]["status"] == "diverged"

    call("defend", "own.py:Exploding", CODE, "--set", "until=99")
    assert record(run / "exploding")["finished"] and (run / "exploding/diverged.pt").exists()


@pytest.mark.slow
def test_compare_agrees_with_evaluate_and_resumes(run):
    command = "compare", "pgd-at,epochs=30,name=robust", "aaa", CODE, *QUICK, "--eps", "2cm"
    first = document(*command)
    stamps = {path: path.stat().st_mtime_ns for path in run.glob("*/**/*") if path.suffix in (".h5", ".safetensors")}
    again = document(*command)
    assert stamps == {path: path.stat().st_mtime_ns for path in stamps}

    alone = document("evaluate", CODE, *QUICK, "--eps", "2cm")["models"]
    for found in (rows(first), rows(again)):
        assert list(found) == list(alone) == ["victim", "robust", "aaa"]
        for name, row in found.items():
            assert row["robust_accuracy"]["mean"] == alone[name]["robust_accuracy"]
            assert row["published"]["smart"] and row["attacks"]["apgd"] and row["training_seconds"]["mean"] > 0
    assert rows(first)["robust"]["trained_at"] == "L∞ 20 mm"
    assert rows(first)["aaa"]["paired"]["verdict"] == "no better"
    assert [row["model"] for row in csv.DictReader((run / "comparison.csv").read_text("utf-8").splitlines())] == list(
        alone
    )
    assert "no better than victim" in (run / "comparison.md").read_text("utf-8")
    assert "trained at L∞ 20 mm" in call("compare", CODE, *QUICK).stdout


@pytest.mark.slow
def test_the_dry_runs_commands_do_all_the_work_in_any_order(trained):
    nets = [word for name in ("build", "wide") for word in ("--classifier", f"{trained}/net.py:{name}")]
    command = (
        "compare",
        "trades,beta=1",
        "--data",
        "compared",
        *nets,
        "--seeds",
        2,
        "--epochs",
        2,
        "--out",
        "a b",
        *QUICK,
    )
    lines = call(*command, "--dry-run").stdout.splitlines()
    assert len(lines) == 4 and not Path("a b").exists()
    for line in reversed(lines):
        call(*shlex.split(line)[1:])
    made = set(Path("a b").glob("*/**/*"))

    found = document(*command)
    assert set(Path("a b").glob("*/**/*")) == made
    assert [table["classifier"] for table in found["tables"]] == ["net.py:build", "net.py:wide"]
    row = rows(found)["trades-beta-1"]
    assert row["seeds"] == [0, 1] and row["clean_accuracy"]["deviation"] is not None

    folders = found["tables"][0]["runs"]
    copied = shutil.copytree(folders[0], "copy")
    merged = document("compare", CODE, *QUICK, *(word for each in (*folders, copied) for word in ("--run", each)))
    assert rows(merged)["trades-beta-1"]["robust_accuracy"] == row["robust_accuracy"]


def test_added_attacks_get_columns_that_agree_with_attack_and_stay_in_a_dry_run(run):
    write(Path("idle.py"), ATTACK)
    budget = CODE, "--limit", 6, "--eps", "30cm"
    command = "compare", *budget, "--suite", "quick", "--no-published", "--attack", "idle.py:Idle", "--attack", "fgsm"
    (line,) = call(*command, "--dry-run").stdout.splitlines()
    text, victim = call(*shlex.split(line)[1:]).stdout, document("attack", "fgsm", *budget)["models"]["victim"]

    found = rows(json.loads((run / "comparison.json").read_text()))["victim"]["own"]
    expected = {"idle": victim["clean_accuracy"], "fgsm": victim["robust_accuracy"]}
    assert {name: each["mean"] for name, each in found.items()} == pytest.approx(expected)
    assert expected["fgsm"] < expected["idle"]
    first = next(csv.DictReader((run / "comparison.csv").read_text("utf-8").splitlines()))
    assert {name: float(first[f"own_{name}_accuracy"]) for name in expected} == pytest.approx(expected)
    for table in (text, *((run / f"comparison.{suffix}").read_text("utf-8") for suffix in ("md", "tex"))):
        assert "idle alone" in table.lower() and "fgsm alone" in table.lower()


@pytest.mark.parametrize("lost", [[], ["fall"]])
def test_a_model_that_has_lost_a_class_is_never_called_better(run, monkeypatch, lost):
    def defence_wins_every_clip(run, folder, *job, **how):
        is_defence = folder.name != "victim"
        metrics = reports.model(["fall", "sit", "walk"], 0.5) | {"paper": [], "lost_classes": lost * is_defence}
        metrics["effort"] = {"sample": 20}
        return SimpleNamespace(accuracy=torch.full((20,), float(is_defence)), metrics=metrics)

    monkeypatch.setattr(jobs, "evaluate_model", defence_wins_every_clip)
    text = call("compare", "aaa", CODE, *QUICK, "--no-published").stdout
    row = rows(json.loads((run / "comparison.json").read_text()))["aaa"]
    _, fields = csv.DictReader((run / "comparison.csv").read_text("utf-8").splitlines())

    assert ("better than victim" in text, "no longer recognises fall" in text) == (not lost, bool(lost))
    assert row["paired"]["verdict"] == fields["verdict"] == ("mixed" if lost else "better")
    assert (row["lost_classes"], fields["lost_classes"]) == (lost, "".join(lost))


@pytest.mark.slow
def test_seeds_on_one_run_share_its_victim(run):
    found = rows(document("compare", "flip", CODE, "--seeds", "0,4", *QUICK))
    assert (found["victim"]["seeds"], found["flip"]["seeds"]) == ([0], [0, 4])
    assert rows(document("compare", CODE, *QUICK))["flip"]["seeds"] == [0, 4]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("compare trade", "Did you mean 'trades'"),
        ("compare trades mart,bta=1", "Did you mean 'beta'"),
        ("compare trades mart,beta=x", "must be a number"),
        ("compare trades ccat,eps=3", "Cannot read the size"),
        ("compare trades --set heads=2", "Unknown setting 'heads'"),
        ("compare trades --against mart", "Unknown row"),
        ("compare trades --seeds two", "Cannot read the seeds"),
        ("compare trades --seeds 99999999", "1 to 100 seeds"),
        ("compare trades --attack pdg", "Did you mean 'pgd'"),
        ("compare trades --attack square --norm l2", "works in linf"),
        ("compare --data compared --attack frame --dry-run", "attacks images"),
        ("compare trades --size tiny", "need --data"),
        ("compare trades,name=a mart,name=a", "Two rows"),
        ("compare trades mart,name=../a", "cannot be named"),
        ("compare --data compared --classifier stgnc", "Did you mean 'stgcn'"),
        ("compare bbc+flip,name=bbc", "a model that it needs"),
        ("compare trades,name=victim", "a model that it needs"),
        ("compare mart,beta=x --data compared --dry-run", "must be a number"),
        ("compare --data nothing --dry-run", "neither a dataset"),
        ("defend bbc+trades", "cannot go around"),
        ("defend noise --sigma 0mm", "above 0"),
        ("defend noise --model gone", "Unknown model"),
        ("defend smoothing --set window=4", "must be odd"),
        ("defend ccat --transition linear", "Choices: exponential, power"),
        ("defend own.py:torch", "not a defence"),
        ("defend own.py:Centred --set a=1", "has no settings"),
    ],
)
def test_mistakes_are_refused_before_any_work(run, command, message):
    assert message in call(*command.split(), CODE, status=2).stderr
    assert [path.parent.name for path in Path("runs").glob("*/*/model.json")] == ["victim"]


def test_lists_groups_and_settings_are_told_apart():
    found = spec.parse_defenses(["bbc,trades,beta=1,decay=0.5,0.8,mart", "bbc,recipe=authors", "victim", "ablations"])
    assert [defense.name for defense in found[:5]] == [
        "bbc",
        "trades-beta-1-decay-0.5-0.8",
        "mart",
        "bbc-authors",
        "bbc-heads-1",
    ]
    assert found[1].own == {"beta": "1", "decay": "0.5,0.8"}
    assert spec.parse_defenses([defense.word() for defense in found]) == found


def test_a_setting_reaches_a_defence_and_a_guards_control_under_its_synonym():
    guard, control = spec.parse_defenses(["guard,train_fraction=0.5"])
    assert guard.settings({}) == control.settings({}) == {"train_share": "0.5"}
    assert spec.parse_defenses([guard.word(), "control,train_fraction=0.5"])[2:] == []
    assert spec.parse_defenses(["trades"])[0].settings({"train_fraction": 0.5, "heads": 1}) == {"train_share": 0.5}


def test_the_paired_tests_are_scipys_and_a_verdict_needs_both():
    baseline, accuracy = torch.zeros(3, 40), torch.zeros(3, 40)
    baseline[:, -2:] = 1
    for seed, wins in enumerate((20, 22, 25)):
        accuracy[seed, :wins] = 1
    found = paired(accuracy, baseline)
    assert found["p_clips"] == pytest.approx(2 * stats.binom.cdf(2, 27, 0.5))
    assert found["p_seeds"] == pytest.approx(stats.ttest_rel(accuracy.mean(1), baseline.mean(1)).pvalue, rel=1e-4)
    assert (found["verdict"], paired(baseline, accuracy)["verdict"]) == ("better", "worse")

    accuracy[1:] = 0
    assert paired(accuracy, baseline)["p_clips"] < 0.05 and paired(accuracy, baseline)["verdict"] == "no better"
    assert spread([1, 2, 6])["deviation"] == pytest.approx(7**0.5) and spread([1, None]) is None
