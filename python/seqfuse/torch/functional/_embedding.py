from typing import Any

import torch
from torch import Tensor

from seqfuse import _native
from seqfuse.torch._internals import has_no_memory, is_tracing
from seqfuse.torch.dispatch._autograd import needs_more_than_kernels
from seqfuse.torch.dispatch._operators import (
    ALLOCATOR,
    EMBEDDING,
    SPARSE_EMBEDDING_BACKWARD,
    Options,
)
from seqfuse.torch.frozen._weight import ROWS, is_only_rounded, values_of

_RENORM = _native.operators["embedding_renorm"]


@torch.library.custom_op("seqfuse::embedding_renorm_", mutates_args=("weight",))
def _renorm(
    weight: Tensor, indices: Tensor, max_norm: float, norm_type: float, nranks: int, ring_id: int
) -> None:
    options = {"max_norm": max_norm, "norm_type": norm_type, "nranks": nranks, "ring_id": ring_id}
    tensors = {"indices": indices, "weight": weight}
    _RENORM.call(tensors, options, (), False, ALLOCATOR, torch.get_num_threads(), None)


class _SparseLookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, indices: Tensor, weight: Tensor, options: Options) -> Tensor:
        ctx.save_for_backward(indices)
        ctx.options = options
        return EMBEDDING({"indices": indices, "weight": weight}, options)[0]

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> tuple[None, Tensor | None, None]:
        (indices,) = ctx.saved_tensors
        width = grad_y.shape[-1]
        shape = (ctx.options["num_embeddings"], width)
        if needs_more_than_kernels([grad_y]) or has_no_memory(grad_y):
            table = torch.zeros(shape, dtype=grad_y.dtype, device=grad_y.device, requires_grad=True)
            inputs, options = {"indices": indices, "weight": table}, ctx.options | {"sparse": True}
            return (
                None,
                EMBEDDING.differentiate(inputs, options, ("y",), (False, True), [grad_y])[1],
                None,
            )
        tensors = {"indices": indices.flatten(), "grad_y": grad_y.reshape(indices.numel(), width)}
        rows, values, count = SPARSE_EMBEDDING_BACKWARD(
            tensors, ctx.options, ("rows", "values", "count")
        )
        kept = int(count)
        gradient = torch.sparse_coo_tensor(
            rows[None, :kept], values[:kept], shape, check_invariants=False
        )
        return None, gradient, None


def _rounded_rows(ids: Tensor, table: Any) -> Tensor | None:
    """From a table that exists only as a packed head, without unpacking all of it."""
    if not is_only_rounded(table) or is_tracing() or table.fold != ROWS or table.dim() != 2:
        return None
    if not (packed := table.packed) or ids.dtype not in (torch.int32, torch.int64):
        return None
    rows = table.new_empty(ids.numel(), table.shape[1])
    packed.unpack_rows_into(ids.flatten().tolist(), rows)
    return rows.view(*ids.shape, table.shape[1])


def embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
    *,
    keep_table: bool = False,
    nranks: int = 1,
    ring_id: int = -1,
) -> Tensor:
    """``torch.nn.functional.embedding``.

    With ``keep_table``, ``max_norm`` scales the returned rows and leaves ``weight`` as it is.
    With a ring, ``weight`` is this rank's block of rows.
    """
    if sparse and (scale_grad_by_freq or ring_id != -1):
        raise _native.ArgumentError(
            "embedding: scale_grad_by_freq and sharding need a dense gradient"
        )
    if max_norm is None and ring_id == -1 and (rows := _rounded_rows(input, weight)) is not None:
        return rows
    indices = input.flatten() if input.dim() > 4 else input  # A view has at most eight axes.
    options: Options = {
        "padding_idx": padding_idx,
        "scale_grad_by_freq": scale_grad_by_freq,
        "num_embeddings": weight.shape[0] * nranks if weight.dim() == 2 else None,
        "nranks": nranks,
        "ring_id": ring_id,
    }
    if max_norm is not None:
        options.update(max_norm=max_norm, norm_type=norm_type, keep_table=keep_table)
    updates = max_norm is not None and not keep_table
    weight = values_of(weight) if updates else weight
    tensors: Any = {"indices": indices, "weight": weight}
    if (updates or sparse) and EMBEDDING.why_decomposed(tensors):
        (y,) = EMBEDDING.decomposed(tensors, options | {"sparse": sparse}, ("y",))
    else:
        if updates and is_tracing():  # A tracer has to see the write as an operator of its own.
            _renorm(weight.detach(), indices, options.pop("max_norm"), norm_type, nranks, ring_id)
            updates = False
        if sparse and not is_tracing():
            y = _SparseLookup.apply(indices, weight, options)
        else:
            y = EMBEDDING(tensors, options)[0]
        if updates:
            torch.autograd.graph.increment_version(weight)
    return y if indices is input else y.view(*input.shape, y.shape[-1])
