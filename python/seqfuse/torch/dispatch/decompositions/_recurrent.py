"""What the recurrent operators share: all but the formulas of one step."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from seqfuse.torch._internals import is_tracing
from seqfuse.torch.dispatch.decompositions._call import Call, Entries, Outputs
from seqfuse.torch.dispatch.decompositions._dropout import BETWEEN_LAYERS, RECURRENT, Place, drop
from seqfuse.torch.dispatch.decompositions._layer_norm import layer_norm
from seqfuse.torch.dispatch.decompositions._sequences import Sequences
from seqfuse.torch.dispatch.decompositions._values import checked, only, widened

States = tuple[Tensor, ...]  # h, and then any cell state.
# From the input's product, h after dropout and the states, to the next states.
Step = Callable[[Tensor, Tensor, States], States]


def _place(x: Tensor) -> Place:
    """Of ``[steps, batch, width]`` in a dropout mask."""
    steps, samples, columns = [torch.arange(extent, device=x.device) for extent in x.shape]
    return Place(columns, x.shape[2], steps[:, None], samples)


def _as_flags(resets: Tensor, real: Tensor | None) -> Tensor:
    """Those on padding are false, whatever is there."""
    if resets.dtype == torch.bool:
        return resets if real is None else resets & real
    resets = only(real, resets)
    return checked(resets, (resets == 0) | (resets == 1), "resets must be 0 or 1") != 0


def _walk(
    step: Step,
    from_x: Tensor,
    states: States,
    mask: Tensor | None,
    real: Tensor | None,
    resets: Tensor | None,
    reverse: bool,
) -> list[Tensor]:
    """Each state before the walk and after each step of it, in the order taken."""
    steps, inputs = from_x.shape[0], from_x.unbind()
    history = [states]
    for t in reversed(range(steps)) if reverse else range(steps):
        cut = t + 1 if reverse else t  # A reset at t cuts the sequence between t - 1 and t.
        carried = ~resets[cut] if resets is not None and cut < steps else None
        states = tuple(only(carried, state) for state in states)
        states = step(inputs[t], states[0] if mask is None else states[0] * mask, states)
        if real is not None:
            pairs = zip(states, history[-1], strict=True)
            states = tuple(torch.where(real[t], new, old) for new, old in pairs)
        history.append(states)
    return [torch.stack(same) for same in zip(*history, strict=True)]


class _Packing:
    """The way between ``[1, tokens, ...]`` and ``[steps, batch, ...]``."""

    def __init__(self, lengths: Tensor, tokens: int, by_step: bool) -> None:
        valid = torch.cat([lengths >= 0, (lengths.sum() == tokens)[None]])
        valid = torch.cat([valid, lengths[1:] <= lengths[:-1]]) if by_step else valid
        rule = "packed_lengths must add up to the tokens of x, and by step they must not rise"
        self.lengths = lengths = checked(lengths, valid, rule)
        # Where the lengths cannot be read, any sample may have all the tokens.
        is_unknown = is_tracing() or lengths.is_meta or len(lengths) == 0
        steps = tokens if is_unknown else int(lengths.max())
        real = torch.arange(steps, device=lengths.device)[:, None] < lengths
        in_order = (real if by_step else real.mT).flatten().cumsum(0)
        in_order = in_order.view_as(real) if by_step else in_order.view_as(real.mT).mT
        self.places = only(real, in_order)  # Counted from 1, with 0 for padding.
        self.tokens = tokens

    def padded(self, packed: Tensor) -> Tensor:
        rows = packed[0]
        return torch.cat([rows.new_zeros(1, *rows.shape[1:]), rows])[self.places]

    def packed(self, padded: Tensor) -> Tensor:
        rows = padded.flatten(0, 1)
        zeros = rows.new_zeros(1 + self.tokens, *rows.shape[1:])
        return zeros.index_put((self.places.flatten(),), rows, accumulate=True)[None, 1:]


@dataclass(kw_only=True)
class Layers:
    """The inputs and options that every recurrent operator has."""

    call: Call
    x: Tensor
    hx: Tensor | None = None
    weight_ih: Entries
    weight_hh: Entries
    bias_ih: Entries | None = None
    bias_hh: Entries | None = None
    gate_norm_scale: Entries | None = None
    gate_norm_shift: Entries | None = None
    recurrent_norm_scale: Entries | None = None
    recurrent_norm_shift: Entries | None = None
    lengths: Tensor | None = None
    packed_lengths: Tensor | None = None
    resets: Tensor | None = None
    state_size: int
    num_layers: int = 1
    bidirectional: bool = False
    reverse: bool = False
    p: float = 0.0
    recurrent_dropout: float = 0.0
    norm: str = "none"
    epsilon: float = 1e-5
    low_memory: bool = False  # It changes no result.
    packing: str = "by_sample"

    # What a step is made of.

    def normed(
        self,
        values: Tensor,
        scale: Entries | None,
        shift: Entries | None,
        unit: int,
        part: slice = slice(None),
    ) -> Tensor:
        """``values`` are that part of the gates."""
        times, plus = [e[unit][part] if e and unit in e else None for e in (scale, shift)]
        return layer_norm(self.call, x=values, scale=times, shift=plus, epsilon=self.epsilon)["y"]

    def bias(self, entries: Entries | None, unit: int) -> Tensor:
        zeros = self.x.new_zeros(self.weight_hh[unit].shape[0])
        return widened((entries or {}).get(unit, zeros))

    def gate_sum(self, unit: int) -> Callable[[Tensor, Tensor], Tensor]:
        """From the input's product and h, to both products and biases, with the norms."""
        recurrent = widened(self.weight_hh[unit])
        bias = self.bias(self.bias_ih, unit) + self.bias(self.bias_hh, unit)

        def summed(from_x: Tensor, h: Tensor) -> Tensor:
            from_h = functional.linear(h, recurrent)
            if self.norm == "each_product":
                from_x = self.normed(from_x, self.gate_norm_scale, self.gate_norm_shift, unit)
                from_h = self.normed(
                    from_h, self.recurrent_norm_scale, self.recurrent_norm_shift, unit
                )
            gates = from_x + from_h
            if self.norm == "summed_gates":
                gates = self.normed(gates, self.gate_norm_scale, self.gate_norm_shift, unit)
            return gates + bias

        return summed

    # The whole operator.

    def run(
        self,
        step_of: Callable[[int], Step],
        fused: Callable[..., Any] | None,
        cell: tuple[Tensor | None, int] | None = None,
        weight_hr: Entries | None = None,
    ) -> Outputs:
        """``fused`` is ``torch.lstm`` or its like, if that has the operator's own options.

        ``cell`` is an LSTM's cx and its width.
        """
        one_step = self.x.dim() == 2
        x = self.x[None] if one_step else self.x
        units = len(self.weight_hh)
        batch = x.shape[1] if self.packed_lengths is None else self.packed_lengths.shape[0]
        given = [(self.hx, self.weight_hh[0].shape[1]), *([cell] if cell else [])]
        initial = tuple(
            x.new_zeros(units, batch, width) if t is None else t if t.dim() == 3 else t[None]
            for t, width in given
        )
        p = self.p if self.call.training and self.num_layers > 1 else 0.0
        if fused is not None and self._suits_stock(x, initial, p):
            outputs = self._by_stock(fused, x, initial, p, weight_hr)
        elif self.packed_lengths is None:
            outputs = self._step_by_step(step_of, x, initial, p, self.lengths, self.resets)
        else:
            lengths = self.packed_lengths.to(x.device)
            packing = _Packing(lengths, x.shape[1], self.packing == "by_step")
            resets = None if self.resets is None else packing.padded(self.resets)
            outputs = self._step_by_step(
                step_of, packing.padded(x), initial, p, packing.lengths, resets
            )
            outputs["y"] = packing.packed(outputs["y"])
            if "cells" in outputs:
                outputs["cells"] = packing.packed(outputs["cells"].movedim(0, 2)).movedim(2, 0)
        for name in ("y", "hy", "cy") if units == 1 else ("y",):
            if one_step and name in outputs:
                outputs[name] = outputs[name][0]
        return outputs

    def _suits_stock(self, x: Tensor, initial: States, p: float) -> bool:
        return not (
            self.call.elementary
            or "cells" in self.call.wanted
            or self.lengths is not None
            or self.packed_lengths is not None
            or self.resets is not None
            or self.norm != "none"
            or (self.call.training and self.recurrent_dropout > 0)
            or (p > 0 and self.call.seed is not None)
            or any(state.dtype != x.dtype for state in initial)
            or x.numel() == 0
        )

    def _by_stock(
        self,
        fused: Callable[..., Any],
        x: Tensor,
        initial: States,
        p: float,
        weight_hr: Entries | None,
    ) -> Outputs:
        parameters, has_biases = [], bool(self.bias_ih) or bool(self.bias_hh)
        for unit in range(len(self.weight_hh)):
            parameters += [self.weight_ih[unit], self.weight_hh[unit]]
            for biases in (self.bias_ih, self.bias_hh) if has_biases else ():
                parameters.append(self.bias(biases, unit).to(x.dtype))
            parameters += [weight_hr[unit]] if weight_hr else []
        states = [state.contiguous() for state in initial]
        y, *final = fused(
            x.flip(0) if self.reverse else x,
            states if len(states) > 1 else states[0],
            parameters,
            has_biases,
            self.num_layers,
            p,
            self.call.training or torch.is_grad_enabled(),  # cuDNN has no backward pass otherwise.
            self.bidirectional,
            False,
        )
        return {"y": y.flip(0) if self.reverse else y} | dict(zip(("hy", "cy"), final))  # noqa: B905

    def _mask(self, unit: int, h: Tensor) -> Tensor | None:
        if not self.call.training or self.recurrent_dropout == 0:
            return None
        ones = h.new_ones(1, *h.shape)
        place = partial(_place, ones)
        return drop(self.call.in_layer(unit), ones, RECURRENT, self.recurrent_dropout, place)[0]

    def _step_by_step(
        self,
        step_of: Callable[[int], Step],
        x: Tensor,
        initial: States,
        p: float,
        lengths: Tensor | None,
        resets: Tensor | None,
    ) -> Outputs:
        directions = 2 if self.bidirectional else 1
        real = Sequences("", x.shape[1], x.shape[0], x.device, lengths).real()
        real = real if real is None else real.mT[..., None]
        flags = resets if resets is None else _as_flags(resets[..., None], real)
        below, final, cells = only(real, widened(x)), [], []
        for layer in range(self.num_layers):
            if layer > 0:
                place = partial(_place, below)
                below = drop(self.call.in_layer(layer), below, BETWEEN_LAYERS, p, place)
            above = []
            for direction in range(directions):
                unit, backwards = layer * directions + direction, self.reverse or direction == 1
                from_x = functional.linear(below, widened(self.weight_ih[unit]))
                states = tuple(widened(state[unit]) for state in initial)
                mask = self._mask(unit, states[0])
                walked = _walk(step_of(unit), from_x, states, mask, real, flags, backwards)
                final.append([history[-1] for history in walked])
                by_step = [only(real, s[1:].flip(0) if backwards else s[1:]) for s in walked]
                above.append(by_step[0])
                cells += by_step[1:]
            below = torch.cat(above, 2)
        outputs = {"y": below.to(x.dtype)}
        for index, state in enumerate(initial):
            stacked = torch.stack([of_unit[index] for of_unit in final])
            outputs[("hy", "cy")[index]] = stacked.to(state.dtype)
        if cells:
            outputs["cells"] = torch.stack(cells).to(initial[1].dtype)
        return outputs
