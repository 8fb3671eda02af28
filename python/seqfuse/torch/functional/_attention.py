from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from seqfuse._native import ArgumentError
from seqfuse.torch._internals import is_tracing
from seqfuse.torch.dispatch._calls import as_tensor, draw_seed, run_with_products, split_arguments
from seqfuse.torch.dispatch._operators import ATTENTION, MULTI_HEAD_ATTENTION, Tensors

Integers = Tensor | Sequence[int] | None
Window = tuple[int | None, int | None]

_WEIGHT_OUTPUTS = {None: (), "per_head": ("weights",), "mean": ("mean_weights",)}


def _weight_outputs(return_weights: str | None) -> tuple[str, ...]:
    if return_weights not in _WEIGHT_OUTPUTS:
        raise ArgumentError(
            f"return_weights must be None, 'per_head' or 'mean', got {return_weights!r}"
        )
    return _WEIGHT_OUTPUTS[return_weights]


def as_bias(mask: Tensor, query: Tensor) -> Tensor:
    """PyTorch lets a float32 mask go with data of any dtype."""
    return mask.double() if query.dtype == torch.float64 and mask.dtype == torch.float32 else mask


def _batch_shape(query: Tensor, key: Tensor, value: Tensor) -> tuple[int, ...]:
    shapes = query.shape[:-3], key.shape[:-3], value.shape[:-3]
    return shapes[0] if shapes[0] == shapes[1] == shapes[2] else torch.broadcast_shapes(*shapes)


def _four_axes(tensor: Tensor, batch: tuple[int, ...], may_stay_broadcast: bool = False) -> Tensor:
    """As [batch, heads, rows, columns], with PyTorch's broadcasting over any batch axes."""
    if (
        tensor.dim() == 4
        and len(batch) == 1
        and (may_stay_broadcast or tensor.shape[0] == batch[0])
    ):
        return tensor
    if tensor.dim() <= 3 and (may_stay_broadcast or not batch):
        return tensor[(None,) * (4 - tensor.dim())]
    tensor = tensor[(None,) * (3 - tensor.dim())]
    return tensor.expand(*batch, *tensor.shape[-3:]).flatten(0, -4)


