"""What the folded backbones share: how sequences are fed to their layers, and the skipping of absent persons."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from skelbbc.classifiers.folded.compiling import Compiler
from skelbbc.classifiers.folded.layers import Constants, Layers, Map, merged, scale_and_shift
from skelbbc.classifiers.folded.products import Routine, run_by
from skelbbc.classifiers.folded.routines import fastest_routine, is_ordinary
from skelbbc.classifiers.layers import GraphNetwork, check_slots
from skelbbc.core.bfloat16 import Bfloat16Switch
from skelbbc.core.freezing import fast_path_settings
from skelbbc.core.mask_cache import rows_where
from skelbbc.motion.kinematics import presence

_LONGER = 3  # times, are the chunks for the kernels: they make fewer passes over memory, and each call costs more


class Folded(Constants):
    """`body` maps sequences (n, frames, joints, channels) to features (n, width). It may be in bfloat16; the
    normalisation before it and the head after it never are."""

    routine: Routine | None = None  # of its float32 products on a CPU, if not this machine's fastest

    def __init__(self, body: nn.Module, head: nn.Linear | nn.Conv2d, chunk: int, **tensors: Tensor) -> None:
        """On the CPU, `body` takes about `chunk` joint positions at a time, so that its tensors stay in the cache."""
        super().__init__(**tensors)
        self.body, self.head, self.chunk = body, Map(*merged(head)), chunk
        self.to(head.weight.dtype)
        if fast_path_settings().bfloat16:
            self.body.bfloat16()
        self.compiler, self.switch = Compiler(), Bfloat16Switch()

    def run(self, sequences: Tensor) -> Tensor:
        body = self.switch.copy_of(self.body, sequences.device) if self.switch.applies(sequences) else self.body
        inputs = sequences.to(next(body.buffers()).dtype)
        if inputs.is_cuda:
            features = self.compiler.run(body, inputs)
        else:
            routine = (self.routine or fastest_routine(self.compiler.enabled)) if is_ordinary(inputs) else None
            chunk = self.chunk * (_LONGER if routine == "kernels" else 1)
            parts = inputs.tensor_split(min(len(inputs), 1 + inputs.shape[:3].numel() // chunk))
            features = torch.cat([body(part) if routine is None else run_by(routine, body, part) for part in parts])
        return features.to(sequences.dtype)

    def forward_head(self, features: Tensor) -> Tensor:
        return self.head(features)

    def forward(self, clips: Tensor) -> Tensor:
        return self.head(self.forward_features(clips))


class Blocks(nn.Module):
    """Runs blocks that map (rows, frames, joints) to rows, and have a `stride`. Then it pools."""

    def __init__(self, blocks: Iterable[Constants]) -> None:
        super().__init__()
        self.blocks: Layers[Constants] = Layers(blocks)

    def forward(self, sequences: Tensor) -> Tensor:
        _, frames, joints, axes = sequences.shape
        rows = sequences.reshape(-1, axes)
        for block in self.blocks:
            rows, frames = block(rows, frames, joints), -(-frames // block.stride)
        return rows.view(-1, frames * joints, rows.shape[1]).sum(1) / (frames * joints)


class FoldedGraphNetwork(Folded):
    """Runs only the persons who are present. An absent one's features depend on their slot and the length alone."""

    def __init__(self, plain: GraphNetwork, body: nn.Module, chunk: int) -> None:
        scale, shift = scale_and_shift(plain.data_bn)
        super().__init__(body, plain.head, chunk, scale=scale, shift=shift)
        self.slots = plain.slots
        self._absent: dict[object, Tensor] = {}

    def forward_features(self, clips: Tensor) -> Tensor:
        check_slots(self.slots, clips)
        scale, shift = (values.view(-1, 1, *clips.shape[3:]) for values in (self.scale, self.shift))
        sequences = torch.addcmul(shift, clips, scale).flatten(0, 1)
        rows = rows_where(self, "present persons", clips, lambda: presence(clips).any(2))
        if len(rows) in (0, len(sequences)):
            features = self.run(sequences)
        else:
            if (key := (clips.shape[1:], clips.dtype, clips.device)) not in self._absent:
                self._absent[key] = self.run(shift.expand(clips.shape[1:]))
            features = self._absent[key].repeat(len(clips), 1)
            features = features.index_copy(0, rows, self.run(sequences.index_select(0, rows)))
        return features.view(*clips.shape[:2], -1).mean(1)
