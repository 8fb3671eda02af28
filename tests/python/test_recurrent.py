"""The GRU and the RNN, and what all three kinds do with packed sequences and narrow layers."""

import copy
import pickle
from functools import partial

import numpy as np
import pytest
import torch
from support import (
    accelerated,
    assert_close,
    assert_same,
    leaf,
    our_calls,
    packed,
    randomized,
)
from torch import nn
from torch.nn.utils.rnn import (
    PackedSequence,
    pack_padded_sequence,
    pack_sequence,
    pad_packed_sequence,
)
from torch.utils._pytree import tree_leaves

import seqfuse
import seqfuse.torch as sf

LAYERS = {"gru": nn.GRU, "tanh": nn.RNN, "relu": partial(nn.RNN, nonlinearity="relu")}
CELLS = {"gru": nn.GRUCell, "tanh": nn.RNNCell, "relu": partial(nn.RNNCell, nonlinearity="relu")}
OURS = {
    "lstm": sf.LSTM,
    "gru": sf.GRU,
    "gru, reset before": partial(sf.GRU, reset_before=True),
    "rnn": sf.RNN,
}
every_kind = pytest.mark.parametrize("kind", LAYERS)
all_of_ours = pytest.mark.parametrize("kind", OURS)


@every_kind
@pytest.mark.parametrize(
    "options", [{}, {"num_layers": 3, "bidirectional": True}, {"bias": False, "batch_first": True}]
)
@pytest.mark.parametrize("given", ["input", "state", "unbatched", "packed", "sorted"])
def test_matches_stock(dtype, kind, options, given):
    stock = LAYERS[kind](7, 19, **options)
    x, state = leaf(5, 5, 7), leaf(stock.num_layers * (1 + stock.bidirectional), 5, 19)
    arguments = {
        "input": (x[:4],),
        "state": (x, state),
        "unbatched": (x[0], state[:, 0]),
        "packed": (pack_padded_sequence(x, [2, 5, 1, 5, 3], enforce_sorted=False), state),
        "sorted": (pack_padded_sequence(x, [4, 4, 3, 1, 1]),),
    }[given]
    with our_calls() as calls:
        assert_same(accelerated(stock), stock, *arguments, dtype=dtype)
    assert len(calls) == 2


@every_kind
@pytest.mark.parametrize("batch", [(), (3,)])
@pytest.mark.parametrize("bias", [True, False])
def test_a_cell_matches_stock(dtype, kind, batch, bias):
    stock = CELLS[kind](7, 19, bias)
    assert_same(accelerated(stock), stock, leaf(*batch, 7), dtype=dtype)
    assert_same(accelerated(stock), stock, leaf(*batch, 7), leaf(*batch, 19), dtype=dtype)


@pytest.mark.parametrize("name", ["GRU", "GRUCell", "RNN", "RNNCell"])
def test_the_same_seed_gives_stocks_module(name):
    modules = []
    for library in (nn, sf):
        torch.manual_seed(3)
        modules.append(getattr(library, name)(4, 5))
    stock, ours = modules
    assert repr(ours) == repr(stock) and list(ours.state_dict()) == list(stock.state_dict())
    assert all(map(torch.equal, ours.parameters(), stock.parameters()))
    assert type(sf.restore(ours)) is type(stock)


def test_a_module_with_extras_stays_ours():
    module = sf.freeze(sf.GRU(3, 4, reset_before=True, layer_norm="each_product"))
    assert packed(module) == ["weight_ih_l0", "weight_hh_l0"]
    x, twin = torch.randn(5, 2, 3), pickle.loads(pickle.dumps(module))
    assert torch.equal(sf.restore(twin)(x)[0], module(x)[0]) and type(twin) is sf.GRU
    assert repr(twin) == "GRU(3, 4, reset_before=True, layer_norm='each_product')"


@every_kind
@pytest.mark.parametrize("is_cell", [False, True])
def test_a_subclass_reaches_the_kernels(convert, kind, is_cell):
    stock = (CELLS if is_cell else LAYERS)[kind](7, 19)

    class Doubling(type(stock)):
        def forward(self, x):
            return super().forward(x if isinstance(x, PackedSequence) else 2 * x)

    stock.__class__ = Doubling
    ours, x = convert(copy.deepcopy(stock)), torch.randn(4, 3, 7)
    for given in [x[0]] if is_cell else [x, pack_padded_sequence(x, [1, 4, 2], False, False)]:
        with our_calls() as calls:
            assert_close(ours(given), stock(given))
        assert calls == ["gru" if kind == "gru" else "rnn"]
    assert len(packed(ours)) == (2 if convert is sf.freeze else 0)


