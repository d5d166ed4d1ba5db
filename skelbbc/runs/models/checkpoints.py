"""A victim from checkpoints of pyskl or MMAction2: fitting their preprocessing and their classes to a store."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from skelbbc.classifiers import Problem, recognition
from skelbbc.classifiers.pyskl import networks
from skelbbc.classifiers.pyskl.checkpoint import Checkpoint, Origin
from skelbbc.classifiers.pyskl.model import PysklModel
from skelbbc.classifiers.pyskl.preprocessing import Coordinates, Preprocessing, Steps
from skelbbc.classifiers.pyskl.sampling import VIEWS
from skelbbc.classifiers.streams import parse_streams
from skelbbc.core.errors import DataError, UsageError, choose
from skelbbc.core.progress import log
from skelbbc.core.weights import differences, first_of, read_notes, read_weights
from skelbbc.datasets import DataOptions, Store
from skelbbc.datasets.catalog import ntu_lists
from skelbbc.datasets.transforms.coordinates import UPRIGHT
from skelbbc.motion.layouts import COCO_17, HAND_21, NTU
from skelbbc.runs.models.source_data import is_padded
from skelbbc.runs.records import PysklRecord, VictimSettings

# By the value of --expects: how frames are picked, and how many.
_SAMPLING = {
    "pyskl": ("pyskl", 100),
    "pyskl-masked": ("pyskl", 100),
    "pyskl-vanilla": ("padded", 300),
    "pyskl-demo": ("latest", 10),
    "mmaction2": ("mmaction2", 100),
}
_USUAL_PICTURE = 1920, 1080
_AS_IT_IS = "If the weights were trained on clips like this store's, give --expects store."


@dataclass(frozen=True)
class Choices:
    """What the user says of the checkpoints."""

    size: str | None = None
    streams: Sequence[str] = ()
    expects: str | None = None
    classes: Sequence[str] | None = None
    views: int | None = None
    video_size: str | None = None


def are_checkpoints(files: Sequence[Path]) -> bool:
    """Whether these come from the two toolkits, or are a run's copy of such."""
    return bool(files) and bool(read_notes(files[0]).get("pyskl") or recognition.pyskl_network(read_weights(files[0])))


def build(name: str, settings: VictimSettings, problem: Problem, files: Sequence[Path] = ()) -> PysklModel:
    """Without `files`, as it is initialised. They are the toolkit's, one for each stream, or a run's one copy."""
    record, skeleton, streams = settings["pyskl"], problem.motion.skeleton, settings["streams"]
    read = [read_weights(file) for file in files]
    if from_toolkit := bool(read and recognition.pyskl_network(read[0])):
        made = [networks.loaded(file, name, weights, skeleton) for file, weights in zip(files, read, strict=True)]
    else:
        made = [networks.untrained(name, record["origin"]["shape"], skeleton) for _ in streams]
    preprocessing = Preprocessing(record["steps"], skeleton, problem.shape[1])
    model = PysklModel(preprocessing, dict(zip(streams, made, strict=True)), record["outputs"])
    if read and not from_toolkit:
        if mismatches := differences(read[0], model.state_dict()):
            raise DataError(f"{files[0]}: these weights no longer fit their model: {first_of(mismatches)}.")
        model.load_state_dict(model.state_dict() | read[0])
    return model.train(not files)


def settle(name: str, store: Store, files: Sequence[Path], choices: Choices) -> VictimSettings:
    """`name` is the backbone that the first file was recognised as."""
    path, problem, notes = files[0], Problem.of(store), read_notes(files[0])
    if notes.get("pyskl"):
        if len(files) > 1 or parse_streams(choices.streams) not in ((), tuple(notes["streams"])):
            raise UsageError(f"{path} holds the streams {', '.join(notes['streams'])}. Give no others.")
        origin, streams, doubt = notes["pyskl"]["origin"], notes["streams"], None
        choices = replace(choices, expects=choices.expects or notes["expects"])
    else:
        checkpoints = _read(name, files, problem)
        origin, streams = checkpoints[0].origin, _streams(checkpoints, parse_streams(choices.streams))
        doubt = checkpoints[0].other_preprocessing
    shape = origin["shape"]
    networks.check_joints(path, name, shape, problem.motion.skeleton)
    if choices.size not in (None, size := networks.size_of(shape)):
        raise UsageError(f"{path}: its widths are {shape['widths']}, so it takes no --size {choices.size}.")
    if doubt and not choices.expects:
        raise DataError(
            f"{path}: its preprocessing is not the usual one, as {doubt}. {_AS_IT_IS} {recognition.OWN_MODEL}"
        )
    is_demo = shape["joints"] == len(HAND_21.joints) and origin["frames"] is None
    expects = choices.expects or "official"
    choose("value of --expects", expects, dict.fromkeys(("official", "store", *_SAMPLING)))
    if expects == "official":
        expects = "pyskl-demo" if is_demo else origin["toolkit"]
    steps = _steps(path, origin, store, expects, choices)
    record: PysklRecord = {"origin": origin, "steps": steps, "outputs": _outputs(path, origin, store, choices.classes)}
    log.info("Taking %s for %s's %s of the %s stream.", path, origin["toolkit"].split("-")[0], name, ", ".join(streams))
    if steps["sampling"] in ("pyskl", "mmaction2") and choices.views is None:
        log.info("It gets one view of each clip, as in the toolkit's validation. Its test is --views %d.", VIEWS)
    return {"size": size, "streams": list(streams), "expects": expects, "pyskl": record}


