"""Writes the reference of the commands and of the Python names, from click and from the docstrings.

python docs/tools/reference.py
"""

import importlib
import inspect
import re
import textwrap
from collections.abc import Callable, Iterator
from pathlib import Path

import click

from skelbbc.cli.main import main as skelbbc_command

FOLDER = Path(__file__).resolve().parents[1] / "reference"
NOTICE = "<!-- Written by docs/tools/reference.py. Change the source, and run that. -->"
PACKAGES = (
    *("attacks", "defenses", "evaluation", "classifiers", "classifiers.images", "datasets", "training"),
    *("motion", "image", "runs", "viz", "viz.report"),
)


def escaped(text: str) -> str:
    """So that Markdown takes nothing outside backticks for a tag or emphasis."""
    parts = re.split(r"(`[^`]*`)", text)
    return "".join(
        part if number % 2 else part.replace("*", r"\*").replace("<", "&lt;") for number, part in enumerate(parts)
    )


def fenced(text: str, language: str) -> str:
    return f"```{language}\n{text.strip()}\n```"


# Commands


def option_line(option: click.Option, context: click.Context) -> str | None:
    """Without the range of a number, which a wrong value's message gives."""
    if not (record := option.get_help_record(context)):
        return None
    flags, text = record[0].replace("INTEGER RANGE", "N"), re.sub(r"(; |\[)[^ \[]*x[<>]\S*\]", "", record[1])
    text = re.sub(r"\[default: ([^\]]*)\]?", r"Default: \1.", " ".join(text.split()))
    return f"- `{flags}`" + f": {escaped(text)}" * bool(text)


def command_sections(command: click.Command, parent: click.Context | None, shown: set[str]) -> Iterator[str]:
    """`shown` has the options that the command's group lists for all its members."""
    context = click.Context(command, parent, command.name)
    members = (
        [command.get_command(context, name) for name in command.commands] if isinstance(command, click.Group) else []
    )
    if parent:
        yield f"{'#' * len(context.command_path.split())} {context.command_path.removeprefix('skelbbc ')}"
        yield fenced(" ".join([context.command_path, *command.collect_usage_pieces(context)]), "text")
        for paragraph in inspect.cleandoc(f"{command.help or ''}\n\n{command.epilog or ''}").split("\n\n"):
            yield fenced(paragraph.strip("\b"), "text") if paragraph.startswith("\b") else escaped(paragraph)
        yield "\n".join(line for line in option_lines(command, context) if line not in shown)

    listed = [option_lines(member, click.Context(member, context)) for member in members if member]
    common = [line for line in listed[0] if all(line in each for each in listed)] if parent and listed else []
    if common:
        yield "Each of these takes:\n\n" + "\n".join(common)
    for member in filter(None, members):
        yield from command_sections(member, context, set(common))


def option_lines(command: click.Command, context: click.Context) -> list[str]:
    lines = (option_line(each, context) for each in command.params if isinstance(each, click.Option))
    return [line for line in lines if line]


def commands_page() -> list[str]:
    introduction = (
        "Every command and flag, as `--help` gives them. "
        "[What all commands share](conventions.md) explains runs, JSON output, exit statuses and resuming."
    )
    return ["# Commands", introduction, *command_sections(skelbbc_command, None, set())]


# Python


def public_names(module: str) -> dict[str, type | Callable[..., object]]:
    found = importlib.import_module(module)
    values = {name: getattr(found, name) for name in found.__all__}
    return {name: value for name, value in values.items() if inspect.isclass(value) or inspect.isfunction(value)}


