from collections.abc import Sequence
from typing import Any

from torch import Tensor

from seqfuse._arguments import flatten
from seqfuse._native import ArgumentError
from seqfuse.torch._operators import LSTM, Options, Tensors
from seqfuse.torch._support import draw_seed, run_with_products, split_arguments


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
    if not weight_hh or weight_hh[0].dim() == 0:
        raise ArgumentError("lstm: weight_hh must be a list of matrices")
    hx, cx = (None, None) if state is None else state
    given = {"x": x, "hx": hx, "cx": cx, "weight_ih": weight_ih, "weight_hh": weight_hh}
    tensors, options = split_arguments(LSTM, flatten(given | arguments) | {"lengths": lengths})
    options.setdefault("state_size", weight_hh[0].shape[0] // 4)
    options.setdefault("num_layers", len(weight_hh) // (2 if options.get("bidirectional") else 1))
    if arguments.get("weight_hr"):
        options.setdefault("projection_size", arguments["weight_hr"][0].shape[0])
    return run_lstm(tensors, options, return_cells)


def run_lstm(
    tensors: Tensors, options: Options, return_cells: bool, was_packed: bool = False
) -> Any:
    if options.get("training"):
        between_layers = options.get("p", 0) if options["num_layers"] > 1 else 0
        within = options.get("recurrent_dropout", 0)
        tensors["seed"] = draw_seed(tensors["x"], True, between_layers, within)
    wanted = ("y", "hy", "cy", "cells") if return_cells else ("y", "hy", "cy")
    # Stock narrows all of them only in its oneDNN kernel, which takes neither of these.
    like_state = ("cy", "cells") if options.get("projection_size") else wanted if was_packed else ()
    outputs = run_with_products(
        LSTM, tensors, options, wanted, weight=tensors["weight_hh[0]"], like_state=like_state
    )
    result = outputs[0], (outputs[1].contiguous(), outputs[2].contiguous())
    return (*result, outputs[3]) if return_cells else result
