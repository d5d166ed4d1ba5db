"""How a run's new recordings are prepared."""

from dataclasses import replace

from skelbbc.core.errors import UsageError
from skelbbc.datasets import DataOptions
from skelbbc.datasets.inference import Preparation
from skelbbc.datasets.keypoints.windows import KeypointWindows
from skelbbc.runs.run import Run


def preparation_for(run: Run, changes: DataOptions) -> Preparation:
    data, interface = run.record["data"], run.job["victim"].get("interface", {})
    changes = replace(changes, fps=changes.fps or data["options"].get("fps"))
    if interface.get("coordinates") == "source" and data["preparation"]["options"].get("image_size"):
        changes = replace(changes, image_size=None)  # it takes the same numbers at any size of image
    return Preparation(data["preparation"], run.problem.motion, data["shape"], changes, bool(interface.get("scores")))


def keypoint_windows(run: Run, changes: DataOptions | None = None) -> KeypointWindows:
    if not run.problem.joints:
        raise UsageError(f"{run.path}: this run classifies images, so it takes no keypoints.")
    return KeypointWindows(preparation_for(run, changes or DataOptions()))
