"""TransformerEncoderLayer as two fused blocks, and the stock stack around it."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from seqfuse.torch import functional
from seqfuse.torch._attachment import Role, attach, role_of
from seqfuse.torch._attention import Heads, MultiheadAttention, has_extras, is_packed
from seqfuse.torch._blocks import (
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
from seqfuse.torch._frozen import FrozenWeight
from seqfuse.torch._internals import (
    ATTENTION_BLOCK,
    FEED_FORWARD_BLOCK,
    call_attention_block,
    call_feed_forward_block,
    children_of,
    stand_in,
    unnest,
    weight_of,
)
from seqfuse.torch._known_code import KnownCode
from seqfuse.torch._layers import LayerNorm
from seqfuse.torch._routing import lacks_kernel
from seqfuse.torch.functional._attention import Integers, KeyValueCache

# Each block's stock method, and its children with the types that it can absorb.
_ATTENTION = (
    KnownCode(nn.TransformerEncoderLayer, [ATTENTION_BLOCK]),
    {"self_attn": ATTENTIONS, "dropout1": DROPOUTS, "norm1": NORMS},
)
_FEED_FORWARD = (
    KnownCode(nn.TransformerEncoderLayer, [FEED_FORWARD_BLOCK]),
    {
        "linear1": LINEARS,
        "dropout": DROPOUTS,
        "linear2": LINEARS,
        "dropout2": DROPOUTS,
        "norm2": NORMS,
    },
)


class Blocks(NamedTuple):
    """Why each of a layer's blocks cannot be one operator, if it cannot."""

    attention: str
    feed_forward: str
    activation: str | None


class TransformerEncoderLayer(nn.TransformerEncoderLayer):
    """``torch.nn.TransformerEncoderLayer``.

    Each of its two blocks is one operator, with the norm, residual and dropouts inside. A block
    reads its children at every call, and calls them one by one if any is replaced or has hooks.
    """

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.self_attn.__class__ = MultiheadAttention
        self.norm1.__class__ = self.norm2.__class__ = LayerNorm
        attach(self)  # To remember its examination in.

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        attach(self)

    def forward(
        self,
        src: Tensor,
        src_mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool = False,
        *,
        lengths: Integers = None,
        offsets: Integers = None,
        cache: KeyValueCache | None = None,
    ) -> Tensor:
        """The extras are ``MultiheadAttention``'s. Rows past ``lengths`` are of no use."""
        if is_packed(src):
            return _forward_nested(self, src, is_causal)
        extras: dict[str, Any] = {"lengths": lengths, "offsets": offsets, "cache": cache}
        extras = {name: extra for name, extra in extras.items() if extra is not None}
        if not (extras or has_extras(children_of(self)["self_attn"])) and (
            lacks_kernel(src, "multi_head_attention") or lacks_kernel(src, "feed_forward")
        ):
            return nn.TransformerEncoderLayer.forward(
                self, src, src_mask, src_key_padding_mask, is_causal
            )
        return _forward(
            self, blocks_of(self), src, src_mask, src_key_padding_mask, is_causal, extras
        )


def blocks_of(layer: nn.Module) -> Blocks:
    return examined(layer, _examine)


def children_of_blocks(layer: nn.Module) -> Iterator[tuple[str, str, list[nn.Module]]]:
    """Each block's name, why it is not fused, and the children that its operator stands for."""
    blocks, children = blocks_of(layer), dict(layer.named_children())
    for name, why, (_, kinds) in (
        ("attention", blocks.attention, _ATTENTION),
        ("feed-forward", blocks.feed_forward, _FEED_FORWARD),
    ):
        yield name, why, [children[child] for child in kinds if child in children]


