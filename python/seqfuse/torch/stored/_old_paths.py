"""The Python modules that pickles of formats 1 and 2 name, which have since moved."""

import sys
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

# Where each one is now, and the names in it that a pickle may hold.
_MOVED = {
    "_attachment": ("guard._attachment", "new_converted"),
    "_attention": ("modules._attention", "MultiheadAttention"),
    "_compare": ("convert._compare", "Comparison"),
    "_decoder_layer": ("modules._decoder_layer", "TransformerDecoderLayer"),
    "_encoder_layer": ("modules._encoder_layer", "TransformerEncoderLayer"),
    "_feed_forward": ("modules._feed_forward", "FusedFeedForward", "ParamAttr"),
    "_gru": ("modules._gru", "GRU", "GRUCell"),
    "_hugging_face": ("convert.hugging_face",),
    "_hugging_face._classes": ("stored._format1_transformers", "_new"),
    "_hugging_face._families": ("convert.hugging_face._families", "Family", "Layout"),
    "_layers": ("modules._layers", "Embedding", "LayerNorm", "Linear", "RMSNorm"),
    "_lstm": ("modules._lstm", "LSTM", "LSTMCell"),
    "_param_attr": ("modules._param_attr", "L1Decay", "L2Decay", "ParamAttr"),
    "_report": ("convert._report", "Entry", "Report"),
    "_rnn": ("modules._rnn", "RNN", "RNNCell"),
}


def _moved(place: str, names: list[str], name: str) -> Any:
    """Only on demand, since some need transformers."""
    if name not in names:
        raise AttributeError(name)
    return getattr(import_module(f"seqfuse.torch.{place}"), name)


def register_old_paths() -> None:
    for old, (place, *names) in _MOVED.items():
        module = sys.modules[f"seqfuse.torch.{old}"] = ModuleType(f"seqfuse.torch.{old}")
        vars(module)["__getattr__"] = partial(_moved, place, names)
