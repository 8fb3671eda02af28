from collections.abc import Sequence
from typing import Any

from torch import Tensor

from seqfuse._native import ArgumentError
from seqfuse.torch.dispatch._calls import run_with_products
from seqfuse.torch.dispatch._operators import CONV1D, Options, Tensors
from seqfuse.torch.frozen._weight import rows_of

Size = int | Sequence[int]


def _one(name: str, size: Size) -> int:
    if not isinstance(size, Sequence):
        return size
    if len(size) != 1:
        raise ArgumentError(f"conv1d: {name} must be one number, got {size!r}")
    return size[0]


def _padding(padding: Size | str, reach: int) -> Options:
    if not isinstance(padding, str):
        return {"padding": _one("padding", padding)}
    named: dict[str, Options] = {
        "valid": {},
        "same": {"padding": reach // 2, "padding_end": reach - reach // 2},
        "causal": {"causal": True},
    }
    if padding not in named:
        raise ArgumentError(f"conv1d: padding must be a number or in {[*named]}, got {padding!r}")
    return named[padding]


def conv1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Size = 1,
    padding: Size | str = 0,
    dilation: Size = 1,
    groups: int = 1,
    *,
    activation: str = "none",
    channels_first: bool = True,
    history: Tensor | None = None,
) -> Any:
    """``torch.nn.functional.conv1d``, and then the activation.

    ``padding="causal"`` pads only the start. Given the ``history`` that belongs there, the result
    is ``(y, next_history)``.
    """
    if weight.dim() != 3:
        raise ArgumentError("conv1d: weight must have shape [out, in / groups, kernel_size]")
    kernel_size, stride, dilation = (
        weight.shape[2],
        _one("stride", stride),
        _one("dilation", dilation),
    )
    if padding == "same" and stride != 1:
        raise ArgumentError("conv1d: padding='same' needs a stride of 1")
    options = _padding(padding, (kernel_size - 1) * dilation) | {
        "kernel_size": kernel_size,
        "stride": stride,
        "dilation": dilation,
        "groups": groups,
        "activation": activation,
        "channels_first": channels_first,
    }
    tensors: Tensors = {"x": input, "weight": rows_of(weight), "bias": bias, "history": history}
    if is_unbatched := input.dim() == 2:
        tensors |= {"x": input[None], "history": None if history is None else history[None]}
    wanted = ("y",) if history is None else ("y", "next_history")
    found = run_with_products(CONV1D, tensors, options, wanted, weight=weight)
    outputs = tuple(t[0] if is_unbatched else t for t in found[: len(wanted)])
    return outputs[0] if history is None else outputs
