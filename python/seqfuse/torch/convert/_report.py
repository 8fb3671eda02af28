"""Telling the user what runs in seqfuse."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, NamedTuple

from torch import nn

from seqfuse.torch.convert._roles import (
    hugging_face,
    layer_of,
    module_of,
    overrides,
    packable_weights,
    role_for,
)
from seqfuse.torch.dispatch._routing import why_left_to_stock
from seqfuse.torch.frozen._rounding import EXACT
from seqfuse.torch.frozen._weight import FrozenWeight, precision_of, why_plain
from seqfuse.torch.guard._attachment import Role, has_foreign_forward, role_of
from seqfuse.torch.modules import _convolution, _products
from seqfuse.torch.modules._feed_forward import FusedFeedForward
from seqfuse.torch.modules._sublayers import TRANSFORMER_LAYERS, children_of_blocks

BLOCK, LAYER, STOCK = "block", "layer", "stock"

_OPERATORS = {
    Role.CONV1D: "linear",
    Role.PATCHES: "linear",
    Role.CONVOLUTION: "conv1d",
    Role.RMS_NORM: "layer_norm",
    Role.ATTENTION: "attention",
    Role.TRANSFORMERS_ATTENTION: "attention",
    Role.TRANSFORMERS_LAYER: "multi_head_attention",
    Role.TRANSFORMERS_MIXER: "selective_scan",
    Role.TRANSFORMERS_EXPERTS: "experts",
}


@dataclass(frozen=True)
class Entry:
    """A module that holds weights, an attention module, or a block that seqfuse knows."""

    name: str
    kind: str
    tier: str  # "block", "layer" or "stock".
    precision: str  # Of its products. Nothing if it has no weights.
    weights: int  # Its own. A tied one counts for the first module that has it.
    detail: str  # Why its tier is no higher, and whether it is packed.
    within: "Entry | None" = None  # That whose operator stands for this module.

    @property
    def fused(self) -> bool:
        return self.tier != STOCK


class Report(list[Entry]):
    """Print it for a table, in which modules that are alike share a row."""

    @property
    def share(self) -> float:
        """Of the weights, how much seqfuse computes with."""
        return sum(e.weights for e in self if e.fused) / max(1, sum(e.weights for e in self))

    def __str__(self) -> str:
        if not self:
            return "The model has no weights, and no module of a kind that seqfuse has."
        names: dict[tuple[str, ...], list[str]] = {}
        weights = Counter[tuple[str, ...]]()
        for entry in self:
            shown = entry.within or entry
            row = shown.kind, shown.tier, shown.precision, shown.detail
            weights[row] += entry.weights
            if shown is entry:
                names.setdefault(row, []).append(entry.name)
        total = max(1, weights.total())
        rows = [("Modules", "Count", "Weights", "Class", "Tier", "Precision", "Note")]
        rows += [
            (_pattern(alike), f"{len(alike):5}", f"{weights[row] / total:7.1%}", *row)  # type: ignore[misc]
            for row, alike in names.items()
        ]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        return "\n".join([*lines, f"seqfuse computes with {self.share:.1%} of the weights."])


def _pattern(names: list[str]) -> str:
    """The names, with a star where they differ."""
    names = names if len(names) == 1 else [re.sub(r"\b\d+\b", "*", name) for name in names]
    if len(set(names)) == 1:
        return names[0] or "(model)"
    paths = [name.split(".") for name in names]
    start = _common_start(paths)
    end = _common_start([path[len(start) :][::-1] for path in paths])[::-1]
    return re.sub(r"\*(\.\*)+", "*", ".".join([*start, "*", *end]))


def _common_start(paths: list[list[str]]) -> list[str]:
    alike = takewhile(lambda parts: len(set(parts)) == 1, zip(*paths, strict=False))
    return [parts[0] for parts in alike]


class _Part(NamedTuple):
    """What one operator may stand for."""

    suffix: str
    tier: str  # If nothing is in the way.
    why_stock: str
    children: Iterable[nn.Module] = ()
    how: str = ""


def report(model: Any) -> Report:
    """Each module's tier and precision, why the tier is no higher, and the share that is ours."""
    entries, counted = Report(), set[int]()
    fused_in: dict[nn.Module, Entry] = {}
    in_known_block = set[nn.Module]()
    for name, module in module_of(model).named_modules():
        own = [p for p in module.parameters(recurse=False) if not nn.parameter.is_lazy(p)]
        count, kind = sum(p.numel() for p in own if id(p) not in counted), type(module).__name__
        counted.update(map(id, own))
        if block := fused_in.get(module):
            if own:
                how = _precision([module]), count, _packing([module])
                entries.append(Entry(name, kind, block.tier, *how, block))
            continue
        for part in _parts(module, bool(own), module in in_known_block):
            inner = [] if part.why_stock else [m for c in part.children for m in c.modules()]
            detail = part.why_stock or "; ".join(
                filter(None, [part.how, _packing([module, *inner])])
            )
            tier = STOCK if part.why_stock else part.tier
            entry = Entry(
                name, kind + part.suffix, tier, _precision([module, *inner]), count, detail
            )
            entries.append(entry)
            fused_in |= dict.fromkeys(inner, entry)
            count = 0
            if part.tier == BLOCK and role_of(module) is not Role.TRANSFORMERS_MIXER:
                in_known_block.update(module.modules())
    return entries


