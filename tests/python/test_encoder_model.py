"""seqfuse.load_encoder against transformers, on folders as people save them."""

import json
import os
import runpy
import signal
import struct
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from huggingface_hub import save_torch_model, snapshot_download
from repository import EXAMPLES, ROOT, python
from safetensors.torch import load_file, save_file, save_model
from saved_encoders import VARIANTS, arrays, check, saved, states_of
from support import assert_close
from tiny_families import HOLES, LEFT, RIGHT, TEXT_ENCODERS, TEXTS, inputs_for, tiny

import seqfuse
import seqfuse.torch as sf
from seqfuse import ArgumentError, load_encoder
from seqfuse._native import facts_of

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
QUERY = "encoder.layer.1.attention.self.query"


def edit_json(path, drop=(), **changes):
    fields = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in fields.items() if key not in drop}))


def edit_tensors(folder, edit):
    path = folder / "model.safetensors"
    tensors = edit({name: tensor.clone() for name, tensor in load_file(path).items()})
    save_file({name: tensor for name, tensor in tensors.items() if tensor is not None}, path)


@pytest.mark.parametrize("name", VARIANTS)
def test_hidden_states_are_transformers(tmp_path, name):
    stock = saved(tmp_path, name)
    for mask in (torch.ones_like(RIGHT), RIGHT, LEFT, HOLES, RIGHT[:1], RIGHT[:, :1]):
        check(tmp_path, stock, inputs_for(stock, mask))
    # Masked tokens that are not padding, and padding that is not masked.
    check(tmp_path, stock, inputs_for(stock, LEFT) | {"attention_mask": HOLES.long()})
    # Far enough for every bucket of distance.
    check(tmp_path, stock, inputs_for(stock, torch.arange(140) < torch.tensor([[140], [70]])))
    if getattr(stock.embeddings, "token_type_embeddings", None):
        check(tmp_path, stock, inputs_for(stock) | {"token_type_ids": LEFT.long()})


@pytest.mark.parametrize("name", TEXT_ENCODERS)
def test_a_packed_batch_and_a_lone_sample_have_the_padded_bits(tmp_path, name):
    inputs = arrays(inputs_for(saved(tmp_path, name)))
    model, real = load_encoder(tmp_path, pooling="mean"), RIGHT.numpy()
    padded, ids = model(**inputs), inputs["input_ids"][real]
    assert np.array_equal(model(ids, token_offsets=[0, 9, 9, 12, 18]), padded[real])
    assert np.array_equal(model(ids[9:12].tolist()), padded[1, :3])
    embeddings = model.embed(ids.astype(np.uint16), token_offsets=[0, 9, 9, 12, 18])
    assert np.array_equal(embeddings[[0, 2, 3]], model.embed(**inputs))
    assert not embeddings[1].any() and not model([[3, 4]], [[0, 0]]).any()
    assert model(np.zeros((0, 5), int)).shape == (0, 5, 16) and model.embed([]).shape == (0, 16)
    assert model.embed([], []).shape == (0, 16) and model.embed([[]]).shape == (1, 16)


@pytest.mark.parametrize("name", TEXT_ENCODERS)
@pytest.mark.parametrize("head", ["MaskedLM", "SequenceClassification"])
def test_shards_under_a_task_head(tmp_path, name, head):
    stock = saved(tmp_path, name, getattr(transformers, "AutoModelFor" + head), max_shard_size=9000)
    assert len(list(tmp_path.glob("model-*.safetensors"))) > 2
    check(tmp_path, stock)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("precision", [None, "bfloat16", "int8"])
@pytest.mark.parametrize("name", ["bert", "modernbert"])
def test_each_precision_is_that_of_freeze(tmp_path, name, dtype, precision):
    stock = tiny(name, hidden_size=64, intermediate_size=96).to(dtype)
    stock.save_pretrained(tmp_path)
    stock = transformers.AutoModel.from_pretrained(tmp_path, dtype=torch.float32)
    inputs = inputs_for(stock)
    ours = torch.from_numpy(load_encoder(tmp_path, precision)(**arrays(inputs)))
    exact = states_of(stock, inputs)
    if precision is None:
        return assert_close(ours, exact)
    frozen = states_of(sf.freeze(stock, skip_padding=True, precision=precision), inputs)
    assert 0.8 < (ours - exact).norm() / (frozen - exact).norm() < 1.2


