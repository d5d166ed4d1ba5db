"""From a store's clips to what pyskl and MMAction2 give their networks. Every step is differentiable."""

from typing import Literal, NotRequired, TypedDict

import torch
from torch import Tensor, nn

from skelbbc.classifiers.official import z_up
from skelbbc.classifiers.pyskl.sampling import NOTHING, frame_table
from skelbbc.core.metadata import read_metadata
from skelbbc.motion import Skeleton
from skelbbc.motion.kinematics import presence
from skelbbc.motion.layouts import COCO_17

_BASE, _MIDDLE, _LEFT, _RIGHT = 0, 1, 4, 8  # NTU's lower spine, and its shoulders
_HIPS = 11, 12  # COCO's, whose bones go to the nose
_UNSURE = 0.01  # a score

# `store`: as they are. `upright`: the store has normalised them, so z only has to be up. `camera`: they are turned
# back, and normalised here. `centred` and `fractions`: the picture runs from −1 to 1, or from 0 to 1.
Coordinates = Literal["store", "upright", "camera", "centred", "fractions"]


class Steps(TypedDict):
    """A checkpoint's preprocessing, for one store."""

    coordinates: Coordinates
    sampling: str  # as for `frame_table`
    frames: int
    views: int
    persons: int
    scores: bool  # whether they are the last channel
    picture: NotRequired[list[int]]  # its width and height
    axes: NotRequired[list[list[int]]]  # `joints @ axes` has the picture's
    masked: NotRequired[bool]  # whether x and y are zero where the score is next to nothing


def _times(points: Tensor, matrix: Tensor) -> Tensor:
    """`points @ matrix`, with a matrix for each clip. Mixed precision would round a real product to millimetres."""
    return (points[..., None] * matrix[:, None, None, None]).sum(-2)


def _turned(clips: Tensor, direction: Tensor, axis: int) -> Tensor:
    """By the least rotation that takes each clip's `direction` to an axis. Where none is unique, they stay."""
    start, end = nn.functional.normalize(direction, dim=1), torch.eye(3, device=clips.device).to(clips)[axis]
    normal, room = torch.linalg.cross(start, end.expand_as(start))[:, None, None, None], 1 + start[:, axis]
    once = torch.linalg.cross(normal.expand_as(clips), clips)
    return clips + once + torch.linalg.cross(normal.expand_as(clips), once) / room.clamp(min=1e-6).view(-1, 1, 1, 1, 1)


def _frames_of(clips: Tensor, frames: Tensor) -> Tensor:
    """`frames` is (clips, any number)."""
    return clips.gather(2, frames[:, None, :, None, None].expand(-1, clips.shape[1], -1, *clips.shape[3:]))


def _compacted(clips: Tensor, kept: Tensor) -> tuple[Tensor, Tensor]:
    """The `kept` (clips, frames) come first. Also gives their numbers."""
    before, lengths = kept.cumsum(1), kept.sum(1)
    places = torch.where(kept, before - 1, lengths[:, None] + (~kept).cumsum(1) - 1)
    frames = torch.arange(kept.shape[1], device=kept.device).expand_as(places)
    return _frames_of(clips, frames.scatter(1, places, frames)), lengths


def main_actor_first(clips: Tensor) -> tuple[Tensor, Tensor]:
    """Of the first two persons, the one with more frames comes first, and so do that person's frames. Also gives
    their number."""
    clips = clips[:, :2]
    counts = presence(clips).sum(2)
    clips = torch.where((counts[:, -1] > counts[:, 0]).view(-1, 1, 1, 1, 1), clips.flip(1), clips)
    return _compacted(clips, presence(clips)[:, 0])


def normalised(clips: Tensor) -> Tensor:
    """NTU's clips, centred on the first pose's mid-spine, with its spine along z and then its shoulders along x."""
    clips = (clips - clips[:, :1, :1, _MIDDLE, None]) * (clips != 0).any(-1, keepdim=True)
    clips = _turned(clips, clips[:, 0, 0, _MIDDLE] - clips[:, 0, 0, _BASE], 2)
    return _turned(clips, clips[:, 0, 0, _RIGHT] - clips[:, 0, 0, _LEFT], 0)


