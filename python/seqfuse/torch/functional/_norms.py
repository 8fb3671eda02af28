from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from seqfuse._native import ArgumentError
from seqfuse.torch.dispatch._operators import LAYER_NORM, Tensors


def default_rms_epsilon(dtype: torch.dtype) -> float:
    """PyTorch's: that of the dtype in which it sums."""
    return torch.finfo(torch.float64 if dtype == torch.float64 else torch.float32).eps


def normalize(
    x: Tensor,
    shape: Sequence[int],
    scale: Tensor | None,
    shift: Tensor | None,
    eps: float,
    rms: bool,
    residual: Tensor | None,
    return_sum: bool = False,
) -> Any:
    tensors: Tensors = {"x": x, "residual": residual, "scale": scale, "shift": shift}
    if x.is_cuda and not rms and torch.is_autocast_enabled("cuda"):
        # There, stock's result is float32.
        tensors = {name: t if t is None else t.float() for name, t in tensors.items()}
    axes, sizes = len(shape), x.shape
    # Slicing a shape takes a tenth of a small call's time.
    if not (
        sizes and sizes[-1] == shape[0] if axes == 1 else axes and sizes[-axes:] == tuple(shape)
    ):
        raise ArgumentError(
            f"layer_norm: input must end in normalized_shape {list(shape)}, got {list(x.shape)}"
        )
    if axes > 1:
        for name, tensor in tensors.items():
            if tensor is None:
                continue
            if tensor.shape[-axes:] != tuple(shape):
                raise ArgumentError(
                    f"layer_norm: {name} must end in {list(shape)}, got {list(tensor.shape)}"
                )
            tensors[name] = tensor.flatten(-axes)
    wanted = ("y", "sum") if return_sum else ("y",)
    outputs = LAYER_NORM(tensors, {"epsilon": eps, "rms": rms}, wanted)
    y = outputs[0].contiguous() if axes == 1 else outputs[0].contiguous().view(x.shape)
    return (y, outputs[1].contiguous().view(x.shape)) if return_sum else y


def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    residual: Tensor | None = None,
    return_sum: bool = False,
) -> Any:
    """``torch.nn.functional.layer_norm``, of ``input + residual`` if that is given.

    With ``return_sum``, returns the result and that sum.
    """
    return normalize(input, normalized_shape, weight, bias, eps, False, residual, return_sum)


def rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    residual: Tensor | None = None,
    return_sum: bool = False,
) -> Any:
    """``torch.nn.functional.rms_norm``, with the extras of ``layer_norm``."""
    if weight is not None and weight.dtype != input.dtype:  # Stock takes any mix.
        weight = weight.to(torch.promote_types(input.dtype, torch.float32))
    epsilon = default_rms_epsilon(input.dtype) if eps is None else eps
    return normalize(input, normalized_shape, weight, None, epsilon, True, residual, return_sum)
