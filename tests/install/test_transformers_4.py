"""With transformers 4, single layers run in seqfuse, and none of its blocks is fused."""

import copy

import pytest
import torch
import transformers
import transformers.modeling_utils
from support import assert_close, assert_same, kernels_at_any_size, our_calls, packed, randomized
from torch import nn

import seqfuse.torch as sf

OF_SINGLE_LAYERS = {"attention", "dropout", "embedding", "layer_norm", "linear", "rms_norm"}
IDS = torch.tensor([[5, 9, 2, 11, 7], [8, 3, 4, 0, 0]])


@pytest.fixture(autouse=True)
def _with_transformers_4():
    assert transformers.__version__.startswith("4."), "`make test-versions` runs this file"
    torch.manual_seed(0)
    with kernels_at_any_size():
        yield


@pytest.fixture(params=["bert", "distilbert", "gpt2", "llama", "t5"])
def stock(request):
    sizes = {"vocab_size": 12, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    sizes |= {"intermediate_size": 48, "hidden_dim": 48, "d_ff": 48, "d_kv": 16}
    config = transformers.AutoConfig.for_model(request.param, **sizes)
    return randomized(transformers.AutoModel.from_config(config)).eval()


def hidden_states(model):
    decoder = {"decoder_input_ids": IDS[:, :2]} if model.config.is_encoder_decoder else {}
    return model(IDS, attention_mask=IDS > 0, **decoder).last_hidden_state


@pytest.mark.parametrize("convert", [sf.accelerate, sf.freeze])
def test_a_models_layers_are_ours_and_its_blocks_are_not(stock, convert):
    ours = convert(copy.deepcopy(stock))
    with torch.no_grad(), our_calls() as calls:
        assert_close(hidden_states(ours), hidden_states(stock))
    assert "linear" in calls or convert is sf.accelerate
    assert calls and set(calls) <= OF_SINGLE_LAYERS
    assert bool(packed(ours)) == (convert is sf.freeze)
    assert any(entry.fused for entry in sf.report(ours))
    assert_close(hidden_states(sf.restore(ours)), hidden_states(stock))


def test_gradients_are_stocks(stock):
    ours, slope = sf.accelerate(copy.deepcopy(stock)), torch.randn(32)
    gradients = [
        torch.autograd.grad(
            (hidden_states(model) @ slope).mean(), [*model.parameters()], allow_unused=True
        )
        for model in (ours, stock)
    ]
    assert_close(*gradients)


@pytest.mark.parametrize(
    ("make", "operator"),
    [
        (lambda: nn.LSTM(8, 4), "lstm"),
        (lambda: nn.TransformerEncoderLayer(8, 2, 12, dropout=0.0), "feed_forward"),
    ],
)
def test_pytorchs_own_blocks_are_still_fused(make, operator):
    stock = make()
    with our_calls() as calls:
        assert_same(sf.accelerate(copy.deepcopy(stock)), stock, torch.randn(5, 3, 8))
    assert operator in calls
