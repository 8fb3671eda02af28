"""What every function and module does around its operator: seeds, autocast and the way to stock."""

import os
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, strided
from torch._C import _is_any_autocast_enabled

from seqfuse.torch._operators import Operator, Options, Tensors
from seqfuse.torch.cuda import OPERATORS as _ON_GPU

_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_TRACING = os.environ.get("SEQFUSE_TRACE") == "1"


# The operators behind the functions and modules that are not named after one.
_PARTS = {"rms_norm": ("layer_norm",), "encoder_layer": ("multi_head_attention", "feed_forward")}


def why_stock(tensor: Tensor, name: str = "") -> str:
    """Why there is no back end for this data, or nothing if there is one.

    A GPU has one only for certain operators, so with no ``name`` it counts as having none.
    """
    if not tensor.is_cpu:
        if not (tensor.is_cuda and name):
            return f"there is no back end for {tensor.device.type}"
        if not all(part in _ON_GPU for part in _PARTS.get(name, (name,))):
            return "the back end for cuda is not built, or is untested and not forced"
        if tensor.dtype == torch.float64:
            return "there is no back end for float64 on cuda"
    if tensor.is_complex():
        return f"there is no back end for {tensor.dtype}"
    if tensor.is_nested or tensor.layout != strided:
        return "the tensor is nested or sparse"
    return ""


def needs_stock(name: str, tensor: Tensor, has_extras: bool = False) -> bool:
    """Whether stock PyTorch has to compute this call. It cannot if our extras are in use."""
    reason = why_stock(tensor, name)
    if reason and has_extras:
        raise NotImplementedError(f"{name}: {reason}, and PyTorch lacks the options in use")
    if reason and _TRACING and not torch.compiler.is_compiling():
        print(f"seqfuse: {name} ran stock PyTorch: {reason}", file=sys.stderr)
    return bool(reason)


def draw_seed(data: Tensor | None, training: bool | None, *rates: float | None) -> Tensor | None:
    """If anything is to be dropped. A rate of None is the operator's default, which may be above 0.

    It comes from PyTorch's generator for the data's device, so manual_seed and activation
    checkpointing govern it, and a CUDA graph draws it anew at each replay.
    """
    for rate in rates if training else ():
        if rate is None or rate > 0:
            return torch.randint(
                2**63 - 1, (), device=data.device if isinstance(data, Tensor) else "cpu"
            )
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


def _with_positions_beside(data: Any, tensors: Tensors) -> Tensors:
    """Lengths and offsets may be lists or CPU tensors, as in PyTorch."""
    moved = {
        name: t.to(data.device)
        for name, t in tensors.items()
        if t is not None and name.endswith(("lengths", "offsets")) and "cache" not in name
    }
    return tensors | moved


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

    The CPU's kernels multiply in float32 whatever they are given, so narrowing the weights would
    only cost time and accuracy. The other operands follow the weights instead. A GPU's operands are
    narrowed, unless a cache is updated in place. A block that adds its input to its output returns
    that input's dtype.
    """
    if not _ON_GPU and not _is_any_autocast_enabled():
        return operator(tensors, options, wanted)
    first = next(iter(tensors.values()))
    on_gpu = bool(_ON_GPU) and isinstance(first, Tensor) and first.is_cuda
    if on_gpu:
        tensors = _with_positions_beside(first, tensors)
    device = "cuda" if on_gpu else "cpu"
    if not torch.is_autocast_enabled(device) or first is None or not _narrowable(first):
        return operator(tensors, options, wanted)
    narrow = torch.get_autocast_dtype(device)
    narrows = on_gpu and "next_key_cache" not in tensors
    dtype = narrow if weight is None or narrows else weight.dtype
    cast = tensors | {
        name: t.to(dtype)
        for name, t in tensors.items()
        if t is not None and _narrowable(t) and not (on_gpu and "norm_" in name)
    }
    result = torch.promote_types(first.dtype, narrow) if keeps_residual else narrow
    outputs = operator(cast, options, wanted)
    return [
        t if name.startswith("next_") else t.to(result)
        for name, t in zip(wanted, outputs, strict=False)
    ]
