"""What the recurrent modules share: their extras, and the way from a call to the operator.

The functions here also serve converted stock modules, which have none of our attributes.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, ClassVar

from torch import Tensor, float64, nn
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.nn.utils.rnn import PackedSequence

from seqfuse._native import ArgumentError
from seqfuse.torch._internals import may_trace_rnns, recurrent_weights, uncompiled, weight_of
from seqfuse.torch.dispatch._calls import as_tensor, run_with_products
from seqfuse.torch.dispatch._operators import GRU, LSTM, Operator, Options, Tensors
from seqfuse.torch.dispatch._routing import is_slow_float64, lacks_kernel
from seqfuse.torch.functional._recurrent import run_recurrent
from seqfuse.torch.modules._packed_sequences import run_packed
from seqfuse.torch.modules._recorded_options import RecordsOptions
from seqfuse.torch.stored._format1 import Stored

Lengths = Tensor | Sequence[int] | None


def _suffixes(layers: int, bidirectional: bool) -> list[str]:
    """What follows a parameter's name, for each direction of each layer. A cell has 0 layers."""
    directions = ("", "_reverse") if bidirectional else ("",)
    return [f"_l{layer}{direction}" for layer in range(layers) for direction in directions] or [""]


def _layers_of(module: nn.Module) -> tuple[int, bool]:
    is_layers = isinstance(module, nn.RNNBase)
    return (module.num_layers, module.bidirectional) if is_layers else (0, False)  # type: ignore[return-value]


def matrix_names(module: nn.Module) -> list[str]:
    """All that it may have."""
    return list(_list_entries(*_layers_of(module), False, True, ()).values())


def _list_entries(
    layers: int, bidirectional: bool, bias: bool, projects: bool, norms: tuple[str, ...]
) -> dict[str, str]:
    """Each parameter's name in the operator and in the module, in PyTorch's order."""
    kinds = ["weight_ih", "weight_hh"]
    kinds += ["bias_ih", "bias_hh"] if bias else []
    kinds += ["weight_hr"] if projects else []
    kinds += [norm + part for norm in norms for part in ("_scale", "_shift")]
    return {
        f"{kind}[{unit}]": kind + suffix
        for unit, suffix in enumerate(_suffixes(layers, bidirectional))
        for kind in kinds
    }


_known_entries = cache(_list_entries)


def _data(operator: Operator, x: Tensor, state: Any) -> Tensors:
    if state is None:
        return {"x": x}
    return {"x": x, "hx": state[0], "cx": state[1]} if operator is LSTM else {"x": x, "hx": state}


def _add_parameters(tensors: Tensors, module: Any, shape: tuple[Any, ...]) -> Tensors:
    """``shape`` is the arguments of ``_list_entries``."""
    compiling = is_compiling()
    entries = _list_entries(*shape) if compiling else _known_entries(*shape)
    if compiling or shape[0] == 0 or shape[-1]:  # A cell or a norm has weights in no such list.
        for entry, name in entries.items():
            tensors[entry] = weight_of(module, name)
    else:
        tensors.update(zip(entries, recurrent_weights(module)))  # noqa: B905 (strict is slow)
    return tensors


def _each_state(operator: Operator, state: Any, change: Callable[[Tensor], Tensor]) -> Any:
    if state is None:
        return None
    return (change(state[0]), change(state[1])) if operator is LSTM else change(state)


