"""The native reader of the families' facts against transformers: decoders, windows and angles."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from saved_encoders import check
from tiny_families import HOLES, LEFT, RIGHT, inputs_for, tiny

from seqfuse import ArgumentError, load_encoder

LOCAL, GLOBAL = "sliding_attention", "full_attention"
WINDOWS = {"use_sliding_window": True, "sliding_window": 3}
LONG = torch.ones(1, 70, dtype=torch.bool)


def rewrite_config(folder, drop=(), **changes):
    path = folder / "config.json"
    fields = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in fields.items() if key not in drop}))


def saved_decoder(folder, name, **settings):
    model = tiny(name, head=transformers.AutoModelForCausalLM, **settings)
    model.save_pretrained(folder)
    return model.base_model


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("llama", {}),
        ("llama", {"attention_bias": True, "mlp_bias": True, "rms_norm_eps": 0.1}),
        ("mistral", {}),
        ("mistral", {"sliding_window": 3}),
        ("qwen2", WINDOWS | {"max_window_layers": 1}),
        ("qwen3", WINDOWS | {"layer_types": [LOCAL, GLOBAL, LOCAL], "attention_bias": True}),
        ("gpt2", {}),
        ("gpt2", {"scale_attn_weights": False, "n_inner": 20}),
    ],
)
def test_a_decoders_hidden_states(tmp_path, name, settings):
    stock = saved_decoder(tmp_path, name, **settings)
    for mask in (RIGHT, LEFT, HOLES):
        check(tmp_path, stock, inputs_for(stock, mask))


@pytest.mark.parametrize("uses_windows", [False, True])
def test_windows_as_transformers_4_saved_them(tmp_path, uses_windows):
    settings = WINDOWS | {"use_sliding_window": uses_windows, "max_window_layers": 2}
    stock = saved_decoder(tmp_path, "qwen2", **settings)
    rewrite_config(tmp_path, ["layer_types"], **settings)
    check(tmp_path, stock)


def test_windows_in_any_layers_of_an_encoder(tmp_path):
    stock = tiny("modernbert", layer_types=[LOCAL, LOCAL, GLOBAL])
    stock.save_pretrained(tmp_path)
    check(tmp_path, stock)


ORIGINAL = {"original_max_position_embeddings": 16}
SCALINGS = [
    {"rope_type": "default", "partial_rotary_factor": 0.5},  # Llama's code ignores it.
    {"rope_type": "linear", "factor": 3.0},
    {"rope_type": "dynamic", "factor": 4.0},
    {"rope_type": "proportional", "factor": 2.0, "partial_rotary_factor": 0.5},
    {"rope_type": "yarn", "factor": 4.0} | ORIGINAL,
    {"rope_type": "yarn", "factor": 4.0, "mscale": 2.0, "mscale_all_dim": 0.5, "truncate": False},
    {"rope_type": "yarn", "factor": 4.0, "attention_factor": 1.5, "beta_fast": 2.0} | ORIGINAL,
    {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    | ORIGINAL,
    {"rope_type": "longrope", "short_factor": [1, 1.5, 2, 3], "long_factor": [2, 3, 5, 9]}
    | ORIGINAL,
]


@pytest.mark.parametrize("scaling", SCALINGS, ids=lambda scaling: scaling["rope_type"])
def test_each_rotary_scaling_in_both_formats(tmp_path, scaling):
    positions = 20 if scaling["rope_type"] == "dynamic" else 72
    settings = {"head_dim": 8, "max_position_embeddings": positions}
    stock = saved_decoder(
        tmp_path, "llama", rope_parameters=scaling | {"rope_theta": 50.0}, **settings
    )
    old = {"type" if key == "rope_type" else key: value for key, value in scaling.items()}
    for _ in range(2):
        for mask in (RIGHT, LONG):
            check(tmp_path, stock, inputs_for(stock, mask))
        rewrite_config(tmp_path, ["rope_parameters"], rope_scaling=old, rope_theta=50.0)


def test_an_old_scaling_holds_for_both_of_an_encoders_bases(tmp_path):
    tiny("modernbert").save_pretrained(tmp_path)
    scaling = {"rope_type": "linear", "factor": 3.0}
    rewrite_config(tmp_path, ["rope_parameters"], rope_scaling=scaling, local_rope_theta=7.0)
    check(tmp_path, transformers.AutoModel.from_pretrained(tmp_path))


def test_the_masks_that_old_gpt2_checkpoints_hold(tmp_path):
    stock = tiny("gpt2")
    stock.save_pretrained(tmp_path)
    path = tmp_path / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    save_file(tensors | {"h.0.attn.bias": torch.ones(1, 1, 4, 4)}, path)
    check(tmp_path, stock)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"rope_parameters": {"rope_type": "axial"}}, NotImplementedError, "rope_type is axial"),
        ({"rope_scaling": {"type": "linear"}}, ArgumentError, "rope_scaling.factor is missing"),
        (
            {"rope_scaling": {"type": "longrope", "short_factor": [1]}},
            ArgumentError,
            "short_factor must have 3 entries, got 1",
        ),
        ({"layer_types": [LOCAL] * 3}, ArgumentError, "gives no window"),
        ({"layer_types": ["linear_attention"] * 3}, NotImplementedError, "is linear_attention"),
        ({"is_causal": False}, NotImplementedError, "is_causal is false"),
        ({"num_key_value_heads": 3}, ArgumentError, "n_key_heads must divide"),
        ({"num_key_value_heads": None}, ArgumentError, r"k_proj.weight must have shape \[24, 16\]"),
    ],
)
def test_a_decoders_config_that_does_not_fit_is_named(tmp_path, changes, error, message):
    saved_decoder(tmp_path, "qwen2")
    rewrite_config(tmp_path, **changes)
    with pytest.raises(error, match=message):
        load_encoder(tmp_path)
