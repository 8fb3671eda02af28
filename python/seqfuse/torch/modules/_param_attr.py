"""Paddle's ParamAttr, and how a PyTorch optimizer comes to honour it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from numbers import Real
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from seqfuse._native import ArgumentError

Initializer = Callable[[Tensor], Any]


def _check_factor(name: str, value: Any) -> None:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) < torch.inf:
        raise ArgumentError(f"{name} must be a finite number, at least 0, got {value!r}")


@dataclass(frozen=True)
class _Decay:
    coeff: float = 0.0

    def __post_init__(self) -> None:
        _check_factor(f"{type(self).__name__}: coeff", self.coeff)


class L1Decay(_Decay):
    """Each step adds ``coeff * sign(parameter)`` to the gradient."""


class L2Decay(_Decay):
    """The optimizer's ``weight_decay``, for one parameter."""


@dataclass(frozen=True)
class ParamAttr:
    """How to make and train a parameter.

    initializer: fills a tensor in place, as in ``nn.init``.
    learning_rate: multiplies the optimizer's. See ``optimizer_groups``.
    regularizer: replaces the optimizer's weight decay. See ``optimizer_groups``.
    need_clip: see ``parameters_to_clip``.
    name, do_model_average: accepted, and unused.
    """

    name: str | None = None
    initializer: Initializer | None = None
    learning_rate: float = 1.0
    regularizer: L1Decay | L2Decay | None = None
    trainable: bool = True
    do_model_average: bool = True
    need_clip: bool = True

    def __post_init__(self) -> None:
        _check_factor("ParamAttr: learning_rate", self.learning_rate)
        if not isinstance(self.regularizer, L1Decay | L2Decay | None):
            raise ArgumentError(
                "ParamAttr: regularizer must be an L1Decay or an L2Decay of seqfuse.torch, "
                f"got {self.regularizer!r}"
            )


# A name, an initializer or a regularizer will do alone. False leaves a parameter out.
Attr = ParamAttr | str | Initializer | L1Decay | L2Decay | bool | None


def as_param_attr(attr: Attr, argument: str) -> ParamAttr:
    if attr is None or attr is True:
        return ParamAttr()
    if isinstance(attr, ParamAttr):
        return attr
    if isinstance(attr, str):
        return ParamAttr(name=attr)
    if isinstance(attr, L1Decay | L2Decay):
        return ParamAttr(regularizer=attr)
    if callable(attr):
        return ParamAttr(initializer=attr)
    raise ArgumentError(f"{argument} must be a ParamAttr, got {attr!r}")


class Attributed(nn.Module):
    """A module that keeps its ParamAttrs. A Parameter would lose them when it is copied."""

    param_attrs: Mapping[str, ParamAttr] = MappingProxyType({})  # By the parameters' names.


def _with_attrs(model: nn.Module) -> list[tuple[nn.Parameter, ParamAttr]]:
    attrs = {
        parameter: module.param_attrs[name]
        for module in model.modules()
        if isinstance(module, Attributed)
        for name, parameter in module.named_parameters(recurse=False)
        if name in module.param_attrs
    }
    return [(parameter, attrs.get(parameter, ParamAttr())) for parameter in model.parameters()]


def optimizer_groups(model: nn.Module, lr: float) -> list[dict[str, Any]]:
    """All of the model's parameters, in groups that honour their ParamAttrs, for any optimizer.

    A group's ``lr`` is this one times its ``learning_rate``. An L2Decay becomes its
    ``weight_decay``. An L1Decay becomes its ``l1_decay``, which a hook applies at each step.
    """
    groups: dict[tuple[Any, ...], dict[str, Any]] = {}
    for parameter, attr in _with_attrs(model):
        settings = {"lr": lr * attr.learning_rate}
        if isinstance(attr.regularizer, L2Decay):
            settings.update(weight_decay=attr.regularizer.coeff)
        elif isinstance(attr.regularizer, L1Decay):
            settings.update(weight_decay=0.0, l1_decay=attr.regularizer.coeff)
            _hook_optimizers()
        group = groups.setdefault((attr.learning_rate, attr.regularizer), {"params": []} | settings)
        group["params"].append(parameter)
    return list(groups.values())


def parameters_to_clip(model: nn.Module) -> list[nn.Parameter]:
    """All but those with ``need_clip=False``, for ``nn.utils.clip_grad_norm_`` and its like."""
    return [parameter for parameter, attr in _with_attrs(model) if attr.need_clip]


@cache
def _hook_optimizers() -> None:
    """No PyTorch optimizer has L1 decay, and the groups are made before theirs exists."""
    register_optimizer_step_pre_hook(_before_step)


def _before_step(optimizer: Optimizer, arguments: Any, keywords: Any) -> Any:
    if not any("l1_decay" in group for group in optimizer.param_groups):
        return None
    closure = arguments[1] if len(arguments) > 1 else keywords.get("closure")
    if closure is None:
        _add_l1_decay(optimizer)
        return None

    def closure_then_decay() -> Any:  # The gradients do not exist until it has run.
        loss = closure()
        _add_l1_decay(optimizer)
        return loss

    return arguments[:1], keywords | {"closure": closure_then_decay}


@torch.no_grad()
def _add_l1_decay(optimizer: Optimizer) -> None:
    scale = getattr(optimizer, "grad_scale", None)  # A fused step divides gradients by it.
    for group in optimizer.param_groups:
        if "l1_decay" not in group:
            continue
        coeff = -group["l1_decay"] if group.get("maximize") else group["l1_decay"]
        for parameter in group["params"]:
            if parameter.grad is not None:
                parameter.grad += parameter.sign() * (coeff if scale is None else coeff * scale)
