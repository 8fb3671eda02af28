"""Writes the files beside this one. Run with seqfuse at commit 37a5710, which wrote format 2.

They were written with PyTorch 2.16 and transformers 5.27.
"""

import copy
from pathlib import Path

import torch
import transformers as hf
from torch import nn

import seqfuse.torch as sf

HERE = Path(__file__).parent
X = torch.randn(5, 3, 8, generator=torch.Generator().manual_seed(0))
IDS = torch.tensor([[5, 9, 2, 11, 7], [8, 3, 4, 6, 1]])
SIZES = {"vocab_size": 12, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
SIZES |= {"intermediate_size": 8, "max_position_embeddings": 8, "initializer_range": 0.3}
MODELS = {
    "gru": lambda: sf.GRU(8, 6, 2, reset_before=True),
    "lstm": lambda: sf.LSTM(8, 6, reverse=True, cell_clip=(-0.2, 0.2)),
    "rnn": lambda: sf.RNN(8, 6, nonlinearity="relu"),
    "decoder_layer": lambda: sf.TransformerDecoderLayer(8, 2, 12),
    "layers": lambda: nn.Sequential(
        nn.Linear(8, 8), nn.TransformerEncoderLayer(8, 2, 12), nn.GRU(8, 4)
    ),
    "bert": lambda: hf.BertForSequenceClassification(hf.BertConfig(**SIZES)),
    "llama": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**SIZES, use_cache=False)),
}
INPUTS = dict.fromkeys(MODELS, (X,)) | {"decoder_layer": (X, X), "bert": (IDS,), "llama": (IDS,)}
EXPORTED = ("gru", "lstm", "rnn", "decoder_layer", "layers")
FORMS = {
    "accelerated": sf.accelerate,
    "frozen": sf.freeze,
    "int8": lambda model: sf.freeze(model, precision="int8"),
}


def run(model, name):
    y = model(*INPUTS[name])
    return (y if isinstance(y, torch.Tensor) else y[0]).detach()


def record(name):
    model = MODELS[name]().eval()
    torch.save({"state": model.state_dict(), "y": run(model, name)}, HERE / f"{name}.state.pt")
    pickles = {form: convert(copy.deepcopy(model)) for form, convert in FORMS.items()}
    torch.save(pickles, HERE / f"{name}.pickles.pt")
    if name in EXPORTED:
        program = torch.export.export(sf.freeze(model), INPUTS[name])
        for node in program.graph.nodes:
            node.meta.pop("stack_trace", None)  # It holds paths.
        torch.export.save(program, HERE / f"{name}.pt2")


if __name__ == "__main__":
    torch.manual_seed(0)
    for name in MODELS:
        record(name)
