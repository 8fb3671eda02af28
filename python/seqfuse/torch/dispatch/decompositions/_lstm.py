from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from seqfuse.torch.dispatch.decompositions._call import NO_ENTRIES, Call, Entries, Outputs
from seqfuse.torch.dispatch.decompositions._recurrent import Layers, States, Step
from seqfuse.torch.dispatch.decompositions._values import only, widened


def _next_cell(gates: Tensor, c: Tensor) -> Tensor:
    i, f, g = gates.unbind(1)
    return f.sigmoid() * c + i.sigmoid() * g.tanh()


def _next_clipped_cell(gates: Tensor, c: Tensor, low: float, high: float, nan: bool) -> Tensor:
    """Where it clips, the operands are cleared too, so that their NaN reaches no gradient."""
    free = _next_cell(gates.detach(), c.detach())
    below = ~(free >= low) if nan else free < low
    above = free > high
    inside = ~(below | above)
    cell = _next_cell(only(inside[:, None], gates), only(inside, c))
    return cell.masked_fill(below, low).masked_fill(above, high)


def lstm(
    call: Call,
    *,
    cx: Tensor | None = None,
    weight_hr: Entries = NO_ENTRIES,
    cell_norm_scale: Entries = NO_ENTRIES,
    cell_norm_shift: Entries = NO_ENTRIES,
    projection_size: int | None = None,
    lstm_state_clip_min: float | None = None,
    lstm_state_clip_max: float | None = None,
    lstm_state_clip_nan: bool = False,
    **shared: Any,
) -> Outputs:
    layers = Layers(call=call, **shared)

    def step_of(unit: int) -> Step:
        gate_sum = layers.gate_sum(unit)
        projection = widened(weight_hr[unit]) if projection_size else None

        def step(from_x: Tensor, dropped: Tensor, states: States) -> States:
            gates = gate_sum(from_x, dropped).unflatten(1, (4, layers.state_size))
            if lstm_state_clip_min is None or lstm_state_clip_max is None:
                c = _next_cell(gates[:, :3], states[1])
            else:
                limits = lstm_state_clip_min, lstm_state_clip_max, lstm_state_clip_nan
                c = _next_clipped_cell(gates[:, :3], states[1], *limits)
            is_plain = layers.norm == "none"
            shown = c if is_plain else layers.normed(c, cell_norm_scale, cell_norm_shift, unit)
            h = gates[:, 3].sigmoid() * shown.tanh()
            h = h if projection is None else functional.linear(h, projection)
            return h, shown if layers.norm == "summed_gates" else c

        return step

    fuses = not (
        lstm_state_clip_min is not None
        # PyTorch tells a projection by the states' widths, and ONNX's LSTM has none.
        or projection_size == layers.state_size
        or (projection_size is not None and torch.compiler.is_exporting())
    )
    return layers.run(step_of, torch.lstm if fuses else None, (cx, layers.state_size), weight_hr)
