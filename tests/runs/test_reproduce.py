"""`reproduce`, on linear models of a user's own, with attacks of a few steps."""

import csv
import json
import re
import runpy
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers.commands import call, document
from helpers.motion_files import write
from torch import nn

from skelbbc import runs
from skelbbc.attacks import FGSM, Linf, ResultFolder
from skelbbc.classifiers.recipes import training_recipe
from skelbbc.core.examples import TensorExamples
from skelbbc.core.models import Defense
from skelbbc.defenses import DEFENSES
from skelbbc.evaluation import SUITES, Suite, stress
from skelbbc.image import ImageDomain
from skelbbc.motion import NTU, MotionDomain
from skelbbc.runs.experiments.reproduce import columns, published
from skelbbc.runs.experiments.reproduce.metrics import detection
from skelbbc.runs.experiments.reproduce.recipes import RECIPES
from skelbbc.training import TrainingSettings

ROOT = Path(__file__).resolve().parents[2]
NET = """
from torch import nn

def motion(classes):
    return nn.Sequential(nn.Flatten(), nn.LazyLinear(classes))

def images(classes):
    return nn.Sequential(nn.Conv2d(3, 4, 3, 2), nn.Conv2d(4, 4, 3), nn.Flatten(), nn.Linear(4, classes))
"""
SMALL = "--suite", "quick", "--limit", 3, "--steps", 3, "--allow-code"
BBC = {"iterations": 1, "sghmc_steps": 2, "negative_steps": 1, "adversary_steps": 1}
CHEAP = BBC | {"epochs": 1, "attack_steps": 1, "draws": 2, "particles": 2}
MOTION = "motion", "basar", "eot-smart", "trades-budget", "heads", "ccat"


def settings(values):
    return [word for key, value in values.items() for word in ("--set", f"{key}={value}")]


@pytest.fixture(scope="module")
def trained(tmp_path_factory, clip_folder):
    folder = tmp_path_factory.mktemp("reproduced")
    write(folder / "net.py", NET)
    call("data", "prepare", "reproduced", clip_folder, "--frames", 10)
    labels = np.arange(30) % 3
    pixels = np.random.default_rng(0).integers(0, 120, (30, 8, 8, 3)) + 120 * np.eye(3)[labels, None, None]
    np.savez(folder / "pixels.npz", images=pixels.astype(np.uint8), labels=labels)
    for name, data in {"motion": "reproduced", "images": folder / "pixels.npz"}.items():
        job = "--data", data, "--run", folder / name, "--epochs", 20, "--set", "augment=no", "--defense", "none"
        call("train", "--classifier", f"{folder}/net.py:{name}", *job)
    return folder


