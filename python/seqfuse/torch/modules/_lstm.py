"""LSTM and LSTMCell."""

from typing import Any, ClassVar

from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from seqfuse.torch.dispatch import _operators
from seqfuse.torch.dispatch._operators import Options
from seqfuse.torch.modules._recurrent import (
    LayersWithExtras,
    Lengths,
    WithExtras,
    run_cell,
    run_layers,
)

State = tuple[Tensor, Tensor]


class _Cell(WithExtras):
    """The options of the cell itself, which both modules have."""

    NORMS: ClassVar = {
        None: {},
        "each_product": {"gate_norm": 4, "recurrent_norm": 4, "cell_norm": 1},
        "summed_gates": {"gate_norm": 4, "cell_norm": 1},
    }

    cell_clip: tuple[float, float] | None = None
    cell_clip_nan = False

    def _extra_options(self) -> Options:
        options = super()._extra_options()
        if self.cell_clip:
            low, high = self.cell_clip
            options.update(
                lstm_state_clip_min=low,
                lstm_state_clip_max=high,
                lstm_state_clip_nan=self.cell_clip_nan,
            )
        return options

    def _extras(self) -> dict[str, Any]:
        clipping = {"cell_clip": self.cell_clip, "cell_clip_nan": self.cell_clip_nan}
        return super()._extras() | clipping


class LSTM(_Cell, LayersWithExtras, nn.LSTM):
    """``torch.nn.LSTM``, with keyword-only extras that all run at fused speed.

    reverse: one direction, from each sample's last step to its first.
    recurrent_dropout: on h as it enters the recurrent product, with one mask for all steps.
    layer_norm: "each_product" (Ba et al. 2016) or "summed_gates" (as in RNN-T predictors).
    cell_clip: the (minimum, maximum) of the cell state. With cell_clip_nan, NaN is clipped too.
    low_memory: backward recomputes the gates, and forward saves a third as much or less.
    """

    def __init__(
        self,
        *arguments: Any,
        reverse: bool = False,
        recurrent_dropout: float = 0.0,
        layer_norm: str | None = None,
        layer_norm_eps: float = 1e-5,
        cell_clip: tuple[float, float] | None = None,
        cell_clip_nan: bool = False,
        low_memory: bool = False,
        **keywords: Any,
    ) -> None:
        nn.LSTM.__init__(self, *arguments, **keywords)
        self.reverse = reverse
        self.recurrent_dropout = recurrent_dropout
        self.low_memory = low_memory
        self._set_up(layer_norm, layer_norm_eps, cell_clip=cell_clip, cell_clip_nan=cell_clip_nan)

    def forward(
        self,
        input: Tensor | PackedSequence,
        hx: State | None = None,
        *,
        lengths: Lengths = None,
        resets: Tensor | None = None,
        return_cells: bool = False,
    ) -> Any:
        """Returns ``output, (h_n, c_n)``, and with ``return_cells`` every step's cell state too.

        lengths: ``[batch]``, in any order. The output is zero past them.
        resets: ``[steps, batch]``, or batch first if the module is; true starts a new sequence.
        The cell states are ``[layers x directions, steps, batch, hidden]``, likewise.
        """
        options = {"projection_size": self.proj_size} if self.proj_size else {}
        return run_layers(
            self, nn.LSTM, _operators.LSTM, options, input, hx, lengths, resets, return_cells
        )


class LSTMCell(_Cell, nn.LSTMCell):
    """``torch.nn.LSTMCell``, with the ``layer_norm`` and ``cell_clip`` extras of ``LSTM``."""

    def __init__(
        self,
        *arguments: Any,
        layer_norm: str | None = None,
        layer_norm_eps: float = 1e-5,
        cell_clip: tuple[float, float] | None = None,
        cell_clip_nan: bool = False,
        **keywords: Any,
    ) -> None:
        nn.LSTMCell.__init__(self, *arguments, **keywords)
        self._set_up(layer_norm, layer_norm_eps, cell_clip=cell_clip, cell_clip_nan=cell_clip_nan)

    def forward(self, input: Tensor, hx: State | None = None) -> State:
        return run_cell(self, nn.LSTMCell, _operators.LSTM, {}, input, hx)
