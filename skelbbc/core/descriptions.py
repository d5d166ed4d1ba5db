"""Threat models and attacks as JSON data, which is how records and cache keys hold them."""

from collections.abc import Mapping
from typing import NotRequired, TypedDict


class ThreatDescription(TypedDict):
    """What `Threat.describe` gives."""

    norm: str
    eps: float
    reach: NotRequired[float]  # of L0: how far each changed coordinate may move


class AttackDescription(TypedDict):
    """What `Attack.describe` gives."""

    name: str
    version: int
    settings: Mapping[str, object]
    threat: ThreatDescription | None
    restriction: NotRequired[Mapping[str, object]]
    discriminator: NotRequired[str | None]  # of CIASA: the fingerprint of its weights
    posterior: NotRequired[str | None]  # of TASAR: that of its heads
