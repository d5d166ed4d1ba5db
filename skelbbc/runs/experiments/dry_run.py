"""The shell commands that would do an experiment's work. They can run in any order, or at once."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from typing import TypedDict, final

from skelbbc.attacks.engine.attack import BATCH_SIZE
from skelbbc.core.models import FastPath, fast_path_settings
from skelbbc.runs.experiments.spec import DefenseSpec, RunSpec
from skelbbc.runs.models import defenses as kinds
from skelbbc.runs.run import VICTIM

_DEFAULT_FLAGS = {"suite": "standard", "norm": "linf", "on": "test", "batch-size": BATCH_SIZE, "device": "auto"}


@final
class ComparisonCommands(TypedDict):
    """What `skelbbc compare --dry-run --json` prints."""

    commands: list[str]


def flags(values: Mapping[str, object]) -> list[str]:
    """The words for those of the `values` that differ from the defaults, and for the fast path that is in force."""
    path = fast_path_settings()
    given = {key: value for key, value in values.items() if value not in (None, _DEFAULT_FLAGS.get(key))}
    switches = {
        "enabled": "--no-fast",
        "compile": "--no-compile",
        "bfloat16": f"--{'no-' * (not path.bfloat16)}bfloat16",
    }
    changed = [flag for name, flag in switches.items() if getattr(path, name) != getattr(FastPath(), name)]
    return [word for key, value in given.items() for word in (f"--{key}", str(value))] + changed


def set_flags(settings: Mapping[str, object]) -> list[str]:
    return [word for key, value in settings.items() for word in ("--set", f"{key}={value}")]


def compare_commands(
    run_spec: RunSpec, defenses: Sequence[DefenseSpec], common: Mapping[str, object], words: Sequence[str]
) -> Iterator[str]:
    """One for each defence, ending in `words`. Whichever first needs the victim trains it, while the others wait."""
    for defense in defenses or [DefenseSpec(VICTIM, VICTIM)]:
        settings: dict[str, object] = dict(run_spec.job["settings"]) if run_spec.job else {}
        for stage in filter(kinds.exists, () if defense.stored else kinds.stages(defense.text)):
            settings |= defense.settings(common, stage)
        yield shlex.join(["skelbbc", "compare", defense.word(), *_run_flags(run_spec), *set_flags(settings), *words])


def _run_flags(run_spec: RunSpec) -> list[str]:
    seeds = [] if run_spec.seed is None else ["--seeds", f"{run_spec.seed},"]
    if (job := run_spec.job) is None:
        return ["--run", str(run_spec.path), *seeds]
    size = ["--size", job["size"]] if job["size"] else []
    return ["--data", job["data"], "--classifier", job["classifier"], *size, *seeds]
