"""The encoder and decoder layers, alone and inside stock containers, and the encoder stack."""

import pytest
import torch
from support import accelerated, assert_close, assert_same, leaf, our_calls, randomized, run
from torch import nn

import seqfuse.torch as sf

PADDING = torch.arange(7) >= torch.tensor([[7], [2], [5]])
CAUSAL = torch.ones(5, 5, dtype=torch.bool).triu(1)


def layer(kind=nn.TransformerEncoderLayer, **options):
    defaults = {"dropout": 0.0, "activation": "gelu", "batch_first": True}
    return randomized(kind(16, 4, 24, **defaults | options))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"norm_first": True},
        {"bias": False, "activation": nn.GELU("tanh")},
        {"activation": torch.tanh},
    ],
)
@pytest.mark.parametrize("masked", [False, True])
def test_the_layer_matches_stock(dtype, options, masked):
    stock = layer(**options)
    masks = (torch.ones(7, 7, dtype=torch.bool).triu(1), PADDING, True) if masked else ()
    assert_same(accelerated(stock), stock, leaf(3, 7, 16), *masks, dtype=dtype)


@pytest.mark.parametrize("shape", [(7, 16), (7, 3, 16)])
def test_time_first_and_unbatched_input(shape):
    stock = layer(batch_first=False, activation="relu")
    assert_same(accelerated(stock), stock, leaf(*shape))


def test_a_constructed_layer_loads_stocks_state_dict():
    stock, ours = layer(), sf.TransformerEncoderLayer(16, 4, 24, 0.0, "gelu", batch_first=True)
    ours.load_state_dict(stock.state_dict())
    assert all(entry.fused for entry in sf.report(ours))
    assert_same(ours, stock, leaf(3, 7, 16))


@pytest.mark.parametrize("precision", [torch.float32, torch.float64])
def test_inside_a_whole_transformer(precision):
    stock = randomized(nn.Transformer(16, 4, 2, 2, 24, dropout=0.0, batch_first=True))
    masks = {
        "tgt_mask": nn.Transformer.generate_square_subsequent_mask(5),
        "src_key_padding_mask": PADDING,
        "memory_key_padding_mask": PADDING,
    }
    assert_same(accelerated(stock), stock, leaf(3, 7, 16), leaf(3, 5, 16), dtype=precision, **masks)


@pytest.mark.cpu_only
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@torch.no_grad()
def test_a_whole_transformer_is_fused(convert):
    model = randomized(nn.Transformer(16, 4, 2, 2, 24, batch_first=True)).eval()
    inputs = torch.randn(3, 7, 16), torch.randn(3, 5, 16)
    masks = {
        "tgt_mask": CAUSAL,
        "src_key_padding_mask": PADDING,
        "memory_key_padding_mask": PADDING,
    }
    expected = model(*inputs, **masks)
    convert(model)
    with our_calls() as calls:
        assert_close(model(*inputs, **masks), expected)
    encoder = ["multi_head_attention", "feed_forward"]
    assert calls == [
        *encoder * 2,
        "layer_norm",
        *["multi_head_attention", *encoder] * 2,
        "layer_norm",
    ]


@pytest.mark.parametrize(
    "options", [{}, {"norm_first": True}, {"bias": False}, {"activation": torch.tanh}]
)
@pytest.mark.parametrize("masked", [False, True])
def test_the_decoder_layer_matches_stock(dtype, options, masked):
    stock = layer(nn.TransformerDecoderLayer, **options)
    masks = (CAUSAL, torch.eye(5, 7, dtype=torch.bool), PADDING[:, :5], PADDING, True) * masked
    assert_same(accelerated(stock), stock, leaf(3, 5, 16), leaf(3, 7, 16), *masks, dtype=dtype)


@pytest.mark.parametrize("batch", [(), (3,)])
def test_a_constructed_decoder_layer_is_stocks_twin(batch):
    stock = layer(nn.TransformerDecoderLayer, batch_first=False)
    ours = sf.TransformerDecoderLayer(16, 4, 24, 0.0, "gelu")
    ours.load_state_dict(stock.state_dict())
    assert {entry.tier for entry in sf.report(ours)} == {"block"}
    assert_same(ours, stock, leaf(5, *batch, 16), leaf(7, *batch, 16))
    assert type(sf.restore(ours)) is nn.TransformerDecoderLayer


