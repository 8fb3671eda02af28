"""A stack of fused layers that spends less on padding."""

from typing import Any

import torch
from torch import Tensor

from seqfuse.torch._attachment import attachment_of
from seqfuse.torch._blocks import CODE
from seqfuse.torch._hugging_face._families import Family
from seqfuse.torch._hugging_face._layer import RealTokens, is_known_mask, plain_parts
from seqfuse.torch._internals import is_tracing
from seqfuse.torch._routing import why_no_kernel

# Estimates of the padding, in tokens and as a share, that repays gathering the real tokens.
_LEAST_PADDING = 64
_LEAST_SHARE = 1 / 8


def forward(
    stack: Any,
    family: Family,
    hidden_states: Tensor,
    attention_mask: Any = None,
    *arguments: Any,
    **keywords: Any,
) -> Any:
    """Projects keys and values for the real tokens alone, since no query sees the others.

    If it skips padding, the whole of each layer runs on those, and the output is zero elsewhere.
    """
    attachment, stock = attachment_of(stack), type(stack).forward
    skips = attachment is not None and attachment.skips_padding
    real = None
    if _may_pack(stack, hidden_states, attention_mask, skips):
        layers = plain_parts(stack, family, arguments, keywords)
        if layers and all(is_known_mask(attention_mask, parts) for parts in layers):
            real = _real_tokens(attention_mask, hidden_states, skips)
    if real is None or not skips:
        keywords |= {"seqfuse_keys": real} if real else {}
        return stock(stack, hidden_states, attention_mask, *arguments, **keywords)
    keywords["seqfuse_offsets"] = real.offsets
    result = stock(stack, real.among(hidden_states), None, *arguments, **keywords)
    rows, batch = result.last_hidden_state[0], hidden_states.shape[:2]
    padded = rows.new_zeros(batch.numel(), rows.shape[1]).index_copy_(0, real.places, rows)
    result.last_hidden_state = padded.unflatten(0, batch)
    return result


def _may_pack(stack: Any, x: Tensor, mask: Any, skips: bool) -> bool:
    if mask is None or is_tracing() or why_no_kernel(x, "multi_head_attention") or x.dim() != 3:
        return False
    # On a GPU, counting the tokens would wait for the device.
    if not (skips or (x.is_cpu and x.shape[:2].numel() > _LEAST_PADDING)):
        return False
    return type(stack) in CODE and not CODE[type(stack)].why_changed(stack)


def _real_tokens(mask: Tensor, x: Tensor, skips: bool) -> RealTokens | None:
    """None if the mask is more than padding, or the padding is not worth removing."""
    real = _keys_seen(mask, x)
    return (
        RealTokens.of(real)
        if real is not None and (skips or _is_worth_packing_keys(real))
        else None
    )


def _keys_seen(mask: Tensor, x: Tensor) -> Tensor | None:
    """[batch, tokens], if the mask does nothing but hide some keys from all queries."""
    if mask.numel() == 0 or mask.requires_grad:
        return None
    row = mask[:, :1, :1]
    seen = row if mask.dtype == torch.bool else row == 0
    only_hides = mask.dtype == torch.bool or bool(
        (seen | (row <= torch.finfo(mask.dtype).min)).all()
    )
    if only_hides and torch.equal(mask, row.expand_as(mask)):
        return seen[:, 0, 0].expand(x.shape[:2])
    return None


def _is_worth_packing_keys(real: Tensor) -> bool:
    lengths = real.sum(1).tolist()
    padding = real.numel() - sum(lengths)
    # Under a finite additive mask, a sample that is all padding attends to all of it.
    return all(lengths) and padding >= max(_LEAST_PADDING, _LEAST_SHARE * real.numel())
