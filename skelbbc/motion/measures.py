"""How perceptible a change of motion is. docs/guides/attack.md defines each measure."""

import torch
from torch import Tensor

from skelbbc.motion.kinematics import bone_vectors, presence, time_difference, unbroken
from skelbbc.motion.manifold import cones
from skelbbc.motion.skeleton import Skeleton

_LENGTH_TOLERANCE, _ANGLE_TOLERANCE = 1e-3, 2e-3  # of a pose on the manifold; the second is in radians


def sizes(moved: Tensor, clean: Tensor, skeleton: Skeleton) -> dict[str, Tensor]:
    """One value for each clip, over those who are present."""
    moved, clean, present = moved.double(), clean.double(), presence(clean)
    change, smooth = (moved - clean) * present[..., None, None], unbroken(present, 2)

    def mean(values: Tensor, counted: Tensor) -> Tensor:
        return (values * counted).sum((1, 2, 3)) / counted.expand_as(values).sum((1, 2, 3)).clamp(min=1)

    displacement, poses = change.norm(dim=-1), present[..., None]
    new, old = bone_vectors(moved, skeleton), bone_vectors(clean, skeleton)
    lengths = old.norm(dim=-1)
    real = lengths > 1e-4 * lengths.amax(-1, keepdim=True)  # neither absent nor of length zero
    stretch = (new.norm(dim=-1) - lengths).abs()
    ratio = torch.where(real, stretch / lengths, 0)
    outside = real & ((ratio > _LENGTH_TOLERANCE) | (_angle(new, old) > cones(skeleton).to(old) + _ANGLE_TOLERANCE))

    below, above = (skeleton.bones[1][:, None] == skeleton.bones[0]).nonzero().T.to(clean.device)
    bend = _angle(new[..., below, :], new[..., above, :]) - _angle(old[..., below, :], old[..., above, :])
    bent = (real[..., below] & real[..., above]).unfold(2, 3, 1).all(-1) if clean.shape[2] > 2 else smooth[..., None]
    return {
        "mean": mean(displacement, poses),
        "rms": mean(displacement.square(), poses).sqrt(),
        "max": displacement.flatten(1).amax(1),
        "linf": change.abs().flatten(1).amax(1),
        "l2": change.flatten(1).norm(dim=1),
        "l": displacement.square().sum((1, 3)).sqrt().sum(1) / present.any(1).sum(1),
        "acceleration": mean(time_difference(change, present, 2).norm(dim=-1), smooth[..., None]),
        "angular": mean(bend.diff(n=2, dim=2).abs().rad2deg(), bent),
        "bone": mean(stretch, poses),
        "bone_ratio": mean(ratio, real),
        "on_manifold": (~outside).flatten(1).all(1).double(),
    }


def _angle(first: Tensor, second: Tensor) -> Tensor:
    first, second = (torch.nn.functional.normalize(each, dim=-1) for each in (first, second))
    return 2 * torch.atan2((first - second).norm(dim=-1), (first + second).norm(dim=-1))
