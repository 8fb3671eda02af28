from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from seqfuse.torch._decompositions._call import NO_ENTRIES, Call, Entries, Outputs
from seqfuse.torch._decompositions._dropout import BETWEEN_LAYERS, RECURRENT, Place, drop
from seqfuse.torch._decompositions._layer_norm import layer_norm
from seqfuse.torch._decompositions._sequences import Sequences
from seqfuse.torch._decompositions._values import checked, only, widened

# From the input's product, h and c, to the next h and c.
Step = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]


def _place(x: Tensor) -> Place:
    """Of ``[steps, batch, width]`` in a dropout mask."""
    steps, samples, columns = [torch.arange(extent, device=x.device) for extent in x.shape]
    return Place(columns, x.shape[2], steps[:, None], samples)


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


def _walk(
    step: Step,
    from_x: Tensor,
    h: Tensor,
    c: Tensor,
    real: Tensor | None,
    resets: Tensor | None,
    reverse: bool,
) -> tuple[Tensor, Tensor]:
    """The states before the walk and after each step of it, in the order taken."""
    steps, inputs = from_x.shape[0], from_x.unbind()
    hs, cs = [h], [c]
    for t in reversed(range(steps)) if reverse else range(steps):
        cut = t + 1 if reverse else t  # A reset at t cuts the sequence between t - 1 and t.
        carried = ~resets[cut] if resets is not None and cut < steps else None
        h, c = step(inputs[t], only(carried, h), only(carried, c))
        if real is not None:
            h, c = torch.where(real[t], h, hs[-1]), torch.where(real[t], c, cs[-1])
        hs.append(h)
        cs.append(c)
    return torch.stack(hs), torch.stack(cs)


def _as_flags(resets: Tensor) -> Tensor:
    if resets.dtype == torch.bool:
        return resets
    return checked(resets, (resets == 0) | (resets == 1), "resets must be 0 or 1") != 0


