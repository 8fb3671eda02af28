"""LSTM and LSTMCell."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.nn.utils.rnn import PackedSequence

from seqfuse._native import ArgumentError
from seqfuse.torch import _operators, functional
from seqfuse.torch._internals import let_compiler_trace_lstms, recurrent_weights, weight_of
from seqfuse.torch._operators import Options, Tensors
from seqfuse.torch._routing import lacks_kernel
from seqfuse.torch._stored import Stored
from seqfuse.torch._support import as_tensor, run_with_products
from seqfuse.torch.functional._lstm import run_lstm

State = tuple[Tensor, Tensor]

# The layer-norm cells' parameters, and their sizes in multiples of hidden_size.
_NORM_PARAMETERS: dict[str | None, dict[str, int]] = {
    None: {},
    "each_product": {"gate_norm": 4, "recurrent_norm": 4, "cell_norm": 1},
    "summed_gates": {"gate_norm": 4, "cell_norm": 1},
}


def _suffixes(layers: int, bidirectional: bool) -> list[str]:
    """What follows a parameter's name, for each direction of each layer. A cell has 0 layers."""
    directions = ("", "_reverse") if bidirectional else ("",)
    return [f"_l{layer}{direction}" for layer in range(layers) for direction in directions] or [""]


def matrix_names(module: nn.LSTM | nn.LSTMCell) -> list[str]:
    """All that it may have."""
    shape = (module.num_layers, module.bidirectional) if isinstance(module, nn.LSTM) else (0, False)
    return list(_list_entries(*shape, False, True, None).values())


def _list_entries(
    layers: int, bidirectional: bool, bias: bool, projects: bool, layer_norm: str | None
) -> dict[str, str]:
    """Each parameter's name in the operator and in the module, in PyTorch's order."""
    kinds = ["weight_ih", "weight_hh"]
    kinds += ["bias_ih", "bias_hh"] if bias else []
    kinds += ["weight_hr"] if projects else []
    kinds += [norm + part for norm in _NORM_PARAMETERS[layer_norm] for part in ("_scale", "_shift")]
    return {
        f"{kind}[{unit}]": kind + suffix
        for unit, suffix in enumerate(_suffixes(layers, bidirectional))
        for kind in kinds
    }


_known_entries = cache(_list_entries)


def _tensors(module: Any, x: Tensor, state: State | None, shape: tuple[Any, ...]) -> Tensors:
    """``shape`` is the arguments of ``_list_entries``."""
    tensors: Tensors = {"x": x} if state is None else {"x": x, "hx": state[0], "cx": state[1]}
    compiling = is_compiling()
    entries = _list_entries(*shape) if compiling else _known_entries(*shape)
    if compiling or shape[0] == 0 or shape[-1]:  # A cell or a norm has weights in no such list.
        for entry, name in entries.items():
            tensors[entry] = weight_of(module, name)
    else:
        tensors.update(zip(entries, recurrent_weights(module)))  # noqa: B905 (strict is slow)
    return tensors


