"""Dropout, Linear and FeedForward."""

from collections.abc import Callable

from torch import Tensor
from torch.nn import functional

from seqfuse.torch.dispatch.decompositions._call import Call, Outputs
from seqfuse.torch.dispatch.decompositions._dropout import (
    FEED_FORWARD_OUTPUT,
    HIDDEN,
    LINEAR,
    drop_in_rows,
)
from seqfuse.torch.dispatch.decompositions._layer_norm import BlockNorm

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "none": lambda x: x,
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "silu": functional.silu,
    "quick_gelu": lambda x: x * (1.702 * x).sigmoid(),
    "sigmoid": Tensor.sigmoid,
    "tanh": Tensor.tanh,
}


def affine(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return functional.linear(x, weight, bias if bias is None else bias.to(x.dtype))


def _scaled(y: Tensor, scale: Tensor | None) -> Tensor:
    return y if scale is None else (y * scale).to(y.dtype)


def _affine_over_ranks(call: Call, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Each rank has its block of the inner axis."""
    if not call.ring.sharded:
        return affine(x, weight, bias)
    product = call.ring.sum(affine(x, weight, None))
    return product if bias is None else (product + bias).to(x.dtype)


def dropout(call: Call, *, x: Tensor, dropout: float = 0.0) -> Outputs:
    y = drop_in_rows(call, x, LINEAR, dropout)
    return {"y": x.clone() if y is x else y}


def linear(
    call: Call,
    *,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    output_scale: Tensor | None = None,
    activation: str = "none",
    dropout: float = 0.0,
) -> Outputs:
    y = _ACTIVATIONS[activation](_affine_over_ranks(call, x, weight, bias))
    y = _scaled(drop_in_rows(call, y, LINEAR, dropout), output_scale)
    return {"y": y if residual is None else residual + y}


def feed_forward(
    call: Call,
    *,
    x: Tensor,
    weight1: Tensor,
    bias1: Tensor | None = None,
    gate_weight: Tensor | None = None,
    gate_bias: Tensor | None = None,
    weight2: Tensor,
    bias2: Tensor | None = None,
    norm_scale: Tensor | None = None,
    norm_shift: Tensor | None = None,
    output_scale: Tensor | None = None,
    output_norm_scale: Tensor | None = None,
    activation: str = "relu",
    dropout_rate: float = 0.1,
    act_dropout_rate: float | None = None,
    mode: str = "upscale_in_train",
    norm: str = "layer",
    epsilon: float = 1e-5,
    normalize_before: bool = False,
    add_residual: bool = True,
    stacked_gate: bool = False,
    zero_centered: bool = False,
) -> Outputs:
    if stacked_gate:
        gate_weight, weight1 = weight1.chunk(2)
        gate_bias, bias1 = (None, None) if bias1 is None else bias1.chunk(2)
    block_norm = BlockNorm(
        call, norm, normalize_before, norm_scale, norm_shift, epsilon, zero_centered
    )
    activate, downscales = _ACTIVATIONS[activation], mode == "downscale_in_infer"
    hidden_rate = dropout_rate if act_dropout_rate is None else act_dropout_rate

    u = call.ring.share(block_norm.before(x))
    h = affine(u, weight1, bias1)
    h = activate(h) if gate_weight is None else activate(affine(u, gate_weight, gate_bias)) * h
    h = drop_in_rows(call, h, HIDDEN, hidden_rate, downscales, shard=call.ring.rank)
    y = _affine_over_ranks(call, h, weight2, bias2)
    y = _scaled(drop_in_rows(call, y, FEED_FORWARD_OUTPUT, dropout_rate, downscales), output_scale)
    y = block_norm.within(y, output_norm_scale)
    return {"y": block_norm.after(y, x if add_residual else None)}