def _match_heads(operands: list[Tensor], grouped: bool) -> Tensors:
    query, key, value = operands
    counts = query.shape[1], key.shape[1], value.shape[1]
    heads = max(counts) if counts[0] == 1 else counts[0]
    if any(
        count not in (1, heads) and not (grouped and count and heads % count == 0)
        for count in counts
    ):
        raise ArgumentError(
            f"attention: key and value must have {heads} heads like query, or with enable_gqa a "
            f"number that divides it; got {counts[1]} and {counts[2]}"
        )
    if counts[1] != counts[2]:
        key, value = (t.repeat_interleave(heads // t.shape[1], 1) for t in (key, value))
    query = query if counts[0] == heads else query.expand(-1, heads, -1, -1)
    return {"query": query, "key": key, "value": value}


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    hide_keys: Tensor | None = None,
    query_lengths: Integers = None,
    key_lengths: Integers = None,
    query_offsets: Integers = None,
    key_offsets: Integers = None,
    alignment: str = "start",
    window: Window = (None, None),
    quiet_softmax: bool = False,
    return_weights: str | None = None,
) -> Any:
    """``torch.nn.functional.scaled_dot_product_attention``: true in ``attn_mask`` keeps a key.

    A mask, ``is_causal`` and the extras may all be used together.

    hide_keys: ``[batch, keys]``; true hides.
    query_lengths, key_lengths: positions past them are padding.
    query_offsets, key_offsets: that side is packed, as ``[heads, tokens, width]``.
    alignment: "start" or "end"; where the diagonal of the causal mask and the window lies.
    window: how many keys a query sees before and after its diagonal.
    return_weights: "per_head" or "mean", to return them after the output.
    """
    extras: Tensors = {
        "hide_keys": hide_keys,
        "query_lengths": as_tensor(query_lengths),
        "key_lengths": as_tensor(key_lengths),
        "query_offsets": as_tensor(query_offsets),
        "key_offsets": as_tensor(key_offsets),
    }
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        if tensor.dim() < 2:
            raise ArgumentError(f"attention: {name} must have at least 2 axes, got {tensor.dim()}")
    if attn_mask is not None and hasattr(attn_mask, "variant"):  # A CausalBias holds no values.
        alignment = "end" if attn_mask.variant.name == "LOWER_RIGHT" else "start"
        is_causal, attn_mask = True, None

    packed = query_offsets is not None or key_offsets is not None
    if (
        query.dim() == key.dim() == value.dim() == 4
        and query.shape[:2] == key.shape[:2] == value.shape[:2]
    ):
        batch: tuple[int, ...] = query.shape[:1]
        tensors: Tensors = {"query": query, "key": key, "value": value}
    else:
        # Where one side is packed, the other keeps its own batch axis.
        batch = query.shape[:-3] if packed else _batch_shape(query, key, value)
        operands = [_four_axes(t, t.shape[:-3] if packed else batch) for t in (query, key, value)]
        tensors = _match_heads(operands, enable_gqa)
    if attn_mask is not None:
        slot = "keep_pairs" if attn_mask.dtype == torch.bool else "bias"
        tensors[slot] = _four_axes(as_bias(attn_mask, query), batch, may_stay_broadcast=True)
    options = {
        "scale": scale,
        "causal": is_causal,
        "alignment": alignment,
        "window_left": window[0],
        "window_right": window[1],
        "quiet_softmax": quiet_softmax,
        "dropout": dropout_p,
        "training": True,
    }
    wanted = ("y", *_weight_outputs(return_weights))
    tensors = {**tensors, **extras, "seed": draw_seed(query, True, dropout_p)}
    outputs = run_with_products(ATTENTION, tensors, options, wanted, weight=None)

    rank = query.dim() if packed else max(query.dim(), key.dim(), value.dim())
    results = [
        t if rank == 4 else t.view(*batch, *(t.shape[1:] if rank > 2 else t.shape[-2:]))
        for t in outputs[: len(wanted)]
    ]
    return tuple(results) if return_weights else results[0]


class KeyValueCache:
    """The projected keys and values that one attention block has seen, for decoding.

    Each call appends its new tokens. With gradients off that happens in place. With them on, the
    tensors are replaced, and gradients flow back through the earlier calls.

    keys: ``[batch, key heads, capacity, head_dim]``
    values: ``[batch, key heads, capacity, value_dim]``
    lengths: ``[batch]``, int64; how many positions of each sample are filled
    """

    def __init__(self, keys: Tensor, values: Tensor, lengths: Tensor) -> None:
        self.keys = keys
        self.values = values
        self.lengths = lengths

    @classmethod
    def empty(
        cls,
        batch: int,
        heads: int,
        capacity: int,
        head_dim: int,
        value_dim: int | None = None,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
    ) -> "KeyValueCache":
        return cls(
            torch.zeros(batch, heads, capacity, head_dim, dtype=dtype, device=device),
            torch.zeros(batch, heads, capacity, value_dim or head_dim, dtype=dtype, device=device),
            torch.zeros(batch, dtype=torch.int64, device=device),
        )

    def __repr__(self) -> str:
        return f"KeyValueCache(capacity={self.keys.shape[2]}, lengths={self.lengths.tolist()})"


def multi_head_attention(
    query: Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
    *,
    cache: KeyValueCache | None = None,
    return_weights: str | None = None,
    **arguments: Any,
) -> Any:
    """The MultiHeadAttention operator, batch first, with the C++ names and defaults.

    Returns the output, or with ``return_weights`` ("per_head" or "mean") the output and those.
    """
    given = {"query": query, "key": key, "value": value} | arguments
    tensors, options = split_arguments(MULTI_HEAD_ATTENTION, given)
    weight = tensors.get("output_weight")
    if "d_model" not in options and weight is not None and weight.dim():
        options["d_model"] = weight.shape[0]
    tensors["seed"] = draw_seed(
        query,
        options.get("training"),
        options.get("dropout"),
        options.get("output_dropout") or 0,
        options.get("lora_dropout") or 0,
    )
    wanted = ("y", *_weight_outputs(return_weights))
    count = len(wanted)

    in_place = False
    if cache is not None:
        state = {
            "key_cache": cache.keys,
            "value_cache": cache.values,
            "cache_lengths": cache.lengths,
        }
        # Under autocast the operator works on a copy of a cache that is not in the weights' dtype.
        in_place = (
            not (torch.is_grad_enabled() or is_tracing())
            and weight is not None
            and (query.is_cpu or MULTI_HEAD_ATTENTION.cpu_only_slots.isdisjoint(arguments))
            and cache.keys.dtype == cache.values.dtype == weight.dtype
            and not MULTI_HEAD_ATTENTION.why_decomposed(
                {n: t for n, t in tensors.items() if t is not None}
            )
        )
        tensors.update(state)
        if in_place:
            tensors.update({"next_" + name: tensor for name, tensor in state.items()})
        else:
            wanted += tuple("next_" + name for name in state)

    outputs = run_with_products(
        MULTI_HEAD_ATTENTION,
        tensors,
        options,
        wanted,
        weight=weight,
        keeps_residual=options.get("add_residual", False),
    )
    if cache is not None and in_place:
        torch.autograd.graph.increment_version([cache.keys, cache.values, cache.lengths])
    elif cache is not None:
        cache.keys, cache.values, cache.lengths = outputs[count : count + 3]
    return (outputs[0], outputs[1]) if return_weights else outputs[0]
