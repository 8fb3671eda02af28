"""4-bit weights in models, and freezing without the originals."""

import copy
import pickle

import numpy as np
import pytest
import torch
import transformers
from support import packed
from tiny_decoders import PROMPTS, saved_decoder, stock_tokens
from torch import nn

import seqfuse
import seqfuse.torch as sf

WIDE = {"hidden_size": 128, "intermediate_size": 192, "head_dim": 32}
IDS = torch.tensor([PROMPTS[3]])


def decoder(folder, family="llama", **settings):
    sizes = {"hidden_size": 128} if family == "gpt2" else WIDE
    return saved_decoder(folder, family, **sizes | settings)


def precisions(model):
    return {n: p.packed.format.precision for n, p in model.named_parameters() if n in packed(model)}


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"tie_word_embeddings": True}),
        ("llama", {"tie_word_embeddings": False}),
        ("gpt2", {}),
        ("phi3", {}),
        ("qwen3", {}),
        (
            "gemma3_text",
            {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]},
        ),
    ],
)
def test_the_loader_and_freeze_give_the_same_tokens(tmp_path, family, settings):
    model = decoder(tmp_path, family, **settings)
    sf.freeze(model, precision="int4", keep_original=False)
    found = precisions(model)
    layers = {name for name in found if ".0." in name or ".1." in name}
    assert {found[n] for n in layers} == {"int4"} and [found[n] for n in found.keys() - layers] == [
        "int8"
    ]
    assert all(model.get_parameter(name).input_sizes for name in layers)
    loaded = seqfuse.load_generator(tmp_path, "int4")
    for prompt in PROMPTS[1:]:
        tokens = loaded.generate(prompt, max_new_tokens=20, temperature=0)
        assert tokens == stock_tokens(model, prompt, max_new_tokens=20, do_sample=False)
    assert precisions(model) == found


def test_the_probe_finds_the_large_inputs_and_leaves_no_trace(tmp_path):
    model, calls = decoder(tmp_path), []
    layer = model.model.layers[1]
    layer.post_attention_layernorm.weight.data[5] = 100
    layer.self_attn.v_proj.weight.data[7] *= 100
    layer.mlp.up_proj.weight.data[9] *= 1000
    for module in model.modules():
        module.register_forward_pre_hook(lambda *_: calls.append(1))
    state = torch.get_rng_state()
    sf.freeze(model, precision="int4")
    assert not calls and torch.equal(state, torch.get_rng_state())
    assert np.argmax(layer.mlp.gate_proj.weight.input_sizes) == 5
    assert np.argmax(layer.mlp.down_proj.weight.input_sizes) == 9
    assert np.argmax(layer.self_attn.o_proj.weight.input_sizes) in (7, 32 + 7)


def test_copies_have_the_same_bits_and_the_default_loses_nothing(tmp_path):
    stock = decoder(tmp_path)
    ours = sf.freeze(copy.deepcopy(stock), precision="int4")
    with torch.no_grad():
        logits = ours(IDS).logits
        for twin in (copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
            assert torch.equal(twin(IDS).logits, logits)
    assert all(map(torch.equal, sf.restore(ours).parameters(), stock.parameters()))


def test_a_real_language_model_stays_close():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    text = "The river rose all night, and by morning the lower fields were under water. " * 2
    text += "Nobody in the village could remember a spring like it, though the old miller said that"
    ids = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    with torch.no_grad():
        exact = model(ids).logits.log_softmax(-1)
        rounded = sf.freeze(model, precision="int4")(ids).logits.log_softmax(-1)
    assert 0 < (exact.exp() * (exact - rounded)).sum(-1).mean() < 0.15


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: nn.Linear(256, 40), (5, 256)),
        (lambda: nn.LSTM(128, 128), (4, 2, 128)),
        (lambda: nn.TransformerEncoderLayer(128, 2, 256), (4, 2, 128)),
        (lambda: nn.Conv1d(64, 40, 3), (2, 64, 9)),
    ],
)
def test_any_other_module_is_rounded_without_a_probe(make, shape):
    model = sf.freeze(make(), precision="int4")
    assert set(precisions(model).values()) == {"int4"}
    assert 0.01 < sf.compare(model, torch.randn(shape)).error < 0.25


def test_numpy_takes_the_sizes_of_the_inputs():
    random = np.random.default_rng(0)
    sizes = np.where(np.arange(256) % 40 == 0, 30, 1).astype(np.float32)
    x, weight = (random.standard_normal((rows, 256), dtype=np.float32) for rows in (30, 64))
    exact = x * sizes @ weight.T
    plain, told = (
        np.linalg.norm(
            seqfuse.linear(x=x * sizes, weight=seqfuse.pack_weight(weight, "int4", s)).y - exact
        )
        for s in ((), sizes)
    )
    assert told < 0.5 * plain < 0.06 * np.linalg.norm(exact)


@pytest.mark.parametrize("precision", ["bfloat16", "int8", "int4"])
def test_without_the_originals_a_weight_reads_as_rounded_and_never_drifts(tmp_path, precision):
    stock = decoder(tmp_path, tie_word_embeddings=True)
    ours = sf.freeze(copy.deepcopy(stock), precision=precision, keep_original=False)
    names, logits = packed(ours), ours(IDS).logits
    assert packed(ours) == names and all(ours.get_parameter(name).kept is None for name in names)
    for name in names:
        weight = stock.get_parameter(name)
        assert 0 < (ours.get_parameter(name) - weight).norm() < 0.15 * weight.norm()
    assert not packed(ours)
    for _ in range(6):
        assert torch.equal(ours(IDS).logits, logits)
    assert packed(ours) == names and torch.equal(copy.deepcopy(ours)(IDS).logits, logits)


def test_without_the_originals_nothing_passes_for_them(tmp_path):
    ours = sf.freeze(decoder(tmp_path / "stock"), precision="int8", keep_original=False)
    logits = ours(IDS).logits
    for model in (ours, copy.deepcopy(ours)):
        for attempt in (
            model.state_dict,
            model.model.layers[0].mlp.state_dict,
            lambda model=model: model.save_pretrained(tmp_path / "rounded"),
            lambda model=model: sf.restore(model),
            lambda model=model: sf.freeze(model),
            lambda model=model: pickle.dumps(model),
        ):
            with pytest.raises(RuntimeError, match="keep_original=False"):
                attempt()
        assert torch.equal(model(IDS).logits, logits)
    assert not list(tmp_path.glob("rounded/*.safetensors"))
    with pytest.raises(IndexError):
        ours(IDS + 1000)


def test_the_exact_precision_has_nothing_to_drop():
    model = nn.Linear(64, 64)
    weight = model.weight.detach().clone()
    assert torch.equal(sf.freeze(model, keep_original=False).state_dict()["weight"], weight)
