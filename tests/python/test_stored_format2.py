"""What users stored with seqfuse 0.2.0 opens whole. data/format2/record.py wrote the files."""

import copy
import subprocess
import sys

import pytest
import torch
from data.format2.record import EXPORTED, FORMS, HERE, IDS, MODELS, run
from support import assert_close, assert_same_state

import seqfuse.torch as sf


def stored(name):
    return torch.load(HERE / f"{name}.state.pt")


def with_stored_weights(name):
    model = MODELS[name]().eval()
    model.load_state_dict(stored(name)["state"])
    return model


def precisions(model):
    return {name: getattr(weight, "precision", None) for name, weight in model.named_parameters()}


@pytest.mark.parametrize("name", MODELS)
def test_a_state_dict(name):
    assert_close(run(with_stored_weights(name), name), stored(name)["y"])


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("form", FORMS)
def test_a_pickled_model(name, form):
    model = torch.load(HERE / f"{name}.pickles.pt", weights_only=False)[form]
    converted_now, expected = FORMS[form](with_stored_weights(name)), stored(name)
    for opened in (model, model, copy.deepcopy(model)):
        y = run(opened, name)
        if form == "int8":
            torch.testing.assert_close(y, expected["y"], atol=0.1, rtol=0.1)
        else:
            assert_close(y, expected["y"])
    assert precisions(model) == precisions(converted_now)
    assert any(entry.fused for entry in sf.report(model))
    state = sf.restore(model).state_dict()
    assert_same_state({key: state[key] for key in expected["state"]}, expected["state"])
    assert_close(run(model, name), expected["y"])


@pytest.mark.parametrize("name", EXPORTED)
def test_an_exported_program(name):
    program = torch.export.load(HERE / f"{name}.pt2")
    assert_close(run(program.module(), name), stored(name)["y"])


def test_a_pickled_transformer_in_a_process_that_has_imported_only_torch():
    worker = f"""
import sys, torch
for model in torch.load(sys.argv[1], weights_only=False).values():
    y = model(torch.tensor({IDS.tolist()}))[0]
    torch.testing.assert_close(y, torch.load(sys.argv[2])["y"], atol=0.1, rtol=0.1)
"""
    files = [HERE / "llama.pickles.pt", HERE / "llama.state.pt"]
    subprocess.run([sys.executable, "-c", worker, *files], check=True)
