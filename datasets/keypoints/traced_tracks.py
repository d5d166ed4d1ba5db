"""Who is kept, and how lost joints are filled in, for a batch of windows and without a branch on any value.

These are `persons.followed`, for persons who keep their places, and `poses.complete`, in a form that can be exported.
Joints are (windows, persons, frames, joints, axes).
"""

import torch
from torch import Tensor

from skelbbc.datasets.formats.timing import LONG_GAP
from skelbbc.datasets.transforms import tracks

_HUGE = 1e30


def is_seen(joints: Tensor) -> Tensor:
    size = joints.abs().sum(-1)
    return (size > 0) & (size < _HUGE)


def take(values: Tensor, axis: int, index: Tensor) -> Tensor:
    """`gather`, for an `index` that lacks the last axes of `values`."""
    rest = values.shape[index.ndim :]
    return values.gather(axis, index[(..., *[None] * len(rest))].expand(*index.shape, *rest))


def bounds(joints: Tensor, seen: Tensor) -> tuple[Tensor, Tensor]:
    """The corners of the box around each pose's joints that are seen."""
    return torch.where(seen[..., None], joints, _HUGE).amin(-2), torch.where(seen[..., None], joints, -_HUGE).amax(-2)


def neighbours(seen: Tensor) -> tuple[Tensor, Tensor]:
    """For each frame, along axis 2, the nearest earlier and later frames that are seen, or -1. ONNX has no `cummax`."""
    flags = seen.long()
    count, numbers = flags.cumsum(2), torch.ones_like(flags).cumsum(2)
    sightings = torch.full_like(torch.cat([flags, flags, flags], 2), -1).scatter(2, count * flags, numbers * flags - 1)
    return sightings.gather(2, count - flags), sightings.gather(2, count + 1)


def is_noise(scores: Tensor, spare: int) -> Tensor:
    """(windows, persons, frames): the bodies that an estimator lists with low scores, beside a real one.

    The last `spare` places were added by us, and do not count.
    """
    best = scores.amax(-1)
    listed = torch.ones_like(best).sum(1, keepdim=True) - spare
    surest = torch.where(torch.ones_like(best).cumsum(1) <= listed, best, 0).amax((1, 2), keepdim=True)
    return (listed > 1) & (best < tracks.UNSURE) & (best > 0) & (surest >= 2 * tracks.UNSURE)


def unbroken(joints: Tensor, scores: Tensor, fps: float) -> Tensor:
    """(windows, persons, frames): a number that grows where a person jumps, or comes back after a long absence."""
    seen = is_seen(joints)
    there, sure = seen.any(-1), seen & (scores > tracks.UNSURE)
    seen = sure | (seen & (sure.long().sum(-1, keepdim=True) <= 2))
    low, high = bounds(joints, seen)
    size = torch.where(there, (high - low).amax(-1), _HUGE)
    count, ordered = there.long().sum((1, 2))[:, None], size.flatten(1).sort(1).values
    median = ordered.gather(1, torch.cat([(count - 1).clamp(min=0) // 2, count // 2], 1)).mean(1)
    size = torch.maximum(size, (0.25 * median).clamp(min=1e-12)[:, None, None])

    last = neighbours(there)[0]
    gap, before = (torch.ones_like(last).cumsum(2) - 2 - last).to(joints.dtype), last.clamp(min=0)
    distance = _distance(joints, seen, take(joints, 2, before), take(seen, 2, before))
    far = distance / torch.maximum(size, size.gather(2, before)) > tracks.FARTHEST + tracks.REACH_A_SECOND * gap / fps
    return (there & (last >= 0) & (far | (gap > LONG_GAP * fps))).long().cumsum(2)


def _distance(first: Tensor, seen_first: Tensor, second: Tensor, seen_second: Tensor) -> Tensor:
    def mean(values: Tensor, counted: Tensor) -> Tensor:
        total = torch.where(counted[..., None], values, 0).sum(-2)
        return total / counted.to(total.dtype).sum(-1, keepdim=True).clamp(min=1)

    def length(vectors: Tensor) -> Tensor:
        return (vectors * vectors).sum(-1, keepdim=True).sqrt()

    shared, of_centres = seen_first & seen_second, length(mean(first, seen_first) - mean(second, seen_second))
    return torch.where(shared.any(-1), mean(length(first - second), shared)[..., 0], of_centres[..., 0])


def main_persons(weights: Tensor, most: int) -> tuple[Tensor, Tensor]:
    """(windows, most): the places of the persons with the largest weights, in their order; and whether there is one."""
    places = torch.arange(weights.shape[1])
    mine, theirs = weights[:, :, None], weights[:, None]
    kept = ((theirs > mine) | ((theirs == mine) & (places < places[:, None]))).long().sum(2) < most
    chosen = kept[:, None] & (kept.long().cumsum(1)[:, None] == 1 + torch.arange(most)[:, None])
    return (chosen.long() * places).sum(2), chosen.any(2)


def completed(joints: Tensor, track: Tensor, hops: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The joints filled in; who is present in which frame; and for each window, whether enough joints are ever seen."""
    seen, is_zero = is_seen(joints), joints.abs().sum(-1) == 0
    present, (low, high) = seen.any(-1), bounds(joints, seen)
    around_origin = torch.maximum(low, -high).amax(-1) < 0.3 * (high - low).amax(-1)
    zeros_are_real = present & around_origin & ((~seen).long().sum(-1) <= 3)
    known, joints = seen | (is_zero & zeros_are_real[..., None]), torch.where(seen[..., None], joints, 0)
    enough = (2 * known.any(2).long().sum(2) >= joints.shape[3]).any(1)

    track, now = track[..., None].expand_as(known), torch.ones_like(known, dtype=torch.long).cumsum(2) - 1
    before, after = (torch.where(known, now, each) for each in neighbours(known))
    has_before, has_after = ((each >= 0) & (track.gather(2, each.clamp(min=0)) == track) for each in (before, after))
    before, after = torch.where(has_before, before, after), torch.where(has_after, after, before)
    earlier, later = (take(joints, 2, each.clamp(min=0)) for each in (before, after))
    fraction = (now - before).to(joints.dtype) / (after - before).clamp(min=1).to(joints.dtype)
    filled = earlier + fraction[..., None] * (later - earlier)
    nearest = torch.where((has_before | has_after)[..., None, :], hops, _HUGE).argmin(-1)
    return torch.where(present[..., None, None], take(filled, 3, nearest), 0), present, enough
