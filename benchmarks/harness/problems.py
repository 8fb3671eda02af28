"""A row of sizes, such as those of workloads.json, as PyTorch modules with their inputs."""

import copy
import json
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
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
    # The same call by the operator's own names. Empty if the row has padding, or dropout.
    arguments: dict[str, Any] = field(default_factory=dict)

    def operand_bytes(self) -> int:
        return sum(_data(x).nbytes for x in (*self.inputs, *self.stock.parameters()))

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


def _converted(operator: str, row: Row, stock: nn.Module, x: Any, **others: Any) -> Problem:
    return Problem(operator, row, stock, sf.accelerate(copy.deepcopy(stock)), (x,), **others)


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
    names = ("weight_ih", "weight_hh", "bias_ih", "bias_hh", "weight_hr")
    weights = dict(zip(names, map(list, zip(*stock.all_weights, strict=True)), strict=False))
    options = {"state_size": row["hidden"], "num_layers": row["layers"]}
    options["bidirectional"] = stock.bidirectional
    if "projection" in row:
        options["projection_size"] = row["projection"]
    arguments = {} if "shortest" in row else {"x": x} | weights | options
    return _converted(operator, row, stock, x, flops=(flops, 3 * flops), arguments=arguments)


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
    arguments = dict(zip(("query", "key", "value"), inputs, strict=False)) | {"causal": ours.causal}
    if row.keys() & {"shortest", "dropout"}:
        arguments = {}
    work = (flops, 3.5 * flops)
    return Problem("attention", row, stock, ours, tuple(inputs), work, arguments=arguments)


class _SelfAttention(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return self[0](x, x, x, need_weights=False)[0]


def _multi_head_attention(row: Row) -> Problem:
    module = nn.MultiheadAttention(row["d_model"], row["heads"], batch_first=True)
    x = torch.randn(row["batch"], row["tokens"], row["d_model"])
    names = ("qkv_weight", "qkv_bias", "output_weight", "output_bias")
    arguments = {"query": x, **dict(zip(names, module.parameters(), strict=True))}
    arguments |= {"d_model": row["d_model"], "n_heads": row["heads"], "dropout": 0.0}
    return _converted("multi_head_attention", row, _SelfAttention(module), x, arguments=arguments)


class FirstOutput(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return self[0](x)[0]


def _encoder(row: Row) -> Problem:
    from transformers import BertConfig, BertModel

    config = BertConfig(
        vocab_size=row["vocab"],
        hidden_size=row["d_model"],
        num_hidden_layers=row["layers"],
        num_attention_heads=row["heads"],
        intermediate_size=row["hidden"],
        hidden_dropout_prob=0.0,
        attention_probs_dropout_prob=0.0,
    )
    model = BertModel(config, add_pooling_layer=False)
    ids = torch.randint(1, row["vocab"], (row["batch"], row["tokens"]))
    positions = torch.arange(row["tokens"]).repeat(row["batch"], 1)
    *tables, scale, shift = model.embeddings.parameters()
    arguments = {"ids": [ids, positions, torch.zeros_like(ids)], "tables": tables}
    arguments |= {"stack_norm_scale": scale, "stack_norm_shift": shift}
    # In the order of a BertLayer's parameters.
    projections = ("query", "key", "value", "output")
    names = [f"{name}_{part}" for name in projections for part in ("weight", "bias")]
    names += ["attention_norm_scale", "attention_norm_shift", "weight1", "bias1", "weight2"]
    names += ["bias2", "feed_forward_norm_scale", "feed_forward_norm_shift"]
    by_name = zip(*(layer.parameters() for layer in model.encoder.layer), strict=True)
    arguments |= dict(zip(names, map(list, by_name), strict=True))
    arguments |= {"num_layers": row["layers"], "d_model": row["d_model"], "n_heads": row["heads"]}
    arguments["epsilon"] = config.layer_norm_eps
    return _converted("encoder", row, FirstOutput(model), ids, arguments=arguments)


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
    x = torch.randn(row["rows"], row["d_model"])
    names = ("weight1", "bias1", "weight2", "bias2", "norm_scale", "norm_shift")
    arguments = {"x": x, **dict(zip(names, stock.parameters(), strict=True))}
    arguments |= {"activation": row["activation"], "dropout_rate": 0.0}
    if "dropout" in row:
        arguments = {}
    return Problem("feed_forward", row, stock, ours, (x,), (flops, 3 * flops), arguments=arguments)


def _linear(row: Row) -> Problem:
    stock, x = nn.Linear(row["width"], row["width"]), torch.randn(row["rows"], row["width"])
    return _converted("linear", row, stock, x, arguments={"x": x, **dict(stock.named_parameters())})


class _Dropout(nn.Module):
    """It drops in inference too, where there would else be nothing to time."""

    def __init__(self, function: Callable[..., Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x, 0.1)


def _dropout(row: Row) -> Problem:
    x = torch.randn(row["rows"], row["width"])
    stock, ours = _Dropout(nn.functional.dropout), _Dropout(sf.functional.dropout)
    arguments = {"x": x, "seed": torch.tensor(0), "dropout": 0.1, "training": True}
    return Problem("dropout", row, stock, ours, (x,), arguments=arguments)


def _layer_norm(row: Row) -> Problem:
    stock, x = nn.LayerNorm(row["width"]), torch.randn(row["rows"], row["width"])
    for parameter in stock.parameters():
        nn.init.normal_(parameter)
    arguments = {"x": x, "scale": stock.weight, "shift": stock.bias}
    moved = (2 * x.nbytes, 5 * x.nbytes)
    return _converted("layer_norm", row, stock, x, bytes=moved, arguments=arguments)


def _embedding(row: Row) -> Problem:
    stock = nn.Embedding(row["vocab"], row["width"], max_norm=row.get("max_norm"))
    indices = (
        torch.rand(row["indices"], dtype=torch.float64) * math.log(row["vocab"] + 1)
    ).exp().long() - 1
    moved = 4 * row["indices"] * row["width"]
    arguments = {"indices": indices, "weight": stock.weight}
    if "max_norm" in row:
        arguments["max_norm"] = row["max_norm"]
    work = (2 * moved, 3 * moved + stock.weight.nbytes)
    return _converted("embedding", row, stock, indices, bytes=work, arguments=arguments)


_BUILDERS = {
    **{operator: partial(_recurrent, operator) for operator in RECURRENT},
    "attention": _attention,
    "multi_head_attention": _multi_head_attention,
    "encoder": _encoder,
    "feed_forward": _feed_forward,
    "linear": _linear,
    "dropout": _dropout,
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
