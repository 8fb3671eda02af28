"""Fused layers for the encoder families, and stacks that skip padding.

Each converted class is a subclass of the stock one with the same name, made on first use.
"""

import importlib
from functools import cache
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from seqfuse.torch import functional
from seqfuse.torch._children import (
    DROPOUTS,
    LINEARS,
    NORMS,
    activation_name,
    is_watched,
    norm_arguments,
    rate_of,
    why_not_plain,
)
from seqfuse.torch._hugging_face._families import ACTIVATIONS, FAMILIES, Family, Layout
from seqfuse.torch._operators import is_tracing
from seqfuse.torch._packing import weight_of
from seqfuse.torch._support import why_stock


def _records_outputs(hook: Any) -> bool:
    """transformers leaves these hooks in place for good. In most calls they do nothing."""
    return getattr(hook, "__name__", "") == "output_capturing_hook"


def _asks_for(output: str, config: Any, keywords: dict[str, Any]) -> bool:
    asked = keywords.get(output)
    return bool(getattr(config, output, False)) if asked is None else asked is not False


def _activation_name(activation: Any) -> str | None:
    kind = type(activation)
    if kind.__module__ != "transformers.activations":
        return activation_name(activation)
    return None if is_watched(activation) else ACTIVATIONS.get(kind.__name__)


class _Converted(nn.Module):
    family: ClassVar[Family]
    stock_forward: ClassVar[Any]


class FusedLayer(_Converted):
    """A layer as two operators. It runs the stock code whenever that might do anything else."""

    expected: ClassVar[list[tuple[str, str, str, tuple[type, ...] | None]]]

    def parts(self) -> tuple[dict[str, Any], str]:
        """The submodules by path, and why they cannot be fused, if they cannot."""
        found: dict[str, Any] = {"": self}
        for path, parent, name, types in self.expected:
            child = found[path] = found[parent]._modules.get(name)
            if types is None:  # A container, which is plain if it is the family's own.
                types = (type(child),) if type(child).__module__ == self.family.module else ()
            if why := why_not_plain(path, child, types, _records_outputs):
                return found, why
        parent, _, name = self.family.layout.activation.rpartition(".")
        found["activation"] = _activation_name(getattr(found[parent], name))
        return found, "" if found["activation"] else "the activation is not one that seqfuse has"

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Any = None,
        *arguments: Any,
        seqfuse_offsets: Tensor | None = None,
        **keywords: Any,
    ) -> Any:
        layout = self.family.layout
        parts, why = self.parts()
        mask_suits = attention_mask is None or (
            isinstance(attention_mask, Tensor) and attention_mask.dim() == 4
        )
        if (
            why
            or why_stock(hidden_states)
            or not mask_suits
            or _needs_stock_attention(parts[layout.core], keywords)
        ):
            return self.stock_forward(hidden_states, attention_mask, *arguments, **keywords)

        core = parts[layout.core]
        projections = {
            "query": layout.query,
            "key": layout.key,
            "value": layout.value,
            "output": layout.output,
        }
        tensors = {
            f"{name}_{kind}": weight_of(parts[path], kind)
            for name, path in projections.items()
            for kind in ("weight", "bias")
        }
        if attention_mask is not None:
            tensors["keep_pairs" if attention_mask.dtype == torch.bool else "score_bias"] = (
                attention_mask
            )
        x = functional.multi_head_attention(
            hidden_states,
            query_offsets=seqfuse_offsets,
            n_heads=parts[layout.query].out_features // core.attention_head_size,
            head_dim=core.attention_head_size,
            scale=core.scaling,
            dropout=parts[layout.weight_dropout].p if core.training else 0.0,
            output_dropout=rate_of(parts[layout.output_dropout]) if layout.output_dropout else 0.0,
            training=True,
            add_residual=True,
            **norm_arguments(parts[layout.attention_norm], hidden_states),
            **tensors,
        )
        first, second = parts[layout.first], parts[layout.second]
        return functional.feed_forward(
            x,
            weight_of(first),
            weight_of(second),
            bias1=weight_of(first, "bias"),
            bias2=weight_of(second, "bias"),
            activation=parts["activation"],
            act_dropout_rate=0.0,
            dropout_rate=rate_of(parts[layout.dropout]),
            training=True,
            **norm_arguments(parts[layout.norm], x),
        )


