from pathlib import Path
from typing import TypedDict, cast

import click
from click.core import ParameterSource

from skelbbc.cli import data_options, model_options, options, output

_FOR_RESUMING = {"run", "data", "classifier", "allow_code", "device", "as_json", "fast", "compile", "bfloat16"}
_SETTINGS = "epochs", "accumulate", "class_weights", "iterations", "heads", "batch_size"


class _Arguments(TypedDict, total=False):
    """The flags that go to `runs.train` as they are."""

    size: str
    streams: tuple[str, ...]
    weights: tuple[Path, ...]
    expects: str
    views: int
    video_size: str
    pretrained: bool
    training: str
    defense: str
    recipe: str
    seed: int
    strict: bool


@click.command()
@click.option(
    "--data",
    metavar="NAME|PATH",
    help="A prepared dataset, raw data, or `synthetic`, `synthetic-fine` or `synthetic-images`.",
)
@click.option(
    "--classifier",
    metavar="NAME",
    help="stgcn, ctrgcn, sgn, msg3d, stgcnpp, aagcn, 2s-agcn or sttformer; for images resnet18, resnet20, "
    "resnet20-wide, vgg16, wrn28-10, wrn34-10 or modela; or your own, as file.py:Name, package.module:Name or "
    "model.onnx.  [default: what --weights are for, else stgcn, or resnet18]",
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
    help="Take the victim from this file, which may be from pyskl or MMAction2; one for each stream.",
)
@click.option(
    "--expects",
    metavar="NAME",
    help="The clips that --weights were trained on: official or store; or pyskl, pyskl-masked, pyskl-vanilla, "
    "pyskl-demo or mmaction2. For images, the normalisation: imagenet, cifar10, half or none.  "
    "[default: official, if they could be; imagenet]",
)
@click.option("--views", type=options.COUNT, help="Test views of a pyskl or MMAction2 model, up to 10.  [default: 1]")
@click.option("--video-size", metavar="WxH", help="For such a model on pixels.  [default: the data's, or 1920x1080]")
@click.option("--training", metavar="official|quick", help="The victim's recipe.  [default: official at full size]")
@click.option("--epochs", type=options.COUNT, help="The victim's epochs.  [default: the recipe's]")
@click.option("--accumulate", type=options.COUNT, help="Passes of --batch-size examples in each of its updates.")
@click.option("--class-weights", metavar="balanced|A,B", help="Weigh its loss, for rare classes.  [default: none]")
@click.option("--defense", metavar="NAME|A+B|none", help="Any defence or stack that `defend` takes.  [default: bbc]")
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
@options.pass_run_flags
def train(
    flags: options.RunFlags,
    settings: dict[str, str],
    device: str,
    as_json: bool,
    data: str | None = None,
    **job: object,
) -> None:
    """Train a victim, then fit a defence: by default, BBC.

    To resume an interrupted run, repeat the command, or give only --run, and --data if that has moved. The options from
    --layout on describe a model of your own, and those from --frames on raw data, as in `skelbbc data prepare`.
    """
    ctx = click.get_current_context()
    given = {name for name in ctx.params if ctx.get_parameter_source(name) is ParameterSource.COMMANDLINE}
    resumes = "run" in given and given <= _FOR_RESUMING
    if data is None and not resumes:
        raise click.UsageError("Give the dataset with --data, or only --run to resume a run.")
    from skelbbc import runs

    folder = flags.run
    if data is None or (resumes and folder and (folder / "run.json").exists() and runs.Run(folder).data_has_moved):
        with flags.opened() as run:
            document = runs.resume(run, data=data, device=device)
    else:
        chosen = options.with_flags(settings, **{name: job.pop(name, None) for name in _SETTINGS})
        described, interface = data_options.take(job), model_options.take(job)
        with flags.fast_path():
            document = runs.train(
                data,
                classifier=flags.classifier,
                interface=interface,
                settings=chosen,
                run=folder,
                device=device,
                data_options=described,
                **cast(_Arguments, job),
            )
    output.emit(document, as_json, output.clean_table)