def test_an_old_checkpoint(tmp_path):
    stock = saved(tmp_path)
    edit_json(tmp_path / "config.json", drop=("layer_norm_eps", "hidden_act", "type_vocab_size"))

    def as_tensorflow_named_them(tensors):
        old = {"bert.embeddings.position_ids": torch.arange(512), "flags": torch.ones(3).byte()}
        for name, tensor in tensors.items():
            name = name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")
            old["bert." + name] = tensor
        return old

    edit_tensors(tmp_path, as_tensorflow_named_them)
    check(tmp_path, stock)


@pytest.mark.parametrize("local", [7.0, None])
def test_modernbert_as_transformers_4_saved_it(tmp_path, local):
    bases = {
        "full_attention": {"rope_theta": 50.0},
        "sliding_attention": {"rope_theta": local or 50.0},
    }
    stock = tiny("modernbert", rope_parameters=bases)
    stock.save_pretrained(tmp_path)
    check(tmp_path, stock)
    old = {"global_attn_every_n_layers": 2, "global_rope_theta": 50.0, "local_rope_theta": local}
    edit_json(tmp_path / "config.json", drop=("layer_types", "rope_parameters"), **old)
    check(tmp_path, stock)


@pytest.mark.parametrize("name", [*TEXT_ENCODERS, "llama", "mistral", "qwen2", "qwen3", "gpt2"])
def test_defaults_and_aliases_are_those_of_transformers(name):
    facts = facts_of(name.replace("-", "_"))
    config, defaults = transformers.AutoConfig.for_model(name), facts["defaults"]
    fields = {field for field in facts["config"].values() if field in defaults}
    bases = {field for field in fields if field.endswith("rope_theta")}
    fields -= {*bases, "global_attn_every_n_layers"}  # The config keeps only its layer_types.
    if "use_sliding_window" in fields:  # Without this, the config forgets the window.
        assert (
            transformers.AutoConfig.for_model(name, use_sliding_window=True).sliding_window
            == defaults["sliding_window"]
        )
        fields.remove("sliding_window")
    assert {f: defaults[f] for f in fields} == {f: getattr(config, f) for f in fields}
    aliases = {field: alias for alias, field in config.attribute_map.items()}
    assert facts.get("aliases", {}) == aliases or "own_code" in facts  # That has names of its own.
    if "rope_theta" in bases:
        assert config.rope_parameters["rope_theta"] == defaults["rope_theta"]
    elif bases:
        assert (
            config.layer_types.index("full_attention", 1) == defaults["global_attn_every_n_layers"]
        )
        for kind, reach in (("full_attention", "global"), ("sliding_attention", "local")):
            assert config.rope_parameters[kind]["rope_theta"] == defaults[f"{reach}_rope_theta"]


@pytest.mark.parametrize(
    ("name", "drop", "changes"),
    [
        ("bert", ["max_position_embeddings", "type_vocab_size"], {}),
        ("distilbert", ["dim", "n_layers"], {"hidden_size": 16, "num_hidden_layers": 3}),
        ("distilbert", [], {"num_attention_heads": 8}),  # The alias wins.
        ("distilbert", [], {"sinusoidal_pos_embds": True}),  # The stored table wins.
        ("modernbert", [], {"sliding_window": 1}),
        ("modernbert", [], {"rope_theta": 3.0, "partial_rotary_factor": 0.5}),  # It reads neither.
        ("bert", [], {"best": [float("inf"), -float("inf"), float("nan")], "note": 'a \\" NaN\\'}),
    ],
)
def test_a_config_is_read_as_transformers_reads_it(tmp_path, name, drop, changes):
    saved(tmp_path, name)
    edit_json(tmp_path / "config.json", drop, **changes)
    check(tmp_path, transformers.AutoModel.from_pretrained(tmp_path))


@pytest.mark.parametrize("sharded", [False, True])
def test_layers_that_are_tied(tmp_path, sharded):
    stock = tiny("bert")
    for tied, stored in zip(
        stock.encoder.layer[2].children(), stock.encoder.layer[0].children(), strict=True
    ):
        for name, child in stored.named_children():
            setattr(tied, name, child)
    stock.config.save_pretrained(tmp_path)
    save_torch_model(stock, tmp_path, max_shard_size=9000 if sharded else "1GB")
    assert not any(
        "layer.2" in name for file in tmp_path.glob("*.safetensors") for name in load_file(file)
    )
    check(tmp_path, stock)


