"""The preparation of keypoints as a module, which an export takes with it."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from skelbbc.datasets.keypoints import traced_shaping as shaping
from skelbbc.datasets.keypoints import traced_tracks as tracks
from skelbbc.datasets.keypoints.windows import KeypointWindows
from skelbbc.datasets.transforms.poses import FARTHEST
from skelbbc.motion.graph import hops
from skelbbc.motion.resample import sample_frames


class PreparedBatch(NamedTuple):
    clips: Tensor
    metadata: dict[str, Tensor]
    somebody: Tensor | None = None  # for each clip, whether anybody can be made out; None if that is not asked


class TracedPreparation(nn.Module):
    """Does what `KeypointWindows.prepare` does, to (windows, persons, frames, joints, channels), in float64.

    It does not follow people from one place on the axis of persons to another. Every size but the joints' is free.
    """

    columns: Tensor
    shift: Tensor
    matrix: Tensor
    hops: Tensor

    def __init__(self, windows: KeypointWindows) -> None:
        super().__init__()
        self.convention, self.rules, preparation = windows.convention, windows.rules, windows.preparation
        self.shaper, self.is_as_in_files = preparation.shaper, preparation.entry.places_as_in_files(preparation.spec)
        self.register_buffer("columns", torch.tensor(self.convention.columns))
        self.register_buffer("shift", torch.tensor(self.convention.shift))
        self.register_buffer("matrix", torch.tensor(self.convention.turn * self.convention.scale))
        self.register_buffer("hops", hops(self.convention.skeleton).float())

    def forward(self, keypoints: Tensor) -> PreparedBatch:
        with_spare = nn.functional.pad(keypoints, (0, 0, 0, 0, 0, 0, 0, 1), value=torch.nan)  # a list may be empty
        joints, scores = self.selected(with_spare)
        track = torch.zeros_like(scores[..., 0], dtype=torch.long)
        if self.rules.listing != "known":
            joints = torch.where(tracks.is_noise(scores, spare=1)[..., None, None], torch.nan, joints)
            track = tracks.unbroken(joints, scores, self.convention.fps)
        weights = torch.where(tracks.is_seen(joints), scores, 0).flatten(2).sum(2)
        places, is_taken = tracks.main_persons(weights, self.convention.persons)
        joints, scores, track = (tracks.take(each, 1, places) for each in (joints, scores, track))
        joints = torch.where(is_taken[..., None, None, None], self.converted(joints), torch.nan)
        joints, present, enough = tracks.completed(joints, track, self.hops)

        within_reach = joints.abs().flatten(1).amax(1) <= FARTHEST[self.shaper.units]
        length = shaping.length_of(present.any(1) | (not self.rules.drops_padding))
        joints, metadata = self.placed(joints, present, length)
        times = shaping.frame_times(self.shaper, length)
        scores = torch.where(present[..., None], scores, 0) * self.convention.has_scores
        sampled = sample_frames(torch.cat([joints, scores[..., None]], 4), times)
        sampled = torch.where((times < length[:, None])[:, None, :, None, None], sampled, 0).float()
        clips, metadata["scores"] = sampled[..., :-1], sampled[..., -1]
        return PreparedBatch(clips, metadata, enough & within_reach & shaping.has_human_size(self.shaper, clips))

    def selected(self, keypoints: Tensor) -> tuple[Tensor, Tensor]:
        """The skeleton's joints in the keypoints' units, and finite scores, which are 1 where there are none."""
        convention, keypoints = self.convention, keypoints.double().index_select(3, self.columns)
        joints = keypoints.index_select(4, torch.arange(convention.axes))  # a slice would fix the number of channels
        if convention.in_pixels:
            joints = torch.where((joints == -1).all(4, keepdim=True), torch.nan, joints)
        if convention.shift.any():
            joints = torch.where((joints == 0).all(4, keepdim=True), torch.nan, joints)
        if not convention.has_scores:
            return joints, torch.ones_like(joints[..., 0])
        last = torch.arange(keypoints.shape[4]).amax(0, keepdim=True)
        if convention.needs_scores:  # without that channel the call then fails
            last = last.clamp(min=convention.axes)
        scores = keypoints.index_select(4, last)[..., 0]
        if not convention.needs_scores:
            are_scores = (last >= convention.axes) & ~((scores < 0) | (scores > 1.5)).flatten(1).any(1)
            scores = torch.where(are_scores[:, None, None, None], scores, 1)
        return joints, torch.where(scores.abs() < 1e30, scores, 0).clamp(-1e6, 1e6)

    def converted(self, joints: Tensor) -> Tensor:
        return shaping.times_vector(self.matrix, joints - self.shift)

    def placed(self, joints: Tensor, present: Tensor, length: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """Centred and turned, with the metadata that undoes it."""
        joints, origins, rotations = shaping.placed(self.shaper, joints, present, length)
        if self.is_as_in_files:
            origins, rotations = torch.zeros_like(origins), torch.eye(3).expand_as(rotations)
        return joints, {"origins": origins.float(), "rotations": rotations.float()}
