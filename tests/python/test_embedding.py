import math

import pytest
import torch
from support import accelerated, assert_close, assert_same
from torch import nn

import seqfuse.torch as sf


@pytest.mark.parametrize("shape", [(), (0,), (7,), (3, 5), (2, 1, 2, 1, 2, 1, 2, 1, 2)])
@pytest.mark.parametrize(
    "options",
    [{}, {"padding_idx": -2}, {"scale_grad_by_freq": True}, {"sparse": True, "padding_idx": 1}],
)
def test_matches_stock(dtype, shape, options):
    stock = nn.Embedding(6, 19, **options)
    ours, stock.sparse = accelerated(stock), False  # Stock's sparse gradient fails on a lone index.
    assert_same(ours, stock, torch.randint(6, shape), dtype=dtype)


@pytest.mark.parametrize("norm_type", [0, 1, 2, 3.5, math.inf, -math.inf])
def test_max_norm_changes_the_table_as_stock_does(norm_type):
    stock = nn.Embedding(20, 9, max_norm=0.1, norm_type=norm_type)
    ours = accelerated(stock)
    indices = torch.randint(10, (4, 8), dtype=torch.int32)
    stock.cpu()  # Its CUDA kernel takes norms other than 1 and 2 differently.
    assert_close((ours(indices), ours.weight), (stock(indices.cpu()), stock.weight))
    assert torch.equal(ours.weight[10:].cpu(), stock.weight[10:])


def test_keep_table_limits_the_rows_and_leaves_the_table():
    stock = nn.Embedding(20, 9, max_norm=1.0)
    ours = sf.Embedding(20, 9, max_norm=1.0, keep_table=True)
    ours.load_state_dict(stock.state_dict())
    before, indices = ours.weight.clone(), torch.randint(20, (30,))
    assert_same(ours, stock, indices)
    ours(indices)
    assert torch.equal(ours.weight, before)


def test_max_norm_tells_autograd_that_the_table_changed():
    module = sf.Embedding(5, 3, max_norm=0.1)
    square = module.weight**2
    module(torch.tensor([1]))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        square.sum().backward()


def test_two_lookups_with_max_norm_share_one_backward_pass():
    module = sf.Embedding(5, 3, max_norm=0.1)
    (module(torch.tensor([1])) + module(torch.tensor([2]))).sum().backward()
    assert module.weight.grad[:, 0].tolist() == [0, 1, 1, 0, 0]


def test_the_sparse_gradient_keeps_duplicates_and_drops_padding():
    module = sf.Embedding(5, 2, padding_idx=0, sparse=True)
    module(torch.tensor([3, 0, 3, 1])).sum().backward()
    assert module.weight.grad._indices().tolist() == [[3, 3, 1]]


def test_the_gradient_has_the_same_bits_every_time():
    weight, gradient = torch.randn(8, 300, requires_grad=True), torch.randn(320, 300)
    y = sf.functional.embedding(torch.arange(320) % 8, weight)
    runs = [torch.autograd.grad(y, weight, gradient, retain_graph=True)[0] for _ in range(20)]
    assert all(torch.equal(run, runs[0]) for run in runs)


def test_a_bad_index_is_named_and_nothing_is_written():
    module = sf.Embedding(10, 4, max_norm=0.01)
    before = module.weight.clone()
    with pytest.raises(IndexError, match=r"indices must be from 0 to 9, got 10 at position \[1\]"):
        module(torch.tensor([3, 10]))
    with pytest.raises(IndexError, match=r"got -1 at position \[0\]"):
        module(torch.tensor([-1]))
    assert torch.equal(module.weight, before)
    assert torch.equal(module(torch.tensor([3]))[0], module.weight[3])
