"""A stack of fused layers that spends less on padding."""

from typing import Any

import torch
from torch import Tensor

from seqfuse.torch._hugging_face._layer import Converted, RealTokens, plain_parts
from seqfuse.torch._operators import is_tracing
from seqfuse.torch._support import why_stock

SKIPS_PADDING = "_seqfuse_skips_padding"

# Estimates of the padding, in tokens and as a share, that repays gathering the real tokens.
_LEAST_PADDING = 64
_LEAST_SHARE = 1 / 8


class PackingStack(Converted):
    """Projects keys and values for the real tokens alone, since no query sees the others.

    If it skips padding, the whole of each layer runs on those, and the output is zero elsewhere.
    """

    def forward(
        self, hidden_states: Tensor, attention_mask: Any = None, *arguments: Any, **keywords: Any
    ) -> Any:
        real = self._real_tokens(hidden_states, attention_mask, keywords)
        if real is None or SKIPS_PADDING not in vars(self):
            keywords |= {"seqfuse_keys": real} if real else {}
            return self.stock_forward(hidden_states, attention_mask, *arguments, **keywords)
        result = self.stock_forward(
            real.among(hidden_states), None, *arguments, seqfuse_offsets=real.offsets, **keywords
        )
        rows, batch = result.last_hidden_state[0], hidden_states.shape[:2]
        padded = rows.new_zeros(batch.numel(), rows.shape[1]).index_copy_(0, real.places, rows)
        result.last_hidden_state = padded.unflatten(0, batch)
        return result

    def _real_tokens(self, x: Tensor, mask: Any, keywords: dict[str, Any]) -> RealTokens | None:
        """None if the mask is more than padding, or the padding is needed or not worth removing."""
        skips = SKIPS_PADDING in vars(self)
        if not isinstance(mask, Tensor) or is_tracing() or why_stock(x):
            return None
        # On a GPU, counting the tokens would wait for the device.
        if not (skips or (x.is_cpu and x.shape[:2].numel() > _LEAST_PADDING)):
            return None
        real = _keys_seen(mask, x) if plain_parts(self, keywords) else None
        if real is None or not (skips or _is_worth_packing_keys(real)):
            return None
        return RealTokens.of(real)


def _keys_seen(mask: Tensor, x: Tensor) -> Tensor | None:
    """[batch, tokens], if the mask does nothing but hide some keys from all queries."""
    if mask.dim() != 4 or mask.numel() == 0 or mask.requires_grad:
        return None
    row = mask[:, :1, :1]
    seen = row if mask.dtype == torch.bool else row == 0
    only_hides = mask.dtype == torch.bool or bool(
        (seen | (row <= torch.finfo(mask.dtype).min)).all()
    )
    if only_hides and torch.equal(mask, row.expand_as(mask)):
        return seen[:, 0, 0].expand(x.shape[:2])
    return None


def _is_worth_packing_keys(real: Tensor) -> bool:
    lengths = real.sum(1).tolist()
    padding = real.numel() - sum(lengths)
    # Under a finite additive mask, a sample that is all padding attends to all of it.
    return all(lengths) and padding >= max(_LEAST_PADDING, _LEAST_SHARE * real.numel())
