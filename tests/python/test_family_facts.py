"""What is particular to Gemma 3, Phi-3, NomicBERT, GTE and DeBERTa, in the loader."""

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from saved_encoders import arrays, check
from support import randomized
from test_reader import GLOBAL, LOCAL, LONG, rewrite_config
from tiny_families import GEMMA, HOLES, IMAGE, LEFT, RIGHT, WIDE, inputs_for, tiny

from seqfuse import ArgumentError, load_encoder

LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.5], "long_factor": [4.0]}


def saved(folder, name, head=transformers.AutoModel, **settings):
    model = tiny(name, head=head, **settings)
    model.save_pretrained(folder)
    return model.base_model


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("gemma3_text", {}),
        ("gemma3_text", {"layer_types": [GLOBAL, LOCAL, LOCAL], "attention_bias": True}),
        ("gemma3_text", {"use_bidirectional_attention": True, "sliding_window": 7}),
        ("phi3", {"sliding_window": 5}),
        ("phi3", {"partial_rotary_factor": 1.0}),
        (
            "phi3",
            {"original_max_position_embeddings": 16}
            | {"rope_parameters": LONG_ROPE | {"partial_rotary_factor": 0.5}},
        ),
        ("gte", {"type_vocab_size": 0}),
        ("deberta-v2", {"position_buckets": 7, "max_relative_positions": -1}),
        ("deberta-v2", {"position_buckets": -1, "max_relative_positions": 5}),
        ("deberta-v2", {"share_att_key": False, "norm_rel_ebd": "none", "type_vocab_size": 2}),
        ("deberta-v2", {"pos_att_type": ["c2p"], "position_biased_input": True}),
    ],
)
def test_hidden_states(tmp_path, name, settings):
    stock = saved(tmp_path, name, **settings)
    for mask in (RIGHT, LEFT, HOLES, LONG):
        check(tmp_path, stock, inputs_for(stock, mask))


def test_debertas_own_buckets_at_every_distance(tmp_path):
    stock = saved(tmp_path, "deberta-v2", position_buckets=256, max_relative_positions=-1)
    rewrite_config(tmp_path, pos_att_type="p2c|c2p")
    check(tmp_path, stock, inputs_for(stock, torch.arange(512) < torch.tensor([[512], [300]])))


@pytest.mark.parametrize("precision", [None, "int8"])
def test_a_long_sample_of_debertas_has_its_bits_in_any_batch(tmp_path, precision):
    stock = saved(tmp_path, "deberta-v2", hidden_size=64)
    inputs = inputs_for(stock, torch.arange(500) >= torch.tensor([[0], [163]]))
    model = load_encoder(tmp_path, precision=precision)
    alone = model(inputs["input_ids"][1:, 163:].numpy(), threads=1)
    assert (model(**arrays(inputs), threads=3)[1:, 163:] == alone).all()


def test_gemma_as_transformers_4_saved_it(tmp_path):
    saved(tmp_path, "gemma3_text", transformers.AutoModelForCausalLM)
    old = {"rope_theta": 90.0, "rope_local_base_freq": 7.0, "sliding_window_pattern": 3}
    old["rope_scaling"] = {"rope_type": "linear", "factor": 8.0}
    rewrite_config(tmp_path, ["rope_parameters", "layer_types"], **old)
    stock = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).base_model
    check(tmp_path, stock, inputs_for(stock, LONG))


def test_the_text_model_of_a_gemma_that_sees(tmp_path):
    vision = WIDE | IMAGE
    config = transformers.Gemma3Config(
        text_config=GEMMA, vision_config=vision, mm_tokens_per_image=4
    )
    model = randomized(transformers.Gemma3ForConditionalGeneration(config)).eval()
    model.save_pretrained(tmp_path)
    check(tmp_path, model.model.language_model)


@pytest.mark.parametrize(("name", "stacked"), [("nomic_bert", "Wqkv"), ("gte", "up_gate_proj")])
def test_weights_under_either_of_their_names(tmp_path, name, stacked):
    stock = saved(tmp_path, name, transformers.AutoModelForSequenceClassification)
    path = tmp_path / "model.safetensors"
    stored = {key: tensor.clone() for key, tensor in load_file(path).items()}
    check(tmp_path, stock)
    save_file(stock.state_dict(), path)
    check(tmp_path, stock)

    key = next(key for key in stored if stacked in key)
    save_file(stored | {key: stored[key][1:]}, path)
    with pytest.raises(ArgumentError, match=f"{stacked}.weight must have a multiple of . rows"):
        load_encoder(tmp_path)


def test_the_config_of_nomics_own_code(tmp_path):
    stock = saved(tmp_path, "nomic_bert", rope_parameters={"rope_theta": 30.0}, layer_norm_eps=0.1)
    new = ["hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size"]
    new += ["layer_norm_eps", "rope_parameters", "hidden_act", "head_dim"]
    old = {"n_embd": 16, "n_layer": 3, "n_head": 2, "n_inner": 24, "layer_norm_epsilon": 0.1}
    old |= {"rotary_emb_base": 30, "activation_function": "swiglu", "rotary_emb_fraction": 1.0}
    old |= {"n_positions": 128, "max_position_embeddings": 32, "rotary_scaling_factor": None}
    code = "nomic-ai/nomic-bert-2048--modeling_hf_nomic_bert.NomicBertModel"
    rewrite_config(tmp_path, new, auto_map={"AutoModel": code}, **old)
    check(tmp_path, stock, inputs_for(stock, LONG))


def test_the_config_of_gtes_own_code(tmp_path):
    """Its scaling stretches the base, and slows all pairs by a root of the factor."""
    linear = {"rope_type": "linear", "rope_theta": 400.0, "factor": 8 ** (2 / 8)}
    stock = saved(tmp_path, "gte", rope_parameters=linear)
    old = {"model_type": "new", "rope_theta": 50, "rope_scaling": {"type": "ntk", "factor": 8.0}}
    old |= {"position_embedding_type": "rope", "auto_map": {"AutoModel": "modeling.NewModel"}}
    rewrite_config(tmp_path, ["rope_parameters"], **old)
    check(tmp_path, stock, inputs_for(stock, LONG))


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("gemma3_text", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping is 50"),
        ("nomic_bert", {"prenorm": True}, "prenorm is true"),
        ("nomic_bert", {"auto_map": {"AutoModel": "mine.Model"}}, "code of the model's own"),
        ("gte", {"logn_attention_scale": True}, "logn_attention_scale is true"),
        ("deberta-v2", {"conv_kernel_size": 3}, "conv_kernel_size is 3"),
        ("deberta-v2", {"position_buckets": 14}, "position_buckets must be from 2 to 13"),
    ],
)
def test_a_variant_that_differs_is_refused(tmp_path, name, changes, message):
    saved(tmp_path, name)
    rewrite_config(tmp_path, **changes)
    with pytest.raises((NotImplementedError, ArgumentError), match=message):
        load_encoder(tmp_path)
