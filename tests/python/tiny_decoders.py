"""Tiny random language models in folders, and the tokens that transformers gets from them."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

WORDS = 270
PROMPTS = [[(7 * i * i + 3) % WORDS for i in range(length)] for length in (1, 7, 13, 30)]
SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": WORDS}
SIZES |= {"max_position_embeddings": 64, "bos_token_id": None, "eos_token_id": None}
GROUPED = {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 8, "pad_token_id": None}


def saved_decoder(folder, family="llama", **settings):
    """Its weights are large, so that each token depends on all those before it."""
    config = AutoConfig.for_model(
        family, **SIZES | ({} if family == "gpt2" else GROUPED) | settings
    )
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.25 * torch.randn_like(parameter))
    model.save_pretrained(folder)
    return model


def stock_tokens(model, prompt, **options):
    ids = torch.tensor([prompt])
    new = model.generate(ids, attention_mask=torch.ones_like(ids), pad_token_id=0, **options)
    return new[0, len(prompt) :].tolist()
