"""Saying beforehand that BBC will take long, from a timed pass through the victim."""

import time
from collections.abc import Callable
from contextlib import suppress

import torch
from torch import nn

from skelbbc.core import parallel
from skelbbc.core.examples import Batch
from skelbbc.core.metadata import using_metadata
from skelbbc.core.models import fast_path, fast_path_settings, freeze
from skelbbc.core.progress import duration, log
from skelbbc.datasets import Store
from skelbbc.defenses import BBC, BBCSettings
from skelbbc.runs.models import defenses
from skelbbc.runs.options import from_values, pick_device
from skelbbc.runs.records import Plan
from skelbbc.runs.run import ModelFolder
from skelbbc.training.loop import seeded

LONG = 600.0  # seconds

_TIMED_ON_A_CPU = 8  # examples. Larger passes are no faster there, for each example
_FORWARD = 0.5  # the time of a pass without a gradient, over that of one with


def warn_if_slow(folder: ModelFolder, plan: Plan, victim: Callable[[], nn.Module], store: Store, device: str) -> None:
    """If the plan is BBC's, has not begun, and would take over ten minutes.

    An untrained `victim` takes as long as a trained one.
    """
    if plan["kind"] != BBC.kind or folder.finished or folder.checkpoint.exists():
        return
    train, processes = defenses.held(BBC, plan["settings"], store.split("train")), parallel.size()
    settings = from_values(BBCSettings, {k: v for k, v in plan["settings"].items() if k != "train_share"})
    if not train or not (iterations := settings.iterations_for(len(train))):
        return
    chosen = pick_device(device)
    size = min(settings.batch_size, len(train), _TIMED_ON_A_CPU if chosen.type == "cpu" else len(train))
    with suppress(Exception), seeded(chosen, 0):  # if the victim fails, the job itself says why
        each = seconds_for_a_gradient(victim().to(chosen), train.batch(range(size)).to(chosen)) / processes
        if (seconds := each * gradients_in_an_iteration(settings, len(train)) * iterations) > LONG:
            ways = _ways_to_shorten(settings, max(1, int(iterations * LONG / seconds)), iterations, chosen)
            log.warning("BBC will take about %s on this machine. To shorten it: %s.", _rounded(seconds), ways)


def seconds_for_a_gradient(victim: nn.Module, batch: Batch) -> float:
    """For one example, on the path that the chains take. The first of the two passes prepares that path."""
    with fast_path(compile=batch.inputs.is_cpu and fast_path_settings().compile):  # on a GPU it takes minutes
        frozen = freeze(victim)
    times = []
    with using_metadata(batch.extras), torch.enable_grad():
        for _ in range(2):
            start, inputs = time.perf_counter(), batch.inputs.detach().requires_grad_()
            torch.autograd.grad(frozen(inputs).sum(), inputs)[0].cpu()
            times.append(time.perf_counter() - start)
    return min(times) / len(batch.inputs)


def gradients_in_an_iteration(settings: BBCSettings, examples: int) -> float:
    """The passes of single examples through the victim, where one without a gradient counts as a part of one."""
    size, chains = min(settings.batch_size, examples), 1 if settings.shares_chains else settings.heads
    terms = (settings.negative_weight, settings.negative_steps), (settings.adversary_weight, settings.adversary_steps)
    clean = chains if settings.procedure == "authors" else settings.heads
    return size * (clean * _FORWARD + chains * sum(steps + _FORWARD for weight, steps in terms if weight))


def _ways_to_shorten(settings: BBCSettings, fitting: int, iterations: int, device: torch.device) -> str:
    ways = [f"--iterations {fitting}, in place of {iterations}"] * (fitting < iterations)
    if not settings.shares_chains and settings.heads > 1:
        ways.append(f"--set shared_chains=true, which is up to {settings.heads} times faster")
    ways += ["--device cuda, on a machine with a GPU"] * (device.type == "cpu")
    return "; ".join([*ways, "or leave BBC out, as `train --defense none` does"])


def _rounded(seconds: float) -> str:
    return duration(seconds) if seconds >= 3600 else f"{round(seconds / 60)} min"
