"""What the objectives of heads share: a part of the batch for each, and the victim's outputs as constants."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from skelbbc.core.domain import Domain
from skelbbc.core.examples import Batch
from skelbbc.core.extras import beside
from skelbbc.core.models import device_of
from skelbbc.defenses.bbc.heads import Heads, victim_outputs
from skelbbc.defenses.bbc.passes import Passes
from skelbbc.defenses.bbc.settings import HeadSettings
from skelbbc.training import Objective

Outputs = tuple[Tensor, Tensor]  # the victim's logits and features, each (heads, examples, ·)


def joined(parts: Sequence[Batch]) -> Batch:
    extras = {name: torch.cat([part.extras[name] for part in parts]) for name in parts[0].extras}
    return Batch(torch.cat([part.inputs for part in parts]), torch.cat([part.labels for part in parts]), extras)


class HeadObjective(Objective):
    """Takes batches of `heads` equal parts."""

    def __init__(self, victim: nn.Module, heads: Heads, domain: Domain, settings: HeadSettings, examples: int) -> None:
        super().__init__()
        self.victim, self.heads, self.domain, self.settings, self.examples = victim, heads, domain, settings, examples
        self.passes = Passes(settings.batch_size, grow=device_of(heads).type == "cuda")

    def _divided(self, batch: Batch) -> tuple[Batch, Tensor, list[Batch]]:
        """The augmented batch, its labels by head, and each head's part."""
        batch = self.domain.augment_batch(batch) if self.settings.augment else batch
        labels = batch.labels.view(self.settings.heads, -1)
        return batch, labels, [batch[at : at + labels.shape[1]] for at in range(0, labels.numel(), labels.shape[1])]

    @torch.no_grad()
    def _outputs(self, samples: Sequence[Tensor], parts: Sequence[Batch]) -> Outputs:
        points, extras = torch.cat(list(samples)), joined(parts).extras

        def outputs(rows: range) -> Tensor:
            with beside(extras, part := slice(rows.start, rows.stop)):
                return torch.cat(victim_outputs(self.victim, points[part], self.settings), 1)

        both = self.passes.map(outputs, len(points)).unflatten(0, (len(samples), -1))
        classes = self.heads.second.shape[-1]
        return both[..., :classes], both[..., classes:]

    def _record(self, moved: Tensor, clean: Tensor, wrong: Tensor) -> None:
        if self.step + 1 < self.steps:
            return
        measures = self.domain.sizes(moved, clean) | {"misclassified": wrong.double()}
        self.state.update({f"adversary {name}": values.mean() for name, values in measures.items()})

    def summary(self) -> dict[str, Any]:
        return {"adversaries": self.adversary_summary()}

    def adversary_summary(self) -> dict[str, float]:
        """The last iteration's adversaries: their mean sizes, and the share that the victim gets wrong."""
        prefix = "adversary "
        return {
            name.removeprefix(prefix): float(value) for name, value in self.state.items() if name.startswith(prefix)
        }
