"""Telling the user what runs in seqfuse."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import nn

from seqfuse.torch._attachment import has_foreign_forward, role_of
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
        if role == "transformers attention" and module in absorbed:
            continue
        for part, why_stock, detail in _parts(module, role):
            entries.append(
                Entry(name, type(module).__name__ + part, not why_stock, why_stock or detail)
            )
            if role == "transformers layer" and not why_stock:
                absorbed.update(module.modules())
    return entries


def _parts(module: Any, role: str) -> Iterator[tuple[str, str, str]]:
    """For each part of the module: its name, why it runs stock code, and else how it runs."""
    layer = layer_of(type(module))
    if isinstance(module, FusedFeedForward | Linear):
        operator = "linear" if isinstance(module, Linear) else "feed_forward"
    elif layer:
        operator = layer.operator
    elif role in ("attention", "transformers attention", "transformers layer"):
        operator = "multi_head_attention" if role == "transformers layer" else "attention"
    else:
        return
    why = next(filter(None, (why_no_kernel(p, operator) for p in module.parameters())), "")
    if has_foreign_forward(module):
        why = "forward has been replaced"
    elif role and not role_of(module):
        why = "not accelerated"

    packing = _packing(module)
    if role == "layer" and layer and overrides(type(module), layer.code):
        is_block = isinstance(module, nn.TransformerEncoderLayer)
        why = why or (BLOCK_CODE.why_changed(module) if is_block else "")
        yield (
            "",
            why,
            ", ".join(filter(None, ("where its own code reaches the stock one", packing))),
        )
    elif layer:
        why = why or (layer.code.why_changed(module) if role else "")
        if isinstance(module, nn.TransformerEncoderLayer):
            yield " (attention)", why or blocks_of(module).attention, ""
            yield " (feed-forward)", why or blocks_of(module).feed_forward, packing
        else:
            yield "", why, packing
    elif role.startswith("transformers"):
        yield (
            "",
            why or hugging_face().why_stock(module),
            packing if role.endswith("layer") else "the attention core",
        )
    else:
        yield "", why, "the attention core" if role else packing


def _packing(module: nn.Module) -> str:
    frozen = [weight for weight, _ in packable_weights(module) if type(weight) is FrozenWeight]
    if why := next(filter(None, map(why_plain, frozen)), ""):
        return f"a weight is not packed: {why}"
    return "packed" if frozen else ""
