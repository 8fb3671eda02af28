"""A model that is frozen at a lower precision keeps its weights, and always gives the same bits."""

import copy
import io
import pickle

import pytest
import torch
from frozen_weights import ALIASES, READS, WRITES, serve
from models import IDS, bert
from support import assert_close, assert_same_state, first, packed, randomized
from tiny_models import tiny_inputs, tiny_model
from torch import nn
from transformers.pytorch_utils import Conv1D

import seqfuse
import seqfuse.torch as sf

X = torch.randn(2, 5, 64, generator=torch.Generator().manual_seed(1), device="cpu")


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(20, 64), nn.Linear(64, 20, bias=False)
        self.head.weight = self.table.weight

    def forward(self, ids):
        return self.head(self.table(ids))


def layers():
    return nn.Sequential(MODELS["encoder layer"][0](), MODELS["LSTM"][0]())


# Each kind of module that has weights to pack, just wide enough for them to be rounded.
MODELS = {
    "LSTM": (lambda: nn.LSTM(64, 66, proj_size=64), (X,)),
    "LSTMCell": (lambda: nn.LSTMCell(64, 64), (X[0],)),
    "GRU": (lambda: nn.GRU(64, 66, bidirectional=True), (X,)),
    "RNNCell": (lambda: nn.RNNCell(64, 64), (X[0],)),
    "MultiheadAttention": (lambda: nn.MultiheadAttention(64, 2), (X, X, X)),
    "encoder layer": (lambda: nn.TransformerEncoderLayer(64, 2, 72, 0.0, batch_first=True), (X,)),
    "FusedFeedForward": (lambda: sf.FusedFeedForward(64, 72, 0.0, gated=True), (X,)),
    "BERT": (lambda: bert(hidden_size=64, intermediate_size=72, initializer_range=0.1), (IDS,)),
    "Linear": (lambda: nn.Linear(64, 20), (X,)),
    "Conv1D": (lambda: Conv1D(20, 64), (X,)),
    "patches": (lambda: nn.Conv1d(5, 20, 16, 16), (X,)),
    "tied head": (Tied, (torch.arange(6).view(2, 3),)),
}


@pytest.fixture(params=["int8", "bfloat16"])
def precision(request):
    return request.param


def frozen(model, precision="int8"):
    return sf.freeze(copy.deepcopy(model), precision=precision)


@pytest.mark.parametrize("kind", MODELS)
def test_results_are_rounded_and_weights_are_not(kind, precision):
    make, arguments = MODELS[kind]
    stock = make().eval()
    model, expected = frozen(stock, precision), serve(stock, *arguments)
    y = serve(model, *arguments)
    assert y.dtype == expected.dtype and 1e-5 < (y - expected).norm() / expected.norm() < 0.03
    assert {e.precision for e in sf.report(model) if "packed" in e.detail} == {precision}
    assert_same_state(model.state_dict(), stock.state_dict())
    assert torch.equal(serve(sf.restore(model), *arguments), expected)
    assert all(type(p) is nn.Parameter and not vars(p) for p in model.parameters())


def test_a_layer_multiplies_as_a_packed_weight_does(precision):
    layer = nn.Linear(64, 20, bias=False)
    weight = seqfuse.pack_weight(layer.weight.detach().numpy(), precision)
    assert (
        serve(frozen(layer, precision), X).numpy() == seqfuse.linear(x=X.numpy(), weight=weight).y
    ).all()


@pytest.mark.parametrize("narrow", [torch.bfloat16, torch.float16])
def test_a_narrow_model_keeps_its_dtype(narrow, precision):
    stock, x = layers().to(narrow).eval(), X.to(narrow)
    y = serve(frozen(stock, precision), x)
    assert y.dtype == narrow
    assert_close(y, first(stock(x)), torch.bfloat16)


@pytest.mark.parametrize("read", READS)
def test_a_read_gives_the_original_values(read):
    stock = nn.Linear(64, 20)
    ours = frozen(stock).weight
    if read != "linear":  # That is a product, and so is rounded.
        assert torch.equal(READS[read](ours), READS[read](stock.weight))


