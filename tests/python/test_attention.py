"""The attention core, through scaled_dot_product_attention."""

import math

import pytest
import torch
from support import assert_close, assert_same, leaf, run
from torch.nn.attention.bias import causal_lower_right

import seqfuse.torch as sf

attend = sf.functional.scaled_dot_product_attention
stock = torch.nn.functional.scaled_dot_product_attention


@pytest.mark.parametrize(
    ("query", "key", "value", "options"),
    [
        ((2, 3, 17, 46), (2, 3, 29, 46), (2, 3, 29, 46), {}),
        ((2, 3, 17, 8), (2, 3, 29, 8), (2, 3, 29, 20), {"is_causal": True, "scale": 0.2}),
        ((2, 6, 5, 8), (2, 2, 300, 8), (2, 2, 300, 8), {"enable_gqa": True}),
        ((2, 6, 5, 8), (2, 2, 7, 8), (2, 3, 7, 8), {"enable_gqa": True}),
        ((5, 8), (7, 8), (7, 3), {}),
        ((4, 5, 8), (4, 7, 8), (4, 7, 3), {}),
        ((2, 3, 4, 5, 8), (2, 1, 4, 7, 8), (1, 3, 1, 7, 3), {}),
        ((2, 1, 5, 8), (4, 7, 8), (7, 3), {}),
    ],
)
def test_matches_stock(dtype, query, key, value, options):
    assert_same(attend, stock, leaf(*query), leaf(*key), leaf(*value), dtype=dtype, **options)


@pytest.mark.parametrize("shape", [(17, 29), (3, 17, 29), (2, 1, 1, 29), (2, 3, 17, 29), (17, 1)])
@pytest.mark.parametrize("kind", ["bool", "bias"])
def test_masks_match_stock(dtype, shape, kind):
    mask = torch.rand(shape) > 0.3 if kind == "bool" else leaf(*shape)
    assert_same(
        attend, stock, leaf(2, 3, 17, 8), leaf(2, 3, 29, 8), leaf(2, 3, 29, 8), mask, dtype=dtype
    )


@pytest.mark.parametrize("alignment", ["start", "end"])
@pytest.mark.parametrize("window", [(3, None), (None, 2), (40, 7), (0, 0)])
def test_a_window_is_a_band_mask(alignment, window):
    distance = torch.arange(300) - torch.arange(270)[:, None] - (30 if alignment == "end" else 0)
    left, right = (300 if side is None else side for side in window)
    band = (distance >= -left) & (distance <= right)
    assert_same(
        lambda *operands: attend(*operands, alignment=alignment, window=window),
        lambda *operands: stock(*operands, band),
        *(leaf(1, 2, length, 8) for length in (270, 300, 300)),
    )


@pytest.mark.parametrize("kind", ["per_head", "mean"])
@pytest.mark.parametrize("quiet", [False, True])
def test_weights_are_differentiable(dtype, kind, quiet):
    def formula(q, k, v):
        scores = torch.exp(q @ k.mT / math.sqrt(8))
        weights = scores / (scores.sum(-1, keepdim=True) + quiet)
        return weights @ v, weights if kind == "per_head" else weights.mean(1)

    def ours(*operands):
        return attend(*operands, quiet_softmax=quiet, return_weights=kind)

    assert_same(ours, formula, leaf(2, 3, 9, 8), leaf(2, 3, 11, 8), leaf(2, 3, 11, 5), dtype=dtype)


def test_a_packed_batch_equals_its_samples_alone():
    queries, keys = [0, 5, 5, 300], [0, 7, 9, 280]

    def apart(q, k, v):
        spans = zip(queries, queries[1:], keys, keys[1:], strict=False)
        return torch.cat(
            [stock(q[:, a:b], k[:, c:d], v[:, c:d], is_causal=True) for a, b, c, d in spans], 1
        )

    def packed(*operands):
        return attend(*operands, is_causal=True, query_offsets=queries, key_offsets=keys)

    assert_same(packed, apart, leaf(2, 300, 8), leaf(2, 280, 8), leaf(2, 280, 8))