def lstm(
    call: Call,
    *,
    x: Tensor,
    hx: Tensor | None = None,
    cx: Tensor | None = None,
    weight_ih: Entries,
    weight_hh: Entries,
    weight_hr: Entries = NO_ENTRIES,
    bias_ih: Entries = NO_ENTRIES,
    bias_hh: Entries = NO_ENTRIES,
    gate_norm_scale: Entries = NO_ENTRIES,
    gate_norm_shift: Entries = NO_ENTRIES,
    recurrent_norm_scale: Entries = NO_ENTRIES,
    recurrent_norm_shift: Entries = NO_ENTRIES,
    cell_norm_scale: Entries = NO_ENTRIES,
    cell_norm_shift: Entries = NO_ENTRIES,
    lengths: Tensor | None = None,
    resets: Tensor | None = None,
    state_size: int,
    num_layers: int = 1,
    bidirectional: bool = False,
    reverse: bool = False,
    projection_size: int | None = None,
    p: float = 0.0,
    recurrent_dropout: float = 0.0,
    lstm_state_clip_min: float | None = None,
    lstm_state_clip_max: float | None = None,
    lstm_state_clip_nan: bool = False,
    norm: str = "none",
    epsilon: float = 1e-5,
    low_memory: bool = False,  # It changes no result.
) -> Outputs:
    one_step, directions = x.dim() == 2, 2 if bidirectional else 1
    x = x[None] if one_step else x
    units, batch = num_layers * directions, x.shape[1]
    hx = x.new_zeros(units, batch, projection_size or state_size) if hx is None else hx
    cx = x.new_zeros(units, batch, state_size) if cx is None else cx
    h0, c0 = hx if hx.dim() == 3 else hx[None], cx if cx.dim() == 3 else cx[None]
    p = p if call.training and num_layers > 1 else 0.0

    def fused() -> Outputs:
        parameters, has_biases = [], len(bias_ih) + len(bias_hh) > 0
        for unit in range(units):
            parameters += [weight_ih[unit], weight_hh[unit]]
            for biases in (bias_ih, bias_hh) if has_biases else ():
                bias = biases[unit] if unit in biases else x.new_zeros(4 * state_size)
                parameters.append(bias.to(x.dtype))
            parameters += [weight_hr[unit]] if projection_size else []
        y, hy, cy = torch.lstm(
            x.flip(0) if reverse else x,
            (h0.contiguous(), c0.contiguous()),
            parameters,
            has_biases,
            num_layers,
            p,
            call.training or torch.is_grad_enabled(),  # cuDNN has no backward pass otherwise.
            bidirectional,
            False,
        )
        return {"y": y.flip(0) if reverse else y, "hy": hy, "cy": cy}

    def step_of(unit: int) -> Step:
        def normed(values: Tensor, scale: Entries, shift: Entries) -> Tensor:
            return layer_norm(
                call, x=values, scale=scale.get(unit), shift=shift.get(unit), epsilon=epsilon
            )["y"]

        recurrent = widened(weight_hh[unit])
        projection = widened(weight_hr[unit]) if projection_size else None
        biases = [widened(entries[unit]) for entries in (bias_ih, bias_hh) if unit in entries]
        bias = sum(biases, recurrent.new_zeros(()))
        mask = None
        if call.training and recurrent_dropout > 0:
            ones = recurrent.new_ones(1, batch, recurrent.shape[1])
            place = partial(_place, ones)
            mask = drop(call.in_layer(unit), ones, RECURRENT, recurrent_dropout, place)[0]

        def step(from_x: Tensor, h: Tensor, c: Tensor) -> tuple[Tensor, Tensor]:
            from_h = functional.linear(h if mask is None else h * mask, recurrent)
            if norm == "each_product":
                from_x = normed(from_x, gate_norm_scale, gate_norm_shift)
                from_h = normed(from_h, recurrent_norm_scale, recurrent_norm_shift)
            gates = from_x + from_h
            if norm == "summed_gates":
                gates = normed(gates, gate_norm_scale, gate_norm_shift)
            gates = (gates + bias).unflatten(1, (4, state_size))
            if lstm_state_clip_min is None or lstm_state_clip_max is None:
                c = _next_cell(gates[:, :3], c)
            else:
                c = _next_clipped_cell(
                    gates[:, :3], c, lstm_state_clip_min, lstm_state_clip_max, lstm_state_clip_nan
                )
            shown = c if norm == "none" else normed(c, cell_norm_scale, cell_norm_shift)
            h = gates[:, 3].sigmoid() * shown.tanh()
            h = h if projection is None else functional.linear(h, projection)
            return h, shown if norm == "summed_gates" else c

        return step

    def step_by_step() -> Outputs:
        real = Sequences("", batch, x.shape[0], x.device, lengths).real()
        real = real if real is None else real.mT[..., None]
        flags = resets if resets is None else resets[..., None]
        if flags is not None:
            flags = _as_flags(flags if real is None else flags.masked_fill(~real, 0))
        below, hy, cy, cells = only(real, widened(x)), [], [], []
        for layer in range(num_layers):
            if layer > 0:
                below = drop(call.in_layer(layer), below, BETWEEN_LAYERS, p, partial(_place, below))
            above = []
            for direction in range(directions):
                unit, backwards = layer * directions + direction, reverse or direction == 1
                from_x = functional.linear(below, widened(weight_ih[unit]))
                h, c = widened(h0[unit]), widened(c0[unit])
                hs, cs = _walk(step_of(unit), from_x, h, c, real, flags, backwards)
                hy.append(hs[-1])
                cy.append(cs[-1])
                above.append(only(real, hs[1:].flip(0) if backwards else hs[1:]))
                cells.append(only(real, cs[1:].flip(0) if backwards else cs[1:]))
            below = torch.cat(above, 2)
        return {
            "y": below.to(x.dtype),
            "hy": torch.stack(hy).to(h0.dtype),
            "cy": torch.stack(cy).to(c0.dtype),
            "cells": torch.stack(cells).to(c0.dtype),
        }

    fuses = not (
        call.elementary
        or "cells" in call.wanted
        or lengths is not None
        or resets is not None
        or lstm_state_clip_min is not None
        or norm != "none"
        or (call.training and recurrent_dropout > 0)
        or (p > 0 and call.seed is not None)
        or not x.dtype == hx.dtype == cx.dtype
        or x.numel() == 0
        # PyTorch tells a projection by the states' widths, and ONNX's LSTM has none.
        or projection_size == state_size
        or (projection_size is not None and torch.compiler.is_exporting())
    )
    outputs = fused() if fuses else step_by_step()
    if one_step:
        outputs["y"] = outputs["y"][0]
        if units == 1:
            outputs["hy"], outputs["cy"] = outputs["hy"][0], outputs["cy"][0]
    return outputs
