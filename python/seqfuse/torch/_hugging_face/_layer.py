"""An encoder family's layer as two operators."""

import inspect
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, activations
from transformers.integrations import sdpa_attention

from seqfuse.torch import functional
from seqfuse.torch._attachment import Role, role_of
from seqfuse.torch._blocks import (
    CODE,
    DROPOUTS,
    FAILED_TRIAL,
    LINEARS,
    NORMS,
    Examiner,
    examined,
    norm_arguments,
    passes_trial,
    random_values,
    rate_of,
)
from seqfuse.torch._hugging_face._attention import unwrapped
from seqfuse.torch._hugging_face._families import ACTIVATIONS, Family, Layout
from seqfuse.torch._hugging_face._internals import (
    REGISTRY,
    checkpointer_of,
    implementation_of,
    records_outputs,
    tables_of,
)
from seqfuse.torch._interception import names_used
from seqfuse.torch._internals import children_of, weight_of
from seqfuse.torch._known_code import KnownCode, has_hooks
from seqfuse.torch._routing import why_no_kernel
from seqfuse.torch.functional._attention import as_bias

# Keywords that reach a layer and change nothing in it. With any other, the stock code runs.
_IDLE_KEYWORDS = {
    *("position_ids", "cache_position", "use_cache", "return_dict"),
    *("output_hidden_states", "num_items_in_batch"),
}
_SHARED_CODE = KnownCode(
    AttentionInterface,
    (),
    [
        (sdpa_attention, "sdpa_attention_forward"),
        *(
            (nn.functional, name)
            for name in ("scaled_dot_product_attention", "softmax", "gelu", "silu")
        ),
    ],
)


def learn_code(family: Family) -> None:
    """Notes the methods and functions that the forward of each of the family's classes names."""
    classes = [k for k in vars(sys.modules[family.module]).values() if isinstance(k, type)]
    classes = [k for k in classes if k.__module__ == family.module and issubclass(k, nn.Module)]
    for kind in (
        *classes,
        *(getattr(activations, n) for n in ACTIVATIONS if hasattr(activations, n)),
    ):
        source = sys.modules[kind.__module__]
        names = names_used(kind)
        methods = [n for n in vars(kind) if n in names and callable(getattr(kind, n))]
        functions = [(source, n) for n in names if inspect.isfunction(getattr(source, n, None))]
        CODE.setdefault(kind, KnownCode(kind, {"forward", *methods}, functions))


def kinds_of(module: Any, family: Family) -> tuple[type, ...]:
    """For ``why_not_plain``: the module's own type, if that is one of the family's."""
    kind = type(module)
    return (kind,) if kind.__module__ == family.module and kind in CODE else ()


def asks_for(output: str, config: Any, keywords: dict[str, Any]) -> bool:
    asked = keywords.get(output)
    return bool(getattr(config, output, False)) if asked is None else asked is not False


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


class Parts(NamedTuple):
    modules: dict[str, Any]  # By path.
    why_unfused: str
    activation: str | None = None
    is_eager: bool = False


def parts_of(layer: nn.Module, family: Family) -> Parts:
    return examined(layer, lambda _, examiner: examine(layer, family, examiner), records_outputs)


def examine(layer: Any, family: Family, examiner: Examiner) -> Parts:
    layout, found = family.layout, {"": layer}
    kind = getattr(sys.modules[family.module], family.layer)
    if why := examiner.why_changed(layer, CODE[kind]) if kind in CODE else "it has been replaced":
        return Parts(found, why)
    for path, parent, name, kinds in _expected_children(layout):
        child = found[path] = children_of(found[parent]).get(name)
        if why := examiner.why_not_plain(path, child, kinds or kinds_of(child, family)):
            return Parts(found, why)
    core = found[layout.core]
    if getattr(layer, "is_decoder", False) or getattr(core, "is_causal", True):
        return Parts(found, "it is a decoder's")
    if why := _why_foreign_attention(core, family, examiner):
        return Parts(found, why)
    parent, _, name = layout.activation.rpartition(".")
    activation = _activation_name(getattr(found[parent], name, None), examiner)
    if activation is None:
        return Parts(found, "the activation is not one that seqfuse has")
    parts = Parts(found, "", activation, implementation_of(core.config) == "eager")

    def both_ways(twin: Any, generator: torch.Generator) -> Iterator[tuple[Tensor, Tensor]]:
        twins = parts._replace(modules=dict(twin.named_modules(remove_duplicate=False)))
        # Chunking needs a multiple of its size.
        tokens = 3 * max(1, *(getattr(m, "chunk_size_feed_forward", 0) for m in twin.modules()))
        x = random_values(generator, 2, tokens, weight_of(twins.modules[layout.query]).shape[1])
        for mask in (None, random_values(generator, 2, 1, tokens, tokens)):
            yield _fused(twins, layout, x, mask, None, None), kind.forward(twin, x, mask)

    return parts if passes_trial(layer, both_ways) else Parts(found, FAILED_TRIAL)


def _why_foreign_attention(core: Any, family: Family, examiner: Examiner) -> str:
    source = sys.modules[family.module]
    registry, config = getattr(source, REGISTRY, None), getattr(core, "config", None)
    name = implementation_of(config)
    if registry is None or name not in ("sdpa", "eager"):
        return f"its attention implementation is {name}"
    examiner.watch([(source, REGISTRY, registry)], lambda: [vars(config), *tables_of(registry)])
    if unwrapped(registry.get(name)) is not (
        sdpa_attention.sdpa_attention_forward if name == "sdpa" else None
    ):
        return f"another attention function is registered as {name}"
    return examiner.why_changed(core, _SHARED_CODE)


