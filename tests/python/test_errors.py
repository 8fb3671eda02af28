"""Bad input gets an error that names it."""

import math

import pytest
import torch

import seqfuse
import seqfuse.torch as sf

F = sf.functional
x = torch.zeros(3, 2, 4)
attend = F.scaled_dot_product_attention


def mha(*arguments, **keywords):
    return sf.MultiheadAttention(4, 2)(*arguments, **keywords)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: sf.LayerNorm(5)(x), r"layer_norm: input must end in normalized_shape \[5\]"),
        (
            lambda: sf.LayerNorm(4)(x.double()),
            "layer_norm: scale must have dtype float64, got float32",
        ),
        (lambda: sf.LayerNorm(4)(x.long()), "x must have a floating-point dtype, got int64"),
        (lambda: sf.LayerNorm(4)(x.byte()), "layer_norm: x: its dtype must be"),
        (lambda: sf.LayerNorm(4, device="meta")(x), "layer_norm: scale: .*device"),
        (lambda: sf.LayerNorm(4, eps=-1)(x), "epsilon must be at least 0, got -1"),
        (lambda: F.embedding(x, x[0]), "indices must have dtype int64 or int32, got float32"),
        (lambda: F.embedding(x.long(), x[0], 2), "padding_idx must be from -2 to 1, got 2"),
        (lambda: F.embedding(x.long(), x[0], max_norm=0), "max_norm must be above 0"),
        (lambda: F.embedding(x.long(), x[0], max_norm=math.nan), "max_norm is out of range: nan"),
        (
            lambda: F.linear(x, torch.zeros(3, 5)),
            r"weight must have shape \[out, in\] = \[3, 4\], got \[3, 5\]",
        ),
        (
            lambda: F.linear(x, x[0], activation="elu"),
            "activation must be one of 'none' 'relu'.*got 'elu'",
        ),
        (lambda: F.feed_forward(x, x[0], x[0].T, bias=x), "no tensor or option named bias"),
        (lambda: sf.FusedFeedForward(4, 8, activation="elu"), "activation must be one of"),
        (lambda: sf.FusedFeedForward(4, 8, 1.5), "dropout_rate must be from 0 to 1, got 1.5"),
        (lambda: attend(x, x, x, dropout_p=2), "dropout must be from 0 to 1, got 2"),
        (lambda: attend(x, x[..., :3], x), r"key must have shape .* got \[1, 3, 2, 3\]"),
        (lambda: attend(x, x[:2], x[:2]), "key and value must have 3 heads"),
        (lambda: attend(x, x, x, torch.zeros(2, 3)), "bias must have shape"),
        (lambda: attend(x, x, x, window=(-1, 0)), "window_left must be at least 0, got -1"),
        (lambda: mha(x, x, x, attn_mask=torch.zeros(1, 3)), r"attn_mask must have shape \[3, 3\]"),
        (lambda: mha(x, x, x, torch.zeros(3, 2)), r"key_padding_mask must have shape \[2, 3\]"),
        (lambda: mha(x, x[:, :1], x[:, :1]), "key must have 2 samples like query, got 1"),
        (
            lambda: sf.LSTM(5, 3)(x),
            r"weight_ih\[0\] must have shape \[12, 4\] to go with x, got \[12, 5\]",
        ),
        (lambda: sf.LSTM(4, 3)(x, (x, x)), r"hx must have shape .* = \[1, 2, 3\], got \[3, 2, 4\]"),
        (lambda: sf.LSTM(4, 3)(x, lengths=[1]), r"lengths must have shape \[batch\] = \[2\]"),
        (lambda: sf.LSTM(4, 3)(x, lengths=[1.0, 2.0]), "lengths must have dtype int64 or int32"),
        (lambda: sf.LSTM(4, 3, cell_clip=(1, 0))(x), "lstm_state_clip_min must be at most"),
        (
            lambda: sf.LSTM(4, 3, bidirectional=True, reverse=True)(x),
            "reverse excludes bidirectional",
        ),
    ],
)
def test_a_wrong_argument(call, message):
    with pytest.raises(seqfuse.ArgumentError, match=message):
        call()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: sf.LSTM(4, 3)(x, lengths=[1, 4]),
            r"lengths must be from 0 to 3, got 4 at position \[1\]",
        ),
        (
            lambda: sf.LSTM(4, 3)(x, resets=x[..., 0] + 0.5),
            r"resets must be 0 or 1, got 0.5 at position \[0, 0\]",
        ),
        (lambda: attend(x, x, x, key_lengths=[-1]), "key_lengths must be from 0 to 2, got -1"),
        (
            lambda: attend(x, x, x, query_offsets=[0, 1]),
            "query_offsets must rise from 0 to 2, got 1",
        ),
        (lambda: mha(*[x[:, 0]] * 3, offsets=[0, 2, 1, 3]), r"got 1 at position \[2\]"),
    ],
)
def test_a_wrong_value_in_a_tensor(call, message):
    with pytest.raises(IndexError, match=message):
        call()
