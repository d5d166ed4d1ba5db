"""The manual's links lead somewhere, its commands parse, and its examples run on synthetic files."""

import json
import re
import runpy
import shutil
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from urllib.parse import unquote

import click
import h5py
import pytest
from click.testing import CliRunner
from helpers import manual_files as files
from helpers.commands import call
from helpers.manual import DOCS, PAGES, ROOT, anchors, blocks, commands, links, overridden, parse, spans

from skelbbc.cli.main import main
from skelbbc.core.settings import setting_types
from skelbbc.defenses import BBCSettings
from skelbbc.evaluation import SUITES

# What makes the files that a page names. "run" is a trained run, and "hagrid.pth" a download.
NEEDS = {
    "README": (files.ntu,),
    "concepts/bbc": ("run",),
    "guides/attack": ("run",),
    "guides/certify": ("run",),
    "guides/checkpoints": (files.checkpoints, "hagrid.pth"),
    "guides/compare": ("run", files.two_runs, files.utd_mhad),
    "guides/data": (files.ntu, partial(files.clips, "my-clips")),
    "guides/datasets": (files.nw_ucla,),
    "guides/defend": ("run",),
    "guides/deploy": ("run",),
    "guides/evaluate": ("run",),
    "guides/extend": (files.clips,),
    "guides/images": (files.pictures,),
    "guides/own-data": (files.clips, files.mocap, files.poses, files.estimator_output),
    "guides/own-model": (files.poses, files.detector),
    "guides/render": (files.attacked_run,),
    "guides/reproduce": (files.prepared_ntu, files.utd_mhad),
    "guides/scale": (files.prepared_ntu,),
    "guides/transfer": (files.utd_mhad,),
    "reference/bbc": ("run",),
    "tutorials/published-checkpoint": ("hagrid.pth",),
}
# What a block that holds this text takes as given.
BEFORE = {
    "six successes of median size": files.attacked_image_run,
    "export --format bvh": lambda: shutil.rmtree("runs/images"),
}
# The variables that a page's Python blocks take as given, for each block in turn.
GIVEN = {"reference/bbc": [files.motion_batches], "guides/render": [files.motion_arrays, files.image_arrays]}
# Every command that has one of these flags gets it, in place of its own.
LESS_WORK = "--size=tiny --epochs=1 --iterations=1 --heads=2 --steps=2 --queries=30 --limit=4 --draws=16 --no-published"
# But not those that it would refuse, where its line matches one of these.
REFUSES = {
    r"\.py:|--weights|^compare(?!.* --data)": ["--size"],
    r"^defend \S*\.py:": ["--epochs", "--steps"],
    r"^defend (guard|purifier)$": ["--steps"],  # a later `compare` must find the settings that it asks for
    "^certify --model certified-guard|--weights|^compare --run": ["--epochs"],
    "--defense (none|purifier)": ["--iterations", "--heads"],
    "export(?!.* --limit)|^render": ["--limit"],
    "^attack (?!basar)": ["--queries"],
    "^attack basar": ["--steps"],
}
# Lines that match one of these get further flags.
SMALLER = {
    "^data prepare ntu120": ["--frames=12"],
    "^reproduce motion --data ntu60$": ["--row=victim", "--classifier=sgn"],
    "--row bbc": ["--classifier=sgn", "--set=iterations=1"],
    "--seeds 3": ["--seeds=1"],
}
# The commands of the results need downloads, and the generated reference has only their forms.
RUN = [page for page in PAGES if not re.match("results|reference/(commands|python)", page)]

every_page = pytest.mark.parametrize("page", PAGES)


def shell_commands(page):
    return [words for language, _, text in blocks(PAGES[page]) if language == "sh" for words in commands(text)]


def has_examples(page):
    return bool(shell_commands(page)) or any(language == "python" for language, _, _ in blocks(PAGES[page]))


