"""The modules under PyTorch's tracers and profiler."""

import copy

import pytest
import torch
from models import Everything, tokens
from support import accelerated, assert_close, leaf, our_calls, packed, randomized, run
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import seqfuse.torch as sf


def outputs_and_gradients(function, model, x):
    y = function(x)
    return y, torch.autograd.grad(y.square().sum(), list(model.parameters()))


def test_no_arithmetic_runs_in_stock_kernels():
    model, x = accelerated(Everything(dropout=0.1)), tokens()
    q, gradients = leaf(2, 2, 5, 4), (torch.ones(21, 5), torch.ones(2, 2, 5, 4))
    k, v = leaf(2, 2, 5, 4), leaf(2, 2, 5, 4)
    with torch.profiler.profile() as profile:
        outputs = model(x), sf.functional.scaled_dot_product_attention(q, k, v, dropout_p=0.1)
        torch.autograd.backward(outputs, gradients)
    allowed = [
        "empty",
        "empty_like",
        "empty_strided",
        "new_empty",
        "new_empty_strided",
        "new_zeros",
        "zero_",
        "fill_",
        "expand",
        "as_strided",
        "view",
        "reshape",
        "_reshape_alias",
        "_unsafe_view",
        "flatten",
        "transpose",
        "t",
        "detach",
        "alias",
        "contiguous",
        "clone",
        "copy_",
        "randint",
        "random_",
        "resize_",
    ]
    ran = {
        event.name.removeprefix("aten::")
        for event in profile.events()
        if event.name.startswith("aten::")
    }
    assert ran <= set(allowed)


@pytest.mark.usefixtures("compiler_traces_rnns")
def test_compile_with_a_full_graph_and_dynamic_shapes():
    model = accelerated(Everything())
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    for x, stance in ((tokens(3, 7), "default"), (tokens(4, 9), "fail_on_recompile")):
        with torch.compiler.set_stance(stance):
            actual = outputs_and_gradients(compiled, model, x)
        assert_close(actual, outputs_and_gradients(model, model, x))


@pytest.mark.usefixtures("compiler_traces_rnns")
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_compiled_frozen_model_stays_packed_and_follows_writes(backend):
    model, donor, x = sf.freeze(Everything()), accelerated(Everything()).eval(), tokens()
    compiled, weights = torch.compile(model, fullgraph=True, backend=backend), packed(model)
    if torch.__version__ < "2.11":  # Its graphs ask an [in, out] weight itself for its transpose.
        weights = [name for name in weights if not name.startswith("block.")]
    with torch.no_grad():
        assert torch.equal(compiled(x), model(x)) and set(packed(model)) >= set(weights)
        model.load_state_dict(donor.state_dict())
        for _ in range(6):
            assert torch.equal(compiled(x), donor(x))
    if backend == "aot_eager":
        actual = outputs_and_gradients(compiled, sf.freeze(model), x)
        assert_close(actual, outputs_and_gradients(donor, donor, x))


@pytest.mark.usefixtures("compiler_traces_rnns")
def test_compile_a_subclass_and_code_that_reads_a_weight(convert):
    class Custom(torch.nn.LSTM):
        def forward(self, x):
            return super().forward(2 * x)[0]

    stock, x = Custom(4, 5), torch.randn(3, 2, 4)
    ours = convert(copy.deepcopy(stock))
    assert_close(torch.compile(ours, fullgraph=True, backend="aot_eager")(x), stock(x))
    total = torch.compile(lambda: ours.weight_hh_l0.sum(), backend="aot_eager")
    for _ in range(2):
        assert_close(total(), stock.weight_hh_l0.sum())
        convert(ours)


@pytest.mark.parametrize("kind", [nn.LSTM, sf.LSTM, nn.GRU])
@pytest.mark.parametrize("trains", [True, False])
def test_a_recurrent_layer_compiles_with_the_compilers_own_settings(kind, trains, convert):
    stock = nn.Sequential(nn.Linear(4, 4), kind(4, 4))
    ours, x = convert(copy.deepcopy(stock)), torch.randn(5, 3, 4)
    assert not torch._dynamo.config.allow_rnn
    with our_calls() as calls, torch.set_grad_enabled(trains):
        y = torch.compile(ours, backend="aot_eager")(x)
    assert_close(y, stock(x))
    assert kind.__name__.lower() in calls


@pytest.mark.parametrize("strict", [False, True])
def test_export_a_frozen_model(strict):
    model, x = sf.freeze(Everything()), tokens()
    expected = model(x)
    if strict and torch.__version__ < "2.11":  # It copies each weight behind the Parameter's back.
        with pytest.raises(RuntimeError, match="restore"):
            torch.export.export(model, (x,), strict=True)
        sf.accelerate(sf.restore(model))
    assert_close(torch.export.export(model, (x,), strict=strict).module()(x), expected)


@pytest.mark.parametrize("with_gradients", [True, False])
def test_export_keeps_outputs_and_gradients(with_gradients):
    model = accelerated(Everything())
    with torch.set_grad_enabled(with_gradients):
        exported = torch.export.export(model, (tokens(),)).module()
    x = tokens()
    y, expected = exported(x), outputs_and_gradients(model, model, x)
    parameters = [exported.get_parameter(name) for name, _ in model.named_parameters()]
    assert_close((y, torch.autograd.grad(y.square().sum(), parameters)), expected)


