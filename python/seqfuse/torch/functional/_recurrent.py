from collections.abc import Sequence
from typing import Any

from torch import Tensor

from seqfuse._arguments import flatten
from seqfuse._native import ArgumentError
from seqfuse.torch.dispatch._calls import draw_seed, run_with_products, split_arguments
from seqfuse.torch.dispatch._operators import GRU, LSTM, RNN, Operator, Options, Tensors


def lstm(
    x: Tensor,
    state: tuple[Tensor, Tensor] | None = None,
    *,
    weight_ih: Sequence[Tensor],
    weight_hh: Sequence[Tensor],
    lengths: Tensor | Sequence[int] | None = None,
    return_cells: bool = False,
    **arguments: Any,
) -> Any:
    """The Lstm operator on ``[steps, batch, input]``, with the C++ names and defaults.

    The sizes follow from the weights. Returns ``y, (hy, cy)``, and with ``return_cells`` also every
    step's cell state, as ``[layers x directions, steps, batch, hidden]``.
    """
    hx, cx = (None, None) if state is None else state
    given = {"x": x, "hx": hx, "cx": cx, "weight_ih": weight_ih, "weight_hh": weight_hh}
    tensors, options = _with_sizes(LSTM, 4, given | arguments, lengths)
    if arguments.get("weight_hr"):
        options.setdefault("projection_size", arguments["weight_hr"][0].shape[0])
    return run_recurrent(LSTM, tensors, options, return_cells)


def gru(
    x: Tensor,
    hx: Tensor | None = None,
    *,
    weight_ih: Sequence[Tensor],
    weight_hh: Sequence[Tensor],
    lengths: Tensor | Sequence[int] | None = None,
    **arguments: Any,
) -> tuple[Tensor, Tensor]:
    """The Gru operator, called like ``lstm``. Returns ``y, hy``."""
    given = {"x": x, "hx": hx, "weight_ih": weight_ih, "weight_hh": weight_hh}
    return run_recurrent(GRU, *_with_sizes(GRU, 3, given | arguments, lengths))


def rnn(
    x: Tensor,
    hx: Tensor | None = None,
    *,
    weight_ih: Sequence[Tensor],
    weight_hh: Sequence[Tensor],
    lengths: Tensor | Sequence[int] | None = None,
    **arguments: Any,
) -> tuple[Tensor, Tensor]:
    """The Rnn operator, called like ``lstm``. Returns ``y, hy``."""
    given = {"x": x, "hx": hx, "weight_ih": weight_ih, "weight_hh": weight_hh}
    return run_recurrent(RNN, *_with_sizes(RNN, 1, given | arguments, lengths))


def _with_sizes(
    operator: Operator, gates: int, arguments: dict[str, Any], lengths: Any
) -> tuple[Tensors, Options]:
    weight_hh = arguments["weight_hh"]
    if not weight_hh or weight_hh[0].dim() == 0:
        raise ArgumentError(f"{operator.name}: weight_hh must be a list of matrices")
    packed = {"packed_lengths": arguments.pop("packed_lengths", None), "lengths": lengths}
    tensors, options = split_arguments(operator, flatten(arguments) | packed)
    options.setdefault("state_size", weight_hh[0].shape[0] // gates)
    options.setdefault("num_layers", len(weight_hh) // (2 if options.get("bidirectional") else 1))
    return tensors, options


def run_recurrent(
    operator: Operator,
    tensors: Tensors,
    options: Options,
    return_cells: bool = False,
    was_packed: bool = False,
) -> Any:
    """Returns y and the final state, which is a pair for an LSTM, and then any cell states."""
    if options.get("training"):
        between_layers = options.get("p", 0) if options["num_layers"] > 1 else 0
        within = options.get("recurrent_dropout", 0)
        tensors["seed"] = draw_seed(tensors["x"], True, between_layers, within)
    weight = tensors["weight_hh[0]"]
    if operator is not LSTM:
        like_state: tuple[str, ...] = ("y", "hy") if operator is GRU else ()
        outputs = run_with_products(
            operator, tensors, options, ("y", "hy"), weight=weight, like_state=like_state
        )
        return outputs[0], outputs[1].contiguous()
    wanted = ("y", "hy", "cy", "cells") if return_cells else ("y", "hy", "cy")
    # Stock narrows all of them only in its oneDNN kernel, which takes neither of these.
    like_state = ("cy", "cells") if options.get("projection_size") else wanted if was_packed else ()
    outputs = run_with_products(
        LSTM, tensors, options, wanted, weight=weight, like_state=like_state
    )
    result = outputs[0], (outputs[1].contiguous(), outputs[2].contiguous())
    return (*result, outputs[3]) if return_cells else result
