"""The rows of workloads.json, as PyTorch modules with their inputs."""

import copy
import json
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from harness.timing import Call
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence

import seqfuse.torch as sf

Row = dict[str, Any]
RECURRENT = {"lstm": nn.LSTM, "gru": nn.GRU, "rnn": nn.RNN}


@dataclass(frozen=True)
class Problem:
    operator: str
    row: Row
    stock: nn.Module
    ours: nn.Module
    inputs: tuple[Any, ...]
    # Useful work, forward and in training. It leaves out padding and masked pairs.
    flops: tuple[float, float] | None = None
    bytes: tuple[float, float] | None = None

    def to(self, dtype: torch.dtype) -> "Problem":
        inputs = [x.to(dtype) if _data(x).is_floating_point() else x for x in self.inputs]
        return replace(self, ours=copy.deepcopy(self.ours).to(dtype), inputs=tuple(inputs))

    def call(
        self, module: nn.Module, mode: str, function: Callable[..., Any] | None = None
    ) -> Call:
        """Returns the output, and in training also the gradient of the first input or parameter."""
        forward = function or module
        if mode == "infer":
            module.eval()
            # Switching gradients off takes as long as the smallest rows do, so the caller does it.
            return lambda: (_data(forward(*self.inputs)),)

        module.train()
        inputs = [_as_leaf(x) for x in self.inputs]
        leaves = [_data(x) for x in inputs if _data(x).requires_grad] + list(module.parameters())
        incoming = incoming_gradient(_data(module(*inputs)))

        def step() -> tuple[Tensor, Tensor]:
            y = _data(forward(*inputs))
            return y, torch.autograd.grad(y, leaves, incoming)[0]

        return step

    def ours_for(self, mode: str) -> Call:
        return self.call(
            sf.freeze(copy.deepcopy(self.ours)) if mode == "infer" else self.ours, mode
        )


def incoming_gradient(y: Tensor) -> Tensor:
    return torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).to(y)


def _data(value: Any) -> Tensor:
    while isinstance(value, tuple):
        value = value[0]
    return value


def _as_leaf(x: Any) -> Any:
    if isinstance(x, PackedSequence):
        return PackedSequence(_as_leaf(x.data), *x[1:])
    return x.detach().requires_grad_(x.is_floating_point())


def lengths_of(row: Row, longest: int) -> Tensor:
    """Spread evenly from the shortest to the longest, in a fixed random order."""
    lengths = torch.linspace(row.get("shortest", longest), longest, row["batch"]).round().long()
    return lengths[torch.randperm(row["batch"], generator=torch.Generator().manual_seed(0))]


def _recurrent(operator: str, row: Row) -> Problem:
    stock = RECURRENT[operator](
        row["input"],
        row["hidden"],
        row["layers"],
        bidirectional=row.get("bidirectional", False),
        **({"proj_size": row["projection"]} if "projection" in row else {}),
    )
    x: Any = torch.randn(row["steps"], row["batch"], row["input"])
    lengths = lengths_of(row, row["steps"])
    if "shortest" in row:
        x = pack_padded_sequence(x, lengths, enforce_sorted=False)
    flops = 2 * int(lengths.sum()) * sum(p.numel() for p in stock.parameters() if p.dim() == 2)
    return Problem(
        operator, row, stock, sf.accelerate(copy.deepcopy(stock)), (x,), (flops, 3 * flops)
    )


class _Attention(nn.Module):
    def __init__(self, function: Callable[..., Tensor], row: Row) -> None:
        super().__init__()
        self.function = function
        self.dropout = row.get("dropout", 0.0)
        self.causal = row.get("causal", False)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
        return self.function(q, k, v, mask, self.dropout if self.training else 0.0, self.causal)


