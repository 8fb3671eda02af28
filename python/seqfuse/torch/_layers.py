"""The modules that wrap one function: embedding, the norms and the linear layer."""

from typing import Any

from torch import Tensor, nn

from seqfuse.torch import functional
from seqfuse.torch._packing import Freezable, weight_of
from seqfuse.torch._sharding import Shardable, Split


class Embedding(Shardable, nn.Embedding):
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
        return functional.embedding(
            input,
            weight_of(self),
            self.padding_idx,
            self.max_norm,
            self.norm_type,
            self.scale_grad_by_freq,
            self.sparse,
            keep_table=self.keep_table,
            **self._sharding(),
        )

    def _has_extras(self) -> bool:
        return self.keep_table or self.ring_id != -1

    def _splits(self) -> dict[str, Split]:
        return {"weight": (0, 1)}

    def extra_repr(self) -> str:
        return super().extra_repr() + (", keep_table=True" if self.keep_table else "")


class LayerNorm(nn.LayerNorm):
    """``torch.nn.LayerNorm``, of ``input + residual`` if that is given."""

    def forward(self, input: Tensor, *, residual: Tensor | None = None) -> Tensor:
        return functional.layer_norm(
            input,
            self.normalized_shape,
            weight_of(self),
            weight_of(self, "bias"),
            self.eps,
            residual=residual,
        )


class RMSNorm(nn.RMSNorm):
    """``torch.nn.RMSNorm``, of ``x + residual`` if that is given."""

    def forward(self, x: Tensor, *, residual: Tensor | None = None) -> Tensor:
        return functional.rms_norm(
            x, self.normalized_shape, weight_of(self), self.eps, residual=residual
        )


class Linear(Freezable, nn.Linear):
    """``torch.nn.Linear``. ``freeze`` also puts it inside the blocks whose weights it packs."""

    def forward(self, input: Tensor) -> Tensor:
        return functional.linear(input, weight_of(self), weight_of(self, "bias"))

    def _packable(self) -> dict[str, tuple[int, bool]]:
        return {"weight": (1, False)}
