"""What each kind of stock module is given when it is converted, and which weights it can pack."""

import inspect
import sys
from collections.abc import Callable, Iterator
from functools import cache, partial
from importlib import import_module
from typing import Any, NamedTuple

from torch import nn

from seqfuse.torch._bytecode import may_call
from seqfuse.torch._internals import (
    ATTENTION_BLOCK,
    CROSS_ATTENTION_BLOCK,
    FEED_FORWARD_BLOCK,
    parameters_of,
)
from seqfuse.torch.convert import _rms_norms
from seqfuse.torch.convert._forward import forward_through
from seqfuse.torch.convert._interception import intercepting
from seqfuse.torch.frozen._weight import ROWS, STACKED, TRANSPOSE, FrozenWeight
from seqfuse.torch.guard._attachment import Method, Role, on_owner, role_of
from seqfuse.torch.guard._known_code import KnownCode, stock_code
from seqfuse.torch.modules import _convolution, _products
from seqfuse.torch.modules._attention import MultiheadAttention
from seqfuse.torch.modules._blocks import CODE
from seqfuse.torch.modules._decoder_layer import TransformerDecoderLayer
from seqfuse.torch.modules._encoder_layer import TransformerEncoderLayer
from seqfuse.torch.modules._feed_forward import FusedFeedForward
from seqfuse.torch.modules._gru import GRU, GRUCell
from seqfuse.torch.modules._layers import Embedding, LayerNorm, Linear, RMSNorm, dropout_forward
from seqfuse.torch.modules._lstm import LSTM, LSTMCell
from seqfuse.torch.modules._recurrent import matrix_names
from seqfuse.torch.modules._rnn import RNN, RNNCell


class Layer(NamedTuple):
    """A torch.nn class, and ours that computes the same."""

    code: KnownCode
    ours: Any
    operator: str


_BLOCKS = (ATTENTION_BLOCK, FEED_FORWARD_BLOCK)
LAYERS = (
    Layer(CODE[nn.Embedding], Embedding, "embedding"),
    Layer(CODE[nn.LayerNorm], LayerNorm, "layer_norm"),
    Layer(CODE[nn.Linear], Linear, "linear"),
    Layer(CODE[nn.RMSNorm], RMSNorm, "layer_norm"),
    Layer(stock_code(nn.LSTM, methods=["permute_hidden"]), LSTM, "lstm"),
    Layer(stock_code(nn.LSTMCell), LSTMCell, "lstm"),
    Layer(stock_code(nn.GRU, methods=["permute_hidden"]), GRU, "gru"),
    Layer(stock_code(nn.GRUCell), GRUCell, "gru"),
    Layer(stock_code(nn.RNN, methods=["permute_hidden"]), RNN, "rnn"),
    Layer(stock_code(nn.RNNCell), RNNCell, "rnn"),
    Layer(CODE[nn.MultiheadAttention], MultiheadAttention, "multi_head_attention"),
    Layer(
        stock_code(nn.TransformerEncoderLayer, methods=_BLOCKS),
        TransformerEncoderLayer,
        "multi_head_attention",
    ),
    Layer(
        stock_code(nn.TransformerDecoderLayer, methods=[*_BLOCKS, CROSS_ATTENTION_BLOCK]),
        TransformerDecoderLayer,
        "multi_head_attention",
    ),
)


def hugging_face() -> Any:
    """Our support for transformers, or None while no model can be one of theirs."""
    if "transformers.modeling_utils" not in sys.modules:
        return None
    return import_module("seqfuse.torch.convert.hugging_face")


def module_of(model: Any) -> nn.Module:
    """The model itself, or the one in a transformers pipeline."""
    pipeline = getattr(sys.modules.get("transformers.pipelines.base"), "Pipeline", ())
    module = model.model if isinstance(model, pipeline) else model
    if not isinstance(module, nn.Module):
        kind = type(module).__name__
        raise TypeError(f"model must be a torch.nn.Module or a transformers pipeline, got {kind}")
    return module


def layer_of(kind: type) -> Layer | None:
    return next((layer for layer in LAYERS if issubclass(kind, layer.code.kind)), None)


def overrides(kind: type, code: KnownCode) -> bool:
    names = (*code.methods, "__getattr__", "__getattribute__")
    return any(getattr(kind, name) is not getattr(code.kind, name) for name in names)


def _multiplies_itself(kind: type) -> bool:
    """A subclass of nn.Linear whose forward never comes to the stock function."""
    return (
        issubclass(kind, nn.Linear)
        and overrides(kind, CODE[nn.Linear])
        and not may_call(kind.forward, "linear", kind)
    )


def _calls_attention(module: nn.Module) -> bool:
    """This only chooses where to intercept, which costs time. A wrong answer changes no result."""
    kind = type(module)
    held = [value for name, value in vars(module).items() if name != "forward" and callable(value)]
    starts = (inspect.getattr_static(kind, "forward"), *held)
    return any(may_call(start, "scaled_dot_product_attention", kind) for start in starts)