def test_a_query_that_sees_no_key_gives_zeros():
    q, k, v = (leaf(1, 1, 3, 4) for _ in range(3))
    options = {"is_causal": True, "hide_keys": torch.tensor([[True, False, False]])}
    y, weights = attend(q, k, v, return_weights="per_head", **options)
    assert not y[0, 0, 0].any() and not weights[0, 0, 0].any()
    assert torch.equal(y, attend(q, k, v, **options))
    assert all(g.isfinite().all() for g in torch.autograd.grad(y[:, :, 1:].sum(), (q, k, v)))


@pytest.mark.parametrize("queries", [1, 20])
@pytest.mark.parametrize("how", ["hide_keys", "bool", "float", "full", "lengths"])
def test_nan_in_padding_reaches_nothing(how, queries):
    hidden = torch.zeros(1, 9, dtype=torch.bool)
    hidden[0, 8 if how == "lengths" else 4] = True
    options = {
        "hide_keys": {"hide_keys": hidden},
        "bool": {"attn_mask": ~hidden},
        "float": {"attn_mask": torch.zeros(1, 9).masked_fill(hidden, -math.inf)},
        "full": {"attn_mask": ~hidden.repeat(queries, 1)},
        "lengths": {"key_lengths": [8]},
    }[how]

    def poisoned(q, k, v):
        nan = torch.zeros(9, 1).masked_fill(hidden.T, math.nan)
        return attend(q, k + nan, v + nan, **options)

    def without(q, k, v):
        return stock(q, k[:, :, ~hidden[0]], v[:, :, ~hidden[0]])

    assert_same(poisoned, without, leaf(1, 2, queries, 8), leaf(1, 2, 9, 8), leaf(1, 2, 9, 8))


def test_nan_in_real_data_propagates():
    q, k, v = torch.randn(3, 1, 1, 4, 8)
    k[0, 0, 2, 0] = math.nan
    assert attend(q, k, v).isnan().all()


def test_a_huge_finite_bias_is_added_and_does_not_hide():
    bias = torch.full((3, 5), torch.finfo(torch.float32).min)
    v = leaf(1, 1, 5, 2)
    y = attend(torch.randn(1, 1, 3, 4), torch.randn(1, 1, 5, 4), v, bias)
    assert_close(y, v.mean(2, keepdim=True).expand(1, 1, 3, 2))
    assert_close(torch.autograd.grad(y.sum(), v)[0], torch.full_like(v, 3 / 5))


def test_true_keeps():
    zeros, v = torch.zeros(2, 1), torch.tensor([[1.0], [3.0]])
    assert attend(zeros[:1], zeros, v, torch.tensor([[True, False]])).item() == 1


def test_causal_alignment():
    q, k, v = torch.zeros(2, 1), torch.zeros(5, 1), torch.arange(1.0, 6)[:, None]
    assert attend(q, k, v, is_causal=True).flatten().tolist() == [1, 1.5]
    assert attend(q, k, v, is_causal=True, alignment="end").flatten().tolist() == [2.5, 3]
    assert attend(q, k, v, causal_lower_right(2, 5)).flatten().tolist() == [2.5, 3]


def test_odd_strides_give_the_bits_of_a_dense_copy():
    q, k, v = torch.randn(1 + 3 * 2 * 40 * 46)[1:].view(3, 1, 2, 40, 46)
    mask = torch.randn(40, 43)[:, :40]
    assert torch.equal(attend(q, k, v, mask), attend(q.clone(), k.clone(), v.clone(), mask.clone()))


def test_padding_causal_bias_and_dropout_together():
    hidden = torch.arange(40) >= torch.tensor([[40], [25]])
    options = {"dropout_p": 0.3, "is_causal": True, "hide_keys": hidden}
    operands = (*(leaf(2, 3, 40, 8) for _ in range(3)), leaf(3, 40, 40))
    torch.manual_seed(5)
    kept = attend(*operands, return_weights="per_head", **options)[1] != 0

    def formula(q, k, v, bias):
        unseen = hidden[:, None, None] | torch.ones(40, 40, dtype=torch.bool).triu(1)
        weights = (q @ k.mT / math.sqrt(8) + bias).masked_fill(unseen, -math.inf).softmax(-1)
        return weights * kept / 0.7 @ v

    def ours(*operands):
        torch.manual_seed(5)
        return attend(*operands, **options)

    assert_close(run(ours, operands), run(formula, operands, dtype=torch.float64))
