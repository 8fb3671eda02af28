"""A stack of fused layers that spends less on padding, and on a position bias."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from seqfuse.torch._internals import is_tracing
from seqfuse.torch.convert.hugging_face._families import Family
from seqfuse.torch.convert.hugging_face._layer import (
    SHORTCUT,
    ShortcutError,
    is_known_mask,
    plain_parts,
)
from seqfuse.torch.convert.hugging_face._padding import (
    RealTokens,
    is_asked_to_skip,
    is_worth_packing_keys,
    may_skip,
)
from seqfuse.torch.dispatch._operators import Options, Tensors
from seqfuse.torch.dispatch._routing import why_left_to_stock
from seqfuse.torch.modules._blocks import CODE

Shortcut = Callable[[Any, Tensor], tuple[Tensors, Options]]


def forward(
    stack: Any,
    family: Family,
    /,
    hidden_states: Tensor,
    attention_mask: Any = None,
    *arguments: Any,
    **keywords: Any,
) -> Any:
    """The stock loop, with the layers told what the mask comes to."""
    stock, x, mask = type(stack).forward, hidden_states, attention_mask
    shortcut = None
    if _may_shorten(stack, x) and all(argument is None for argument in arguments):
        shortcut, packed = _shortcut(stack, family, x, mask, keywords)
    if shortcut is not None:
        loop = _without_position_bias(stack) if _has_position_bias(family) else stack
        rows = packed.among(x) if packed else x
        with suppress(ShortcutError):
            result = stock(loop, rows, None, *arguments, **keywords, **{SHORTCUT: shortcut})
            return packed.padded_in(result) if packed else result
    return stock(stack, x, mask, *arguments, **keywords)


def _without_position_bias(stack: Any) -> Any:
    """Stock would make one for each sample."""
    twin = object.__new__(type(stack))
    vars(twin).update(vars(stack), compute_position_bias=lambda _: None)
    return twin


def _has_position_bias(family: Family) -> bool:
    return bool(family.text_encoder and family.text_encoder.relative_bias)


def _may_shorten(stack: Any, x: Tensor) -> bool:
    if (
        is_tracing()
        or why_left_to_stock(x, "multi_head_attention")
        or x.dim() != 3
        or not x.numel()
    ):
        return False
    # On a GPU, counting the tokens would wait for the device.
    if not (x.is_cpu or is_asked_to_skip(stack)):
        return False
    return type(stack) in CODE and not CODE[type(stack)].why_changed(stack)


def _shortcut(
    stack: Any, family: Family, x: Tensor, mask: Any, keywords: dict[str, Any]
) -> tuple[Shortcut | None, RealTokens | None]:
    """What gives each layer's attention its tensors, and the real tokens if only those are run."""
    has_bias = _has_position_bias(family)
    real = None if mask is None else _keys_seen(mask, x)
    if real is None and not (has_bias and mask is None):
        return None, None
    skips = real is not None and may_skip(stack, real, is_asked_to_skip(stack), has_bias)
    # Under a finite additive mask, a sample that is all padding attends to all of it.
    if real is not None and not (
        skips or ((has_bias or is_worth_packing_keys(real)) and real.any(1).all())
    ):
        return None, None
    layers = plain_parts(stack.layer, family, keywords)
    if not (layers and all(is_known_mask(mask, parts) for parts in layers)):
        return None, None

    tensors: Tensors = {"position_bias": stack.compute_position_bias(x[:1])[0]} if has_bias else {}
    if real is None:
        return lambda *_: (tensors, {}), None
    if has_bias and not skips:
        return lambda *_: (tensors | {"hide_keys": ~real}, {}), None
    tokens = RealTokens.of(real)
    if skips:
        return lambda *_: (tensors | {"query_offsets": tokens.offsets}, {}), tokens
    # No query sees the padding, so it needs no keys or values.
    return lambda _, x: ({"key": tokens.among(x), "key_offsets": tokens.offsets}, {}), None


def _keys_seen(mask: Any, x: Tensor) -> Tensor | None:
    """[batch, tokens], if the mask does nothing but hide some keys from all queries."""
    if not isinstance(mask, Tensor) or mask.dim() != 4 or mask.numel() == 0 or mask.requires_grad:
        return None
    if mask.shape[0] not in (1, x.shape[0]) or mask.shape[3] != x.shape[1]:
        return None
    row = mask[:, :1, :1]
    if mask.is_floating_point():
        seen = row == 0
        only_hides = bool((seen | (row <= torch.finfo(mask.dtype).min)).all())
    else:
        seen, only_hides = row, mask.dtype == torch.bool
    if only_hides and torch.equal(mask, row.expand_as(mask)):
        return seen[:, 0, 0].expand(x.shape[:2])
    return None
