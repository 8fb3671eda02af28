"""Writes what Paddle saves of a FusedFeedForward, and its parameters after three steps.

It needs an environment of its own: pip install paddlepaddle==3.3.1
"""

import json
from pathlib import Path

import numpy as np
import paddle
from paddle import ParamAttr
from paddle.incubate.nn import FusedFeedForward
from paddle.regularizer import L1Decay, L2Decay

HERE = Path(__file__).parent
layer = FusedFeedForward(
    3,
    4,
    linear1_weight_attr=ParamAttr(learning_rate=0.5, regularizer=L2Decay(0.3)),
    linear1_bias_attr=ParamAttr(need_clip=False),
    linear2_weight_attr=ParamAttr(regularizer=L1Decay(0.2)),
    linear2_bias_attr=ParamAttr(trainable=False),
    ln2_scale_attr=ParamAttr(learning_rate=2.0, regularizer=L2Decay(0.0)),
)
random = np.random.default_rng(0)
for parameter in layer.parameters():
    parameter.set_value(random.standard_normal(parameter.shape, np.float32))
paddle.save(layer.state_dict(), str(HERE / "paddle_feed_forward.pdparams"))

optimizer = paddle.optimizer.Momentum(
    0.1,
    momentum=0.9,
    parameters=layer.parameters(),
    weight_decay=0.05,
    grad_clip=paddle.nn.ClipGradByGlobalNorm(1.0),
)
for _ in range(3):  # The layer's kernel needs a GPU, so the loss is of the parameters alone.
    sum(parameter.sin().sum() for parameter in layer.parameters()).backward()
    optimizer.step()
    optimizer.clear_grad()
trained = {name: value.tolist() for name, value in layer.state_dict().items()}
(HERE / "paddle_feed_forward.json").write_text(json.dumps(trained) + "\n")