@pytest.fixture(autouse=True)
def brief(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(SUITES, "quick", Suite("quick", steps=2, short=1, queries=2, eot=2))
    monkeypatch.setattr(stress, "under_corruptions", lambda *_: [])


@pytest.fixture
def run(trained):
    return shutil.copytree(trained / "motion", Path("runs/first"))


def rows(found, table=0):
    return {row["name"]: row for row in found["tables"][table]["rows"]}


def models(run):
    return {path.parent.name: json.loads(path.read_text()) for path in run.glob("*/model.json")}


def places(recipe):
    return [(data, network) for data, networks in recipe.figures.items() for network in networks]


def test_the_shipped_figures_are_those_of_the_specification(shared):
    with shared("spec/published.csv").open() as file:
        wanted = {tuple(line[:5]): float(line[5]) for line in list(csv.reader(file))[1:]}
    shipped = {
        (recipe.table, *place, row.replace("victim", "none"), column): value
        for recipe in RECIPES.values()
        for place in places(recipe)
        for row, figures in recipe.figures[place[0]][place[1]].items()
        for column, value in figures.items()
        if recipe.table != "CCAT"
    }
    assert shipped == wanted

    text = shared("spec/defenses.md").read_text("utf-8")
    for data, networks in published.table("CCAT").items():
        pairs = re.findall(r"([\d.]+) / ([\d.]+)", re.search(rf"^\| {data} \|.*", text, re.M)[0])
        found = zip(*(networks["ResNet-20"][row].values() for row in ("AT", "CCAT")), strict=True)
        assert list(found) == [tuple(map(float, pair)) for pair in pairs]


@pytest.mark.parametrize(("data", "rate"), [("SVHN", 0.1), ("CIFAR-10", 0.075)])
def test_ccat_has_its_authors_network_and_schedule_on_images_alone(data, rate):
    recipe, official = RECIPES["ccat"], training_recipe("resnet20-wide", "official")
    for row in recipe.rows(data, "ResNet-20", []):
        (stage,) = row.stages
        given = stage.settings(recipe.settings_on(data, "image"))
        values = runs.kinds.retraining_values(DEFENSES[stage.text], ImageDomain(), official | {"accumulate": 2}, given)
        training = TrainingSettings(**values["training"])

        assert (training.epochs, training.batch_size * training.accumulate, training.weight_decay) == (200, 100, 0)
        assert [training.rate(epoch / 200) for epoch in (0, 0.9, 57)] == pytest.approx([rate, rate, rate * 0.95**57])
        assert stage.settings(recipe.settings_on(data, "motion")).keys() <= {"attack_steps", "half"}
    commands = runs.reproduce("ccat", data=[published.DATASETS[data].name], dry_run=True)["commands"]
    assert len(commands) == 2 and all("--classifier resnet20-wide " in command for command in commands)


def test_the_figures_are_package_data(monkeypatch):
    declared = {}
    monkeypatch.chdir(ROOT)
    monkeypatch.setattr(pytest.importorskip("setuptools"), "setup", declared.update)
    runpy.run_path("setup.py")
    (name,) = declared["package_data"][published.__package__]
    assert published.__package__ in declared["packages"] and Path(published.__file__).with_name(name).is_file()


@pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)
def test_each_published_row_and_column_has_a_method_or_a_reason(recipe):
    for data, network in places(recipe):
        domain = ImageDomain() if published.DATASETS[data].kind == "image" else MotionDomain(NTU)
        for row in recipe.rows(data, network, ["authors"]):
            assert all(entry.text in DEFENSES for entry in row.stages)
            assert row.stages or row.not_run or row.name == "victim"
        for title in recipe.columns(data, network)[1:]:
            found = columns.column(title, domain, 10, data, None)
            assert found.attack or found.threat or found.not_run
            if found.attack and (size := re.search(r" (0\.\d+|\d/255)$", title)):
                assert found.attack.threat == domain.threat("linf", size[1])
    assert f"| `{recipe.name}` |" in (ROOT / "docs/guides/reproduce.md").read_text("utf-8")


@pytest.mark.slow
@pytest.mark.parametrize(("name", "kind"), [(name, "motion" if name in MOTION else "images") for name in RECIPES])
def test_each_recipe_fills_a_row_of_its_table(trained, name, kind):
    recipe, run = RECIPES[name], shutil.copytree(trained / kind, Path("run"))
    stages = [entry for place in places(recipe) for row in recipe.rows(*place, ["paper"]) for entry in row.stages]
    known = {key for entry in stages for key in runs.kinds.setting_names(DEFENSES[entry.text])}
    cheap = {key: value for key, value in CHEAP.items() if key in known}
    cheap |= {"perception": "victim"} if kind == "images" and "perception" in known else {}
    listed = next(each["rows"] for each in document("reproduce")["recipes"] if each["name"] == name)
    some = {"motion": "rs,bbc", "gowal": "gowal,bbc", "heads": "bbc-heads-1", "ccat": "at"}.get(name, listed[-1])
    found = document("reproduce", name, "--run", run, "--row", some, *SMALL, *settings(cheap))

    (table,) = found["tables"]
    assert not table["published"]["same_data"] and not table["published"]["same_network"]
    assert "published figures are of other data" in Path(found["files"]["markdown"]).read_text("utf-8")
    ran = [row for row in table["rows"] if not row["not_run"]]
    assert len({row["models"][0] for row in ran}) == len(ran) > 0
    assert [row["name"] for row in table["rows"] if row["not_run"]] == ["gowal"] * (name == "gowal")
    for row in ran:
        assert row["robust_accuracy"]["mean"] <= row["ours"]["clean"]["mean"]
        for column in table["columns"]:
            if column["not_run"]:  # three classes are too few for AutoAttack
                assert row["ours"][column["name"]] is None and "autoattack" in column["not_run"].lower()
            elif name not in ("basar", "ccat"):  # theirs are undefined if nothing is fooled, or accepted
                assert row["ours"][column["name"]]["mean"] <= row["ours"]["clean"]["mean"]


