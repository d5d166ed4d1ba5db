"""Reads the manual's pages: their code blocks, commands, links and anchors."""

import re
import shlex
from collections import Counter
from functools import cache
from pathlib import Path

import click
from markdown_it import MarkdownIt

from skelbbc.cli.main import main

ROOT = Path(__file__).resolve().parents[2]
DOCS = ROOT / "docs"
PAGES = {"README": ROOT / "README.md"}
PAGES |= {path.relative_to(DOCS).with_suffix("").as_posix(): path for path in sorted(DOCS.rglob("*.md"))}


@cache
def _tokens(path):
    return MarkdownIt("commonmark").enable("table").parse(path.read_text("utf-8"))


def _inline(path):
    return [child for token in _tokens(path) for child in token.children or ()]


def blocks(path):
    """Each code block's language, first line's number, and text."""
    return [
        (token.info, token.map[0] + 1 + (token.type == "fence"), token.content)
        for token in _tokens(path)
        if token.type in ("fence", "code_block")
    ]


def spans(path):
    """The code within sentences and tables."""
    return [token.content for token in _inline(path) if token.type == "code_inline"]


def links(path):
    found = [token.attrGet("href") or token.attrGet("src") for token in _inline(path)]
    markup = "".join(token.content for token in (*_tokens(path), *_inline(path)) if token.type.startswith("html"))
    found += re.findall(r'(?:href|src)="(.*?)"', markup)
    return [link for link in found if link and not re.match("[a-z]+:", link)]


def anchors(path):
    """As GitHub makes them from the headings."""
    tokens, seen, found = _tokens(path), Counter(), set()
    for n in (n for n, token in enumerate(tokens) if token.type == "heading_open"):
        title = "".join(child.content for child in tokens[n + 1].children)
        name = re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-")
        found.add(f"{name}-{seen[name]}" if seen[name] else name)
        seen[name] += 1
    return found


def commands(text):
    """The arguments of each `skelbbc` in a shell's text, also after `torchrun -m`, a variable, a pipe or `&&`."""
    found = []
    for line in text.replace("\\\n", " ").splitlines():
        if match := re.search(r"(?:^\s*(?:\$ )?(?:\w+=\S* +)*|[|&;] *| -m +(?:-- +)?)skelbbc( .*|$)", line):
            lexer = shlex.shlex(match[1], posix=True, punctuation_chars="|&;<>")
            lexer.whitespace_split, words = True, []
            for word in lexer:
                if word[:1] in tuple("|&;<>"):
                    found += [words, *commands(word + " " + lexer.instream.read())]
                    break
                words.append(word)
            else:
                found.append(words)
    return found


def parse(words):
    """The context of the command that these arguments reach, or click's error. Nothing is run."""
    command, context, words = main, None, list(words)
    while isinstance(command, click.Group) and words and not words[0].startswith("-"):
        context = click.Context(command, context, command.name, **command.context_settings)
        _, command, words = command.resolve_command(context, words)
    try:
        return command.make_context(command.name, words, context)
    except click.exceptions.Exit:  # --help
        return None


def overridden(words, flags):
    """The arguments with these `--flag=value` or `--switch` in place of their own, as no option takes two values."""
    valued, kept, words = {flag.partition("=")[0] for flag in flags if "=" in flag}, [], iter(words)
    for word in words:
        if word in valued:
            next(words)
        elif word.partition("=")[0] not in valued:
            kept.append(word)
    return [*kept, *flags]
