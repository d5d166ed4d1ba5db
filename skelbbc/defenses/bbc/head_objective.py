"""What the objectives of heads share: a part of the batch for each, and the victim's outputs as constants."""

from functools import partial

import torch
from torch import Tensor, nn

from skelbbc.core import parallel
from skelbbc.core.domain import Domain
from skelbbc.core.examples import Batch
from skelbbc.core.extras import Extras, beside
from skelbbc.defenses.bbc.heads import Heads, victim_outputs
from skelbbc.defenses.bbc.settings import HeadSettings
from skelbbc.training import Objective

Outputs = tuple[Tensor, Tensor]  # the victim's logits and features, each (heads, examples, ·)


class HeadObjective(Objective):
    """Takes batches of `heads` equal parts."""

    def __init__(self, victim: nn.Module, heads: Heads, domain: Domain, settings: HeadSettings, examples: int) -> None:
        super().__init__()
        self.victim, self.heads, self.domain, self.settings, self.examples = victim, heads, domain, settings, examples

    def _divided(self, batch: Batch) -> tuple[Batch, Tensor, list[Batch]]:
        """The augmented batch, its labels by head, and each head's part."""
        batch = self.domain.augment_batch(batch) if self.settings.augment else batch
        labels = batch.labels.view(self.settings.heads, -1)
        return batch, labels, [batch[at : at + labels.shape[1]] for at in range(0, labels.numel(), labels.shape[1])]

    @torch.no_grad()
    def _outputs(self, samples: list[Tensor], parts: list[Batch]) -> Outputs:
        def joined(points: Tensor, extras: Extras, rows: slice) -> Tensor:
            with beside(extras, rows):
                return torch.cat(victim_outputs(self.victim, points[rows], self.settings), 1)

        pairs = zip(samples, parts, strict=True)
        both = torch.stack([parallel.map_rows(partial(joined, x, part.extras), len(x)) for x, part in pairs])
        classes = self.heads.second.shape[-1]
        return both[..., :classes], both[..., classes:]

    def _record(self, moved: Tensor, clean: Tensor, wrong: Tensor) -> None:
        measures = self.domain.sizes(moved, clean) | {"misclassified": wrong.double()}
        self.state.update({f"adversary {name}": values.mean() for name, values in measures.items()})

    def adversary_summary(self) -> dict[str, float]:
        """The last iteration's adversaries: their mean sizes, and the share that the victim gets wrong."""
        prefix = "adversary "
        return {
            name.removeprefix(prefix): float(value) for name, value in self.state.items() if name.startswith(prefix)
        }