@pytest.mark.slow
def test_ccats_table_runs_the_attack_of_its_authors_at_each_threat(run):
    how = "--run", run, "--row", "at", "--column", "rerr-linf-0.06,rerr-l2-2", *SMALL
    (table,) = document("reproduce", "ccat", *how, "--set", "epochs=1", "--set", "attack_steps=1")["tables"]

    stored = [json.loads(path.read_text()) for path in run.glob("pgd-at-half/attacks/pgd-*/attack.json")]
    assert sorted(each["attack"]["threat"]["eps"] for each in stored) == pytest.approx([0.02, 0.8])
    assert {each["attack"]["settings"]["momentum_from"] for each in stored} == {"kept"}
    assert all("confident" in str(each["goal"]).lower() for each in stored)
    assert [column.get("steps") for column in table["columns"]] == [None, 3, 3]


@pytest.mark.slow
def test_our_figures_are_those_of_attack_and_evaluate(run):
    how = "--run", run, "--limit", 6, "--allow-code"
    sizes = document("attack", "basar", *how, "--queries", 40)["models"]["victim"]["means"]
    found = document("reproduce", "VII", *how, "--row", "victim", "--suite", "quick", "--steps", 40, "--eps", "4cm")
    worst = document("evaluate", *how, "--suite", "quick", "--eps", "4cm")["models"]["victim"]["robust_accuracy"]

    row, unit = rows(found)["victim"], runs.Run(run).problem.domain.body_height / 6
    assert len(list(run.glob("victim/attacks/basar*"))) == 1
    assert row["ours"]["basar-l"]["mean"] == pytest.approx(sizes["l"] / unit)
    assert row["ours"]["basar-delta-b-b"]["mean"] == pytest.approx(sizes["bone_ratio"])
    assert row["published"] == {"clean": None, "basar-l": 0.77, "basar-delta-a": 0.21, "basar-delta-b-b": 0.0042}
    assert row["robust_accuracy"]["mean"] == worst


@pytest.mark.slow
def test_a_model_is_taken_up_by_its_settings_and_never_by_its_name(run):
    as_published = settings(BBC | {"shared_chains": "false"})
    call("defend", "bbc", "--allow-code", "--recipe", "authors", "--name", "theirs", *as_published)
    call("defend", "bbc", "--allow-code", "--heads", 2, *as_published)
    call("defend", "bbc", "--allow-code", "--name", "shared", *settings(BBC))
    before = models(run)
    job = "reproduce", "motion", "--run", run, "--row", "bbc", "--recipe", "authors", "--recipe", "paper", *SMALL
    found = document(*job, *settings(BBC))

    theirs, ours = (Path(row["models"][0]).name for row in found["tables"][0]["rows"])
    after = models(run)
    assert theirs == "theirs" and after == before | {ours: after[ours]} and after[ours]["settings"]["heads"] == 5
    assert ours not in before and after[ours]["settings"]["shared_chains"] is False
    stamps = {path: path.stat().st_mtime_ns for path in run.rglob("*.h5")}
    assert document(*job, *settings(BBC)) == found
    assert stamps and stamps == {path: path.stat().st_mtime_ns for path in run.rglob("*.h5")}


