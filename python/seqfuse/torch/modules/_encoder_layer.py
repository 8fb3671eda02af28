"""TransformerEncoderLayer as two fused blocks."""

from typing import Any

import torch
from torch import Tensor, nn

from seqfuse.torch._internals import CAN_UNNEST, unnest
from seqfuse.torch.dispatch._routing import is_slow_float64
from seqfuse.torch.functional._attention import Integers, KeyValueCache
from seqfuse.torch.guard._attachment import attach
from seqfuse.torch.modules._attention import MultiheadAttention, is_packed
from seqfuse.torch.modules._fast_path import (
    hidden_by,
    hidden_by_sum,
    is_float,
    is_only_causal,
    suits_call,
    weights_of,
)
from seqfuse.torch.modules._layers import LayerNorm
from seqfuse.torch.modules._sublayers import (
    Attending,
    Blocks,
    blocks_of,
    given,
    has_extra_attention,
    is_left_to_stock,
    run_blocks,
)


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
        extras = given(lengths=lengths, offsets=offsets, cache=cache)
        stock = nn.TransformerEncoderLayer.forward
        if not (extras or is_packed(src)) and is_left_to_stock(self, src):
            return stock(self, src, src_mask, src_key_padding_mask, is_causal)
        blocks = blocks_of(self)
        masks: tuple[Any, Any] = src_mask, src_key_padding_mask
        if (
            blocks.has_fast_path
            and (blocks.differs_on_fast_path or is_causal or any(map(is_float, masks)))
            and not extras
            and suits_call(src, weights_of(self))
        ):
            if blocks.differs_on_fast_path:
                return stock(self, src, src_mask, src_key_padding_mask, is_causal)
            if all(map(is_float, masks)):
                extras, masks = {"hide_pairs": hidden_by_sum(*masks)}, (None, None)
            if not (is_causal and is_only_causal(*masks)):
                masks, is_causal = (hidden_by(masks[0]), hidden_by(masks[1])), False
        if is_packed(src):
            return _forward_nested(self, blocks, src, is_causal)
        return run_blocks(self, blocks, src, Attending(*masks, is_causal, extras))


def _forward_nested(layer: Any, blocks: Blocks, src: Tensor, is_causal: bool) -> Tensor:
    """nn.TransformerEncoder strips the padding in eval mode, which leaves a packed batch."""
    if blocks.why_unfused[0] or not CAN_UNNEST:
        call = Attending(None, None, is_causal, {})
        samples = [run_blocks(layer, blocks, x[None], call)[0] for x in src.unbind()]
        return torch.nested.as_nested_tensor(samples)
    if is_slow_float64(src) and not (is_causal or has_extra_attention(layer)):
        return nn.TransformerEncoderLayer.forward(layer, src)
    tokens, offsets, nest = unnest(src)
    is_causal = is_causal and isinstance(layer.self_attn, MultiheadAttention)  # Stock ignores it.
    call = Attending(None, None, is_causal, {"offsets": offsets})
    return nest(run_blocks(layer, blocks, tokens, call))
