"""The `skelbbc` command, and how its failures end."""

import io
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

import click

import skelbbc
from skelbbc.cli.attack import attack
from skelbbc.cli.certify import certify
from skelbbc.cli.compare import compare
from skelbbc.cli.data import data
from skelbbc.cli.defend import defend
from skelbbc.cli.demo import demo
from skelbbc.cli.evaluate import evaluate
from skelbbc.cli.export import export
from skelbbc.cli.options import Group
from skelbbc.cli.output import is_first_process
from skelbbc.cli.predict import predict
from skelbbc.cli.render import render
from skelbbc.cli.reproduce import reproduce
from skelbbc.cli.runs import runs
from skelbbc.cli.train import train
from skelbbc.cli.transfer import transfer
from skelbbc.core import progress
from skelbbc.core.errors import SkelbbcError, is_out_of_memory, reason


def _fail(message: str, status: int) -> NoReturn:
    click.echo(message, err=True)
    sys.exit(status)


@contextmanager
def _silent() -> Iterator[None]:
    progress.log.disabled = True
    yield


class _Top(Group):
    def invoke(self, ctx: click.Context) -> object:
        if isinstance(sys.stdout, io.TextIOWrapper):  # tables have signs that not every encoding has
            sys.stdout.reconfigure(errors="replace")
        previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
        try:
            with progress.shown() if is_first_process() else _silent():
                return super().invoke(ctx)
        except KeyboardInterrupt:
            _fail("Interrupted. Repeat the command to go on from the last checkpoint.", 130)
        except SkelbbcError as error:
            _fail(f"Error: {error}", error.exit_status)
        except BrokenPipeError:
            raise  # click ends quietly when the reader has gone
        except OSError as error:
            _fail(f"Error: {error.filename2 or error.filename or 'Cannot read or write'}: {reason(error)}.", 1)
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            _fail("Error: out of memory. Try a smaller --batch-size.", 1)
        finally:
            signal.signal(signal.SIGTERM, previous)


@click.group(
    "skelbbc",
    cls=_Top,
    commands=[
        *(demo, data, train, defend, attack, evaluate, certify),
        *(compare, transfer, reproduce, render, predict, export, runs),
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
@click.version_option(skelbbc.__version__, prog_name="skelbbc")
def main() -> None:
    """Attack a skeleton action classifier, harden it without retraining, and measure the result."""
