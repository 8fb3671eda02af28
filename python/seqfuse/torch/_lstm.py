"""LSTM and LSTMCell."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from seqfuse._native import ArgumentError
from seqfuse.torch import _operators, functional
from seqfuse.torch._operators import Tensors
from seqfuse.torch._packing import Freezable, weight_of
from seqfuse.torch._support import as_tensor, needs_stock, run_with_products, why_stock
from seqfuse.torch.functional._lstm import run_lstm

State = tuple[Tensor, Tensor]

# The layer-norm cells' parameters, and their sizes in multiples of hidden_size.
_NORM_PARAMETERS: dict[str | None, dict[str, int]] = {
    None: {},
    "each_product": {"gate_norm": 4, "recurrent_norm": 4, "cell_norm": 1},
    "summed_gates": {"gate_norm": 4, "cell_norm": 1},
}


class _Cell(Freezable):
    """The options of the cell itself, which both modules have."""

    hidden_size: int
    layer_norm: str | None = None
    layer_norm_eps = 1e-5
    cell_clip: tuple[float, float] | None = None
    cell_clip_nan = False

    def _suffixes(self) -> list[str]:
        """What follows a parameter's name, for each direction of each layer."""
        raise NotImplementedError

    def _set_up_cell(
        self,
        layer_norm: str | None,
        layer_norm_eps: float,
        cell_clip: tuple[float, float] | None,
        cell_clip_nan: bool,
    ) -> None:
        if layer_norm not in _NORM_PARAMETERS:
            raise ArgumentError(
                f"layer_norm must be one of {list(_NORM_PARAMETERS)}, got {layer_norm!r}"
            )
        self.layer_norm = layer_norm
        self.layer_norm_eps = layer_norm_eps
        self.cell_clip = cell_clip
        self.cell_clip_nan = cell_clip_nan
        like = next(self.parameters())
        for suffix in self._suffixes():
            for norm, multiple in _NORM_PARAMETERS[layer_norm].items():
                for name in (f"{norm}_scale{suffix}", f"{norm}_shift{suffix}"):
                    setattr(self, name, nn.Parameter(like.new_empty(multiple * self.hidden_size)))
        self._reset_norms()
        self._list_parameters()

    def _reset_norms(self) -> None:
        for name, parameter in self.named_parameters(recurse=False):
            if "_norm_" in name:
                nn.init.constant_(parameter, 1 if "_scale" in name else 0)

    def reset_parameters(self) -> None:
        with self._thawed():
            super().reset_parameters()  # type: ignore[misc]
        self._reset_norms()

    def _packable(self) -> dict[str, tuple[int, bool]]:
        return {name: (1, False) for name in self._parameters if name.startswith("weight_")}

    def _list_parameters(self) -> None:
        """Notes each parameter's name in the operator and in the module, to save time in calls."""
        kinds = ["weight_ih", "weight_hh"]
        kinds += ["weight_hr"] if getattr(self, "proj_size", 0) else []
        kinds += ["bias_ih", "bias_hh"] if self.bias else []
        kinds += [
            norm + part
            for norm in _NORM_PARAMETERS[self.layer_norm]
            for part in ("_scale", "_shift")
        ]
        self._entries = [
            (f"{kind}[{i}]", kind + suffix)
            for kind in kinds
            for i, suffix in enumerate(self._suffixes())
        ]

    def _tensors(self, x: Tensor, state: State | None) -> Tensors:
        tensors: Tensors = {"x": x}
        if state is not None:
            tensors["hx"], tensors["cx"] = state
        for entry, name in self._entries:
            tensors[entry] = weight_of(self, name)
        return tensors

    def _cell_options(self) -> dict[str, Any]:
        options: dict[str, Any] = {"state_size": self.hidden_size}
        if self.layer_norm:
            options.update(norm=self.layer_norm, epsilon=self.layer_norm_eps)
        if self.cell_clip:
            low, high = self.cell_clip
            options.update(
                lstm_state_clip_min=low,
                lstm_state_clip_max=high,
                lstm_state_clip_nan=self.cell_clip_nan,
            )
        return options

    def _extras(self) -> dict[str, Any]:
        return {
            "layer_norm": self.layer_norm,
            "cell_clip": self.cell_clip,
            "cell_clip_nan": self.cell_clip_nan,
        }

    def _has_extras(self) -> bool:
        return any(self._extras().values())

    def extra_repr(self) -> str:
        extras = "".join(f", {name}={value!r}" for name, value in self._extras().items() if value)
        return super().extra_repr() + extras


