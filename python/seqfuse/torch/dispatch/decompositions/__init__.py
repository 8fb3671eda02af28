"""Each operator in stock PyTorch, with every option. It serves wherever the kernels cannot.

A decomposition is a function whose keywords are its operator's inputs and options, with the C++
defaults. It takes the shapes and the options to be valid, and checks only the tensors' values. It
needs no value in Python, so it runs under tracers, under torch.func and on the meta device.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from seqfuse.torch.dispatch.decompositions._attention import attention
from seqfuse.torch.dispatch.decompositions._call import Call, Outputs
from seqfuse.torch.dispatch.decompositions._convolution import conv1d
from seqfuse.torch.dispatch.decompositions._dense import dropout, experts, feed_forward, linear
from seqfuse.torch.dispatch.decompositions._embedding import embedding, embedding_renorm
from seqfuse.torch.dispatch.decompositions._encoder import encoder
from seqfuse.torch.dispatch.decompositions._gru import gru
from seqfuse.torch.dispatch.decompositions._layer_norm import layer_norm
from seqfuse.torch.dispatch.decompositions._loss import linear_cross_entropy
from seqfuse.torch.dispatch.decompositions._lstm import lstm
from seqfuse.torch.dispatch.decompositions._multi_head_attention import multi_head_attention
from seqfuse.torch.dispatch.decompositions._rnn import rnn
from seqfuse.torch.dispatch.decompositions._scan import gated_delta_rule, selective_scan

DECOMPOSITIONS: dict[str, Callable[..., Outputs]] = {
    "attention": attention,
    "conv1d": conv1d,
    "dropout": dropout,
    "embedding": embedding,
    "embedding_renorm": embedding_renorm,
    "encoder": encoder,
    "experts": experts,
    "feed_forward": feed_forward,
    "gated_delta_rule": gated_delta_rule,
    "gru": gru,
    "layer_norm": layer_norm,
    "linear": linear,
    "linear_cross_entropy": linear_cross_entropy,
    "lstm": lstm,
    "multi_head_attention": multi_head_attention,
    "rnn": rnn,
    "selective_scan": selective_scan,
}


def decompose(
    name: str,
    tensors: dict[str, Tensor],
    options: dict[str, Any],
    wanted: tuple[str, ...],
    *,
    elementary: bool = False,
) -> list[Tensor]:
    """The wanted outputs, in the kernels' shapes and dtypes. Like the kernels, it ignores autocast.

    With a seed, dropout has the kernels' masks. Without one, it is PyTorch's own.
    ``elementary`` avoids PyTorch's fused functions, some of which lack second derivatives, forward
    derivatives or batching rules.
    """
    arguments = {option: value for option, value in options.items() if value is not None}
    arguments.pop("allow_bfloat16", None)  # It allows, and does not ask.
    for entry, tensor in tensors.items():
        slot, _, index = entry.partition("[")
        if index:
            arguments.setdefault(slot, {})[int(index[:-1])] = tensor
        else:
            arguments[slot] = tensor
    device = next(iter(tensors.values())).device
    call = Call.taken_from(arguments, wanted, elementary, device)

    if torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type):
        with torch.autocast(device.type, enabled=False):
            outputs = DECOMPOSITIONS[name](call, **arguments)
    else:
        outputs = DECOMPOSITIONS[name](call, **arguments)
    return [outputs[output] for output in wanted]
