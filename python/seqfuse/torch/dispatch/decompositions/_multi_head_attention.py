import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from seqfuse.torch.dispatch.decompositions._attention import attention
from seqfuse.torch.dispatch.decompositions._call import Call, Outputs
from seqfuse.torch.dispatch.decompositions._dense import Adapters, affine, linear
from seqfuse.torch.dispatch.decompositions._layer_norm import BlockNorm
from seqfuse.torch.dispatch.decompositions._sequences import Sequences
from seqfuse.torch.dispatch.decompositions._values import checked, only, widened


def _batched(x: Tensor) -> Tensor:
    return x if x.dim() == 3 else x[None]


def _heads(rows: Tensor, width: int) -> Tensor:
    """``[batch, tokens, heads * width]`` as ``[batch, heads, tokens, width]``."""
    return rows.unflatten(2, (rows.shape[2] // width, width)).transpose(1, 2)


def _guarded(project: Callable[[Tensor], Tensor], x: Tensor, may_be_hidden: bool) -> Tensor:
    """In the weight's gradient, a hidden row's NaN would survive its product with zero.

    So a row that is not finite goes round the product, and comes out as NaN.
    """
    if not (may_be_hidden and torch.is_grad_enabled()):
        return project(x)
    finite = x.isfinite().all(-1, keepdim=True)
    return project(only(finite, x)) + torch.where(finite, 0, math.nan).to(x.dtype)


def _appended(cache: Tensor, tokens: Tensor, starts: Tensor, old: Tensor, new: Tensor) -> Tensor:
    """The cache with each sample's tokens between its ``old`` and its ``new`` length."""
    places = torch.arange(cache.shape[2], device=cache.device)
    replaced = (places >= old[:, None]) & (places < new[:, None])
    # The other places read a row of padding, which is there even if no token is.
    rows = functional.pad(tokens.flatten(0, 1), (0, 0, 1, 0))
    spread = functional.embedding(only(replaced, places + (starts - old + 1)[:, None]), rows)
    return torch.where(replaced[:, None, :, None], _heads(spread, cache.shape[3]), cache)


def _positioned(
    norms: BlockNorm,
    rows: Tensor,
    width: int,
    rotated: int,
    norm_scale: Tensor | None,
    cos: Tensor | None,
    sin: Tensor | None,
) -> Tensor:
    """Projected queries or keys, with each head of that width normalised and rotated."""
    if norm_scale is None and cos is None:
        return rows
    x = norms.within(rows.unflatten(2, (rows.shape[2] // width, width)), norm_scale)
    if cos is not None and sin is not None:
        x, cos, sin = widened(x), cos.detach()[:, :, None], sin.detach()[:, :, None]
        first, second = x[..., :rotated].chunk(2, -1)
        turned = x[..., :rotated] * cos + torch.cat([-second, first], -1) * sin
        x = turned if rotated == width else torch.cat([turned, x[..., rotated:]], -1)
    return x.flatten(2).to(rows.dtype)


def _between_tokens(position_bias: Tensor, tokens: Sequences) -> Tensor:
    """As the core's bias, which the positions in a packed batch index."""
    if tokens.offsets is None:
        return position_bias[None]
    places = tokens.positions()[0]
    places = checked(places, places < position_bias.shape[1], "position_bias must span each sample")
    return position_bias.index_select(1, places).index_select(2, places)[None]


def multi_head_attention(
    call: Call,
    *,
    query: Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
    query_weight: Tensor | None = None,
    key_weight: Tensor | None = None,
    value_weight: Tensor | None = None,
    qkv_weight: Tensor | None = None,
    output_weight: Tensor,
    query_bias: Tensor | None = None,
    key_bias: Tensor | None = None,
    value_bias: Tensor | None = None,
    qkv_bias: Tensor | None = None,
    output_bias: Tensor | None = None,
    norm_scale: Tensor | None = None,
    norm_shift: Tensor | None = None,
    hide_keys: Tensor | None = None,
    key_score_bias: Tensor | None = None,
    hide_pairs: Tensor | None = None,
    keep_pairs: Tensor | None = None,
    score_bias: Tensor | None = None,
    query_lengths: Tensor | None = None,
    key_lengths: Tensor | None = None,
    query_offsets: Tensor | None = None,
    key_offsets: Tensor | None = None,
    key_cache: Tensor | None = None,
    value_cache: Tensor | None = None,
    cache_lengths: Tensor | None = None,
    output_scale: Tensor | None = None,
    query_norm_scale: Tensor | None = None,
    key_norm_scale: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    position_bias: Tensor | None = None,
    output_norm_scale: Tensor | None = None,
    relative_keys: Tensor | None = None,
    relative_queries: Tensor | None = None,
    relative_buckets: Tensor | None = None,
    query_lora_a: Tensor | None = None,
    query_lora_b: Tensor | None = None,
    key_lora_a: Tensor | None = None,
    key_lora_b: Tensor | None = None,
    value_lora_a: Tensor | None = None,
    value_lora_b: Tensor | None = None,
    qkv_lora_a: Tensor | None = None,
    qkv_lora_b: Tensor | None = None,
    output_lora_a: Tensor | None = None,
    output_lora_b: Tensor | None = None,
    d_model: int,
    n_heads: int,
    n_key_heads: int | None = None,
    head_dim: int | None = None,
    value_dim: int | None = None,
    scale: float | None = None,
    causal: bool = False,
    alignment: str = "start",
    window_left: int | None = None,
    window_right: int | None = None,
    quiet_softmax: bool = False,
    dropout: float = 0.1,
    output_dropout: float = 0.0,
    add_residual: bool = False,
    norm: str = "none",
    epsilon: float = 1e-5,
    normalize_before: bool = False,
    zero_centered: bool = False,
    rotary_dim: int | None = None,
    lora_scale: float = 1.0,
    lora_dropout: float = 0.0,
) -> Outputs:
    heads, key_heads = n_heads // call.ring.size, (n_key_heads or n_heads) // call.ring.size
    head_dim = head_dim or d_model // n_heads
    value_dim = value_dim or head_dim
    widths = [heads * head_dim, key_heads * head_dim, key_heads * value_dim]
    if qkv_weight is not None:
        query_weight, key_weight, value_weight = qkv_weight.split(widths)
    if qkv_bias is not None:
        query_bias, key_bias, value_bias = qkv_bias.split(widths)
    if qkv_lora_b is not None:
        query_lora_a = key_lora_a = value_lora_a = qkv_lora_a
        query_lora_b, key_lora_b, value_lora_b = qkv_lora_b.split(widths)
    adapters = Adapters(call, lora_scale, lora_dropout)

    def projection(
        index: int, weight: Tensor | None, bias: Tensor | None, a: Tensor | None, b: Tensor | None
    ) -> Callable[[Tensor], Tensor]:
        assert weight is not None
        index = index if qkv_lora_b is None else 0
        return lambda rows: adapters.added(affine(rows, weight, bias), rows, a, b, index)

    x, device = _batched(query), query.device
    real = Sequences("query_", x.shape[0], x.shape[1], device, query_lengths).real()
    real = real if real is None else real[..., None]
    x = only(real, x)
    block_norm = BlockNorm(
        call, norm, normalize_before, norm_scale, norm_shift, epsilon, zero_centered
    )
    u = call.ring.share(block_norm.before(x))

    masks = (hide_keys, key_score_bias, hide_pairs, keep_pairs, score_bias, key_lengths)
    may_be_hidden = key is not None and any(mask is not None for mask in masks)
    if key is None:
        key, key_lengths, key_offsets = u, query_lengths, query_offsets
    else:
        key = call.ring.share(_batched(key))
    value = key if value is None else call.ring.share(_batched(value))
    key = _guarded(projection(1, key_weight, key_bias, key_lora_a, key_lora_b), key, may_be_hidden)
    value = _guarded(
        projection(2, value_weight, value_bias, value_lora_a, value_lora_b), value, may_be_hidden
    )
    queries = projection(0, query_weight, query_bias, query_lora_a, query_lora_b)(u)
    rotated = rotary_dim or head_dim
    queries, key = (
        _positioned(block_norm, rows, head_dim, rotated, head_scale, rotary_cos, rotary_sin)
        for rows, head_scale in ((queries, query_norm_scale), (key, key_norm_scale))
    )
    if score_bias is not None and score_bias.shape[1] != heads:
        score_bias = call.ring.share(score_bias)
    if position_bias is not None:
        tokens = Sequences("query_", x.shape[0], x.shape[1], device, None, query_offsets)
        score_bias = _between_tokens(position_bias, tokens)

    cache = {}
    if key_cache is None or value_cache is None or cache_lengths is None:
        key, value = _heads(key, head_dim), _heads(value, value_dim)
    else:
        tokens = Sequences("key_", key.shape[0], key.shape[1], device, key_lengths, key_offsets)
        lengths = cache_lengths + (tokens.count if tokens.lengths is None else tokens.lengths)
        fits = (cache_lengths >= 0) & (lengths >= 0) & (lengths <= key_cache.shape[2])
        lengths = checked(lengths, fits, "cache_lengths and the new tokens must fit the capacity")
        key = _appended(key_cache, key, tokens.starts(), cache_lengths, lengths)
        value = _appended(value_cache, value, tokens.starts(), cache_lengths, lengths)
        cache = {"next_key_cache": key, "next_value_cache": value, "next_cache_lengths": lengths}
        key_lengths, key_offsets, alignment = lengths, None, "end"

    relative_keys, relative_queries = (
        table if table is None else _heads(table[None], head_dim)[0]
        for table in (relative_keys, relative_queries)
    )
    outputs = attention(
        call,
        query=_heads(queries, head_dim),
        key=key,
        value=value,
        hide_keys=hide_keys,
        key_bias=key_score_bias,
        hide_pairs=hide_pairs,
        keep_pairs=keep_pairs,
        bias=score_bias,
        relative_keys=relative_keys,
        relative_queries=relative_queries,
        relative_buckets=relative_buckets,
        query_lengths=query_lengths,
        key_lengths=key_lengths,
        query_offsets=query_offsets,
        key_offsets=key_offsets,
        scale=scale,
        causal=causal,
        alignment=alignment,
        window_left=window_left,
        window_right=window_right,
        quiet_softmax=quiet_softmax,
        dropout=dropout,
    )
    context = outputs["y"].transpose(1, 2).flatten(2)
    y = linear(
        call,
        x=context,
        weight=output_weight,
        bias=output_bias,
        output_scale=output_scale,
        lora_a=output_lora_a,
        lora_b=output_lora_b,
        dropout=output_dropout,
        lora_scale=lora_scale,
        lora_dropout=lora_dropout,
        lora_index=3,
    )["y"]
    y = block_norm.within(y, output_norm_scale)
    outputs["y"] = only(real, block_norm.after(y, x if add_residual else None))
    return cache | {name: t if query.dim() == 3 else t[0] for name, t in outputs.items()}