class _Cell(Stored):
    """The options of the cell itself, which both modules have."""

    hidden_size: int
    layer_norm: str | None = None
    layer_norm_eps = 1e-5
    cell_clip: tuple[float, float] | None = None
    cell_clip_nan = False

    def _set_up_cell(
        self,
        suffixes: list[str],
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
        for suffix in suffixes:
            for norm, multiple in _NORM_PARAMETERS[layer_norm].items():
                for name in (f"{norm}_scale{suffix}", f"{norm}_shift{suffix}"):
                    setattr(self, name, nn.Parameter(like.new_empty(multiple * self.hidden_size)))
        self._reset_norms()

    def _reset_norms(self) -> None:
        for suffix in _suffixes(
            getattr(self, "num_layers", 0), getattr(self, "bidirectional", False)
        ):
            for norm in _NORM_PARAMETERS[self.layer_norm]:
                nn.init.ones_(getattr(self, f"{norm}_scale{suffix}"))
                nn.init.zeros_(getattr(self, f"{norm}_shift{suffix}"))

    def reset_parameters(self) -> None:
        super().reset_parameters()  # type: ignore[misc]
        self._reset_norms()

    def _extra_options(self) -> Options:
        options: Options = {}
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


class LSTM(_Cell, nn.LSTM):
    """``torch.nn.LSTM``, with keyword-only extras that all run at fused speed.

    reverse: one direction, from each sample's last step to its first.
    recurrent_dropout: on h as it enters the recurrent product, with one mask for all steps.
    layer_norm: "each_product" (Ba et al. 2016) or "summed_gates" (as in RNN-T predictors).
    cell_clip: the (minimum, maximum) of the cell state. With cell_clip_nan, NaN is clipped too.
    low_memory: backward recomputes the gates, and forward saves a third as much or less.
    """

    reverse = False
    recurrent_dropout = 0.0
    low_memory = False

    def __new__(cls, *_arguments: Any, **_keywords: Any) -> "LSTM":
        let_compiler_trace_lstms()
        return super().__new__(cls)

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
        suffixes = _suffixes(self.num_layers, self.bidirectional)
        self._set_up_cell(suffixes, layer_norm, layer_norm_eps, cell_clip, cell_clip_nan)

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
        data = input.data if isinstance(input, PackedSequence) else input
        layers, bidirectional, projection = self.num_layers, self.bidirectional, self.proj_size
        options: Options = {"state_size": self.hidden_size, "num_layers": layers}
        if bidirectional or projection:  # Each option that is passed shows in a stream's step.
            options.update(bidirectional=bidirectional, projection_size=projection or None)
        if self.training:
            options.update(training=True, p=self.dropout)
        extras = self._extra_options() if isinstance(self, LSTM) else None
        layer_norm = extras.get("norm") if extras else None
        shape = layers, bidirectional, self.bias, projection > 0, layer_norm
        if extras:
            options.update(extras)
        elif lengths is None and resets is None and not return_cells:
            if lacks_kernel(data, "lstm"):
                return nn.LSTM.forward(self, input, hx)
            if data is input and data.dim() == 3:  # The usual call needs nothing of what follows.
                if not self.batch_first:
                    return run_lstm(_tensors(self, data, hx, shape), options, False)
                y, state = run_lstm(_tensors(self, data.transpose(0, 1), hx, shape), options, False)
                return y.transpose(0, 1), state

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

        tensors = _tensors(self, x, hx, shape)
        tensors["lengths"], tensors["resets"] = as_tensor(lengths), resets
        y, state, *cells = run_lstm(tensors, options, return_cells, data is not input)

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

    def _own_extras(self) -> dict[str, Any]:
        names = ("reverse", "recurrent_dropout", "low_memory")
        return {name: value for name in names if (value := getattr(self, name))}

    def _extra_options(self) -> Options:
        return self._own_extras() | super()._extra_options()

    def _extras(self) -> dict[str, Any]:
        return self._own_extras() | super()._extras()


def lstm_like_stock(data: Tensor, *arguments: Any) -> Any:
    """``torch.lstm``, which nn.LSTM calls on a padded batch or on a PackedSequence's parts."""
    if isinstance(arguments[0], Tensor):
        sizes, state, weights, bias, layers, dropout, training, bidirectional = arguments
        x, lengths, places = _pad(PackedSequence(data, sizes))
        batch_first = False
    else:
        state, weights, bias, layers, dropout, training, bidirectional, batch_first = arguments
        x, lengths, places = data.transpose(0, 1) if batch_first else data, None, None
    output_size, state_size = state[0].shape[-1], state[1].shape[-1]
    entries = _list_entries(layers, bidirectional, bias, output_size != state_size, None)
    tensors: Tensors = {"x": x, "hx": state[0], "cx": state[1], "lengths": lengths}
    tensors.update(zip(entries, weights, strict=True))
    options = {
        "state_size": state_size,
        "num_layers": layers,
        "bidirectional": bidirectional,
        "projection_size": None if output_size == state_size else output_size,
        "p": dropout,
        "training": training,
    }
    y, (hy, cy) = run_lstm(tensors, options, False, places is not None)
    if places is not None:
        y = functional.embedding(places, y.flatten(0, 1))
    return y.transpose(0, 1) if batch_first else y, hy, cy


def _pad(packed: PackedSequence) -> tuple[Tensor, Tensor, Tensor]:
    """The data as [steps, batch, input], unsorted; the lengths; and each token's place in it.

    Rows move through the embedding operator, whose gradient is one pass too. Padding repeats row 0.
    """
    sizes = packed.batch_sizes
    positions = (
        torch.arange(int(sizes[0]), device="cpu")
        if packed.unsorted_indices is None
        else packed.unsorted_indices.cpu()
    )
    real = positions < sizes[:, None]
    tokens = torch.where(real, (sizes.cumsum(0) - sizes)[:, None] + positions, 0)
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
        self._set_up_cell([""], layer_norm, layer_norm_eps, cell_clip, cell_clip_nan)

    def forward(self, input: Tensor, hx: State | None = None) -> State:
        extras = self._extra_options() if isinstance(self, LSTMCell) else {}
        if not extras and lacks_kernel(input, "lstm"):
            return nn.LSTMCell.forward(self, input, hx)
        if input.dim() != 2:
            if input.dim() != 1:
                raise ArgumentError(f"lstm: input must have 1 or 2 axes, got {input.dim()}")
            state = hx if hx is None else (hx[0][None], hx[1][None])
            h, c = LSTMCell.forward(self, input[None], state)
            return h[0], c[0]
        shape = 0, False, True, False, extras.get("norm")
        extras["state_size"] = self.hidden_size
        return _step(_tensors(self, input, hx, shape), extras)


def lstm_cell_like_stock(
    x: Tensor,
    state: State,
    weight_ih: Tensor,
    weight_hh: Tensor,
    bias_ih: Tensor | None = None,
    bias_hh: Tensor | None = None,
) -> State:
    """``torch.lstm_cell``."""
    tensors: Tensors = {"x": x, "hx": state[0], "cx": state[1]}
    tensors |= {"weight_ih[0]": weight_ih, "weight_hh[0]": weight_hh}
    tensors |= {"bias_ih[0]": bias_ih, "bias_hh[0]": bias_hh}
    return _step(tensors, {"state_size": state[1].shape[-1]})


def _step(tensors: Any, options: Options) -> State:
    # y is h, unless the state is carried in a wider dtype than the data's.
    is_wider = "hx" in tensors and tensors["hx"].dtype != tensors["x"].dtype
    wanted = ("y", "cy", "hy") if is_wider else ("y", "cy")
    outputs = run_with_products(
        _operators.LSTM, tensors, options, wanted, weight=tensors["weight_hh[0]"], like_state=wanted
    )
    return outputs[2 if is_wider else 0], outputs[1]
