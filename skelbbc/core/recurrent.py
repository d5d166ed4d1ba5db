"""What cuDNN needs of recurrent layers: train mode for a backward pass, and their weights in one block of memory."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn


def compact_weights(model: nn.Module) -> None:
    """Call this on a copy. Its weights lie apart, so cuDNN would warn and gather them at every call."""
    for module in model.modules():
        if isinstance(module, nn.RNNBase):
            module.flatten_parameters()


@contextmanager
def differentiable_eval(model: nn.Module) -> Iterator[None]:
    """Put a model in eval mode. What it computes within the block can be differentiated, also after the block.

    Its recurrent layers are in train mode meanwhile, with no dropout, which computes the same.
    """
    model.eval()
    dropouts = {module: module.dropout for module in model.modules() if isinstance(module, nn.RNNBase)}
    for layer in dropouts:
        layer.dropout, layer.training = 0.0, True
    for module in model.modules():
        if getattr(module, "original_name", "") in ("RNN", "GRU", "LSTM") and not getattr(module, "dropout", 1):
            module.train()  # TorchScript, whose dropout is a constant
    try:
        yield
    finally:
        for layer, dropout in dropouts.items():
            layer.dropout = dropout
        model.eval()
