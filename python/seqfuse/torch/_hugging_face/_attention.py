"""Our attention core for any model, through transformers' AttentionInterface."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from seqfuse.torch import functional

# A name for each implementation that we stand in for, since their masks and results differ.
_OURS = {"sdpa": "seqfuse_sdpa", "eager": "seqfuse_eager"}
_STOCK = {ours: stock for stock, ours in _OURS.items()}
# Some models' attention takes these, and computes something other than a plain softmax.
_FOREIGN_ARGUMENTS = ("position_bias", "softcap", "s_aux", "head_mask")
_FOREIGN_SETTINGS = ("softcap", "sink")


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    is_causal: bool,
    return_weights: str | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    **keywords: Any,
) -> tuple[Tensor, Tensor | None]:
    if (not query.is_cpu and not return_weights) or any(
        keywords.get(name) is not None for name in _FOREIGN_ARGUMENTS
    ):
        return sdpa_attention_forward(
            module,
            query,
            key,
            value,
            attention_mask,
            dropout=dropout,
            scaling=scaling,
            is_causal=is_causal,
            **keywords,
        )
    mask = attention_mask if attention_mask is None else attention_mask[..., : key.shape[2]]
    if not query.is_cpu:
        return _eager_on_any_device(query, key, value, mask, dropout, scaling)
    result = functional.scaled_dot_product_attention(
        query,
        key,
        value,
        mask,
        dropout,
        is_causal,
        scaling,
        enable_gqa=True,
        return_weights=return_weights,
    )
    y, weights = result if return_weights else (result, None)
    return y.transpose(1, 2).contiguous(), weights


def _eager_on_any_device(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout: float,
    scaling: float | None,
) -> tuple[Tensor, Tensor]:
    key, value = (t.repeat_interleave(query.shape[1] // t.shape[1], 1) for t in (key, value))
    scores = query @ key.mT * (query.shape[-1] ** -0.5 if scaling is None else scaling)
    weights = (scores if mask is None else scores + mask).softmax(-1, torch.float32).to(query.dtype)
    weights = nn.functional.dropout(weights, dropout)
    return (weights @ value).transpose(1, 2).contiguous(), weights


def _like_sdpa(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    is_causal: bool | None = None,
    **keywords: Any,
) -> tuple[Tensor, Tensor | None]:
    # Its mask function leaves a purely causal mask out.
    causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    causal = bool(causal and attention_mask is None and query.shape[2] > 1)
    return _attend(
        module, query, key, value, attention_mask, is_causal=causal, return_weights=None, **keywords
    )


def _like_eager(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    is_causal: bool | None = None,
    **keywords: Any,
) -> tuple[Tensor, Tensor | None]:
    # Nothing tells it whether the weights are wanted, so like eager it always gives them.
    return _attend(
        module,
        query,
        key,
        value,
        attention_mask,
        is_causal=False,
        return_weights="per_head",
        **keywords,
    )


for _stock, _function in (("sdpa", _like_sdpa), ("eager", _like_eager)):
    AttentionInterface.register(_OURS[_stock], _function)
    # Without a mask function of its own, an implementation is given no padding mask.
    AttentionMaskInterface.register(_OURS[_stock], AttentionMaskInterface()[_stock])


def use_our_attention(module: Any) -> None:
    if not isinstance(module, PreTrainedModel) or module.config._attn_implementation not in _OURS:
        return
    settings = [name for name, value in vars(module.config).items() if value]
    plain = module._supports_sdpa and not any(
        word in name for word in _FOREIGN_SETTINGS for name in settings
    )
    # A config that has output_attentions set can only be saved as "eager".
    if plain and module._can_set_attn_implementation() and not module.config.output_attentions:
        module.set_attn_implementation({"": _OURS[module.config._attn_implementation]})


def uses_our_attention(module: Any) -> bool:
    return isinstance(module, PreTrainedModel) and module.config._attn_implementation in _STOCK


def restore_attention(module: Any) -> None:
    if uses_our_attention(module):
        module.set_attn_implementation({"": _STOCK[module.config._attn_implementation]})
