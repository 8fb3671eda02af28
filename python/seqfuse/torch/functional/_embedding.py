from typing import Any

import torch
from torch import Tensor

from seqfuse import _native
from seqfuse.torch._operators import (
    ALLOCATOR,
    EMBEDDING,
    SPARSE_EMBEDDING_BACKWARD,
    Options,
    is_tracing,
)
from seqfuse.torch._support import needs_stock

_RENORM = _native.operators["embedding_renorm"]


@torch.library.custom_op("seqfuse::embedding_renorm_", mutates_args=("weight",))
def _renorm(weight: Tensor, indices: Tensor, max_norm: float, norm_type: float) -> None:
    options = {"max_norm": max_norm, "norm_type": norm_type}
    tensors = {"indices": indices, "weight": weight}
    _RENORM.call(tensors, options, (), False, ALLOCATOR, torch.get_num_threads(), None)


class _SparseLookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, indices: Tensor, weight: Tensor, options: Options) -> Tensor:
        ctx.save_for_backward(indices)
        ctx.options = options
        return EMBEDDING({"indices": indices, "weight": weight}, options)[0]

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> tuple[None, Tensor, None]:
        (indices,) = ctx.saved_tensors
        width = grad_y.shape[-1]
        tensors = {"indices": indices.flatten(), "grad_y": grad_y.reshape(indices.numel(), width)}
        rows, values, count = SPARSE_EMBEDDING_BACKWARD(
            tensors, ctx.options, ("rows", "values", "count")
        )
        kept = int(count)
        shape = (ctx.options["num_embeddings"], width)
        gradient = torch.sparse_coo_tensor(
            rows[None, :kept], values[:kept], shape, check_invariants=False
        )
        return None, gradient, None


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
) -> Tensor:
    """``torch.nn.functional.embedding``.

    With ``keep_table``, ``max_norm`` scales the returned rows and leaves ``weight`` as it is.
    """
    if needs_stock("embedding", weight, keep_table) or needs_stock("embedding", input, keep_table):
        return torch.nn.functional.embedding(
            input, weight, padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse
        )
    if sparse and scale_grad_by_freq:
        raise _native.ArgumentError("embedding: scale_grad_by_freq needs a dense gradient")
    indices = input.flatten() if input.dim() > 4 else input  # A view has at most eight axes.
    options: Options = {
        "padding_idx": padding_idx,
        "scale_grad_by_freq": scale_grad_by_freq,
        "num_embeddings": weight.shape[0] if weight.dim() == 2 else None,
    }
    if max_norm is not None:
        options.update(max_norm=max_norm, norm_type=norm_type, keep_table=keep_table)
    updates = max_norm is not None and not keep_table
    if updates and (is_tracing() or type(weight) not in (Tensor, torch.nn.Parameter)):
        # A tracer has to see the write as an operator of its own.
        _renorm(weight.detach(), indices, options.pop("max_norm"), norm_type)
        updates = False
    if sparse and not is_tracing():
        y = _SparseLookup.apply(indices, weight, options)
    else:
        y = EMBEDDING({"indices": indices, "weight": weight}, options)[0]
    if updates:
        torch.autograd.graph.increment_version(weight)
    return y if indices is input else y.view(*input.shape, y.shape[-1])
