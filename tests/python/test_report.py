"""What report and compare tell the user is true."""

import copy
import math
from unittest import mock

import peft
import pytest
import torch
import transformers
from models import IDS, X, bert
from support import assert_same_state, packed
from torch import nn

import seqfuse.torch as sf
from seqfuse.torch.convert import _compare


@pytest.fixture(autouse=True)
def _quickly():
    with mock.patch.object(_compare, "_SECONDS", 0.01):
        yield


def test_every_module_with_weights_has_an_entry(convert):
    model = nn.Sequential(
        nn.Conv2d(2, 3, (1, 2)), nn.Embedding(5, 4), nn.Linear(4, 5), nn.BatchNorm1d(2)
    )
    model[2].weight, model.token = model[1].weight, nn.Parameter(torch.ones(6))
    assert sf.report(model).share == 0 and sf.report(model)[3].detail == "not accelerated"
    report = sf.report(convert(model))
    assert [(e.name, e.tier, e.precision, e.weights) for e in report] == [
        ("", "stock", "float32", 6),
        ("0", "stock", "float32", 15),
        ("1", "layer", "float32", 20),
        ("2", "layer", "float32", 5),
        ("3", "stock", "float32", 4),
    ]
    assert report.share == 0.5 and str(report).endswith("50.0% of the weights.")
    assert all(entry.detail for entry in report if entry.kind != "Embedding")


def test_a_blocks_children_have_its_tier_and_share_its_row():
    report = sf.report(sf.freeze(bert()))
    tiers = {entry.name: entry.tier for entry in report}
    assert tiers["encoder.layer.1"] == tiers["encoder.layer.1.output.dense"] == "block"
    assert tiers["pooler.dense"] == "layer"
    assert sum(entry.weights for entry in report) == sum(p.numel() for p in bert().parameters())
    (row,) = (line for line in str(report).splitlines() if line.startswith("encoder"))
    assert row.split() == [
        "encoder.layer.*",
        "2",
        "65.8%",
        "BertLayer",
        "block",
        "float32",
        "packed",
    ]


def test_the_layers_of_an_unfused_block_say_so():
    adapted = peft.get_peft_model(bert(), peft.LoraConfig(target_modules=["query"], use_dora=True))
    entries = {e.name.partition("layer.0")[2]: e for e in sf.report(sf.accelerate(adapted))}
    adapter = entries[".attention.self.query.lora_A.default"]
    assert (adapter.tier, adapter.detail) == ("layer", "its block is not fused")


def test_a_large_models_table_is_short():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 9}
    model = transformers.DebertaV2ForMaskedLM(transformers.DebertaV2Config(**sizes))
    assert len(list(model.modules())) > 200
    assert len(str(sf.report(sf.freeze(model))).splitlines()) <= 8


def test_compare_gives_and_prints_the_error_and_the_times(convert, capsys):
    model = convert(bert())
    result = sf.compare(model, IDS, attention_mask=torch.ones_like(IDS))
    assert 0 < result.error < 1e-5 and result.speedup == result.stock_seconds / result.seconds
    assert capsys.readouterr().out == f"{result}\n"
    assert len(packed(model)) == (13 if convert is sf.freeze else 0)


class Careless(nn.Module):
    """It draws random numbers, writes to its input and keeps statistics."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(5), nn.Dropout())

    def forward(self, x, model=None):
        return {"y": [self.layers(x.add_(torch.rand(8)))], "name": "y", "nothing": None}


def test_compare_leaves_the_model_and_the_input_as_they_were():
    model, x = sf.accelerate(Careless()), X * torch.ones((), requires_grad=True)
    model.layers[0].eval()
    state, generator = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    assert sf.compare(model, x, model=1).error < 1e-5
    assert [m.training for m in model.modules()] == [True, True, False, True, True]
    assert torch.equal(x, X) and torch.equal(torch.get_rng_state(), generator)
    assert_same_state(model.state_dict(), state)


@pytest.mark.parametrize(
    ("ours", "theirs", "error"),
    [
        ([1.0, 3.0], [1.0, 4.0], 0.25),
        ([-math.inf, math.nan, -3e38, 3.0], [-math.inf, math.nan, -3e38, 4.0], 0.25),
        ([math.nan, 4.0], [1.0, 4.0], math.inf),
        ([1.0, 4.0], [math.inf, 4.0], math.inf),
        ([5, 1000], [5, 1001], math.inf),
        ([1.0], [1.0, 1.0], math.inf),
    ],
)
def test_compare_hides_no_difference(ours, theirs, error):
    class Telling(nn.Sequential):
        def forward(self):
            return torch.tensor(ours if "forward" in vars(self[0]) else theirs)

    assert sf.compare(sf.accelerate(Telling(nn.Linear(4, 4)))).error == error


def test_compare_takes_a_list_of_numbers_as_one_output():
    class Telling(nn.Sequential):
        def forward(self):
            return [[1.0 if "forward" in vars(self[0]) else 0.0, 4.0]]

    assert sf.compare(sf.accelerate(Telling(nn.Linear(4, 4)))).error == 0.25


def test_compare_refuses_a_stock_model():
    with pytest.raises(ValueError, match="not converted"):
        sf.compare(nn.Linear(8, 8), X)