class Preprocessing(nn.Module):
    """Maps clips of up to `longest` frames to (clips × views, persons, frames, joints, channels) for each stream."""

    table: Tensor
    parents: Tensor
    picture: Tensor
    axes: Tensor

    def __init__(self, steps: Steps, skeleton: Skeleton, longest: int) -> None:
        super().__init__()
        self.steps = steps
        parents = torch.tensor([joint if parent < 0 else parent for joint, parent in enumerate(skeleton.parents)])
        if skeleton.joints == COCO_17.joints:
            parents[list(_HIPS)] = 0
        constants = {
            "table": frame_table(steps["sampling"], longest, steps["frames"], steps["views"]),
            "parents": parents,
            "picture": torch.tensor(steps.get("picture", [])).float(),
            "axes": torch.tensor(steps.get("axes", [])).float(),
        }
        for name, values in constants.items():
            self.register_buffer(name, values, persistent=False)

    def forward(self, clips: Tensor, streams: list[str]) -> list[Tensor]:
        joints, lengths = self.joints(clips)
        joints = joints[:, : self.steps["persons"]]
        last = lengths.clamp(min=1)[:, None] - 1
        picked, found = self.table[last[:, 0]].flatten(1), []
        for stream in streams:
            values = self.change(joints.index_select(3, self.parents), joints) if "bone" in stream else joints
            sampled, real = _frames_of(values, picked.clamp(min=0)), picked != NOTHING
            if "motion" in stream:
                sampled = self.change(sampled, _frames_of(values, torch.minimum(picked + 1, last)))
                real = real & (picked < last)
            views = (sampled * real[:, None, :, None, None]).unflatten(2, self.table.shape[1:]).transpose(1, 2)
            missing = self.steps["persons"] - joints.shape[1]
            found.append(nn.functional.pad(views.flatten(0, 1), (0, 0, 0, 0, 0, 0, 0, missing)))
        return found

    def change(self, start: Tensor, end: Tensor) -> Tensor:
        """From one joint or frame to another. Its score is the mean of theirs."""
        if not self.steps["scores"]:
            return end - start
        return torch.cat([(end - start)[..., :-1], (end + start)[..., -1:] / 2], -1)

    def joints(self, clips: Tensor) -> tuple[Tensor, Tensor]:
        """The normalised joints, with any scores, and how many frames of each clip count. Those come first."""
        kind, present = self.steps["coordinates"], presence(clips)
        if kind == "upright":
            return main_actor_first(z_up(clips))
        if kind == "camera":
            recorded = _times(clips, read_metadata("rotations", clips)) + self._origins(clips)
            clips, lengths = main_actor_first(recorded * present[..., None, None])
            return normalised(clips), lengths
        scores = [read_metadata("scores", clips)[..., None]] if self.steps["scores"] else []
        frames = torch.arange(1, clips.shape[2] + 1, device=clips.device)
        if kind == "store":
            return torch.cat([clips, *scores], -1), frames[-1:].expand(clips.shape[0])
        seen = present[..., None, None] & (scores[0] != 0) if scores else present[..., None, None]
        fractions = _times(clips + self._origins(clips), self.axes[None]) / self.picture * seen
        if kind == "fractions":
            return _compacted(torch.cat([fractions, *scores], -1), present[:, 0])
        centred = (2 * fractions - 1) * present.any(2)[..., None, None, None]
        if scores and self.steps.get("masked"):
            centred = centred * (scores[0] > _UNSURE)
        return torch.cat([centred, *scores], -1), (present.any(1) * frames).amax(1)

    @staticmethod
    def _origins(clips: Tensor) -> Tensor:
        return read_metadata("origins", clips)[:, None, None, None]
