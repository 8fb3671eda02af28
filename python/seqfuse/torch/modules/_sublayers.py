"""The blocks of torch.nn's two Transformer layers, each as one operator if it is the known one."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from seqfuse.torch import functional
from seqfuse.torch._internals import (
    ATTENTION_BLOCK,
    CROSS_ATTENTION_BLOCK,
    FEED_FORWARD_BLOCK,
    children_of,
    weight_of,
)
from seqfuse.torch.dispatch._routing import lacks_kernel
from seqfuse.torch.guard._attachment import Role, role_of
from seqfuse.torch.guard._known_code import KnownCode
from seqfuse.torch.modules import _fast_path
from seqfuse.torch.modules._adapters import Adapters, base_of, is_lora, why_not_plain
from seqfuse.torch.modules._attention import Heads, has_extras, ignores_is_causal
from seqfuse.torch.modules._blocks import (
    ATTENTIONS,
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

TRANSFORMER_LAYERS = (nn.TransformerEncoderLayer, nn.TransformerDecoderLayer)

# The extras of MultiheadAttention.forward that have another name in the operator.
_SLOTS = {"lengths": "query_lengths", "offsets": "query_offsets"}


class Sublayer(NamedTuple):
    """A block's stock method, and the names of its children."""

    name: str
    method: str
    code: KnownCode
    norm: str
    dropout: str
    attention: str | None


def _children_of(sublayer: Sublayer) -> dict[str, tuple[type, ...]]:
    """With the types that the operator can stand for."""
    around = {sublayer.dropout: DROPOUTS, sublayer.norm: NORMS}
    if sublayer.attention:
        return {sublayer.attention: ATTENTIONS, **around}
    return {"linear1": LINEARS, "dropout": DROPOUTS, "linear2": LINEARS, **around}


def _sublayers(kind: type, *blocks: tuple[str, str, str | None]) -> tuple[Sublayer, ...]:
    return tuple(
        Sublayer(name, method, KnownCode(kind, [method]), f"norm{i}", f"dropout{i}", attention)
        for i, (name, method, attention) in enumerate(blocks, 1)
    )


_ATTENTION = "attention", ATTENTION_BLOCK, "self_attn"
_CROSS_ATTENTION = "cross attention", CROSS_ATTENTION_BLOCK, "multihead_attn"
_FEED_FORWARD = "feed-forward", FEED_FORWARD_BLOCK, None
_OF_ENCODER = _sublayers(nn.TransformerEncoderLayer, _ATTENTION, _FEED_FORWARD)
_OF_DECODER = _sublayers(nn.TransformerDecoderLayer, _ATTENTION, _CROSS_ATTENTION, _FEED_FORWARD)


def _sublayers_of(layer: nn.Module) -> tuple[Sublayer, ...]:
    return _OF_DECODER if isinstance(layer, nn.TransformerDecoderLayer) else _OF_ENCODER


class Blocks(NamedTuple):
    sublayers: tuple[Sublayer, ...]
    why_unfused: tuple[str, ...]  # For each of them.
    activation: str | None
    has_fast_path: bool = False  # It is a stock encoder layer, with the settings for that.
    differs_on_fast_path: bool = False  # Whatever the masks are, as that passes over its children.
    adapters: Adapters = Adapters()  # Of the feed-forward block.


class Attending(NamedTuple):
    """What a call gives one attention block."""

    mask: Tensor | None
    padding: Tensor | None
    is_causal: bool
    extras: dict[str, Any]  # MultiheadAttention's.
    memory: Tensor | None = None  # For cross attention.


def given(**extras: Any) -> dict[str, Any]:
    return {name: extra for name, extra in extras.items() if extra is not None}


def has_extra_attention(layer: nn.Module) -> bool:
    """The stock layer would pass over its attention's extras."""
    children = children_of(layer)
    return any(has_extras(children.get(s.attention or "")) for s in _sublayers_of(layer))


def is_left_to_stock(layer: nn.Module, x: Tensor) -> bool:
    lacks = lacks_kernel(x, "multi_head_attention") or lacks_kernel(x, "feed_forward")
    return lacks and not has_extra_attention(layer)


def blocks_of(layer: nn.Module) -> Blocks:
    return examined(layer, _examine)


def children_of_blocks(layer: nn.Module) -> Iterator[tuple[str, str, list[nn.Module]]]:
    """Each block's name, why it is not fused, and the children that its operator stands for."""
    blocks, children = blocks_of(layer), dict(layer.named_children())
    for sublayer, why in zip(blocks.sublayers, blocks.why_unfused, strict=True):
        yield sublayer.name, why, [children[n] for n in _children_of(sublayer) if n in children]


