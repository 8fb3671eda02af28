"""accelerate, freeze, restore and report."""

import copy
import pickle

import pytest
import torch
from models import Everything, tokens
from support import accelerated, assert_close, assert_same
from torch import nn

import seqfuse.torch as sf


def assert_same_state(actual, expected):
    assert list(actual) == list(expected)
    assert all(torch.equal(actual[name], expected[name]) for name in expected)


def test_accelerate_keeps_parameters_keys_and_hooks():
    model, calls = Everything(), []
    model.lstm.register_forward_hook(lambda *_: calls.append("lstm"))
    parameters, state = list(model.parameters()), model.state_dict()
    assert sf.accelerate(sf.accelerate(model)) is model
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    assert_same_state(model.state_dict(), state)
    model(tokens())
    assert calls == ["lstm"]
    assert all(entry.fused for entry in sf.report(model))


def test_accelerate_keeps_the_results():
    stock = Everything()
    assert_same(accelerated(stock), stock, tokens())


def test_the_root_is_converted_too():
    assert type(sf.accelerate(nn.LSTM(4, 4))) is sf.LSTM


@pytest.mark.filterwarnings("error")
def test_accelerate_warns_if_it_finds_no_block():
    sf.accelerate(Everything())
    with pytest.warns(UserWarning, match="found no LSTM, attention or feed-forward block"):
        sf.accelerate(nn.Sequential(nn.GRU(4, 4), nn.LayerNorm(4)))


def test_a_subclass_is_left_alone_and_its_children_are_converted():
    class Custom(nn.TransformerEncoderLayer):
        pass

    stock = Custom(8, 2, 8, batch_first=True).eval()
    model, x = sf.freeze(copy.deepcopy(stock)), torch.randn(2, 3, 8)
    assert type(model) is Custom and type(model.norm1) is sf.LayerNorm
    assert not sf.report(model)[0].fused and "subclass" in sf.report(model)[0].detail
    with torch.no_grad():
        assert_close(model(x), stock(x))


@pytest.mark.parametrize("convert", [sf.accelerate, sf.freeze])
def test_restore_gives_back_the_stock_model(convert):
    stock = Everything().eval()
    model, x = sf.restore(convert(copy.deepcopy(stock))), tokens()
    assert [type(m) for m in model.modules()] == [type(m) for m in stock.modules()]
    assert [name for name, _ in model.named_parameters()] == [
        name for name, _ in stock.named_parameters()
    ]
    assert torch.equal(model(x), stock(x))
    model.train()(x).sum().backward()


def test_restore_keeps_modules_with_extras():
    assert type(sf.restore(sf.LSTM(2, 3, reverse=True))) is sf.LSTM


def test_freeze_keeps_results_and_state(dtype):
    stock = Everything().to(dtype).eval()
    frozen, x = sf.freeze(copy.deepcopy(stock)), tokens()
    assert torch.equal(frozen(x), accelerated(stock)(x))
    assert_same_state(frozen.state_dict(), stock.state_dict())
    assert [name for name, p in frozen.named_parameters() if p.dim() == 2] == ["embedding.weight"]
    assert_same_state(sf.freeze(frozen).state_dict(), stock.state_dict())


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))]
)
def test_a_copy_of_a_frozen_model_is_frozen(duplicate):
    frozen, x = sf.freeze(Everything()), tokens()
    twin = duplicate(frozen)
    assert torch.equal(twin(x), frozen(x))
    assert len(list(twin.parameters())) == len(list(frozen.parameters()))


def test_a_frozen_model_repacks_when_it_is_loaded_or_converted():
    frozen, other, x = sf.freeze(Everything()), accelerated(Everything()).eval(), tokens()
    count = len(list(frozen.parameters()))
    frozen.load_state_dict(other.state_dict())
    assert torch.equal(frozen(x), other(x))
    frozen.lstm.weight_hh_l0 = other.lstm.weight_hh_l0 = nn.Parameter(torch.randn(32, 8))
    assert torch.equal(frozen.bfloat16()(x), other.bfloat16()(x))
    assert len(list(frozen.parameters())) == count


def test_a_frozen_model_refuses_to_train():
    frozen = sf.freeze(Everything())
    with pytest.raises(RuntimeError, match="frozen model has no backward"):
        frozen(tokens()).sum().backward()
    with pytest.raises(RuntimeError, match="frozen model cannot train"):
        frozen.train()
    with pytest.raises(RuntimeError, match="weight of a frozen model"):
        frozen.lstm.weight_hh_l0.data.zero_()


def test_a_tied_weight_stays_unpacked():
    model = nn.ModuleList([nn.Embedding(16, 4), nn.LSTM(4, 4)])
    model[1].weight_ih_l0 = model[0].weight
    sf.freeze(model)
    assert model[1].weight_ih_l0 is model[0].weight
    assert "weight_hh_l0" not in dict(model[1].named_parameters())


def test_a_device_with_no_back_end_goes_through_stock():
    model = accelerated(Everything()).to("meta")
    assert model(tokens().to("meta")).shape == (21, 5)
    assert "no back end for meta" in str(sf.report(model))
    with pytest.raises(NotImplementedError, match="no back end for meta"):
        model.lstm(torch.empty(2, 3, 16, device="meta"), lengths=[1, 2])


@pytest.mark.parametrize("convert", [sf.accelerate, sf.freeze])
def test_weights_mapped_from_a_file_may_lie_at_odd_addresses(convert):
    model, x = Everything().eval(), tokens()
    expected = accelerated(model)(x)
    for parameter in model.parameters():
        memory = bytearray(1) + parameter.detach().numpy().tobytes()
        parameter.data = torch.frombuffer(memory, dtype=torch.float32, offset=1).view(
            parameter.shape
        )
    assert torch.equal(convert(model)(x), expected)
