"""Whether a model can be given its files' own numbers, or an official pipeline's input."""

from skelbbc.classifiers.custom.interface import Interface, Problem
from skelbbc.core.errors import DataError

_EVERY_FRAME = {"stgcn": "stgcn", "msg3d": "msg3d", "ctrgcn": "sgn", "sgn": "sgn"}  # by the toolkit that made the files
_CHANGED_ON_READING = "msg3d", "ctrgcn", "smart"  # a store of these must say how to undo that


def lossless_pipeline(problem: Problem) -> str | None:
    """For another toolkit's padded files of NTU's skeleton, the pipeline that keeps them as they are."""
    return _EVERY_FRAME.get(problem.rules) if tuple(problem.shape[2:]) == (25, 3) else None


def obstacle(problem: Problem) -> str | None:
    """Why `--coordinates source` cannot give the numbers that the files hold, and what to do instead."""
    if problem.rules == "hdm05":
        return "HDM05's files hold angles, and the store has 25 of their joints in metres. Use --coordinates store."
    if problem.rules == "ntu" and problem.pipeline == "msg3d":
        return (
            "the msg3d pipeline has centred every frame, which cannot be undone. For MS-G3D's input, give --adapter "
            "msg3d in place of --coordinates source; for the raw numbers, prepare the clips with --pipeline stgcn."
        )
    if problem.rules in _CHANGED_ON_READING and "padding" not in problem.source:
        return f"this store does not say how {problem.rules}'s files were laid out. Prepare it again from those files."
    if not (differs := problem.source.get("differs")):
        return None
    some = f"{differs['count']} clips, such as {differs['example']},"
    if problem.rules == "own":
        return f"{some} have other units or another order of joints than the rest. Save all files alike."
    if problem.rules == "smart":
        return "its deviations hold a zero, so the normalisation cannot be done again. Use --coordinates store."
    if (pipeline := lossless_pipeline(problem)) and problem.pipeline == "default":
        return f"{some} were resampled without their padding. Prepare the files with --pipeline {pipeline}."
    if pipeline:
        return (
            f"{some} are padded in a way that the store does not keep. Give --adapter {problem.pipeline} in place of "
            "--coordinates source, which pads them as that pipeline usually does."
        )
    return f"{some} were resampled without their padding. If the model expects that, say so with --frames."


def check_adapter(problem: Problem, interface: Interface) -> None:
    if interface.adapter and (problem.rules == "own" or problem.shape[-1] != 3):
        raise DataError("--adapter is for NTU's own clips in three dimensions. See --coordinates source.")
    if interface.adapter not in (None, problem.pipeline):
        raise DataError(
            f"--adapter {interface.adapter} takes the clips of that pipeline, but these come from the "
            f"{problem.pipeline} one. Prepare the data with --pipeline {interface.adapter}."
        )