def test_words_that_are_stored_under_their_tied_name(tmp_path):
    model = tiny("modernbert", head=transformers.AutoModelForMaskedLM)
    model.config.save_pretrained(tmp_path)
    save_model(model, tmp_path / "model.safetensors")
    assert not any("tok_embeddings" in name for name in load_file(tmp_path / "model.safetensors"))
    check(tmp_path, model.model)


@pytest.mark.parametrize("name", ["bert", "mpnet"])
def test_the_pooler(tmp_path, name):
    stock = saved(tmp_path, name)
    ours = load_encoder(tmp_path, pooling="pooler").embed(**arrays(inputs := inputs_for(stock)))
    assert_close(torch.from_numpy(ours), stock(**inputs).pooler_output)


@pytest.mark.parametrize(
    ("name", "changes", "error", "message"),
    [
        ("bert", {"model_type": "t5"}, NotImplementedError, "'t5', .* 'bert', 'camembert'"),
        ("bert", {"model_type": None}, ArgumentError, "config.json: model_type is missing"),
        ("bert", {"is_decoder": True}, NotImplementedError, "is_decoder is true"),
        ("bert", {"hidden_act": "mish"}, NotImplementedError, "hidden_act is mish"),
        ("bert", {"position_embedding_type": "alibi"}, NotImplementedError, "type is alibi"),
        ("bert", {"quantization_config": {}}, NotImplementedError, "quantization_config"),
        ("bert", {"num_attention_heads": 3}, ArgumentError, "heads must divide .* 16, got 3"),
        ("bert", {"hidden_size": "16"}, ArgumentError, 'hidden_size must be an integer .* "16"'),
        ("bert", {"vocab_size": 2**30}, ArgumentError, rf"word_emb.* \[{2**30}, 16\], got \[30,"),
        ("bert", {"num_hidden_layers": 2**30}, ArgumentError, "no tensor named encoder.layer.3"),
        ("bert", {"num_hidden_layers": 2}, NotImplementedError, "holds encoder.layer.2"),
        ("roberta", {"pad_token_id": 600}, ArgumentError, "pad_token_id must be .* 510, got 600"),
        ("modernbert", {"mlp_bias": True}, ArgumentError, "no tensor named layers.0.mlp.Wi.bias"),
        ("modernbert with biases", {"mlp_bias": False}, NotImplementedError, "mlp.Wi.bias"),
        ("modernbert", {"layer_types": ["chunked_attention"] * 3}, NotImplementedError, "layer_t"),
        (
            "modernbert",
            {"rope_parameters": {"full_attention": {"rope_type": "axial"}}},
            NotImplementedError,
            "rope_parameters.full_attention.rope_type is axial",
        ),
        (
            "modernbert",
            {"rope_parameters": {"sliding_attention": {"type": "mrope"}}},
            NotImplementedError,
            "sliding_attention.type is mrope",
        ),
        ("modernbert", {"rope_parameters": {"factor": 2}}, NotImplementedError, "factor is set"),
        ("modernbert", {"head_dim": 2}, ArgumentError, "head_dim must be .* got 2"),
        ("bert", {"auto_map": {"AutoModel": "a.B"}}, NotImplementedError, "model's own"),
        ("bert", {"per_layer_config": {"1": {}}}, NotImplementedError, "per_layer_config.1 is"),
        ("bert", {"configuration_files": ["a"]}, NotImplementedError, "configuration_files"),
        ("bert", {"layer_norm_eps": float("nan")}, ArgumentError, 'positive number, got "NaN"'),
    ],
)
def test_a_config_that_does_not_fit_is_named(tmp_path, name, changes, error, message):
    saved(tmp_path, name)
    edit_json(tmp_path / "config.json", **changes)
    with pytest.raises(error, match=message):
        load_encoder(tmp_path)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({QUERY + ".bias": None}, ArgumentError, f"no tensor named {QUERY}.bias"),
        ({QUERY + ".weight": torch.ones(8, 16)}, ArgumentError, r"query.weight .* got \[8, 16\]"),
        ({QUERY + ".weight": torch.ones(16, 16).char()}, NotImplementedError, "weight .* got I8"),
        ({QUERY + ".lora_A.weight": torch.ones(2, 16)}, NotImplementedError, "lora_A"),
        (
            {"other.encoder.layer.0.attention.output.dense.weight": torch.ones(1)},
            ArgumentError,
            "several encoders, under '', 'other.'",
        ),
    ],
)
def test_a_tensor_that_does_not_fit_is_named(tmp_path, changes, error, message):
    saved(tmp_path)
    edit_tensors(tmp_path, lambda tensors: tensors | changes)
    with pytest.raises(error, match=message):
        load_encoder(tmp_path)


