"""A converted model stays the model that it was, for its user and for the tools around it."""

import copy
import gc
import inspect
import mmap
import pickle
import subprocess
import sys
import weakref

import accelerate.hooks
import pytest
import torch
from models import IDS, PACKABLE, Everything, X, bert, encoder_layer, tokens
from support import accelerated, assert_close, assert_same, assert_same_state, first, our_calls
from torch import nn
from torch.nn.utils import parametrizations, prune

import seqfuse.torch as sf

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")


def test_types_parameters_keys_and_hooks_are_kept(convert):
    model, calls = Everything(), []
    model.lstm.register_forward_hook(lambda *_: calls.append("lstm"))
    kinds, parameters = [type(m) for m in model.modules()], list(model.parameters())
    state = copy.deepcopy(model.state_dict())
    assert convert(convert(model)) is model
    assert [type(m) for m in model.modules()] == kinds
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    assert_same_state(model.state_dict(), state)
    model(tokens())
    assert calls == ["lstm"]
    assert all(entry.fused for entry in sf.report(model))


def test_accelerate_keeps_the_results():
    stock = Everything()
    assert_same(accelerated(stock), stock, tokens())


def test_the_root_is_converted_too_and_takes_our_extras(convert):
    stock, attention = nn.LSTM(8, 4), convert(nn.MultiheadAttention(8, 2, batch_first=True))
    lstm, ours = convert(copy.deepcopy(stock)), sf.LSTM(8, 4)
    ours.load_state_dict(stock.state_dict())
    assert type(lstm) is nn.LSTM and isinstance(ours, nn.LSTM)
    assert "lengths" in inspect.signature(lstm.forward).parameters
    extras = {"lengths": [2, 1, 0, 2, 2], "resets": X[..., 0] > 0, "return_cells": True}
    assert_close(lstm(X, **extras), ours(X, **extras))
    cache = attention.new_cache(2, 9)
    assert_close(attention(X, X, X, cache=cache)[0], attention(X, X, X)[0])
    assert cache.lengths.tolist() == [5, 5]


@pytest.mark.filterwarnings("error")
def test_accelerate_warns_if_it_finds_no_block():
    sf.accelerate(Everything())
    with pytest.warns(UserWarning, match="found no linear, recurrent or attention layer"):
        sf.accelerate(nn.Sequential(nn.PReLU(4), nn.LayerNorm(4)))


def test_restore_gives_back_the_stock_model(convert):
    stock = Everything().eval()
    model, x = sf.restore(convert(copy.deepcopy(stock))), tokens()
    for ours, theirs in zip(model.modules(), stock.modules(), strict=True):
        assert type(ours) is type(theirs) and vars(ours).keys() == vars(theirs).keys()
    assert all(type(p) is nn.Parameter and not vars(p) for p in model.parameters())
    assert torch.equal(model(x), stock(x))
    model.train()(x).sum().backward()


def test_restore_keeps_our_modules_only_if_they_use_extras():
    assert type(sf.restore(sf.LSTM(2, 3, reverse=True))) is sf.LSTM
    assert type(sf.restore(sf.LSTM(2, 3))) is nn.LSTM


def test_an_optimizer_trains_on_through_every_conversion():
    stock, x = Everything(), tokens()
    models = stock, copy.deepcopy(stock)
    optimizers = [torch.optim.Adam(model.parameters(), 0.1, eps=0.1) for model in models]
    for change in (sf.accelerate, lambda m: sf.restore(sf.freeze(m)).train(), sf.freeze):
        change(models[1])
        for model, optimizer in zip(models, optimizers, strict=True):
            optimizer.zero_grad()
            model(x).sum().backward()
            optimizer.step()
        assert_close(*(list(model.parameters()) for model in models))


def test_an_initialiser_finds_its_modules(convert):
    def initialise(module):
        if isinstance(module, nn.LSTM):
            nn.init.orthogonal_(module.weight_hh_l0)
        elif type(module) is nn.Linear or type(module) is nn.LayerNorm:
            module.reset_parameters()
            nn.init.normal_(module.weight)

    stock, x, results = Everything().eval(), tokens(), []
    for model in (convert(copy.deepcopy(stock)), stock):
        torch.manual_seed(1)
        results.append(model.apply(initialise)(x))
    assert_close(*results)


REPARAMETRIZATIONS = {
    "weight_norm": nn.utils.weight_norm,
    "spectral_norm": nn.utils.spectral_norm,
    "parametrized weight_norm": parametrizations.weight_norm,
    "parametrized spectral_norm": parametrizations.spectral_norm,
    "pruning": lambda module, name: prune.l1_unstructured(module, name, 0.5),
}