@every_kind
@pytest.mark.parametrize("state", [None, torch.float32, torch.bfloat16])
@pytest.mark.parametrize("form", ["cell", "padded", "packed"])
def test_autocast_gives_stocks_dtypes(kind, state, form):
    stock, x = (CELLS if form == "cell" else LAYERS)[kind](4, 5), torch.randn(3, 2, 4)
    x = x[0] if form == "cell" else pack_padded_sequence(x, [3, 1]) if form == "packed" else x
    hx = state and torch.randn((2, 5) if form == "cell" else (1, 2, 5)).to(state)
    with torch.autocast("cpu"):
        ours, theirs = (tree_leaves(model(x, hx)) for model in (accelerated(stock), stock))
    assert [getattr(t, "dtype", None) for t in ours] == [getattr(t, "dtype", None) for t in theirs]
    assert_close(ours, theirs, torch.bfloat16)


class Calls(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru, self.rnn = nn.GRU(4, 5, 2, bidirectional=True), nn.RNN(10, 6, 1, "relu")
        self.gru_cell, self.rnn_cell = nn.GRUCell(6, 3), nn.RNNCell(3, 2)

    def forward(self, x):
        return self.rnn_cell(self.gru_cell(self.rnn(self.gru(x)[0])[1][0]))


@pytest.mark.usefixtures("compiler_traces_rnns")
def test_they_compile_and_export_whole(convert):
    stock, x = Calls(), leaf(3, 2, 4)
    ours = convert(copy.deepcopy(stock))
    program = torch.export.export(ours, (x,))
    operators = [str(node.target) for node in program.graph.nodes if "seqfuse" in str(node.target)]
    assert operators == ["seqfuse.gru.default", "seqfuse.rnn.default"] * 2
    expected = stock(x)
    for traced in (program.module(), torch.compile(ours, fullgraph=True, backend="aot_eager")):
        y = traced(x)
        assert_close(y, expected)
        assert_close(*(torch.autograd.grad(t.sum(), x, retain_graph=True) for t in (y, expected)))
    assert all(entry.fused for entry in sf.report(ours))


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize("form", ["reset after", "reset before", "Tanh", "Relu"])
def test_matches_onnx_runtime(direction, form):
    onnxruntime = pytest.importorskip("onnxruntime")
    from onnx import helper

    is_gru, units, hidden = form.startswith("reset"), 1 + (direction == "bidirectional"), 21
    gates, generator = (3 if is_gru else 1) * hidden, np.random.default_rng(0)
    shapes = {"X": (9, 4, 7), "W": (units, gates, 7), "R": (units, gates, hidden)}
    shapes |= {"B": (units, 2 * gates), "lengths": None, "H": (units, 4, hidden)}
    feeds = {n: 0.25 * generator.standard_normal(s or (), np.float32) for n, s in shapes.items()}
    feeds["lengths"] = np.array([9, 1, 6, 9], np.int32)
    own = {"linear_before_reset": int(form == "reset after")}
    node = helper.make_node(
        "GRU" if is_gru else "RNN",
        list(feeds),
        ["Y", "Y_h"],
        hidden_size=hidden,
        direction=direction,
        **(own if is_gru else {"activations": [form] * units}),
    )
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in feeds.items()
    ]
    outputs = [helper.make_tensor_value_info(name, 1, None) for name in node.output]
    model = helper.make_model(
        helper.make_graph([node], form, inputs, outputs),
        opset_imports=[helper.make_opsetid("", 20)],
        ir_version=9,
    )
    y, hy = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)

    def of_units(values):  # ONNX orders a GRU's gates z, r, n.
        order = np.arange(gates).reshape(-1, hidden)[[1, 0, 2] if is_gru else 0].ravel()
        return list(values[:, order])

    result = (seqfuse.gru if is_gru else seqfuse.rnn)(
        x=feeds["X"],
        hx=feeds["H"],
        weight_ih=of_units(feeds["W"]),
        weight_hh=of_units(feeds["R"]),
        bias_ih=of_units(feeds["B"][:, :gates]),
        bias_hh=of_units(feeds["B"][:, gates:]),
        lengths=feeds["lengths"],
        hy=True,
        state_size=hidden,
        bidirectional=direction == "bidirectional",
        reverse=direction == "reverse",
        **({"reset_before": form == "reset before"} if is_gru else {"nonlinearity": form.lower()}),
    )
    np.testing.assert_allclose(result.y, y.transpose(0, 2, 1, 3).reshape(9, 4, -1), atol=2e-6)
    np.testing.assert_allclose(result.hy, hy, atol=2e-6)


