"""Telling the user what runs in seqfuse."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import nn

from seqfuse.torch._attachment import Role, has_foreign_forward, role_of
from seqfuse.torch._encoder_layer import blocks_of
from seqfuse.torch._feed_forward import FusedFeedForward
from seqfuse.torch._frozen import FrozenWeight, why_plain
from seqfuse.torch._layers import Linear
from seqfuse.torch._roles import (
    BLOCK_CODE,
    hugging_face,
    layer_of,
    overrides,
    packable_weights,
    role_for,
)
from seqfuse.torch._routing import why_no_kernel

_OPERATORS = {
    Role.ATTENTION: "attention",
    Role.TRANSFORMERS_ATTENTION: "attention",
    Role.TRANSFORMERS_LAYER: "multi_head_attention",
}


@dataclass(frozen=True)
class Entry:
    name: str
    kind: str
    fused: bool
    detail: str


class Report(list[Entry]):
    """A line for each module of a kind that seqfuse has. Print it for a table."""

    def __str__(self) -> str:
        rows = [
            (e.name or "(model)", e.kind, "fused" if e.fused else "stock", e.detail) for e in self
        ]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
        return "\n".join(lines) or "The model has no module of a kind that seqfuse has."


def report(model: nn.Module) -> Report:
    """What runs fused, what does not, and why."""
    entries, absorbed = Report(), set[nn.Module]()
    for name, module in model.named_modules():
        role = role_for(module)
        operator = _operator_of(module, role)
        if not operator or (role is Role.TRANSFORMERS_ATTENTION and module in absorbed):
            continue
        obstacle = _why_none_of_it(module, role, operator)
        for part, why, detail in _parts(module, role):
            why = obstacle or why
            entries.append(Entry(name, type(module).__name__ + part, not why, why or detail))
            if role is Role.TRANSFORMERS_LAYER and not why:
                absorbed.update(module.modules())
    return entries


def _operator_of(module: nn.Module, role: Role) -> str:
    if layer := layer_of(type(module)):
        return layer.operator
    if isinstance(module, FusedFeedForward | Linear):
        return "linear" if isinstance(module, Linear) else "feed_forward"
    return _OPERATORS.get(role, "")


def _why_none_of_it(module: nn.Module, role: Role, operator: str) -> str:
    if has_foreign_forward(module):
        return "forward has been replaced"
    if role is not Role.NONE and role_of(module) is Role.NONE:
        return "not accelerated"
    return next(filter(None, (why_no_kernel(p, operator) for p in module.parameters())), "")


def _parts(module: Any, role: Role) -> Iterator[tuple[str, str, str]]:
    """For each part of the module: its name, why it runs stock code, and else how it runs."""
    layer, packing = layer_of(type(module)), _packing(module)
    is_block = isinstance(module, nn.TransformerEncoderLayer)
    why = layer.code.why_changed(module) if layer and role is Role.LAYER else ""
    if layer and role is Role.LAYER and overrides(type(module), layer.code):
        detail = "where its own code reaches the stock one" + (packing and f", {packing}")
        yield "", BLOCK_CODE.why_changed(module) if is_block else "", detail
    elif is_block:
        yield " (attention)", why or blocks_of(module).attention, ""
        yield " (feed-forward)", why or blocks_of(module).feed_forward, packing
    else:
        if role in (Role.TRANSFORMERS_ATTENTION, Role.TRANSFORMERS_LAYER):
            why = hugging_face().why_stock(module)
        yield "", why, "the attention core" if _OPERATORS.get(role) == "attention" else packing


def _packing(module: nn.Module) -> str:
    frozen = [weight for weight, _ in packable_weights(module) if type(weight) is FrozenWeight]
    if why := next(filter(None, map(why_plain, frozen)), ""):
        return f"a weight is not packed: {why}"
    return "packed" if frozen else ""
