"""Options that are given twice, and values that no job could use."""

import math
import shlex

import click
import pytest
import torch
from helpers.commands import call
from helpers.manual import parse

from skelbbc import datasets, runs
from skelbbc.cli.main import main
from skelbbc.core.errors import UsageError
from skelbbc.core.examples import TensorExamples
from skelbbc.core.threats import L0, THREATS
from skelbbc.image import ImageDomain
from skelbbc.motion import NTU, MotionDomain


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def every_command(group=main, words=()):
    context = click.Context(group)
    custom = {"attack": ["mine.py:Mine"], "defend": ["mine.py:Mine", "bbc+noise"]}.get(group.name, [])
    for name in (*group.commands, *custom):
        command = group.get_command(context, name)
        if isinstance(command, click.Group):
            yield from every_command(command, (*words, name))
        else:
            yield (*words, name), command


def test_no_option_of_any_command_takes_two_values_in_silence():
    tried = 0
    for words, command in every_command():
        for option in (each for each in command.params if isinstance(each, click.Option)):
            flag = option.opts[0]
            if option.secondary_opts:
                twice = [flag, option.secondary_opts[0]]
            elif option.is_flag or option.multiple:
                continue
            else:
                numbers = ("0.5", "1") if option.type.name.startswith("float") else ("1", "2")
                first, second, *_ = getattr(option.type, "choices", numbers)
                twice = [flag, first, f"{flag}={second}"]
            with pytest.raises(click.UsageError, match=f"{flag} (takes one value|and --no-)"):
                parse([*words, *twice])
            tried += 1
    assert tried > 500


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("attack pgd --target a --target b", "--target takes one value, but got 'a' and 'b'"),
        ("attack mine.py:Mine --eps 1mm --eps 1mm --eps 2mm", "got '1mm' and '2mm'"),
        ("evaluate --no-fast --fast", "--fast and --no-fast contradict"),
        ("defend bbc --set sghmc-steps=1 --set sghmc_steps=2", "sghmc_steps takes one value"),
        ("train --data synthetic --arg width=8 --arg width=16", "width takes one value"),
        ("attack pgd --steps 5 --set steps=7", "got '5' from its flag and '7' from --set"),
        ("compare bbc,heads=1,heads=2 --data synthetic", "heads takes one value"),
    ],
)
def test_two_values_are_a_usage_error(command, message):
    assert message in call(*command.split(), status=2).stderr


def test_the_same_value_twice_and_repeatable_options_are_fine():
    words = "--seed 1 --seed=01 --run a --run ./a --force --force --no-fast --no-fast --model a --model b"
    given = parse(["attack", "pgd", *words.split(), "--set", "stride=1", "--set", "stride=1.0"]).params
    assert (given["seed"], given["fast"], given["models"], given["settings"]) == (1, False, ("a", "b"), {"stride": "1"})
    assert parse(["defend", "bbc", "--name", "--seed", "--seed", "2"]).params["name"] == "--seed"
    assert len(parse(["predict", "--", "--fps", "1", "--fps", "2"]).params["files"]) == 4
    assert "Usage" in call("evaluate", "--eps", "1mm", "--eps", "2mm", "--help").stdout


@pytest.mark.slow
@pytest.mark.parametrize("out", ["test", "auto", "standard", "linf"])
def test_a_dry_run_keeps_a_folder_that_is_named_like_a_default_and_repeats_no_option(out):
    how = {"data": ["synthetic"], "size": "tiny", "seeds": 2, "eps": "5mm", "limit": 4, "out": out, "dry_run": True}
    how |= {"settings": {"epochs": 2}, "batch_size": 8, "on": "val", "suite": "quick"}
    lines = runs.compare(["trades,epochs=3", "jem+bbc"], **how)["commands"]
    lines += runs.reproduce("motion", rows=["bbc"], bbc_recipes=["paper", "authors"], **how)["commands"]
    assert len(lines) >= 8
    assert {str(parse(shlex.split(line)[1:]).params["out"]) for line in lines} == {out}


@pytest.mark.parametrize("count", [-1, 0, 1.5, math.nan, math.inf, "2", True])
def test_a_limit_or_batch_size_is_a_whole_number_from_one(count, tmp_path):
    examples = TensorExamples(torch.zeros(4, 2), torch.arange(4))
    jobs = [
        lambda: examples.limit(count),
        lambda: next(examples.batches(count)),
        lambda: datasets.export(datasets.open_data("synthetic"), tmp_path / "clips.npz", limit=count),
        lambda: runs.compare(data=["synthetic"], limit=count),
        lambda: runs.compare(data=["synthetic"], batch_size=count, dry_run=True),
        lambda: runs.export_adversarial_examples(limit=count),
        lambda: runs.export_adversarial_examples(batch_size=count),
        lambda: runs.attack(batch_size=count),
        lambda: runs.certify(batch_size=count),
        lambda: runs.predict("fall.bvh", batch_size=count),
        lambda: runs.render(limit=count),
        lambda: runs.reproduce("motion", batch_size=count, dry_run=True),
    ]
    for job in jobs:
        with pytest.raises(UsageError, match=r"The (limit|batch size) must be"):
            job()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("seeds", [[-1], [0.5], 1.5, [2**32]])
def test_seeds_are_whole_numbers_from_zero(seeds):
    with pytest.raises(UsageError, match="seed"):
        runs.compare(data=["synthetic"], seeds=seeds, dry_run=True)


@pytest.mark.parametrize("number", ["1e400", "1e999999999", "1e39", "9" * 5000, "nan", "inf", "-inf", "1/0", "-1"])
def test_a_budget_is_finite_in_every_domain_unit_and_norm(number):
    domains = [(ImageDomain(), ("", "/255")), (MotionDomain(NTU, 1.7), ("", "mm", "cm", "m", "%"))]
    for domain, units in [*domains, (MotionDomain(NTU, 300, "px"), ("px", "%"))]:
        for unit in units:
            for norm in THREATS:
                with pytest.raises(UsageError):
                    domain.threat(norm, number + unit)
            with pytest.raises(UsageError):
                domain.threat("l0", "3", number + unit)


@pytest.mark.parametrize("number", [math.inf, math.nan, 10**400, 1e39], ids=["inf", "nan", "10**400", "1e39"])
def test_a_budget_given_as_a_number_is_finite_too(number):
    for kind in (*THREATS.values(), lambda reach: L0(3, reach), lambda eps: ImageDomain().threat("l2", eps)):
        with pytest.raises(UsageError):
            kind(number)
    assert ImageDomain().threat("linf", " 8 / 255").eps == 8 / 255
