"""The one training loop. Victims and defences differ only in the objective and the optimiser that they pass."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from skelbbc.core import parallel
from skelbbc.core.checkpoint import Checkpoint
from skelbbc.core.errors import DataError
from skelbbc.core.examples import Batch, Examples
from skelbbc.core.models import device_of
from skelbbc.core.progress import log, track
from skelbbc.core.weights import differences, first_of
from skelbbc.training.divergence import BestWeights, Diverged, Rollback, TrainingState

Update = Tensor | Iterator[Tensor]
"""A loss that every process computes alike; or this process's parts of one, whose gradients are accumulated."""

_SNAPSHOT_EVERY = 50  # steps at most, between the states that a diverged job can go back to


class Objective(ABC):
    """Turns batches into losses, for `fit`. Subclass it, and write `losses`.

    What it remembers between batches goes in `state`, which checkpoints keep. `step` and `steps` give the progress.

    Example:
        >>> class SquaredError(Objective):
        ...     def losses(self, model, batch):
        ...         yield (model(batch.inputs) - batch.labels).square().mean()
        >>> from skelbbc.core.examples import Batch
        >>> list(SquaredError().losses(nn.Identity(), Batch(torch.tensor([3.0]), torch.tensor([1]))))
        [tensor(4.)]
    """

    recovers = False  # whether `recover` can succeed
    restarts = False  # whether it then goes on from its first state, and not from the last good one
    precision = torch.float32  # of its passes

    def __init__(self) -> None:
        self.state: dict[str, Tensor] = {}
        self.step, self.steps = 0, 1  # the loop keeps these up to date

    @abstractmethod
    def losses(self, model: nn.Module, batch: Batch) -> Iterator[Update]:
        """Yield a loss for each update that this batch should drive. The weights move between yields."""

    def adjust(self, model: nn.Module) -> None:  # noqa: B027
        """Change the finished gradients, just before an update."""

    def diverged(self, loss: float) -> bool:
        return not math.isfinite(loss)

    def recover(self) -> dict[str, Tensor] | None:
        """After divergence: changes to the last good `state`, with which to go on from there. None gives up."""
        return None

    def advice(self) -> str:
        """After divergence that it cannot recover from: what the user should change."""
        return "Lower the learning rate."

    def rate(self, planned: float) -> float:
        return planned


@dataclass(frozen=True)
class Schedule:
    """How long `fit` trains, and at what learning rate.

    Args:
        steps: The number of batches in all.
        batch_size: The examples in each. Unless there are `rows`, epochs are laid end to end, so every batch is full.
        validate_every: The steps between validation scores. The last step is always scored.
        rate: Gives the learning rate from the fraction of training that is done. `None` leaves the optimiser's.
        rows: Gives the positions of a step's examples from the seed and the step, for an order of your own. It is also
            asked for the step after the last.

    Example:
        >>> schedule = Schedule(steps=100, batch_size=32, validate_every=10, rate=lambda done: 0.1 * (1 - done))
        >>> schedule.rate(0.5)
        0.05
    """

    steps: int
    batch_size: int
    validate_every: int
    rate: Callable[[float], float] | None = None
    rows: Callable[[int, int], NDArray[np.int64]] | None = None


@dataclass(frozen=True)
class Outcome:
    """What `fit` and `train_classifier` return. The model itself is trained in place.

    Args:
        steps: The number of batches in all.
        selected_step: The step whose weights the model was left with.
        score: Their validation score, or `None` if there was no validation.

    Example:
        Without validation, the last weights are kept.

        >>> inputs, labels = torch.tensor([[1.0, 0.0], [0.0, 1.0]]).view(2, 1, 1, 2), torch.tensor([0, 1])
        >>> model, domain = nn.Sequential(nn.Flatten(), nn.Linear(2, 2)), skelbbc.image.ImageDomain()
        >>> settings = skelbbc.training.TrainingSettings(epochs=3, augment=False)
        >>> skelbbc.training.train_classifier(model, domain, (inputs, labels), settings=settings)
        Outcome(steps=3, selected_step=3, score=None)
    """

    steps: int
    selected_step: int
    score: float | None


