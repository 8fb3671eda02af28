"""Tiny encoders in folders, and comparing what load_encoder makes of those with transformers."""

import torch
import transformers
from support import assert_close
from tiny_families import MODELS, TEXT_ENCODERS, inputs_for, tiny

from seqfuse import load_encoder

VARIANTS = {name: {} for name in MODELS if name.split()[0] in TEXT_ENCODERS} | {
    "electra narrow": {"embedding_size": 6},
    "bert relu": {"hidden_act": "relu", "layer_norm_eps": 0.1},
    "bert tanh": {"hidden_act": "gelu_new"},
    "roberta padding": {"pad_token_id": 4},
    "mpnet padding": {"pad_token_id": 4},  # Its code ignores that.
}


def saved(folder, name="bert", head=transformers.AutoModel, **keywords):
    model = tiny(name if name in MODELS else name.split()[0], head=head, **VARIANTS[name])
    model.save_pretrained(folder, **keywords)
    return model.base_model


def arrays(inputs):
    return {name: tensor.numpy() for name, tensor in inputs.items()}


@torch.no_grad()
def states_of(stock, inputs):
    return stock(**inputs)[0] * inputs["attention_mask"][..., None]


def check(folder, stock, inputs=None):
    inputs = inputs or inputs_for(stock)
    assert_close(torch.from_numpy(load_encoder(folder)(**arrays(inputs))), states_of(stock, inputs))