def entry(shape, begin, end):
    return {"dtype": "F32", "shape": shape, "data_offsets": [begin, end]}


BAD_HEADERS = {
    "invalid JSON at line 1, column 7": b'{"a": \xff',
    "must be an object, got an array": b"[" * 100_000 + b"]" * 100_000,
    "a must be an object, got .1e999": b'{"a": 1e999}',
    "the limit is 8388608": b"{}" + b" " * 2**23,
    "truncated: a ends at byte 1099511627776": {"a": entry([2**38], 0, 2**40)},
    r"a is float32\[3\], but has 8 bytes": {"a": entry([3], 0, 8)},
    "a.shape: the product of the sizes overflows": {"a": entry([2**40, 2**40], 0, 8)},
    r"a.shape\[0\] must be an integer .* got -2": {"a": entry([-2], 0, 8)},
    r"a.data_offsets\[1\] must be an integer from 8": {"a": entry([2], 8, 0)},
    "b starts at byte 4 .* ends at 8": {"a": entry([2], 0, 8), "b": entry([1], 4, 8)},
    "4 bytes after its last tensor": {"a": entry([1], 0, 4)},
    "a.dtype is missing": {"a": {"shape": [2], "data_offsets": [0, 8]}},
}


@pytest.mark.parametrize("message", BAD_HEADERS)
def test_a_bad_header_is_named(tmp_path, message):
    header = BAD_HEADERS[message]
    header = header if isinstance(header, bytes) else json.dumps(header).encode()
    (tmp_path / "bad").write_bytes(struct.pack("<Q", len(header)) + header + bytes(8))
    with pytest.raises(ArgumentError, match=f"bad.*{message}"):
        seqfuse.load_recurrent(tmp_path / "bad")


def test_missing_and_misplaced_files_are_named(tmp_path):
    def refused(message, folder=tmp_path):
        with pytest.raises(ArgumentError, match=message):
            load_encoder(folder)

    refused("cannot read .*config.json: No such file")
    refused("cannot read .*config.json: No such file", tmp_path / os.fsdecode(b"\xff"))
    saved(tmp_path, max_shard_size=9000)
    index, (first, second, *_) = "model.safetensors.index.json", sorted(tmp_path.glob("model-*"))
    second.unlink()
    refused(f"cannot read .*{second.name}")
    os.mkfifo(second)
    refused(f"{second.name} is not a regular file")
    second.unlink()
    second.symlink_to(first)
    refused("is in another shard too")
    edit_json(tmp_path / index, weight_map={"a": "../" + first.name})
    refused("weight_map.a must be a name within the folder")
    (tmp_path / index).rename(tmp_path / "pytorch_model.bin")
    refused("no model.safetensors.* converts a .bin file")
    (tmp_path / "adapter_config.json").touch()  # transformers would apply it.
    with pytest.raises(NotImplementedError, match="adds an adapter"):
        load_encoder(tmp_path)


@pytest.mark.parametrize(
    ("inputs", "error", "message"),
    [
        (
            {"input_ids": [[3, 30]]},
            IndexError,
            "input_ids .* 0 to 29, got 30 at token 1 of sample 0",
        ),
        ({"input_ids": [[3.0, 4.0]]}, ArgumentError, "input_ids must be integers"),
        ({"input_ids": [[[3]]]}, ArgumentError, r"input_ids must be \[samples, tokens\]"),
        ({"input_ids": [3] * 511}, IndexError, "sample 0 goes past the model's 510 positions"),
        ({"attention_mask": [1]}, ArgumentError, r"attention_mask must have shape \[2\]"),
        ({"attention_mask": [0, -1e9]}, IndexError, "attention_mask must be 0 or 1"),
        ({"token_type_ids": [0, 2]}, IndexError, "token_type_ids must be from 0 to 1"),
        ({"token_offsets": [0, 3]}, IndexError, "token_offsets must rise from 0 to 2"),
        ({"token_offsets": []}, ArgumentError, "token_offsets must have shape"),
    ],
)
def test_bad_inputs_are_named(tmp_path, inputs, error, message):
    saved(tmp_path, "roberta")
    model = load_encoder(tmp_path, pooling="cls")
    assert model([3] * model.max_tokens).shape == (510, 16)
    for call in (model, model.embed):
        with pytest.raises(error, match=message):
            call(**{"input_ids": [3, 4]} | inputs)


