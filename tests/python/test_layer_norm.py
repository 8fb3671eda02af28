import pytest
import torch
from support import accelerated, assert_close, assert_same, leaf, randomized
from torch import nn

import seqfuse.torch as sf


@pytest.mark.parametrize("shape", [(37,), (5, 37), (4, 5, 37)])
@pytest.mark.parametrize("options", [{}, {"bias": False}, {"elementwise_affine": False}])
def test_layer_norm_matches_stock(dtype, shape, options):
    stock = randomized(nn.LayerNorm(shape, **options))
    assert_same(accelerated(stock), stock, leaf(3, 4, 5, 37), dtype=dtype)


@pytest.mark.parametrize("shape", [(37,), (5, 37)])
@pytest.mark.parametrize("affine", [True, False])
def test_rms_norm_matches_stock(dtype, shape, affine):
    stock = randomized(nn.RMSNorm(shape, 1e-3, affine))
    assert_same(accelerated(stock), stock, leaf(3, 5, 37), dtype=dtype)


def test_rms_norm_has_stocks_default_epsilon(dtype):
    x = torch.full((2, 8), 1e-4 if dtype != torch.float64 else 1e-8, dtype=dtype)
    assert_close(sf.functional.rms_norm(x, [8]), nn.functional.rms_norm(x, [8]))


def test_the_residual_is_added_first(dtype):
    def ours(x, residual, weight):
        return sf.functional.layer_norm(x, [21], weight, residual=residual, return_sum=True)

    def stock(x, residual, weight):
        return nn.functional.layer_norm(x + residual, [21], weight), x + residual

    assert_same(ours, stock, leaf(6, 21), leaf(6, 21), leaf(21), dtype=dtype)


def test_a_transposed_input_gives_a_contiguous_output_like_stock():
    assert sf.LayerNorm(8)(torch.randn(3, 4, 8).transpose(0, 1)).is_contiguous()


def test_a_mean_far_from_zero_costs_no_accuracy():
    y = sf.functional.layer_norm(torch.tensor([40000.0, 40001, 40002, 40003]), [4])
    torch.testing.assert_close(
        y, torch.tensor([-1.3416, -0.4472, 0.4472, 1.3416]), atol=1e-4, rtol=0
    )
    # A spread of a few units in the last place, where the mean itself has no float32.
    x = (2.0**24 + 2 * torch.randint(3, (5, 1000))).float().requires_grad_()
    stock = nn.LayerNorm(1000)
    assert_same(accelerated(stock), stock, x)


@pytest.mark.parametrize("norm", [sf.functional.layer_norm, sf.functional.rms_norm])
def test_the_decomposition_is_right_where_a_rows_squares_overflow(norm):
    scales = torch.tensor([[1.0], [1e30]])
    x, tangent = torch.randn(2, 2, 5) * scales
    expected = torch.func.jvp(lambda v: norm(v, [5], eps=1e-5), (x.double(),), (tangent.double(),))
    actual = torch.func.jvp(lambda v: norm(v, [5], eps=1e-5), (x,), (tangent,))
    assert_close(actual, [t.float() for t in expected])
    assert_close(actual[0], norm(x, [5], eps=1e-5))
