"""Telling from its keys which network a state dict is for."""

import re
from collections.abc import Mapping
from pathlib import Path

from skelbbc.core.errors import DataError
from skelbbc.core.weights import Weights

OWN_MODEL = (
    "To bring it in as your own model, write a file that builds it with its authors' code, and give "
    "--classifier FILE.py:NAME with these --weights. See docs/guides/own-model.md."
)

# The first pattern that starts a key decides. A run's own file has a prefix for each of several streams.
_BUILT_IN = {
    "stgcn": r"st_gcn_networks\.",
    "ctrgcn": r"l1\.gcn1\.PA$",
    "sgn": r"compute_g1\.",
    "msg3d": r"gcn3d1\.",
    "sttformer": r"blocks\.0\.att0s$",
    "stgcnpp": r"gcn\.0\.tcn\.transform\.",
    "aagcn": r"gcn\.0\.gcn\.conv_sa\.",
    "2s-agcn": r"gcn\.0\.gcn\.conv_d\.",
}
_OF_PYSKL = {
    "ctrgcn": r"backbone\.net\.0\.gcn1\.A$",
    "aagcn": r"backbone\.gcn\.0\.gcn\.conv_sa\.",
    "2s-agcn": r"backbone\.gcn\.0\.gcn\.conv_d\.",
    "stgcn": r"backbone\.gcn\.0\.gcn\.PA$",
    "stgcnpp": r"backbone\.gcn\.0\.tcn\.transform\.",
}
_FOREIGN = {
    "the first release of ST-GCN": r"backbone\.0\.gcn1\.",
    "the ST-GCN of MMAction2 0.x": r"backbone\.st_gcn_networks\.",
    "the 2s-AGCN of MMAction2 0.x": r"backbone\.agcn_networks\.",
    "pyskl's DG-STGCN": r"backbone\.gcn\.0\.gcn\.beta$",
    "pyskl's MS-G3D": r"backbone\.gcn3d1\.",
    "pyskl's SGN": r"backbone\.(joint_embed|compute_A|gcn1)\.",
    "the AAGCN of its authors, whose keys and graphs are not pyskl's": r"l1\.gcn1\.conv_sa\.",
    "the 2s-AGCN of its authors, whose graphs come from a softmax": r"l1\.gcn1\.conv_a\.",
    "Shift-GCN": r"l1\.gcn1\.Linear_weight$",
}


def _first(weights: Weights, patterns: Mapping[str, str], prefix: str = "") -> str | None:
    return next((name for name, mark in patterns.items() if any(re.match(prefix + mark, key) for key in weights)), None)


def pyskl_network(weights: Weights) -> str | None:
    """The backbone, if this is a checkpoint of pyskl or MMAction2 for one that is built in."""
    return None if _first(weights, _FOREIGN) else _first(weights, _OF_PYSKL)


def recognise(path: Path, weights: Weights) -> str | None:
    """The built-in backbone that `weights` are for, or None if their keys are unknown. A network that is known but
    not built in is refused by its name."""
    foreign = _first(weights, _FOREIGN)
    if not foreign and (name := pyskl_network(weights) or _first(weights, _BUILT_IN, r"(networks\.[\w-]+\.)?")):
        return name
    if not foreign and any(key.startswith("cls_head.") for key in weights):
        in_space = any(key.startswith("backbone.") and value.ndim == 5 for key, value in weights.items())
        foreign = (
            "a network of pyskl or MMAction2 that reads heat maps or video, such as PoseC3D"
            if in_space
            else "a network of pyskl or MMAction2 other than their usual ST-GCN, ST-GCN++, AAGCN, 2s-AGCN and CTR-GCN"
        )
    if foreign:
        raise DataError(f"{path}: this is {foreign}. It is not built in. {OWN_MODEL}")
    return None
