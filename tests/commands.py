"""Running the command line in the tests' own process."""

import json

from click.testing import CliRunner

from skelbbc.cli.main import main


def call(*arguments, status=0):
    result = CliRunner().invoke(main, [str(argument) for argument in arguments], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def document(*arguments):
    return json.loads(call(*arguments, "--json").stdout)
