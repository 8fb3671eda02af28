import torch
from torch import Tensor
from torch.nn import functional

from seqfuse.torch.dispatch.decompositions._call import Call, Outputs
from seqfuse.torch.dispatch.decompositions._values import checked, only, widened


def _limited(rows: Tensor, max_norm: float, norm_type: float) -> Tensor:
    norm = torch.linalg.vector_norm(widened(rows), norm_type, dim=-1, keepdim=True)
    return torch.where(norm > max_norm, (rows * (max_norm / (norm + 1e-7))).to(rows.dtype), rows)


def _rows_in_shard(call: Call, indices: Tensor, count: int) -> Tensor:
    """Other ranks' rows all become ``count``, which is one past this rank's last."""
    vocabulary = count * call.ring.size
    rule = "indices must lie within the table"
    rows = checked(indices, (indices >= 0) & (indices < vocabulary), rule) - call.ring.rank * count
    return torch.where((rows >= 0) & (rows < count), rows, count)


def embedding_renorm(
    call: Call,
    *,
    indices: Tensor,
    weight: Tensor,
    max_norm: float,
    norm_type: float = 2.0,
    **_: object,  # It shares the lookup's options.
) -> Outputs:
    table, rows = weight.detach(), indices.flatten().long()
    if call.ring.sharded:
        count = table.shape[0]
        used = rows.new_zeros(count + 1).index_fill(0, _rows_in_shard(call, rows, count), 1)
        table.copy_(torch.where(used[:-1, None] > 0, _limited(table, max_norm, norm_type), table))
    else:  # A row that is looked up twice is written twice, with the same values.
        table[rows] = _limited(table.index_select(0, rows), max_norm, norm_type)
    return {}


def embedding(
    call: Call,
    *,
    indices: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    keep_table: bool = False,
    scale_grad_by_freq: bool = False,
    num_embeddings: int | None = None,  # Only a backward kernel needs it.
    sparse: bool = False,
) -> Outputs:
    if max_norm is not None and not keep_table:
        embedding_renorm(
            call, indices=indices, weight=weight, max_norm=max_norm, norm_type=norm_type
        )
    held, count = None, weight.shape[0]
    if call.ring.sharded:
        indices = _rows_in_shard(call, indices, count)
        held = (indices < count)[..., None]
        if scale_grad_by_freq:  # Other ranks' indices must not count towards any row of ours.
            weight = functional.pad(weight, (0, 0, 0, 1))
        else:
            indices = indices % count
        if padding_idx is not None:
            padding_idx = padding_idx % (count * call.ring.size) - call.ring.rank * count
            padding_idx = padding_idx if 0 <= padding_idx < count else None

    y = functional.embedding(
        indices,
        weight,
        padding_idx,
        scale_grad_by_freq=scale_grad_by_freq,
        sparse=sparse and not torch.compiler.is_compiling(),
    )
    if max_norm is not None and keep_table:  # The scaled rows, with the plain rows' derivatives.
        y = _limited(y.detach(), max_norm, norm_type) + (y - y.detach())
    return {"y": call.ring.sum(only(held, y))}
