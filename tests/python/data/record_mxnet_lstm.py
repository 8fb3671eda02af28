"""Writes mxnet_lstm.json: what MXNet's fused LSTM makes of a flat parameter vector.

It needs an environment of its own: pip install mxnet==1.9.1 numpy==1.23.5
"""

import json
from pathlib import Path

import mxnet
import numpy as np

STEPS, BATCH, INPUT, HIDDEN, LAYERS = 3, 2, 2, 3, 2
random = np.random.default_rng(0)
size = 2 * 4 * HIDDEN * ((INPUT + HIDDEN + 2) + (2 * HIDDEN + HIDDEN + 2))
state = (2 * LAYERS, BATCH, HIDDEN)
shapes = {"x": (STEPS, BATCH, INPUT), "flat": size, "hx": state, "cx": state}
inputs = {
    name: mxnet.nd.array(random.integers(-8, 9, shape) / 16) for name, shape in shapes.items()
}

inputs["flat"].attach_grad()
with mxnet.autograd.record():
    y, hy, cy = mxnet.nd.RNN(
        *inputs.values(),
        state_size=HIDDEN,
        num_layers=LAYERS,
        bidirectional=True,
        mode="lstm",
        state_outputs=True,
    )
    total = y.sum()
total.backward()

arrays = {**inputs, "y": y, "hy": hy, "cy": cy, "grad_flat": inputs["flat"].grad}
recording = {
    name: array.asnumpy().astype(float).round(8).tolist() for name, array in arrays.items()
}
Path(__file__).with_name("mxnet_lstm.json").write_text(
    json.dumps({"mxnet": mxnet.__version__, **recording}) + "\n"
)
