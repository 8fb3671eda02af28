"""GRU and GRUCell."""

from typing import Any, ClassVar

from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from seqfuse.torch.dispatch import _operators
from seqfuse.torch.modules._recurrent import (
    LayersWithExtras,
    Lengths,
    WithExtras,
    run_cell,
    run_layers,
)

_NORMS = {None: {}, "each_product": {"gate_norm": 3, "recurrent_norm": 3}}


class GRU(LayersWithExtras, nn.GRU):
    """``torch.nn.GRU``, with the extras of ``LSTM`` that a GRU can have, and one of its own.

    reset_before: r multiplies h before its product, as in Cho et al. 2014 and by default in ONNX.
    layer_norm: "each_product" (Ba et al. 2016).
    """

    NORMS: ClassVar = _NORMS
    OPTIONS: ClassVar = (*LayersWithExtras.OPTIONS, "reset_before")

    reset_before = False

    def __init__(
        self,
        *arguments: Any,
        reset_before: bool = False,
        reverse: bool = False,
        recurrent_dropout: float = 0.0,
        layer_norm: str | None = None,
        layer_norm_eps: float = 1e-5,
        low_memory: bool = False,
        **keywords: Any,
    ) -> None:
        nn.GRU.__init__(self, *arguments, **keywords)
        self.reverse, self.recurrent_dropout = reverse, recurrent_dropout
        self._set_up(layer_norm, layer_norm_eps, low_memory=low_memory, reset_before=reset_before)

    def forward(
        self,
        input: Tensor | PackedSequence,
        hx: Tensor | None = None,
        *,
        lengths: Lengths = None,
        resets: Tensor | None = None,
    ) -> Any:
        """Returns ``output, h_n``. ``lengths`` and ``resets`` are those of ``LSTM``."""
        return run_layers(self, nn.GRU, _operators.GRU, {}, input, hx, lengths, resets)


class GRUCell(WithExtras, nn.GRUCell):
    """``torch.nn.GRUCell``, with the ``reset_before`` and ``layer_norm`` extras of ``GRU``."""

    NORMS: ClassVar = _NORMS
    OPTIONS: ClassVar = ("reset_before",)

    reset_before = False

    def __init__(
        self,
        *arguments: Any,
        reset_before: bool = False,
        layer_norm: str | None = None,
        layer_norm_eps: float = 1e-5,
        **keywords: Any,
    ) -> None:
        nn.GRUCell.__init__(self, *arguments, **keywords)
        self._set_up(layer_norm, layer_norm_eps, reset_before=reset_before)

    def forward(self, input: Tensor, hx: Tensor | None = None) -> Tensor:
        return run_cell(self, nn.GRUCell, _operators.GRU, {}, input, hx)
