"""What a fused block must know about a child before it computes in that child's place."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as hooks

from seqfuse.torch._layers import LayerNorm, Linear, RMSNorm
from seqfuse.torch._packing import weight_of
from seqfuse.torch.functional._norms import default_rms_epsilon

# Exact types. A subclass or a wrapper may compute anything, even if it has the same attributes.
NORMS = (LayerNorm, RMSNorm, nn.LayerNorm, nn.RMSNorm)
LINEARS = (Linear, nn.Linear)
DROPOUTS = (nn.Dropout,)


def is_watched(module: nn.Module, harmless: Callable[[Any], bool] | None = None) -> bool:
    """Whether calling the module does more than its class's forward and some harmless hooks."""
    if module._forward_hooks and not (
        harmless and all(map(harmless, module._forward_hooks.values()))
    ):
        return True
    return bool(
        module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or hooks._global_forward_hooks
        or hooks._global_forward_pre_hooks
        or hooks._global_backward_hooks
        or hooks._global_backward_pre_hooks
        or "forward" in module.__dict__
    )


def why_not_plain(
    name: str, child: Any, types: tuple[type, ...], harmless: Callable[[Any], bool] | None = None
) -> str:
    if type(child) not in types:
        return f"{name} is a {type(child).__module__}.{type(child).__name__}"
    if is_watched(child, harmless):
        return f"{name} has hooks"
    return (
        f"{name} normalises several axes"
        if types is NORMS and len(child.normalized_shape) != 1
        else ""
    )


def activation_name(activation: Any) -> str | None:
    """None unless it is one of PyTorch's that the operators have."""
    if not isinstance(activation, nn.Module):
        stock = nn.functional
        known = (
            (stock.relu, "relu"),
            (torch.relu, "relu"),
            (stock.gelu, "gelu"),
            (stock.silu, "silu"),
        )
        return next((name for function, name in known if activation is function), None)
    if is_watched(activation):
        return None
    if type(activation) is nn.GELU:
        return "gelu_tanh" if activation.approximate == "tanh" else "gelu"
    return (
        "relu" if type(activation) is nn.ReLU else "silu" if type(activation) is nn.SiLU else None
    )


def rate_of(dropout: Any) -> float:
    return dropout.p if dropout.training else 0.0


def norm_arguments(norm: Any, x: Tensor) -> dict[str, Any]:
    rms = isinstance(norm, nn.RMSNorm)
    return {
        "norm": "rms" if rms else "layer",
        "norm_scale": weight_of(norm),
        "norm_shift": None if rms else weight_of(norm, "bias"),
        "epsilon": default_rms_epsilon(x.dtype) if norm.eps is None else norm.eps,
    }
