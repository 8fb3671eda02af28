"""What users stored with seqfuse 0.1.0 opens whole. data/format1/record.py wrote the files."""

import copy
import subprocess
import sys

import pytest
import torch
from data.format1.record import ACCELERATED, HERE, IDS, MODULES, TRANSFORMERS, run, run_transformer
from support import assert_close, assert_same_state, our_calls, packed

import seqfuse.torch as sf


@pytest.mark.parametrize("name", MODULES)
def test_a_state_dict(name):
    stored, model = torch.load(HERE / f"{name}.state.pt"), MODULES[name]().eval()
    model.load_state_dict(stored["state"])
    assert_close(run(model), stored["y"])


@pytest.mark.parametrize("name", MODULES)
@pytest.mark.parametrize("kind", ["pickle", "frozen"])
def test_a_pickled_module(name, kind):
    stored = torch.load(HERE / f"{name}.state.pt")
    model = torch.load(HERE / f"{name}.{kind}.pt", weights_only=False)
    for _ in range(5):
        assert_close(run(model), stored["y"])
    assert bool(packed(model)) == (kind == "frozen")
    assert_same_state(sf.restore(model).state_dict(), stored["state"])
    assert_close(run(model), stored["y"])


@pytest.mark.parametrize("name", MODULES)
@pytest.mark.parametrize("kind", ["pt2", "frozen.pt2"])
def test_an_exported_program(name, kind):
    program = torch.export.load(HERE / f"{name}.{kind}")
    assert_close(run(program.module()), torch.load(HERE / f"{name}.state.pt")["y"])


@pytest.mark.parametrize("name", TRANSFORMERS)
def test_a_pickled_transformer(name):
    stored = torch.load(HERE / f"{name}.pt", weights_only=False)
    model, (family, implementation) = stored["model"], name.split("-")
    with our_calls() as calls:
        assert_close(model(IDS, attention_mask=IDS > 0)[0], stored["y"])
    assert ("feed_forward" in calls) == (family == "bert")
    assert model.config._attn_implementation == implementation
    assert_same_state(sf.restore(model).state_dict(), stored["state"])
    assert not any(type(m).__module__.startswith("seqfuse") for m in model.modules())


@pytest.mark.parametrize("name", ACCELERATED)
def test_a_transformer_that_was_pickled_after_accelerate_still_trains(name):
    stored = torch.load(HERE / f"{name}.accelerated.pt", weights_only=False)
    model = stored["model"]
    stock = sf.restore(copy.deepcopy(model))
    assert_same_state(stock.state_dict(), stored["state"])
    configs = [module.config for module in stock.modules() if hasattr(module, "config")]
    assert {config._attn_implementation for config in configs} == {name.split("-")[1]}

    with our_calls() as calls:
        assert_close(run_transformer(model), stored["y"])
    assert calls and not packed(model)
    slopes = torch.randn_like(stored["y"]) * (IDS > 0)[..., None]
    for each in (model, stock):
        run_transformer(each).backward(slopes)
    assert_close(*([weight.grad for weight in each.parameters()] for each in (model, stock)))
    model.train()


@pytest.mark.parametrize("file", ["gpt2-eager.pt", "distilbert-sdpa.accelerated.pt"])
def test_a_pickled_transformer_in_a_process_that_has_imported_only_torch(file):
    worker = """
import sys, torch
stored, ids = torch.load(sys.argv[1], weights_only=False), torch.tensor(eval(sys.argv[2]))
torch.testing.assert_close(stored["model"](ids, attention_mask=ids > 0)[0], stored["y"])
"""
    command = [sys.executable, "-c", worker, HERE / file, str(IDS.tolist())]
    subprocess.run(command, check=True)
