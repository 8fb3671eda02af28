"""RNN and RNNCell."""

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

_NORMS = {
    None: {},
    "each_product": {"gate_norm": 1, "recurrent_norm": 1},
    "summed_gates": {"gate_norm": 1},
}


class RNN(LayersWithExtras, nn.RNN):
    """``torch.nn.RNN``, with the extras of ``LSTM`` that are not about its cell state."""

    NORMS: ClassVar = _NORMS

    def __init__(
        self,
        *arguments: Any,
        reverse: bool = False,
        recurrent_dropout: float = 0.0,
        layer_norm: str | None = None,
        layer_norm_eps: float = 1e-5,
        low_memory: bool = False,
        **keywords: Any,
    ) -> None:
        nn.RNN.__init__(self, *arguments, **keywords)
        self.reverse, self.recurrent_dropout = reverse, recurrent_dropout
        self._set_up(layer_norm, layer_norm_eps, low_memory=low_memory)

    def forward(
        self,
        input: Tensor | PackedSequence,
        hx: Tensor | None = None,
        *,
        lengths: Lengths = None,
        resets: Tensor | None = None,
    ) -> Any:
        """Returns ``output, h_n``. ``lengths`` and ``resets`` are those of ``LSTM``."""
        # Stock goes by the mode, whatever has since become of the attribute nonlinearity.
        options = {"nonlinearity": "relu"} if self.mode == "RNN_RELU" else {}
        return run_layers(self, nn.RNN, _operators.RNN, options, input, hx, lengths, resets)


class RNNCell(WithExtras, nn.RNNCell):
    """``torch.nn.RNNCell``, with the ``layer_norm`` extra of ``RNN``."""

    NORMS: ClassVar = _NORMS

    def __init__(
        self,
        *arguments: Any,
        layer_norm: str | None = None,
        layer_norm_eps: float = 1e-5,
        **keywords: Any,
    ) -> None:
        nn.RNNCell.__init__(self, *arguments, **keywords)
        self._set_up(layer_norm, layer_norm_eps)

    def forward(self, input: Tensor, hx: Tensor | None = None) -> Tensor:
        options = {"nonlinearity": self.nonlinearity}
        return run_cell(self, nn.RNNCell, _operators.RNN, options, input, hx)