def signature(name: str, value: Callable[..., object]) -> str:
    """Without annotations. A default that is more than a literal is written as three dots."""
    words, starred = [], False
    try:
        parameters = list(inspect.signature(value).parameters.values())
    except ValueError:  # an exception
        return name
    for each in (each for each in parameters if each.name != "self" and not each.name.startswith("_")):
        starred |= each.kind is each.VAR_POSITIONAL
        if each.kind is each.KEYWORD_ONLY and not starred:
            starred = True
            words.append("*")
        literal = each.default is None or type(each.default) in (bool, int, float, str) or each.default == ()
        default = "" if each.default is each.empty else f"={each.default!r}" if literal else "=..."
        words.append({each.VAR_POSITIONAL: "*", each.VAR_KEYWORD: "**"}.get(each.kind, "") + each.name + default)
    return textwrap.fill(f"{name}({', '.join(words)})", 100, subsequent_indent="    ", break_on_hyphens=False)


def docstring_sections(text: str) -> Iterator[str]:
    summary, *rest = re.split(r"^(Args|Returns|Yields|Raises|Example):\n", text, flags=re.M)
    yield from paragraphs(summary)
    for title, body in zip(rest[::2], map(textwrap.dedent, rest[1::2]), strict=True):
        if title in ("Args", "Raises"):
            entries = (" ".join(entry.split()).partition(": ") for entry in re.split(r"\n(?=\S)", body.strip()))
            yield "**Arguments**" if title == "Args" else "**Raises**"
            yield "\n".join(f"- `{names}`: {escaped(meaning)}" for names, _, meaning in entries)
        else:
            yield f"**{title}**"
            yield from paragraphs(body)


def paragraphs(text: str) -> Iterator[str]:
    for each in text.strip("\n").split("\n\n"):
        language = "pycon" if each.startswith(">>>") else "text" if each.startswith("    ") else None
        yield fenced(textwrap.dedent(each), language) if language else escaped(each)


def name_sections(module: str, name: str, value: Callable[..., object]) -> Iterator[str]:
    yield f"## {name}"
    yield fenced(signature(f"{module}.{name}", value), "text")
    yield from docstring_sections(inspect.getdoc(value) or "")
    members = []
    for member, each in vars(value).items() if inspect.isclass(value) else ():
        function = each.fget if isinstance(each, property) else getattr(each, "__func__", each)
        if inspect.isfunction(function) and function.__doc__ and not member.startswith("_"):
            call = member if isinstance(each, property) else " ".join(signature(member, getattr(value, member)).split())
            members.append(f"- `{call}`: " + escaped(" ".join(function.__doc__.split("\n\n")[0].split())))
    if members:
        yield from ("**Members**", "\n".join(members))


def python_pages() -> dict[str, list[str]]:
    """A name is described once, in the first package that has it. `skelbbc` itself comes last."""
    pages, places, index = {}, dict[object, str](), dict[str, list[str]]()
    for page in (*PACKAGES, "skelbbc"):
        module, file = "skelbbc" + f".{page}" * (page != "skelbbc"), f"python/{page}.md"
        pages[file], index[module] = [f"# {module}", escaped(inspect.getdoc(importlib.import_module(module)) or "")], []
        for name, value in public_names(module).items():
            if value not in places:
                places[value] = f"{file}#{name.lower()}"
                pages[file] += name_sections(module, name, value)
            index[module].append(f"[`{name}`]({places[value]})")
    pages["python.md"] = [
        "# Python names",
        "Every public function and class, from its docstring. [Use it from Python](../guides/python.md) shows them at "
        "work. The examples take `skelbbc`, `torch`, `nn`, `np` and the name that they describe as imported.",
    ]
    for module in sorted(index, key=lambda module: module != "skelbbc"):
        pages["python.md"] += [f"## {module}", ",\n".join(index[module])]
    return pages


def pages() -> dict[Path, str]:
    found = {"commands.md": commands_page(), **python_pages()}
    return {
        FOLDER / name: "\n\n".join([title, NOTICE, *filter(str.strip, rest)]) + "\n"
        for name, (title, *rest) in found.items()
    }


if __name__ == "__main__":
    for path, text in pages().items():
        path.parent.mkdir(exist_ok=True)
        path.write_text(text, encoding="utf-8")