def saved(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def hooked(model, arguments):
    with torch.autograd.graph.save_on_cpu():
        return model(*arguments)


def backward(model, arguments):
    y = first(model(*arguments))
    y.sum().backward()
    return y


@pytest.mark.parametrize("kind", MODELS)
def test_no_history_changes_a_result(kind):
    make, arguments = MODELS[kind]
    stock = make().eval()
    model = frozen(stock)
    expected, weights = serve(model, *arguments), packed(model)
    for duplicate in (copy.deepcopy, saved, lambda m: pickle.loads(pickle.dumps(m))):
        twin = duplicate(model)
        assert torch.equal(serve(twin, *arguments), expected) and packed(twin) == weights
        assert_same_state(twin.state_dict(), stock.state_dict())
    state = model.state_dict()
    assert torch.equal(serve(model, *arguments), expected) and not packed(model)
    del state
    assert torch.equal(serve(model, *arguments), expected) and packed(model) == weights
    for call in (hooked, backward, backward):
        assert_close(first(call(model, arguments)), expected)
    assert torch.equal(serve(model.share_memory(), *arguments), expected)


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("kind", ["LSTM", "BERT", "Conv1D", "patches"])
@torch.no_grad()
def test_a_write_lands_and_is_rounded(kind, write, recwarn):
    make, arguments = MODELS[kind]
    model, donor = frozen(make()), make().eval()
    model(*arguments)
    WRITES[write](model, donor)
    if write in ("load and assign", "assignment"):
        assert any("exact until" in str(warning.message) for warning in recwarn)
        sf.freeze(model, precision="int8")
    assert torch.equal(serve(model, *arguments), serve(frozen(donor), *arguments))
    assert_same_state(model.state_dict(), donor.state_dict())


@pytest.mark.parametrize("alias", ALIASES)
def test_a_write_through_shared_memory_is_seen_by_the_next_call(alias):
    model = frozen(nn.Linear(64, 20))
    other = ALIASES[alias][0](model.weight)
    before = serve(model, X)
    other[len(other) - 1] = 0
    after = serve(model, X)
    assert not torch.equal(after, before) and torch.equal(after, serve(frozen(model), X))


def test_a_fingerprint_sees_any_bit_and_any_swap():
    values = torch.arange(11, dtype=torch.int32) // 4
    variants = [
        values,
        values.roll(4),
        values[:8],
        torch.cat([values[4:8], values[:4], values[8:]]),
    ]
    variants += [
        values ^ ((torch.arange(11) == i).int() << bit) for i in range(11) for bit in range(32)
    ]
    assert len({seqfuse._native.fingerprint(v, 1) for v in variants}) == len(variants)
    many = torch.randn(100_001)
    assert seqfuse._native.fingerprint(many, 1) == seqfuse._native.fingerprint(many, 3)


def test_the_last_freeze_decides():
    stock, x = layers(), X
    model = copy.deepcopy(stock)
    for precision in ("int8", "bfloat16", None, "int8", "exact"):
        sf.freeze(model, precision=precision)
        assert torch.equal(serve(model, x), serve(frozen(stock, precision), x))
    assert_same_state(model.state_dict(), stock.state_dict())


def test_a_part_may_have_a_precision_of_its_own():
    model = frozen(nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64)))
    sf.freeze(model[1])
    assert [entry.precision for entry in sf.report(model)] == ["int8", "float32"]


def test_the_report_shows_that_a_narrow_weight_stays_exact(precision):
    model = frozen(nn.Sequential(nn.Linear(8, 64), nn.Linear(64, 64), nn.Linear(64, 2)), precision)
    assert [entry.precision for entry in sf.report(model)] == ["float32", precision, "float32"]


@pytest.mark.parametrize(
    ("precision", "dtype", "message"),
    [
        ("int3", torch.float32, "one of 'exact', 'bfloat16', 'int8', 'int4', got 'int3'"),
        (torch.int8, torch.float32, "one of 'exact', 'bfloat16', 'int8', 'int4', got torch.int8"),
        ("int8", torch.float64, "a float64 weight is always exact"),
    ],
)
def test_a_refusal_changes_nothing(precision, dtype, message):
    model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64, dtype=dtype))
    with pytest.raises(ValueError, match=message):
        sf.freeze(model, precision=precision)
    assert model.training and sf.report(model).share == 0


def test_the_precision_outlasts_a_change_of_dtype():
    stock = nn.Linear(64, 20)
    model = frozen(stock)
    assert_close(serve(model.double(), X.double()), copy.deepcopy(stock).double()(X.double()))
    assert sf.report(model)[0].precision == "float64"
    assert torch.equal(serve(model.float(), X), serve(frozen(stock), X))


def test_gradients_are_those_of_the_original_weights():
    stock, x = nn.Linear(64, 20), X.clone().requires_grad_()
    assert_close(*(torch.autograd.grad(m(x).sum(), (x, m.weight)) for m in (frozen(stock), stock)))


