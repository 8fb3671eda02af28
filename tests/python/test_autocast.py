"""CPU autocast and bfloat16 models reach the bfloat16 kernels, and keep what stock keeps wide."""

import copy
from unittest import mock

import pytest
import torch
from models import encoder_layer
from support import accelerated, assert_close, leaf, our_calls, packed, randomized, run
from torch import nn
from transformers.pytorch_utils import Conv1D

import seqfuse
import seqfuse.torch as sf
from seqfuse.torch.modules import _products

MODELS = {
    "Linear": lambda: nn.Linear(8, 6),
    "Conv1D": lambda: Conv1D(6, 8),
    "post-norm": encoder_layer,
    "pre-norm": lambda: encoder_layer(norm_first=True, activation="gelu"),
}


def test_a_product_rounds_its_operands_where_the_cpu_gains_by_that():
    """Such a CPU packs bfloat16 weights in pairs."""
    x, weight = leaf(70, 96), leaf(80, 96)
    rounds = seqfuse.PackedWeight(weight.detach(), "bfloat16").format.layout == "pairs"
    with torch.autocast("cpu"):
        y, alone = (sf.functional.linear(rows, weight) for rows in (x, x[:1]))
    assert torch.equal(alone, y[:1])
    operands = [(t.bfloat16() if rounds else t).double() for t in (x, weight)]
    exact = nn.functional.linear(*operands).bfloat16()
    assert (y != exact).double().mean() < 0.001  # A sum near a tie may fall either way.
    (gradient,) = torch.autograd.grad(y.sum(), x)
    assert_close(gradient, operands[1].sum(0).expand_as(x))


@pytest.mark.parametrize("kind", MODELS)
def test_training_agrees_with_stock(kind):
    stock, x = randomized(MODELS[kind]()), leaf(2, 40, 8)
    if kind == "post-norm":
        stock.activation = nn.functional.gelu  # Rounding would carry values across ReLU's kink.
    with torch.autocast("cpu"), our_calls() as calls:
        ours, theirs = run(accelerated(stock), (x,)), run(stock, (x,))
    assert calls and ours[0].dtype == theirs[0].dtype
    assert_close(ours, theirs, torch.bfloat16)


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize("precision", ["exact", "int8"])
@torch.no_grad()
def test_a_frozen_model_follows_autocast_and_writes(kind, precision):
    model, x = sf.freeze(MODELS[kind](), precision=precision), torch.randn(2, 40, 8)
    weights = packed(model)
    for donor in (randomized(MODELS[kind]()).eval() for _ in range(2)):
        model.load_state_dict(donor.state_dict())
        with torch.autocast("cpu"):
            results = [model(x) for _ in range(6)]
        assert packed(model) == weights
        assert all(torch.equal(result, results[0]) for result in results)
        assert_close(results[0], donor(x), torch.bfloat16)
    assert torch.equal(model(x), sf.freeze(donor, precision=precision)(x))


def test_a_pre_norm_blocks_residual_stays_wide():
    stock, x = encoder_layer(norm_first=True), 1000 * torch.randn(2, 40, 8)
    with torch.autocast("cpu"):
        assert (accelerated(stock)(x) - stock(x)).abs().max() < 0.05


@pytest.mark.parametrize(("has_dot", "expected"), [(True, ["linear"]), (False, [])])
def test_a_large_layer_under_autocast_is_ours_where_we_multiply_in_bfloat16(has_dot, expected):
    layer, x = accelerated(nn.Linear(256, 256)), torch.randn(64, 256)
    cpu = mock.patch.multiple(_products, STOCK_HAS_BFLOAT16=True, _HAS_BFLOAT16_DOT=has_dot)
    with cpu, torch.autocast("cpu"), our_calls() as calls:
        assert layer(x).dtype == torch.bfloat16
    assert calls == expected


def test_a_large_bfloat16_layer_is_left_to_onednn_unless_it_is_frozen():
    stock, x = nn.Linear(256, 256).bfloat16(), torch.randn(64, 256).bfloat16()
    for has_instructions, convert, expected in [
        (True, sf.accelerate, []),
        (False, sf.accelerate, ["linear"]),
        (True, sf.freeze, ["linear"]),
    ]:
        with (
            mock.patch.object(_products, "STOCK_HAS_BFLOAT16", has_instructions),
            our_calls() as calls,
        ):
            assert_close(convert(copy.deepcopy(stock))(x), stock(x))
        assert calls == expected
