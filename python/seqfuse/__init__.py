"""Fused operators for sequence models.

This package works on NumPy arrays. The PyTorch modules are in ``seqfuse.torch``.
"""

from importlib.metadata import version

from seqfuse._arguments import split_flat_lstm_weights
from seqfuse._arrays import Operator, Result, pack_weight
from seqfuse._native import AddTo, ArgumentError, PackedWeight, cached_plan_count, clear_cache

__version__ = version("seqfuse")

attention = Operator("attention")
dropout = Operator("dropout")
embedding = Operator("embedding")
encoder = Operator("encoder")
feed_forward = Operator("feed_forward")
gru = Operator("gru")
layer_norm = Operator("layer_norm")
linear = Operator("linear")
lstm = Operator("lstm")
multi_head_attention = Operator("multi_head_attention")
rnn = Operator("rnn")
sparse_embedding_backward = Operator("sparse_embedding_backward")

__all__ = [
    "AddTo",
    "ArgumentError",
    "Operator",
    "PackedWeight",
    "Result",
    "attention",
    "cached_plan_count",
    "clear_cache",
    "dropout",
    "embedding",
    "encoder",
    "feed_forward",
    "gru",
    "layer_norm",
    "linear",
    "lstm",
    "multi_head_attention",
    "pack_weight",
    "rnn",
    "sparse_embedding_backward",
    "split_flat_lstm_weights",
]
