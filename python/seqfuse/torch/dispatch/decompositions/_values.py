"""Small steps on tensors that several decompositions take."""

import torch
from torch import Tensor


def widened(x: Tensor) -> Tensor:
    """In the dtype of the kernels' sums, statistics and states."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def only(where: Tensor | None, x: Tensor) -> Tensor:
    """Zero elsewhere. Unlike a product, it stops a NaN, in ``x`` or in the result's gradient."""
    return x if where is None else torch.where(where, x, 0)


def checked(values: Tensor, valid: Tensor, rule: str) -> Tensor:
    """``values`` in int64, or an error unless all of ``valid`` is true.

    The check is a lookup that goes out of range. Every device, compiler and runtime reports that,
    none has to wait for it, and none may remove it, since the result depends on it.
    """
    faults = (~valid).sum().reshape(1)
    try:
        zero = faults.new_zeros(1).index_select(0, faults)
    except IndexError:
        raise IndexError(rule) from None
    return values.long() + zero.reshape(())
