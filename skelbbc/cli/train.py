from typing import Any

import click
from click.core import ParameterSource

from skelbbc.cli import data_options, model_options, options, output

_FOR_RESUMING = {"run", "data", "classifier", "allow_code", "device", "as_json", "fast", "compile", "bfloat16"}


@click.command()
@click.option("--data", metavar="NAME|PATH", help="`synthetic`, `synthetic-images`, a prepared dataset, or raw data.")
@click.option(
    "--classifier",
    metavar="NAME",
    help="stgcn, ctrgcn, sgn or msg3d; for images resnet18, resnet20, vgg16, wrn28-10, wrn34-10 or modela; or your "
    "own, as file.py:Name, package.module:Name or model.onnx.  [default: stgcn, or resnet18]",
)
@click.option("--size", metavar="full|small|tiny", help="[default: full on a GPU, for NTU and for images, else small]")
@click.option(
    "--stream",
    "streams",
    multiple=True,
    metavar="NAME",
    help="joint, bone, joint-motion, bone-motion or all. Several are fused.  [default: joint]",
)
@click.option(
    "--weights",
    type=options.PATH,
    multiple=True,
    metavar="FILE",
    help="Take the victim from this file; one for each stream.",
)
@click.option(
    "--expects",
    metavar="NAME",
    help="The clips that --weights were trained on: official or store. For images, the normalisation: imagenet, "
    "cifar10, half or none.  [default: official, if they could be; imagenet]",
)
@click.option("--training", metavar="official|quick", help="The victim's recipe.  [default: official at full size]")
@click.option("--epochs", type=options.COUNT, help="The victim's epochs.  [default: the recipe's]")
@click.option("--accumulate", type=options.COUNT, help="Passes of --batch-size examples in each of its updates.")
@click.option("--class-weights", metavar="balanced|A,B", help="Weigh its loss, for rare classes.  [default: none]")
@click.option("--defense", metavar="bbc|none", help="What to fit behind the victim.  [default: bbc]")
@options.bbc_recipe
@options.iterations
@options.heads
@options.settings
@options.new_run
@options.allow_code
@options.fast_path
@options.seed
@options.device
@options.batch_size
@options.as_json
@model_options.add
@data_options.add
@click.pass_context
def train(ctx: click.Context, data: str | None, settings: dict[str, str], as_json: bool, **job: Any) -> None:
    """Train a victim, then fit BBC behind it.

    To resume an interrupted run, repeat the command, or give only --run, and --data if that has moved. The options from
    --layout on describe a model of your own, and those from --frames on raw data, as in `skelbbc data prepare`.
    """
    given = {name for name in ctx.params if ctx.get_parameter_source(name) is ParameterSource.COMMANDLINE}
    resumes = "run" in given and given <= _FOR_RESUMING
    if data is None and not resumes:
        raise click.UsageError("Give the dataset with --data, or only --run to resume a run.")
    from skelbbc import runs

    if data is None or (resumes and (job["run"] / "run.json").exists() and runs.Run(job["run"]).data_has_moved):
        with options.opened(job):
            document = runs.resume(job["run"], data=data, device=job["device"])
    else:
        flags = "epochs", "accumulate", "class_weights", "iterations", "heads", "batch_size"
        job["settings"] = options.with_flags(settings, **{name: job.pop(name) for name in flags})
        job |= {"data_options": data_options.take(job), "interface": model_options.take(job)}
        del job["allow_code"]
        with options.chosen_path(job):
            document = runs.train(data, **options.with_flags({}, **job))
    output.emit(document, as_json, output.clean_table)