def _parts(module: Any, has_weights: bool, is_in_known_block: bool) -> Iterator[_Part]:
    role, layer = role_for(module), layer_of(type(module))
    operator = _operator_of(module, role)
    if not operator:
        if has_weights:
            yield _Part("", STOCK, _why_no_operator(module))
        return
    why = _why_none_of_it(module, role, operator)
    is_subclass = layer is not None and role is Role.LAYER and overrides(type(module), layer.code)
    if is_subclass:
        yield _Part("", LAYER, why, how="where its own code reaches the stock one")
        return
    if layer and role is Role.LAYER:
        why = why or layer.code.why_changed(module)
    if role.value.startswith("transformers"):
        why = why or hugging_face().why_stock(module)
    if role is Role.CONVOLUTION and not _convolution.may_gain(module):
        why = why or "stock is as quick with such a small weight"
    if role is Role.PATCHES and not _products.has_wide_patches(module):
        why = why or "stock is quicker for such narrow patches, unless the input is small"

    if isinstance(module, TRANSFORMER_LAYERS):
        for name, why_unfused, children in children_of_blocks(module):
            yield _Part(f" ({name})", BLOCK, why or why_unfused, children)
    elif role is Role.TRANSFORMERS_LAYER or isinstance(module, FusedFeedForward):
        yield _Part("", BLOCK, why, list(module.children()))
    elif role is Role.TRANSFORMERS_MIXER:
        # A mixer calls its projections, which answer for themselves.
        names = () if hugging_face().is_mlp(module) else ("conv1d", "norm")
        inner = [child for name, child in module.named_children() if name in names or not names]
        yield _Part("", BLOCK, why, inner)
    elif role is Role.TRANSFORMERS_EXPERTS:
        is_whole = bool(hugging_face().stacked_weights(module))
        how = "" if is_whole else "one expert at a time, since the operator lacks their form"
        yield _Part("", BLOCK if is_whole else LAYER, why, how=how)
    elif isinstance(module, nn.MultiheadAttention):
        yield _Part("", LAYER, why, [module.out_proj])
    elif operator in ("attention", "linear"):
        place = "its block is not fused" if is_in_known_block else "in no block that seqfuse knows"
        yield _Part(" (core)" * (operator == "attention"), LAYER, why, how=place)
    else:
        yield _Part("", LAYER, why)


def _operator_of(module: nn.Module, role: Role) -> str:
    if (layer := layer_of(type(module))) and (role is Role.LAYER or isinstance(module, layer.ours)):
        return layer.operator
    return "feed_forward" if isinstance(module, FusedFeedForward) else _OPERATORS.get(role, "")


def _why_no_operator(module: nn.Module) -> str:
    code = _products.convolution_code(type(module))
    if code and not overrides(type(module), code):
        return "it does not cut its input into patches"
    is_stock = type(module).__module__.startswith("torch.nn.")
    return "seqfuse has no operator for it" if is_stock else "its own code uses its weights"


def _why_none_of_it(module: nn.Module, role: Role, operator: str) -> str:
    if has_foreign_forward(module):
        return "forward has been replaced"
    if role is not Role.NONE and role_of(module) is Role.NONE:
        return "not accelerated"
    held = module.parameters(recurse=operator != "attention")
    weights = [weight for weight in held if not nn.parameter.is_lazy(weight)]
    return next(filter(None, (why_left_to_stock(p, operator) for p in weights)), "")


def _matrices(modules: list[nn.Module]) -> list[Any]:
    return [w for module in modules for w, _ in packable_weights(module) if w is not None]


def _precision(modules: list[nn.Module]) -> str:
    names = []
    for weight in _matrices(modules):
        precision = precision_of(weight)
        names.append(str(weight.dtype) if precision == EXACT else precision)
    names = names or [str(p.dtype) for m in modules for p in m.parameters(recurse=False)]
    return ", ".join(sorted({name.removeprefix("torch.") for name in names}))


def _packing(modules: list[nn.Module]) -> str:
    frozen = [weight for weight in _matrices(modules) if type(weight) is FrozenWeight]
    if why := next(filter(None, map(why_plain, frozen)), ""):
        return f"a weight is not packed: {why}"
    return "packed" if frozen else ""