@contextmanager
def seeded(device: torch.device, *keys: int) -> Iterator[None]:
    """Make torch's random numbers a function of `keys`, and put the caller's generators back afterwards."""
    seed = int(np.random.SeedSequence(keys).generate_state(1)[0])
    gpus = [torch.cuda.current_device() if device.index is None else device.index] if device.type == "cuda" else []
    with torch.random.fork_rng(devices=gpus):
        torch.default_generator.manual_seed(seed)
        for gpu in gpus:
            torch.cuda.default_generators[gpu].manual_seed(seed)
        yield


@lru_cache(maxsize=2)
def epoch_order(count: int, seed: int, epoch: int) -> NDArray[np.int64]:
    return np.random.default_rng([seed, epoch]).permutation(count)


def batch_rows(count: int, size: int, seed: int, step: int) -> NDArray[np.int64]:
    """The examples of a step. Epochs are shuffled and laid end to end, so that every batch is full."""
    first, offset = divmod(step * size, count)
    epochs = range(first, first + math.ceil((offset + size) / count))
    orders = [epoch_order(count, seed, epoch) for epoch in epochs]
    return (orders[0] if len(orders) == 1 else np.concatenate(orders))[offset : offset + size]


def fit(
    model: nn.Module,
    examples: Examples,
    objective: Objective,
    optimizer: torch.optim.Optimizer,
    schedule: Schedule,
    *,
    score: Callable[[], float] | None = None,
    scale_losses: bool = False,
    seed: int = 0,
    checkpoint: Path | None = None,
    title: str = "Training",
) -> Outcome:
    """Train a model in place on any objective. This is the loop behind every victim and every defence.

    All that is random in a step derives from `seed` and the step's number, so a resumed job ends as one that never
    stopped. Within `parallel.joined`, every process makes the same call and gets the same batches.

    Args:
        model: What to train. It is left in eval mode, with the latest of the weights whose `score` was best.
        examples: The training examples.
        objective: Turns each batch into losses.
        optimizer: An optimiser of the model's parameters.
        schedule: The number of steps, the batch size and the learning rate.
        score: Validates the model as it is now; higher is better. Without it, the last weights are kept.
        scale_losses: Whether to scale the losses, as training in float16 needs.
        seed: Decides the order of the examples, and all random draws.
        checkpoint: A file in which to save the progress, and from which to resume. If training diverges, it gets the
            last state whose next loss was sound, unless that was the first. The caller deletes it.
        title: What the progress bar and the errors call this job.

    Returns:
        The step whose weights were kept, and their score.

    Raises:
        Diverged: The loss or the weights are no longer finite, and the objective cannot recover.

    Example:
        >>> from skelbbc.core.examples import TensorExamples
        >>> class SquaredError(skelbbc.training.Objective):
        ...     def losses(self, model, batch):
        ...         yield (model(batch.inputs)[:, 0] - batch.labels).square().mean()
        >>> model, examples = nn.Linear(1, 1, bias=False), TensorExamples(torch.ones(4, 1), torch.full((4,), 3))
        >>> optimizer, schedule = torch.optim.SGD(model.parameters(), lr=0.25), skelbbc.training.Schedule(30, 2, 10)
        >>> outcome = fit(model, examples, SquaredError(), optimizer, schedule)
        >>> outcome.selected_step, round(model.weight.item(), 3)
        (30, 3.0)
    """
    if not len(examples):
        raise DataError("There are no training examples.")
    device, saver = device_of(model), Checkpoint(checkpoint, shared=True)
    scaler = torch.GradScaler(device.type, enabled=scale_losses)
    done = 0
    best: BestWeights = {"score": -math.inf, "step": schedule.steps}
    rollback = Rollback()

    def state() -> TrainingState:
        return {
            "step": done,
            "best": best,
            "scaler": scaler.state_dict(),
            "model": model.state_dict(),
            "optimizer": optimizer.state_dict(),
            "objective": objective.state,
        }

    def resumable() -> dict[str, object]:
        mixed = device.type == "cpu" and objective.precision is torch.bfloat16
        return {**state(), "way_back": rollback.for_checkpoint() if objective.recovers else {}, "cpu_bfloat16": mixed}

    def restore(saved: TrainingState) -> None:
        nonlocal done, best
        done, best = saved["step"], saved["best"]
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        scaler.load_state_dict(saved["scaler"])
        objective.state = {name: value.to(device) for name, value in saved["objective"].items()}

    def go_back(cause: str) -> None:
        if (rollback.good or rollback.first) and (changes := objective.recover()) is not None:
            restore(rollback.after(done, changes, objective.restarts))
            log.warning("%s. Going back to step %d, to go on with more caution.", cause, done)
            return
        message = f"{cause}. {objective.advice()}"
        if checkpoint is not None and rollback.good and rollback.good["step"]:
            saver.save({**resumable(), **rollback.good})
            message += f" {checkpoint} keeps step {rollback.good['step']}, the last good one."
        raise Diverged(message)

    if saved := saver.load():
        if mismatches := differences(saved["model"], model.state_dict()):
            raise DataError(f"{checkpoint}: this is another model's: {first_of(mismatches)}. Delete it to start again.")
        restore(cast(TrainingState, saved))
        rollback = Rollback(**saved.get("way_back", {}))
        log.info("%s: resuming after step %d of %d", title, done, schedule.steps)

    def read(step: int) -> Batch:
        if schedule.rows is not None:
            return examples.batch(schedule.rows(seed, step))
        return examples.batch(batch_rows(len(examples), schedule.batch_size, seed, step))

    model.train()
    parallel.broadcast([*model.parameters(), *model.buffers()])
    batch = read(done)
    with saver.catching_signals(), track(title, schedule.steps, done) as report, torch.enable_grad():
        while done < schedule.steps:
            objective.step, objective.steps = done, schedule.steps
            if schedule.rate is not None:
                for group in optimizer.param_groups:
                    group["lr"] = objective.rate(schedule.rate(done / schedule.steps))
            snapshot_due = done % min(schedule.validate_every, _SNAPSHOT_EVERY) == 0
            before = rollback.good if rollback.good and not snapshot_due else copy.deepcopy(state())
            if objective.restarts:  # even its very first step may be taken again
                rollback.first = rollback.first or before
            with seeded(device, seed, 1, done):
                for update in objective.losses(model, batch.to(device)):
                    loss = _apply(update, model, objective, optimizer, scaler)
            done += 1
            batch = read(done)  # before anything waits for a GPU, which is still at work on this step
            if objective.diverged(last := parallel.all_reduce(loss).item()):
                go_back(f"{title} diverged at step {done}: the loss is {last:.3g}")
                batch = read(done)
                continue
            rollback.keep(before, objective.recovers)
            due = done % schedule.validate_every == 0 or done == schedule.steps
            if due:
                parallel.broadcast(model.buffers())  # each process has BatchNorm statistics of its own
            if score is not None and due and (now := score()) >= best["score"]:
                best = {"score": now, "step": done, "model": copy.deepcopy(model.state_dict())}
            report(done, f"loss {last:.3f}")
            saver.offer(resumable)
    if "model" in best:
        model.load_state_dict(best["model"])
    if not all((weight < math.inf).all() for weight in model.parameters()):  # no loss has seen the last update
        raise Diverged(f"{title} diverged at step {done}: its weights are not finite. {objective.advice()}")
    model.eval().zero_grad()
    return Outcome(schedule.steps, best["step"], best["score"] if "model" in best else None)


def _apply(
    update: Update, model: nn.Module, objective: Objective, optimizer: torch.optim.Optimizer, scaler: torch.GradScaler
) -> Tensor:
    """Take one step, and give this process's share of the loss."""
    parts, fraction = ([update], 1 / parallel.size()) if isinstance(update, Tensor) else (update, 1)
    optimizer.zero_grad()
    loss = torch.zeros((), device=device_of(model))
    for part in parts:
        scaler.scale(part).backward()
        loss += part.detach()
    parallel.add_gradients(model.parameters(), fraction)
    scaler.scale(loss)  # a process that had no part must still start its scaler
    scaler.unscale_(optimizer)
    objective.adjust(model)
    scaler.step(optimizer)
    scaler.update()
    return fraction * loss
