"""Which tensors the kernels can take. Stock PyTorch computes with the rest."""

import os
import sys
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.nn import Parameter

from seqfuse._native import PLAIN, ArgumentError, is_dense_on_cpu, survey
from seqfuse.torch._internals import TRACED_TENSORS, is_tracing
from seqfuse.torch._thresholds import BREAK_EVEN
from seqfuse.torch.cuda import OPERATORS as ON_GPU
from seqfuse.torch.frozen._weight import TUNED_FLOATS, FrozenWeight, operand_of

ORDINARY_TENSORS = (Tensor, Parameter, FrozenWeight, *TRACED_TENSORS)
ORDINARY_OR_NONE = frozenset((*ORDINARY_TENSORS, type(None)))

SURVEYED = (Tensor, Parameter, FrozenWeight, torch.strided, TUNED_FLOATS)  # See quick_checks.cc.
_TRACING = os.environ.get("SEQFUSE_TRACE") == "1"


def as_operands(tensors: dict[str, Any], is_packable: dict[str, bool]) -> dict[str, Any]:
    """What native code reads in their places, with gradients off. It may change the given dict."""
    if survey(tensors, SURVEYED, is_packable, False) == PLAIN:
        return tensors
    operands: dict[str, Any] = {}
    for name, tensor in tensors.items():
        if type(tensor) not in ORDINARY_OR_NONE:
            raise ArgumentError(f"{name} is a {type(tensor).__name__}")
        if type(tensor) is FrozenWeight:
            operands[name] = operand_of(tensor, is_packable.get(name, False))
        else:
            operands[name] = tensor if tensor is None else tensor.resolve_neg()
    return operands


def why_no_kernel(data: Tensor, operator: str) -> str:
    """Why the operator has no kernel for such data, or nothing if it has one."""
    if type(data) not in ORDINARY_TENSORS:
        return f"the tensor is a {type(data).__name__}"
    if not data.is_cpu:
        if not data.is_cuda:
            return f"there is no back end for {data.device.type}"
        if operator not in ON_GPU:
            return "the back end for cuda is not built, or is untested and not forced"
        if data.dtype == torch.float64:
            return "there is no back end for float64 on cuda"
    if data.is_complex():
        return f"there is no back end for {data.dtype}"
    if data.is_nested or data.layout != torch.strided:
        return "the tensor is nested or sparse"
    return ""


def why_left_to_stock(data: Tensor, operator: str) -> str:
    """The same, where stock can compute the call too."""
    reason = why_no_kernel(data, operator)
    return "stock is quicker in float64" if not reason and is_slow_float64(data) else reason


def lacks_kernel(data: Tensor, operator: str) -> bool:
    """Whether there is no fast one. The module then calls its stock forward, and so matches it."""
    if not is_dynamo_compiling() and is_dense_on_cpu(data, SURVEYED):
        return False
    reason = why_left_to_stock(data, operator)
    if reason:
        trace_stock(operator, reason)
    return bool(reason)


def is_slow_float64(data: Tensor) -> bool:
    """The reference serves float64, and but for tiny sizes takes ten times as long as stock."""
    if data.dtype != torch.float64 or not data.dim():
        return False
    return is_compiling() or data.numel() * data.size(-1) >= BREAK_EVEN["float64"]


def is_eager_training() -> bool:
    """A traced program has no Python in its steps, and its sizes may be symbolic."""
    return is_grad_enabled() and not is_tracing()


def trace_stock(operator: str, reason: str) -> None:
    if _TRACING and not is_compiling():
        print(f"seqfuse: {operator} ran stock PyTorch: {reason}", file=sys.stderr)


def is_exporting_onnx() -> bool:
    return torch.compiler.is_exporting() and torch.onnx.is_in_onnx_export()
