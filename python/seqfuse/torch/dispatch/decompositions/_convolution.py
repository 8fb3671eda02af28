"""Conv1d."""

import torch
from torch import Tensor
from torch.nn import functional

from seqfuse.torch.dispatch.decompositions._call import Call, Outputs
from seqfuse.torch.dispatch.decompositions._dense import ACTIVATIONS


def conv1d(
    call: Call,
    *,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    history: Tensor | None = None,
    kernel_size: int,
    stride: int = 1,
    dilation: int = 1,
    padding: int = 0,
    padding_end: int | None = None,
    causal: bool = False,
    groups: int = 1,
    activation: str = "none",
    channels_first: bool = False,
) -> Outputs:
    def swapped(t: Tensor) -> Tensor:
        return t if channels_first else t.transpose(1, 2)

    x, reach, outputs = swapped(x), (kernel_size - 1) * dilation, {}
    if history is None:
        end = padding if padding_end is None else padding_end
        padded = functional.pad(x, (reach, 0) if causal else (padding, end))
    else:
        whole, held = torch.cat([swapped(history), x], 2), swapped(history).shape[2]
        padded = whole[..., held - reach :]
        outputs["next_history"] = swapped(whole[..., x.shape[2] :])
    taps, bias = weight.unflatten(1, (-1, kernel_size)), bias if bias is None else bias.to(x.dtype)
    y = functional.conv1d(padded, taps, bias, stride, 0, dilation, groups)
    return outputs | {"y": swapped(ACTIVATIONS[activation](y))}
