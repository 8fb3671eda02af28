from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from seqfuse.torch.dispatch.decompositions._call import Call, Outputs
from seqfuse.torch.dispatch.decompositions._recurrent import Layers, States, Step
from seqfuse.torch.dispatch.decompositions._values import widened


def gru(call: Call, *, reset_before: bool = False, **shared: Any) -> Outputs:
    layers = Layers(call=call, **shared)
    r_and_z, only_n = slice(0, 2 * layers.state_size), slice(2 * layers.state_size, None)
    is_normed = layers.norm != "none"

    def step_of(unit: int) -> Step:
        recurrent = widened(layers.weight_hh[unit])
        bias_ih, bias_hh = layers.bias(layers.bias_ih, unit), layers.bias(layers.bias_hh, unit)

        def term_of_x(from_x: Tensor, part: slice) -> Tensor:
            norm = layers.gate_norm_scale, layers.gate_norm_shift, unit, part
            product = from_x[:, part]
            return (layers.normed(product, *norm) if is_normed else product) + bias_ih[part]

        def term_of_h(h: Tensor, part: slice) -> Tensor:
            norm = layers.recurrent_norm_scale, layers.recurrent_norm_shift, unit, part
            product = functional.linear(h, recurrent[part])
            return (layers.normed(product, *norm) if is_normed else product) + bias_hh[part]

        def step(from_x: Tensor, dropped: Tensor, states: States) -> States:
            r, z = (term_of_x(from_x, r_and_z) + term_of_h(dropped, r_and_z)).sigmoid().chunk(2, 1)
            reset = (
                term_of_h(r * dropped, only_n) if reset_before else r * term_of_h(dropped, only_n)
            )
            n = (term_of_x(from_x, only_n) + reset).tanh()
            return (n + z * (states[0] - n),)

        return step

    return layers.run(step_of, None if reset_before else torch.gru)
