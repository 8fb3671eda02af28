from typing import Any

import torch

from seqfuse.torch.dispatch.decompositions._call import Call, Outputs
from seqfuse.torch.dispatch.decompositions._recurrent import Layers, Step


def rnn(call: Call, *, nonlinearity: str = "tanh", **shared: Any) -> Outputs:
    layers, is_tanh = Layers(call=call, **shared), nonlinearity == "tanh"
    activation = torch.tanh if is_tanh else torch.relu

    def step_of(unit: int) -> Step:
        gate_sum = layers.gate_sum(unit)
        return lambda from_x, dropped, _: (activation(gate_sum(from_x, dropped)),)

    return layers.run(step_of, torch.rnn_tanh if is_tanh else torch.rnn_relu)
