"""Converted nn.Conv1d layers, and the function."""

import copy

import pytest
import torch
import transformers
from support import accelerated, assert_close, assert_same, leaf, our_calls, packed
from torch import nn

import seqfuse
import seqfuse.torch as sf

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")

LAYERS = {
    "strided": lambda: nn.Conv1d(6, 20, 5, stride=3, padding=2),
    "pointwise": lambda: nn.Conv1d(6, 7, 1, bias=False),
    "same": lambda: nn.Conv1d(6, 4, 4, dilation=3, padding="same"),
    "grouped": lambda: nn.Conv1d(6, 9, 3, groups=3, padding="valid"),
    "depthwise": lambda: nn.Conv1d(6, 6, 7, groups=6, padding=3),
    "reflected": lambda: nn.Conv1d(6, 5, 4, padding="same", padding_mode="reflect"),
    "circular": lambda: nn.Conv1d(6, 5, 3, padding=2, padding_mode="circular"),
    "normed": lambda: nn.utils.parametrizations.weight_norm(nn.Conv1d(6, 8, 9, groups=2), dim=2),
}


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("shape", [(2, 6, 23), (6, 23)])
def test_a_layer_is_stocks(name, shape, convert):
    stock, x = LAYERS[name](), leaf(*shape)
    ours = convert(copy.deepcopy(stock))
    with our_calls() as calls:
        assert_same(ours, stock, x)
    assert "conv1d" in calls and ours(x).stride() == stock(x).stride()
    assert sf.report(ours)[0].fused


def test_what_stock_refuses_has_its_error():
    ours = accelerated(LAYERS["grouped"]())
    for x, message in ((torch.ones(1, 6, 2), "Kernel size"), (torch.ones(1, 3, 9), "channels")):
        with pytest.raises(RuntimeError, match=message):
            ours(x)
    assert ours(torch.ones(0, 6, 9)).shape == (0, 9, 7)


@pytest.mark.parametrize("precision", ["exact", "bfloat16", "int8"])
def test_a_frozen_layer_compiles_for_any_length(precision):
    stock = nn.Conv1d(24, 40, 3, stride=2)
    ours = sf.freeze(copy.deepcopy(stock), precision=precision)
    torch.compiler.reset()
    compiled = torch.compile(ours, backend="aot_eager", fullgraph=True, dynamic=True)
    for steps in (9, 30):
        x = torch.randn(2, 24, steps)
        with torch.no_grad():
            assert torch.equal(compiled(x), y := ours(x))
        assert (y - stock(x)).norm() < 0.02 * y.norm()
    assert packed(ours) == ["weight"]


def test_the_function_trains_under_a_compiler():
    def convolve(x, weight):
        return sf.functional.conv1d(x, weight, stride=2, activation="gelu")

    torch.compiler.reset()
    compiled = torch.compile(convolve, backend="aot_eager", fullgraph=True, dynamic=True)
    for steps in (9, 30):
        assert_same(compiled, convolve, leaf(2, 4, steps), leaf(5, 4, 3))


@pytest.mark.parametrize("groups", [1, 6])
def test_a_stream_has_the_bits_of_one_causal_call(groups):
    weight, x = torch.randn(6, 6 // groups, 4), torch.randn(2, 30, 6)
    options = {"padding": "causal", "dilation": 2, "groups": groups, "channels_first": False}
    history, pieces = torch.zeros(2, 6, 6), []
    for piece in x.split([1, 2, 20, 1, 6], 1):
        y, history = sf.functional.conv1d(piece, weight, **options, history=history)
        pieces.append(y)
    assert torch.equal(torch.cat(pieces, 1), sf.functional.conv1d(x, weight, **options))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"padding": "full"}, "padding must be"),
        ({"padding": "same", "stride": 2}, "stride of 1"),
        ({"stride": (1, 1)}, "one number"),
        ({"history": torch.ones(1, 2, 2)}, "history needs causal"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(seqfuse.ArgumentError, match=message):
        sf.functional.conv1d(torch.ones(1, 2, 9), torch.ones(4, 2, 3), **options)


def test_wav2vec2_is_stocks():
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4}
    config = transformers.Wav2Vec2Config(**sizes, num_hidden_layers=1, conv_dim=[20] * 7)
    stock, sound = transformers.Wav2Vec2ForCTC(config).eval(), torch.randn(2, 3000)
    with our_calls() as calls:
        assert_close(accelerated(stock)(sound).logits, stock(sound).logits)
    assert calls.count("conv1d") >= 6


@pytest.mark.default_routing
def test_small_dense_layers_are_left_to_stock():
    model = nn.Sequential(nn.Conv1d(8, 8, 3), nn.Conv1d(8, 8, 3, groups=8), nn.Conv1d(8, 600, 31))
    with our_calls() as calls:
        sf.freeze(model)(torch.ones(1, 8, 40))
    assert calls == ["conv1d"] * 2 and packed(model) == ["2.weight"]
    assert [entry.fused for entry in sf.report(model)] == [False, True, True]


@pytest.mark.parametrize("groups", [1, 2, 90])
@pytest.mark.parametrize("stride", [1, 2, 3])
def test_both_orders_of_the_axes_have_the_same_bits(groups, stride):
    x, weight, bias = torch.randn(2, 90, 900), torch.randn(90, 90 // groups, 5), torch.randn(90)
    options = {
        "stride": stride,
        "padding": 3,
        "dilation": 2,
        "groups": groups,
        "activation": "gelu",
    }
    last = sf.functional.conv1d(x.mT.contiguous(), weight, bias, **options, channels_first=False)
    assert torch.equal(sf.functional.conv1d(x, weight, bias, **options), last.mT)
