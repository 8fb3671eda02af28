import math
from functools import reduce

import torch
from torch import Tensor
from torch.nn import functional

from seqfuse.torch.dispatch.decompositions._call import Call, Outputs
from seqfuse.torch.dispatch.decompositions._dropout import ATTENTION, Place, drop
from seqfuse.torch.dispatch.decompositions._sequences import Sequences
from seqfuse.torch.dispatch.decompositions._values import checked, only, widened


def _of_queries(values: Tensor) -> Tensor:
    return values[:, None, :, None]


def _of_keys(values: Tensor) -> Tensor:
    return values[:, None, None, :]


def _in_one_sample(queries: Sequences, keys: Sequences) -> list[Tensor]:
    conditions = []
    if queries.offsets is not None or keys.offsets is not None:
        conditions.append(_of_queries(queries.samples()) == _of_keys(keys.samples()))
    if (real := queries.real()) is not None:
        conditions.append(_of_queries(real))
    if (real := keys.real()) is not None:
        conditions.append(_of_keys(real))
    return conditions


def _in_window(
    queries: Sequences, keys: Sequences, alignment: str, left: int | None, right: int | None
) -> list[Tensor]:
    if left is None and right is None:
        return []
    locate = Sequences.positions_from_end if alignment == "end" else Sequences.positions
    diagonal, key = _of_queries(locate(queries)), _of_keys(locate(keys))
    conditions = [] if left is None else [key >= diagonal - left]
    return conditions if right is None else [*conditions, key <= diagonal + right]