@pytest.mark.parametrize("child", ["multihead_attn", "norm2", "dropout2", "norm3", "dropout3"])
def test_hooks_on_a_decoder_layers_children_run(child):
    stock = layer(nn.TransformerDecoderLayer, norm_first=child == "norm2")
    getattr(stock, child).register_forward_pre_hook(lambda _, inputs: tuple(2 * t for t in inputs))
    assert_same(accelerated(stock), stock, leaf(3, 5, 16), leaf(3, 7, 16))


@pytest.mark.parametrize("child", ["dropout", "dropout1", "dropout2", "dropout3"])
def test_each_dropout_of_a_decoder_layer_is_in_its_place(child):
    stock = layer(nn.TransformerDecoderLayer)
    getattr(stock, child).p = 1.0
    assert_same(accelerated(stock), stock, leaf(3, 5, 16), leaf(3, 7, 16))


@pytest.mark.parametrize("hooked", [False, True])
@torch.no_grad()
def test_a_decoder_layer_takes_caches_and_packed_batches(hooked):
    stock = layer(nn.TransformerDecoderLayer).eval()
    x, memory, lengths = torch.randn(3, 5, 16), torch.randn(3, 7, 16), (~PADDING).sum(1)
    expected = stock(x, memory, CAUSAL, memory_key_padding_mask=PADDING)
    ours = accelerated(stock)
    if hooked:
        ours.norm2.register_forward_hook(lambda *_: None)
    caches = {
        "cache": ours.self_attn.new_cache(3, 5),
        "memory_cache": ours.multihead_attn.new_cache(3, 7),
    }
    steps = [ours(x[:, :3], memory, tgt_is_causal=True, memory_lengths=lengths, **caches)]
    steps += [ours(x[:, i, None], None, **caches) for i in (3, 4)]
    assert_close(torch.cat(steps, 1), expected)
    offsets = {"offsets": [0, 5, 10, 15], "memory_offsets": [0, 7, 9, 14]}
    packed = ours(x.flatten(0, 1), memory[~PADDING], tgt_is_causal=True, **offsets)
    assert_close(packed, expected.flatten(0, 1))
    with pytest.raises(ValueError, match="only with a memory_cache"):
        ours(x, None)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("nested", [pytest.param(True, marks=pytest.mark.cpu_only), False])
@torch.no_grad()
def test_a_stock_encoder_in_eval_mode_runs_our_kernels(convert, nested):
    model = nn.TransformerEncoder(layer(), 2, nn.LayerNorm(16), enable_nested_tensor=nested).eval()
    x = torch.randn(3, 7, 16)
    expected = model(x, src_key_padding_mask=PADDING)
    convert(model)
    with torch.profiler.profile() as profile:
        assert_close(model(x, src_key_padding_mask=PADDING), expected)
    assert not {e.name for e in profile.events()} & {
        "aten::_transformer_encoder_layer_fwd",
        "aten::addmm",
    }


def test_the_block_follows_its_dropout_children():
    module, x = accelerated(layer(dropout=0.5)).eval(), torch.randn(3, 7, 16)
    quiet = module(x)
    for child in (module.dropout, module.dropout1, module.dropout2):
        child.train()
        assert not torch.equal(module(x), quiet)
        child.p = 0.0
        assert torch.equal(module(x), quiet)


class LowRank(nn.Module):
    """An adapter that, like LoRA's, also exposes the wrapped layer's weight."""

    def __init__(self, base):
        super().__init__()
        self.base, self.down, self.up = base, nn.Linear(16, 2), nn.Linear(2, 24)

    weight = property(lambda self: self.base.weight)
    bias = property(lambda self: self.base.bias)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


def test_a_wrapped_child_is_called_and_trains():
    stock = layer()
    stock.linear1 = LowRank(stock.linear1)
    ours = accelerated(stock)
    assert_same(ours, stock, leaf(3, 7, 16))
    assert "linear1 is a test_transformer.LowRank" in str(sf.report(ours))


@pytest.mark.parametrize("child", ["self_attn", "norm1", "dropout1", "linear2", "norm2"])
def test_hooks_on_children_run(child):
    stock = layer()
    getattr(stock, child).register_forward_pre_hook(lambda _, inputs: tuple(2 * t for t in inputs))
    assert_same(accelerated(stock), stock, leaf(3, 7, 16))