def test_max_norm_is_traced_as_a_write():
    stock = torch.nn.Embedding(20, 4, max_norm=0.5)
    ours, x = accelerated(stock), tokens()
    y = torch.compile(ours, fullgraph=True, backend="aot_eager")(x)
    assert_close((y, ours.weight), (stock(x), stock.weight))


def test_a_pending_negation_is_applied():
    x, module = torch.randn(3, 4), sf.LayerNorm(4)
    assert torch.equal(module(torch._neg_view(x)), module(-x))


@pytest.mark.parametrize(
    "name", ["embedding", "lstm", "layer", "attention", "block", "norm", "cell"]
)
def test_outputs_allow_edits_in_place_and_incoming_gradients_are_untouched(name):
    module, x = getattr(accelerated(Everything()), name), leaf(3, 7, 16)
    inputs = {"embedding": (tokens(),), "attention": (x, x, x), "cell": (x[0],)}.get(name, (x,))
    y = module(*inputs)
    y = (y[0] if isinstance(y, tuple) else y).add_(1)
    incoming = torch.randn_like(y)
    before = incoming.clone()
    y.backward(incoming)
    assert torch.equal(incoming, before)


def test_autocast_gives_stocks_dtypes():
    stock, x = Everything(), torch.randn(3, 7, 16)
    ours = accelerated(stock)
    with torch.autocast("cpu", torch.bfloat16):
        assert ours.layer(x).dtype == stock.layer(x).dtype
        assert ours.attention(x, x, x)[0].dtype == stock.attention(x, x, x)[0].dtype
        assert sf.functional.scaled_dot_product_attention(x, x, x).dtype == torch.bfloat16
        arguments = (tokens(),)
        narrowed = run(ours, arguments)
    assert_close(narrowed, run(stock, arguments), torch.bfloat16)


@pytest.mark.parametrize("state", [None, torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", ["cell", "packed", "projected"])
def test_autocast_keeps_a_cell_state_as_wide_as_stock_does(kind, state):
    x, sizes = torch.randn(3, 2, 4), {"cell": (2, 5), "packed": (1, 2, 5), "projected": (1, 2, 5)}
    stock = (
        torch.nn.LSTMCell(4, 5)
        if kind == "cell"
        else torch.nn.LSTM(4, 5, proj_size=3 * (kind == "projected"))
    )
    x = x[0] if kind == "cell" else pack_padded_sequence(x, [3, 1]) if kind == "packed" else x
    c = torch.randn(sizes[kind]).to(state)
    hx = state and (c[..., :3] if kind == "projected" else c, c)
    with torch.autocast("cpu"):
        ours, theirs = (tree_leaves(model(x, hx)) for model in (accelerated(stock), stock))
    assert [t if t is None else t.dtype for t in ours] == [
        t if t is None else t.dtype for t in theirs
    ]
    assert_close(ours, theirs, torch.bfloat16)


@pytest.mark.filterwarnings("ignore:Mismatch dtype")
@pytest.mark.parametrize(
    "dtypes", [(torch.float32, torch.bfloat16), (torch.bfloat16, torch.float16)]
)
def test_an_rms_norm_takes_a_scale_of_another_dtype(dtypes):
    stock, x = randomized(torch.nn.RMSNorm(8, 1e-3)).to(dtypes[1]), torch.randn(3, 8).to(dtypes[0])
    assert accelerated(stock)(x).dtype == stock(x).dtype
    assert_close(accelerated(stock)(x), stock(x))


def test_a_registered_operator_takes_a_call_from_before_its_last_options():
    x, weight = leaf(3, 4), leaf(2, 4)
    (y,) = torch.ops.seqfuse.linear([x, weight], "x weight", "y", False, "relu")
    expected = (x @ weight.T).relu()
    assert_close(*((t, torch.autograd.grad(t.sum(), (x, weight))) for t in (y, expected)))


def test_inference_mode():
    model, x = accelerated(Everything()), tokens()
    expected = model(x)
    with torch.inference_mode():
        assert torch.equal(model(x), expected)
        assert torch.equal(sf.freeze(model)(x), expected)


def test_the_registered_operators_pass_opcheck():
    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
            if function.namespace == "seqfuse":
                calls.setdefault(function, arguments)
            return function(*arguments, **keywords or {})

    calls, q = {}, leaf(2, 2, 5, 4)
    with Recorder():
        y = accelerated(Everything(dropout=0.1))(tokens()).sum() + sf.Linear(4, 3)(q).sum()
        (y + sf.functional.scaled_dot_product_attention(q, q, q).sum()).backward()
        sf.Embedding(20, 4, max_norm=0.5)(tokens())
    assert len(calls) == 15
    for function, arguments in calls.items():
        trains = not function.name().endswith(("_backward", "_"))
        fresh = tree_map_only(
            torch.Tensor,
            lambda t, on=trains: t.detach().requires_grad_(on and t.is_floating_point()),
            arguments,
        )
        torch.library.opcheck(function, fresh)
