"""LinearCrossEntropy."""

import torch
from torch import Tensor

from seqfuse.torch.dispatch.decompositions._call import Call, Outputs
from seqfuse.torch.dispatch.decompositions._dense import affine
from seqfuse.torch.dispatch.decompositions._values import checked, only, widened


def linear_cross_entropy(
    call: Call,
    *,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    labels: Tensor,
    count: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> Outputs:
    counts = labels != ignore_index
    labels = torch.where(counts, labels, 0)
    labels = checked(labels, (labels >= 0) & (labels < weight.shape[0]), "labels is out of range")
    rows = counts.unsqueeze(-1)
    logits = affine(x if "logits" in call.wanted else only(rows, x), weight.to(x.dtype), bias)
    surprise = -only(rows, widened(logits)).log_softmax(-1)
    losses = (1 - label_smoothing) * surprise.gather(-1, labels.unsqueeze(-1)).squeeze(-1)
    if label_smoothing > 0:
        losses = losses + label_smoothing * surprise.mean(-1)
    losses = only(counts, losses)
    y = losses.sum()
    if count is not None:
        y = y / checked(count, count >= 0, "count is out of range")
    elif reduction == "mean":
        y = y / counts.sum()
    return {"y": y, "losses": losses, "logits": logits}