@pytest.mark.parametrize("reset_before", [False, True])
def test_a_layer_norm_gru_is_that_of_ba_kiros_and_hinton(reset_before):
    cell = randomized(sf.GRUCell(7, 5, layer_norm="each_product", reset_before=reset_before))
    x, h = torch.randn(3, 7), torch.randn(3, 5)

    def term(input, side, norm, rows):
        weight, bias = (getattr(cell, f"{name}_{side}")[rows] for name in ("weight", "bias"))
        scale, shift = (getattr(cell, f"{norm}_norm_{name}")[rows] for name in ("scale", "shift"))
        return nn.functional.layer_norm(input @ weight.T, scale.shape, scale, shift) + bias

    gates, new = slice(0, 10), slice(10, 15)
    r, z = (term(x, "ih", "gate", gates) + term(h, "hh", "recurrent", gates)).sigmoid().chunk(2, 1)
    from_h = term(r * h if reset_before else h, "hh", "recurrent", new)
    n = (term(x, "ih", "gate", new) + (from_h if reset_before else r * from_h)).tanh()
    assert_close(cell(x, h), (1 - z) * n + z * h)


def test_recurrent_dropout_spares_what_z_carries_over():
    module, h = sf.GRU(1, 8, recurrent_dropout=1.0), torch.randn(1, 2, 8)
    nn.init.constant_(module.bias_ih_l0[8:16], 100)
    assert_close(module(torch.randn(4, 2, 1), h)[1], h)


@all_of_ours
@pytest.mark.parametrize("data", [torch.float32, torch.bfloat16])
def test_streaming_a_frozen_layer_equals_one_pass(kind, data):
    module, x = sf.freeze(OURS[kind](5, 41, 2).to(data)), torch.randn(130, 2, 5).to(data)
    state = start = (torch.zeros(2, 2, 41),) * 2 if kind == "lstm" else torch.zeros(2, 2, 41)
    chunks = []
    for chunk in x.split([1, 1, 7, 121]):
        y, state = module(chunk, state)
        chunks.append(y)
    assert_same_bits((torch.cat(chunks), state), module(x, start))


def assert_same_bits(actual, expected):
    assert all(map(torch.equal, tree_leaves(actual), tree_leaves(expected)))


@all_of_ours
@pytest.mark.parametrize("hidden", [2, 4, 8, 16, 20, 24, 32, 48, 64])
def test_a_sample_has_the_same_bits_alone_as_among_hundreds(kind, hidden):
    module, x = OURS[kind](3, hidden, 2, bidirectional=True), leaf(60, 201, 3)

    def results(x):
        y = module(x)[0]
        return y, torch.autograd.grad(y, x, y.detach())[0]

    together = results(x)
    for sample in (0, 101, 200):
        assert_same_bits(results(x[:, sample, None]), [t[:, sample, None] for t in together])


@all_of_ours
@pytest.mark.parametrize("extras", [{}, {"low_memory": True, "layer_norm": "each_product"}])
def test_a_packed_sequence_has_the_bits_of_a_padded_batch(kind, extras):
    module, lengths = OURS[kind](3, 9, 2, bidirectional=True, **extras), [2, 7, 1, 7, 3]
    x, resets, h = leaf(7, 5, 3), torch.rand(7, 5) < 0.3, leaf(4, 5, 9)
    state = (h, 2 * h) if kind == "lstm" else h
    with our_calls() as calls:
        y, final = module(pack_padded_sequence(x, lengths, False, False), state, resets=resets)
    assert len(calls) == 1
    results = [(pad_packed_sequence(y)[0], final), module(x, state, lengths=lengths, resets=resets)]
    assert_same_bits(*results)
    losses = [sum(t.sin().sum() for t in tree_leaves(result)) for result in results]
    leaves = x, h, *module.parameters()
    assert_close(*(torch.autograd.grad(loss, leaves, retain_graph=True) for loss in losses))


def test_a_packed_sequence_still_gives_padded_cell_states():
    module, x, lengths = sf.LSTM(3, 4), torch.randn(4, 3, 3), [2, 4, 1]
    y, *rest = module(pack_padded_sequence(x, lengths, False, False), return_cells=True)
    expected = module(x, lengths=lengths, return_cells=True)
    assert_same_bits((pad_packed_sequence(y)[0], *rest), expected)


