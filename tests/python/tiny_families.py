"""A tiny random model of each family whose layers we fuse, and inputs for it."""

import torch
import transformers
from support import randomized
from transformers import AutoConfig, AutoModel

from seqfuse.torch.convert.hugging_face._families import FAMILIES

LAYERS = 3
SIZES = {"hidden_size": 16, "num_hidden_layers": LAYERS, "num_attention_heads": 2}
WIDE = SIZES | {"intermediate_size": 24}
TOKENS = {"vocab_size": 30, "pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2}
TEXT, IMAGE = WIDE | TOKENS, {"image_size": 8, "patch_size": 4}
LLAMA = TEXT | {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 6}
GEMMA = LLAMA | {"sliding_window": 12, "sliding_window_pattern": 2, "query_pre_attn_scalar": 3}
DEBERTA = TEXT | {
    "relative_attention": True,
    "position_biased_input": False,
    "pos_att_type": ["p2c", "c2p"],
    "position_buckets": 6,
    "max_relative_positions": 8,
    "norm_rel_ebd": "layer_norm",
    "share_att_key": True,
}
PAIR = TOKENS | {"d_model": 16, "decoder_start_token_id": 0}
T5 = PAIR | {"num_layers": LAYERS, "num_heads": 2, "d_kv": 6, "d_ff": 24}
BART = PAIR | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in (("layers", LAYERS), ("attention_heads", 2), ("ffn_dim", 24))
}

# By model type. What follows a space tells variants apart.
MODELS = {
    **dict.fromkeys(["bert", "roberta", "xlm-roberta", "camembert", "mpnet"], TEXT),
    **dict.fromkeys(["nomic_bert", "gte"], TEXT | {"type_vocab_size": 2}),
    "deberta-v2": DEBERTA,
    "electra": TEXT | {"embedding_size": 16},
    "distilbert": SIZES | TOKENS | {"hidden_dim": 24},
    "modernbert": TEXT
    | {"local_attention": 4, "global_attn_every_n_layers": 2, "cls_token_id": 0, "sep_token_id": 2},
    "modernbert with biases": TEXT
    | {
        "attention_bias": True,
        "mlp_bias": True,
        "norm_bias": True,
        "cls_token_id": 0,
        "sep_token_id": 2,
    },
    **dict.fromkeys(["vit", "deit", "clip_vision_model", "siglip_vision_model"], WIDE | IMAGE),
    "dinov2": SIZES | IMAGE,
    "dinov2 gated": SIZES | IMAGE | {"use_swiglu_ffn": True, "drop_path_rate": 0.2},
    "clip_text_model": TEXT,
    **dict.fromkeys(["llama", "qwen2", "qwen3"], LLAMA),
    "mistral": LLAMA | {"sliding_window": None},
    "gemma3_text": GEMMA,
    "gemma3_text bidirectional": GEMMA
    | {"use_bidirectional_attention": True, "sliding_window": 5, "use_cache": False},
    "phi3": LLAMA | {"head_dim": 4, "partial_rotary_factor": 0.5},
    "gpt2": SIZES | TOKENS | {"scale_attn_by_inverse_layer_idx": True},
    "whisper": BART | {"num_mel_bins": 4, "max_source_positions": 5, "begin_suppress_tokens": None},
    "bart": BART,
    "marian": BART | {"decoder_vocab_size": 30},
    "t5": T5,
    "mt5": T5,  # It is gated.
}
GENERATORS = {
    **dict.fromkeys(
        ["llama", "mistral", "qwen2", "qwen3", "gemma3_text", "phi3", "gpt2"],
        transformers.AutoModelForCausalLM,
    ),
    **dict.fromkeys(["bart", "marian", "t5", "mt5"], transformers.AutoModelForSeq2SeqLM),
    "whisper": transformers.AutoModelForSpeechSeq2Seq,
}
TEXT_ENCODERS = [
    name if name in MODELS else name.replace("_", "-")
    for name, f in FAMILIES.items()
    if f.text_encoder
]
ONE_OPERATOR = [name for name in TEXT_ENCODERS if name != "deberta-v2"]  # When they are frozen.
RIGHT = torch.arange(9) < torch.tensor([[9], [3], [6]])
LEFT, HOLES = RIGHT.flip(1), RIGHT & (torch.arange(9) != 1)
TEXTS = [
    "A short one.",
    "It was a dull, overlong film, and I left well before the end.",
    "What a delight it was!",
]


def tiny(name, implementation="sdpa", head=AutoModel, **settings):
    config = AutoConfig.for_model(name.split()[0], **MODELS[name] | settings)
    implementation = "eager" if name in ("mpnet", "deberta-v2") else implementation
    return randomized(head.from_config(config, attn_implementation=implementation)).eval()


def inputs_for(model, mask=RIGHT):
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(3, 30, mask.shape, generator=generator)
    inputs = {
        "input_ids": {"input_ids": ids.masked_fill(~mask, 1), "attention_mask": mask.long()},
        "pixel_values": {"pixel_values": torch.randn(3, 3, 8, 8, generator=generator)},
        "input_features": {"input_features": torch.randn(3, 4, 10, generator=generator)},
    }[model.main_input_name]
    return inputs | ({"decoder_input_ids": ids[:, :4]} if model.config.is_encoder_decoder else {})
