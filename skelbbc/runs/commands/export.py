"""A run's model as a file that runs without skelbbc."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from skelbbc.classifiers import Interface
from skelbbc.core import plugins
from skelbbc.core.capabilities import has_certificate
from skelbbc.core.errors import SkelbbcError, UsageError, choose, needs, reason
from skelbbc.core.files import atomic
from skelbbc.core.metadata import using_metadata
from skelbbc.core.models import full_precision, is_randomized
from skelbbc.core.parts import largest_pass
from skelbbc.core.progress import log
from skelbbc.core.rejection import Rejecting, acceptance
from skelbbc.defenses import AAA
from skelbbc.runs.deployment import readiness
from skelbbc.runs.deployment.files import Contents, Reloaded, write_onnx, write_pt2
from skelbbc.runs.deployment.inputs import Trial, custom_victims, model_input, raw_input
from skelbbc.runs.deployment.tracing import Reordered, Standalone, first_cause, quiet, traced
from skelbbc.runs.models.storage import load_model
from skelbbc.runs.records import ExportDocument, ExportNotes
from skelbbc.runs.run import VICTIM, Run

CHECKED = 16  # clips
TOLERANCE = 1e-4  # of the largest logit, or of 1
_AAA_SLACK = 0.3  # its descent ends within a few steps of its goal, on a side that rounding decides
_CPU = torch.device("cpu")

Writer = Callable[[ExportedProgram, Path, Contents], Reloaded]
_WRITERS: dict[str, Writer] = {"pt2": write_pt2, "onnx": write_onnx}


class _Expected(NamedTuple):
    """The model's answers to all trials."""

    logits: Tensor
    scores: Tensor  # that the threshold is held against
    somebody: Tensor


@plugins.one_command()
def export(
    out: str | Path | None = None,
    format: str | None = None,
    *,
    run: Run | str | Path | None = None,
    model: str | None = None,
    data: str | Path | None = None,
    reject: bool = True,
    input: str = "model",
) -> ExportDocument:
    """Write a model of a run as one file that runs without skelbbc.

    The file appears only if it gives the original's logits on test clips. It keeps the victim's order of classes.

    Args:
        out: The file, or a folder for it. The default is the model's folder in the run.
        format: `pt2`, for `torch.export.load`, or `onnx`. The default is as `out` ends; else `onnx` if the victim is
            an ONNX file, and otherwise `pt2`.
        run: The run, or its folder. The default is the newest under `./runs`.
        model: The model's name. The default is the newest.
        data: Where the run's dataset is now, if it has moved.
        reject: If the model has a stored threshold, add a logit, `rejected`, which is the largest below it.
        input: With `raw`, the file takes keypoints as the training files had them, prepares them itself, and has a
            last logit, `nobody`. With `model`, it takes prepared clips, or the input of a victim of your own.

    Returns:
        The document that `--json` prints: the `file`, the `shape` and `layout` of its input, and its `classes`.

    Example:
        >>> made = skelbbc.runs.train("synthetic", size="tiny", defense="none", settings={"epochs": 1})
        >>> written = export("victim.pt2", run=made["run"])
        >>> torch.export.load(written["file"]).module()(torch.rand(4, 1, 60, 25, 3)).shape
        torch.Size([4, 13])
    """
    # Check the request.
    is_raw, format, run = choose("input", input, {"model": False, "raw": True}), _named(format, out), Run.open(run)
    folder = run.models((model,) if model else ())[-1]
    original = load_model(run, folder.name)
    if folder.name != VICTIM and is_randomized(original):
        raise UsageError(f"{folder.path}: {readiness.RANDOMISED}. Name another.")
    network = readiness.stripped(original, run)
    format = _usable(format, readiness.is_onnx(network))
    path = folder.path / f"{folder.name}.{format}" if out is None else Path(out).expanduser()
    path = path / f"{folder.name}.{format}" if path.is_dir() else path
    if path.suffix.lower() != f".{format}":
        raise UsageError(f"{path}: --out must be a folder, or end in .{format}.")

    # Choose the input, and ask the model itself.
    threshold = folder.read().get("threshold") if reject else None
    form = raw_input(run) if is_raw else model_input(run, network, threshold is not None)
    examples = run.data(data).split("test").limit(CHECKED)
    trials = form.trials(examples.batch([row % len(examples) for row in range(max(3, len(examples)))]))
    expected, most, slack = _answers(original, trials), largest_pass(original, CHECKED), _slack(network)

    # Put the file together.
    victim = readiness.adapt(network, run, form, trials[0].batch[:1])
    order = torch.tensor(Interface(**run.job["victim"].get("interface", {})).order(run.problem)).argsort()
    classes = [run.record["data"]["classes"][label] for label in order.tolist()]
    scored: nn.Module = network if torch.equal(order, order.sort().values) else Reordered(network, order).eval()
    if threshold is not None:
        scored, classes = Rejecting(scored, threshold, network).eval(), [*classes, "rejected"]
    if is_raw:
        classes.append("nobody seen" if "nobody" in classes else "nobody")
    about: ExportNotes = {
        **form.about,
        "input": "keypoints" if is_raw else f"{run.problem.domain.noun}s",
        "shape": [None if axis in form.free_axes else size for axis, size in enumerate(trials[0].inputs.shape)],
        "classes": classes,
        "output": "logits",
        "threshold": threshold,
        "noun": "window" if is_raw else run.problem.domain.noun,
    }

    log.info("Exporting %s", folder.name)
    with atomic(path) as partial:
        try:
            with quiet(), full_precision(_CPU):
                several, one = (_split(trials[0], size)[0] for size in (min(3, most), 1))
                standalone = Standalone(form.front, scored)
                program, any_size = traced(standalone, several, one, form.free_axes, readiness.has_graphs(run))
                about["shape"][0] = None if any_size else len(one)
                axes = {0: f"{about['noun']}s", **form.free_axes} if any_size else form.free_axes
                reloaded = _WRITERS[format](program, partial, Contents(about, about["input"], axes, victim))
                found = [
                    torch.cat([reloaded(part) for trial in trials for part in _split(trial, size)])
                    for size in ({1, most} if any_size else {1})
                ]
        except Exception as error:  # tracing a model can fail in any way
            raise SkelbbcError(
                f"{folder.path}: cannot export this model as {format} ({reason(first_cause(error))}). "
                + _advice(format, partial, victim is not None)
            ) from None
        if not any_size:
            log.warning(
                "The export takes one clip at a time, as the model's code fixes the batch size, as len(x) does."
            )
        difference = _checked(folder.path, torch.stack(found), expected, order, threshold, slack, is_raw)
    return {
        "run": str(run.path),
        "model": folder.name,
        "file": str(path),
        "format": format,
        **about,
        "checked": len(expected.logits) if is_raw else len(examples),
        "difference": difference,
        "omits_certificate": has_certificate(original, run.problem.domain.threat()),
    }


