"""Dropout, Linear, FeedForward and Experts."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from seqfuse.torch.dispatch.decompositions._call import Call, Outputs
from seqfuse.torch.dispatch.decompositions._dropout import (
    ADAPTER,
    FEED_FORWARD_OUTPUT,
    HIDDEN,
    LINEAR,
    drop_in_rows,
)
from seqfuse.torch.dispatch.decompositions._layer_norm import BlockNorm
from seqfuse.torch.dispatch.decompositions._values import checked, only, widened

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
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


class Adapters(NamedTuple):
    """What the low-rank adapters of a call share."""

    call: Call
    scale: float
    dropout: float

    def added(self, y: Tensor, x: Tensor, a: Tensor | None, b: Tensor | None, index: int) -> Tensor:
        """``y`` is the product of ``x`` with the weight that ``a`` and ``b`` adapt."""
        if a is None or b is None:
            return y
        dropped = drop_in_rows(self.call, x.to(a.dtype), ADAPTER, self.dropout, head=index)
        low = functional.linear(dropped, a) * self.scale
        return (y + functional.linear(low.to(b.dtype), b)).to(y.dtype)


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
    lora_a: Tensor | None = None,
    lora_b: Tensor | None = None,
    activation: str = "none",
    dropout: float = 0.0,
    lora_scale: float = 1.0,
    lora_dropout: float = 0.0,
    lora_index: int = 0,
) -> Outputs:
    y = _affine_over_ranks(call, x, weight, bias)
    y = Adapters(call, lora_scale, lora_dropout).added(y, x, lora_a, lora_b, lora_index)
    y = ACTIVATIONS[activation](y)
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
    lora_a1: Tensor | None = None,
    lora_b1: Tensor | None = None,
    gate_lora_a: Tensor | None = None,
    gate_lora_b: Tensor | None = None,
    lora_a2: Tensor | None = None,
    lora_b2: Tensor | None = None,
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
    lora_scale: float = 1.0,
    lora_dropout: float = 0.0,
) -> Outputs:
    if stacked_gate:
        gate_weight, weight1 = weight1.chunk(2)
        gate_bias, bias1 = (None, None) if bias1 is None else bias1.chunk(2)
        gate_lora_a = lora_a1
        gate_lora_b, lora_b1 = (None, None) if lora_b1 is None else lora_b1.chunk(2)
    adapters = Adapters(call, lora_scale, lora_dropout)
    block_norm = BlockNorm(
        call, norm, normalize_before, norm_scale, norm_shift, epsilon, zero_centered
    )
    activate, downscales = ACTIVATIONS[activation], mode == "downscale_in_infer"
    hidden_rate = dropout_rate if act_dropout_rate is None else act_dropout_rate

    u = call.ring.share(block_norm.before(x))
    h = adapters.added(affine(u, weight1, bias1), u, lora_a1, lora_b1, 4)
    if gate_weight is None:
        h = activate(h)
    else:
        gate = affine(u, gate_weight, gate_bias)
        h = (
            activate(adapters.added(gate, u, gate_lora_a, gate_lora_b, 4 if stacked_gate else 5))
            * h
        )
    h = drop_in_rows(call, h, HIDDEN, hidden_rate, downscales, shard=call.ring.rank)
    y = adapters.added(_affine_over_ranks(call, h, weight2, bias2), h, lora_a2, lora_b2, 6)
    y = _scaled(drop_in_rows(call, y, FEED_FORWARD_OUTPUT, dropout_rate, downscales), output_scale)
    y = block_norm.within(y, output_norm_scale)
    return {"y": block_norm.after(y, x if add_residual else None)}


def experts(
    call: Call,
    *,
    x: Tensor,
    chosen: Tensor,
    scores: Tensor,
    weight1: Tensor,
    bias1: Tensor | None = None,
    weight2: Tensor,
    bias2: Tensor | None = None,
    num_experts: int,
    activation: str = "silu",
    gated: bool = True,
) -> Outputs:
    """Every expert gets a row for every token, since no shape may depend on the routing."""
    chosen = checked(chosen, (chosen >= 0) & (chosen <= num_experts), "chosen is out of range")
    activate, y = ACTIVATIONS[activation], torch.zeros_like(widened(x))
    stacked = [
        [None] * num_experts if t is None else t.chunk(num_experts)
        for t in (weight1, bias1, weight2, bias2)
    ]
    for index, (first, first_bias, second, second_bias) in enumerate(zip(*stacked, strict=True)):
        is_chosen = chosen == index
        rows = is_chosen.any(-1, keepdim=True)
        h = affine(only(rows, x), first, first_bias)
        h = activate(h.chunk(2, -1)[0]) * h.chunk(2, -1)[1] if gated else activate(h)
        score = only(is_chosen, widened(scores)).sum(-1, keepdim=True)
        y = y + score * only(rows, affine(h, second, second_bias))
    return {"y": y.to(x.dtype)}