def _activation_name(activation: Any, examiner: Examiner) -> str | None:
    kind = type(activation)
    if kind.__module__ != activations.__name__ or kind not in CODE:
        return examiner.activation_name(activation)
    if examiner.why_not_plain("", activation, (kind,)):
        return None
    # The GELUs keep the function that they call in an attribute.
    function = getattr(activation, "act", nn.functional.gelu)
    is_stock = (function.func if isinstance(function, partial) else function) is nn.functional.gelu
    is_own = isinstance(function, MethodType) and function.__func__.__module__ == kind.__module__
    return ACTIVATIONS[kind.__name__] if is_stock or is_own else None


def takes(
    parts: Parts, layout: Layout, arguments: tuple[Any, ...], keywords: dict[str, Any]
) -> bool:
    """Whether a layer can run fused, given what it is passed beside its input and mask."""
    if parts.why_unfused or any(argument is not None for argument in arguments):
        return False
    for name, value in keywords.items():
        if not (value is None or value is False or name in _IDLE_KEYWORDS):
            return False
    return not asks_for("output_attentions", parts.modules[layout.core].config, keywords)


def is_known_mask(mask: Any, parts: Parts) -> bool:
    """Eager attention adds a mask to the scores even if it is boolean."""
    is_pairs = isinstance(mask, Tensor) and mask.dim() == 4
    return is_pairs and (
        not parts.is_eager if mask.dtype == torch.bool else mask.is_floating_point()
    )


def forward(
    layer: Any,
    family: Family,
    hidden_states: Tensor,
    attention_mask: Any = None,
    *arguments: Any,
    seqfuse_offsets: Tensor | None = None,
    seqfuse_keys: RealTokens | None = None,
    **keywords: Any,
) -> Any:
    """Two operators. It runs the stock code whenever that might do anything else."""
    parts = parts_of(layer, family)
    if (
        takes(parts, family.layout, arguments, keywords)
        and not why_no_kernel(hidden_states, "multi_head_attention")
        and hidden_states.dim() == 3
        and (attention_mask is None or is_known_mask(attention_mask, parts))
    ):
        fused = partial(_fused, parts, family.layout, offsets=seqfuse_offsets, keys=seqfuse_keys)
        if checkpoint := checkpointer_of(layer):
            return checkpoint(fused, hidden_states, attention_mask)
        return fused(hidden_states, attention_mask)
    if seqfuse_offsets is not None:  # The stock code would let the samples see each other.
        raise RuntimeError("a layer was changed in the middle of a call with skip_padding")
    return type(layer).forward(layer, hidden_states, attention_mask, *arguments, **keywords)


def _fused(
    parts: Parts,
    layout: Layout,
    x: Tensor,
    mask: Tensor | None,
    offsets: Tensor | None,
    keys: RealTokens | None,
) -> Tensor:
    attention, feed_forward = operands(parts, layout, x)
    if keys:
        attention["key"], attention["key_offsets"] = keys.among(x), keys.offsets
    elif mask is not None:
        attention["keep_pairs" if mask.dtype == torch.bool else "score_bias"] = as_bias(mask, x)
    x = functional.multi_head_attention(
        x, query_offsets=offsets, training=True, add_residual=True, **attention
    )
    return functional.feed_forward(x, act_dropout_rate=0.0, training=True, **feed_forward)


def operands(parts: Parts, layout: Layout, x: Tensor) -> tuple[dict[str, Any], dict[str, Any]]:
    """The parameters and options of the two operators, for data of the dtype of `x`."""
    modules = parts.modules
    core, first, second = modules[layout.core], modules[layout.first], modules[layout.second]
    attention = {
        "d_model": x.shape[-1],
        "n_heads": weight_of(modules[layout.query]).shape[0] // core.attention_head_size,
        "head_dim": core.attention_head_size,
        "scale": core.scaling,
        "dropout": modules[layout.weight_dropout].p if core.training else 0.0,
        "output_dropout": rate_of(modules[layout.output_dropout]) if layout.output_dropout else 0.0,
        **norm_arguments(modules[layout.attention_norm], x),
    }
    for name, path in zip(("query", "key", "value", "output"), layout.linears, strict=False):
        attention[name + "_weight"] = weight_of(modules[path])
        attention[name + "_bias"] = weight_of(modules[path], "bias")
    return attention, {
        "weight1": weight_of(first),
        "weight2": weight_of(second),
        "bias1": weight_of(first, "bias"),
        "bias2": weight_of(second, "bias"),
        "activation": parts.activation,
        "dropout_rate": rate_of(modules[layout.dropout]),
        **norm_arguments(modules[layout.norm], x),
    }


def plain_parts(
    stack: Any, family: Family, arguments: tuple[Any, ...], keywords: dict[str, Any]
) -> list[Parts]:
    """Each layer's parts, if all will run fused and nothing will look between them."""
    found = []
    for layer in stack.layer:
        if role_of(layer) is not Role.TRANSFORMERS_LAYER or has_hooks(layer, records_outputs):
            return []
        parts = parts_of(layer, family)
        if not takes(parts, family.layout, arguments, keywords):
            return []
        if asks_for("output_hidden_states", parts.modules[family.layout.core].config, keywords):
            return []
        found.append(parts)
    return found


def _expected_children(layout: Layout) -> list[tuple[str, str, str, tuple[type, ...] | None]]:
    """Each submodule's path, parent, name and types, with parents first. A container has none."""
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
