"""Classifying a stream, a frame at a time."""

from pathlib import Path

from skelbbc.core import plugins
from skelbbc.datasets import DataOptions
from skelbbc.datasets.keypoints.frames import Frame
from skelbbc.datasets.keypoints.stream import KeypointStream
from skelbbc.runs.deployment.answers import Span, WindowPrediction, served_models
from skelbbc.runs.deployment.events import Event, EventTracker
from skelbbc.runs.deployment.preparation import keypoint_windows
from skelbbc.runs.run import Run


class StreamPrediction(WindowPrediction):
    """What a stream gives at each stride."""

    seen: int  # the window's frames in which anybody is seen
    event: Event | None  # that this window begins or continues
    warning: str | None  # why somebody who is seen has no class, or what tracking had to leave out


class Predictor:
    """Classify one camera's keypoints as they come, with a model of a run.

    People are tracked, and each window is prepared as `predict` prepares a file of just those frames. It keeps one
    window, and uses no later frame. `format` says what it expects: the `fps`, `joints`, `channels` and `units`, and
    the `window` and `stride` in frames. `threat` is the budget that `certified` is about, as text, or None.

    Args:
        run: The run, or its folder. The default is the newest under `./runs`. If the model is your own code, give
            `Run(path, allow_code=True)`.
        model: The model's name. The default is the newest.
        data_options: The units, up axis, frame rate, image size, window or stride in which the stream differs from the
            training files.
        eps, norm: The budget at which a certified guard certifies its answers. The default is what it was trained for.
        device: `cpu`, `cuda`, `cuda:N`, or `auto` for a GPU if there is one.

    Example:
        >>> made = skelbbc.runs.train("synthetic", size="tiny", defense="none", settings={"epochs": 1})
        >>> predictor = Predictor(made["run"], data_options=skelbbc.datasets.DataOptions(window=40, stride=10))
        >>> frames = skelbbc.open_data("synthetic")[0][0][0]  # (60 frames, 25 joints, 3)
        >>> [result["end"] for frame in frames if (result := predictor.push(frame))]
        [40, 50, 60]
    """

    def __init__(
        self,
        run: Run | str | Path | None = None,
        model: str | None = None,
        *,
        data_options: DataOptions | None = None,
        eps: str | None = None,
        norm: str | None = None,
        device: str = "cpu",
    ) -> None:
        run, changes = Run.open(run), data_options or DataOptions()
        changes.only("a stream", "units", "up", "fps", "image_size", "window", "stride")
        self._stream = KeypointStream(keypoint_windows(run, changes))
        with plugins.one_command():
            (self._model,) = served_models(run, run.models((model,) if model else ())[-1:], device, eps, norm)
        self.format = self._stream.format
        self.threat = self._model.domain.format_threat(self._model.threat) if self._model.threat else None
        self._events = EventTracker(self.format["stride"] / self.format["fps"])

    def __repr__(self) -> str:
        return f"Predictor(model={self._model.name!r}, window={self.format['window']}, stride={self.format['stride']})"

    @property
    def frames(self) -> int:
        """How many it has taken."""
        return self._stream.count

    def push(self, frame: Frame) -> StreamPrediction | None:
        """Take the next frame. One that cannot be read raises `DataError`, and does not count.

        Args:
            frame: (joints, channels), or (persons, joints, channels) with the persons in any order; as an array or as
                lists. None or NaN is a lost joint. Push None or `[]` when nobody is seen, so that time goes on.

        Returns:
            None, or a result if this frame ends a window: its `label`, `confidence`, whether it is `rejected`, its
            `start` and `end`, and its `event`. The label is None if nobody can be made out. A certified guard adds
            `certified` and `radius`.
        """
        if (window := self._stream.push(frame)) is None:
            return None
        start, end, seen, prepared = window
        answer, warning = None, " ".join(prepared.warnings) or None
        if prepared.clip is None:
            warning = str(prepared.error) if seen else None
        else:
            (answer,) = self._model.answers(self._stream.windows.preparation.batch([prepared.clip]))
            if not answer.probabilities.isfinite().all():
                answer, warning = None, "The model gives NaN or infinity for this window."
        fps = self.format["fps"]
        row = self._model.row(Span(start=start, end=end, start_s=start / fps, end_s=end / fps), answer)
        return {**row, "seen": seen, "event": self._events.add(row), "warning": warning}
