"""TransformerEncoderLayer as two fused blocks, and the stock stack around it."""

from typing import Any

import torch
from torch import Tensor, nn

from seqfuse.torch._attachment import attach
from seqfuse.torch._attention import MultiheadAttention, is_packed
from seqfuse.torch._frozen import FrozenWeight
from seqfuse.torch._internals import stand_in, unnest
from seqfuse.torch._layers import LayerNorm
from seqfuse.torch._routing import is_slow_float64
from seqfuse.torch._sublayers import (
    Attending,
    blocks_of,
    given,
    has_extra_attention,
    is_left_to_stock,
    run_blocks,
)
from seqfuse.torch.functional._attention import Integers, KeyValueCache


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
        extras = given(lengths=lengths, offsets=offsets, cache=cache)
        if not extras and is_left_to_stock(self, src):
            return nn.TransformerEncoderLayer.forward(
                self, src, src_mask, src_key_padding_mask, is_causal
            )
        call = Attending(src_mask, src_key_padding_mask, is_causal, extras)
        return run_blocks(self, blocks_of(self), src, call)


def _forward_nested(layer: Any, src: Tensor, is_causal: bool) -> Tensor:
    """nn.TransformerEncoder strips the padding in eval mode, which leaves a packed batch."""
    blocks = blocks_of(layer)
    if blocks.why_unfused[0]:
        call = Attending(None, None, is_causal, {})
        samples = [run_blocks(layer, blocks, x[None], call)[0] for x in src.unbind()]
        return torch.nested.as_nested_tensor(samples)
    if is_slow_float64(src) and not (is_causal or has_extra_attention(layer)):
        return nn.TransformerEncoderLayer.forward(layer, src)
    tokens, offsets, nest = unnest(src)
    call = Attending(None, None, is_causal, {"offsets": offsets})
    return nest(run_blocks(layer, blocks, tokens, call))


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