def run_command(words):
    context, line = parse(words), " ".join(words)
    flags = {flag for option in context.command.params for flag in (*option.opts, *option.secondary_opts)}
    flags -= {flag for pattern, refused in REFUSES.items() if re.search(pattern, line) for flag in refused}
    less = [word for word in LESS_WORK.split() if word.partition("=")[0] in flags]
    less += [flag for pattern, more in SMALLER.items() if re.search(pattern, line) for flag in more]
    result = CliRunner().invoke(main, overridden(words, less), catch_exceptions=False)
    fell_short = "--fail-under" in words and re.search(r"^Failed: .* keeps .* is required", result.stderr, re.M)
    assert result.exit_code == bool(fell_short), f"skelbbc {line}\n{result.output}"


def run_page(page):
    """Its blocks in order, in the current folder. Returns the names that its Python has made."""
    names, given = {"__name__": __name__}, iter(GIVEN.get(page, ()))
    for language, line, text in blocks(PAGES[page]):
        if language == "python":
            names |= next(given, dict)()
            exec(compile("\n" * (line - 1) + text, PAGES[page], "exec"), names)
        elif language == "sh":
            for need in (need for words, need in BEFORE.items() if words in text):
                need()
            for words in (words for words in commands(text) if words[:2] != ["data", "fetch"]):
                run_command(words)
    return names


def save_examples():
    """A Python block that starts with `# NAME.py` is that file."""
    for language, _, text in (block for path in PAGES.values() for block in blocks(path)):
        if language == "python" and (name := re.match(r"# (\w+\.py)\n", text)):
            Path(name[1]).write_text(text, "utf-8")
    (defence,) = [text for _, _, text in blocks(PAGES["guides/extend"]) if "class Blurred" in text]
    Path("defence.py").write_text(defence, "utf-8")


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A folder whose newest run has a victim and BBC, for the classes `fall` and `walk`."""
    folder = tmp_path_factory.mktemp("trained")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        files.clips()
        run_command(["train", "--data", str(folder / "clips"), "--frames", "12"])
    return folder


@pytest.fixture
def desk(tmp_path, monkeypatch, own_home):
    """An empty folder but for the manual's Python files, where evaluations and fitting are short."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    for name, suite in SUITES.items():
        monkeypatch.setitem(SUITES, name, replace(suite, steps=2, short=1, queries=2, eot=2))
    monkeypatch.setattr("skelbbc.defenses.bbc.settings.ITERATIONS", 1)  # for commands without a flag for these
    monkeypatch.setattr("skelbbc.defenses.post_train.base._MOST_EPOCHS", 1)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    save_examples()
    yield tmp_path
    sys.modules.pop("attack", None)


@every_page
def test_links_lead_to_a_file_and_a_heading(page):
    def leads_somewhere(link):
        file, _, anchor = unquote(link).partition("#")
        target = (PAGES[page].parent / file).resolve() if file else PAGES[page]
        return target.exists() and target.is_relative_to(ROOT) and (not anchor or anchor in anchors(target))

    assert [link for link in links(PAGES[page]) if not leads_somewhere(link)] == []


@every_page
def test_commands_parse_and_scripts_exist(page):
    mentioned = [words for text in spans(PAGES[page]) for words in commands(text)]
    faults = []
    for words in shell_commands(page) + mentioned:
        try:
            parse(words)
        except click.UsageError as error:  # a sentence may leave arguments out, or put NAME or … for one
            excused = isinstance(error, click.MissingParameter | click.exceptions.NoArgsIsHelpError)
            excused |= bool(re.search(r"'([A-Z]+|…)'", error.format_message()))
            if not (excused and words not in shell_commands(page)):
                faults.append(f"skelbbc {' '.join(words)}: {error.format_message()}")
    scripts = re.findall(r"\bpython3? ([\w./]+\.py)", PAGES[page].read_text("utf-8"))

    assert faults + [f"no file {script}" for script in scripts if not (ROOT / script).is_file()] == []


@every_page
def test_every_block_names_its_language(page):
    """Or its commands would not be run."""
    assert all(language for language, _, _ in blocks(PAGES[page]))


def test_commands_are_found_wherever_a_shell_would_run_them():
    text = "A=1 skelbbc runs  # x\ntorchrun -m -- skelbbc train \\\n --data 'a b' && skelbbc demo | cat\ncd skelbbc"
    assert commands(text) == [["runs"], ["train", "--data", "a b"], ["demo"]]


