import math

import pytest
import torch
from support import accelerated, assert_close, assert_same, leaf, randomized, run
from torch import nn

import seqfuse.torch as sf


def sequence(length, width, layout):
    return leaf(
        *{"unbatched": (length,), "batch_first": (3, length), "time_first": (length, 3)}[layout],
        width,
    )


@pytest.mark.parametrize("layout", ["unbatched", "batch_first", "time_first"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"bias": False},
        {"kdim": 7, "vdim": 9},
        {"add_bias_kv": True},
        {"add_bias_kv": True, "add_zero_attn": True},
    ],
)
@pytest.mark.parametrize("call", [{}, {"need_weights": False}, {"average_attn_weights": False}])
def test_cross_attention_matches_stock(dtype, layout, options, call):
    stock = randomized(nn.MultiheadAttention(12, 3, batch_first=layout == "batch_first", **options))
    padding = torch.arange(8) >= (6 if layout == "unbatched" else torch.tensor([[8], [3], [5]]))
    masks = {"key_padding_mask": padding, "attn_mask": torch.ones(5, 8, dtype=torch.bool).triu(2)}
    inputs = (
        sequence(5, 12, layout),
        sequence(8, stock.kdim, layout),
        sequence(8, stock.vdim, layout),
    )
    assert_same(accelerated(stock), stock, *inputs, dtype=dtype, **masks, **call)


@pytest.mark.parametrize("options", [{}, {"add_zero_attn": True}])
@pytest.mark.parametrize("masks", ["none", "float", "per_head", "causal", "trained_padding"])
def test_self_attention_matches_stock(dtype, options, masks):
    stock = randomized(nn.MultiheadAttention(12, 3, **options))
    causal = nn.Transformer.generate_square_subsequent_mask(7)
    call = {
        "none": {},
        "float": {"attn_mask": leaf(7, 7), "key_padding_mask": torch.randn(2, 7)},
        "per_head": {"attn_mask": leaf(6, 7, 7)},
        "causal": {"attn_mask": causal, "is_causal": True, "need_weights": bool(options)},
        "trained_padding": {"attn_mask": causal, "key_padding_mask": leaf(2, 7)},
    }[masks]
    x = leaf(7, 2, 12)
    assert_same(accelerated(stock), stock, x, x, x, dtype=dtype, **call)
    assert accelerated(stock)(x, x, x, **call)[0].is_contiguous()


def test_true_hides():
    module = sf.MultiheadAttention(1, 1, bias=False)
    module.load_state_dict(
        {"in_proj_weight": torch.tensor([[0.0], [0], [1]]), "out_proj.weight": torch.ones(1, 1)}
    )
    v = torch.tensor([[1.0], [3.0]])
    assert module(v[:1], v, v, key_padding_mask=torch.tensor([True, False]))[0].item() == 3


def test_nan_in_padded_keys_reaches_no_gradient():
    module = randomized(sf.MultiheadAttention(8, 2, batch_first=True))
    hidden = torch.tensor([[False, True, False, False], [False, False, True, True]])
    query, memory = leaf(2, 3, 8), leaf(2, 4, 8)
    poisoned = memory.masked_fill(hidden[..., None], math.nan)
    expected = run(module, (query, memory, memory, hidden))
    assert_close(run(module, (query, poisoned, poisoned, hidden)), expected)


def test_lengths_hide_queries_and_keys_even_as_nan():
    module = randomized(sf.MultiheadAttention(8, 2, batch_first=True))
    lengths, x = torch.tensor([5, 0, 2]), leaf(3, 5, 8)
    padded = (torch.arange(5) >= lengths[:, None])[..., None]
    poisoned = x.masked_fill(padded, math.nan)
    outputs, gradients = run(module, (poisoned,) * 3, {"lengths": lengths})
    assert_close((outputs, gradients), run(module, (x,) * 3, {"lengths": lengths}))
    assert not outputs[0].masked_select(padded).any()
    assert_close(outputs[0][2, :2], module(*[x[2, :2]] * 3)[0])


def test_a_packed_batch_equals_its_samples_alone():
    module = randomized(sf.MultiheadAttention(8, 2))
    x = torch.randn(12, 8)
    apart = torch.cat([module(part, part, part)[0] for part in x.split([4, 1, 7])])
    assert_close(module(x, x, x, offsets=[0, 4, 5, 12], need_weights=False)[0], apart)


def decode(module, x, chunks):
    cache = module.new_cache(len(x), x.shape[1] + 2)
    steps = [
        module(c, c, c, cache=cache, is_causal=True, need_weights=False)[0]
        for c in x.split(chunks, 1)
    ]
    return torch.cat(steps, 1)