class LSTM(_Cell, nn.RNNBase):
    """``torch.nn.LSTM``, with keyword-only extras that all run at fused speed.

    It derives from ``nn.RNNBase`` because ``torch.compile`` refuses any subclass of ``nn.LSTM``.

    reverse: one direction, from each sample's last step to its first.
    recurrent_dropout: on h as it enters the recurrent product, with one mask for all steps.
    layer_norm: "each_product" (Ba et al. 2016) or "summed_gates" (as in RNN-T predictors).
    cell_clip: the (minimum, maximum) of the cell state. With cell_clip_nan, NaN is clipped too.
    low_memory: backward recomputes the gates, and forward saves a third as much or less.
    """

    reverse = False
    recurrent_dropout = 0.0
    low_memory = False

    # What nn.LSTM.forward needs, for the devices on which we have no back end.
    get_expected_cell_size = nn.LSTM.get_expected_cell_size
    check_forward_args = nn.LSTM.check_forward_args  # type: ignore[assignment]
    permute_hidden = nn.LSTM.permute_hidden  # type: ignore[assignment]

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
        nn.RNNBase.__init__(self, "LSTM", *arguments, **keywords)
        self.reverse = reverse
        self.recurrent_dropout = recurrent_dropout
        self.low_memory = low_memory
        self._set_up_cell(layer_norm, layer_norm_eps, cell_clip, cell_clip_nan)

    def forward(
        self,
        input: Tensor | PackedSequence,
        hx: State | None = None,
        *,
        lengths: Tensor | Sequence[int] | None = None,
        resets: Tensor | None = None,
        return_cells: bool = False,
    ) -> Any:
        """Returns ``output, (h_n, c_n)``, and with ``return_cells`` every step's cell state too.

        lengths: ``[batch]``, in any order. The output is zero past them.
        resets: ``[steps, batch]``, or batch first if the module is; true starts a new sequence.
        The cell states are ``[layers x directions, steps, batch, hidden]``, likewise.
        """
        has_extras = lengths is not None or resets is not None or return_cells
        if not has_extras and type(input) is Tensor and input.dim() == 3 and not why_stock(input):
            # The usual call, which a stream makes for every step, needs nothing of what follows.
            if not self.batch_first:
                return run_lstm(self._tensors(input, hx), self._options(), False)
            y, state = run_lstm(self._tensors(input.transpose(0, 1), hx), self._options(), False)
            return y.transpose(0, 1), state

        data = input.data if isinstance(input, PackedSequence) else input
        if why_stock(data) and needs_stock("lstm", data, has_extras or self._has_extras()):
            return nn.LSTM.forward(self, input, hx)  # type: ignore[call-overload]

        unbatched = data is input and data.dim() == 2
        if isinstance(input, PackedSequence):
            if lengths is not None:
                raise ArgumentError("lstm: a PackedSequence has its own lengths")
            x, lengths, places = _pad(input)
        elif unbatched:
            x = data.unsqueeze(1)
            hx = hx if hx is None else (hx[0].unsqueeze(1), hx[1].unsqueeze(1))
            resets = resets if resets is None else resets.unsqueeze(-1)
        elif data.dim() == 3:
            x = data.transpose(0, 1) if self.batch_first else data
        else:
            raise ArgumentError(f"lstm: input must have 2 or 3 axes, got {data.dim()}")
        batch_first = self.batch_first and not unbatched
        if resets is not None and batch_first and resets.dim() == 2:
            resets = resets.t()

        tensors = self._tensors(x, hx)
        tensors["lengths"], tensors["resets"] = as_tensor(lengths), resets
        y, state, *cells = run_lstm(tensors, self._options(), return_cells)

        if unbatched:
            return (
                y.squeeze(1),
                (state[0].squeeze(1), state[1].squeeze(1)),
                *(c.squeeze(2) for c in cells),
            )
        if isinstance(input, PackedSequence):
            y = PackedSequence(functional.embedding(places, y.flatten(0, 1)), *input[1:])
        elif batch_first:
            y = y.transpose(0, 1)
        return y, state, *(c.transpose(1, 2) if batch_first else c for c in cells)

    def _options(self) -> dict[str, Any]:
        return self._cell_options() | {
            "num_layers": self.num_layers,
            "bidirectional": self.bidirectional,
            "reverse": self.reverse,
            "projection_size": self.proj_size or None,
            "p": self.dropout,
            "recurrent_dropout": self.recurrent_dropout,
            "training": self.training,
            "low_memory": self.low_memory,
        }

    def _suffixes(self) -> list[str]:
        directions = ("", "_reverse") if self.bidirectional else ("",)
        return [
            f"_l{layer}{direction}" for layer in range(self.num_layers) for direction in directions
        ]

    def _extras(self) -> dict[str, Any]:
        own = {
            "reverse": self.reverse,
            "recurrent_dropout": self.recurrent_dropout,
            "low_memory": self.low_memory,
        }
        return own | super()._extras()

    def _weights_replaced(self) -> None:
        self._init_flat_weights()


def _pad(packed: PackedSequence) -> tuple[Tensor, Tensor, Tensor]:
    """The data as [steps, batch, input], unsorted; the lengths; and each token's place in it.

    Rows move through the embedding operator, whose gradient is one pass too. Padding repeats row 0.
    """
    sizes = packed.batch_sizes
    ranks = (
        torch.arange(int(sizes[0]), device="cpu")
        if packed.unsorted_indices is None
        else packed.unsorted_indices.cpu()
    )
    real = ranks < sizes[:, None]
    tokens = torch.where(real, (sizes.cumsum(0) - sizes)[:, None] + ranks, 0)
    places = tokens.new_empty(len(packed.data))
    places[tokens[real]] = real.flatten().nonzero().squeeze(1)
    device = packed.data.device
    return functional.embedding(tokens.to(device), packed.data), real.sum(0), places.to(device)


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
        self._set_up_cell(layer_norm, layer_norm_eps, cell_clip, cell_clip_nan)

    def forward(self, input: Tensor, hx: State | None = None) -> State:
        if why_stock(input) and needs_stock("lstm", input, self._has_extras()):
            return super().forward(input, hx)
        if input.dim() != 2:
            if input.dim() != 1:
                raise ArgumentError(f"lstm: input must have 1 or 2 axes, got {input.dim()}")
            h, c = self.forward(input[None], hx if hx is None else (hx[0][None], hx[1][None]))
            return h[0], c[0]
        tensors = self._tensors(input, hx)
        # y is h, unless the state is carried in a wider dtype than the data's.
        wanted = ("y", "cy") if hx is None or hx[0].dtype == input.dtype else ("y", "cy", "hy")
        outputs = run_with_products(
            _operators.LSTM, tensors, self._cell_options(), wanted, weight=tensors["weight_hh[0]"]
        )
        return outputs[2 if len(wanted) == 3 else 0], outputs[1]

    def _suffixes(self) -> list[str]:
        return [""]
