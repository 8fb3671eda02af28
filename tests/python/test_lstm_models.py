"""LSTMs from elsewhere: MXNet's recorded outputs, trained weights, and whole models."""

import json
from importlib.metadata import distribution
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from studies.lstm_models import Crnn, DualPathSeparator
from support import accelerated, assert_close, assert_same
from torch import nn

import seqfuse.torch as sf


def test_the_flat_vector_means_what_it_does_in_mxnet():
    recording = json.loads(Path(__file__).with_name("data").joinpath("mxnet_lstm.json").read_text())
    t = {name: torch.tensor(values) for name, values in recording.items() if name != "mxnet"}
    weights = sf.functional.split_flat_lstm_weights(t["flat"].requires_grad_(), 2, 3, 2, True)
    y, state = sf.functional.lstm(t["x"], (t["hx"], t["cx"]), bidirectional=True, **weights)
    actual = y, *state, torch.autograd.grad(y.sum(), t["flat"])
    assert_close(actual, [t[name] for name in ("y", "hy", "cy", "grad_flat")])


@torch.no_grad()
def test_silero_vads_trained_cell_fed_step_by_step():
    weights = load_file(
        distribution("silero-vad").locate_file("silero_vad/data/silero_vad_16k.safetensors")
    )
    stock = nn.LSTMCell(128, 128)
    stock.load_state_dict({name: weights[f"lstm_cell.{name}"] for name in stock.state_dict()})
    ours, state, expected = sf.freeze(accelerated(stock)), None, None
    stock.double()
    for features in torch.randn(500, 1, 128).relu():
        state, expected = ours(features, state), stock(features.double(), expected)
        assert_close(state, expected)


@pytest.mark.parametrize(
    ("model", "shape"), [(Crnn, (2, 1, 32, 64)), (DualPathSeparator, (1, 1, 1208))]
)
def test_a_whole_model(model, shape):
    stock = model()
    assert_same(accelerated(stock), stock, torch.randn(shape, requires_grad=True))
