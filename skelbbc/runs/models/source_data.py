"""Preparing raw data so that a model in source coordinates gets its files as they are."""

from dataclasses import replace

import numpy as np

from skelbbc.classifiers import Problem
from skelbbc.classifiers.custom.source import lossless_pipeline
from skelbbc.core.progress import log
from skelbbc.datasets import DataOptions, Store, limits
from skelbbc.datasets.transforms.ntu import keeps_every_frame, pipeline_for


def lossless_options(store: Store, options: DataOptions) -> DataOptions | None:
    """Those under which no clip is resampled, if the user has chosen no length and `store` has resampled some."""
    if options.frames or options.pipeline or options.align is not None or store.description.synthetic:
        return None
    if pipeline := lossless_pipeline(Problem.of(store)):
        return replace(options, pipeline=pipeline)
    length, *others = np.unique(store.lengths).tolist()
    fits = not others and length != store.shape[1] and length <= limits.STORED_FRAMES
    return replace(options, frames=length) if fits else None


def options_for_pyskl(store: Store, options: DataOptions) -> DataOptions | None:
    """As `lossless_options`, for a checkpoint of pyskl or MMAction2. Clips of several lengths are padded."""
    rules = store.description.rules
    if options.frames or options.pipeline or options.align is not None or store.description.synthetic:
        return None
    if rules in ("ntu", "pyskl") or (rules == "own" and np.ptp(store.lengths) > 0):
        return replace(options, pipeline="pyskl")
    return lossless_options(store, options)


def is_padded(store: Store) -> bool:
    options = DataOptions(**store.description.options)
    return options.pipeline is not None and keeps_every_frame(pipeline_for(options).shape)


def warn_of_changes(store: Store) -> None:
    """Of what the model gets that its files do not hold."""
    frames, pads = store.shape[1], is_padded(store)
    if changed := int((store.lengths > frames if pads else store.lengths != frames).sum()):
        log.warning(
            "%d of %d clips were %s to %d frames, so the model does not get their own numbers. If it expects another "
            "length, see --frames and --window.",
            *(changed, len(store), "cut" if pads else "resampled", frames),
        )
    if moved := store.description.counts.get("reordered frames"):
        log.warning("The model gets each person in one place, where the files change their order in %d frames.", moved)
    if filled := np.count_nonzero(store.lost):
        log.warning("In %d clips the model gets lost joints filled in, where the files have zeros or gaps.", filled)
