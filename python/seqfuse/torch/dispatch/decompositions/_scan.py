"""The linear recurrences, a token at a time."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from seqfuse.torch.dispatch.decompositions._call import Call, Outputs
from seqfuse.torch.dispatch.decompositions._values import checked, only, widened


def _own_tokens(places: Tensor, lengths: Tensor | None, packed: Tensor | None) -> Tensor | None:
    """``[samples, steps]``: true on each sample's own, unless that is all of its row."""
    steps = len(places)
    if packed is not None:
        valid = (packed >= 0) & (packed.sum() == steps)
        packed = checked(packed, valid, "packed_lengths must add up to the steps").to(places.device)
        ends = packed.cumsum(0)[:, None]
        return (places >= ends - packed[:, None]) & (places < ends)
    if lengths is None:
        return None
    lengths = checked(lengths, (lengths >= 0) & (lengths <= steps), "lengths is out of range")
    return places < lengths.to(places.device)[:, None]


def _scan(
    step: Callable[..., tuple[Tensor, Tensor]],
    inputs: list[Tensor],
    state: Tensor | None,
    state_shape: tuple[int, ...],
    lengths: Tensor | None,
    packed_lengths: Tensor | None,
    resets: Tensor | None,
) -> Outputs:
    """``step`` takes a state and one token of each input. The first input is shaped like y."""

    def spread(flags: Tensor, like: Tensor) -> Tensor:
        return flags.reshape(*flags.shape, *[1] * (like.dim() - flags.dim()))

    first, inputs = inputs[0], [widened(t) for t in inputs]
    own = _own_tokens(torch.arange(first.shape[1], device=first.device), lengths, packed_lengths)
    if own is not None:  # With ones in the place of padding, no step makes a NaN.
        inputs = [torch.where(spread(own, t), t, 1) for t in inputs]
    state = inputs[0].new_zeros(len(inputs[0]), *state_shape) if state is None else widened(state)
    rows = [inputs[0][:, :0]]
    for at in range(first.shape[1]):
        before = state if resets is None else only(spread(resets[:, at] == 0, state), state)
        row, after = step(before, *(t[:, at] for t in inputs))
        state = after if own is None else torch.where(spread(own[:, at], state), after, state)
        rows.append(row[:, None])
    y = torch.cat(rows, 1)
    y = y if own is None else only(spread(own, y), y)
    y = y if packed_lengths is None else y.sum(0, keepdim=True)
    return {"y": y.to(first.dtype), "next_state": state if rows[1:] else state.clone()}


def _shared(t: Tensor, axis: int, count: int) -> Tensor:
    """With each entry along the axis repeated, so that there are ``count``."""
    return t.repeat_interleave(count // t.shape[axis], axis)


def selective_scan(
    call: Call,
    *,
    x: Tensor,
    dt: Tensor,
    a: Tensor,
    b: Tensor,
    c: Tensor,
    d: Tensor | None = None,
    dt_bias: Tensor | None = None,
    z: Tensor | None = None,
    state: Tensor | None = None,
    lengths: Tensor | None = None,
    packed_lengths: Tensor | None = None,
    resets: Tensor | None = None,
    softplus: bool = True,
    dt_min: float | None = None,
    dt_max: float | None = None,
) -> Outputs:
    channels = x.shape[2]
    rates = _shared(widened(a), 0, channels).t()

    def step(
        s: Tensor, x: Tensor, dt: Tensor, b: Tensor, c: Tensor, z: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        dt = dt if dt_bias is None else dt + dt_bias
        dt = functional.softplus(dt, threshold=40) if softplus else dt
        dt = dt if dt_min is None and dt_max is None else dt.clamp(dt_min, dt_max)
        dt = _shared(dt, 1, channels)[:, None]
        s = (dt * rates).exp() * s + dt * x[:, None] * _shared(b, 1, channels).mT
        y = (_shared(c, 1, channels).mT * s).sum(1)
        y = y if d is None else y + _shared(d, 0, channels) * x
        return y if z is None else y * functional.silu(z), s

    inputs = [x, dt, b, c] if z is None else [x, dt, b, c, z]
    return _scan(step, inputs, state, (b.shape[3], channels), lengths, packed_lengths, resets)


def gated_delta_rule(
    call: Call,
    *,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    state: Tensor | None = None,
    lengths: Tensor | None = None,
    packed_lengths: Tensor | None = None,
    resets: Tensor | None = None,
    scale: float | None = None,
    normalize: bool = False,
    epsilon: float = 1e-6,
) -> Outputs:
    heads, state_size, width = value.shape[2], key.shape[3], value.shape[3]
    factor = max(state_size, 1) ** -0.5 if scale is None else scale

    def column(t: Tensor) -> Tensor:
        t = t * (t.square().sum(-1, keepdim=True) + epsilon).rsqrt() if normalize else t
        return _shared(t, 1, heads)[..., None]

    def step(
        s: Tensor, value: Tensor, query: Tensor, key: Tensor, g: Tensor, beta: Tensor
    ) -> tuple[Tensor, Tensor]:
        key, s = column(key), g.exp()[..., None, None] * s
        s = s + key * (beta[..., None] * (value - (key * s).sum(2)))[:, :, None]
        return factor * (column(query) * s).sum(2), s

    inputs = [value, query, key, g, beta]
    return _scan(step, inputs, state, (heads, state_size, width), lengths, packed_lengths, resets)