@pytest.mark.parametrize("wrap", REPARAMETRIZATIONS)
@pytest.mark.parametrize("converted_first", [False, True])
@pytest.mark.parametrize(
    ("kind", "path"),
    [
        ("LSTM", "weight_hh_l0"),
        ("MultiheadAttention", "in_proj_weight"),
        ("encoder layer", "linear1.weight"),
        ("BERT", "encoder.layer.1.output.dense.weight"),
    ],
)
def test_a_reparametrized_weight(kind, path, wrap, converted_first, convert):
    (make, arguments), (owner, _, name) = PACKABLE[kind], path.rpartition(".")

    def result(change):
        torch.manual_seed(0)
        model = change(make().eval()) if converted_first else make().eval()
        REPARAMETRIZATIONS[wrap](model.get_submodule(owner), name)
        model = (model if converted_first else change(model)).eval()
        y = first(model(*arguments))
        return y, torch.autograd.grad(y.sin().sum(), list(model.parameters()), allow_unused=True)

    assert_close(result(convert), result(lambda model: model))


@pytest.mark.parametrize("kind", ["LSTM", "LSTMCell", "BERT", "encoder layer"])
def test_dynamic_quantization(kind, convert):
    make, arguments = PACKABLE[kind]
    # Stock's quantised modules take neither a projection nor the encoder layer's fast path.
    plain = {
        "LSTM": lambda: nn.LSTM(8, 6),
        "encoder layer": lambda: encoder_layer(batch_first=False),
    }
    stock = nn.ModuleList([plain.get(kind, make)()]).eval()
    ours, stock = map(
        torch.ao.quantization.quantize_dynamic, (convert(copy.deepcopy(stock)), stock)
    )
    assert [type(m) for m in ours.modules()] == [type(m) for m in stock.modules()]
    assert_close(first(ours[0](*arguments)), first(stock[0](*arguments)), torch.bfloat16)


class Doubled(torch.Tensor):
    """Like a quantiser's weight: its memory does not hold the values that it stands for."""

    @classmethod
    def __torch_function__(cls, function, types, arguments=(), keywords=None):
        result = super().__torch_function__(function, types, arguments, keywords)
        return 2 * result.as_subclass(torch.Tensor) if function is nn.functional.linear else result


@pytest.mark.parametrize("converted_first", [False, True])
@torch.no_grad()
def test_a_weight_of_a_tensor_subclass_computes_for_itself(converted_first, convert):
    def result(change):
        torch.manual_seed(0)
        model = change(bert()) if converted_first else bert()
        for layer in model.encoder.layer:
            dense = layer.intermediate.dense
            dense.weight = nn.Parameter(dense.weight.detach().as_subclass(Doubled))
        return (model if converted_first else change(model))(IDS)[0]

    assert_close(result(convert), result(lambda model: model))


def test_fx_traces_a_converted_model(convert):
    class Scaled(nn.LayerNorm):
        def forward(self, x):
            return 2 * super().forward(x)

    class Renamed(nn.LayerNorm):
        pass

    model = nn.Sequential(Scaled(8), Renamed(8), encoder_layer(), nn.LSTM(8, 4)).eval()
    expected = model(X)
    traced = torch.fx.symbolic_trace(convert(model))
    with our_calls() as calls:
        assert_close(traced(X), expected)
    assert calls == ["multi_head_attention", "feed_forward", "lstm"]


@pytest.mark.parametrize("kind", PACKABLE)
@torch.no_grad()
def test_functional_call_uses_the_given_weights_and_leaves_the_models(kind, convert):
    make, arguments = PACKABLE[kind]
    model, donor = convert(make().eval()), make().eval()
    before = first(model(*arguments))
    given = dict(donor.named_parameters())
    assert_close(
        first(torch.func.functional_call(model, given, arguments)), first(donor(*arguments))
    )
    assert torch.equal(first(model(*arguments)), before)
    assert all(type(p) is nn.Parameter for p in donor.parameters())


def dict_clone(model):
    """As libraries for meta-learning make them."""
    twin = object.__new__(type(model))
    twin.__dict__ = model.__dict__.copy()
    return twin


def replica(model):
    """As nn.DataParallel makes them, which needs GPUs."""
    twin = model._replicate_for_data_parallel()
    for name, parameter in model._parameters.items():
        setattr(twin, name, parameter if parameter is None else parameter.clone())
    return twin


@pytest.mark.parametrize(
    "duplicate",
    [copy.copy, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), replica, dict_clone],
)
def test_a_copy_is_converted_and_computes_from_its_own_attributes(duplicate, convert):
    model = convert(nn.LSTM(8, 4))
    twin, expected = duplicate(model), model(X.transpose(0, 1))[0].transpose(0, 1)
    twin.batch_first = True
    with our_calls() as calls:
        assert torch.equal(twin(X)[0], expected)
    assert calls == ["lstm"] and not model.batch_first


@pytest.mark.parametrize("kind", PACKABLE)
@torch.no_grad()
def test_a_clone_by_its_dict_computes_with_its_own_weights(kind, convert):
    def doubled(module):
        twin = dict_clone(module)
        twin._parameters = {n: p if p is None else 2 * p for n, p in module._parameters.items()}
        twin._modules = {name: doubled(child) for name, child in module._modules.items()}
        return twin

    make, arguments = PACKABLE[kind]
    stock = make().double().eval()
    ours, arguments = (
        convert(copy.deepcopy(stock)),
        [x if x is IDS else x.double() for x in arguments],
    )
    ours(*arguments)
    assert_close(first(doubled(ours)(*arguments)), first(doubled(stock)(*arguments)))
    assert_close(first(ours(*arguments)), first(stock(*arguments)))


