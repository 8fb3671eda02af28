"""transformers' dynamic cache, for a layer that runs by itself. Each step copies it."""

from typing import Any

import torch
from torch import Tensor, nn

from seqfuse.torch._transformers import (
    DynamicCache,
    DynamicLayer,
    DynamicSlidingWindowLayer,
    EncoderDecoderCache,
)
from seqfuse.torch.convert.hugging_face._stack_cache import given_back, is_known, layers_in
from seqfuse.torch.dispatch._calls import run_with_products
from seqfuse.torch.dispatch._operators import MULTI_HEAD_ATTENTION, Options, Tensors
from seqfuse.torch.frozen._weight import TUNED_FLOATS

_NEXT = ("next_key_cache", "next_value_cache", "next_cache_lengths")


class Entry:
    """What one attention block has in a cache. Nothing there changes before ``commit``."""

    def __init__(self, layer: Any, flags: dict[int, bool] | None = None, index: int = 0) -> None:
        """``flags`` say of each layer whether cross attention has stored its keys."""
        self.layer, self.flags, self.index = layer, flags, index
        self.length = layer.keys.shape[2] if layer.is_initialized and layer.keys.numel() else 0
        self.is_complete = bool(flags and flags.get(index))
        self.keys, self.values = layer.keys, layer.values

    def attend(self, tensors: Tensors, options: Options) -> Tensor:
        x: Any = tensors["query"]
        source: Any = tensors.get("key", x)
        if self.is_complete:
            tensors["key"] = source[:, :0]
        elif self.length:
            more = (0, 0, 0, source.shape[1])
            self.keys = nn.functional.pad(self.keys, more).contiguous()
            self.values = nn.functional.pad(self.values, more).contiguous()
        else:
            shape = x.shape[0], options["n_key_heads"], source.shape[1], options["head_dim"]
            self.keys, self.values = x.new_empty(shape), x.new_empty(shape)
        tensors["key_cache"], tensors["value_cache"] = self.keys, self.values
        tensors["cache_lengths"] = torch.full(x.shape[:1], self.length, device="cpu")
        if x.dtype in TUNED_FLOATS and torch.is_autocast_enabled("cpu"):
            return self._attend_under_autocast(tensors, options)
        if torch.is_grad_enabled():
            y, self.keys, self.values, *_ = MULTI_HEAD_ATTENTION(tensors, options, ("y", *_NEXT))
            return y
        tensors["next_key_cache"], tensors["next_value_cache"] = self.keys, self.values
        return MULTI_HEAD_ATTENTION(tensors, options, ("y", "next_cache_lengths"))[0]

    def _attend_under_autocast(self, tensors: Tensors, options: Options) -> Tensor:
        y, keys, values, _ = run_with_products(
            MULTI_HEAD_ATTENTION,
            tensors,
            options,
            ("y", *_NEXT),
            weight=tensors["output_weight"],
            keeps_residual=True,
        )
        # In stock both come from narrow products, and then the angles widen the keys.
        narrow, angles = torch.get_autocast_dtype("cpu"), tensors.get("rotary_cos")
        self.keys = keys.to(narrow if angles is None else torch.promote_types(narrow, angles.dtype))
        self.values = values.to(narrow)
        return y

    def commit(self) -> None:
        if self.is_complete:
            return
        if not self.layer.is_initialized:
            self.layer.lazy_initialization(self.keys, self.values)
        self.layer.keys, self.layer.values = self.keys, self.values
        if self.layer.is_sliding:
            self._slide()
        if self.flags is not None:
            self.flags[self.index] = True

    def _slide(self) -> None:
        """Keeps only the keys that the next token will see."""
        layer, length = self.layer, self.keys.shape[2]
        layer.cumulative_length += length - self.length
        if length >= layer.sliding_window:
            kept = slice(1 - layer.sliding_window, None)
            layer.keys, layer.values = self.keys[:, :, kept], self.values[:, :, kept]


def _layer_of(cache: Any, index: Any) -> Any:
    """None unless updating the cache would do nothing but append to this layer."""
    is_dynamic = type(cache) is DynamicCache and isinstance(index, int) and index >= 0
    if not (layers := is_dynamic and layers_in(cache, index + 1)):
        return None
    layer = given_back(layers[index])
    is_plain = type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) and is_known(layer)
    return layer if is_plain and not getattr(layer, "record_past", False) else None


def own_entry(cache: Any, core: Any, may_be_pair: bool) -> Entry | None:
    """Self attention's, or None if the cache is of a kind that only the stock code can use."""
    if may_be_pair and type(cache) is EncoderDecoderCache:
        cache = cache.self_attention_cache
    layer = _layer_of(cache, core.layer_idx)
    # A position bias would need the number of tokens that have slid out.
    return None if layer is None or (may_be_pair and layer.is_sliding) else Entry(layer)


def cross_entry(cache: Any, core: Any) -> Entry | None:
    if type(cache) is not EncoderDecoderCache:
        return None
    layer = _layer_of(cache.cross_attention_cache, core.layer_idx)
    entry = (
        None
        if layer is None or layer.is_sliding
        else Entry(layer, cache.is_updated, core.layer_idx)
    )
    return entry if entry and entry.is_complete == bool(entry.length) else None


def empty_cache(is_pair: bool) -> Any:
    return EncoderDecoderCache(DynamicCache(), DynamicCache()) if is_pair else DynamicCache()
