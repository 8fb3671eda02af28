"""seqfuse.load_recurrent and its streams against torch.nn."""

import subprocess
from importlib.metadata import distribution

import numpy as np
import pytest
import torch
from repository import EXAMPLES, python
from safetensors.torch import load_file, save_file, save_model
from support import assert_close
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils._pytree import tree_map

import seqfuse.torch as sf
from seqfuse import ArgumentError, load_recurrent

MODULES = {
    "lstm": lambda **more: nn.LSTM(5, 16, **more),
    "deep lstm": lambda **more: nn.LSTM(5, 70, 3, batch_first=True, **more),
    "projected lstm": lambda **more: nn.LSTM(5, 12, 2, proj_size=4, **more),
    "gru": lambda **more: nn.GRU(5, 7, 2, **more),
    "gru without biases": lambda **more: nn.GRU(5, 7, bias=False, batch_first=True, **more),
    "rnn": lambda **more: nn.RNN(5, 7, 2, **more),
    "relu rnn": lambda **more: nn.RNN(5, 7, nonlinearity="relu", **more),
}
every_module = pytest.mark.parametrize("name", MODULES)


@pytest.fixture
def file(tmp_path):
    return tmp_path / "model.safetensors"


def loaded(stock, file, **options):
    save_file(stock.state_dict(), file)
    settings = {n: getattr(stock, n) for n in ("nonlinearity", "batch_first") if hasattr(stock, n)}
    return load_recurrent(file, **settings | options)


def tensors(arrays):
    return tree_map(torch.from_numpy, arrays)


@every_module
@pytest.mark.parametrize("bidirectional", [False, True])
@torch.no_grad()
def test_outputs_and_states_are_pytorchs(file, name, bidirectional):
    stock = MODULES[name](bidirectional=bidirectional)
    model = loaded(stock, file)
    assert (model.kind, model.hidden_size) == (type(stock).__name__.lower(), stock.hidden_size)
    for x in (torch.randn(6, 4, 5), torch.randn(6, 5)):
        y, state = model.run(x.numpy())
        assert_close(tensors((y, state)), stock(x))
        assert_close(tensors(model.run(x.numpy(), state)), stock(x, tensors(state)))
        assert np.array_equal(model(x.tolist()), y)
    x, lengths = torch.randn(3, 3, 5), [2, 3, 1]
    y, state = stock(pack_padded_sequence(x, lengths, stock.batch_first, enforce_sorted=False))
    expected = pad_packed_sequence(y, stock.batch_first)[0], state
    assert_close(tensors(model.run(x.numpy(), lengths=lengths)), expected)


@every_module
@pytest.mark.parametrize("precision", [None, "bfloat16", "int8"])
@pytest.mark.parametrize("batch", [1, 3])
@torch.no_grad()
def test_a_stream_has_the_bits_of_one_call(file, name, precision, batch):
    stock = MODULES[name]()
    model, axis = loaded(stock, file, precision=precision), int(stock.batch_first)
    x = torch.randn(200, batch, 5).transpose(0, axis)
    whole, state = model.run(x.numpy())
    assert_close(tensors(whole), sf.freeze(stock, precision=precision)(x)[0])
    stream = model.stream(100, batch)
    for _ in range(2):
        blocks = np.split(x.numpy(), [1, 1, 64, 100], axis)
        assert np.array_equal(np.concatenate([stream(block) for block in blocks], axis), whole)
        torch.testing.assert_close(tensors(stream.state), tensors(state), rtol=0, atol=0)
        stream.reset()
    stream.state = state
    assert np.array_equal(stream(blocks[3]), model(blocks[3], state))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@torch.no_grad()
def test_a_module_among_others(file, dtype):
    parts = {"first": nn.GRU(5, 6), "head": nn.Linear(6, 2), "last": nn.LSTM(5, 3)}
    whole, x = nn.ModuleDict({"net": nn.ModuleDict(parts)}).to(dtype), torch.randn(4, 2, 5)
    save_file(whole.state_dict(), file)
    for prefix in ("net.first", "net.first."):
        assert_close(tensors(load_recurrent(file, prefix)(x)), parts["first"].float()(x)[0])
    for prefix in (None, "net"):
        with pytest.raises(ArgumentError, match=r"one of 'net.first.', 'net.last.'"):
            load_recurrent(file, prefix)


