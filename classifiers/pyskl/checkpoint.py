"""What a file of pyskl or MMAction2 shows of how its network was trained."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import TypedDict

from skelbbc.classifiers.pyskl.networks import Shape, shape_of
from skelbbc.classifiers.recognition import OWN_MODEL
from skelbbc.core.errors import DataError
from skelbbc.core.weights import Weights, fingerprint, read_configuration

_FEATURES = {"j": "joint", "b": "bone", "jm": "joint-motion", "bm": "bone-motion"}
_FRAMES = range(1, 1001)
# Settings that change the function, though not the keys, each with the values that are followed here.
_USUAL = {
    "gcn_adaptive": {"stgcn": "'importance'", "stgcnpp": "'init'"},
    "gcn_with_res": {"stgcn": "False", "stgcnpp": "True"},
    "gcn_act": {"stgcn": "'ReLU'", "stgcnpp": "'ReLU'"},
}
_HAGRID = "2b88074e2341ac4c"  # the fingerprint of its weights
# The outputs of pyskl's gesture demo. Only 14, 19, 20 and those from 27 on were trained.
GESTURES = (
    *("Doing other things", "Drumming Fingers", "No gesture", "Pulling Hand In", "Pulling Two Fingers In"),
    *("Pushing Hand Away", "Pushing Two Fingers Away", "Rolling Hand Backward", "Rolling Hand Forward", "Shaking Hand"),
    *(f"Sliding Two Fingers {way}" for way in ("Down", "Left", "Right", "Up")),
    "Stop Sign",
    *(f"Swiping {way}" for way in ("Down", "Left", "Right", "Up")),
    *("Dislike", "Like", "Turning Hand Clockwise", "Turning Hand Counterclockwise"),
    *(f"Zooming {way} With {what}" for way in ("In", "Out") for what in ("Full Hand", "Two Fingers")),
    *("Call", "Fist", "Four", "Mute", "OK", "One", "Palm", "Peace", "Rock", "Three-Middle", "Three-Left", "Two Up"),
    "No Gesture",
)


class Origin(TypedDict):
    """What is known of a checkpoint, whatever the data."""

    shape: Shape
    toolkit: str  # as for --expects
    frames: int | None  # that it was given, if its configuration says
    persons: int | None
    classes: list[str] | None  # of its outputs


@dataclass(frozen=True)
class Checkpoint:
    """One file. Its configuration is Python source, which is searched as text and never run."""

    path: Path
    name: str  # of the backbone
    weights: Weights
    shape: Shape
    configuration: str

    @classmethod
    def of(cls, path: Path, name: str, weights: Weights) -> "Checkpoint":
        text = re.sub(r"#.*", "", read_configuration(path)).replace('"', "'")
        found = cls(path, name, weights, shape_of(path, name, weights), re.sub(r"\s+", "", text.replace("\n", ";")))
        for key, usual in _USUAL.items():
            if name in usual and (value := found.setting(key)) not in (None, usual[name]):
                raise DataError(f"{path}: this {name} has {key}={value}, where {usual[name]} is built in. {OWN_MODEL}")
        return found

    def setting(self, key: str, value: str = r"[\w'.+-]{1,40}") -> str | None:
        """The last value that the configuration gives, which is that for testing."""
        found: list[str] = re.findall(rf"\b{key}=({value})", self.configuration)
        return found[-1] if found else None

    def _count(self, key: str) -> int | None:
        return number if (number := int(self.setting(key, r"\d{1,9}") or 0)) in _FRAMES else None

    @property
    def origin(self) -> Origin:
        toolkit = "pyskl" if "cls_head.fc_cls.weight" in self.weights else "mmaction2"
        padded = "'PadTo'" in self.configuration and "'UniformSample" not in self.configuration
        return {
            "shape": self.shape,
            "toolkit": "pyskl-vanilla" if padded else toolkit,
            "frames": self._count("length" if padded else "clip_len"),
            "persons": self.shape["persons"] or self._count("num_person"),
            "classes": list(GESTURES) if fingerprint(self.weights) == _HAGRID else None,
        }

    @property
    def stated_stream(self) -> str | None:
        listed = self.setting("feats", r"\[[^\]]{0,80}\]") or ""
        return _FEATURES.get(listed.strip("[];,'")) or _FEATURES.get((self.setting("feat") or "").strip("'"))

    @property
    def likely_stream(self) -> str:
        """By the statistics of its input: a root's bone never varies, and motion is small and cancels out."""
        joints, channels = self.shape["joints"], self.shape["channels"]
        mean, variance = (
            self.weights[f"backbone.data_bn.running_{key}"][: joints * channels].view(joints, channels)[:, :2].float()
            for key in ("mean", "var")
        )
        bone = bool((variance.amax(1) < 1e-12).any())
        motion = bool(mean.abs().max() < 0.02 and variance.max() < 0.1)
        return ("bone" if bone else "joint") + "-motion" * motion

    @property
    def other_preprocessing(self) -> str | None:
        """How the configuration's normalisation differs from the usual one, if it does."""
        if "pipeline=" not in self.configuration:
            return None
        if "'PreNormalize" not in self.configuration:
            return "it has no PreNormalize step"
        changed = re.search(r"mode='auto'|align_(spine|shoulder|center)=False|\b[xz]axis=", self.configuration)
        return f"it sets {changed[0].rstrip('=')}" if changed else None
