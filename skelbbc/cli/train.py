from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from skelbbc.cli import data_options, options, output


@click.command()
@click.option("--data", metavar="NAME|PATH", help="`synthetic`, a prepared dataset, or raw data.")
@click.option("--classifier", default="stgcn", metavar="NAME", help="The victim's backbone.  [default: stgcn]")
@click.option("--size", metavar="full|small|tiny", help="[default: full on a GPU and for NTU, else small]")
@click.option("--weights", type=options.PATH, metavar="FILE", help="Take the victim from this file; do not train it.")
@click.option("--epochs", type=options.COUNT, help="The victim's epochs.  [default: 120]")
@click.option("--defense", default="bbc", metavar="bbc|none", help="What to fit behind the victim.  [default: bbc]")
@options.bbc_recipe
@options.iterations
@options.heads
@options.settings
@options.new_run
@options.seed
@options.device
@options.batch_size
@options.as_json
@data_options.add
@click.pass_context
def train(
    ctx: click.Context,
    data: str | None,
    run: Path | None,
    device: str,
    epochs: int | None,
    iterations: int | None,
    heads: int | None,
    batch_size: int | None,
    settings: dict[str, str],
    as_json: bool,
    **job: Any,
) -> None:
    """Train a victim, then fit BBC behind it.

    To resume an interrupted run, repeat the command, or give only --run. The options from --frames on describe raw
    data, as in `skelbbc data prepare`.
    """
    given = {name for name in ctx.params if ctx.get_parameter_source(name) is ParameterSource.COMMANDLINE}
    resuming = run is not None and given <= {"run", "device", "as_json"}
    if data is None and not resuming:
        raise click.UsageError("Give the dataset with --data, or only --run to resume a run.")
    from skelbbc import runs

    if data is None:
        document = runs.resume(run, device=device)
    else:
        chosen = options.with_flags(settings, epochs=epochs, iterations=iterations, heads=heads, batch_size=batch_size)
        described = data_options.take(job)
        document = runs.train(data, data_options=described, run=run, device=device, settings=chosen, **job)
    output.emit(document, as_json, output.clean_table)
