"""The modules that wrap one function: embedding, the norms, the linear layer and dropout.

Here and in the other modules, ``forward`` also serves a converted instance of the stock class.
"""

from typing import Any

from torch import Tensor, nn

from seqfuse._native import is_dense_on_cpu
from seqfuse.torch import functional
from seqfuse.torch._internals import is_tracing, weight_of
from seqfuse.torch._thresholds import BREAK_EVEN, LEAST_DROPPED, LEAST_DROPPED_WIDTH
from seqfuse.torch.dispatch._routing import (
    ORDINARY_TENSORS,
    SURVEYED,
    is_eager_training,
    lacks_kernel,
)
from seqfuse.torch.frozen._weight import FLOATS, values_of
from seqfuse.torch.functional._norms import normalize
from seqfuse.torch.modules._products import linear_like_stock, stock_is_quicker
from seqfuse.torch.modules._sharding import Shardable, Split
from seqfuse.torch.stored._format1 import Stored


def _weight_for(input: Tensor, weight: Tensor) -> Tensor:
    """A subclass, as a jagged batch, may read a frozen weight without letting it unpack itself."""
    return weight if type(input) in ORDINARY_TENSORS else values_of(weight)


def _is_small_lookup(input: Tensor, weight: Tensor) -> bool:
    """Its backward pass writes the whole table, and reads a row for each index."""
    if not (is_eager_training() and type(weight) is nn.Parameter and weight.dim() == 2):
        return False
    rows, width = weight.shape
    return (rows + input.numel()) * width < BREAK_EVEN["embedding"]


def _is_small_norm(input: Tensor) -> bool:
    return is_eager_training() and input.numel() < BREAK_EVEN["layer_norm"]


class Embedding(Stored, Shardable, nn.Embedding):
    """``torch.nn.Embedding``. With ``keep_table``, ``max_norm`` leaves the table unchanged.

    With ``nranks`` and ``ring_id``, each rank holds a block of the rows.
    """

    keep_table = False

    def __init__(
        self,
        *arguments: Any,
        keep_table: bool = False,
        nranks: int = 1,
        ring_id: int = -1,
        **keywords: Any,
    ) -> None:
        nn.Embedding.__init__(self, *arguments, **keywords)
        self.keep_table = keep_table
        self._shard_parameters(nranks, ring_id, num_embeddings=self.num_embeddings)

    def forward(self, input: Tensor) -> Tensor:
        weight = weight_of(self)
        embedding: Any = functional.embedding
        extras: dict[str, Any] = {}
        if isinstance(self, Embedding) and self._has_extras():
            extras = {"keep_table": self.keep_table, **self._sharding()}
        elif (
            lacks_kernel(weight, "embedding")
            or type(input) not in ORDINARY_TENSORS
            or input.is_nested
            or weight.dtype not in FLOATS
            or (_is_small_lookup(input, weight) and not isinstance(self, Embedding))
        ):
            embedding, weight = nn.functional.embedding, _weight_for(input, weight)
        return embedding(
            input,
            weight,
            self.padding_idx,
            self.max_norm,
            self.norm_type,
            self.scale_grad_by_freq,
            self.sparse,
            **extras,
        )

    def _has_extras(self) -> bool:
        return self.keep_table or self.ring_id != -1

    def _splits(self) -> dict[str, Split]:
        return {"weight": (0, 1)}

    def extra_repr(self) -> str:
        return super().extra_repr() + (", keep_table=True" if self.keep_table else "")


class LayerNorm(Stored, nn.LayerNorm):
    """``torch.nn.LayerNorm``, of ``input + residual`` if that is given."""

    def forward(self, input: Tensor, *, residual: Tensor | None = None) -> Tensor:
        if residual is None and (
            lacks_kernel(input, "layer_norm")
            or (_is_small_norm(input) and not isinstance(self, LayerNorm))
        ):
            return nn.LayerNorm.forward(self, input)
        scale, shift = weight_of(self), weight_of(self, "bias")
        return normalize(input, self.normalized_shape, scale, shift, self.eps, False, residual)


class RMSNorm(Stored, nn.RMSNorm):
    """``torch.nn.RMSNorm``, of ``x + residual`` if that is given."""

    def forward(self, x: Tensor, *, residual: Tensor | None = None) -> Tensor:
        if residual is None and lacks_kernel(x, "layer_norm"):
            return nn.RMSNorm.forward(self, x)
        return functional.rms_norm(
            x, self.normalized_shape, weight_of(self), self.eps, residual=residual
        )


class Linear(Stored, nn.Linear):
    """``torch.nn.Linear``."""

    def forward(self, input: Tensor) -> Tensor:
        weight, bias = weight_of(self), weight_of(self, "bias")
        steps_aside = stock_is_quicker(input, weight) and not isinstance(self, Linear)
        y = NotImplemented if steps_aside else linear_like_stock(input, weight, bias)
        if y is not NotImplemented:
            return y
        return nn.functional.linear(input, _weight_for(input, weight), bias)


def dropout_forward(self: nn.Dropout, input: Tensor) -> Tensor:
    """For a converted nn.Dropout. A compiler gets the stock one, which it fuses."""
    if not self.training:
        return input
    is_ours = (
        not (self.inplace or is_tracing())
        and is_dense_on_cpu(input, SURVEYED)
        and input.numel() >= LEAST_DROPPED
        and input.size(-1) >= LEAST_DROPPED_WIDTH
        and input.is_contiguous()
        and input.dim() <= 5
        and 0 < self.p < 1
    )
    return functional.dropout(input, self.p) if is_ours else nn.Dropout.forward(self, input)
