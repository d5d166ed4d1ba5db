"""How each backbone is trained, as changes to the defaults of `TrainingSettings`."""

from typing import Literal, TypedDict

from skelbbc.classifiers import images
from skelbbc.core.errors import choose


class TrainingChanges(TypedDict, total=False):
    """Some of the fields of `TrainingSettings`."""

    epochs: int
    batch_size: int
    optimizer: Literal["adamw", "adam", "sgd"]
    lr: float
    warm_up: float
    decay: str
    weight_decay: float
    label_smoothing: float
    augment: bool
    augmentation: str
    select: str


_QUICK: dict[str, TrainingChanges] = {
    "stgcn": {},
    "ctrgcn": {"epochs": 80},
    "sgn": {"epochs": 200, "lr": 0.005},
    "msg3d": {"epochs": 80},
    "stgcnpp": {"epochs": 180},
    **{name: {"epochs": 100} for name in ("aagcn", "2s-agcn", "sttformer")},
    **{name: {"epochs": 30, "lr": 0.003} for name in images.CLASSIFIERS},
}
_CUSTOM: TrainingChanges = {"lr": 0.003}
_QUICK_ON_DATASET: dict[str, TrainingChanges] = {
    "nw-ucla": {"augmentation": "cross-view", "epochs": 200, "select": "last"}
}


def _steps(epochs: int, *drops: int, warm_up: int = 0) -> TrainingChanges:
    """A step schedule. Its epochs are given as fractions of training, so that they follow `--epochs`."""
    return {"epochs": epochs, "decay": ",".join(f"{drop / epochs:.7g}" for drop in drops), "warm_up": warm_up / epochs}


def training_recipe(
    name: str, recipe: str, *, classes: int = 60, split: str | None = None, dataset: str = ""
) -> TrainingChanges:
    """`official` is that of the backbone's authors for NTU, or the usual one for CIFAR. `quick` is ours for small
    datasets, and may depend on the named `dataset`. A `batch_size` here is that of an update."""
    if not choose("training recipe", recipe, {"official": True, "quick": False}):
        return _QUICK.get(name, _CUSTOM) | _QUICK_ON_DATASET.get(dataset, {})
    sgd: TrainingChanges = {"optimizer": "sgd", "lr": 0.1, "batch_size": 64}
    msg3d = _steps(60, 30, 50) if classes > 60 else _steps(50, 30, 40)
    sgn: TrainingChanges = {
        "optimizer": "adam",
        "lr": 0.001,
        "batch_size": 64,
        "weight_decay": 1e-4,
        "label_smoothing": 0.1,
    }
    cifar = sgd | _steps(200, 100, 150, warm_up=1) | {"batch_size": 128, "weight_decay": 5e-4}
    pyskl: TrainingChanges = {"epochs": 80, "batch_size": 128, "warm_up": 0, "weight_decay": 5e-4, "augment": False}
    official: dict[str, TrainingChanges] = {
        **dict.fromkeys(images.CLASSIFIERS, cifar),
        "stgcn": sgd | _steps(80, 10, 50) | {"weight_decay": 1e-4, "augment": False},
        "ctrgcn": sgd | _steps(65, 35, 55, warm_up=5) | {"weight_decay": 4e-4, "augmentation": "crop-rotate"},
        "sgn": sgn | _steps(120, 60, 90, 110) | {"augmentation": "rotate-more" if split == "xview" else "rotate"},
        "msg3d": sgd | msg3d | {"lr": 0.05, "batch_size": 32, "weight_decay": 5e-4, "augment": False},
        **dict.fromkeys(("stgcnpp", "aagcn", "2s-agcn"), sgd | pyskl),
        "sttformer": sgd | _steps(90, 60, 80, warm_up=5) | {"weight_decay": 4e-4, "augmentation": "crop-rotate"},
    }
    return choose("backbone with an official recipe", name, official)


def clips_in_a_pass(name: str, size: str | None, on_gpu: bool) -> int | None:
    """The most that train in a few gigabytes, where the recipe's batch may not. MS-G3D's authors use 16 too."""
    if name in images.CLASSIFIERS:
        return 32 if name.startswith("wrn") and size == "full" and not on_gpu else None
    if size != "full" or name == "sgn":
        return None
    return {"msg3d": 16}.get(name) if on_gpu else {"msg3d": 8, "sttformer": 8}.get(name, 16)
