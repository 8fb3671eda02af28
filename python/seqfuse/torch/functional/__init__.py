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
    experts,
    feed_forward,
    fused_feedforward,
    linear,
)
from seqfuse.torch.functional._convolution import conv1d
from seqfuse.torch.functional._embedding import embedding
from seqfuse.torch.functional._loss import linear_cross_entropy
from seqfuse.torch.functional._norms import layer_norm, rms_norm
from seqfuse.torch.functional._recurrent import gru, lstm, rnn
from seqfuse.torch.functional._scan import gated_delta_rule, selective_scan

__all__ = [
    "KeyValueCache",
    "conv1d",
    "dropout",
    "embedding",
    "encoder",
    "experts",
    "feed_forward",
    "fused_feedforward",
    "gated_delta_rule",
    "gru",
    "layer_norm",
    "linear",
    "linear_cross_entropy",
    "lstm",
    "multi_head_attention",
    "rms_norm",
    "rnn",
    "scaled_dot_product_attention",
    "selective_scan",
    "split_flat_lstm_weights",
]
