import pytest
import torch
from support import assert_close, assert_same, leaf, randomized
from torch import nn

import seqfuse.torch as sf

F = nn.functional
ACTIVATIONS = {
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "silu": F.silu,
}


class Unfused(nn.Module):
    """The block's formula, on its parameters."""

    def __init__(self, block):
        super().__init__()
        self.block = block

    def forward(self, x):
        b, activate = self.block, ACTIVATIONS[self.block.activation]
        scale, shift = (
            (b.ln1_scale, b.ln1_bias) if b.normalize_before else (b.ln2_scale, b.ln2_bias)
        )

        def norm(t):
            if b.norm == "rms":
                return F.rms_norm(t, [b.d_model], scale, b.epsilon)
            return F.layer_norm(t, [b.d_model], scale, shift, b.epsilon)

        u = norm(x) if b.normalize_before else x
        h = u @ b.linear1_weight + b.linear1_bias
        h = activate(u @ b.gate_weight + b.gate_bias) * h if b.gated else activate(h)
        r = x + h @ b.linear2_weight + b.linear2_bias
        return r if b.normalize_before else norm(r)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("before", [False, True])
@pytest.mark.parametrize("extras", [{}, {"gated": True, "norm": "rms"}])
def test_matches_the_formula(dtype, activation, before, extras):
    block = sf.FusedFeedForward(
        19, 45, 0.0, activation=activation, normalize_before=before, **extras
    )
    randomized(block)
    if before and activation == "relu" and dtype.itemsize == 2:
        # The norm's result may be rounded, which could carry a value across the slope's jump.
        (block.gate_bias if block.gated else block.linear1_bias).data.sign_().mul_(6)
    assert_same(block, Unfused(block), leaf(3, 7, 19), dtype=dtype)


def test_the_path_for_other_devices_computes_the_same():
    block = randomized(sf.FusedFeedForward(8, 12, 0.0, activation="gelu", gated=True))
    x = torch.randn(5, 8)
    assert_close(torch.func.vmap(block)(x), block(x))  # Through the decomposition.
    assert block.to("meta")(x.to("meta")).shape == x.shape


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_linear_with_an_activation(dtype, activation):
    def ours(x, weight, bias):
        return sf.functional.linear(x, weight, bias, activation=activation)

    def stock(x, weight, bias):
        return ACTIVATIONS[activation](F.linear(x, weight, bias))

    assert_same(ours, stock, leaf(4, 5, 23), leaf(31, 23), leaf(31), dtype=dtype)


@pytest.mark.parametrize(("activation", "expected"), [("gelu", -0.00405), ("gelu_tanh", -0.00364)])
def test_gelu_of_minus_three(activation, expected):
    y = sf.functional.linear(torch.tensor([-3.0]), torch.ones(1, 1), activation=activation)
    assert y.item() == pytest.approx(expected, abs=5e-6)


def test_the_second_bias_counts_once():
    block = sf.FusedFeedForward(
        2,
        4,
        0.0,
        normalize_before=True,
        linear1_weight_attr=nn.init.zeros_,
        linear2_weight_attr=nn.init.zeros_,
        linear2_bias_attr=lambda bias: bias.copy_(torch.tensor([1, 2])),
    )
    assert block(torch.tensor([10.0, 20.0])).tolist() == [11, 22]


def test_paddles_surface():
    block = sf.FusedFeedForward(
        4,
        8,
        linear1_bias_attr=False,
        linear2_weight_attr=sf.ParamAttr(initializer=nn.init.ones_, trainable=False),
        name="ffn",
    )
    shapes = {name: tuple(t.shape) for name, t in block.state_dict().items()}
    assert shapes == {
        "linear1_weight": (4, 8),
        "linear2_weight": (8, 4),
        "linear2_bias": (4,),
        "ln2_scale": (4,),
        "ln2_bias": (4,),
    }
    assert not block.linear2_weight.requires_grad and bool((block.linear2_weight == 1).all())
    assert block(torch.randn(2, 3, 4), cache=None).shape == (2, 3, 4)
    assert block.extra_repr() == (
        "d_model=4, dim_feedforward=8, dropout_rate=0.1, epsilon=1e-05, activation=relu, "
        "act_dropout_rate=0.1, normalize_before=False, dtype=float32, name=ffn"
    )


@pytest.mark.parametrize(
    ("mode", "training", "values"),
    [
        ("upscale_in_train", True, [0, 1 / 0.75]),
        ("upscale_in_train", False, [1]),
        ("downscale_in_infer", True, [0, 1]),
        ("downscale_in_infer", False, [0.75]),
    ],
)
@pytest.mark.parametrize("site", ["dropout_rate", "act_dropout_rate"])
def test_both_dropouts_in_both_modes(mode, training, values, site):
    rates = {"dropout_rate": 0.0, "act_dropout_rate": 0.0, site: 0.25}
    eye = torch.eye(100)
    y = sf.functional.feed_forward(
        torch.ones(1000, 100),
        eye,
        eye,
        norm="none",
        add_residual=False,
        mode=mode,
        training=training,
        **rates,
    )
    assert y.unique().tolist() == pytest.approx(values)
    if training:  # Five standard deviations.
        assert float((y == 0).double().mean()) == pytest.approx(0.25, abs=5 * (0.1875 / 1e5) ** 0.5)


def test_paddles_function_matches_the_layer():
    block = randomized(sf.FusedFeedForward(6, 10, normalize_before=True)).eval()
    x = torch.randn(2, 3, 6)
    y = sf.functional.fused_feedforward(
        x, **block.state_dict(), pre_layer_norm=True, training=False
    )
    assert torch.equal(y, block(x))


@pytest.mark.parametrize(
    ("rows", "columns", "message"),
    [
        (7, 3, "an even number of rows"),
        (6, 6, r"weight2 must have shape \[width, hidden\] = \[4, 3\]"),
    ],
)
def test_a_stacked_gate_needs_twice_the_rows(rows, columns, message):
    x, first, second = torch.randn(2, 4), torch.randn(rows, 4), torch.randn(4, columns)
    with pytest.raises(ValueError, match=message):
        sf.functional.feed_forward(x, first, second, stacked_gate=True)