@pytest.mark.parametrize("wrong", ["trian", "attack smart --stpes 3", "evaluate --suite long", "data prepare"])
def test_a_wrong_command_does_not_parse(wrong):
    with pytest.raises(click.UsageError):
        parse(wrong.split())


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in RUN if has_examples(page) and page != "guides/python"])
def test_examples_run(page, desk, request):
    for ending, package in (".onnx", "onnxscript"), (".mp4", "av"):
        if any(word.endswith(ending) for words in shell_commands(page) for word in words):
            pytest.importorskip(package)
    for need in NEEDS.get(page, ()):
        if need == "run":
            shutil.copytree(request.getfixturevalue("trained") / "runs", "runs")
        elif need == "hagrid.pth":
            shutil.copy(request.getfixturevalue("shared")("golden/hagrid.pth"), desk)
        else:
            need()
    before = set(desk.rglob("*"))

    names = run_page(page)

    assert set(desk.rglob("*")) > before or names.keys() > {"__name__", "__builtins__"}


@pytest.mark.slow
def test_the_python_page_runs_and_its_attacks_work(desk):
    names = run_page("guides/python")

    for result in (names["result"], names["signed"]):
        assert result.robust.sum() < result.correct.sum()


@pytest.mark.slow
def test_the_notebook_runs(desk):
    pytest.importorskip("IPython")
    cells, names = json.loads((DOCS / "tutorials/first-report.ipynb").read_text("utf-8"))["cells"], {}
    for cell in (cell for cell in cells if cell["cell_type"] == "code"):
        exec("".join(cell["source"]), names)
        if cell["metadata"].get("tags") == ["parameters"]:
            names |= {"EPOCHS": 3, "UPDATES": 10, "CLIPS": 8}

    assert names["report"].metrics["count"] == 8
    assert Path(names["picture"]["file"]).exists() and Path("first-report/report.html").exists()


def test_the_reference_is_what_the_source_gives():
    pages = runpy.run_path(str(DOCS / "tools/reference.py"))["pages"]()
    stale = [path.name for path, text in pages.items() if not path.exists() or path.read_text("utf-8") != text]
    assert stale == [], "run python docs/tools/reference.py"
    assert set((DOCS / "reference/python").iterdir()) < set(pages)


def test_the_formats_page_names_all_that_is_written(desk, trained, own_home):
    shutil.copytree(trained / "runs", "runs")
    call("data", "prepare", "documented", trained / "clips")
    run_command(["attack", "pgd"])
    written = {path.name for path in Path("runs").rglob("*") if path.is_file() and not path.name.startswith(".")}
    written = {re.sub("shard-.*", "shard-*.h5", name) for name in written}
    for path in (next(own_home.rglob("documented.h5")), next(Path("runs").rglob("shard-*.h5"))):
        with h5py.File(path) as file:
            written |= {*file, *file.get("sizes", ())}

    assert {"clips", "adversarial", "model.json"} < written
    assert written - set(re.findall(r"[\w.*-]+", PAGES["reference/formats"].read_text("utf-8"))) == set()


def test_the_bbc_page_gives_every_setting_with_each_recipes_value():
    documented = {"paper": {}, "authors": {}}
    page = PAGES["reference/bbc"].read_text("utf-8")
    for names, *columns in re.findall(r"^\| (`.*?`) \| (.*?) \| (.*?) \|", page, re.M):
        names = names.replace("`", "").split(", ")
        names = [names[0].split("_")[0] + name if name.startswith("_") else name for name in names]
        for values, column in zip(documented.values(), columns, strict=True):
            values.update(zip(names, column.replace("`", "").split(", "), strict=True))

    for recipe, values in documented.items():
        assert set(values) == set(setting_types(BBCSettings))
        default = BBCSettings.recipe(recipe, iterations=50 if recipe == "paper" else None)
        assert BBCSettings.recipe(recipe, **values) == replace(default, shared_chains=default.shares_chains)
