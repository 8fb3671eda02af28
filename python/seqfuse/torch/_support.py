"""What every function and module does around its operator: seeds, autocast and the way to stock."""

import os
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from seqfuse.torch._operators import Operator, Options, Tensors

_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_TRACING = os.environ.get("SEQFUSE_TRACE") == "1"


def why_stock(tensor: Tensor) -> str:
    """Why there is no back end for this data, or nothing if there is one."""
    if not tensor.is_cpu:
        return f"there is no back end for {tensor.device.type}"
    if tensor.is_complex():
        return f"there is no back end for {tensor.dtype}"
    if tensor.is_nested or tensor.layout != torch.strided:
        return "the tensor is nested or sparse"
    return ""


def needs_stock(name: str, tensor: Tensor, has_extras: bool = False) -> bool:
    """Whether stock PyTorch has to compute this call. It cannot if our extras are in use."""
    reason = why_stock(tensor)
    if reason and has_extras:
        raise NotImplementedError(f"{name}: {reason}, and PyTorch lacks the options in use")
    if reason and _TRACING and not torch.compiler.is_compiling():
        print(f"seqfuse: {name} ran stock PyTorch: {reason}", file=sys.stderr)
    return bool(reason)


def draw_seed(training: bool | None, *rates: float | None) -> Tensor | None:
    """If anything is to be dropped. A rate of None is the operator's default, which may be above 0.

    It comes from PyTorch's generator, so manual_seed and activation checkpointing govern it.
    """
    for rate in rates if training else ():
        if rate is None or rate > 0:
            return torch.randint(2**63 - 1, (), device="cpu")
    return None


def as_tensor(integers: Tensor | Sequence[int] | None) -> Tensor | None:
    if integers is None or isinstance(integers, Tensor):
        return integers
    return torch.tensor(integers, device="cpu", dtype=None if len(integers) else torch.int64)


def split_arguments(operator: Operator, arguments: dict[str, Any]) -> tuple[Tensors, Options]:
    """Parts keyword arguments into an operator's tensors and its options."""
    tensors, options = {}, {}
    for name, value in arguments.items():
        if name in operator.option_names:
            options[name] = value
        elif name.endswith(("lengths", "offsets")):
            tensors[name] = as_tensor(value)
        else:
            tensors[name] = value
    return tensors, options


def _narrowable(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.dtype in _FLOATS[:3]


def run_with_products(
    operator: Operator,
    tensors: Tensors,
    options: Options,
    wanted: tuple[str, ...] = ("y",),
    *,
    weight: Tensor | None,
    keeps_residual: bool = False,
) -> Sequence[Tensor]:
    """Runs an operator that autocast narrows, and gives y the dtype that stock PyTorch would.

    The kernels multiply in float32 whatever they are given, so narrowing the weights would only
    cost time and accuracy. The other operands follow the weights instead. A block that adds its
    input to its output returns that input's dtype.
    """
    if not torch.is_autocast_enabled("cpu"):
        return operator(tensors, options, wanted)
    first = next(iter(tensors.values()))
    if first is None or not _narrowable(first):
        return operator(tensors, options, wanted)
    narrow = torch.get_autocast_dtype("cpu")
    dtype = narrow if weight is None else weight.dtype
    cast = {
        name: t.to(dtype) if t is not None and _narrowable(t) else t for name, t in tensors.items()
    }
    result = torch.promote_types(first.dtype, narrow) if keeps_residual else narrow
    outputs = operator(cast, options, wanted)
    return [
        t if name.startswith("next_") else t.to(result)
        for name, t in zip(wanted, outputs, strict=False)
    ]
