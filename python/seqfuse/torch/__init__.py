"""Drop-in PyTorch modules, and ``accelerate`` to put them into an existing model."""

from seqfuse.torch import functional
from seqfuse.torch._attention import MultiheadAttention
from seqfuse.torch._compare import Comparison, compare
from seqfuse.torch._convert import accelerate, freeze, restore
from seqfuse.torch._decoder_layer import TransformerDecoderLayer
from seqfuse.torch._encoder_layer import TransformerEncoderLayer
from seqfuse.torch._feed_forward import FusedFeedForward
from seqfuse.torch._gru import GRU, GRUCell
from seqfuse.torch._layers import Embedding, LayerNorm, Linear, RMSNorm
from seqfuse.torch._lstm import LSTM, LSTMCell
from seqfuse.torch._param_attr import (
    L1Decay,
    L2Decay,
    ParamAttr,
    optimizer_groups,
    parameters_to_clip,
)
from seqfuse.torch._report import Report, report
from seqfuse.torch._rnn import RNN, RNNCell
from seqfuse.torch._sharding import (
    gather_state_dict,
    join_state_dicts,
    register_ring,
    shard_state_dict,
)
from seqfuse.torch.functional import KeyValueCache

__all__ = [
    "GRU",
    "LSTM",
    "RNN",
    "Comparison",
    "Embedding",
    "FusedFeedForward",
    "GRUCell",
    "KeyValueCache",
    "L1Decay",
    "L2Decay",
    "LSTMCell",
    "LayerNorm",
    "Linear",
    "MultiheadAttention",
    "ParamAttr",
    "RMSNorm",
    "RNNCell",
    "Report",
    "TransformerDecoderLayer",
    "TransformerEncoderLayer",
    "accelerate",
    "compare",
    "freeze",
    "functional",
    "gather_state_dict",
    "join_state_dicts",
    "optimizer_groups",
    "parameters_to_clip",
    "register_ring",
    "report",
    "restore",
    "shard_state_dict",
]
