"""Running somebody else's code, with our operators in the place of the stock functions it calls.

Their code decides what is computed, so this is right for any subclass and any model.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn import functional as stock

from seqfuse.torch import functional
from seqfuse.torch._internals import (
    FAST_ATTENTION,
    FAST_ENCODER_LAYER,
    autograd_region,
    is_tracing,
    with_mode,
)
from seqfuse.torch._thresholds import FEW_QUERIES
from seqfuse.torch.convert._fast_path_operators import fast_attention, fast_encoder_layer
from seqfuse.torch.convert._forward import OurMode, forward_through
from seqfuse.torch.dispatch._operators import GRU, LSTM, RNN
from seqfuse.torch.dispatch._routing import ORDINARY_TENSORS, is_slow_float64, why_left_to_stock
from seqfuse.torch.frozen._weight import FLOATS, FrozenWeight, values_of
from seqfuse.torch.modules._attention import attention_like_stock
from seqfuse.torch.modules._fast_path import may_be_taken
from seqfuse.torch.modules._products import addmm_like_stock, linear_like_stock
from seqfuse.torch.modules._recurrent import cell_like_stock, layers_like_stock


def _replacing(
    function: Callable[..., Any], operator: str, by_keyword: bool = True
) -> Callable[..., Any]:
    def replacement(*arguments: Any, **keywords: Any) -> Any:
        if (
            not arguments
            or (keywords and not by_keyword)
            or why_left_to_stock(arguments[0], operator)
        ):
            return NotImplemented
        for value in (*arguments, *keywords.values()):
            if isinstance(value, Tensor) and type(value) not in ORDINARY_TENSORS:
                return NotImplemented
        return function(*arguments, **keywords)

    return replacement


def _embedding(input: Tensor, weight: Tensor, *arguments: Any, **keywords: Any) -> Any:
    is_known = weight.dtype in FLOATS and not is_slow_float64(weight)
    return (
        functional.embedding(input, weight, *arguments, **keywords) if is_known else NotImplemented
    )


_RECURRENT = {
    function: _replacing(partial(like_stock, operator, options), operator.name, by_keyword=False)
    for layers, cell, operator, options in (
        (torch.lstm, torch.lstm_cell, LSTM, {}),
        (torch.gru, torch.gru_cell, GRU, {}),
        (torch.rnn_tanh, torch.rnn_tanh_cell, RNN, {}),
        (torch.rnn_relu, torch.rnn_relu_cell, RNN, {"nonlinearity": "relu"}),
    )
    for function, like_stock in ((layers, layers_like_stock), (cell, cell_like_stock))
}
_INTERCEPTED: dict[Any, Callable[..., Any]] = {
    stock.embedding: _replacing(_embedding, "embedding"),
    stock.layer_norm: _replacing(functional.layer_norm, "layer_norm"),
    stock.linear: linear_like_stock,
    stock.rms_norm: _replacing(functional.rms_norm, "layer_norm"),
    stock.multi_head_attention_forward: _replacing(attention_like_stock, "multi_head_attention"),
    stock.scaled_dot_product_attention: _replacing(
        functional.scaled_dot_product_attention, "attention"
    ),
    **_RECURRENT,
}


def _unrounded(function: Callable[..., Any]) -> Callable[..., Any]:
    """For a call that is not the layer's own, and so is to have the weights' original values."""

    def replacement(*arguments: Any, **keywords: Any) -> Any:
        if not _has_rounded((*arguments, *keywords.values())):
            return function(*arguments, **keywords)
        if is_tracing():  # A graph would find the rounded form behind the values.
            return NotImplemented
        return function(*_originals(arguments), **{n: _originals(v) for n, v in keywords.items()})

    return replacement


def _has_rounded(value: Any) -> bool:
    if type(value) in (list, tuple):
        return any(_has_rounded(item) for item in value)
    return type(value) is FrozenWeight and value.rounding is not None


def _originals(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_originals, value))
    return values_of(value) if _has_rounded(value) else value


_PRODUCTS = (stock.linear, stock.multi_head_attention_forward, *_RECURRENT)
_OUTSIDE_LAYERS = _INTERCEPTED | {f: _unrounded(_INTERCEPTED[f]) for f in _PRODUCTS}
# A frozen weight brings its products here from anywhere, and so stays packed.
ON_FROZEN_WEIGHTS: dict[Any, Callable[..., Any]] = (
    {function: _OUTSIDE_LAYERS[function] for function in (stock.embedding, *_PRODUCTS)}
    | {torch.addmm: _unrounded(_replacing(addmm_like_stock, "linear", by_keyword=False))}
    | {FAST_ATTENTION: fast_attention, FAST_ENCODER_LAYER: fast_encoder_layer}
)


class Interception(OurMode):
    """It passes over what the code checkpoints itself, as that is recomputed with no mode on."""

    def __init__(self, in_layer: bool = False) -> None:
        self.region = None if is_dynamo_compiling() else autograd_region()
        self.in_layer = in_layer

    def __torch_function__(
        self, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        keywords = keywords or {}
        if function in _INTERCEPTED and (self.region is None or self.region == autograd_region()):
            ours = _INTERCEPTED if self.in_layer else _OUTSIDE_LAYERS
            result = ours[function](*arguments, **keywords)
            if result is not NotImplemented:
                return result
        return function(*arguments, **keywords)


def _is_decoding_step(data: Any) -> bool:
    if type(data) is not Tensor or is_tracing() or data.dim() != 3 or data.is_nested:
        return False
    samples, tokens, _ = data.shape
    return tokens == 1 and samples <= FEW_QUERIES


def intercepting(kind: Any, operator: str) -> Callable[..., Any]:
    """A forward that runs the class's own, wherever ``operator`` has a kernel for its input."""
    is_layer = operator != "attention"

    def forward(self: nn.Module, *arguments: Any, **keywords: Any) -> Any:
        data: Any = arguments[0] if arguments else next(iter(keywords.values()), None)
        if isinstance(data, tuple) and data:  # A PackedSequence, say.
            data = data[0]
        is_elsewhere = hasattr(data, "device") and why_left_to_stock(data, operator)
        # Any mode turns stock's fast path off, and would so change its results.
        if is_elsewhere or (may_be_taken(self, arguments) if is_layer else _is_decoding_step(data)):
            return type(self).forward(self, *arguments, **keywords)
        return with_mode(Interception(is_layer), type(self).forward, self, *arguments, **keywords)

    return forward_through(forward, like=kind.forward)
