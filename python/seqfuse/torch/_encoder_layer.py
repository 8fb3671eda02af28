"""TransformerEncoderLayer, as two fused blocks."""

from typing import Any

import torch
from torch import Tensor, nn

from seqfuse.torch import functional
from seqfuse.torch._attention import MultiheadAttention
from seqfuse.torch._children import (
    DROPOUTS,
    LINEARS,
    NORMS,
    activation_name,
    norm_arguments,
    rate_of,
    why_not_plain,
)
from seqfuse.torch._layers import LayerNorm
from seqfuse.torch._packing import weight_of
from seqfuse.torch._support import needs_stock
from seqfuse.torch.functional._attention import Integers, KeyValueCache

# The children of each block, and the types that it can absorb.
_BLOCKS: dict[str, dict[str, tuple[type, ...]]] = {
    "attention": {"self_attn": (MultiheadAttention,), "dropout1": DROPOUTS, "norm1": NORMS},
    "feed-forward": {
        "linear1": LINEARS,
        "dropout": DROPOUTS,
        "linear2": LINEARS,
        "dropout2": DROPOUTS,
        "norm2": NORMS,
    },
}


class TransformerEncoderLayer(nn.TransformerEncoderLayer):
    """``torch.nn.TransformerEncoderLayer``.

    Each of its two blocks is one operator, with the norm, residual and dropouts inside. A block
    reads its children at every call, and calls them one by one if any is replaced or has hooks.
    """

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.self_attn.__class__ = MultiheadAttention
        self.norm1.__class__ = self.norm2.__class__ = LayerNorm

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
        if src.is_nested and src.is_cpu and src.layout == torch.strided:
            return self._forward_nested(src, is_causal)
        extras = {"lengths": lengths, "offsets": offsets, "cache": cache}
        extras = {name: extra for name, extra in extras.items() if extra is not None}
        attention: Any = self.self_attn
        has_extras = isinstance(attention, MultiheadAttention) and attention._has_extras()
        if needs_stock("encoder_layer", src, has_extras or bool(extras)):
            return super().forward(src, src_mask, src_key_padding_mask, is_causal)

        if self.why_unfused("attention"):
            masks = {
                "attn_mask": src_mask,
                "key_padding_mask": src_key_padding_mask,
                "is_causal": is_causal,
            }
            u = self.norm1(src) if self.norm_first else src
            x = src + self.dropout1(
                self.self_attn(u, u, u, need_weights=False, **masks, **extras)[0]
            )
            x = x if self.norm_first else self.norm1(x)
        else:
            x, _ = attention._attend(
                *(src, src, src, src_key_padding_mask, src_mask, is_causal, None, cache),
                query_lengths=lengths,
                query_offsets=offsets,
                dropout=attention.dropout if attention.training else 0.0,
                output_dropout=rate_of(self.dropout1),
                training=True,
                add_residual=True,
                normalize_before=self.norm_first,
                **norm_arguments(self.norm1, src),
            )

        if self.why_unfused("feed-forward"):
            return (
                x + self._ff_block(self.norm2(x))
                if self.norm_first
                else self.norm2(x + self._ff_block(x))
            )
        return functional.feed_forward(
            x,
            weight_of(self.linear1),
            weight_of(self.linear2),
            bias1=self.linear1.bias,
            bias2=self.linear2.bias,
            activation=activation_name(self.activation),
            act_dropout_rate=rate_of(self.dropout),
            dropout_rate=rate_of(self.dropout2),
            training=True,
            normalize_before=self.norm_first,
            **norm_arguments(self.norm2, x),
        )

    def why_unfused(self, block: str) -> str:
        """Why the "attention" or "feed-forward" block cannot be one operator, if it cannot."""
        for name, types in _BLOCKS[block].items():
            if why := why_not_plain(name, self._modules.get(name), types):
                return why
        if block == "feed-forward" and activation_name(self.activation) is None:
            return "the activation is not a plain relu, gelu or silu"
        return ""

    def _forward_nested(self, src: Tensor, is_causal: bool) -> Tensor:
        """nn.TransformerEncoder strips the padding in eval mode, which leaves a packed batch."""
        if type(self.self_attn) is not MultiheadAttention:
            return torch.nested.as_nested_tensor(
                [self.forward(x, is_causal=is_causal) for x in src.unbind()]
            )
        src = src.contiguous()
        sizes = src._nested_tensor_size()
        offsets = nn.functional.pad(sizes[:, 0].cumsum(0), (1, 0))
        packed = self.forward(
            src.values().view(-1, src.size(-1)), is_causal=is_causal, offsets=offsets
        )
        return torch._nested_view_from_buffer(
            packed.flatten(),
            sizes,
            src._nested_tensor_strides(),
            src._nested_tensor_storage_offsets(),
        )