class WithExtras(RecordsOptions, Stored):
    """A base of all six modules, for the options that PyTorch lacks."""

    # For each value of layer_norm, the norms, and their sizes in multiples of hidden_size.
    NORMS: ClassVar[dict[str | None, dict[str, int]]]
    # The extras that are the operator's options too, under the same names.
    OPTIONS: ClassVar[tuple[str, ...]] = ()

    hidden_size: int
    layer_norm: str | None = None
    layer_norm_eps = 1e-5

    def _set_up(self, layer_norm: str | None, layer_norm_eps: float, **others: Any) -> None:
        if layer_norm not in self.NORMS:
            raise ArgumentError(f"layer_norm must be one of {list(self.NORMS)}, got {layer_norm!r}")
        vars(self).update(others, layer_norm=layer_norm, layer_norm_eps=layer_norm_eps)
        like = next(self.parameters())
        for suffix in _suffixes(*_layers_of(self)):
            for norm, multiple in self.NORMS[layer_norm].items():
                for name in (f"{norm}_scale{suffix}", f"{norm}_shift{suffix}"):
                    setattr(self, name, nn.Parameter(like.new_empty(multiple * self.hidden_size)))
        self._reset_norms()

    def _reset_norms(self) -> None:
        for suffix in _suffixes(*_layers_of(self)):
            for norm in self.NORMS[self.layer_norm]:
                nn.init.ones_(getattr(self, f"{norm}_scale{suffix}"))
                nn.init.zeros_(getattr(self, f"{norm}_shift{suffix}"))

    def reset_parameters(self) -> None:
        super().reset_parameters()  # type: ignore[misc]
        self._reset_norms()

    def _extra_options(self) -> Options:
        options = {name: value for name in self.OPTIONS if (value := getattr(self, name))}
        if self.layer_norm:
            options.update(norm=self.layer_norm, epsilon=self.layer_norm_eps)
        return options

    def _extras(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in (*self.OPTIONS, "layer_norm")}

    def _has_extras(self) -> bool:
        return any(self._extras().values())

    def extra_repr(self) -> str:
        extras = "".join(f", {name}={value!r}" for name, value in self._extras().items() if value)
        return super().extra_repr() + extras


class LayersWithExtras(WithExtras):
    """The same, for the three that take whole sequences."""

    OPTIONS: ClassVar[tuple[str, ...]] = ("reverse", "recurrent_dropout", "low_memory")

    reverse = False
    recurrent_dropout = 0.0
    low_memory = False


def run_layers(
    module: Any,
    stock: Any,
    operator: Operator,
    options: Options,
    input: Tensor | PackedSequence,
    hx: Any,
    lengths: Lengths,
    resets: Tensor | None,
    return_cells: bool = False,
) -> Any:
    """The forward of a module like ``stock``. ``options`` has those that only its kind has."""
    if is_dynamo_compiling() and not may_trace_rnns():
        call = operator, options, input, hx, lengths, resets, return_cells
        return _run_layers_uncompiled(module, stock, *call)
    data = input.data if isinstance(input, PackedSequence) else input
    layers, bidirectional = module.num_layers, module.bidirectional
    options["state_size"], options["num_layers"] = module.hidden_size, layers
    if bidirectional:  # Each option that is passed shows in a stream's step.
        options["bidirectional"] = True
    if module.training:
        options.update(training=True, p=module.dropout)
    extras = module._extra_options() if isinstance(module, WithExtras) else None
    norms = tuple(module.NORMS[module.layer_norm]) if extras else ()
    shape = layers, bidirectional, module.bias, "projection_size" in options, norms
    if extras:
        options.update(extras)
    elif lengths is None and resets is None and not return_cells:
        if lacks_kernel(data, operator.name) or (
            data.dtype is float64 and is_slow_float64(module.weight_hh_l0)
        ):
            return stock.forward(module, input, hx)
        if data is input and data.dim() == 3:  # The usual call needs nothing of what follows.
            x = data.transpose(0, 1) if module.batch_first else data
            tensors = _add_parameters(_data(operator, x, hx), module, shape)
            outputs = run_recurrent(operator, tensors, options)
            return outputs if x is data else (outputs[0].transpose(0, 1), outputs[1])

    unbatched = data is input and data.dim() == 2
    batch_first = module.batch_first and not unbatched
    if unbatched:
        data, hx = data.unsqueeze(1), _each_state(operator, hx, lambda t: t.unsqueeze(1))
        resets = resets if resets is None else resets.unsqueeze(-1)
    elif resets is not None and batch_first and resets.dim() == 2:
        resets = resets.t()
    tensors = _add_parameters(_data(operator, data, hx), module, shape)
    tensors["lengths"], tensors["resets"] = as_tensor(lengths), resets

    if isinstance(input, PackedSequence):
        if lengths is not None:
            raise ArgumentError(f"{operator.name}: a PackedSequence has its own lengths")
        y, state, *cells = run_packed(operator, input, tensors, options, return_cells)
        y = PackedSequence(y, *input[1:])
    elif data.dim() == 3:
        tensors["x"] = data.transpose(0, 1) if batch_first else data
        y, state, *cells = run_recurrent(operator, tensors, options, return_cells)
        y = y.transpose(0, 1) if batch_first else y
    else:
        raise ArgumentError(f"{operator.name}: input must have 2 or 3 axes, got {data.dim()}")
    if unbatched:
        state = _each_state(operator, state, lambda t: t.squeeze(1))
        return y.squeeze(1), state, *(c.squeeze(2) for c in cells)
    return y, state, *(c.transpose(1, 2) if batch_first else c for c in cells)


