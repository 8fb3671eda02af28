"""A recurrent module's state_dict records the options that no weight shows."""

import pytest
import torch
import transformers
from safetensors.torch import load, save
from torch import nn
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict

import seqfuse.torch as sf
from seqfuse import ArgumentError

CLIP = {"cell_clip": (-0.1, 0.3)}
RECORDED = pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("LSTM", {"reverse": True}),
        ("RNN", {"reverse": True}),
        ("GRU", {"reset_before": True}),
        ("GRUCell", {"reset_before": True}),
        ("LSTM", CLIP),
        ("LSTMCell", CLIP | {"cell_clip_nan": True}),
    ],
)


@pytest.mark.parametrize("kind", ["LSTM", "GRU", "RNN", "LSTMCell", "GRUCell", "RNNCell"])
def test_other_options_leave_the_state_dict_stocks(kind):
    stock = getattr(nn, kind)(3, 4)
    options = {} if "Cell" in kind else {"low_memory": True, "recurrent_dropout": 0.5}
    keys = list(stock.state_dict())
    assert list(getattr(sf, kind)(3, 4, **options).state_dict()) == keys
    assert list(sf.freeze(stock).state_dict()) == keys


@RECORDED
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_the_record_outlasts_safetensors_and_casts(kind, options, dtype):
    same, plain = (nn.Sequential(getattr(sf, kind)(3, 4, **each)) for each in (options, {}))
    cast_entries = {name: tensor.to(dtype) for name, tensor in same.state_dict().items()}
    for state in (cast_entries, same.to(dtype).state_dict()):
        state = load(save(state))
        same.load_state_dict(state)
        for strict in (True, False):
            message = f"saved with {next(iter(options))}=.* has the default options"
            with pytest.raises(ArgumentError, match=message):
                plain.load_state_dict(state, strict)
        with pytest.raises(RuntimeError, match=r"Unexpected key.*0\._extra_state"):
            nn.Sequential(getattr(nn, kind)(3, 4)).load_state_dict(state)


@RECORDED
def test_weights_with_no_record_suit_any_options(kind, options):
    module, state = getattr(sf, kind)(3, 4, **options), getattr(nn, kind)(3, 4).state_dict()
    module.load_state_dict(state)
    assert "_extra_state" not in state
    torch.testing.assert_close(dict(module.named_parameters()), dict(state), rtol=0, atol=0)


def test_the_record_follows_the_attributes():
    module = sf.LSTM(3, 4)
    module.cell_clip = (-1, 1)
    state = module.state_dict()
    module.cell_clip = (-1, 1.001)
    with pytest.raises(ArgumentError, match=r"cell_clip=\(-1, 1\), .* cell_clip=\(-1, 1.001\)"):
        module.load_state_dict(state)
    module.cell_clip = None
    assert "_extra_state" not in module.state_dict()


def test_a_subclass_keeps_its_own_extra_state():
    class Counting(sf.GRU):
        def get_extra_state(self):
            return self.count

        def set_extra_state(self, state):
            self.count = state

    first, second = Counting(3, 4), Counting(3, 4)
    first.count = 7
    second.load_state_dict(first.state_dict())
    assert second.count == 7


class Tagger(transformers.PreTrainedModel):
    config_class = transformers.BertConfig

    def __init__(self, config):
        super().__init__(config)
        self.clipped, self.plain = sf.LSTM(3, 4, **CLIP), sf.GRU(4, 4)
        self.post_init()

    def forward(self, x):
        return self.plain(self.clipped(x)[0])[0]


def test_tools_that_look_up_each_key_take_the_record(tmp_path):
    model, x = Tagger(transformers.BertConfig()), torch.randn(5, 2, 3)
    y = model(x)
    assert torch.equal(torch.func.functional_call(model, model.state_dict(), x), y)
    model.save_pretrained(tmp_path)
    assert torch.equal(Tagger.from_pretrained(tmp_path)(x), y)
    other = Tagger(model.config)
    set_model_state_dict(other, get_model_state_dict(model))
    assert torch.equal(other(x), y)