def _for_each_head(key_or_value: Tensor, heads: int) -> Tensor:
    key_heads = key_or_value.shape[1]
    if key_heads == heads:
        return key_or_value
    return key_or_value[:, :, None].expand(-1, -1, heads // key_heads, -1, -1).flatten(1, 2)


def _buckets(buckets: Tensor, count: int, queries: Sequences, keys: Sequences) -> Tensor:
    """Of each pair: ``[queries, keys]``."""
    rule = "relative_buckets must be rows of the relative tables"
    buckets = checked(buckets, (buckets >= 0) & (buckets < count), rule)
    reach = buckets.shape[0] // 2
    distances = keys.positions() - queries.positions().mT
    return buckets.long()[distances.clamp(-reach, reach) + reach]


def _relative_terms(content: Tensor, table: Tensor, buckets: Tensor) -> Tensor:
    """Each row's product with the table's row for each position on the other side."""
    products = widened(content) @ widened(table).mT
    return products.gather(3, buckets.expand(*products.shape[:2], -1, -1))


def _fused(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    rate: float,
    scale: float,
    causal: bool = False,
) -> Tensor:
    if scale <= 0:  # PyTorch scales the -inf of a causal mask, and ONNX takes the scale's root.
        query, scale = query * scale, 1.0
    return functional.scaled_dot_product_attention(
        query, key, value, mask, rate, is_causal=causal, scale=scale
    )


def _softmax(scores: Tensor, quiet: bool) -> Tensor:
    """One more key, with score 0, takes the weight of a quiet query or of one that sees no key."""
    extra = scores.new_zeros((*scores.shape[:-1], 1))
    if not quiet:
        extra = extra.masked_fill((scores != -math.inf).any(-1, keepdim=True), -math.inf)
    return torch.cat([extra, scores], -1).softmax(-1)[..., 1:]


def attention(
    call: Call,
    *,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    hide_keys: Tensor | None = None,
    key_bias: Tensor | None = None,
    hide_pairs: Tensor | None = None,
    keep_pairs: Tensor | None = None,
    bias: Tensor | None = None,
    query_lengths: Tensor | None = None,
    key_lengths: Tensor | None = None,
    query_offsets: Tensor | None = None,
    key_offsets: Tensor | None = None,
    relative_keys: Tensor | None = None,
    relative_queries: Tensor | None = None,
    relative_buckets: Tensor | None = None,
    scale: float | None = None,
    causal: bool = False,
    alignment: str = "start",
    window_left: int | None = None,
    window_right: int | None = None,
    quiet_softmax: bool = False,
    dropout: float = 0.0,
) -> Outputs:
    """A packed side is one long sequence, with a mask between its samples.

    Against a padded side it is repeated for each sample, which sees only its own tokens in it.
    """
    dtype, device, heads = query.dtype, query.device, query.shape[1]
    queries = Sequences(
        "query_", query.shape[0], query.shape[2], device, query_lengths, query_offsets
    )
    keys = Sequences("key_", key.shape[0], key.shape[2], device, key_lengths, key_offsets)
    key, value = _for_each_head(key, heads), _for_each_head(value, heads)
    scale = 1 / math.sqrt(max(query.shape[3], 1)) if scale is None else scale
    rate = dropout if call.training else 0.0
    fuses = not (
        call.elementary
        or quiet_softmax
        or relative_buckets is not None
        or "weights" in call.wanted
        or "mean_weights" in call.wanted
        or (rate > 0 and call.seed is not None)
    )

    conditions = _in_one_sample(queries, keys)
    if hide_keys is not None:
        conditions.append(_of_keys(~hide_keys))
    if hide_pairs is not None:
        conditions.append(~hide_pairs)
    if keep_pairs is not None:
        conditions.append(keep_pairs)
    if bias is not None:
        conditions.append(bias != -math.inf)
    if key_bias is not None:
        key_bias = _of_keys(key_bias.detach())
        conditions.append(key_bias != -math.inf)
        bias = key_bias if bias is None else widened(bias) + key_bias

    if fuses and causal and alignment == "start" and window_left is None and not conditions:
        # Comparing sizes that are symbols would tie an exported program to the outcome.
        if torch.compiler.is_exporting() or keys.count > queries.count:
            seen = (keys.positions() < queries.count).mT
            key, value = only(seen, key), only(seen, value)
        return {"y": _fused(query, key, value, None, rate, scale, causal=True)}
    conditions += _in_window(queries, keys, alignment, window_left, 0 if causal else window_right)

    visible = sees = None
    if conditions:
        visible = reduce(torch.logical_and, conditions)
        sees, seen = visible.any(3, keepdim=True), visible.any(2, keepdim=True).mT
        query, key, value = only(sees, query), only(seen, key), only(seen, value)

    outputs = {}
    if fuses:
        mask = None
        if visible is not None and sees is not None:
            # Back ends differ on a query that sees no key, so it sees all, and is cleared below.
            mask = visible | ~sees
            if bias is not None:
                mask = torch.where(mask, only(sees, bias), -math.inf)
                query, key, value = query.to(mask.dtype), key.to(mask.dtype), value.to(mask.dtype)
            mask = mask.expand(-1, -1, -1, keys.count)
        outputs["y"] = only(sees, _fused(query, key, value, mask, rate, scale))
    else:
        scores = (widened(query) * scale) @ widened(key).mT
        if relative_buckets is not None and relative_keys is not None:
            buckets = _buckets(relative_buckets, relative_keys.shape[1], queries, keys)
            scores = scores + scale * _relative_terms(query, relative_keys, buckets)
        if relative_buckets is not None and relative_queries is not None:
            buckets = _buckets(relative_buckets, relative_queries.shape[1], queries, keys)
            scores = scores + scale * _relative_terms(key, relative_queries, buckets.mT).mT
        scores = scores if bias is None else scores + bias
        scores = scores if visible is None else torch.where(visible, scores, -math.inf)

        def place() -> Place:
            head = torch.arange(heads, device=device)[:, None] + call.ring.rank * heads
            row, sample = queries.positions()[:, None], queries.samples()[:, None]
            return Place(keys.positions()[0], keys.count, row, sample, head)

        weights = drop(call, only(visible, _softmax(scores, quiet_softmax)), ATTENTION, rate, place)
        outputs["y"] = only(sees, weights @ widened(value))
        if "weights" in call.wanted:
            outputs["weights"] = weights
        if "mean_weights" in call.wanted:
            outputs["mean_weights"] = weights.sum(1) / max(heads, 1)

    if query_offsets is not None and key_offsets is None:
        outputs = {name: output.sum(0, keepdim=True) for name, output in outputs.items()}
    return {name: output.to(dtype) for name, output in outputs.items()}
