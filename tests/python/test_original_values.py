"""A rounded weight is rounded in its own layer's products, and in nobody else's."""

import copy

import pytest
import torch
import transformers
from support import assert_close, first
from torch import nn
from torch.nn import functional as F

import seqfuse.torch as sf

X = torch.randn(5, 2, 128, generator=torch.Generator().manual_seed(2))
H = torch.zeros(1, 2, 128)


def attend(m):
    weights = m.in_proj_weight, m.in_proj_bias, None, None, False, 0.0, *m.out_proj.parameters()
    return F.multi_head_attention_forward(X, X, X, 128, 2, *weights)[0]


OWN_ARITHMETIC = {
    "linear": (lambda: nn.Linear(128, 128), lambda m: F.linear(X, m.weight, m.bias)),
    "by keyword": (lambda: nn.Linear(128, 128), lambda m: F.linear(X, weight=m.weight)),
    "addmm": (lambda: transformers.Conv1D(128, 128), lambda m: torch.addmm(m.bias, X[0], m.weight)),
    "attention": (lambda: nn.MultiheadAttention(128, 2), attend),
    "cell": (lambda: nn.GRUCell(128, 128), lambda m: torch.gru_cell(X[0], H[0], *m.parameters())),
    "layers": (
        lambda: nn.GRU(128, 128),
        lambda m: torch.gru(X, H, [*m.parameters()], True, 1, 0.0, False, False, False)[0],
    ),
}


@pytest.mark.parametrize("precision", ["int8", "bfloat16"])
@pytest.mark.parametrize("case", OWN_ARITHMETIC)
def test_ones_own_arithmetic_has_the_original_values(case, precision):
    make, compute = OWN_ARITHMETIC[case]
    stock = make()
    ours = sf.freeze(copy.deepcopy(stock), precision=precision)
    assert_close(compute(ours), compute(stock))
    assert_close(
        *(torch.autograd.grad(compute(m).sum(), next(m.parameters())) for m in (ours, stock))
    )


class Attends(nn.Module):
    def __init__(self):
        super().__init__()
        self.projection = nn.Linear(128, 128)

    def forward(self, x):
        x = F.linear(x, self.projection.weight)
        return F.scaled_dot_product_attention(x, x, x)


@pytest.mark.parametrize("compiles", [False, True])
@torch.no_grad()
def test_so_has_that_of_a_module_whose_attention_is_ours(compiles):
    stock = Attends()
    ours = sf.freeze(copy.deepcopy(stock), precision="int8")
    assert_close((torch.compile(ours, backend="aot_eager") if compiles else ours)(X), stock(X))


@pytest.mark.parametrize("kind", [nn.Linear, nn.GRU])
@torch.no_grad()
def test_a_subclass_of_a_layer_is_rounded_as_the_layer_is(kind):
    class Subclass(kind):
        def forward(self, x):
            return super().forward(x)

    stock, subclass = kind(128, 128), Subclass(128, 128)
    subclass.load_state_dict(stock.state_dict())
    exact = first(stock(X))
    y, expected = (first(sf.freeze(model, precision="int8")(X)) for model in (subclass, stock))
    assert torch.equal(y, expected) and (y - exact).abs().max() > 1e-4
