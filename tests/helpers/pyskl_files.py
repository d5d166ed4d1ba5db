"""Synthetic checkpoints and annotations in the layouts of pyskl and MMAction2."""

import pickle
import re
import sys
import types
from unittest import mock

import numpy as np
import torch

from skelbbc import classifiers
from skelbbc.classifiers.sizes import Stages

STANDING = np.array(  # COCO's joints, in pixels from the nose with y down
    [
        *[(0, 0), (6, -6), (-6, -6), (14, -2), (-14, -2), (36, 44), (-36, 44), (48, 100), (-48, 100), (52, 152)],
        *[(-52, 152), (22, 160), (-22, 160), (24, 240), (-24, 240), (24, 320), (-24, 320)],
    ]
)


def checkpoint(skeleton, classes, channels=3, head="fc_cls"):
    """A narrow ST-GCN++, and its state dict under the toolkits' keys."""
    network = classifiers.STGCNPP(skeleton, classes, axes=channels, size=Stages((12, 18), (1, 2))).eval()
    torch.nn.init.normal_(network.fc.weight)
    keys = {key: re.sub(r"^backbone\.fc\.", f"cls_head.{head}.", f"backbone.{key}") for key in network.state_dict()}
    return network, {keys[key]: value for key, value in network.state_dict().items()}


class HistoryBuffer:
    __module__ = "mmengine.logging.history_buffer"

    def __init__(self):
        self.history, self.statistics = np.arange(3.0), {"mean": Attribute(HistoryBuffer, "mean")}


class Attribute:
    """Pickles as a call of `getattr`."""

    def __init__(self, owner, name):
        self.arguments = owner, name

    def __reduce__(self):
        return getattr, self.arguments


def save_as_mmengine(path, weights, configuration, logs=None):
    """A file from the middle of training, with its logs and its optimiser."""
    names = "mmengine", "mmengine.logging", HistoryBuffer.__module__
    modules = {name: types.ModuleType(name) for name in names}
    modules[names[-1]].HistoryBuffer = HistoryBuffer
    content = {
        "meta": {"epoch": 16, "cfg": configuration},
        "state_dict": weights,
        "message_hub": {"log_scalars": {"train/loss": logs or HistoryBuffer()}, "runtime_info": {"top": np.float64(1)}},
        "optimizer": {"state": {}, "param_groups": [{"lr": 0.1}]},
        "param_schedulers": [{"begin": 0}],
    }
    with mock.patch.dict(sys.modules, modules):
        torch.save(content, path)


def write_annotations(path, clips, scores=None, **each):
    """The first half trains. Labels take turns."""
    rows = [
        {"frame_dir": f"clip{n}", "label": n % 2, "total_frames": clip.shape[1], "keypoint": clip, **each}
        | ({} if scores is None else {"keypoint_score": scores[n]})
        for n, clip in enumerate(clips)
    ]
    names, half = [row["frame_dir"] for row in rows], len(rows) // 2
    path.write_bytes(pickle.dumps({"split": {"train": names[:half], "val": names[half:]}, "annotations": rows}))