def _examine(layer: Any, examiner: Examiner) -> Blocks:
    reasons = []
    for code, children in (_ATTENTION, _FEED_FORWARD):
        why = examiner.why_changed(layer, code)
        for name, kinds in children.items():
            why = why or examiner.why_not_plain(name, children_of(layer).get(name), kinds)
        reasons.append(why)
    activation = examiner.activation_name(layer.activation)
    if activation is None:
        reasons[1] = reasons[1] or "the activation is not a plain relu, gelu or silu"
    blocks = Blocks(reasons[0], reasons[1], activation)

    def both_ways(twin: Any, generator: torch.Generator) -> Iterator[tuple[Tensor, Tensor]]:
        x = random_values(generator, 3, 3, twin.self_attn.embed_dim)
        padding = torch.ones(3, 3, dtype=torch.bool, device="cpu").triu(1)
        twin.activation_relu_or_gelu = 0  # Keeps it off the fast path, which knows only two.
        yield _forward(twin, blocks, x, None, padding, False, {}), twin(x, None, padding)

    # A trial would run the user's own children, and stock knows nothing of our extras.
    has_trial = (
        role_of(layer) is Role.LAYER and not any(reasons) and not has_extras(layer.self_attn)
    )
    if has_trial and not passes_trial(layer, both_ways):
        return Blocks(FAILED_TRIAL, FAILED_TRIAL, None)
    return blocks


def _forward(
    layer: Any,
    unfused: Blocks,
    src: Tensor,
    mask: Tensor | None,
    padding: Tensor | None,
    is_causal: bool,
    extras: dict[str, Any],
) -> Tensor:
    children, norm_first = children_of(layer), layer.norm_first
    attention = children["self_attn"]
    if unfused.attention:
        u = layer.norm1(src) if norm_first else src
        if extras:
            masks = {"attn_mask": mask, "key_padding_mask": padding, "is_causal": is_causal}
            x = src + layer.dropout1(attention(u, u, u, need_weights=False, **masks, **extras)[0])
        else:
            x = src + call_attention_block(layer, u, mask, padding, is_causal=is_causal)
        x = x if norm_first else layer.norm1(x)
    else:
        x, _ = Heads.of(attention).attend(
            *(src, src, src, padding, mask, is_causal, None, extras.get("cache")),
            query_lengths=extras.get("lengths"),
            query_offsets=extras.get("offsets"),
            dropout=attention.dropout if attention.training else 0.0,
            output_dropout=rate_of(children["dropout1"]),
            training=True,
            add_residual=True,
            normalize_before=norm_first,
            **norm_arguments(children["norm1"], src),
        )

    if unfused.feed_forward:
        if norm_first:
            return x + call_feed_forward_block(layer, layer.norm2(x))
        return layer.norm2(x + call_feed_forward_block(layer, x))
    first, second = children["linear1"], children["linear2"]
    return functional.feed_forward(
        x,
        weight_of(first),
        weight_of(second),
        bias1=weight_of(first, "bias"),
        bias2=weight_of(second, "bias"),
        activation=unfused.activation,
        act_dropout_rate=rate_of(children["dropout"]),
        dropout_rate=rate_of(children["dropout2"]),
        training=True,
        normalize_before=norm_first,
        **norm_arguments(children["norm2"], x),
    )


def _forward_nested(layer: Any, src: Tensor, is_causal: bool) -> Tensor:
    """nn.TransformerEncoder strips the padding in eval mode, which leaves a packed batch."""
    unfused = blocks_of(layer)
    if unfused.attention:
        samples = [
            _forward(layer, unfused, x[None], None, None, is_causal, {})[0] for x in src.unbind()
        ]
        return torch.nested.as_nested_tensor(samples)
    tokens, offsets, nest = unnest(src)
    return nest(_forward(layer, unfused, tokens, None, None, is_causal, {"offsets": offsets}))


class _Layers(tuple[nn.Module, ...]):
    """Iterating gives the layers themselves, and indexing gives one without its frozen weights."""

    def __getitem__(self, index: Any) -> Any:
        return stand_in(super().__getitem__(index), _without_values)


def _without_values(weight: Tensor) -> Tensor:
    frozen = type(weight) is FrozenWeight
    return weight.new_empty(0, requires_grad=weight.requires_grad) if frozen else weight


def frozen_stack_forward(
    self: nn.TransformerEncoder,
    src: Tensor,
    mask: Tensor | None = None,
    src_key_padding_mask: Tensor | None = None,
    is_causal: bool | None = None,
) -> Tensor:
    """The stock code strips padding only if its first layer's weights are no tensor subclass."""
    stack = self
    if src_key_padding_mask is not None and not torch.compiler.is_dynamo_compiling():
        stack = object.__new__(type(self))
        vars(stack).update(vars(self), layers=_Layers(self.layers))
    return nn.TransformerEncoder.forward(stack, src, mask, src_key_padding_mask, is_causal)
