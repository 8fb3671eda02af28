"""Fused operators for sequence models.

This package works on NumPy arrays. The PyTorch modules are in ``seqfuse.torch``.
"""

from importlib.metadata import version

from seqfuse._arguments import split_flat_lstm_weights
from seqfuse._arrays import Operator, Result, pack_weight
from seqfuse._models._classifier import ClassifierModel, load_classifier
from seqfuse._models._encoder import EncoderModel, load_encoder
from seqfuse._models._generator import GeneratorModel, load_generator
from seqfuse._models._recurrent import RecurrentModel, RecurrentStream, load_recurrent
from seqfuse._native import AddTo, ArgumentError, PackedWeight, cached_plan_count, clear_cache

__version__ = version("seqfuse")

attention = Operator(
    "attention", "Scaled dot-product attention over heads that are already projected."
)
conv1d = Operator("conv1d", "A convolution along one axis, with a bias and an activation.")
dropout = Operator("dropout", "Zeroes entries at random. The seed alone decides which.")
embedding = Operator("embedding", "Looks up rows of a table: y[..., :] = weight[indices[...], :].")
encoder = Operator("encoder", "Embeddings and a stack of Transformer encoder layers.")
experts = Operator("experts", "Feed-forward blocks for the tokens that a router has sent to them.")
feed_forward = Operator(
    "feed_forward", "A Transformer's feed-forward block, with its residual, norm and dropouts."
)
gated_delta_rule = Operator("gated_delta_rule", "The linear recurrence of Gated DeltaNet.")
gru = Operator("gru", "A gated recurrent unit, of any number of layers and directions.")
layer_norm = Operator("layer_norm", "Layer or RMS normalisation over the last axis.")
linear = Operator("linear", "x times weight', with a bias, an activation, dropout and a residual.")
linear_cross_entropy = Operator(
    "linear_cross_entropy", "An output head with its cross-entropy, which need not hold the logits."
)
lstm = Operator("lstm", "A long short-term memory, of any number of layers and directions.")
multi_head_attention = Operator(
    "multi_head_attention", "Attention with its projections, and any residual, norm and cache."
)
rnn = Operator("rnn", "An Elman recurrent network, of any number of layers and directions.")
selective_scan = Operator("selective_scan", "The linear recurrence of Mamba and of Mamba-2.")
sparse_embedding_backward = Operator(
    "sparse_embedding_backward", "The gradient of an embedding's table, as (row, value) pairs."
)

__all__ = [
    "AddTo",
    "ArgumentError",
    "ClassifierModel",
    "EncoderModel",
    "GeneratorModel",
    "Operator",
    "PackedWeight",
    "RecurrentModel",
    "RecurrentStream",
    "Result",
    "attention",
    "cached_plan_count",
    "clear_cache",
    "conv1d",
    "dropout",
    "embedding",
    "encoder",
    "experts",
    "feed_forward",
    "gated_delta_rule",
    "gru",
    "layer_norm",
    "linear",
    "linear_cross_entropy",
    "load_classifier",
    "load_encoder",
    "load_generator",
    "load_recurrent",
    "lstm",
    "multi_head_attention",
    "pack_weight",
    "rnn",
    "selective_scan",
    "sparse_embedding_backward",
    "split_flat_lstm_weights",
]
