"""In inference stock's Transformer modules compute otherwise than in training, and so do ours."""

import contextlib
import copy
import itertools

import pytest
import torch
from models import X, encoder_layer
from support import assert_close, our_calls, packed, randomized
from torch import nn

import seqfuse.torch as sf

pytestmark = pytest.mark.filterwarnings(
    "ignore:The PyTorch API of nested tensors",
    "ignore:enable_nested_tensor",
    "ignore:Support for mismatched",
    "ignore:Converting mask without torch.bool",
)

DISTANCE = torch.arange(5)[:, None] - torch.arange(5)
WINDOW, PADDING = (DISTANCE < 0) | (DISTANCE > 2), torch.arange(5) >= torch.tensor([[5], [3]])
MASKS = [None, WINDOW, WINDOW * -1e9, DISTANCE.abs() * -0.5, WINDOW.expand(4, 5, 5).clone()]
MASKS.append(nn.Transformer.generate_square_subsequent_mask(5))
PADDINGS = [None, PADDING, PADDING.float()]


@contextlib.contextmanager
def no_fast_path():
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(True)


MODES = [torch.no_grad, torch.enable_grad, no_fast_path, lambda: torch.device("cpu")]


def assert_same_in_every_mode(ours, stock, call):
    compared = 0
    for mode, *masks, is_causal in itertools.product(MODES, MASKS, PADDINGS, (False, True)):
        with torch.no_grad(), mode():
            try:
                expected = call(stock, *masks, is_causal)
            except RuntimeError:  # Its slow path wants a mask beside is_causal.
                assert is_causal and masks[0] is None
                continue
            actual = call(ours, *masks, is_causal)
        assert_close(actual.where(expected.isfinite(), 0), expected.nan_to_num())
        compared += bool(expected.isfinite().all())
    assert compared > 60


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Layer(nn.TransformerEncoderLayer):
    def forward(self, src, src_mask=None, src_key_padding_mask=None, is_causal=False):
        return -super().forward(src, src_mask, src_key_padding_mask, is_causal)


class Attention(nn.MultiheadAttention):
    def forward(self, *arguments, **keywords):
        return super().forward(*arguments, **keywords)


def changed(change, **settings):
    layer = encoder_layer(**settings).eval()
    change(layer)
    return layer


LAYERS = {
    "plain": encoder_layer,
    "pre-norm": lambda: encoder_layer(norm_first=True),
    "no bias": lambda: encoder_layer(bias=False),
    "silu": lambda: encoder_layer(activation=nn.functional.silu),
    "tanh gelu": lambda: encoder_layer(activation=nn.GELU("tanh")),
    "another activation": lambda: changed(lambda m: setattr(m, "activation", torch.tanh)),
    "another child": lambda: changed(lambda m: setattr(m, "linear1", Doubled(8, 12))),
    "hooked": lambda: changed(lambda m: m.norm1.register_forward_hook(lambda *_: None)),
    "subclass": lambda: encoder_layer(Layer),
}


def encode(model, mask, padding, is_causal):
    return model(X, mask, padding, is_causal)


@pytest.mark.parametrize("stacked", [False, True])
@pytest.mark.parametrize("kind", LAYERS)
def test_an_encoder_reads_its_masks_as_stock_does(kind, stacked, convert):
    stock = LAYERS[kind]()
    stock = randomized(nn.TransformerEncoder(stock, 2) if stacked else stock).eval()
    assert_same_in_every_mode(convert(copy.deepcopy(stock)), stock, encode)


@pytest.mark.parametrize("norm_first", [False, True])
def test_a_decoder_layer_reads_its_masks_as_stock_does(norm_first, convert):
    stock = randomized(encoder_layer(nn.TransformerDecoderLayer, norm_first=norm_first)).eval()
    assert_same_in_every_mode(
        convert(copy.deepcopy(stock)),
        stock,
        lambda model, mask, padding, causal: model(X, -X, mask, None, padding, None, causal),
    )


@pytest.mark.parametrize("need_weights", [False, True])
@pytest.mark.parametrize("settings", [{}, {"add_bias_kv": True}, {"add_zero_attn": True}])
@pytest.mark.parametrize("kind", [nn.MultiheadAttention, Attention])
def test_attention_reads_its_masks_as_stock_does(kind, settings, need_weights, convert):
    stock = randomized(kind(8, 2, batch_first=True, **settings)).eval()
    assert_same_in_every_mode(
        convert(copy.deepcopy(stock)),
        stock,
        lambda m, mask, padding, causal: m(X, X, X, padding, need_weights, mask, True, causal)[0],
    )


def test_a_causal_hint_shows_learned_keys_to_the_queries_past_the_last_key(convert):
    stock = randomized(nn.MultiheadAttention(8, 2, 0, True, True, True, batch_first=True))
    hint = {"attn_mask": DISTANCE[:, :3] < 0, "is_causal": True, "need_weights": False}
    ours = convert(copy.deepcopy(stock))
    assert_close(*(model(X, X[:, :3], X[:, :3], **hint)[0] for model in (ours, stock)))


@torch.no_grad()
def test_a_dropout_that_trains_in_a_layer_that_does_not_is_passed_over(convert):
    stock = encoder_layer(dropout=0.5).eval()
    ours = convert(copy.deepcopy(stock))
    ours.dropout1.train(), stock.dropout1.train()
    assert_close(ours(X), stock(X))


PARTS = ["layers", "layers.0", "layers.0.self_attn", "layers.0.linear1", "layers.1"]


@pytest.mark.parametrize("part", PARTS)
def test_freezing_a_part_of_an_encoder_changes_no_result(part):
    stock = randomized(nn.TransformerEncoder(encoder_layer(), 2)).eval()
    ours = copy.deepcopy(stock)
    sf.freeze(ours.get_submodule(part))
    weights = packed(ours)
    with torch.no_grad(), our_calls() as calls:
        assert_close(ours(X, None, PADDING), stock(X, None, PADDING))
    assert "feed_forward" in calls and packed(ours) == weights
    assert_same_in_every_mode(ours, stock, encode)


@torch.no_grad()
def test_an_encoder_that_is_built_of_a_frozen_layer_still_strips_its_padding():
    layer = randomized(encoder_layer())
    stock = nn.TransformerEncoder(layer, 2).eval()
    ours = nn.TransformerEncoder(sf.freeze(layer), 2).eval()
    assert_close(ours(X, None, PADDING), stock(X, None, PADDING))


@torch.no_grad()
def test_a_compiled_layer_reads_its_masks_as_a_compiled_stock_one(convert):
    stock = randomized(encoder_layer()).eval()
    models = convert(copy.deepcopy(stock)), stock
    compiled = [torch.compile(model, fullgraph=True, backend="aot_eager") for model in models]
    assert_close(*(model(X, MASKS[3] + 0.5 * (DISTANCE == 1), None, True) for model in compiled))


@torch.no_grad()
def test_our_own_layer_reads_its_masks_as_in_training():
    layer = randomized(encoder_layer(sf.TransformerEncoderLayer))
    assert torch.equal(layer.train()(X, MASKS[3]), layer.eval()(X, MASKS[3]))
