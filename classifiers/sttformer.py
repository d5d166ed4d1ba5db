"""STTFormer (Qiu et al. 2022). At full size its outputs are the official model's, and so are its keys, but for the
tables of positions, which are computed."""

import math

import torch
from einops import rearrange
from torch import Tensor, nn

from skelbbc.core.errors import choose
from skelbbc.motion import Skeleton
from skelbbc.motion.resample import resized

# The frames that a token covers, the input map's width, and each block's.
SIZES = {
    "full": (1, 64, (64, 64, 128, 128, 256, 256, 256, 256)),
    "small": (3, 16, (32, 32, 48)),
    "tiny": (3, 16, (16, 32)),
}
TUPLE = 6  # frames
HEADS = 3
_SLOPE = 0.1


def _unit(inputs: int, outputs: int, tuples: int = 1, tokens: int = 1) -> nn.Sequential:
    """A convolution over so many tuples and tokens, and its BatchNorm."""
    convolution = nn.Conv2d(inputs, outputs, (tuples, tokens), padding=(tuples // 2, tokens // 2))
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


def positions(width: int, tokens: int) -> Tensor:
    """(width, 1, tokens): sines and cosines of the token's number, in alternate channels."""
    angles = torch.arange(tokens).double() / 10000 ** (torch.arange(0, width, 2).double()[:, None] / width)
    return torch.stack([angles.sin(), angles.cos()], 1).view(width, 1, tokens).float()


class Block(nn.Module):
    """From and to (persons, channels, tuples, tokens): attention within a tuple, then a convolution across tuples."""

    positions: Tensor

    def __init__(self, inputs: int, outputs: int, tokens: int) -> None:
        super().__init__()
        self.register_buffer("positions", positions(inputs, tokens), persistent=False)
        self.alphas = nn.Parameter(torch.ones(1, HEADS, 1, 1))
        self.att0s = nn.Parameter(torch.full((1, HEADS, tokens, tokens), 1 / tokens))
        self.to_qkvs = nn.Conv2d(inputs, 2 * HEADS * (outputs // 4), 1)
        self.out_nets, self.ff_net = _unit(HEADS * inputs, outputs, tokens=5), _unit(outputs, outputs)
        self.out_nett = _unit(outputs, outputs, tuples=3)
        self.ress, self.rest = (nn.Identity() if inputs == outputs else _unit(n, outputs) for n in (inputs, outputs))

    def forward(self, hidden: Tensor) -> Tensor:
        both = self.to_qkvs(hidden + self.positions)
        queries, keys = rearrange(both, "n (s h d) t v -> s n h v (t d)", s=2, h=HEADS)
        attention = self.alphas * torch.tanh(queries @ keys.mT / keys.shape[3]) + self.att0s
        mixed = rearrange(attention, "n h v w -> n (w h) v") @ rearrange(hidden, "n c t v -> n v (t c)")
        mixed = rearrange(mixed, "n (w h) (t c) -> n t w (h c)", h=HEADS, c=hidden.shape[1]).permute(0, 3, 1, 2)
        skip = self.ress(hidden)
        hidden = nn.functional.leaky_relu(self.out_nets(mixed) + skip, _SLOPE)
        hidden = nn.functional.leaky_relu(self.ff_net(hidden) + skip, _SLOPE)
        return nn.functional.leaky_relu(self.out_nett(hidden) + self.rest(hidden), _SLOPE)


class STTFormer(nn.Module):
    """STTFormer (Qiu et al. 2022): self-attention among all the joints of each tuple of six frames.

    It maps clips `(clips, persons, frames, joints, axes)` to logits. At full size it is the official network. Clips
    whose length is not a multiple of six are stretched to the next one.

    Args:
        skeleton: The joints of the data. Its bones are not used.
        classes: The number of classes.
        axes: The coordinates of a joint: 3, or 2 for keypoints from video.
        size: `full`, `small` or `tiny`. In the last two a token is a joint in three frames, not in one.
        persons: Ignored, as it takes clips with any number of persons.

    Example:
        >>> data = skelbbc.open_data("synthetic")
        >>> model = STTFormer(data.domain.skeleton, 13, size="tiny", persons=1).eval()
        >>> clips = data.batch(range(4)).inputs
        >>> model(clips).shape, model.forward_features(clips).shape
        (torch.Size([4, 13]), torch.Size([4, 32]))
    """

    def __init__(
        self, skeleton: Skeleton, classes: int, *, axes: int = 3, size: str = "full", persons: int = 2
    ) -> None:
        super().__init__()
        self.span, first, widths = choose("size", size, SIZES)
        tokens = TUPLE // self.span * len(skeleton.joints)
        self.input_map = _unit(self.span * axes, first)
        self.blocks = nn.Sequential(*(Block(*pair, tokens) for pair in zip((first, *widths), widths, strict=False)))
        self.fc = nn.Linear(widths[-1], classes)
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight, mode="fan_out")
        nn.init.xavier_normal_(self.fc.weight)
        nn.init.zeros_(self.fc.bias)

    def forward_features(self, clips: Tensor) -> Tensor:
        tuples = math.ceil(clips.shape[2] / TUPLE)
        if clips.shape[2] % TUPLE:
            clips = resized(clips, tuples * TUPLE)
        tokens = rearrange(clips, "n m (t a s) v c -> (n m) t (a v) (s c)", t=tuples, s=self.span).permute(0, 3, 1, 2)
        hidden = self.blocks(nn.functional.leaky_relu(self.input_map(tokens), _SLOPE))
        return rearrange(torch.as_tensor(hidden), "(n m) c t v -> n (m t v) c", m=clips.shape[1]).mean(1)

    def forward_head(self, features: Tensor) -> Tensor:
        logits: Tensor = self.fc(features)
        return logits

    def forward(self, clips: Tensor) -> Tensor:
        return self.forward_head(self.forward_features(clips))