def _needs_stock_attention(core: Any, keywords: dict[str, Any]) -> bool:
    caches = any(keywords.get(name) is not None for name in ("cache", "past_key_values"))
    decodes = caches or keywords.get("is_causal") or core.is_causal
    return bool(decodes or _asks_for("output_attentions", core.config, keywords))


class _PackingStack(_Converted):
    """Runs the layers on the real tokens alone. The output is zero at the others."""

    layer: Any

    def forward(
        self, hidden_states: Tensor, attention_mask: Any = None, *arguments: Any, **keywords: Any
    ) -> Any:
        real = self._real_tokens(hidden_states, attention_mask, keywords)
        if real is None:
            return self.stock_forward(hidden_states, attention_mask, *arguments, **keywords)
        places = real.flatten().nonzero().squeeze(1)
        offsets = nn.functional.pad(real.sum(1).cumsum(0), (1, 0))
        packed = functional.embedding(places, hidden_states.flatten(0, 1))[None]
        result = self.stock_forward(packed, None, *arguments, seqfuse_offsets=offsets, **keywords)
        rows = result.last_hidden_state[0]
        padded = rows.new_zeros(real.numel(), rows.shape[1]).index_copy_(0, places, rows)
        result.last_hidden_state = padded.unflatten(0, real.shape)
        return result

    def _real_tokens(self, x: Tensor, mask: Any, keywords: dict[str, Any]) -> Tensor | None:
        """[batch, tokens], or None if the mask is more than padding or the padding is needed."""
        if (
            not isinstance(mask, Tensor)
            or mask.dim() != 4
            or mask.numel() == 0
            or why_stock(x)
            or is_tracing()
        ):
            return None
        for layer in self.layer:
            if not isinstance(layer, FusedLayer) or is_watched(layer, _records_outputs):
                return None
            parts, why = layer.parts()
            if why or _needs_stock_attention(core := parts[self.family.layout.core], keywords):
                return None
            if _asks_for("output_hidden_states", core.config, keywords):
                return None
        row = mask[:, :1, :1]
        real = row if mask.dtype == torch.bool else row == 0
        only_hides = mask.dtype == torch.bool or bool(
            (real | (row <= torch.finfo(mask.dtype).min)).all()
        )
        if only_hides and torch.equal(mask, row.expand_as(mask)):
            return real[:, 0, 0].expand(x.shape[:2])
        return None


def _expected_children(layout: Layout) -> list[tuple[str, str, str, tuple[type, ...] | None]]:
    """Each submodule's path, parent, name and types, with parents first."""
    leaves: dict[str | None, tuple[type, ...]] = dict.fromkeys(layout.linears, LINEARS)
    leaves |= dict.fromkeys(
        (layout.weight_dropout, layout.output_dropout, layout.dropout), DROPOUTS
    )
    leaves |= dict.fromkeys((layout.attention_norm, layout.norm), NORMS)
    paths = {
        ".".join(path.split(".")[: depth + 1])
        for path in leaves
        if path
        for depth in range(path.count(".") + 1)
    }
    return [(path, *path.rpartition(".")[::2], leaves.get(path)) for path in sorted(paths)]


@cache
def _converted_class(family: Family, name: str) -> type[nn.Module]:
    stock = getattr(importlib.import_module(family.module), name)
    ours = FusedLayer if name == family.layer else _PackingStack
    members = {
        "__module__": __name__,
        "family": family,
        "expected": _expected_children(family.layout),
        "forward": ours.forward,
        "stock_forward": stock.forward,
    }
    return type(name, (stock, ours), members)


def __getattr__(name: str) -> type[nn.Module]:
    """Lets pickle find the converted classes, in a process that has not made them yet."""
    for family in FAMILIES:
        if name in (family.layer, family.stack):
            return _converted_class(family, name)
    raise AttributeError(name)


def convert(module: nn.Module, skip_padding: bool) -> None:
    kind = type(module)
    if "forward" in vars(module) or getattr(module, "is_decoder", False):
        return
    for family in FAMILIES:
        names = (family.layer, family.stack) if skip_padding else (family.layer,)
        if kind.__module__ == family.module and kind.__name__ in names:
            module.__class__ = _converted_class(family, kind.__name__)


def revert(module: nn.Module) -> None:
    if isinstance(module, _Converted):
        module.__class__ = type(module).__bases__[0]
