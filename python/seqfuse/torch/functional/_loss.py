from typing import Any

import torch
from torch import Tensor

from seqfuse._native import ArgumentError
from seqfuse.torch.dispatch._calls import with_narrow_data
from seqfuse.torch.dispatch._operators import LINEAR_CROSS_ENTROPY, Tensors


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    count: Tensor | int | None = None,
    return_logits: bool = False,
) -> Any:
    """``cross_entropy(linear(input, linear_weight, linear_bias), target)``, in float32 or wider.

    ``input`` is ``[..., in]``, and ``target`` has a class for each row. A mean divides by
    ``count`` if that is given. With ``return_logits`` the result is ``(loss, logits)``.
    """
    if reduction not in ("mean", "sum", "none"):
        raise ArgumentError(
            f"linear_cross_entropy: reduction must be 'mean', 'sum' or 'none', got {reduction!r}"
        )
    if not (count is None or isinstance(count, Tensor)):
        count = torch.tensor(count, device=input.device)
    tensors: Tensors = {
        "x": input,
        "weight": linear_weight,
        "bias": linear_bias,
        "labels": target,
        "count": count,
    }
    options = {
        "reduction": "mean" if reduction == "mean" else "sum",
        "ignore_index": ignore_index,
        "label_smoothing": label_smoothing,
    }
    wanted = ("y",) + ("losses",) * (reduction == "none") + ("logits",) * return_logits
    outputs = LINEAR_CROSS_ENTROPY(with_narrow_data(tensors), options, wanted)
    loss = outputs[reduction == "none"]
    return (loss, outputs[len(wanted) - 1]) if return_logits else loss
