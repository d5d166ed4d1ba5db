"""Attack skeleton action classifiers, harden them without retraining, and measure the result.

Every name here is imported when it is first used, so that `skelbbc --help` does not wait for torch.
"""

import importlib
import pkgutil
from typing import TYPE_CHECKING

from skelbbc.compat import importer

__version__ = "0.2.0"

# Python started in a checkout finds this folder first, and it lacks the four packages that setup.py moves in.
__path__ = pkgutil.extend_path(__path__, __name__)
importer.install()

_HOMES = {
    "DataError": "core.errors",
    "Domain": "core.domain",
    "ImageDomain": "image",
    "L0": "core.threats",
    "L1": "core.threats",
    "L2": "core.threats",
    "Linf": "core.threats",
    "MotionDomain": "motion",
    "Predictor": "runs",
    "Report": "api.report",
    "SKELETONS": "motion",
    "SkelbbcError": "core.errors",
    "Skeleton": "motion",
    "Threat": "core.threats",
    "UsageError": "core.errors",
    "certify": "evaluation",
    "evaluate": "api.evaluate",
    "load_model": "runs",
    "open_data": "datasets",
}
__all__ = [
    "L0",
    "L1",
    "L2",
    "SKELETONS",
    "DataError",
    "Domain",
    "ImageDomain",
    "Linf",
    "MotionDomain",
    "Predictor",
    "Report",
    "SkelbbcError",
    "Skeleton",
    "Threat",
    "UsageError",
    "attacks",
    "certify",
    "classifiers",
    "core",
    "datasets",
    "defenses",
    "evaluate",
    "evaluation",
    "image",
    "load_model",
    "motion",
    "open_data",
    "runs",
    "training",
    "viz",
]

if TYPE_CHECKING:
    from skelbbc import attacks, classifiers, core, datasets, defenses, evaluation, image, motion, runs, training, viz
    from skelbbc.api.evaluate import evaluate
    from skelbbc.api.report import Report
    from skelbbc.core.domain import Domain
    from skelbbc.core.errors import DataError, SkelbbcError, UsageError
    from skelbbc.core.threats import L0, L1, L2, Linf, Threat
    from skelbbc.datasets import open_data
    from skelbbc.evaluation import certify
    from skelbbc.image import ImageDomain
    from skelbbc.motion import SKELETONS, MotionDomain, Skeleton
    from skelbbc.runs import Predictor, load_model
else:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module = importlib.import_module(f"{__name__}.{_HOMES.get(name, name)}")
        return getattr(module, name) if name in _HOMES else module


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