def test_the_function_takes_whole_samples_one_after_another():
    module, samples = nn.GRU(3, 4, bidirectional=True), [torch.randn(n, 3) for n in (2, 5, 1)]
    names = "weight_ih", "weight_hh", "bias_ih", "bias_hh"
    weights = dict(zip(names, zip(*module.all_weights, strict=True), strict=True))
    x = torch.cat(samples)[None]
    y, hy = sf.functional.gru(x, packed_lengths=[2, 0, 5, 1], bidirectional=True, **weights)
    alone, final = zip(*map(module, samples), strict=True)
    assert_close((y[0], hy[:, [0, 2, 3]]), (torch.cat(alone), torch.stack(final, 1)))
    assert not hy[:, 1].any()


def test_a_packed_sequence_goes_through_the_compiler_and_torch_func():
    stock, x = nn.GRU(3, 4), leaf(4, 3, 3)
    ours = accelerated(stock)

    def loss(module, x):
        y, h = module(pack_padded_sequence(x, [1, 4, 2], enforce_sorted=False))
        return y.data.sin().sum() + h[:, 0].sum()

    expected = torch.autograd.grad(loss(stock, x), x)
    assert_close(
        torch.autograd.grad(loss(torch.compile(ours, backend="aot_eager"), x), x), expected
    )
    tokens, sizes, *_ = pack_padded_sequence(x.detach(), [4, 2, 1])
    actual = torch.func.grad(lambda data: ours(PackedSequence(data, sizes))[1].sum())(tokens)
    final = stock(PackedSequence(tokens.requires_grad_(), sizes))[1]
    assert_close(actual, torch.autograd.grad(final.sum(), tokens))


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_a_packed_sequence_has_a_second_derivative(kind):
    stock = kind(3, 4, bidirectional=True).double()

    def penalty(module, x):
        y = module(pack_padded_sequence(x, [1, 4, 2], enforce_sorted=False))[0].data
        (slope,) = torch.autograd.grad(y.sin().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), (x, *module.parameters()))

    x = leaf(4, 3, 3).double()
    assert_close(penalty(accelerated(stock), x), penalty(stock, x))


def saved_floats(module, x):
    given, sizes = {t.data_ptr() for t in (x.data, *module.parameters())}, []

    def note(t):
        sizes.append(t.numel() * (t.is_floating_point() and t.data_ptr() not in given))

    with torch.autograd.graph.saved_tensors_hooks(note, lambda t: t):
        module(x)
    return sum(sizes)


@pytest.mark.parametrize(
    ("kind", "usual", "low"),
    [("lstm", 6, 2), ("gru", 5, 1), ("gru, reset before", 4, 2), ("rnn", 1, 1)],
)
def test_training_saves_a_few_floats_for_each_real_token(kind, usual, low):
    x = pack_sequence([torch.randn(n, 3) for n in [200] + [2] * 50])
    found = [saved_floats(OURS[kind](3, 8, low_memory=less), x) for less in (False, True)]
    assert found == [300 * 8 * usual, 300 * 8 * low]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: sf.GRU(3, 4, layer_norm="summed_gates"), ValueError, "layer_norm must be one of"),
        (lambda: sf.RNNCell(3, 4, True, "gelu")(torch.ones(3)), RuntimeError, "'tanh' 'relu'"),
        (lambda: sf.GRU(3, 4)(torch.ones(5, 2, 3), torch.ones(1, 3, 4)), RuntimeError, "hx must"),
        (lambda: sf.GRU(3, 4)(packed_as(2, 1), torch.ones(1, 3, 4)), RuntimeError, "hx must"),
        (lambda: sf.GRU(3, 4)(packed_as(1, 2)), ValueError, "batch_sizes .* must not rise"),
        (lambda: sf.GRU(3, 4)(packed_as(2, 2)), IndexError, "add up to the 3 tokens"),
        (lambda: sf.GRU(3, 4)(packed_as(2, 1), resets=torch.ones(3, 2)), ValueError, "resets must"),
        (lambda: by_function(1, packed_lengths=[1, 2], packing="by_step"), IndexError, "not rise"),
        (lambda: by_function(1, packed_lengths=[3], lengths=[1] * 3), ValueError, "exclude"),
        (lambda: by_function(2, packed_lengths=[3, 3]), ValueError, r"\[1, tokens, input\]"),
        (lambda: by_function(1, norm="summed_gates"), ValueError, "none or each_product"),
    ],
)
def test_a_mistake_is_an_error(call, error, message):
    with pytest.raises(error, match=message):
        call()


def packed_as(*batch_sizes):
    return PackedSequence(torch.ones(3, 3), torch.tensor(batch_sizes))


def by_function(steps, **arguments):
    weights = {"weight_ih": [torch.ones(3, 1)], "weight_hh": [torch.ones(3, 1)]}
    return sf.functional.gru(torch.ones(steps, 3, 1), **weights, **arguments)
