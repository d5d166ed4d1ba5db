"""Making a model ready to be traced, and finding out early what would stand in the way of its export."""

from pathlib import Path

import torch
from torch import nn

from skelbbc.classifiers.custom import factory
from skelbbc.core.errors import UsageError, reason
from skelbbc.core.examples import Batch
from skelbbc.core.metadata import using_metadata
from skelbbc.core.models import freeze, is_randomized
from skelbbc.core.progress import log
from skelbbc.defenses import Control, Defense
from skelbbc.runs.deployment.inputs import InputForm, custom_victims, model_input, raw_input
from skelbbc.runs.deployment.onnx_victim import Placeholder
from skelbbc.runs.deployment.tracing import Standalone, first_cause, quiet, traced
from skelbbc.runs.run import Run

RANDOMISED = "this model is randomised, and an export has no source of noise"
BRANCHES = "Its code must not branch on its input's values."


def stripped(model: nn.Module, run: Run) -> nn.Module:
    """A frozen copy without what it never asks. It is refused if its victim has no graph."""
    model = freeze(model, fold=False).cpu()
    for control in [part for part in model.modules() if isinstance(part, Control)]:
        control.victim = nn.Identity()
    for part in model.modules():
        part.training = False
    for custom in custom_victims(model):
        custom.largest_pass = None  # whoever calls the file chooses
        if not custom.has_gradients and not factory.is_onnx(run.job["classifier"]):
            raise UsageError(
                f"{custom.name}: this victim is neither an nn.Module nor an ONNX file, so there is nothing to export."
            )
    return model


def is_onnx(model: nn.Module) -> bool:
    """Whether the victim of a `stripped` model is an ONNX file."""
    return any(not custom.has_gradients for custom in custom_victims(model))


def adapt(model: nn.Module, run: Run, form: InputForm, example: Batch) -> Placeholder | None:
    """Change a `stripped` model to go behind `form.front`. Gives what now stands for its victim, if that is a file."""
    placeholder = None
    for custom in custom_victims(model):
        if not custom.has_gradients:
            with torch.no_grad(), using_metadata(example.extras):
                custom.model = placeholder = Placeholder(Path(run.classifier), custom, custom.feed(example.inputs))
        custom.takes_own_input = form.bypasses_adapter
    return placeholder


def has_graphs(run: Run) -> bool:
    return run.job["victim"].get("interface", {}).get("layout") == "pyg"


def warn_if_unexportable(run: Run, name: str, defense: Defense, example: Batch | None = None) -> None:
    """For a defence that is yet to be fitted. With an `example`, a custom victim's code is traced on it."""
    if is_randomized(defense):
        log.info("`export` will refuse %s: %s. `predict` can use it.", name, RANDOMISED)
    elif custom_victims(defense) and (obstacle := _obstacle(run, defense, example)):
        log.warning("`export` will refuse %s, though `predict` can use it. %s", name, obstacle)


def _obstacle(run: Run, defense: Defense, example: Batch | None) -> str | None:
    try:
        model = stripped(defense, run)
        try:
            model_input(run, model, defense.rejects)
        except UsageError:
            raw_input(run)
    except UsageError as error:
        return str(error)
    if example is None or is_onnx(model) or not (victims := custom_victims(model)):
        return None
    form = model_input(run, victims[0], False)
    inputs = form.trials(example)[0].inputs
    adapt(victims[0], run, form, example)
    try:
        with quiet():
            traced(Standalone(form.front, victims[0]), inputs, inputs, is_graph=has_graphs(run))
    except Exception as error:  # tracing a model can fail in any way
        return f"{victims[0].name} cannot be traced ({reason(first_cause(error))}). {BRANCHES}"
    return None