def _examine(layer: Any, examiner: Examiner) -> Blocks:
    sublayers, reasons = _sublayers_of(layer), []
    for sublayer in sublayers:
        why = examiner.why_changed(layer, sublayer.code)
        for name, kinds in _children_of(sublayer).items():
            why = why or why_not_plain(examiner, name, children_of(layer).get(name), kinds)
        reasons.append(why)
    activation = examiner.activation_name(layer.activation)
    if activation is None:
        reasons[-1] = reasons[-1] or "the activation is not a plain relu, gelu or silu"
    try:
        adapters = Adapters() if reasons[-1] else _adapters_of(layer)
    except ValueError as error:
        adapters, reasons[-1] = Adapters(), str(error)
    blocks = Blocks(sublayers, tuple(reasons), activation, adapters=adapters)

    def both_ways(twin: Any, generator: torch.Generator) -> Iterator[tuple[Tensor, Tensor]]:
        x, memory = random_values(generator, 2, 3, 3, twin.self_attn.embed_dim)
        padding = torch.ones(3, 3, dtype=torch.bool, device="cpu").triu(1)
        own, cross = Attending(None, padding, False, {}), Attending(None, None, False, {}, memory)
        twins = blocks._replace(adapters=_adapters_of(twin))
        if sublayers is _OF_DECODER:
            yield run_blocks(twin, twins, x, own, cross), twin(x, memory, None, None, padding)
        else:
            twin.activation_relu_or_gelu = 0  # Keeps it off the fast path, which knows only two.
            yield run_blocks(twin, twins, x, own), twin(x, None, padding)

    # A trial would run the user's own children, and stock knows nothing of our extras.
    has_trial = role_of(layer) is Role.LAYER and not any(reasons) and not has_extra_attention(layer)
    if has_trial and not passes_trial(layer, both_ways):
        blocks = Blocks(sublayers, (FAILED_TRIAL,) * len(sublayers), None)
    if role_of(layer) is not Role.LAYER or has_extra_attention(layer):
        return blocks
    if not isinstance(layer, nn.TransformerEncoderLayer) or not _fast_path.suits_layer(layer):
        return blocks
    differs = (
        any(blocks.why_unfused)
        or any(child.training or is_lora(child) for child in layer.children())
        or activation != _fast_path.ACTIVATIONS[layer.activation_relu_or_gelu]
        or not _fast_path.suits_attention(layer.self_attn)
    )
    return Blocks(sublayers, blocks.why_unfused, blocks.activation, True, differs, blocks.adapters)


def _adapters_of(layer: Any) -> Adapters:
    return Adapters.of({"weight1": layer.linear1, "weight2": layer.linear2})


def run_blocks(layer: Any, blocks: Blocks, x: Tensor, *attending: Attending) -> Tensor:
    """The whole layer. A block that is not fused calls its children."""
    children = children_of(layer)
    for index, sublayer in enumerate(blocks.sublayers):
        call = attending[index] if sublayer.attention else None
        if blocks.why_unfused[index]:
            norm = getattr(layer, sublayer.norm)
            y = _call_children(layer, sublayer, norm(x) if layer.norm_first else x, call)
            x = x + y if layer.norm_first else norm(x + y)
            continue
        around = norm_arguments(children[sublayer.norm], x)
        around |= {"normalize_before": layer.norm_first, "training": True}
        rate = rate_of(children[sublayer.dropout])
        if sublayer.attention and call:
            attention = children[sublayer.attention]
            if call.is_causal and _ignores_is_causal(layer, attention, x, call, around):
                call = Attending(call.mask, call.padding, False, call.extras, call.memory)
            x = _attend(attention, x, call, around | {"output_dropout": rate})
        else:
            around |= blocks.adapters.options | blocks.adapters.tensors()
            x = _feed_forward(children, x, blocks.activation, around | {"dropout_rate": rate})
    return x


def _ignores_is_causal(
    layer: Any, attention: Any, x: Tensor, call: Attending, norm: dict[str, Any]
) -> bool:
    masks = _masks_for_child(layer, x, call)
    before = (norm["norm_scale"], norm["norm_shift"]) if layer.norm_first else ()
    is_plain = call.memory is None and not call.extras
    return is_plain and ignores_is_causal(attention, x, masks, *before)


def _masks_for_child(layer: Any, x: Tensor, call: Attending) -> list[Tensor | None]:
    """The stock encoder layer turns boolean ones into floats, and the decoder layer does not."""
    converts = isinstance(layer, nn.TransformerEncoderLayer)
    return [
        torch.zeros_like(mask, dtype=x.dtype).masked_fill_(mask, -torch.inf)
        if converts and mask is not None and mask.dtype == torch.bool
        else mask
        for mask in (call.mask, call.padding)
    ]


def _call_children(layer: Any, sublayer: Sublayer, x: Tensor, call: Attending | None) -> Tensor:
    block = getattr(layer, sublayer.method)  # It may be the user's, so it is called as stock does.
    if not (sublayer.attention and call):
        return block(x)
    if not call.extras and isinstance(layer, nn.TransformerEncoderLayer):
        return block(x, *_masks_for_child(layer, x, call), is_causal=call.is_causal)
    if not call.extras:
        inputs = (x,) if call.memory is None else (x, call.memory)
        return block(*inputs, call.mask, call.padding, call.is_causal)
    keys = x if call.memory is None else call.memory
    masks = {"attn_mask": call.mask, "key_padding_mask": call.padding, "is_causal": call.is_causal}
    attention = getattr(layer, sublayer.attention)
    y, _ = attention(x, keys, keys, need_weights=False, **masks, **call.extras)
    return getattr(layer, sublayer.dropout)(y)


def _attend(attention: Any, x: Tensor, call: Attending, arguments: dict[str, Any]) -> Tensor:
    keys = x if call.memory is None else call.memory
    arguments |= {_SLOTS.get(name, name): extra for name, extra in call.extras.items()}
    arguments |= {"dropout": attention.dropout if attention.training else 0.0, "add_residual": True}
    heads = Heads.of(attention)
    return heads.attend(x, keys, keys, call.padding, call.mask, call.is_causal, None, **arguments)[
        0
    ]


def _feed_forward(
    children: dict[str, Any], x: Tensor, activation: str | None, arguments: dict[str, Any]
) -> Tensor:
    first, second = base_of(children["linear1"]), base_of(children["linear2"])
    return functional.feed_forward(
        x,
        weight_of(first),
        weight_of(second),
        bias1=weight_of(first, "bias"),
        bias2=weight_of(second, "bias"),
        activation=activation,
        act_dropout_rate=rate_of(children["dropout"]),
        **arguments,
    )