@pytest.mark.parametrize("method", ["__call__", "embed"])
def test_ctrl_c_ends_a_long_call(tmp_path, method):
    tiny("bert", num_hidden_layers=100).save_pretrained(tmp_path)
    call, ids = getattr(load_encoder(tmp_path, pooling="mean"), method), np.full((512, 512), 3)
    expected, start = call(ids[:8], threads=1), time.process_time()
    call(ids[:8], threads=1)
    whole_call = 64 * (time.process_time() - start)
    before = signal.signal(signal.SIGPROF, signal.default_int_handler)  # It goes by CPU time.
    try:
        start = time.process_time()
        signal.setitimer(signal.ITIMER_PROF, 0.1)
        with pytest.raises(KeyboardInterrupt):
            call(ids, threads=1)
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, before)
    assert time.process_time() - start < whole_call / 4
    assert np.array_equal(call(ids[:8], threads=1), expected)


@pytest.fixture(scope="module")
def minilm():
    files = ["*config*.json", "modules.json", "model.safetensors", "tokenizer.json"]
    folder = Path(snapshot_download(MINILM, allow_patterns=files))
    inputs = transformers.AutoTokenizer.from_pretrained(MINILM)(
        TEXTS, padding=True, return_tensors="pt"
    )
    states = states_of(transformers.AutoModel.from_pretrained(folder), inputs)
    return folder, inputs, torch.nn.functional.normalize(states.sum(1))


@pytest.mark.parametrize(
    ("precision", "error"), [(None, 1e-10), ("bfloat16", 1e-4), ("int8", 1e-3)]
)
def test_minilms_embeddings(minilm, precision, error):
    folder, inputs, expected = minilm
    ours = load_encoder(folder, precision).embed(**inputs)
    assert (np.square(ours - expected.numpy()).sum(1) / 2 < error).all()  # 1 - cosine


def test_a_trained_cross_encoders_pooler():
    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    folder = snapshot_download(name, allow_patterns=["config.json", "model.safetensors"])
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    inputs = tokenizer(TEXTS, TEXTS[::-1], padding=True, return_tensors="pt")
    ours = load_encoder(folder, pooling="pooler").embed(**inputs)
    stock = transformers.AutoModel.from_pretrained(folder)
    assert_close(torch.from_numpy(ours), stock(**inputs).pooler_output)


def test_the_cpp_example(minilm):
    folder, inputs, expected = minilm
    ids = map(str, inputs["input_ids"][1].tolist())
    printed = subprocess.check_output([EXAMPLES / "embed_ids", folder, *ids], text=True)
    assert_close(torch.tensor(list(map(float, printed.split()))), expected[1])


@pytest.fixture(scope="module")
def long_text(minilm):
    """It changes its subject past MiniLM's limit of 256 tokens, and before its last position."""
    text = "The cat sat on the mat. " * 40 + "Interest rates rose again. " * 40
    tokenizer = transformers.AutoTokenizer.from_pretrained(MINILM)
    inputs = tokenizer(text, truncation=True, max_length=256, return_tensors="pt")
    states = states_of(transformers.AutoModel.from_pretrained(minilm[0]), inputs)
    return text, torch.nn.functional.normalize(states.sum(1))[0]


def test_the_python_example_needs_no_pytorch(minilm, long_text, tmp_path):
    lines = "\r\n".join([*TEXTS, "What a joy it was!", long_text[0]])
    (tmp_path / "lines.txt").write_text(lines, "utf-8-sig")
    script = (
        "import runpy, sys; sys.modules.update(torch=None, transformers=None, safetensors=None);"
        "runpy.run_path('examples/embed_without_torch.py', run_name='__main__')"
    )
    printed = python("-c", script, tmp_path / "lines.txt", "--save", tmp_path / "vectors.npy")
    assert printed.split(None, 1)[1].split("\n      ") == [TEXTS[2], "What a joy it was!\n"]
    vectors = torch.from_numpy(np.load(tmp_path / "vectors.npy"))
    assert_close((vectors[:3], vectors[4]), (minilm[2], long_text[1]))


def test_the_pytorch_example_truncates_at_the_models_limit(long_text):
    embed = runpy.run_path(ROOT / "examples/embed_lines.py")["embed"]
    assert_close(embed([long_text[0]])[0], long_text[1])
