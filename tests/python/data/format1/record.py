"""Writes the files beside this one. Run with seqfuse at commit be13f1e, which wrote format 1."""

from pathlib import Path

import torch
import transformers
from torch import nn

import seqfuse.torch as sf

HERE = Path(__file__).parent
X = torch.randn(5, 3, 8, generator=torch.Generator().manual_seed(0))
IDS = torch.tensor([[5, 9, 2, 11, 7], [8, 3, 4, 0, 0]])
MODULES = {
    "lstm": lambda: sf.LSTM(8, 6, 2, bidirectional=True, layer_norm="each_product"),
    "feed_forward": lambda: sf.FusedFeedForward(8, 12, activation="gelu"),
    "layer": lambda: sf.accelerate(
        nn.Sequential(nn.TransformerEncoderLayer(8, 2, 12), nn.LayerNorm(8), nn.LSTM(8, 4))
    ),
}
TRANSFORMERS = ("bert-sdpa", "gpt2-sdpa", "gpt2-eager")
ACCELERATED = ("bert-eager", "distilbert-sdpa", "llama-eager", "t5-sdpa")
OWN_SIZES = {"distilbert": {"hidden_dim": 8}, "t5": {"d_ff": 8, "d_kv": 4, "num_decoder_layers": 1}}


def run(model):
    y = model(X)
    return (y if isinstance(y, torch.Tensor) else y[0]).detach()


def export(model, name):
    program = torch.export.export(model, (X,))
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # It holds paths.
    torch.export.save(program, HERE / name)


def record_module(name):
    model = MODULES[name]().eval()
    torch.save({"state": model.state_dict(), "y": run(model)}, HERE / f"{name}.state.pt")
    torch.save(model, HERE / f"{name}.pickle.pt")
    export(model, f"{name}.pt2")
    torch.save(sf.freeze(model), HERE / f"{name}.frozen.pt")
    export(model, f"{name}.frozen.pt2")


def run_transformer(model):
    decoder = {"decoder_input_ids": IDS} if model.config.is_encoder_decoder else {}
    return model(IDS, attention_mask=IDS > 0, **decoder)[0]


def record_transformer(name, convert, suffix):
    family, implementation = name.split("-")
    sizes = {"vocab_size": 12, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes |= {"intermediate_size": 8, "max_position_embeddings": 8, "initializer_range": 0.3}
    sizes |= OWN_SIZES.get(family, {})
    config = transformers.AutoConfig.for_model(family, **sizes)
    model = transformers.AutoModel.from_config(config, attn_implementation=implementation)
    state = {key: tensor.clone() for key, tensor in model.state_dict().items()}
    y = run_transformer(convert(model.eval(), skip_padding=True)).detach()
    torch.save({"model": model, "state": state, "y": y}, HERE / f"{name}.{suffix}")


if __name__ == "__main__":
    torch.manual_seed(0)
    for name in MODULES:
        record_module(name)
    for name in TRANSFORMERS:
        record_transformer(name, sf.freeze, "pt")
    for name in ACCELERATED:
        record_transformer(name, sf.accelerate, "accelerated.pt")
