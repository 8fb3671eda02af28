"""Converting a model in place: accelerate, freeze, restore and report.

A module is converted by changing its class, so it keeps its parameters, children, hooks and names.
"""

import importlib
import sys
import warnings
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear

from seqfuse.torch._attention import MultiheadAttention
from seqfuse.torch._encoder_layer import TransformerEncoderLayer
from seqfuse.torch._feed_forward import FusedFeedForward
from seqfuse.torch._layers import Embedding, LayerNorm, Linear, RMSNorm
from seqfuse.torch._lstm import LSTM, LSTMCell
from seqfuse.torch._packing import Freezable
from seqfuse.torch._support import why_stock

Model = TypeVar("Model", bound=nn.Module)

_OURS: dict[type[nn.Module], type[nn.Module]] = {
    nn.Embedding: Embedding,
    nn.LayerNorm: LayerNorm,
    nn.RMSNorm: RMSNorm,
    nn.LSTM: LSTM,
    nn.LSTMCell: LSTMCell,
    nn.MultiheadAttention: MultiheadAttention,
    nn.TransformerEncoderLayer: TransformerEncoderLayer,
}
_STOCK = {ours: stock for stock, ours in _OURS.items()} | {Linear: nn.Linear}
_OPERATORS = {
    Embedding: "embedding",
    FusedFeedForward: "feed_forward",
    LayerNorm: "layer_norm",
    Linear: "linear",
    LSTM: "lstm",
    LSTMCell: "lstm",
    MultiheadAttention: "multi_head_attention",
    RMSNorm: "rms_norm",
    TransformerEncoderLayer: "encoder_layer",
}


def _why_left_alone(module: nn.Module) -> str:
    """For a module of a kind that we convert, why it has to stay as it is."""
    if type(module) not in _OURS:
        return "it is a subclass or is parametrized, so it may compute anything"
    return "its forward has been replaced" if "forward" in vars(module) else ""


def _hugging_face() -> Any:
    """Our support for transformers, or None while no model can be one of theirs."""
    if "transformers.modeling_utils" not in sys.modules:
        return None
    return importlib.import_module("seqfuse.torch._hugging_face")


def accelerate(model: Model, *, skip_padding: bool = False) -> Model:
    """Converts the model and its submodules to seqfuse's, in place, and returns it.

    With ``skip_padding``, a Hugging Face encoder computes only its real tokens, and its last hidden
    state is zero at the masked ones.
    """
    hugging_face = _hugging_face()
    found = False
    for module in model.modules():
        if not _why_left_alone(module):
            module.__class__ = _OURS[type(module)]
            if isinstance(module, LSTM | LSTMCell):
                module._list_parameters()
        elif hugging_face:
            hugging_face.convert(module, skip_padding)
            hugging_face.use_our_attention(module)
            found |= isinstance(module, hugging_face.FusedLayer) or hugging_face.uses_our_attention(
                module
            )
        found |= isinstance(module, LSTM | LSTMCell | MultiheadAttention | FusedFeedForward)
    if not found:
        warnings.warn(
            "seqfuse found no LSTM, attention or feed-forward block to convert. It cannot see into "
            "TorchScript or quantised modules; print seqfuse.torch.report(model) for the rest.",
            stacklevel=2,
        )
    return model


def _inner_linears(module: nn.Module) -> Iterator[tuple[nn.Module, type[nn.Module]]]:
    """The children whose weights a block hands to its operator, with their stock types."""
    hugging_face = _hugging_face()
    if type(module) is MultiheadAttention:
        yield module.out_proj, NonDynamicallyQuantizableLinear
    elif type(module) is TransformerEncoderLayer:
        yield from ((child, nn.Linear) for child in (module.linear1, module.linear2))
    elif hugging_face and isinstance(module, hugging_face.FusedLayer):
        children = dict(module.named_modules())
        yield from (
            (children[path], nn.Linear) for path in module.family.layout.linears if path in children
        )


