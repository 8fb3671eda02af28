"""Each operator's error against float64 is at most twice PyTorch's. `pytest -s` prints the table.

The error of a tensor is the root mean square of its differences, over that of its true values.
"""

import pytest
import torch
from support import accelerated, leaf, randomized, run
from torch import nn
from torch.nn import functional
from torch.utils._pytree import tree_leaves

import seqfuse.torch as sf


def modules(stock, *arguments, **keywords):
    return accelerated(stock), stock, arguments, keywords


def weight(outputs, inputs):
    return (torch.randn(outputs, inputs) / inputs**0.5).requires_grad_()


def linear():
    def stock(*operands):
        return functional.gelu(functional.linear(*operands))

    def ours(*operands):
        return sf.functional.linear(*operands, activation="gelu")

    return ours, stock, (leaf(300, 768), weight(96, 768), leaf(96)), {}


def feed_forward():
    def stock(x, weight1, weight2):
        return functional.layer_norm(x + functional.gelu(x @ weight1.T) @ weight2.T, x.shape[-1:])

    def ours(*operands):
        return sf.functional.feed_forward(*operands, activation="gelu")

    return ours, stock, (leaf(300, 96), weight(600, 96), weight(96, 600)), {}


def attention(**keywords):
    operands = tuple(leaf(2, 2, 300, 64) for _ in range(3))
    ours = sf.functional.scaled_dot_product_attention
    return ours, functional.scaled_dot_product_attention, operands, keywords


def multi_head_attention():
    x = leaf(150, 2, 96)
    return modules(randomized(nn.MultiheadAttention(96, 3)), x, x, x, need_weights=False)


def encoder_layer():
    stock = nn.TransformerEncoderLayer(96, 3, 256, 0.0, "gelu")
    return modules(randomized(stock), leaf(100, 2, 96))


PROBLEMS = {
    "embedding": lambda: modules(nn.Embedding(50, 96), torch.randint(50, (2000,))),
    "layer norm": lambda: modules(randomized(nn.LayerNorm(768)), leaf(1000, 768)),
    "RMS norm": lambda: modules(randomized(nn.RMSNorm(768, 1e-5)), leaf(1000, 768)),
    "linear, GELU": linear,
    "feed-forward": feed_forward,
    "attention": attention,
    "attention, causal": lambda: attention(is_causal=True),
    "multi-head attention": multi_head_attention,
    "encoder layer": encoder_layer,
    "LSTM": lambda: modules(nn.LSTM(48, 64, 2, bidirectional=True), leaf(60, 5, 48)),
    "GRU": lambda: modules(nn.GRU(48, 64, 2, bidirectional=True), leaf(60, 5, 48)),
    "RNN": lambda: modules(nn.RNN(48, 64, 2, bidirectional=True), leaf(60, 5, 48)),
}


def errors(results, exact):
    pairs = zip(tree_leaves(results), tree_leaves(exact), strict=True)
    return [
        float((t.detach() - truth.detach()).norm() / truth.detach().norm())
        for t, truth in pairs
        if truth is not None
    ]


@pytest.mark.parametrize("name", PROBLEMS)
def test_the_error_is_at_most_twice_pytorchs(name):
    ours, stock, arguments, keywords = PROBLEMS[name]()
    cells, worst = [], 0.0
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        exact = run(stock, arguments, keywords, torch.float64, dtype)
        mine, theirs = (errors(run(f, arguments, keywords, dtype), exact) for f in (ours, stock))
        ratio = max(a / max(b, 1e-30) for a, b in zip(mine, theirs, strict=True))
        cells.append(f"{max(mine):.1e} / {max(theirs):.1e} ({ratio:.2f})")
        worst = max(worst, ratio)
    print(f"\n| {name} | {' | '.join(cells)} |", end=" ")
    assert worst <= 2
