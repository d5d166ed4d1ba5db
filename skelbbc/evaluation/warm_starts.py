"""The perturbations that earlier attacks found on the sample, for later ones to start from."""

import torch
from torch import Tensor

from skelbbc.core.norms import per_example
from skelbbc.evaluation.worst_case import Outcome, WorstCase


class WarmStarts:
    """Holds, for each example of the sample, the perturbation of the nearest adversarial example that it was shown."""

    def __init__(self, worst_case: WorstCase, sample: Tensor) -> None:
        self.worst_case, self.sample, self.slots = worst_case, sample, sample.cumsum(0) - 1
        self.sizes = torch.full((int(sample.sum()),), torch.inf, dtype=torch.float64)
        self.changes = torch.zeros(len(self.sizes), *worst_case.examples[0][0].shape)

    def learn(self, outcome: Outcome) -> None:
        nearer = self.sample & (outcome.distance < self.sizes[self.slots])
        for part in outcome.folder.parts() if outcome.folder and nearer.any() else ():
            rows = self.worst_case.rows_of(part.ids)
            if (taken := nearer[rows]).any():
                slots, clean = self.slots[rows[taken]], self.worst_case.examples.read(rows[taken].numpy())
                self.changes[slots], self.sizes[slots] = part.adversarial[taken] - clean, outcome.distance[rows[taken]]

    def scaled(self, chosen: Tensor, budgets: Tensor) -> Tensor:
        """Those of the `chosen` examples, each stretched or shrunk to its budget. Zero where there is none."""
        changes, sizes = self.changes[self.slots[chosen]], self.sizes[self.slots[chosen]]
        return changes * per_example((budgets[chosen] / sizes).nan_to_num(0, 0, 0).float(), changes)