def _read(name: str, files: Sequence[Path], problem: Problem) -> list[Checkpoint]:
    found: list[Checkpoint] = []
    for file in files:
        if recognition.pyskl_network(weights := read_weights(file)) != name:
            raise UsageError(f"{file}: this is not the same kind of network as {files[0]}, so the two cannot be fused.")
        found.append(Checkpoint.of(file, name, weights))
        networks.loaded(file, name, weights, problem.motion.skeleton)  # before anything else in it is believed
        if found[-1].shape != found[0].shape:
            raise UsageError(f"{file}: its shape is not that of {files[0]}, so the two cannot be fused.")
    return found


def _streams(checkpoints: Sequence[Checkpoint], given: Sequence[str]) -> list[str]:
    if given and len(given) != len(checkpoints):
        raise UsageError(f"Give --weights once for each stream, in this order: {', '.join(given)}.")
    streams = list(given) or [each.stated_stream or each.likely_stream for each in checkpoints]
    for each, stream in zip(checkpoints, streams, strict=True):
        if each.stated_stream not in (None, stream):
            raise UsageError(f"{each.path} was trained on the {each.stated_stream} stream, not {stream}.")
        if not each.stated_stream and each.likely_stream != stream:
            log.warning("%s: its statistics are those of the %s stream, not %s.", each.path, each.likely_stream, stream)
    if len(set(streams)) < len(streams):
        raise UsageError(f"--weights seem to be of the streams {', '.join(streams)}. Name each one's with --stream.")
    return streams


def _steps(path: Path, origin: Origin, store: Store, expects: str, choices: Choices) -> Steps:
    (persons, length, _, axes), channels = store.shape, origin["shape"]["channels"]
    coordinates = "store" if expects == "store" else _coordinates(path, origin, store, expects)
    if channels not in (axes, axes + store.has_scores):
        lacking = "has no keypoint scores" if channels == axes + 1 == 3 else f"has {axes} coordinates"
        raise DataError(f"{path}: this network takes {channels} numbers for a joint, but {store.path.stem} {lacking}.")
    sampling, frames = _SAMPLING.get(expects, ("padded", length))
    if choices.views is not None and choices.views not in range(1, 1 + (VIEWS if sampling in _SAMPLING else 1)):
        raise UsageError(f"--views is from 1 to {VIEWS}, and only for checkpoints that sample their frames.")
    usual = {"store": persons, "pyskl-demo": 1}.get(expects, 2)
    steps: Steps = {
        "coordinates": coordinates,
        "sampling": sampling,
        "frames": frames if expects == "store" else origin["frames"] or frames,
        "views": choices.views or 1,
        "persons": origin["persons"] or usual,
        "scores": channels > axes,
    }
    if coordinates in ("centred", "fractions"):
        turn = UPRIGHT[store.description.options.get("up") or "-y"]
        steps["picture"], steps["axes"] = _picture(store, choices.video_size), [row[:2] for row in turn[:2]]
        steps["masked"] = expects == "pyskl-masked"
    elif choices.video_size:
        raise UsageError("--video-size is for a checkpoint that takes keypoints as parts of the picture.")
    if expects != "store":
        _warn_of_timing(store)
    return steps


