"""MultiheadAttention."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from seqfuse._native import ArgumentError
from seqfuse.torch import functional
from seqfuse.torch._internals import CAN_UNNEST, has_one_projection, unnest, weight_of
from seqfuse.torch.dispatch._operators import Options, Tensors
from seqfuse.torch.dispatch._routing import lacks_kernel
from seqfuse.torch.functional._attention import Integers, KeyValueCache, Window, as_bias
from seqfuse.torch.modules import _fast_path
from seqfuse.torch.modules._sharding import Shardable, Split
from seqfuse.torch.stored._format1 import Stored

_PROJECTIONS = ("query_weight", "key_weight", "value_weight")


class MultiheadAttention(Stored, Shardable, nn.MultiheadAttention):
    """``torch.nn.MultiheadAttention``, with keyword-only extras.

    quiet_softmax: adds 1 to the softmax's denominator.
    window: how many keys a query sees before and after its own position; None is no limit.
    alignment: "start" or "end"; where that position is when there are more keys than queries.
    nranks, ring_id: each rank holds a block of the heads, and returns only their weights.
    """

    quiet_softmax = False
    window: Window = (None, None)
    alignment = "start"

    def __init__(
        self,
        *arguments: Any,
        quiet_softmax: bool = False,
        window: Window = (None, None),
        alignment: str = "start",
        nranks: int = 1,
        ring_id: int = -1,
        **keywords: Any,
    ) -> None:
        nn.MultiheadAttention.__init__(self, *arguments, **keywords)
        self.quiet_softmax = quiet_softmax
        self.window = window
        self.alignment = alignment
        self._shard_parameters(nranks, ring_id, num_heads=self.num_heads)

    def _splits(self) -> dict[str, Split]:
        stacked = {"in_proj_weight": (0, 3), "in_proj_bias": (0, 3), "out_proj.weight": (1, 1)}
        apart = {f"{letter}_proj_weight": (0, 1) for letter in "qkv"}
        return stacked | apart | {"bias_k": (2, 1), "bias_v": (2, 1)}

    def forward(
        self,
        query: Tensor,
        key: Tensor | None,
        value: Tensor | None,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
        *,
        lengths: Integers = None,
        key_lengths: Integers = None,
        offsets: Integers = None,
        key_offsets: Integers = None,
        cache: KeyValueCache | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """``is_causal`` needs no ``attn_mask`` beside it.

        lengths: ``[batch]``; the output is zero past them. Self attention's keys share them.
        offsets: ``[batch + 1]``; the query is packed, as ``[tokens, embed_dim]``.
        key_lengths, key_offsets: likewise, for the keys of cross attention.
        cache: from ``new_cache``. Pass only the new tokens; masks span the cache's capacity. Once
            it holds the keys of cross attention, pass None for ``key`` and ``value``.
        """
        extras: dict[str, Any] = {
            "query_lengths": lengths,
            "key_lengths": key_lengths,
            "query_offsets": offsets,
            "key_offsets": key_offsets,
            "cache": cache,
        }
        if not (has_extras(self) or any(extra is not None for extra in extras.values())):
            masks = key_padding_mask, attn_mask
            if is_causal and query is key is value and ignores_is_causal(self, query, masks):
                is_causal = False
            if (
                is_packed(query)
                and CAN_UNNEST
                and query is key is value
                and all(m is None for m in masks)
                and not need_weights
            ):
                tokens, extras["query_offsets"], nest = unnest(query)
                y, _ = Heads.of(self).attend(
                    tokens, tokens, tokens, *masks, is_causal, None, **extras
                )
                return nest(y), None
            if lacks_kernel(query, "multi_head_attention"):
                assert key is not None and value is not None
                return nn.MultiheadAttention.forward(
                    self,
                    query,
                    key,
                    value,
                    key_padding_mask,
                    need_weights,
                    attn_mask,
                    average_attn_weights,
                    is_causal,
                )
        if key is None or value is None:
            if cache is None or key is not value:
                raise ArgumentError(
                    "multi_head_attention: key and value may be None only with a cache"
                )
            key, value = no_keys(self, query, cache)
        return_weights = weights_asked(need_weights, average_attn_weights)
        return Heads.of(self).attend(
            query, key, value, key_padding_mask, attn_mask, is_causal, return_weights, **extras
        )

    def new_cache(self, batch: int, capacity: int) -> KeyValueCache:
        """An empty cache with room for ``capacity`` tokens of each sample."""
        return Heads.of(self).new_cache(batch, capacity, self.out_proj.weight)

    def _has_extras(self) -> bool:
        return (
            self.ring_id != -1
            or self.quiet_softmax
            or self.window != (None, None)
            or self.alignment != "start"
        )


def has_extras(attention: nn.Module | None) -> bool:
    return isinstance(attention, MultiheadAttention) and attention._has_extras()


def ignores_is_causal(
    attention: Any, x: Tensor, masks: Iterable[Tensor | None], *norm_weights: Tensor | None
) -> bool:
    """In self attention. Stock's fast path does, and so a converted module must."""
    if isinstance(attention, MultiheadAttention) or any(map(_fast_path.is_float, masks)):
        return False
    return _fast_path.is_taken_by_attention(attention, x, *norm_weights)


