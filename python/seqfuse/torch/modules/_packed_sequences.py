"""Running a recurrent operator on a PackedSequence."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence

from seqfuse._native import ArgumentError
from seqfuse.torch import functional
from seqfuse.torch._internals import is_transformed
from seqfuse.torch.dispatch._operators import Operator, Options, Tensors
from seqfuse.torch.functional._recurrent import run_recurrent


def run_packed(
    operator: Operator,
    packed: PackedSequence,
    tensors: Tensors,
    options: Options,
    return_cells: bool = False,
) -> Any:
    """As run_recurrent, but y is like ``packed.data``.

    The states, the resets and the cell states have the samples in the order before packing.
    """
    data, sizes, sorted_samples, unsorted_samples = packed
    if data.dim() != 2:
        raise ArgumentError(f"{operator.name}: packed data must have 2 axes, got {data.dim()}")
    if (sizes[1:] > sizes[:-1]).any():
        raise ArgumentError(f"{operator.name}: the batch_sizes of a PackedSequence must not rise")
    # Only the CPU's kernels take the tokens as they are, and the cell states are padded anyway.
    if return_cells or not data.is_cpu or is_transformed():
        tensors["x"], tensors["lengths"], places = _pad(packed)
        y, *rest = run_recurrent(operator, tensors, options, return_cells, True)
        return functional.embedding(places, y.flatten(0, 1)), *rest

    lengths = sizes.bincount().flip(0).cumsum(0).flip(0)[1:]
    resets = tensors.get("resets")
    if resets is not None and resets.shape != (len(sizes), len(lengths)):
        raise ArgumentError(
            f"{operator.name}: resets must have shape [steps, batch] = "
            f"{[len(sizes), len(lengths)]}, got {list(resets.shape)}"
        )
    for name in ("hx", "cx", "resets"):
        if (given := tensors.get(name)) is not None:
            tensors[name] = _reordered(given, sorted_samples, len(lengths))
    if (resets := tensors.get("resets")) is not None:
        tensors["resets"] = pack_padded_sequence(resets, lengths).data[None]
    tensors["x"], tensors["packed_lengths"] = data[None], lengths
    y, state = run_recurrent(operator, tensors, options | {"packing": "by_step"}, False, True)
    if isinstance(state, Tensor):
        return y.squeeze(0), _reordered(state, unsorted_samples, len(lengths))
    return y.squeeze(0), tuple(_reordered(t, unsorted_samples, len(lengths)) for t in state)


def _reordered(tensor: Tensor, order: Tensor | None, batch: int) -> Tensor:
    """A tensor of the wrong shape is left for the operator to refuse."""
    if order is None or tensor.shape[1:2] != (batch,):
        return tensor
    return tensor.index_select(1, order)


def _pad(packed: PackedSequence) -> tuple[Tensor, Tensor, Tensor]:
    """The data as [steps, batch, input], unsorted; the lengths; and each token's place in it.

    Rows move through the embedding operator, whose gradient is one pass too. Padding repeats row 0.
    """
    sizes = packed.batch_sizes
    positions = (
        torch.arange(int(sizes[0]), device="cpu")
        if packed.unsorted_indices is None
        else packed.unsorted_indices.cpu()
    )
    real = positions < sizes[:, None]
    tokens = torch.where(real, (sizes.cumsum(0) - sizes)[:, None] + positions, 0)
    places = tokens.new_empty(len(packed.data))
    places[tokens[real]] = real.flatten().nonzero().squeeze(1)
    device = packed.data.device
    return functional.embedding(tokens.to(device), packed.data), real.sum(0), places.to(device)
