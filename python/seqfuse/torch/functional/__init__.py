"""A function for each operator, with PyTorch's signature where it has one."""

from seqfuse._arguments import split_flat_lstm_weights
from seqfuse.torch.functional._attention import (
    KeyValueCache,
    multi_head_attention,
    scaled_dot_product_attention,
)
from seqfuse.torch.functional._blocks import (
    dropout,
    encoder,
    feed_forward,
    fused_feedforward,
    linear,
)
from seqfuse.torch.functional._embedding import embedding
from seqfuse.torch.functional._loss import linear_cross_entropy
from seqfuse.torch.functional._norms import layer_norm, rms_norm
from seqfuse.torch.functional._recurrent import gru, lstm, rnn

__all__ = [
    "KeyValueCache",
    "dropout",
    "embedding",
    "encoder",
    "feed_forward",
    "fused_feedforward",
    "gru",
    "layer_norm",
    "linear",
    "linear_cross_entropy",
    "lstm",
    "multi_head_attention",
    "rms_norm",
    "rnn",
    "scaled_dot_product_attention",
    "split_flat_lstm_weights",
]
