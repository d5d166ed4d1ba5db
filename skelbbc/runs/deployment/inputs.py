"""What an exported file takes: prepared clips, a custom victim's own input, or raw keypoints."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from skelbbc.classifiers.custom.inputs import Coordinates
from skelbbc.classifiers.custom.model import CustomModel
from skelbbc.core.defense import Defense
from skelbbc.core.errors import UsageError
from skelbbc.core.examples import Batch
from skelbbc.core.layout import from_layout
from skelbbc.core.metadata import using_metadata
from skelbbc.datasets.keypoints.traced import PreparedBatch, TracedPreparation
from skelbbc.datasets.keypoints.windows import KeypointWindows
from skelbbc.defenses import AAA, FlipDetection
from skelbbc.defenses.bbc.model import BayesianHeads
from skelbbc.motion.kinematics import presence
from skelbbc.motion.resample import resample
from skelbbc.runs.deployment.preparation import keypoint_windows
from skelbbc.runs.records import ExportedInput
from skelbbc.runs.run import Run

Front = Callable[[Tensor], PreparedBatch]


class Trial(NamedTuple):
    """Inputs on which a file is checked, and the same as the model takes them."""

    inputs: Tensor
    batch: Batch
    somebody: Tensor  # for each example, whether anybody can be made out


@dataclass(frozen=True)
class InputForm:
    about: ExportedInput
    front: Front  # from the file's input to what the model is called on
    trials: Callable[[Batch], list[Trial]]  # from test examples. The first is traced
    bypasses_adapter: bool = False  # what `front` gives goes to the custom victim as it is
    free_axes: dict[int, str] = field(default_factory=dict)  # beside the first, those that may have any size


def custom_victims(model: nn.Module) -> list[CustomModel]:
    return [part for part in model.modules() if isinstance(part, CustomModel)]


def model_input(run: Run, model: nn.Module, rejects: bool) -> InputForm:
    """A custom victim's own input where that can serve, and else prepared clips."""
    if not (customs := custom_victims(model)):
        return _prepared(run, scores=False)
    custom, defenses = customs[0], [part for part in model.modules() if isinstance(part, Defense)]
    passive = (BayesianHeads, AAA) if rejects else (BayesianHeads, AAA, FlipDetection)
    readers = [part for part in defenses if not (_is_built_in(part) and isinstance(part, passive))]
    if not readers:
        return _own(run, custom, None)
    needs_clips = any(map(_is_built_in, readers))  # a custom defence may leave its input alone, which the check shows
    if needs_clips and custom.interface.coordinates == "store":
        return _prepared(run, scores=bool(custom.interface.scores))
    if (loss := _loss(run, custom)) is None:
        return _own(run, custom, _FromOwnInput(run, custom))
    if needs_clips:
        raise UsageError(f"{custom.name}: its own input does not serve this defence, as {loss}. Give --input raw.")
    return _own(run, custom, None)


def _is_built_in(defense: Defense) -> bool:
    return type(defense).__module__.startswith("skelbbc.")


def _loss(run: Run, custom: CustomModel) -> str | None:
    """Why the store's clips cannot be had back from the victim's own input."""
    if custom.interface.adapter:
        return "it has passed through an official adapter"
    if custom.interface.coordinates == "source" and "padding" in run.problem.source:
        return "it is padded or normalised as another toolkit's files are"
    if run.problem.joints and run.problem.shape[0] > 1 and "M" not in _layout(custom):
        return f"it has only the first of {run.problem.shape[0]} persons"
    return None


def _layout(custom: CustomModel) -> str:
    return custom.layout.replace("pyg", "NMTVC")


def _described(run: Run) -> ExportedInput:
    steps, joints = run.record["data"]["steps"], list(run.problem.joints)
    return {"layout": run.problem.layout, "coordinates": "store", "steps": steps, "joints": joints}


def _all_seen(inputs: Tensor, batch: Batch) -> list[Trial]:
    return [Trial(inputs, batch, torch.ones(len(batch.labels), dtype=torch.bool))]


def _as_it_is(inputs: Tensor) -> PreparedBatch:
    return PreparedBatch(inputs, {})


def _without_scores(inputs: Tensor) -> PreparedBatch:
    return PreparedBatch(inputs[..., :-1], {"scores": inputs[..., -1]})


def _prepared(run: Run, scores: bool) -> InputForm:
    if not scores:
        return InputForm(_described(run), _as_it_is, lambda batch: _all_seen(batch.inputs, batch))
    return InputForm(
        {**_described(run), "scores": True},
        _without_scores,
        lambda batch: _all_seen(torch.cat([batch.inputs, batch.extras["scores"][..., None]], -1), batch),
    )