@torch.no_grad()
def test_silero_vads_trained_cell():
    file = distribution("silero-vad").locate_file("silero_vad/data/silero_vad_16k.safetensors")
    cell, stream, state = nn.LSTMCell(128, 128), load_recurrent(file).stream(1), None
    cell.load_state_dict({name: load_file(file)["lstm_cell." + name] for name in cell.state_dict()})
    for x in torch.rand(20, 1, 128):
        state = cell(x, state)
        assert_close(tensors(stream(x.numpy())), state[0])


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"bias_hh_l1": None}, ArgumentError, "no tensor named bias_hh_l1"),
        ({"weight_hh_l1": None}, NotImplementedError, "holds bias_hh_l1"),
        ({"weight_hh_l0": None}, ArgumentError, "no tensor named weight_hh_l0"),
        ({"weight_hh_l0": torch.ones(14, 7)}, ArgumentError, r"\[14, 7\], .* no LSTM, GRU or RNN"),
        ({"weight_hh_l0": torch.ones(21, 0)}, ArgumentError, "matrix that is not empty"),
        ({"weight_ih_l1": torch.ones(21, 5)}, ArgumentError, r"ih_l1 must have shape \[21, 7\]"),
        ({"weight_ih_l0": torch.ones(21, 5).double()}, NotImplementedError, "got F64"),
    ],
)
def test_a_tensor_that_does_not_fit_is_named(file, changes, error, message):
    state = MODULES["gru"]().state_dict() | changes
    save_file({name: tensor for name, tensor in state.items() if tensor is not None}, file)
    with pytest.raises(error, match=message):
        load_recurrent(file)


def test_a_cell_with_norms_is_refused(file):
    with pytest.raises(NotImplementedError, match="norm_scale"):
        loaded(sf.LSTM(5, 7, layer_norm="each_product"), file)


@pytest.mark.parametrize("prefix", ["", "cell."])
@pytest.mark.parametrize("other", ["ln.weight", "peephole", "h0", "parametrizations.weight_hh.g"])
def test_whatever_else_a_module_holds_is_refused(file, prefix, other):
    state = nn.LSTMCell(5, 7).state_dict() | {other: torch.ones(7)}
    save_file({prefix + name: tensor for name, tensor in state.items()}, file)
    with pytest.raises(NotImplementedError, match=f"holds {prefix}{other} in the recurrent module"):
        load_recurrent(file)


@pytest.mark.parametrize("kind", [nn.RNN, nn.RNNCell, sf.RNN])
def test_an_rnns_nonlinearity_is_asked_for(file, kind):
    save_file(kind(5, 7).state_dict(), file)
    with pytest.raises(ArgumentError, match=r"load it with the nonlinearity .* 'tanh', .* 'relu'"):
        load_recurrent(file)


WITH_OPTIONS = {
    "reversed lstm": lambda: sf.LSTM(5, 7, 2, reverse=True),
    "reversed rnn": lambda: sf.RNN(5, 7, reverse=True, nonlinearity="relu"),
    "clipped": lambda: sf.LSTM(5, 7, proj_size=3, cell_clip=(-0.1, 0.05)),
    "clipped on one side": lambda: sf.LSTM(5, 7, bidirectional=True, cell_clip=(0, float("inf"))),
    "clipped nan": lambda: sf.LSTM(5, 7, cell_clip=(-0.1, 0.1), cell_clip_nan=True),
    "reset before": lambda: sf.GRU(5, 7, 2, reset_before=True),
    "reversed, reset before": lambda: sf.GRU(5, 7, reset_before=True, reverse=True),
}


@pytest.mark.parametrize("name", WITH_OPTIONS)
@torch.no_grad()
def test_our_modules_options_are_followed(file, name):
    module, x, lengths = WITH_OPTIONS[name](), torch.randn(6, 3, 5), [6, 2, 4]
    model = loaded(module, file)
    assert_close(tensors(model.run(x, lengths=lengths)), module(x, lengths=lengths))
    if module.reverse or module.bidirectional:
        with pytest.raises(ArgumentError, match="needs its whole sequence"):
            model.stream(6, 3)
    else:
        assert np.array_equal(model.stream(6, 3)(x), model(x))
    if name == "clipped nan":
        nans = np.full((1, 3, 7), np.nan)
        assert np.isfinite(model(x, (np.zeros_like(nans), nans))).all()