def role_for(module: nn.Module) -> Role:
    kind: type = type(module)
    if layer := layer_of(kind):
        return (
            Role.NONE if isinstance(module, layer.ours) or _multiplies_itself(kind) else Role.LAYER
        )
    if kind is nn.Dropout:
        return Role.DROPOUT
    if code := _products.conv1d_code(kind):
        return Role.NONE if overrides(kind, code) else Role.CONV1D
    if (code := _products.convolution_code(kind)) and not overrides(kind, code):
        cuts_patches = _products.cuts_patches(module)
        if code.kind is nn.Conv1d and not (cuts_patches and _products.has_wide_patches(module)):
            return Role.CONVOLUTION
        return Role.PATCHES if cuts_patches else Role.NONE
    if (theirs := hugging_face()) and (role := theirs.role_for(module)) is not Role.NONE:
        return role
    if not _calls_attention(module):
        return Role.RMS_NORM if _rms_norms.is_rms_norm(module) else Role.NONE
    # Under interception a stock stack would keep its padding, and give other values there.
    has_stack = any(isinstance(inner, nn.TransformerEncoder) for inner in module.modules())
    return Role.NONE if has_stack else Role.ATTENTION


def _layer_methods(kind: type) -> dict[str, Method]:
    layer = layer_of(kind)
    assert layer is not None
    if not overrides(kind, layer.code):
        methods = {"forward": forward_through(layer.ours.forward, layer.code)}
        if layer.ours is MultiheadAttention and not hasattr(kind, "new_cache"):
            methods["new_cache"] = on_owner(MultiheadAttention.new_cache)
        return methods
    return {"forward": intercepting(kind, layer.operator)}


def _product_methods(forward: Method, code: KnownCode | None) -> dict[str, Method]:
    return {"forward": forward_through(forward, code)} if code else {}


def _hugging_face_methods(role: Role, kind: type) -> dict[str, Method]:
    return import_module("seqfuse.torch.convert.hugging_face").methods_for(role, kind)


_METHODS: dict[Role, Callable[[Any], dict[str, Method]]] = {
    Role.NONE: lambda _: {},
    Role.LAYER: _layer_methods,
    Role.DROPOUT: lambda _: {"forward": forward_through(dropout_forward, CODE[nn.Dropout])},
    Role.CONV1D: lambda kind: _product_methods(
        _products.conv1d_forward, _products.conv1d_code(kind)
    ),
    Role.PATCHES: lambda kind: _product_methods(
        _products.patches_forward, _products.convolution_code(kind)
    ),
    Role.CONVOLUTION: lambda kind: _product_methods(
        _convolution.forward, _products.convolution_code(kind)
    ),
    Role.RMS_NORM: lambda kind: {"forward": forward_through(_rms_norms.forward, like=kind.forward)},
    Role.ATTENTION: lambda kind: {"forward": intercepting(kind, "attention")},
    **{
        role: partial(_hugging_face_methods, role)
        for role in (
            Role.TRANSFORMERS_ATTENTION,
            Role.TRANSFORMERS_LAYER,
            Role.TRANSFORMERS_STACK,
            Role.TRANSFORMERS_MODEL,
            Role.TRANSFORMERS_GENERATOR,
            Role.TRANSFORMERS_HEAD,
            Role.TRANSFORMERS_MIXER,
            Role.TRANSFORMERS_EXPERTS,
            Role.POOLING,
        )
    },
}
METHODS_BY_ROLE = {role: cache(methods) for role, methods in _METHODS.items()}


def packable_weights(module: nn.Module, rounds: bool = False) -> Iterator[tuple[Any, int]]:
    """Those that the module hands to an operator's products, and how each folds into a matrix.

    A narrow layer is quicker with stock, so it counts only if it is to be rounded, or was.
    """
    own = parameters_of(module)
    if isinstance(module, nn.RNNBase | nn.RNNCellBase) and layer_of(type(module)):
        yield from ((own.get(name), ROWS) for name in matrix_names(module))
    elif isinstance(module, nn.MultiheadAttention):
        yield from ((own.get(f"{part}_proj_weight"), ROWS) for part in ("in", "q", "k", "v"))
    elif isinstance(module, FusedFeedForward):
        yield from (
            (own.get(f"{part}_weight"), TRANSPOSE) for part in ("linear1", "gate", "linear2")
        )
    elif isinstance(module, nn.Linear):
        is_wanted = rounds or type(own.get("weight")) is FrozenWeight
        if (is_wanted or not _products.is_narrow(module)) and not _multiplies_itself(type(module)):
            yield own.get("weight"), ROWS
    elif _products.conv1d_code(type(module)):
        yield own.get("weight"), TRANSPOSE
    elif (role_of(module) is Role.PATCHES and _products.has_wide_patches(module)) or (
        role_of(module) is Role.CONVOLUTION and _convolution.is_packed(module)
    ):
        yield own.get("weight"), ROWS
    elif role_of(module) is Role.TRANSFORMERS_EXPERTS:
        yield from ((own.get(name), STACKED) for name in hugging_face().stacked_weights(module))