def no_keys(attention: Any, query: Tensor, cache: KeyValueCache) -> tuple[Tensor, Tensor]:
    """The key and the value of a call that adds none to the cache."""
    shape = (len(cache.lengths), 0) if attention.batch_first else (0, len(cache.lengths))
    return query.new_empty(*shape, attention.kdim), query.new_empty(*shape, attention.vdim)


def is_packed(x: Any) -> bool:
    """Whether it is a nested tensor such as nn.TransformerEncoder makes, for our kernels."""
    return type(x) is Tensor and x.is_nested and x.is_cpu


def weights_asked(need_weights: bool, average: bool) -> str | None:
    return ("mean" if average else "per_head") if need_weights else None


def attention_like_stock(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    embed_dim_to_check: int,
    num_heads: int,
    in_proj_weight: Any,
    in_proj_bias: Tensor | None,
    bias_k: Tensor | None,
    bias_v: Tensor | None,
    add_zero_attn: bool,
    dropout_p: float,
    out_proj_weight: Tensor,
    out_proj_bias: Tensor | None,
    training: bool = True,
    key_padding_mask: Tensor | None = None,
    need_weights: bool = True,
    attn_mask: Tensor | None = None,
    use_separate_proj_weight: bool = False,
    q_proj_weight: Any = None,
    k_proj_weight: Any = None,
    v_proj_weight: Any = None,
    static_k: Tensor | None = None,
    static_v: Tensor | None = None,
    average_attn_weights: bool = True,
    is_causal: bool = False,
) -> Any:
    """``torch.nn.functional.multi_head_attention_forward``."""
    if static_k is not None or static_v is not None or len(out_proj_weight) != embed_dim_to_check:
        return NotImplemented
    apart = q_proj_weight, k_proj_weight, v_proj_weight
    parameters = _projections(apart if use_separate_proj_weight else (in_proj_weight,))
    parameters.update(
        qkv_bias=in_proj_bias, output_weight=out_proj_weight, output_bias=out_proj_bias
    )
    options = {
        "d_model": embed_dim_to_check,
        "n_heads": num_heads,
        "dropout": dropout_p,
        "training": training,
    }
    return_weights = weights_asked(need_weights, average_attn_weights)
    return Heads(parameters, options, False, bias_k, bias_v, add_zero_attn).attend(
        query, key, value, key_padding_mask, attn_mask, is_causal, return_weights
    )


def _projections(weights: tuple[Tensor, ...]) -> Tensors:
    """Three weights, or one with the three stacked."""
    if len(weights) == 1:
        return {"qkv_weight": weights[0]}
    return dict(zip(_PROJECTIONS, weights, strict=True))