def _own(run: Run, custom: CustomModel, way_back: Front | None) -> InputForm:
    about = _described(run)
    if isinstance(custom.coordinates, Coordinates):
        about["joints"] = [about["joints"][joint] for joint in custom.coordinates.order.tolist()]
    about |= {"layout": _layout(custom), "coordinates": custom.interface.coordinates, "scores": custom.interface.scores}
    if custom.interface.coordinates == "source":
        del about["steps"]

    def trials(batch: Batch) -> list[Trial]:
        with using_metadata(batch.extras):
            return _all_seen(custom.feed(batch.inputs), batch)

    return InputForm(about, way_back or _as_it_is, trials, bypasses_adapter=way_back is None)


class _FromOwnInput(nn.Module):
    """Undoes `CustomModel.feed`, for a defence that reads the store's clips."""

    def __init__(self, run: Run, custom: CustomModel) -> None:
        super().__init__()
        self.layouts, self.scores = (_layout(custom), run.problem.layout), bool(custom.interface.scores)
        self.sizes = dict(zip(run.problem.layout[1:], run.problem.shape, strict=True))
        self.sizes["C"] += self.scores
        self.source = TracedPreparation(keypoint_windows(run)) if custom.interface.coordinates == "source" else None

    def forward(self, inputs: Tensor) -> PreparedBatch:
        inputs = from_layout(inputs, *self.layouts, self.sizes)
        if self.source is None:
            return _without_scores(inputs) if self.scores else _as_it_is(inputs)
        inputs = inputs.index_select(3, self.source.columns)
        joints, metadata, _ = _without_scores(inputs) if self.scores else _as_it_is(inputs)
        present, length = presence(joints), torch.full_like(joints[:, 0, 0, 0, 0], joints.shape[2], dtype=torch.long)
        joints, placing = self.source.placed(self.source.converted(joints.double()), present, length)
        return PreparedBatch(joints.float(), metadata | placing)


def raw_input(run: Run) -> InputForm:
    windows = keypoint_windows(run)
    described = windows.describe()
    about: ExportedInput = {**_described(run), "coordinates": "raw", **described}
    free = {1: "persons", 2: "frames", 4: "channels"}
    return InputForm(about, TracedPreparation(windows), lambda batch: _raw_trials(windows, batch), free_axes=free)


def _raw_trials(windows: KeypointWindows, batch: Batch) -> list[Trial]:
    """Test clips, put back where they were recorded: shorter, with holes and a spare person's place; and a window long.

    What the model gets for them comes from the code that `predict` runs.
    """
    trials, random = [], np.random.default_rng(0)
    for frames, damaged in ((max(3, 2 * windows.length // 3), True), (windows.length, False)):
        keypoints = _as_recorded(windows, batch, frames)
        if damaged:
            keypoints[random.random(keypoints.shape[:4]) < 0.05] = np.nan
            keypoints[::2, :, :, -1] = keypoints[::3, :, frames // 2] = keypoints[1] = np.nan
            keypoints = np.concatenate([keypoints, np.full_like(keypoints[:, :1], np.nan)], 1)
        found = [windows.prepare(window.astype(np.float64)) for window in keypoints]
        rows = [row for row, each in enumerate(found) if not each.rearranged]
        if stand_in := next((each.clip for each in found if each.clip and not each.rearranged), None):
            clips = [found[row].clip or stand_in for row in rows]
            somebody = torch.tensor([found[row].clip is not None for row in rows])
            trials.append(Trial(torch.from_numpy(keypoints[rows]), windows.preparation.batch(clips), somebody))
        else:
            raise next((each.error for each in found if each.error), UsageError("No test clip can check the export."))
    return trials


def _as_recorded(windows: KeypointWindows, batch: Batch, frames: int) -> NDArray[np.float32]:
    axes, has_scores = windows.convention.axes, "scores" in batch.extras
    clips = torch.cat([batch.inputs, batch.extras["scores"][..., None]], -1) if has_scores else batch.inputs
    clips = resample(clips.double(), frames)
    rotations, origins = (batch.extras[name].double()[:, None, None] for name in ("rotations", "origins"))
    joints = windows.convention.restore((clips[..., :axes] @ rotations + origins[:, :, :, None]).numpy())
    keypoints = np.concatenate([joints, clips[..., np.argsort(windows.convention.columns), axes:].numpy()], -1)
    return np.where(presence(clips).numpy()[..., None, None], keypoints, np.nan).astype(np.float32)
