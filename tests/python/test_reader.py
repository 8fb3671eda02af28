"""The native reader of the families' facts against transformers: decoders, windows and angles."""

import copy
import json
import re
from unittest import mock

import pytest
import torch
import transformers
from repository import ROOT
from safetensors.torch import load_file, save_file
from saved_encoders import check
from support import assert_close, our_calls, randomized
from tiny_families import HOLES, LAYERS, LEFT, RIGHT, TEXT, inputs_for, tiny

import seqfuse.torch as sf
from seqfuse import ArgumentError, _native, load_encoder
from seqfuse.torch.convert.hugging_face import _families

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


def with_the_manuals_family():
    """The text of the facts and of the quirks, each with the entries that docs/families.md adds."""
    added = re.findall(r"```json\n(.*?)```", (ROOT / "docs/families.md").read_text(), re.S)
    files = "src/models/families.json", "python/seqfuse/torch/convert/hugging_face/quirks.json"
    for file, text in zip(files, added, strict=True):
        data = json.loads((ROOT / file).read_text())
        for section, entries in json.loads(text).items():
            assert data[section].keys().isdisjoint(entries)
            data[section] |= entries
        yield json.dumps(data)


def starcoder2():
    settings = TEXT | {"num_key_value_heads": 1, "sliding_window": 4}
    return randomized(transformers.Starcoder2ForCausalLM(transformers.Starcoder2Config(**settings)))


@torch.no_grad()
def test_a_new_decoder_needs_only_its_facts_to_give_logits():
    stock, (facts, _) = starcoder2().eval(), with_the_manuals_family()
    weights, config = stock.model.state_dict(), stock.config.to_json_string()
    with pytest.raises(NotImplementedError, match="starcoder2"):
        _native.Transformer(config, "{}", list(weights))
    model = _native.Transformer(config, "{}", list(weights), gives_logits=True, facts=facts)
    ids, logits = torch.randint(30, (2, 9)), torch.empty(2, 9, 30)
    model.run(weights, ids, None, None, logits, {}, False, False, 0)
    assert_close(logits, stock(ids).logits)


def test_a_new_decoder_needs_only_its_quirks_as_well_to_be_fused():
    stock, (facts, quirks) = starcoder2().eval(), with_the_manuals_family()
    family = _families.families_in(_native.read_families(quirks, facts))["starcoder2"]
    with mock.patch.dict(_families.BY_MODULE, {family.module: family}):
        ours, inputs = sf.accelerate(copy.deepcopy(stock)), inputs_for(stock)
        with our_calls() as calls:
            assert_close(ours(**inputs).logits, stock(**inputs).logits)
    assert calls.count("multi_head_attention") == calls.count("feed_forward") == LAYERS
