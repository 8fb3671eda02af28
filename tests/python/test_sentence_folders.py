"""What sentence-transformers' files say about an embedding is followed or refused."""

import json

import numpy as np
import pytest
import torch
import transformers
from saved_encoders import arrays, check, saved, states_of
from support import assert_close
from tiny_families import HOLES, inputs_for
from torch.nn.functional import normalize

from seqfuse import ArgumentError, load_encoder

TRANSFORMER = "sentence_bert_config.json"
MODEL = "config_sentence_transformers.json"
TOKENIZER = "tokenizer_config.json"
POOLING = "Pooling/config.json"
IDS = [[3, 9, 4, 7, 5, 8]]


def modules(*kinds, encoder=""):
    paths = {"Transformer": encoder}
    return [
        {"type": f"sentence_transformers.models.{kind}", "path": paths.get(kind, kind)}
        for kind in ("Transformer", *kinds)
    ]


def write(folder, files):
    """A folder that takes the mean, with these files added or in the place of its own."""
    for name, content in ({"modules.json": modules("Pooling"), POOLING: {}} | files).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content, indent=2))


def embed(folder, **options):
    return torch.from_numpy(load_encoder(folder, **options).embed(IDS))


@torch.no_grad()
def mean_of(stock):
    return stock(torch.tensor(IDS))[0].mean(1)


def weighted_mean(states, places):
    weights = places - places[0] + 1.0
    return weights @ states / weights.sum()


@pytest.mark.parametrize(
    ("mode", "flag", "pool"),
    [
        ("cls", "cls_token", lambda states, _: states[0]),
        ("max", "max_tokens", lambda states, _: states.amax(0)),
        ("mean", "mean_tokens", lambda states, _: states.mean(0)),
        ("mean_sqrt_len_tokens", "mean_sqrt_len_tokens", lambda s, _: s.sum(0) / len(s) ** 0.5),
        ("weightedmean", "weightedmean_tokens", weighted_mean),
        ("lasttoken", "lasttoken", lambda states, _: states[-1]),
    ],
)
def test_pooling(tmp_path, mode, flag, pool):
    stock, mask = saved(tmp_path), HOLES.flip(1)
    inputs = inputs_for(stock, mask)
    samples = zip(states_of(stock, inputs), mask, strict=True)
    expected = torch.stack([pool(states[real], real.nonzero()[:, 0]) for states, real in samples])

    def embed(**options):
        return torch.from_numpy(load_encoder(tmp_path, **options).embed(**arrays(inputs)))

    assert_close(embed(pooling=mode), expected)
    write(tmp_path, {POOLING: {"pooling_mode": mode}})
    assert_close(embed(), expected)
    old = {"pooling_mode_" + flag: True}
    write(tmp_path, {"modules.json": modules("Pooling", "Normalize"), POOLING: old})
    assert_close(embed(), normalize(expected))
    assert_close(embed(normalize=False), expected)


@pytest.mark.parametrize("size", [5, 100])
def test_truncate_dim_comes_after_the_modules(tmp_path, size):
    mean = mean_of(saved(tmp_path))
    listed = modules("Pooling", "Normalize")
    write(tmp_path, {"modules.json": listed, MODEL: {"truncate_dim": size}})
    assert load_encoder(tmp_path).embedding_size == min(size, 16)
    assert_close(embed(tmp_path), normalize(mean)[:, :size])
    assert_close(embed(tmp_path, normalize=True), normalize(mean[:, :size]))
    assert_close(embed(tmp_path, normalize=False), mean[:, :size])
    assert_close(embed(tmp_path, pooling="mean"), mean)


def test_the_encoder_is_where_modules_json_says(tmp_path):
    saved(tmp_path, "mpnet")
    stock = saved(tmp_path / "0_Transformer")
    listed = modules("Pooling", encoder="0_Transformer")
    write(tmp_path, {"modules.json": listed, f"0_Transformer/{TRANSFORMER}": {"max_seq_length": 7}})
    assert load_encoder(tmp_path).max_tokens == 7
    for pooling in (None, "mean"):
        assert_close(embed(tmp_path, pooling=pooling), mean_of(stock))


