"""Drop-in PyTorch modules, and ``accelerate`` to put them into an existing model."""

from seqfuse.torch import functional
from seqfuse.torch.convert._compare import Comparison, compare
from seqfuse.torch.convert._in_place import accelerate, freeze, restore
from seqfuse.torch.convert._interception import ON_FROZEN_WEIGHTS
from seqfuse.torch.convert._report import Report, report
from seqfuse.torch.convert._roles import METHODS_BY_ROLE
from seqfuse.torch.dispatch._rings import register_ring
from seqfuse.torch.frozen._weight import REPLACEMENTS
from seqfuse.torch.functional import KeyValueCache
from seqfuse.torch.guard._attachment import ROLES
from seqfuse.torch.modules._attention import MultiheadAttention
from seqfuse.torch.modules._decoder_layer import TransformerDecoderLayer
from seqfuse.torch.modules._encoder_layer import TransformerEncoderLayer
from seqfuse.torch.modules._feed_forward import FusedFeedForward
from seqfuse.torch.modules._gru import GRU, GRUCell
from seqfuse.torch.modules._layers import Embedding, LayerNorm, Linear, RMSNorm
from seqfuse.torch.modules._lstm import LSTM, LSTMCell
from seqfuse.torch.modules._param_attr import (
    L1Decay,
    L2Decay,
    ParamAttr,
    optimizer_groups,
    parameters_to_clip,
)
from seqfuse.torch.modules._rnn import RNN, RNNCell
from seqfuse.torch.modules._sharding import gather_state_dict, join_state_dicts, shard_state_dict
from seqfuse.torch.stored._old_paths import register_old_paths

# PyTorch and pickle call into the lower folders, which need these from the upper ones.
REPLACEMENTS.update(ON_FROZEN_WEIGHTS)
ROLES.update(METHODS_BY_ROLE)
register_old_paths()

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
