"""CPU autocast and bfloat16 models reach the bfloat16 kernels, and keep what stock keeps wide."""

import copy
from unittest import mock

import pytest
import torch
from models import encoder_layer
from support import accelerated, assert_close, leaf, our_calls, packed, randomized, run
from torch import nn
from transformers.pytorch_utils import Conv1D

import seqfuse.torch as sf
from seqfuse.torch import _products, _support
from seqfuse.torch._operators import Operator

MODELS = {
    "Linear": lambda: nn.Linear(8, 6),
    "Conv1D": lambda: Conv1D(6, 8),
    "post-norm": encoder_layer,
    "pre-norm": lambda: encoder_layer(norm_first=True, activation="gelu"),
}


@pytest.fixture
def weights_read():
    """The dtype or the precision of each matrix that a kernel reads, as on a CPU that gains."""
    found, run_natively = set(), Operator.run

    def recording(self, tensors, *arguments):
        for name, weight in tensors.items():
            if "weight" in name and weight is not None:
                is_packed = not isinstance(weight, torch.Tensor)
                found.add(weight.format.precision if is_packed else weight.dtype)
        return run_natively(self, tensors, *arguments)

    with (
        mock.patch.object(Operator, "run", recording),
        mock.patch.object(_support, "_HAS_BFLOAT16_DOT", True),
    ):
        yield found


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize(("tokens", "dtype"), [(3, torch.float32), (40, torch.bfloat16)])
def test_training_multiplies_in_bfloat16_given_enough_rows(kind, tokens, dtype, weights_read):
    stock, x = randomized(MODELS[kind]()), leaf(2, tokens, 8)
    if kind == "post-norm":
        stock.activation = nn.functional.gelu  # Rounding would carry values across ReLU's kink.
    with torch.autocast("cpu"):
        ours, theirs = run(accelerated(stock), (x,)), run(stock, (x,))
    assert weights_read == {dtype} and ours[0].dtype == theirs[0].dtype
    assert_close(ours, theirs, torch.bfloat16)


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize(("precision", "read"), [("exact", "bfloat16"), ("int8", "int8")])
@torch.no_grad()
def test_a_frozen_model_follows_autocast_and_writes(kind, precision, read, weights_read):
    model, x = sf.freeze(MODELS[kind](), precision=precision), torch.randn(2, 40, 8)
    weights = packed(model)
    for donor in (randomized(MODELS[kind]()).eval() for _ in range(2)):
        model.load_state_dict(donor.state_dict())
        weights_read.clear()
        with torch.autocast("cpu"):
            results = [model(x) for _ in range(6)]
        assert weights_read == {read} and packed(model) == weights
        assert all(torch.equal(result, results[0]) for result in results)
        assert_close(results[0], donor(x), torch.bfloat16)
    assert torch.equal(model(x), sf.freeze(donor, precision=precision)(x))


def test_a_pre_norm_blocks_residual_stays_wide(weights_read):
    stock, x = encoder_layer(norm_first=True), 1000 * torch.randn(2, 40, 8)
    with torch.autocast("cpu"):
        assert (accelerated(stock)(x) - stock(x)).abs().max() < 0.05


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
