"""Stock layers and functions that are one matrix product, as the Linear operator."""

import math
import sys
from functools import cache
from typing import Any

import torch
from torch import Tensor, is_grad_enabled, nn

from seqfuse._native import ArgumentError, PackedWeight
from seqfuse.torch._internals import (
    CONVOLVE,
    STOCK_HAS_BFLOAT16,
    convolve,
    is_autocast_on,
    is_tracing,
    weight_of,
)
from seqfuse.torch._thresholds import (
    BREAK_EVEN,
    FEW_OUTPUTS,
    FEW_ROWS,
    LEAST_FOR_ONEDNN,
    LEAST_PATCH_WIDTH,
    SMALL_PATCHED_INPUT,
    SMALL_WEIGHT,
    SMALL_WEIGHT_FOR_ONE_ROW,
)
from seqfuse.torch.dispatch._calls import run_with_products
from seqfuse.torch.dispatch._operators import LINEAR, Options
from seqfuse.torch.dispatch._routing import (
    ORDINARY_OR_NONE,
    ORDINARY_TENSORS,
    is_exporting_onnx,
    lacks_kernel,
)
from seqfuse.torch.frozen._weight import FLOATS, TRANSPOSE, rows_of, transpose_of
from seqfuse.torch.guard._known_code import KnownCode, stock_code

_NO_OPTIONS: Options = {}
# Whether we use bfloat16 instructions too. Autocast's conversions then cost oneDNN its lead.
_HAS_BFLOAT16_DOT = (
    PackedWeight(torch.ones(64, 64, dtype=torch.float32, device="cpu"), "bfloat16").format.layout
    == "pairs"
)


def linear_like_stock(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    """``torch.nn.functional.linear``, or NotImplemented for a call that is left to it."""
    if (
        lacks_kernel(input, "linear")
        or type(weight) not in ORDINARY_OR_NONE
        or type(bias) not in ORDINARY_OR_NONE
    ):
        return NotImplemented
    if is_tracing() and not _fit(input, weight, bias):  # A tracer checks nothing until it runs.
        return NotImplemented
    tensors = {"x": input, "weight": weight, "bias": bias}
    try:
        return run_with_products(LINEAR, tensors, _NO_OPTIONS, weight=weight)[0]
    except ArgumentError:  # Stock takes more, such as integers, and has its own errors.
        return NotImplemented


def _fit(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    is_matrix = weight.dim() == 2 and weight.layout == torch.strided and weight.dtype in FLOATS
    fits_bias = bias is None or bias.shape == weight.shape[:1]
    return is_matrix and fits_bias and x.shape[-1:] == weight.shape[1:]


def is_narrow(layer: Any) -> bool:
    """Whether an nn.Linear has so few outputs that most lanes of our vectors would be idle."""
    return layer.out_features <= FEW_OUTPUTS


def stock_is_quicker(x: Tensor, weight: Tensor) -> bool:
    """The cases in which a converted linear layer leaves a weight that is not frozen to stock."""
    if type(weight) is not nn.Parameter or is_tracing() or type(x) is not Tensor or x.is_nested:
        return False
    size, shape = weight.numel(), x.shape
    rows = math.prod(shape[:-1])
    # One row's gradient is an outer product, which a tile of the matrix product is bad at.
    if rows == 1 and (
        size <= SMALL_WEIGHT_FOR_ONE_ROW or (is_grad_enabled() and weight.requires_grad)
    ):
        return True
    if rows * size < BREAK_EVEN["linear"] and is_grad_enabled():
        return True
    if rows > FEW_ROWS and size <= max(SMALL_WEIGHT, FEW_OUTPUTS * shape[-1]):
        return True
    if rows * size < LEAST_FOR_ONEDNN or not STOCK_HAS_BFLOAT16:
        return False
    return x.is_cpu and (
        weight.dtype == torch.bfloat16 or (is_autocast_on() and not _HAS_BFLOAT16_DOT)
    )


def addmm_like_stock(bias: Tensor, x: Tensor, weight: Tensor, *scales: Any) -> Any:
    """``torch.addmm``, where it stands for a layer with a frozen ``[in, out]`` weight."""
    if scales or getattr(weight, "fold", None) != TRANSPOSE or x.dim() != 2:
        return NotImplemented
    return linear_like_stock(x, transpose_of(weight), bias)


# transformers' Conv1D, which is a linear layer with an [in, out] weight.


def conv1d_code(kind: type) -> KnownCode | None:
    """None unless the class is a Conv1D."""
    conv1d = getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", None)
    return _code_of_conv1d(conv1d) if conv1d and issubclass(kind, conv1d) else None


@cache
def _code_of_conv1d(conv1d: type) -> KnownCode:
    return KnownCode(conv1d, ["forward"], [(torch, "addmm")])


def conv1d_forward(self: Any, x: Tensor) -> Tensor:
    weight = weight_of(self)
    if type(weight) in ORDINARY_TENSORS and not (
        lacks_kernel(x, "linear") or stock_is_quicker(x, weight)
    ):
        y = linear_like_stock(x, transpose_of(weight), weight_of(self, "bias"))
        if y is not NotImplemented:
            return y
    return type(self).forward(self, x)


# A convolution whose stride equals its kernel, which is a linear layer over patches.

_CONVOLUTIONS = [
    stock_code(kind, kind.__name__.lower(), methods=[CONVOLVE])
    for kind in (nn.Conv1d, nn.Conv2d, nn.Conv3d)
]


def convolution_code(kind: type) -> KnownCode | None:
    return next((code for code in _CONVOLUTIONS if issubclass(kind, code.kind)), None)


def cuts_patches(layer: Any) -> bool:
    return (
        layer.stride == layer.kernel_size
        and max(layer.kernel_size) > 1
        and layer.groups == max(layer.dilation) == 1
        and (layer.padding == "valid" or not any(layer.padding))
    )


def has_wide_patches(layer: Any) -> bool:
    return layer.kernel_size[-1] >= LEAST_PATCH_WIDTH


def patches_forward(self: Any, input: Tensor) -> Tensor:
    weight, bias, kernel = weight_of(self), weight_of(self, "bias"), self.kernel_size
    axes = len(kernel)
    if (
        type(weight) in ORDINARY_TENSORS
        and not (lacks_kernel(input, "linear") or is_exporting_onnx())
        and cuts_patches(self)
        and (has_wide_patches(self) or (not is_tracing() and input.numel() <= SMALL_PATCHED_INPUT))
        and weight.shape[2:] == kernel
        and input.dim() - axes in (1, 2)
        and all(size >= width for size, width in zip(input.shape[-axes:], kernel, strict=True))
    ):
        channels = input.dim() - axes - 1
        y = linear_like_stock(_patches(input, kernel, channels), rows_of(weight), bias)
        if y is not NotImplemented:
            y = y.movedim(-1, channels)
            is_channels_last = input.stride(channels) == 1 and not input.is_contiguous()
            return y if is_channels_last and axes > 1 else y.contiguous()
    return convolve(self, input, weight, bias)


def _patches(x: Tensor, kernel: tuple[int, ...], channels: int) -> Tensor:
    """[..., channels, *places] as [..., *patches, channels × kernel]. A remainder is cut off."""
    for index, width in enumerate(kernel):
        axis = channels + 1 + index
        count = x.shape[axis] // width
        whole = x if count * width == x.shape[axis] else x.narrow(axis, 0, count * width)
        x = whole.unflatten(axis, (count, width)).movedim(axis + 1, -1)
    return x.movedim(channels, channels + len(kernel)).flatten(channels + len(kernel))
