"""A stack of fused layers that skips padding."""

from typing import Any

import torch
from torch import Tensor, nn

from seqfuse.torch import functional
from seqfuse.torch._hugging_face._layer import Converted, plain_parts
from seqfuse.torch._operators import is_tracing
from seqfuse.torch._support import why_stock


class PackingStack(Converted):
    """Runs the layers on the real tokens alone. The output is zero at the others."""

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
            or not plain_parts(self, keywords)
        ):
            return None
        row = mask[:, :1, :1]
        real = row if mask.dtype == torch.bool else row == 0
        only_hides = mask.dtype == torch.bool or bool(
            (real | (row <= torch.finfo(mask.dtype).min)).all()
        )
        if only_hides and torch.equal(mask, row.expand_as(mask)):
            return real[:, 0, 0].expand(x.shape[:2])
        return None