def test_checkpointing_gives_the_same_gradients_with_dropout():
    module, x = accelerated(layer(dropout=0.3)), leaf(3, 7, 16)

    def gradients(function):
        torch.manual_seed(4)
        return torch.autograd.grad(function(x).square().sum(), [x, *module.parameters()])

    recomputed = gradients(
        lambda t: torch.utils.checkpoint.checkpoint(module, t, use_reentrant=False)
    )
    assert all(map(torch.equal, recomputed, gradients(module)))


@pytest.mark.cpu_only
@torch.no_grad()
def test_a_sentence_has_the_same_bits_alone_and_in_a_padded_batch():
    stack = nn.TransformerEncoderLayer(96, 3, 300, activation="gelu", batch_first=True)
    model = sf.freeze(nn.TransformerEncoder(randomized(stack), 2, enable_nested_tensor=False))
    x, lengths = torch.randn(64, 280, 96), torch.randint(1, 280, (64,))
    lengths[:4] = torch.tensor([1, 3, 17, 270])
    batched = model(x, src_key_padding_mask=torch.arange(280) >= lengths[:, None])
    for sample, length in enumerate(lengths[:4]):
        assert torch.equal(model(x[sample : sample + 1, :length])[0], batched[sample, :length])


def test_a_packed_batch_saves_state_for_its_real_tokens_only():
    def saved_bytes(x, **keywords):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda t: sizes.append(t.nbytes), lambda t: t
        ):
            accelerated(layer())(x, **keywords)
        return sum(sizes)

    offsets = torch.tensor([0, *range(512, 1009, 16)])
    assert (
        saved_bytes(leaf(1008, 16), offsets=offsets)
        == saved_bytes(leaf(63, 16, 16)) + offsets.nbytes
    )


class Stack(nn.Module):
    def __init__(self, norm_first, fused):
        super().__init__()
        torch.manual_seed(1)
        self.words, self.positions = nn.Embedding(11, 16), nn.Embedding(9, 16)
        self.layers = nn.ModuleList(layer(norm_first=norm_first) for _ in range(2))
        self.norm, self.norm_first, self.fused = randomized(nn.LayerNorm(16)), norm_first, fused

    def forward(self, words, lengths):
        positions = torch.cat([torch.arange(length) for length in lengths])
        if self.fused:
            return self.in_one_call(
                words, positions, [0, *torch.tensor(lengths).cumsum(0).tolist()]
            )
        samples = (self.words(words) + self.positions(positions)).split(lengths)
        stages = [*self.layers, self.norm] if self.norm_first else [self.norm, *self.layers]
        return torch.cat([nn.Sequential(*stages)(sample) for sample in samples])

    def in_one_call(self, words, positions, offsets):
        sources = {
            "output_weight": "self_attn.out_proj.weight",
            "output_bias": "self_attn.out_proj.bias",
            "attention_norm_scale": "norm1.weight",
            "attention_norm_shift": "norm1.bias",
            "feed_forward_norm_scale": "norm2.weight",
            "feed_forward_norm_shift": "norm2.bias",
            **{f"{kind}{i}": f"linear{i}.{kind}" for kind in ("weight", "bias") for i in (1, 2)},
        }
        lists = {
            name: [m.get_parameter(path) for m in self.layers] for name, path in sources.items()
        }
        for index, name in enumerate(("query", "key", "value")):
            lists[f"{name}_weight"] = [
                m.self_attn.in_proj_weight.chunk(3)[index] for m in self.layers
            ]
            lists[f"{name}_bias"] = [m.self_attn.in_proj_bias.chunk(3)[index] for m in self.layers]
        return sf.functional.encoder(
            [words, positions],
            [self.words.weight, self.positions.weight],
            token_offsets=offsets,
            stack_norm_scale=self.norm.weight,
            stack_norm_shift=self.norm.bias,
            n_heads=4,
            normalize_before=self.norm_first,
            **lists,
        )


@pytest.mark.parametrize("norm_first", [False, True])
@pytest.mark.parametrize("precision", [torch.float32, torch.float64])
def test_the_encoder_runs_a_packed_batch_in_one_call(norm_first, precision):
    arguments = torch.randint(11, (14,)), [9, 1, 4]
    actual = run(Stack(norm_first, True), arguments, dtype=precision)
    assert_close(actual, run(Stack(norm_first, False), arguments, dtype=torch.float64))