def _named(format: str | None, out: str | Path | None) -> str | None:
    """The format that the arguments ask for, if they do."""
    if format is None:
        return suffix if (suffix := Path(out or "").suffix.lower().lstrip(".")) in _WRITERS else None
    return choose("format", format.lower(), {"torch": "pt2", "torch.export": "pt2", "pt2": "pt2", "onnx": "onnx"})


def _usable(format: str | None, victim_is_onnx: bool) -> str:
    if victim_is_onnx and format == "pt2":
        raise UsageError("This run's victim is an ONNX file, which a pt2 cannot hold. Give --format onnx.")
    if format != "onnx" and not victim_is_onnx:
        return "pt2"
    if torch.__version__ < "2.7":
        raise SkelbbcError(
            "Exporting ONNX needs torch 2.7 or later. Install it with `pip install '.[onnx]'` in the clone."
        )
    for module in ("onnx", "onnxscript", "onnxruntime"):
        needs(module, "onnx")
    return "onnx"


def _split(trial: Trial, examples: int) -> Sequence[Tensor]:
    """Its inputs, so many examples at a time. In some layouts an example has several rows."""
    return [part.clone() for part in trial.inputs.split(examples * len(trial.inputs) // len(trial.somebody))]


@torch.no_grad()
def _answers(model: nn.Module, trials: Sequence[Trial]) -> _Expected:
    found = []
    for _, batch, somebody in trials:
        with using_metadata(batch.extras), full_precision(_CPU):
            logits = model(batch.inputs)
            found.append((logits, acceptance(model, batch.inputs, logits), somebody))
    return _Expected(*map(torch.cat, zip(*found, strict=True)))


def _slack(model: nn.Module) -> tuple[float, float]:
    """By how much rounding may move a logit: in itself, and as a fraction of the largest."""
    relative = max([TOLERANCE, *(8 * torch.finfo(custom.input_dtype).eps for custom in custom_victims(model))])
    return _AAA_SLACK * any(isinstance(part, AAA) for part in model.modules()), relative


def _checked(
    source: Path,
    found: Tensor,
    expected: _Expected,
    order: Tensor,
    threshold: float | None,
    slack: tuple[float, float],
    is_raw: bool,
) -> float:
    """The largest difference of the file's logits, (batch sizes, examples, classes), from the model's."""
    if is_raw and ((found.argmax(2) == found.shape[2] - 1) == expected.somebody).any():
        raise SkelbbcError(f"{source}: the export sees nobody in other windows than `predict`, so it was not kept.")
    found, logits = found[:, expected.somebody], expected.logits[expected.somebody]
    difference = float((found[..., : len(order)] - logits[:, order]).abs().max())
    if not difference <= slack[0] + slack[1] * max(1, float(logits.abs().max())):
        raise SkelbbcError(f"{source}: the export's logits differ by {difference:.2g}, so it was not kept.")
    if threshold is not None:
        rejected, gaps = found.argmax(2) == len(order), expected.scores[expected.somebody] - threshold
        if ((rejected != (gaps < 0)) & (gaps.abs() > sum(slack))).any():
            raise SkelbbcError(f"{source}: the export rejects other clips than the model, so it was not kept.")
    return difference


def _advice(format: str, path: Path, victim_is_onnx: bool) -> str:
    """After a failure. The installed libraries may export nothing at all."""
    inputs, contents = torch.zeros(3, 2), Contents({}, "rows", {})
    with suppress(Exception), quiet(), full_precision(_CPU):
        _WRITERS[format](torch.export.export(nn.Linear(2, 2).eval(), (inputs,)), path, contents)(inputs)
        return (
            "Save the victim with a newer opset, and numbers as its output." if victim_is_onnx else readiness.BRANCHES
        )
    libraries = "torch" if format == "pt2" else "torch, onnx, onnxscript and onnxruntime"
    return f"The model is not at fault, as a single linear layer fails too. Upgrade {libraries}."