def _coordinates(path: Path, origin: Origin, store: Store, expects: str) -> Coordinates:
    problem, name = Problem.of(store), store.path.stem
    skeleton = next((each for each in (NTU, COCO_17, HAND_21) if each.joints == problem.joints), None)
    if skeleton is None:
        raise DataError(
            f"{path}: the toolkit's preprocessing is known for the skeletons ntu, coco-17 and hand-21, but {name} has "
            f"{problem.motion.skeleton.name}. {_AS_IT_IS}"
        )
    if skeleton != NTU and (store.shape[3], problem.motion.units) == (2, "px"):
        return "fractions" if expects == "pyskl-demo" else "centred"
    if skeleton != NTU or store.shape[3] != 3 or origin["shape"]["channels"] != 3:
        wanted = "x, y and z in metres" if skeleton == NTU else "x and y in a picture, and a third number is a score"
        found = f"{store.shape[3]} coordinates in {problem.motion.units}"
        raise DataError(f"{path}: on {skeleton.name} the toolkit takes {wanted}, but {name} has {found}. {_AS_IT_IS}")
    if "msg3d" in (problem.pipeline, problem.rules):
        raise DataError(
            f"{path}: MS-G3D's preprocessing has centred every frame of {name}, which cannot be undone. Prepare the "
            "raw clips with --pipeline pyskl."
        )
    return "upright" if problem.pipeline == "pyskl" and problem.rules != "own" else "camera"


def _picture(store: Store, given: str | None) -> list[int]:
    """The width and height of the video."""
    about = store.description
    if given and not re.fullmatch(r"[1-9]\d{0,4}x[1-9]\d{0,4}", given):
        raise UsageError(f"--video-size is WIDTHxHEIGHT, such as 1280x720, not '{given}'.")
    if scaled := DataOptions(image_size=about.options.get("image_size")).pixels:
        if given and DataOptions(image_size=given).pixels != scaled:
            raise UsageError(f"{store.path.stem} was prepared with --image-size {about.options['image_size']}.")
        return list(scaled)
    if given:
        return list(map(int, given.split("x")))
    width, height = about.source.get("picture") or _USUAL_PICTURE
    if "picture" not in about.source:
        log.warning(
            "Taking the video to be %dx%d, as the data does not say. If it is not, give --video-size.", width, height
        )
    if others := about.source.get("other_pictures"):
        log.warning(
            "%d clips are from videos of another size than %dx%d. The model gets them scaled as if they had that "
            "size, which is not what the toolkit does.",
            *(others, width, height),
        )
    return [width, height]


def _warn_of_timing(store: Store) -> None:
    frames = store.shape[1]
    if is_padded(store):
        if cut := np.count_nonzero(store.lengths > frames):
            log.warning("%d of %d clips were cut to %d frames. See --window.", cut, len(store), frames)
    elif resampled := np.count_nonzero(store.lengths != frames):
        log.warning(
            "%d of %d clips were resampled to %d frames, but the checkpoint was trained on frames as they were "
            "recorded, so it may lose accuracy. To keep them, prepare the data with --pipeline pyskl.",
            *(resampled, len(store), frames),
        )


def _plain(name: str) -> str:
    return re.sub(r"[\W_]+", "", name.casefold())


def _outputs(path: Path, origin: Origin, store: Store, given: Sequence[str] | None) -> list[int]:
    """For each of the data's classes, the network's output: by name if the names are known, else by position."""
    classes, count = store.description.classes, origin["shape"]["outputs"]
    names = origin["classes"] or (ntu_lists.CLASSES[:count] if count in (60, 120) else ())
    known = {name: output for output, name in enumerate(names)}
    if given and all(pairs := [re.fullmatch(r"(.+)=(\d{1,9})", entry) for entry in given]):
        known |= {pair[1]: int(pair[2]) for pair in pairs if pair}
    elif given:
        if len(given) != count:
            raise UsageError(f"--classes must name all {count} outputs of {path} in order, or be pairs like wave=3.")
        known = {name: output for output, name in enumerate(given)}
    elif store.description.rules == "pyskl":  # its labels are the numbers of outputs
        known = {name: output for output, name in enumerate(classes)}
    loose = {_plain(name): output for name, output in known.items()}
    outputs = [known.get(name, loose.get(_plain(name), count)) for name in classes]
    if unknown := [name for name, output in zip(classes, outputs, strict=True) if output >= count]:
        if len(classes) == count and not given and not (origin["classes"] and len(unknown) < count):
            return list(range(count))
        listed = f" Its classes are {', '.join(origin['classes'])}." if origin["classes"] else ""
        raise DataError(
            f"{path}: which of this network's {count} outputs is '{unknown[0]}', of the data's {len(classes)} classes? "
            f"Give each one's number, from 0, as in --classes '{unknown[0]}=0,…'.{listed}"
        )
    if len(set(outputs)) < len(outputs):
        raise UsageError(f"Two of the data's classes would be the same output of {path}. Check --classes.")
    if len(outputs) < count:
        log.warning(
            "%s has %d outputs, and the victim chooses among the %d that the data has. With all of them it could "
            "only be less accurate and less robust.",
            *(path, count, len(outputs)),
        )
    return outputs
