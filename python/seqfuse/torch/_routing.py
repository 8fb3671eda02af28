"""Which tensors the kernels can take. Stock PyTorch computes with the rest."""

import os
import sys

import torch
from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.nn import Parameter

from seqfuse._native import is_dense_on_cpu
from seqfuse.torch._frozen import FLOATS, FrozenWeight
from seqfuse.torch._internals import TRACED_TENSORS
from seqfuse.torch.cuda import OPERATORS as ON_GPU

ORDINARY_TENSORS = (Tensor, Parameter, FrozenWeight, *TRACED_TENSORS)
ORDINARY_OR_NONE = frozenset((*ORDINARY_TENSORS, type(None)))

SURVEYED = (Tensor, Parameter, FrozenWeight, torch.strided, FLOATS)  # See quick_checks.cc.
_LEAST_SLOW_FLOAT64 = 1 << 17  # In multiply-adds of a product with a square matrix.
_TRACING = os.environ.get("SEQFUSE_TRACE") == "1"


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


def lacks_kernel(data: Tensor, operator: str) -> bool:
    """For a module that then calls its stock forward, which is stock's result by definition."""
    if not is_dynamo_compiling() and is_dense_on_cpu(data, SURVEYED):
        return False
    reason = why_no_kernel(data, operator)
    if reason:
        trace_stock(operator, reason)
    return bool(reason)


def is_slow_float64(data: Tensor) -> bool:
    """The reference serves float64, and but for tiny sizes takes ten times as long as stock."""
    if data.dtype != torch.float64 or not data.dim():
        return False
    return is_compiling() or data.numel() * data.size(-1) >= _LEAST_SLOW_FLOAT64


def trace_stock(operator: str, reason: str) -> None:
    if _TRACING and not is_compiling():
        print(f"seqfuse: {operator} ran stock PyTorch: {reason}", file=sys.stderr)


def is_exporting_onnx() -> bool:
    return torch.compiler.is_exporting() and torch.onnx.is_in_onnx_export()
