"""A converted nn.Conv1d."""

from typing import Any

import torch
from torch import Tensor, nn

from seqfuse._native import ArgumentError
from seqfuse.torch import functional
from seqfuse.torch._internals import (
    STOCK_HAS_BFLOAT16,
    convolve,
    is_autocast_on,
    is_tracing,
    weight_of,
)
from seqfuse.torch._thresholds import BREAK_EVEN, LEAST_FROM_ONE_CHANNEL
from seqfuse.torch.dispatch._routing import ORDINARY_OR_NONE, is_exporting_onnx, lacks_kernel
from seqfuse.torch.frozen._weight import FrozenWeight


def _is_large(layer: Any) -> bool:
    size = layer.in_channels // layer.groups * layer.out_channels * layer.kernel_size[0]
    return size >= BREAK_EVEN["conv1d weight"]


def _is_depthwise(layer: Any) -> bool:
    return layer.groups == layer.in_channels == layer.out_channels > 1


def is_packed(layer: Any) -> bool:
    return layer.groups == 1 and _is_large(layer)


def may_gain(layer: Any) -> bool:
    """The last case is a first layer on sound, for which oneDNN has no good layout."""
    is_first = layer.in_channels == 1 and layer.out_channels >= LEAST_FROM_ONE_CHANNEL
    return _is_depthwise(layer) or _is_large(layer) or is_first


def _stock_is_quicker(layer: Any, x: Tensor, weight: Tensor) -> bool:
    """A compiler fuses the stock function with its neighbours."""
    if is_tracing() or not may_gain(layer):
        return True
    if _is_depthwise(layer):
        return False
    if STOCK_HAS_BFLOAT16 and (weight.dtype == torch.bfloat16 or is_autocast_on()):
        return True
    steps = x.numel() // layer.in_channels // layer.stride[0]
    return steps * weight.numel() < BREAK_EVEN["conv1d"]


def forward(self: Any, input: Tensor) -> Tensor:
    weight, bias = weight_of(self), weight_of(self, "bias")
    if (
        ORDINARY_OR_NONE.issuperset((type(weight), type(bias)))
        and not (lacks_kernel(input, "conv1d") or is_exporting_onnx())
        and (type(weight) is FrozenWeight or not _stock_is_quicker(self, input, weight))
        and input.numel() > 0
    ):
        x, padding = input, self.padding
        if self.padding_mode != "zeros":
            x, padding = nn.functional.pad(x, _both_ends(self), self.padding_mode), 0
        try:
            return functional.conv1d(
                x, weight, bias, self.stride, padding, self.dilation, self.groups
            )
        except ArgumentError:  # Stock takes more, such as integers, and has its own errors.
            pass
    return convolve(self, input, weight, bias)


def _both_ends(layer: Any) -> tuple[int, int]:
    if not isinstance(layer.padding, str):
        return layer.padding * 2
    total = (layer.kernel_size[0] - 1) * layer.dilation[0] * (layer.padding == "same")
    return total // 2, total - total // 2
