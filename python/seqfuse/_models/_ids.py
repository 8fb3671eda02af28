"""Batches of token ids, as the native models take them."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from seqfuse._models._inputs import floats, integers
from seqfuse._native import ArgumentError

Batch = dict[str, Any]  # Arrays, or None, by their names in a TokenBatch.


def _ragged_lengths(rows: Any) -> list[int] | None:
    if not isinstance(rows, list | tuple) or not all(hasattr(row, "__len__") for row in rows):
        return None
    lengths = list(map(len, rows))
    return lengths if len(set(lengths)) > 1 else None


def given_batch(ids: Any, mask: Any, types: Any, offsets: Any) -> Batch:
    """Ragged lists come back padded."""
    if isinstance(ids[0] if isinstance(ids, list | tuple) and ids else ids, str):
        raise ArgumentError("input_ids must be integers; pass texts to encode, or to logits")
    given = {"input_ids": ids, "attention_mask": mask, "token_type_ids": types}
    lengths = _ragged_lengths(ids)
    real = None if lengths is None else np.arange(max(lengths)) < np.array(lengths)[:, None]
    batch: Batch = {"token_offsets": integers("token_offsets", offsets), "attention_mask": real}
    for name, values in given.items():
        if values is None:
            continue
        if _ragged_lengths(values) != lengths:
            raise ArgumentError(f"the rows of {name} must be as long as those of input_ids")
        convert: Any = floats if name == "attention_mask" else integers
        if real is None:
            batch[name] = convert(name, values)
        else:
            flat = convert(name, np.concatenate([row for row in values if len(row)]))
            batch[name] = np.zeros(real.shape, flat.dtype)
            batch[name][real] = flat
    return batch


def packed_batch(ids: Sequence[Sequence[int]], types: Sequence[Sequence[int]] | None) -> Batch:
    offsets = np.cumsum([0, *map(len, ids)])
    batch: Batch = {"token_offsets": offsets}
    for name, rows in (("input_ids", ids), ("token_type_ids", types)):
        if rows is not None:
            batch[name] = np.fromiter(itertools.chain.from_iterable(rows), np.int64, offsets[-1])
    return batch


def ids_shape(batch: Batch) -> tuple[int, ...]:
    return np.shape(batch.get("input_ids", ()))


def sample_count(batch: Batch) -> int:
    if batch["token_offsets"] is not None:
        return max(batch["token_offsets"].size - 1, 0)
    shape = ids_shape(batch)
    return shape[0] if len(shape) == 2 else int(any(shape))