class Heads(NamedTuple):
    """PyTorch's multi-head attention, with parameters and options under the operator's names."""

    parameters: Tensors
    options: Options
    batch_first: bool
    bias_k: Tensor | None = None
    bias_v: Tensor | None = None
    add_zero_attn: bool = False
    rank: int = 0

    @staticmethod
    def of(module: Any) -> "Heads":
        names = ["in_proj"] if has_one_projection(module) else ["q_proj", "k_proj", "v_proj"]
        parameters = _projections(tuple([weight_of(module, name + "_weight") for name in names]))
        output = module.out_proj
        parameters["qkv_bias"] = weight_of(module, "in_proj_bias")
        parameters["output_weight"] = weight_of(output)
        parameters["output_bias"] = weight_of(output, "bias")
        options = {
            "d_model": module.embed_dim,
            "n_heads": module.num_heads,
            "dropout": module.dropout,
            "training": module.training,
        }
        rank = 0
        if has_extras(module):
            rank = module.rank
            options.update(
                module._sharding(),
                alignment=module.alignment,
                window_left=module.window[0],
                window_right=module.window[1],
                quiet_softmax=module.quiet_softmax,
            )
        learned = module.bias_k, module.bias_v, module.add_zero_attn
        return Heads(parameters, options, module.batch_first, *learned, rank)

    def new_cache(self, batch: int, capacity: int, like: Tensor) -> KeyValueCache:
        learned, heads = self._learned_keys(), self.options["n_heads"]
        head_dim = self.options["d_model"] // heads
        cache = KeyValueCache.empty(
            batch,
            heads // self.options.get("nranks", 1),
            learned + capacity,
            head_dim,
            dtype=like.dtype,
            device=like.device,
        )
        cache.lengths.fill_(learned)
        if self.bias_k is not None and self.bias_v is not None:
            first = torch.zeros_like(cache.lengths)
            cache.keys, cache.values = (
                torch.cat(
                    [
                        functional.embedding(first, bias[0]).unflatten(1, (-1, 1, head_dim)),
                        cached[:, :, 1:],
                    ],
                    2,
                )
                for cached, bias in ((cache.keys, self.bias_k), (cache.values, self.bias_v))
            )
        return cache

    def _learned_keys(self) -> int:
        """add_bias_kv and add_zero_attn each give one more key. They go in front, in a cache."""
        return (self.bias_k is not None) + bool(self.add_zero_attn)

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        padding: Tensor | None,
        mask: Tensor | None,
        is_causal: bool,
        return_weights: str | None,
        cache: KeyValueCache | None = None,
        **arguments: Any,
    ) -> tuple[Tensor, Tensor | None]:
        """``arguments`` go to the operator, so an encoder layer can add its norm and residual."""
        own_key, own_value = key is not query or value is not query, value is not key
        own_key = own_key or any(
            arguments.get(name) is not None for name in ("key_lengths", "key_offsets")
        )
        for name, tensor in (("query", query), ("key", key), ("value", value)):
            if (axes := tensor.dim()) not in (2, 3):
                raise ArgumentError(f"attention: {name} must have 2 or 3 axes, got {axes}")
        transposes = not self.batch_first and query.dim() == 3
        if not self.batch_first:
            query, key, value = (
                t.transpose(0, 1) if t.dim() == 3 else t for t in (query, key, value)
            )

        learned = self._learned_keys()
        keys = key.shape[-2] if cache is None else cache.keys.shape[2] - learned
        # With a mask, PyTorch takes is_causal as a hint that it is causal, and trusts it only here.
        is_hint = is_causal and mask is not None
        is_trusted = is_hint and padding is None and return_weights is None and cache is None
        if learned and cache is None:
            offsets = arguments.get("key_offsets" if own_key else "query_offsets")
            samples = len(offsets) - 1 if offsets is not None else len(key) if key.dim() == 3 else 1
            weight: Any = self.parameters["output_weight"]
            cache = self.new_cache(samples, keys, weight)
        window = self.options.get("window_left"), self.options.get("window_right")
        if learned and (window != (None, None) or (is_causal and mask is None and own_key)):
            raise ArgumentError(
                "multi_head_attention: with add_bias_kv or add_zero_attn, give attn_mask, not "
                "a window, or of is_causal in cross attention"
            )
        masks = self._masks(query, keys, padding, None if is_trusted else mask)
        if is_trusted and learned:  # Stock puts them last, where only as late a query sees them.
            pairs = query.new_ones(1, 1, query.shape[-2], keys + learned, dtype=torch.bool)
            masks["hide_pairs"] = pairs.triu(1).roll(learned, -1)
        if is_hint:
            is_causal = is_trusted and not learned

        result = functional.multi_head_attention(
            query,
            key if own_key else None,
            value if own_value else None,
            cache=cache,
            return_weights=return_weights,
            causal=is_causal,
            **self.options | arguments,
            **self.parameters,
            **masks,
        )
        y, weights = result if return_weights else (result, None)
        if weights is not None and learned:
            weights = weights.roll(-learned, -1)
        return (y.transpose(0, 1) if transposes else y).contiguous(), weights

    def _masks(
        self, query: Tensor, keys: int, padding: Tensor | None, mask: Tensor | None
    ) -> dict[str, Tensor]:
        """PyTorch's two masks, each boolean or float, in the operator's slots and shapes."""
        batch, queries = (len(query) if query.dim() == 3 else 1), query.shape[-2]
        heads, nranks = self.options["n_heads"], self.options.get("nranks", 1)
        if nranks > 1 and any(t is not None and t.requires_grad for t in (padding, mask)):
            raise ArgumentError("multi_head_attention: over several ranks, a mask has no gradient")
        masks = {}
        if mask is not None:
            if mask.shape not in ((queries, keys), (batch * heads, queries, keys)):
                raise ArgumentError(
                    f"multi_head_attention: attn_mask must have shape {[queries, keys]} or "
                    f"{[batch * heads, queries, keys]}, got {list(mask.shape)}"
                )
            pairs = mask[None, None] if mask.dim() == 2 else mask.unflatten(0, (batch, heads))
            if mask.dim() == 3 and nranks > 1:
                pairs = pairs.chunk(nranks, 1)[self.rank]
            masks["hide_pairs" if mask.dtype == torch.bool else "score_bias"] = as_bias(
                pairs, query
            )
        if padding is not None:
            if padding.shape[-1:] != (keys,) or (
                query.dim() == 3 and padding.shape[:-1] != (batch,)
            ):
                raise ArgumentError(
                    f"multi_head_attention: key_padding_mask must have shape "
                    f"{[*query.shape[:-2], keys]}, got {list(padding.shape)}"
                )
            padding = as_bias(padding if padding.dim() > 1 else padding[None], query)
            if padding.requires_grad:  # Only score_bias has a gradient.
                pairs = padding[:, None, None]
                masks["score_bias"] = (
                    masks["score_bias"] + pairs if "score_bias" in masks else pairs
                )
            else:
                masks["hide_keys" if padding.dtype == torch.bool else "key_score_bias"] = padding
        learned = self._learned_keys()
        return {
            name: nn.functional.pad(t, (learned, 0)) if learned else t for name, t in masks.items()
        }