_run_layers_uncompiled = uncompiled(run_layers)


def run_cell(
    module: Any, stock: Any, operator: Operator, options: Options, input: Tensor, hx: Any
) -> Any:
    """The same for a cell."""
    extras = module._extra_options() if isinstance(module, WithExtras) else None
    if not extras and (
        lacks_kernel(input, operator.name)
        or (input.dtype is float64 and is_slow_float64(module.weight_hh))
    ):
        return stock.forward(module, input, hx)
    if input.dim() != 2:
        if input.dim() != 1:
            raise ArgumentError(f"{operator.name}: input must have 1 or 2 axes, got {input.dim()}")
        state = _each_state(operator, hx, lambda t: t[None])
        state = run_cell(module, stock, operator, options, input[None], state)
        return _each_state(operator, state, lambda t: t[0])
    shape = 0, False, True, False, tuple(module.NORMS[module.layer_norm]) if extras else ()
    options.update(extras or (), state_size=module.hidden_size)
    return _step(operator, _add_parameters(_data(operator, input, hx), module, shape), options)


def _step(operator: Operator, tensors: Any, options: Options) -> Any:
    # y is h, unless the state is carried in a wider dtype than the data's.
    is_wider = "hx" in tensors and tensors["hx"].dtype != tensors["x"].dtype
    wanted: tuple[str, ...] = ("y", "cy") if operator is LSTM else ("y",)
    wanted += ("hy",) if is_wider else ()
    like_state = wanted if operator is LSTM or operator is GRU else ()
    outputs = run_with_products(
        operator, tensors, options, wanted, weight=tensors["weight_hh[0]"], like_state=like_state
    )
    h = outputs[len(wanted) - 1 if is_wider else 0]
    return (h, outputs[1]) if operator is LSTM else h


def layers_like_stock(operator: Operator, own: Options, data: Tensor, *arguments: Any) -> Any:
    """``torch.lstm`` or its like, on a padded batch or on a PackedSequence's parts."""
    is_packed = isinstance(arguments[2], list | tuple)  # The weights, which then come later.
    if is_packed:
        sizes, state, weights, bias, layers, dropout, training, bidirectional = arguments
        batch_first = False
    else:
        state, weights, bias, layers, dropout, training, bidirectional, batch_first = arguments
    if is_slow_float64(weights[1]):
        return NotImplemented
    tensors = _data(operator, data.transpose(0, 1) if batch_first else data, state)
    output_size, state_size = (t.shape[-1] for t in (state if operator is LSTM else (state, state)))
    entries = _list_entries(layers, bidirectional, bias, output_size != state_size, ())
    tensors.update(zip(entries, weights, strict=True))
    options = own | {"state_size": state_size, "num_layers": layers, "bidirectional": bidirectional}
    options |= {"p": dropout, "training": training}
    if output_size != state_size:
        options["projection_size"] = output_size
    if is_packed:
        y, final = run_packed(operator, PackedSequence(data, sizes), tensors, options)
    else:
        y, final = run_recurrent(operator, tensors, options)
    return y.transpose(0, 1) if batch_first else y, *(final if operator is LSTM else [final])


def cell_like_stock(
    operator: Operator,
    own: Options,
    x: Tensor,
    state: Any,
    weight_ih: Tensor,
    weight_hh: Tensor,
    bias_ih: Tensor | None = None,
    bias_hh: Tensor | None = None,
) -> Any:
    """``torch.lstm_cell`` or its like."""
    if is_slow_float64(weight_hh):
        return NotImplemented
    tensors = _data(operator, x, state) | {"weight_ih[0]": weight_ih, "weight_hh[0]": weight_hh}
    tensors |= {"bias_ih[0]": bias_ih, "bias_hh[0]": bias_hh}
    widest = state[1] if operator is LSTM else state
    return _step(operator, tensors, own | {"state_size": widest.shape[-1]})
