"""Networks of pyskl or MMAction2 behind their preprocessing."""

import copy
import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from skelbbc.classifiers.layers import body_and_head
from skelbbc.classifiers.pyskl.preprocessing import Preprocessing
from skelbbc.core.models import freeze


class PysklModel(nn.Module):
    """A network for each stream. Of several streams or views it gives the logarithm of their mean probabilities, in
    which motion counts half. `outputs` has the networks' output for each of the data's classes."""

    outputs: Tensor

    def __init__(self, preprocessing: Preprocessing, networks: Mapping[str, nn.Module], outputs: Sequence[int]) -> None:
        super().__init__()
        self.preprocessing, self.networks = preprocessing, nn.ModuleDict(networks)
        self.views = preprocessing.steps["views"]
        weights = [1 if stream.endswith("motion") else 2 for stream in networks]
        self.shares = [math.log(weight / sum(weights) / self.views) for weight in weights]
        self.register_buffer("outputs", torch.tensor(outputs), persistent=False)

    def forward_features(self, clips: Tensor) -> Tensor:
        pairs = zip(self.networks.values(), self.preprocessing(clips, list(self.networks)), strict=True)
        each = [body_and_head(network).forward_features(inputs) for network, inputs in pairs]
        return torch.cat([features.unflatten(0, (-1, self.views)).flatten(1) for features in each], 1)

    def forward_head(self, features: Tensor) -> Tensor:
        parts = features.unflatten(1, (len(self.networks), self.views, -1)).unbind(1)
        each = [
            body_and_head(network).forward_head(part.flatten(0, 1)).unflatten(0, (-1, self.views))
            for network, part in zip(self.networks.values(), parts, strict=True)
        ]
        if len(each) == self.views == 1:
            return each[0][:, 0].index_select(1, self.outputs)
        weighted = [logits.log_softmax(2) + share for logits, share in zip(each, self.shares, strict=True)]
        return torch.cat(weighted, 1).logsumexp(1).index_select(1, self.outputs)

    def forward(self, clips: Tensor) -> Tensor:
        return self.forward_head(self.forward_features(clips))

    def folded(self) -> nn.Module:
        return copy.deepcopy(self, {id(network): freeze(network) for network in self.networks.values()})