def _attention(row: Row) -> Problem:
    batch, heads, queries, keys, width = (
        row[n] for n in ("batch", "heads", "queries", "keys", "head_dim")
    )
    inputs = [torch.randn(batch, heads, length, width) for length in (queries, keys, keys)]
    lengths = lengths_of(row, keys)
    if "shortest" in row:
        inputs.append((torch.arange(keys) < lengths[:, None])[:, None, None])
    pairs = (
        batch * queries * (queries + 1) / 2 if row.get("causal") else queries * int(lengths.sum())
    )
    flops = 4 * heads * pairs * width
    stock = _Attention(nn.functional.scaled_dot_product_attention, row)
    ours = _Attention(sf.functional.scaled_dot_product_attention, row)
    return Problem("attention", row, stock, ours, tuple(inputs), (flops, 3.5 * flops))


class _FeedForward(nn.Module):
    def __init__(self, row: Row) -> None:
        super().__init__()
        self.first = nn.Linear(row["d_model"], row["hidden"])
        self.activation = {"relu": nn.ReLU, "gelu": nn.GELU}[row["activation"]]()
        self.second = nn.Linear(row["hidden"], row["d_model"])
        self.dropout = nn.Dropout(row.get("dropout", 0.0))
        self.norm = nn.LayerNorm(row["d_model"])

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.dropout(self.activation(self.first(x)))
        return self.norm(x + self.dropout(self.second(hidden)))


def _feed_forward(row: Row) -> Problem:
    stock = _FeedForward(row)
    ours = sf.FusedFeedForward(
        row["d_model"], row["hidden"], stock.dropout.p, activation=row["activation"]
    )
    theirs = (
        stock.first.weight.T,
        stock.first.bias,
        stock.second.weight.T,
        stock.second.bias,
        *stock.norm.parameters(),
    )
    ours.load_state_dict(dict(zip(ours.state_dict(), theirs, strict=True)))
    flops = 4 * row["rows"] * row["d_model"] * row["hidden"]
    return Problem(
        "feed_forward",
        row,
        stock,
        ours,
        (torch.randn(row["rows"], row["d_model"]),),
        (flops, 3 * flops),
    )


def _layer_norm(row: Row) -> Problem:
    stock, x = nn.LayerNorm(row["width"]), torch.randn(row["rows"], row["width"])
    for parameter in stock.parameters():
        nn.init.normal_(parameter)
    ours = sf.accelerate(copy.deepcopy(stock))
    return Problem("layer_norm", row, stock, ours, (x,), bytes=(2 * x.nbytes, 5 * x.nbytes))


def _embedding(row: Row) -> Problem:
    stock = nn.Embedding(row["vocab"], row["width"], max_norm=row.get("max_norm"))
    indices = (
        torch.rand(row["indices"], dtype=torch.float64) * math.log(row["vocab"] + 1)
    ).exp().long() - 1
    moved = 4 * row["indices"] * row["width"]
    ours = sf.accelerate(copy.deepcopy(stock))
    return Problem(
        "embedding",
        row,
        stock,
        ours,
        (indices,),
        bytes=(2 * moved, 3 * moved + stock.weight.nbytes),
    )


_BUILDERS = {
    **{operator: partial(_recurrent, operator) for operator in RECURRENT},
    "attention": _attention,
    "feed_forward": _feed_forward,
    "layer_norm": _layer_norm,
    "embedding": _embedding,
}


def build(operator: str, row: Row) -> Problem:
    torch.manual_seed(0)
    return _BUILDERS[operator](row)


def cpu_rows(pattern: str = "") -> list[tuple[str, Row]]:
    """Those whose "operator name" holds the pattern."""
    workloads = json.loads((Path(__file__).parents[1] / "workloads.json").read_text())
    rows = [(operator, row) for operator, listed in workloads.items() for row in listed]
    return [
        (op, row) for op, row in rows if row["on"] != "cuda" and pattern in f"{op} {row['name']}"
    ]


def modes_of(row: Row) -> list[str]:
    return row.get("modes", ["infer", "train"])