@pytest.mark.parametrize(
    ("files", "limit"),
    [
        ({}, 510),
        ({TRANSFORMER: {"max_seq_length": 514}}, 510),
        ({TOKENIZER: {"model_max_length": int(1e30)}}, 510),
        ({TOKENIZER: {"model_max_length": float("inf")}}, 510),
        ({TOKENIZER: {"max_len": 9}}, 9),
        ({TOKENIZER: {"model_max_length": 9}, TRANSFORMER: {"max_seq_length": None}}, 9),
        ({TOKENIZER: {"model_max_length": 9}, TRANSFORMER: {"max_seq_length": 12}}, 12),
        ({TRANSFORMER: {"max_seq_length": 12, "tokenizer_args": {"model_max_length": 7}}}, 7),
        ({TRANSFORMER: {}, "sentence_xlm-roberta_config.json": {"max_seq_length": 8}}, 8),
    ],
)
def test_the_limit_of_a_texts_length(tmp_path, files, limit):
    saved(tmp_path, "roberta")
    write(tmp_path, files)
    model = load_encoder(tmp_path)
    assert model.max_tokens == limit and model.embed([3] * limit).shape == (1, 16)
    with pytest.raises(IndexError, match=f"(at most|model's) {limit}"):
        model.embed([3] * (limit + 1))
    assert model([3] * 510).shape == (510, 16)
    assert load_encoder(tmp_path, pooling="cls").embed([3] * 510).shape == (1, 16)


def output(name):
    text = {"method": "forward", "method_output_name": name}
    return {"modality_config": {"text": text}, "module_output_name": "token_embeddings"}


@pytest.mark.parametrize(
    "files",
    [
        {TRANSFORMER: output("last_hidden_state") | {"transformer_task": "feature-extraction"}},
        {TRANSFORMER: output(["last_hidden_state"]) | {"unpad_inputs": True, "query_length": 2}},
        {TRANSFORMER: {"model_args": {"torch_dtype": "float32"}, "config_kwargs": {}}},
        {TRANSFORMER: {"do_lower_case": True}, TOKENIZER: {"do_lower_case": True}},
        {MODEL: {"prompts": {"query": "q: "}, "default_prompt_name": None}},
        {MODEL: {"prompts": {"document": ""}, "default_prompt_name": "document"}},
        {MODEL: {"model_type": "SentenceTransformer", "similarity_fn_name": "dot"}},
    ],
)
def test_what_changes_no_embedding_is_accepted(tmp_path, files):
    stock = saved(tmp_path)
    write(tmp_path, files)
    assert_close(embed(tmp_path), mean_of(stock))


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"modules.json": modules("Pooling", "LSTM")}, r"\[2\] is a .*models.LSTM"),
        ({"modules.json": [{"type": "own.Transformer"}]}, r"\[0\] is a own.Transformer"),
        ({POOLING: {"pooling_mode_median": True}}, "pooling_mode_median is set"),
        ({TRANSFORMER: output(["hidden_states", 1])}, "method_output_name takes another output"),
        ({TRANSFORMER: output("pooler_output")}, "method_output_name takes another output"),
        ({TRANSFORMER: {"modality_config": {"message": {}}}}, "message is set"),
        ({TRANSFORMER: {"module_output_name": "scores"}}, "module_output_name is scores"),
        ({TRANSFORMER: {"transformer_task": "fill-mask"}}, "transformer_task is fill-mask"),
        ({TRANSFORMER: {"from_the_future": 1}}, "from_the_future is set"),
        ({MODEL: {"model_type": "SparseEncoder"}}, "model_type is SparseEncoder"),
    ],
)
def test_what_we_lack_stops_only_the_embeddings(tmp_path, files, message):
    stock = saved(tmp_path)
    write(tmp_path, files)
    check(tmp_path, stock)
    with pytest.raises(NotImplementedError, match=message) as refusal:
        embed(tmp_path, prepared_text=True)
    # A pooling of the user's choice would give other vectors than the model's.
    assert str(refusal.value).endswith("lacks; run this model with sentence-transformers")


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({MODEL: {"prompts": {"query": "q: "}, "default_prompt_name": "query"}}, "puts 'q: '"),
        ({TRANSFORMER: {"do_lower_case": True}}, "do_lower_case lower-cases it"),
        ({TRANSFORMER: {"processing_kwargs": {"text": {"max_length": 4}}}}, "text.max_length"),
        ({TRANSFORMER: {"processor_kwargs": {"truncation_side": "left"}}}, "truncation_side"),
        ({TRANSFORMER: {"tokenizer_name_or_path": "other"}}, "tokenizer_name_or_path"),
    ],
)
def test_a_change_to_the_text_is_the_callers_to_make(tmp_path, files, message):
    stock = saved(tmp_path)
    write(tmp_path, files)
    with pytest.raises(NotImplementedError, match=f"{message}.* load it with prepared_text"):
        embed(tmp_path)
    assert_close(embed(tmp_path, prepared_text=True), mean_of(stock))