@pytest.mark.parametrize("options", [{}, {"window": (3, None)}, {"add_bias_kv": True}])
def test_decoding_in_chunks_equals_one_pass(options):
    module = randomized(sf.MultiheadAttention(8, 2, batch_first=True, **options))
    x = leaf(2, 9, 8)
    whole = module(x, x, x, is_causal=True, need_weights=False)[0]
    with torch.no_grad():
        assert_close(decode(module, x, [4, 1, 1, 3]), whole)
    leaves, gradient = [x, *module.parameters()], torch.randn_like(whole)
    assert_close(
        torch.autograd.grad(decode(module, x, [4, 1, 1, 3]), leaves, gradient),
        torch.autograd.grad(whole, leaves, gradient),
    )


@torch.no_grad()
def test_each_sample_has_its_own_length_in_the_cache():
    module = randomized(sf.MultiheadAttention(8, 2, batch_first=True))
    prompts, new = torch.randn(2, 5, 8), torch.randn(2, 1, 8)
    cache = module.new_cache(2, 6)
    keys = cache.keys
    module(prompts, prompts, prompts, cache=cache, lengths=[5, 2], is_causal=True)
    y = module(new, new, new, cache=cache, is_causal=True)[0]
    assert cache.lengths.tolist() == [6, 3] and cache.keys is keys
    for sample, length in enumerate([5, 2]):
        alone = torch.cat([prompts[sample, :length], new[sample]])
        assert_close(y[sample], module(alone, alone, alone, is_causal=True)[0][-1:])
    with pytest.raises(IndexError, match=r"cache_lengths .* 6 at position \[0\]"):
        module(new, new, new, cache=cache)
    assert cache.lengths.tolist() == [6, 3]


@torch.no_grad()
def test_cross_attention_projects_its_keys_once():
    module = randomized(sf.MultiheadAttention(8, 2, kdim=5, vdim=5))
    queries, memory = torch.randn(3, 2, 8), torch.randn(6, 2, 5)
    cache = module.new_cache(2, 6)
    first = module(queries[:1], memory, memory, cache=cache, key_lengths=[6, 4])[0]
    rest = module(queries[1:], None, None, cache=cache)[0]
    assert_close(torch.cat([first, rest]), module(queries, memory, memory, key_lengths=[6, 4])[0])


def test_grouped_heads_with_a_value_width_of_their_own(dtype):
    def ours(x, wq, wk, wv, wo):
        weights = {"query_weight": wq, "key_weight": wk, "value_weight": wv, "output_weight": wo}
        return sf.functional.multi_head_attention(
            x, n_heads=4, n_key_heads=2, value_dim=5, **weights
        )

    def stock(x, wq, wk, wv, wo):
        q, k, v = (
            (x @ w.T).unflatten(2, (h, -1)).transpose(1, 2) for w, h in ((wq, 4), (wk, 2), (wv, 2))
        )
        y = nn.functional.scaled_dot_product_attention(q, k, v, enable_gqa=True)
        return y.transpose(1, 2).flatten(2) @ wo.T

    weights = (leaf(*shape) / 4 for shape in ((12, 12), (6, 12), (10, 12), (12, 20)))
    assert_same(ours, stock, leaf(2, 7, 12), *weights, dtype=dtype)


@pytest.mark.parametrize(
    ("shapes", "options", "error", "message"),
    [
        ({"output_scale": (5,)}, {}, ValueError, r"output_scale must have shape \[8\]"),
        ({"rotary_cos": (1, 6, 4)}, {}, ValueError, "rotary_cos and rotary_sin go together"),
        (
            {"rotary_cos": (1, 6, 1), "rotary_sin": (1, 6, 1)},
            {"n_heads": 8},
            ValueError,
            "an even head_dim",
        ),
        ({"query_norm_scale": (4,), "key": (1, 3, 8)}, {}, ValueError, "are for self attention"),
        ({"position_bias": (2, 7, 7)}, {}, ValueError, "must span the 6 positions"),
        (
            {"position_bias": (2, 6, 6), "score_bias": (1, 1, 6, 6)},
            {},
            ValueError,
            "excludes score_bias",
        ),
        ({"position_bias": (2, 3, 3)}, {"query_offsets": [0, 2, 6]}, IndexError, "sample 1 has 4"),
        (
            {"position_bias": (2, 4, 4), "key_score_bias": (1, 6)},
            {"query_offsets": [0, 2, 6]},
            ValueError,
            "excludes masks",
        ),
    ],
)
@pytest.mark.cpu_only
def test_bad_positions_and_scales_are_refused(shapes, options, error, message):
    shapes |= {"query": (1, 6, 8), "qkv_weight": (24, 8), "output_weight": (8, 8)}
    tensors = {name: torch.randn(shape) for name, shape in shapes.items()}
    with pytest.raises(error, match=message):
        sf.functional.multi_head_attention(**tensors, **{"n_heads": 2} | options)
