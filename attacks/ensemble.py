"""Several surrogates as one."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from skelbbc.core.defense import check_module
from skelbbc.core.errors import DataError, UsageError
from skelbbc.core.generators import PerExampleGenerator
from skelbbc.core.models import call, freeze, is_randomized


class Ensemble(nn.Module):
    """A classifier whose logits are the mean of several classifiers'. Give it to an attack as the `surrogate`.

    Args:
        members: Classifiers of the same inputs, with the same classes in the same order.

    Example:
        >>> Ensemble([nn.Identity(), nn.ReLU()])(torch.tensor([[2.0, -2.0]]))
        tensor([[ 2., -1.]])
    """

    def __init__(self, members: Iterable[nn.Module]) -> None:
        super().__init__()
        if not (members := list(members)):
            raise UsageError("An ensemble needs at least one member.")
        for member in members:
            check_module(member, "member of an ensemble")
        self.members, self.randomized = nn.ModuleList(members), any(map(is_randomized, members))

    def forward(self, inputs: Tensor, streams: PerExampleGenerator | None = None) -> Tensor:
        each = [
            member(inputs) if streams is None else call(member, inputs, streams.fold_in(number))
            for number, member in enumerate(self.members)
        ]
        if len(shapes := {tuple(logits.shape) for logits in each}) > 1:
            raise DataError(f"The members of an ensemble must give logits of one shape, not {sorted(shapes)}.")
        return torch.stack(each).mean(0)

    def folded(self) -> "Ensemble":
        return Ensemble(map(freeze, self.members))
