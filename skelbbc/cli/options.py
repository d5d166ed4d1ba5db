"""Options and argument types that commands share."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, fields
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, TypeVar

import click

from skelbbc.cli.repeats import refuse_conflicts, same_setting
from skelbbc.core.errors import choose

if TYPE_CHECKING:  # `runs` imports torch, which `--help` must not
    from skelbbc.runs import Run

F = TypeVar("F", bound=Callable[..., object])
T = TypeVar("T")


class Flag(Protocol):
    """A decorator that gives a command an option."""

    def __call__(self, command: F, /) -> F: ...


class Group(click.Group):
    """Lists its commands in the order given, and suggests the nearest for an unknown one.

    Every command is reached through such a group, which refuses options that are given twice with different values.
    """

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name, command, rest = super().resolve_command(ctx, args)
        if name and command and not isinstance(command, click.Group) and not ctx.resilient_parsing:
            refuse_conflicts(ctx, name, command, rest)
        return name, command, rest

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if ctx.resilient_parsing:  # shell completion
            return self.commands.get(cmd_name)
        try:
            return choose(self.name if ctx.parent and self.name else "command", cmd_name, self.commands)
        except ValueError as error:
            ctx.fail(str(error))


def pairs(ctx: click.Context, option: click.Parameter, values: tuple[str, ...]) -> dict[str, str]:
    if bad := [value for value in values if "=" not in value]:
        raise click.BadParameter(f"'{bad[0]}' is not of the form key=value.")
    found: dict[str, str] = {}
    for key, value in (text.split("=", 1) for text in values):
        key = key.strip().replace("-", "_")
        if not same_setting(found.setdefault(key, value), value):
            raise click.BadParameter(f"{key} takes one value, but got '{found[key]}' and '{value}'.")
    return found


def with_flags(settings: Mapping[str, T], /, **flags: T | None) -> dict[str, T]:
    """The settings of `--set`, and those of the flags that were given."""
    given = {name: value for name, value in flags.items() if value is not None}
    for name, value in given.items():
        if name in settings and not same_setting(settings[name], value):
            raise click.UsageError(
                f"{name} takes one value, but got '{value}' from its flag and '{settings[name]}' from --set."
            )
    return {**settings, **given}


def check_one_format(form: str | None, as_json: bool) -> None:
    if form and as_json:
        raise click.UsageError("Give --format or --json, not both.")


COUNT = click.IntRange(min=1)
PATH = click.Path(path_type=Path)

run = click.option("--run", type=PATH, metavar="DIR", help="The run folder.  [default: the newest under ./runs]")
new_run = click.option("--run", type=PATH, metavar="DIR", help="The run folder.  [default: a new one under ./runs]")
moved_data = click.option("--data", metavar="NAME|PATH", help="Where the run's dataset is now, if it has moved.")
seed = click.option(
    "--seed", type=click.IntRange(0, 2**32 - 1), default=0, help="Seeds all random choices.  [default: 0]"
)
device = click.option("--device", default="auto", metavar="NAME", help="cpu, cuda or cuda:N.  [default: a GPU if any]")
batch_size = click.option("--batch-size", type=COUNT, help="Examples in each pass through the model.  [default: 32]")
settings = click.option(
    "--set",
    "settings",
    multiple=True,
    callback=pairs,
    metavar="KEY=VALUE",
    help="A setting with no flag, such as step_size=0.25. Repeatable.",
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON document in place of the table.")
table_format = click.option(
    "--format", "form", type=click.Choice(["csv", "markdown", "latex"]), help="Print only the tables, so."
)
bbc_recipe = click.option(
    "--recipe",
    default="paper",
    metavar="paper|authors",
    help="BBC as its paper prints it, or as its authors' program runs it.  [default: paper]",
)
iterations = click.option(
    "--iterations",
    type=click.IntRange(0),
    help="BBC's; 0 leaves its heads untrained.  [default: 50, or fewer on tiny data; authors: 20 epochs]",
)
heads = click.option("--heads", type=COUNT, help="BBC's heads.  [default: 5]")
allow_code = click.option("--allow-code", is_flag=True, help="Import your own model or defence, as the run names it.")
models = click.option("--model", "models", multiple=True, metavar="NAME", help="Repeatable.  [default: all]")
attacks = click.option(
    "--attack",
    "attacks",
    multiple=True,
    metavar="NAME|FILE.py:CLASS",
    help="One more attack, with a column of its own. Repeatable.",
)
on = click.option("--on", type=click.Choice(["val", "test"]), default="test", help="The split.  [default: test]")
limit = click.option("--limit", type=COUNT, help="Take a class-balanced subset of this many examples.")
force = click.option("--force", is_flag=True, help="Attack again, though there are stored results.")
reach = click.option("--reach", metavar="SIZE", help="How far l0 moves a coordinate.  [default: 1/6 of body height]")


def custom_code(command: F) -> F:
    text = "Or name that code here, as file.py:Name; also if it has moved."
    return allow_code(click.option("--classifier", metavar="NAME", help=text)(command))


def fast_path(command: F) -> F:
    flags = (
        click.option(
            "--bfloat16/--no-bfloat16",
            default=None,
            help="Take the victim's gradients in bfloat16.  [default: on a CPU where that is faster and as good]",
        ),
        click.option("--compile/--no-compile", default=True, help="Run it by compiled kernels.  [default: on]"),
        click.option("--fast/--no-fast", default=True, help="Run the frozen victim in its folded form.  [default: on]"),
    )
    for flag in flags:
        flag(command)
    return command


@dataclass(frozen=True)
class RunFlags:
    """What `run`, `custom_code` and `fast_path` were given. They apply to all of a command's work."""

    run: Path | None = None
    classifier: str | None = None
    allow_code: bool = False
    fast: bool = True
    compile: bool = True
    bfloat16: bool | None = None

    def fast_path(self) -> AbstractContextManager[None]:
        from skelbbc.core import models

        if self.bfloat16 and not self.fast:
            raise click.UsageError("--bfloat16 is a part of the fast path, so it does not go with --no-fast.")
        return models.fast_path(enabled=self.fast, compile=self.compile, bfloat16=self.bfloat16)

    @contextmanager
    def opened(self) -> Iterator["Run"]:
        """Open the run, and use the chosen fast path within the block."""
        from skelbbc.runs import Run

        with self.fast_path():
            yield Run.open(self.run).with_code(classifier=self.classifier, allow_code=self.allow_code)


def pass_run_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command its `RunFlags` as the first argument. Of its other options it gets only those that have a value,
    so that it can hand them on to a workflow, whose defaults then apply."""

    @wraps(command)
    def wrapper(**job: object) -> None:
        make: Callable[..., RunFlags] = RunFlags  # click has given each value its type
        flags = make(**{each.name: job.pop(each.name) for each in fields(RunFlags) if each.name in job})
        command(flags, **{name: value for name, value in job.items() if value is not None})

    return wrapper