@pytest.mark.parametrize("name", ["config_args", "config_kwargs", "model_args", "model_kwargs"])
def test_an_override_of_the_checkpoint_is_refused(tmp_path, name):
    saved(tmp_path)
    write(tmp_path, {TRANSFORMER: {name: {"hidden_act": "relu"}}})
    with pytest.raises(NotImplementedError, match=f"{name}.hidden_act overrides the checkpoint"):
        load_encoder(tmp_path, pooling="mean")


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"modules.json": None}, "no modules.json .* load it with a pooling"),
        ({"modules.json": modules()}, "lists no Pooling"),
        ({"modules.json": modules(encoder="..")}, "must be a name within the folder"),
        ({POOLING: {"pooling_mode": "median"}}, "got 'median'"),
        ({POOLING: {"pooling_mode": []}}, "pooling_mode is empty"),
        ({MODEL: {"truncate_dim": 0}}, "truncate_dim must be an integer from 1"),
        ({TRANSFORMER: {"max_seq_length": -1}}, "max_seq_length must be a positive number"),
    ],
)
def test_a_bad_field_is_named(tmp_path, files, message):
    saved(tmp_path)
    write(tmp_path, files)
    with pytest.raises(ArgumentError, match=message):
        embed(tmp_path)


def test_a_broken_link_is_not_a_missing_file(tmp_path):
    saved(tmp_path)
    write(tmp_path, {})
    (tmp_path / MODEL).symlink_to("gone")
    with pytest.raises(ArgumentError, match=f"cannot read .*{MODEL}"):
        embed(tmp_path)


def test_files_as_windows_saves_them(tmp_path):
    stock = saved(tmp_path)
    write(tmp_path, {MODEL: {"loss": float("nan"), "truncate_dim": 3}, TRANSFORMER: {}})
    for file in tmp_path.rglob("*.json"):
        file.write_text(file.read_text(), "utf-8-sig", newline="\r\n")
    assert_close(embed(tmp_path), mean_of(stock)[:, :3])


@pytest.mark.parametrize(
    "files",
    [
        {MODEL: {"truncate_dim": 5}, "modules.json": modules("Pooling", "Normalize")},
        {TRANSFORMER: {"max_seq_length": 4}, TOKENIZER: {"model_max_length": 6}},
        {TRANSFORMER: {"max_seq_length": 4, "tokenizer_args": {"model_max_length": 5}}},
        {"sentence_distilbert_config.json": {"max_seq_length": 4}},
        {TRANSFORMER: {"config_args": {"hidden_act": "relu"}}},
    ],
)
def test_the_package_itself_agrees(tmp_path, files):
    """On a folder that was written by hand, and on what it saves of that."""
    package = pytest.importorskip("sentence_transformers")
    saved(tmp_path)
    (tmp_path / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\na\nb\nc")
    listed = files.get("modules.json", modules("Pooling"))
    named = [module | {"name": str(index)} for index, module in enumerate(listed)]
    write(tmp_path, files | {"modules.json": named, POOLING: {"word_embedding_dimension": 16}})
    theirs, texts = package.SentenceTransformer(str(tmp_path), device="cpu"), ["a b c a b", "c"]
    theirs.save(str(tmp_path / "again"), create_model_card=False)
    overrides = "config_args" in files.get(TRANSFORMER, {})  # Its refusal says to save it again.
    for folder in [tmp_path / "again"] if overrides else [tmp_path, tmp_path / "again"]:
        model, tokenizer = load_encoder(folder), transformers.AutoTokenizer.from_pretrained(folder)
        batch = tokenizer(texts, padding=True, truncation=True, max_length=model.max_tokens)
        np.testing.assert_allclose(model.embed(**batch), theirs.encode(texts), atol=1e-5)