@torch.no_grad()
def test_our_cells_options_are_followed(file):
    x = torch.randn(2, 3, 5)
    gru, lstm = sf.GRUCell(5, 7, reset_before=True), sf.LSTMCell(5, 7, cell_clip=(-0.1, 0.1))
    save_file(nn.ModuleDict({"gru": gru, "lstm": lstm}).state_dict(), file)
    assert_close(tensors(load_recurrent(file, "gru")(x)[1]), gru(x[1], gru(x[0])))
    assert_close(tensors(load_recurrent(file, "lstm")(x)[1]), lstm(x[1], lstm(x[0]))[0])


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ([0, 1, 0, 0, 0, 0], "1 for reset_before, which this module cannot have"),
        ([0.5, 0, 0, 0, 0, 0], "0.5 for reverse"),
        ([0, 0, 1, 0, 1, -1], "clips the cell from 1 to -1"),
        ([0, 0, 1, 0, float("nan"), 1], "clips the cell from nan"),
        ([0] * 7, r"_extra_state must have shape \[6\]"),
    ],
)
def test_a_bad_record_of_options_is_named(file, record, message):
    save_file(nn.LSTM(5, 7).state_dict() | {"_extra_state": torch.tensor(record).float()}, file)
    with pytest.raises(ArgumentError, match=message):
        load_recurrent(file)


@pytest.mark.parametrize(
    ("options", "ties"),
    [
        ({"num_layers": 3}, {"_l1": "_l0", "_l2": "_l0"}),
        ({"bidirectional": True}, {"_l0_reverse": "_l0"}),
        ({}, {"bias_ih_l0": "bias_hh_l0", "weight_hh_l0": "weight_ih_l0"}),
    ],
)
@torch.no_grad()
def test_tied_tensors_have_all_their_names(file, options, ties):
    stock, x = nn.LSTM(5, 5, **options), torch.randn(4, 2, 5)
    for name in list(stock.state_dict()):
        for end in filter(name.endswith, ties):
            setattr(stock, name, getattr(stock, name.removesuffix(end) + ties[end]))
    save_model(stock, file, {"trained on": "noise"})
    assert len(load_file(file)) < len(stock.state_dict())
    assert_close(tensors(load_recurrent(file)(x)), stock(x)[0])


def test_bad_arguments_are_named(file):
    model, x = loaded(nn.LSTM(5, 7), file), np.ones((4, 2, 5))
    calls = {
        "5 features on the last": lambda: model(x[..., :4]),
        r"state must be arrays of shapes \[\(1, 2, 7\), \(1, 2, 7\)\]": lambda: model(x, x),
        "at most max_steps, 3, got 4": lambda: model.stream(3, 2)(x),
        "batch of 1, got 2": lambda: model.stream(4)(x),
        "precision must be": lambda: load_recurrent(file, precision="int3"),
        "only an RNN": lambda: load_recurrent(file, nonlinearity="relu"),
        "bidirectional": lambda: loaded(nn.GRU(5, 7, bidirectional=True), file).stream(1),
    }
    for message, call in calls.items():
        with pytest.raises(ArgumentError, match=message):
            call()


def test_the_c_example_streams_a_model_trained_in_pytorch(file):
    python("examples/train_denoiser.py", file, "--updates", "60")
    clean = 0.5 * (0.05 * torch.arange(300)[:, None]).sin()
    noisy = clean + 0.3 * torch.randn_like(clean)
    text = " ".join(map(str, noisy.flatten().tolist()))
    printed = subprocess.check_output([EXAMPLES / "stream_signal", file], input=text, text=True)
    y, stock = (
        torch.tensor([[float(line)] for line in printed.split()]),
        nn.LSTM(1, 16, proj_size=1),
    )
    stock.load_state_dict(load_file(file))
    assert_close(y, stock(noisy)[0])
    assert (y - clean).norm() < 0.7 * (noisy - clean).norm()


def test_the_c_example_of_linear_layers_around_a_gru(file):
    model = nn.ModuleDict(
        {"first": nn.Linear(32, 48), "gru": nn.GRU(48, 48, 2), "last": nn.Linear(48, 32)}
    )
    save_file(model.state_dict(), file)
    x = 3 * torch.randn(50, 32)
    gains = subprocess.check_output([EXAMPLES / "denoise", file], input=x.numpy().tobytes())
    expected = model.last(model.gru(model.first(x).tanh())[0]).sigmoid()
    assert_close(torch.frombuffer(bytearray(gains), dtype=torch.float32).view(50, 32), expected)
