"""SGN, folded."""

from typing import Any, Protocol

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor, nn

from skelbbc.classifiers.folded.layers import Constants, Layers, Map, merged, scale_and_shift
from skelbbc.classifiers.folded.network import Folded
from skelbbc.classifiers.folded.products import product
from skelbbc.classifiers.views import POSES, fixed_views
from skelbbc.core.mask_cache import rows_where
from skelbbc.motion.kinematics import presence


class Body(Constants):
    """Half of the first layers' input is a constant for each joint, so its products are tables."""

    def __init__(self, plain: Any) -> None:
        joints, frames = (table.double() for table in plain.tables())
        width = joints.shape[1]
        (queries, query_bias), (keys, _) = (merged(plain.compute_g1[name].cnn) for name in ("g1", "g2"))
        # The scores ⟨W₁h + b₁, W₂h′ + b₂⟩ are ⟨W₂ᵀ(W₁h + b₁), h′⟩, up to a constant in each row of the softmax.
        scoring, scoring_bias = queries.flatten(1).T @ keys.flatten(1), query_bias @ keys.flatten(1)
        layers = [
            (merged(layer.w.cnn, layer.bn)[0].flatten(1).T, Map(*merged(layer.w1.cnn, layer.bn)))
            for layer in (plain.gcn1, plain.gcn2, plain.gcn3)
        ]
        scoring_table = joints @ scoring[width:] + scoring_bias
        taps, bias = merged(plain.cnn.cnn1, plain.cnn.bn1)
        super().__init__(
            joints=joints,
            frames=frames,
            third_rows=torch.stack([layers[2][1].weight.T, layers[2][0].T]),
            scoring=scoring[:width, :width],
            scoring_table=scoring_table[:, :width],
            joint_scoring=scoring[:width, width:] @ joints.T,
            joint_scoring_table=scoring_table[:, width:] @ joints.T,
            own=layers[0][1].weight[:width],
            own_table=joints @ layers[0][1].weight[width:] + layers[0][1].bias,
            mixed1=layers[0][0][:width],
            mixed_joints=joints @ layers[0][0][width:],
            mixed2=layers[1][0],
            mixed3=layers[2][0],
        )
        self.second, self.third = layers[1][1], layers[2][1]
        embeddings = plain.joint_embed.cnn, plain.dif_embed.cnn
        self.embeddings: Layers[Layers[Map]] = Layers(
            Layers(Map(*merged(each[n].cnn)) for n in (1, 3)) for each in embeddings
        )
        self.temporal, self.last = Map(taps.permute(0, 2, 3, 1), bias), Map(*merged(plain.cnn.cnn2, plain.cnn.bn2))

    def forward(self, sequences: Tensor) -> Tensor:
        """From normalised positions and velocities, side by side."""
        joints, poses = len(self.joints), len(sequences) * POSES
        position, velocity = (
            second(first(part, relu=True), relu=True)
            for (first, second), part in zip(self.embeddings, sequences.flatten(0, 2).chunk(2, 1), strict=True)
        )
        moving = position + velocity
        queries = product(moving, self.scoring, self.scoring_table).view(poses, joints, -1)
        scores = product(moving, self.joint_scoring, self.joint_scoring_table).view(poses, joints, joints)
        graph = product(queries, moving.view(poses, joints, -1).mT, plus=scores).softmax(-1)

        def mixed(rows: Tensor) -> Tensor:
            return product(graph, rows.view(poses, joints, -1)).view_as(rows)

        rows = product(mixed(moving), self.mixed1, plus=product(graph.flatten(0, 1), self.mixed_joints))
        rows = product(moving, self.own, self.own_table, rows, relu=True)
        rows = self.second(rows, product(mixed(rows), self.mixed2), relu=True)
        if rows.is_cuda or torch.compiler.is_compiling() or rows.dtype == torch.bfloat16:
            rows = highest(self.third(rows, product(mixed(rows), self.mixed3)), joints)
        else:
            rows = _HighestJoint.apply(rows, mixed(rows), self)
        frames = rows.relu().view(-1, POSES, rows.shape[1]) + self.frames
        padded = nn.functional.pad(frames, (0, 0, 1, 1))
        windows = torch.cat([padded[:, :-2], frames, padded[:, 2:]], 2).flatten(0, 1)
        return highest(self.last(self.temporal(windows, relu=True)), POSES).relu()


def highest(rows: Tensor, count: int) -> Tensor:
    """The maximum of each run of `count` rows. Pooling remembers the winners, where `amax` would search again."""
    image = rows.view(-1, count, 1, rows.shape[1]).permute(0, 3, 1, 2)
    return nn.functional.max_pool2d(image, (count, 1)).flatten(1)


class _Context(Protocol):
    body: Body
    winners: Tensor


class _HighestJoint(torch.autograd.Function):
    """The third layer and the maximum over joints. One joint wins each channel, so the gradient behind the maximum is
    sparse: each joint's is a weighted sum of the few rows of the weights that it won."""

    @staticmethod
    def forward(ctx: _Context, rows: Tensor, mixed: Tensor, body: Body) -> Tensor:
        joints, outputs = len(body.joints), body.third(rows, product(mixed, body.mixed3))
        image = outputs.view(-1, joints, 1, outputs.shape[1]).permute(0, 3, 1, 2)
        best, winners = nn.functional.max_pool2d_with_indices(image, (joints, 1))
        ctx.body, ctx.winners = body, winners.flatten(1)
        return torch.as_tensor(best.flatten(1))

    @staticmethod
    def backward(ctx: _Context, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        body, (poses, width) = ctx.body, gradient.shape
        # By columns the gradient has one entry for each pose; SciPy's counting sort orders them by rows.
        rows = (ctx.winners + len(body.joints) * torch.arange(poses)[:, None]).flatten().numpy()
        entries = gradient.detach().flatten().numpy(), (rows, np.tile(np.arange(width), poses))
        sparse = csr_array(entries, shape=(poses * len(body.joints), width))
        channels, starts, values = map(torch.from_numpy, (sparse.indices, sparse.indptr[:-1], sparse.data))
        own, mixed = (
            nn.functional.embedding_bag(channels, weight, starts, mode="sum", per_sample_weights=values)
            for weight in body.third_rows
        )
        return own, mixed, None


class FoldedSGN(Folded):
    """A clip that never has two persons at once has only as many distinct views as one of one person."""

    def __init__(self, plain: Any) -> None:
        pairs = [scale_and_shift(embedding.cnn[0].bn) for embedding in (plain.joint_embed, plain.dif_embed)]
        scale, shift = (torch.cat(parts).view(-1, plain.joints).T for parts in zip(*pairs, strict=True))
        body = Body(plain)
        super().__init__(body, plain.fc, 200_000 // body.joints.shape[1], scale=scale, shift=shift)

    def forward_features(self, clips: Tensor) -> Tensor:
        def crowded() -> Tensor:
            return (presence(clips).sum(1) > 1).any(1)

        alone = rows_where(self, "one person at a time", clips, lambda: ~crowded())
        together = rows_where(self, "several persons at once", clips, crowded)
        features = clips.new_zeros(len(clips), len(self.head.weight))
        for rows, turns in (alone, 1), (together, clips.shape[1]):
            if len(rows):
                poses = fixed_views(clips.index_select(0, rows), turns).flatten(0, 1)
                both = torch.cat([poses, poses.diff(dim=1, prepend=poses[:, :1])], -1)
                found = self.run(torch.addcmul(self.shift, both, self.scale))
                features = features.index_copy(0, rows, found.view(len(rows), -1, found.shape[1]).mean(1))
        return features
