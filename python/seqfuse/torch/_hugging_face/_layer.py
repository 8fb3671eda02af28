"""An encoder family's layer as two operators."""

from dataclasses import dataclass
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
from seqfuse.torch._hugging_face._families import ACTIVATIONS, Family, Layout
from seqfuse.torch._packing import weight_of
from seqfuse.torch._support import why_stock


def records_outputs(hook: Any) -> bool:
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


@dataclass(frozen=True)
class RealTokens:
    """Where they lie in the flattened batch, and where each sample starts among them."""

    places: Tensor
    offsets: Tensor

    @staticmethod
    def of(real: Tensor) -> "RealTokens":
        offsets = nn.functional.pad(real.sum(1).cumsum(0), (1, 0))
        return RealTokens(real.flatten().nonzero().squeeze(1), offsets)

    def among(self, x: Tensor) -> Tensor:
        """[batch, tokens, width] as [1, real tokens, width]."""
        return functional.embedding(self.places, x.flatten(0, 1))[None]


class Converted(nn.Module):
    """What goes into the subclass of a stock class, in the place of its forward."""

    family: ClassVar[Family]
    stock_forward: ClassVar[Any]


class FusedLayer(Converted):
    """A layer as two operators. It runs the stock code whenever that might do anything else."""

    expected: ClassVar[list[tuple[str, str, str, tuple[type, ...] | None]]]

    def parts(self) -> tuple[dict[str, Any], str]:
        """The submodules by path, and why they cannot be fused, if they cannot."""
        found: dict[str, Any] = {"": self}
        for path, parent, name, types in self.expected:
            child = found[path] = found[parent]._modules.get(name)
            if types is None:  # A container, which is plain if it is the family's own.
                types = (type(child),) if type(child).__module__ == self.family.module else ()
            if why := why_not_plain(path, child, types, records_outputs):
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
        seqfuse_keys: RealTokens | None = None,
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

        attention, feed_forward = self.operands(parts, hidden_states)
        if seqfuse_keys:
            attention["key"] = seqfuse_keys.among(hidden_states)
            attention["key_offsets"] = seqfuse_keys.offsets
        elif attention_mask is not None:
            slot = "keep_pairs" if attention_mask.dtype == torch.bool else "score_bias"
            attention[slot] = attention_mask
        x = functional.multi_head_attention(
            hidden_states,
            query_offsets=seqfuse_offsets,
            training=True,
            add_residual=True,
            **attention,
        )
        return functional.feed_forward(x, act_dropout_rate=0.0, training=True, **feed_forward)

    def operands(self, parts: dict[str, Any], x: Tensor) -> tuple[dict[str, Any], dict[str, Any]]:
        """The parameters and options of the two operators, for data of the dtype of `x`."""
        layout = self.family.layout
        core, first, second = parts[layout.core], parts[layout.first], parts[layout.second]
        attention = {
            "n_heads": parts[layout.query].out_features // core.attention_head_size,
            "head_dim": core.attention_head_size,
            "scale": core.scaling,
            "dropout": parts[layout.weight_dropout].p if core.training else 0.0,
            "output_dropout": rate_of(parts[layout.output_dropout])
            if layout.output_dropout
            else 0.0,
            **norm_arguments(parts[layout.attention_norm], x),
        }
        for name, path in zip(("query", "key", "value", "output"), layout.linears, strict=False):
            attention[name + "_weight"] = weight_of(parts[path])
            attention[name + "_bias"] = weight_of(parts[path], "bias")
        return attention, {
            "weight1": weight_of(first),
            "weight2": weight_of(second),
            "bias1": weight_of(first, "bias"),
            "bias2": weight_of(second, "bias"),
            "activation": parts["activation"],
            "dropout_rate": rate_of(parts[layout.dropout]),
            **norm_arguments(parts[layout.norm], x),
        }


def _needs_stock_attention(core: Any, keywords: dict[str, Any]) -> bool:
    caches = any(keywords.get(name) is not None for name in ("cache", "past_key_values"))
    decodes = caches or keywords.get("is_causal") or core.is_causal
    return bool(decodes or _asks_for("output_attentions", core.config, keywords))


def plain_parts(stack: Any, keywords: dict[str, Any]) -> list[dict[str, Any]]:
    """Each layer's parts, if all will run fused and nothing will look between them."""
    found = []
    for layer in stack.layer:
        if not isinstance(layer, FusedLayer) or is_watched(layer, records_outputs):
            return []
        parts, why = layer.parts()
        if why or _needs_stock_attention(core := parts[layer.family.layout.core], keywords):
            return []
        if _asks_for("output_hidden_states", core.config, keywords):
            return []
        found.append(parts)
    return found


def expected_children(layout: Layout) -> list[tuple[str, str, str, tuple[type, ...] | None]]:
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
