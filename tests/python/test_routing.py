"""A converted layer leaves a call to stock where stock is quicker. Other tests turn that off."""

import copy

import pytest
import torch
from models import bert
from support import accelerated, assert_close, assert_same, our_calls, packed
from torch import nn

import seqfuse.torch as sf

pytestmark = pytest.mark.default_routing


@pytest.mark.parametrize(
    ("sizes", "rows", "trains", "is_ours"),
    [
        ((64, 1), 8, False, True),
        ((64, 1), 200, False, False),
        ((8, 8), 200, False, False),
        ((64, 8), 200, False, True),
        ((64, 8), 1, False, False),
        ((512, 512), 1, False, True),
        ((512, 512), 1, True, False),
        ((64, 64), 15, False, True),
        ((64, 64), 15, True, False),
        ((64, 64), 16, True, True),
    ],
)
def test_a_linear_layer_steps_aside_where_stock_is_quicker(sizes, rows, trains, is_ours):
    stock, x = nn.Linear(*sizes), torch.randn(rows, sizes[0])
    with our_calls() as calls, torch.set_grad_enabled(trains):
        assert_close(accelerated(stock)(x), stock(x))
    assert bool(calls) == is_ours


@pytest.mark.parametrize(
    ("name", "sizes", "make_input"),
    [
        ("LayerNorm", [64], lambda rows: torch.randn(rows, 64, requires_grad=True)),
        ("Embedding", [100, 128], lambda rows: torch.randint(100, (rows,))),
    ],
)
def test_a_small_norm_or_lookup_trains_in_stock(name, sizes, make_input):
    stock = getattr(nn, name)(*sizes)
    for rows, is_ours in ((1900, False), (2048, True)):
        with our_calls() as calls:
            assert_same(accelerated(stock), stock, make_input(rows))
        assert bool(calls) == is_ours

    with our_calls() as calls:
        getattr(sf, name)(*sizes)(make_input(4))  # Our own class was asked for by name.
        with torch.no_grad():
            accelerated(stock)(make_input(4))
    assert len(calls) == 2


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN, nn.LSTMCell, nn.GRUCell, nn.RNNCell])
def test_a_float64_recurrent_layer_is_left_to_stock_unless_it_is_tiny(kind, convert):
    for hidden, is_ours in ((5, True), (64, False)):
        stock, x = kind(4, hidden).double(), torch.randn(3, 4, dtype=torch.float64)
        ours = convert(copy.deepcopy(stock))
        with our_calls() as calls:
            assert_close(ours(x), stock(x))
        assert bool(calls) == is_ours


def _transformer():
    model = nn.Transformer(32, 4, 1, 1, 64, dropout=0.0, batch_first=True)
    padding = {"src_key_padding_mask": torch.arange(9) > torch.tensor([[8], [4]])}
    return model, [*torch.randn(2, 2, 9, 32, dtype=torch.float64)], padding


def _attention():
    x = torch.randn(9, 2, 32, dtype=torch.float64)
    return nn.MultiheadAttention(32, 4), [x, x, x], {}


def _norms():
    model = nn.Sequential(nn.Embedding(40, 64), nn.LayerNorm(64), nn.RMSNorm(64), nn.Linear(64, 8))
    return model, [torch.randint(40, (2, 9))], {}


def _bert():
    ids = torch.randint(40, (8, 16))
    return bert(hidden_size=128, initializer_range=0.02), [ids, ids > 3], {}


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("make", [_transformer, _attention, _norms, _bert])
def test_a_float64_model_is_left_to_stock(make, trains, convert):
    stock, arguments, keywords = make()
    ours = convert(copy.deepcopy(stock.double().eval()))
    with torch.set_grad_enabled(trains):
        ours(*arguments, **keywords)  # A block's trial runs its kernels.
        with our_calls() as calls:
            assert_close(ours(*arguments, **keywords)[0], stock(*arguments, **keywords)[0])
    assert not calls and not packed(ours)


def test_the_report_says_that_float64_is_left_to_stock():
    report = sf.report(sf.accelerate(_bert()[0].double()))
    assert report.share == 0 and "stock is quicker in float64" in str(report)


@torch.no_grad()
def test_a_model_that_becomes_float64_after_freezing_is_left_to_stock():
    stock, (ids,), _ = _norms()
    ours = sf.freeze(copy.deepcopy(stock)).double()
    with our_calls() as calls:
        assert_close(ours(ids), stock.double()(ids))
    assert not calls


def test_an_extra_argument_is_never_left_to_stock():
    stock = nn.LayerNorm(64).double()
    x, residual = torch.randn(2, 100, 64, dtype=torch.float64)
    assert_close(accelerated(stock)(x, residual=residual), stock(x + residual))