def test_a_clone_by_its_dict_does_not_inherit_the_verdict_on_its_children():
    layer = encoder_layer(sf.TransformerEncoderLayer)
    before, twin = layer(X), dict_clone(layer)
    twin._modules = layer._modules | {"dropout2": nn.Tanh()}
    stock = encoder_layer()
    stock.load_state_dict(layer.state_dict())
    stock.dropout2 = nn.Tanh()
    assert_close((twin(X), layer(X)), (stock(X), before))


def test_a_module_may_borrow_a_converted_ones_forward(convert):
    norm, borrower = convert(nn.LayerNorm(8)), nn.Identity()
    borrower.forward = norm.forward
    assert torch.equal(borrower(X), norm(X))


def test_accelerates_hooks_come_and_go(convert):
    class Doubling(accelerate.hooks.ModelHook):
        def post_forward(self, module, output):
            return 2 * output

    stock = nn.Sequential(nn.LayerNorm(8), encoder_layer()).eval()
    model = convert(copy.deepcopy(stock))
    for twin in (model, stock):
        accelerate.hooks.add_hook_to_module(twin[1].norm2, Doubling())
    for same in (model, copy.deepcopy(model), sf.restore(model)):
        assert_close(same(X), stock(X))
    accelerate.hooks.remove_hook_from_module(stock[1].norm2)
    assert all(entry.fused for entry in sf.report(convert(stock)))


def test_a_deep_copy_of_a_parametrized_module_is_its_own(convert):
    model = convert(parametrizations.weight_norm(nn.LSTMCell(8, 4), "weight_ih"))
    twin, expected = copy.deepcopy(model), model(X[0])
    nn.init.zeros_(model.bias_ih)
    assert_close(twin(X[0]), expected)


def test_a_pickle_opens_in_a_process_that_has_imported_only_torch(tmp_path):
    worker = """
import sys, torch
for model, arguments, expected in torch.load(sys.argv[1], weights_only=False):
    torch.testing.assert_close(model(*arguments)[0], expected, atol=1e-5, rtol=1e-4)
    assert all(entry.fused for entry in sys.modules["seqfuse.torch"].report(model))
"""
    cases = []
    for convert in (sf.accelerate, sf.freeze):
        for make, arguments in PACKABLE.values():
            model = make().eval()
            expected = model(*arguments)[0].detach()
            cases.append((convert(model), arguments, expected))
    torch.save(cases, tmp_path / "models.pt")
    subprocess.run([sys.executable, "-c", worker, tmp_path / "models.pt"], check=True)


def test_a_converted_model_is_collected(convert):
    model = convert(bert())
    with torch.no_grad():
        model(IDS)
    references = [weakref.ref(thing) for thing in (*model.modules(), *model.parameters())]
    del model
    gc.collect()
    assert not any(reference() is not None for reference in references)


def test_converting_leaves_the_generator_alone(convert):
    model = bert(intermediate_size=13 + (convert is sf.freeze))  # A block that has had no trial.
    before = torch.get_rng_state()
    convert(model)
    assert torch.equal(torch.get_rng_state(), before)


def test_a_device_with_no_back_end_goes_through_stock():
    model = accelerated(Everything()).to("meta")
    assert model(tokens().to("meta")).shape == (21, 5)
    assert "no back end for meta" in str(sf.report(model))
    y, _ = model.lstm(torch.empty(2, 3, 16, device="meta"), lengths=[1, 2])
    assert y.is_meta and y.shape == (2, 3, 16)


def test_data_that_only_stock_takes(convert):
    table = convert(nn.Embedding.from_pretrained(torch.arange(12, dtype=torch.uint8).view(4, 3)))
    assert table(torch.tensor(1)).tolist() == [3, 4, 5]
    nested = torch.nested.nested_tensor([X[0], X[1, :2]], layout=torch.jagged)
    assert_close(convert(nn.LayerNorm(8))(nested).values(), nn.LayerNorm(8)(nested).values())
    stock, z = nn.LSTMCell(8, 4, dtype=torch.complex64), X[0] * (1 + 2j)
    torch.testing.assert_close(convert(copy.deepcopy(stock))(z), stock(z))


def test_weights_mapped_from_a_file_may_lie_at_odd_addresses(convert, tmp_path):
    model, x = Everything().eval(), tokens()
    expected = accelerated(model)(x)
    for name, parameter in model.named_parameters():
        (tmp_path / name).write_bytes(b"\0" + parameter.detach().numpy().tobytes())
        with open(tmp_path / name) as file:
            memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        values = torch.frombuffer(memory, dtype=torch.float32, offset=1)
        parameter.data = values.view(parameter.shape)
    del values
    assert torch.equal(convert(model)(x), expected)
    assert "not packed" not in str(sf.report(model))