@pytest.mark.slow
def test_the_jobs_of_a_dry_run_leave_only_the_table_to_gather(trained):
    job = "reproduce", "trades-budget", "--data", "reproduced", "--classifier", f"{trained}/net.py:motion", *SMALL
    job += "--row", "victim,trades-0.05", "--epochs", 1, "--set", "attack_steps=1", "--seeds", 2, "--beside", "ntu60"
    commands = document(*job, "--dry-run")["commands"]
    assert len(commands) == 4 and not Path("runs").exists()
    for command in reversed(commands):
        call(*shlex.split(command)[1:])
    made = {run: models(run) for run in Path("runs").glob("compare-*")}
    found = rows(document(*job))

    assert len(made) == 2 and made == {run: models(run) for run in Path("runs").glob("compare-*")}
    assert found["trades-0.05"]["seeds"] == [0, 1] and found["victim"]["published"]["clean"] == 0.768
    for run, held in made.items():
        unit = runs.Run(run).problem.domain.body_height / 6
        assert held["trades-0.05"]["settings"]["threat"]["eps"] == pytest.approx(0.05 * unit, rel=1e-3)


def test_a_given_run_takes_the_place_of_a_new_one(run, trained):
    backbones = "--classifier", f"{trained}/net.py:motion", "--classifier", "sgn"
    job = "reproduce", "motion", "--data", "reproduced", *backbones, "--run", run, "--row", "victim", "--dry-run"
    assert [command.split()[3:-2] for command in document(*job)["commands"]] == [
        ["--run", str(run)],
        ["--data", "reproduced", "--classifier", "sgn"],
    ]


def test_a_dry_run_needs_no_data(own_home):
    assert len(document("reproduce", "motion", "--dry-run")["commands"]) == 3 * 4 * 7
    assert len(document("reproduce", "heads", "--classifier", "sgn", "--dry-run")["commands"]) == 4
    assert [each["name"] for each in document("reproduce", "jem", "--dry-run")["not_run"]] == ["FAB"]
    assert not any(own_home.iterdir()) and not any(Path().iterdir())


def test_missing_data_is_shown_as_not_run_with_the_reason(own_home):
    shown = call("reproduce", "ccat", status=1)
    assert "not run / 39.1" in shown.stdout and "Not run (AT, CCAT): svhn is not prepared" in shown.stdout
    assert "no row could be run" in shown.stderr and not any(Path().iterdir())


def test_detection_counts_the_inputs_whose_class_the_noise_changes(tmp_path):
    class Brighter(Defense):
        randomized = True

        def forward(self, inputs, streams=None):
            return self.victim(inputs + 0.1)

    model = nn.Sequential(nn.Flatten(), nn.Linear(1, 2))  # class 1 above 0.5
    model[1].weight.data, model[1].bias.data = torch.tensor([[-1.0], [1.0]]), torch.tensor([0.5, -0.5])
    pixels, labels = torch.tensor([0.1, 0.45, 0.52, 0.62, 0.64]).view(5, 1, 1, 1), torch.tensor([0, 0, 1, 1, 1])
    examples, results = TensorExamples(pixels, labels), ResultFolder(tmp_path / "results")
    FGSM(ImageDomain(), threat=Linf(0.15)).stream(model, examples, results.add)  # to 0.6, 0.37, 0.47 and 0.49

    assert detection(Brighter(model), examples, results, 2) == pytest.approx({"tpr": 0.5, "fpr": 0.2, "auroc": 0.65})


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("moton", "Did you mean 'motion'"),
        ("motion --row trade", "Did you mean 'trades'"),
        ("motion --column pgd", "Unknown column"),
        ("motion --beside svhn", "Unknown published dataset"),
        ("motion --recipe mine", "Unknown recipe"),
        ("basar --set beta=1", "Unknown setting"),
        ("motion --classifier vgg16", "vgg16 takes images"),
        ("pgd --data reproduced", "holds motion"),
        ("pgd --data cifar100 --row fat --dry-run", "has no row fat"),
        ("motion --data reproduced --set iterations=x", "whole number"),
        ("motion --data reproduced --eps 8/255", "Cannot read the size"),
        ("motion --run somewhere --size tiny", "need --data"),
    ],
)
def test_a_mistake_is_refused_before_any_work(trained, words, message):
    assert message in call("reproduce", *words.split(), status=2).stderr
    assert not any(Path().iterdir())