def _read_directly(model: nn.Module) -> set[nn.Module]:
    """The modules inside stock blocks, whose own code reads its children's weights."""
    blocks = (nn.TransformerEncoderLayer, nn.MultiheadAttention)
    stock = [m for m in model.modules() if isinstance(m, blocks) and type(m) not in _STOCK]
    return {inner for block in stock for inner in block.modules()}


def freeze(model: Model, *, skip_padding: bool = False) -> Model:
    """Accelerates the model, puts it in eval mode and packs its weights, in place. Returns it.

    The packed weights replace their Parameters. A weight that is tied to another stays as it is.
    """
    accelerate(model, skip_padding=skip_padding).eval()
    owned = (t for m in model.modules() for t in (*m._parameters.values(), *m._buffers.values()))
    spans = Counter(_memory(t) for t in owned if t is not None and not why_stock(t))
    off_limits = _read_directly(model)
    for module in model.modules():
        if module in off_limits:
            continue
        if hugging_face := _hugging_face():
            hugging_face.fuse_whole(module)
        for child, stock in _inner_linears(module):
            if type(child) is stock:
                child.__class__ = Linear
        if isinstance(module, Freezable) and type(module) in (*_STOCK, FusedFeedForward):
            weights = {name: module._parameters.get(name) for name in module._packable()}
            untied = [
                name
                for name, t in weights.items()
                if t is not None and (why_stock(t) or spans[_memory(t)] == 1)
            ]
            module._freeze(tuple(dict.fromkeys([*module._frozen, *untied])))
    return model


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def restore(model: Model) -> Model:
    """Unpacks the weights and returns to stock modules, in place. Returns the model.

    A module that uses options which PyTorch lacks, or that has no stock twin, stays ours.
    """
    for module in model.modules():
        if isinstance(module, Freezable):
            module._thaw()
    for module in model.modules():
        for child, stock in _inner_linears(module):
            if type(child) is Linear:
                child.__class__ = stock  # type: ignore[assignment]
        if hugging_face := _hugging_face():
            hugging_face.revert(module)
            hugging_face.restore_attention(module)
        if type(module) in _STOCK and not _has_extras(module):
            module.__class__ = _STOCK[type(module)]
            vars(module).pop("_entries", None)
    return model


def _has_extras(module: nn.Module) -> bool:
    """A stock encoder layer would pass over the extras of its attention."""
    if isinstance(module, TransformerEncoderLayer):
        return _has_extras(module.self_attn)
    return (
        isinstance(module, Embedding | LSTM | LSTMCell | MultiheadAttention)
        and module._has_extras()
    )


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
    entries, hugging_face = Report(), _hugging_face()
    module: Any
    for name, module in model.named_modules():
        kind = type(module).__name__
        if hugging_face and isinstance(module, hugging_face.FusedLayer):
            why = next(filter(None, map(why_stock, module.parameters())), module.parts()[1])
            entries.append(Entry(name, kind, not why, why))
        elif hugging_face and hugging_face.uses_our_attention(module):
            entries.append(Entry(name, kind, True, "the attention core"))
        elif issubclass(type(module), (*_STOCK, FusedFeedForward)):
            operator = next(name for ours, name in _OPERATORS.items() if isinstance(module, ours))
            reason = next(filter(None, (why_stock(p, operator) for p in module.parameters())), "")
            if isinstance(module, TransformerEncoderLayer):
                for block in ("attention", "feed-forward"):
                    why = reason or module.why_unfused(block)
                    entries.append(Entry(name, f"{kind} ({block})", not why, why))
            else:
                packed = isinstance(module, Freezable) and module._packed
                entries.append(
                    Entry(name, kind, not reason, reason or ("packed" if packed else ""))
                )
        elif issubclass(type(module), tuple(_OURS)):
            entries.append(Entry(name, kind, False, _why_left_alone(module) or "not accelerated"))
    return entries
