"""TransformerDecoderLayer as three fused blocks."""

from typing import Any

from torch import Tensor, nn

from seqfuse._native import ArgumentError
from seqfuse.torch.functional._attention import Integers, KeyValueCache
from seqfuse.torch.guard._attachment import attach
from seqfuse.torch.modules._attention import MultiheadAttention, no_keys
from seqfuse.torch.modules._layers import LayerNorm
from seqfuse.torch.modules._sublayers import (
    Attending,
    blocks_of,
    given,
    is_left_to_stock,
    run_blocks,
)


class TransformerDecoderLayer(nn.TransformerDecoderLayer):
    """``torch.nn.TransformerDecoderLayer``.

    Each of its three blocks is one operator, with the norm, residual and dropouts inside. A block
    reads its children at every call, and calls them one by one if any is replaced or has hooks.
    """

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.self_attn.__class__ = self.multihead_attn.__class__ = MultiheadAttention
        self.norm1.__class__ = self.norm2.__class__ = self.norm3.__class__ = LayerNorm
        attach(self)  # To remember its examination in.

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        attach(self)

    def forward(
        self,
        tgt: Tensor,
        memory: Tensor | None,
        tgt_mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
        tgt_key_padding_mask: Tensor | None = None,
        memory_key_padding_mask: Tensor | None = None,
        tgt_is_causal: bool = False,
        memory_is_causal: bool = False,
        *,
        lengths: Integers = None,
        offsets: Integers = None,
        cache: KeyValueCache | None = None,
        memory_lengths: Integers = None,
        memory_offsets: Integers = None,
        memory_cache: KeyValueCache | None = None,
    ) -> Tensor:
        """The extras are ``MultiheadAttention``'s, for the target and for the memory.

        Once ``memory_cache`` holds the memory's keys, pass None for ``memory``.
        """
        of_target = given(lengths=lengths, offsets=offsets)
        own = of_target | given(cache=cache)
        cross = of_target | given(
            key_lengths=memory_lengths, key_offsets=memory_offsets, cache=memory_cache
        )
        if memory is None:
            if memory_cache is None:
                raise ArgumentError("memory may be None only with a memory_cache")
            memory, _ = no_keys(self.multihead_attn, tgt, memory_cache)
        if not (own or cross) and is_left_to_stock(self, tgt):
            masks = tgt_mask, memory_mask, tgt_key_padding_mask, memory_key_padding_mask
            return nn.TransformerDecoderLayer.forward(
                self, tgt, memory, *masks, tgt_is_causal, memory_is_causal
            )
        return run_blocks(
            self,
            blocks_of(self),
            tgt,
            Attending(tgt_mask, tgt_key_padding_mask, tgt_is_causal, own),
            Attending(memory_mask, memory_key_padding_mask, memory_is_causal, cross, memory),
        )
