"""What every function and module does around its operator: seeds, arguments and autocast."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from seqfuse._arguments import slot_of
from seqfuse.torch._internals import is_autocast_on
from seqfuse.torch.cuda import OPERATORS as ON_GPU
from seqfuse.torch.dispatch._operators import Operator, Options, Tensors
from seqfuse.torch.frozen._weight import TUNED_FLOATS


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
        elif name in operator.lengths:
            tensors[name] = as_tensor(value)
        else:
            tensors[name] = value
    return tensors, options


def _narrowable(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.dtype in TUNED_FLOATS


def _has_autocast(device: str) -> bool:
    return torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)


def _with_positions_beside(operator: Operator, data: Any, tensors: Tensors) -> Tensors:
    """Lengths and offsets may be lists or CPU tensors, as in PyTorch."""
    moved = {
        name: t.to(data.device)
        for name, t in tensors.items()
        if t is not None and name in operator.lengths and name not in operator.caches
    }
    return tensors | moved


def with_narrow_data(tensors: Tensors) -> Tensors:
    """Autocast, for an operator that takes float32 parameters beside its data, which is first."""
    name, first = next(iter(tensors.items()))
    if not (is_autocast_on() and isinstance(first, Tensor) and _narrowable(first)):
        return tensors
    if not _has_autocast(device := first.device.type):
        return tensors
    narrow = torch.get_autocast_dtype(device)
    return tensors | {
        entry: t.to(narrow)
        for entry, t in tensors.items()
        if t is not None and _narrowable(t) and (entry == name or t.dtype != torch.float32)
    }


def run_with_products(
    operator: Operator,
    tensors: Tensors,
    options: Options,
    wanted: tuple[str, ...] = ("y",),
    *,
    weight: Tensor | None,
    keeps_residual: bool = False,
    like_state: tuple[str, ...] = (),
) -> Sequence[Tensor]:
    """Runs an operator that autocast narrows, and gives y the dtype that stock PyTorch would.

    The CPU's kernels round to bfloat16 as they read, so the weights keep their dtype and the other
    operands follow them. A GPU's operands are narrowed, unless a cache is updated in place. A block
    that adds its input to its output returns that input's dtype. On the CPU, the outputs in
    ``like_state`` are as wide as the last state.
    """
    if not ON_GPU and not is_autocast_on():
        return operator(tensors, options, wanted)
    first: Any = next(iter(tensors.values()))
    on_gpu = isinstance(first, Tensor) and not first.is_cpu
    if on_gpu:
        tensors = _with_positions_beside(operator, first, tensors)
    if not (is_autocast_on() and _narrowable(first) and _has_autocast(device := first.device.type)):
        return operator(tensors, options, wanted)
    narrow = torch.get_autocast_dtype(device)
    narrows = on_gpu and not any(name in operator.cache_outputs for name in tensors)
    if not on_gpu and narrow == torch.bfloat16:
        options = options | {"allow_bfloat16": True}
    dtype = narrow if weight is None or narrows else weight.dtype
    cast = tensors | {
        name: t.to(dtype)
        for name, t in tensors.items()
        if t is not None
        and _narrowable(t)
        and t.dtype != dtype
        and not (on_gpu and slot_of(name) in operator.of_norms)
    }
    result = torch.promote_types(first.dtype, narrow) if keeps_residual else narrow
    dtypes = dict.fromkeys(wanted, result)
    if like_state and not on_gpu:
        state = first if (given := tensors.get("cx", tensors.get("hx"))) is None else given
        dtypes |= dict.fromkeys(like_state, torch.promote_types(state.dtype, narrow))
    outputs = operator(cast, options, wanted)
    return [
        t if name in operator.cache_outputs else t.to(dtypes[name])
        for name, t in zip(wanted, outputs, strict=False)
    ]
