"""The two operators of stock's fast path, for stock code that hands them a frozen weight."""

from typing import Any

from torch import Tensor

from seqfuse.torch import functional
from seqfuse.torch._internals import CAN_UNNEST, unnest
from seqfuse.torch.dispatch._routing import lacks_kernel
from seqfuse.torch.modules._attention import Heads, is_packed, weights_asked
from seqfuse.torch.modules._fast_path import hidden_by

_PARAMETERS = ("qkv_weight", "qkv_bias", "output_weight", "output_bias")
_OF_PADDING = 1  # The other type of mask is [batch, heads, queries, keys].


def _attend(
    x: Tensor,
    given: tuple[Any, ...],
    mask: Any,
    mask_type: int | None,
    return_weights: str | None = None,
    **arguments: Any,
) -> tuple[Tensor, Tensor | None]:
    width, heads, *parameters = given
    padding = hidden_by(mask) if mask_type == _OF_PADDING else None
    pairs = hidden_by(mask.flatten(0, 1)) if mask is not None and padding is None else None
    options = {"d_model": width, "n_heads": heads, "dropout": 0.0, "training": False}
    attention = Heads(dict(zip(_PARAMETERS, parameters, strict=True)), options, True)
    return attention.attend(x, x, x, padding, pairs, False, return_weights, **arguments)


def fast_attention(x: Tensor, key: Tensor, value: Tensor, *rest: Any, **keywords: Any) -> Any:
    if keywords or len(rest) != 10 or not x is key is value:
        return NotImplemented
    if lacks_kernel(x, "multi_head_attention"):
        return NotImplemented
    mask, need_weights, average, mask_type = rest[6:]
    return _attend(x, rest[:6], mask, mask_type, weights_asked(need_weights, average))


def fast_encoder_layer(x: Tensor, *rest: Any, **keywords: Any) -> Any:
    if keywords or len(rest) != 19:
        return NotImplemented
    offsets = nest = None
    if is_packed(x) and CAN_UNNEST:
        x, offsets, nest = unnest(x)
    if lacks_kernel(x, "multi_head_attention"):
        return NotImplemented
    is_gelu, norm_first, epsilon, scale1, shift1, scale2, shift2 = rest[6:13]
    weight1, bias1, weight2, bias2, mask, mask_type = rest[13:]
    norm = {"norm": "layer", "epsilon": epsilon, "normalize_before": norm_first}
    first = norm | {"norm_scale": scale1, "norm_shift": shift1, "query_offsets": offsets}
    x, _ = _attend(x, rest[:6], mask, mask_type, None, add_residual=True, **first)
    second = norm | {"norm_scale": scale2, "norm_shift": shift2, "bias1": bias1, "bias2": bias2}
    activation = "gelu" if is_gelu else "relu"
    x = functional.feed_forward(
        x, weight1, weight2, activation=activation, training=False, **second
    )
    return nest(x) if nest else x