@pytest.mark.parametrize(
    ("kind", "backend"),
    [*((kind, "aot_eager") for kind in MODELS), ("Linear", "inductor"), ("Conv1D", "inductor")],
)
@pytest.mark.usefixtures("compiler_traces_rnns")
@torch.no_grad()
def test_a_compiled_model_rounds_whatever_its_history(kind, backend):
    make, arguments = MODELS[kind]
    model, donor = frozen(make()), frozen(make())
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend=backend)
    assert_close(serve(compiled, *arguments), serve(model, *arguments))
    for ours, theirs in zip(model.parameters(), donor.parameters(), strict=True):
        ours.data = theirs.detach().clone()
    state = model.state_dict()
    assert_close(serve(compiled, *arguments), serve(donor, *arguments))
    assert_same_state(state, donor.state_dict())


@pytest.mark.parametrize("kind", ["Linear", "LSTM", "Conv1D", "FusedFeedForward"])
@pytest.mark.usefixtures("compiler_traces_rnns")
def test_a_model_that_is_compiled_with_gradients_on_rounds_too(kind):
    make, arguments = MODELS[kind]
    model = frozen(make())
    torch.compiler.reset()
    y = first(torch.compile(model, fullgraph=True, backend="aot_eager")(*arguments))
    assert_close(y, serve(model, *arguments))
    y.sin().sum().backward()
    assert all(p.grad.any() for p in model.parameters() if p.dim() == 2)


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("kind", ["Linear", "FusedFeedForward"])
@torch.no_grad()
def test_export_is_refused(kind, strict):
    make, arguments = MODELS[kind]
    model = frozen(make())
    expected = model(*arguments)
    with pytest.raises(RuntimeError, match="a lower precision cannot be exported"):
        torch.export.export(model, arguments, strict=strict)
    assert torch.equal(model(*arguments), expected)


def test_onnx_export_is_refused():
    with pytest.raises(RuntimeError, match="a lower precision cannot be exported"):
        torch.onnx.export(frozen(nn.Linear(64, 20)), (X,), verbose=False)


@pytest.mark.parametrize("architecture", ["gpt2", "llama", "t5", "vit", "modernbert"])
@torch.no_grad()
def test_a_known_family_follows_its_precision_and_its_weights(architecture):
    stock = tiny_model(architecture, "sdpa")
    inputs, _ = tiny_inputs(stock)
    model, donor = frozen(stock), randomized(copy.deepcopy(stock))

    def results(model):
        return serve(lambda: model(**inputs)[0])

    assert "block" in {entry.tier for entry in sf.report(model)}
    assert 1e-5 < (results(model) - results(stock)).norm() / results(stock).norm() < 0.1
    model.load_state_dict(donor.state_dict())
    assert torch.equal(results(model), results(frozen(donor)))
    assert_close(results(sf.freeze(model)), results(donor))


@torch.no_grad()
def test_a_head_with_one_output_scores_a_sample_alike_in_any_batch(precision):
    stock, x = nn.Linear(384, 1), torch.randn(200, 384)
    ours = frozen(stock, precision)
    assert torch.equal(torch.cat([ours(row[None]) for row in x]), ours(x))
    assert_close(ours(x), stock(x))


@torch.no_grad()
def test_a_recurrent_layer_takes_features_in_their_own_units(precision):
    centre, spread = torch.tensor([1013.0, 12.0, 0.6]), torch.tensor([8.0, 6.0, 0.15])
    stock, x = nn.GRU(3, 64), torch.randn(12, 9, 3) * spread + centre
    stock.weight_ih_l0 /= spread
    stock.bias_ih_l0 -= stock.weight_ih_l0 @ centre
    y, expected = frozen(stock, precision)(x)[0], stock(x)[0]
    assert 1e-5 < (y - expected).norm() / expected.norm() < 0.01


@torch.no_grad()
def test_a_quiet_signal_beside_a_control_input_is_kept(precision):
    stock, x = nn.LSTM(2, 32), torch.stack([1e-3 * torch.randn(200), torch.full((200,), 0.8)], 1)
    assert torch.equal(frozen(stock, precision)(x)[0], frozen(stock, "exact")(x)[0])


@pytest.mark.parametrize("kind", ["Linear", "Conv1D", "GRU"])
@torch.no_grad()
def test_wide_inputs_may_have_any_units(kind, precision):
    stock, units = MODELS[kind][0](), torch.logspace(-3, 3, 64)
    for name, weight in stock.named_parameters():
        if name == "weight" or "weight_ih" in name:
            weight /= units[:, None] if kind == "Conv1D" else units
    y, expected = (first(model(X * units)) for model in (frozen(stock, precision), stock))
    assert (y - expected).norm() / expected.norm() < 0.015
