"""load_classifier against transformers' models and pipelines, and against CrossEncoder."""

import json
import pickle

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from saved_encoders import arrays, saved
from support import assert_close, randomized
from tiny_families import LLAMA, MODELS, RIGHT, TEXT, inputs_for
from tiny_tokenizers import AWKWARD, write_byte_pairs, write_json, write_word_pieces
from torch import nn

from seqfuse import ArgumentError, load_classifier, load_encoder

SEQUENCE, TOKEN = "SequenceClassification", "TokenClassification"
FAMILIES = {
    name: MODELS[name]
    for name in ["bert", "roberta", "xlm-roberta", "camembert", "mpnet", "electra", "distilbert"]
} | {
    "modernbert": MODELS["modernbert"],
    "modernbert mean": MODELS["modernbert with biases"]
    | {"classifier_pooling": "mean", "classifier_bias": True, "classifier_activation": "silu"},
    "deberta-v2": TEXT
    | {
        "pooler_hidden_size": 16,
        "pooler_hidden_act": "tanh",
        "relative_attention": True,
        "position_buckets": 8,
        "pos_att_type": ["p2c", "c2p"],
        "share_att_key": True,
        "norm_rel_ebd": "layer_norm",
        "position_biased_input": False,
    },
    **dict.fromkeys(["nomic_bert", "gte"], TEXT),
    **dict.fromkeys(["llama", "qwen3", "gemma3_text"], LLAMA),
    "gpt2": MODELS["gpt2"],
}
WORDS = [0, 3, 4, 5, 6, 9, 400, 1500]
PAIRS = [("the cat " * (n // 2) + "." * (n % 2), "sat " * m) for n in WORDS for m in WORDS if m]
ENTITIES = dict(enumerate(["O", "B-PER", "I-PER", "I-LOC", "MISC"]))


def classifier(folder, name="bert", task=SEQUENCE, **settings):
    kind = name.split()[0]
    if kind not in transformers.CONFIG_MAPPING:
        pytest.skip("this release of transformers lacks the family")
    config = transformers.AutoConfig.for_model(kind, **FAMILIES[name] | settings)
    automatic = getattr(transformers, "AutoModelFor" + task)
    if type(config) not in automatic._model_mapping:
        pytest.skip("transformers has no such head for the family")
    stock = randomized(automatic.from_config(config)).eval()
    stock.save_pretrained(folder)
    write = write_byte_pairs if name == "roberta" else write_word_pieces
    write(folder, model_max_length=14)
    return stock


def edit_config(folder, **changes):
    write_json(folder / "config.json", json.loads((folder / "config.json").read_text()) | changes)


def assert_same(ours, theirs):
    assert len(ours) == len(theirs)
    for own, other in zip(ours, theirs, strict=True):
        assert own == other | {"score": pytest.approx(float(other["score"]), abs=2e-5)}


@torch.no_grad()
@pytest.mark.parametrize("task", [SEQUENCE, TOKEN])
@pytest.mark.parametrize("name", FAMILIES)
def test_each_familys_head(tmp_path, name, task):
    stock = classifier(tmp_path, name, task, num_labels=3)
    model, inputs = load_classifier(tmp_path), inputs_for(stock)
    assert model.labels == ["LABEL_0", "LABEL_1", "LABEL_2"]
    inputs["input_ids"][0, -1] = 1  # A decoder's head passes over it, though it is not masked.
    expected = stock(**inputs).logits * (RIGHT[..., None] if task == TOKEN else 1)
    assert_close(torch.from_numpy(model(**arrays(inputs))), expected)


@torch.no_grad()
@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("name", ["bert", "roberta"])
def test_texts_and_pairs_are_truncated_as_in_transformers(tmp_path, name, side):
    stock = classifier(tmp_path, name)
    write = write_byte_pairs if name == "roberta" else write_word_pieces
    write(tmp_path, model_max_length=14 + (name == "roberta"), truncation_side=side)
    model = pickle.loads(pickle.dumps(load_classifier(tmp_path)))
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    # What it cuts off two long texts, the tokenizers package pairs in every way.
    pairs = [pair for pair in PAIRS if min(map(len, pair)) < 100] + [("on " * 700, "cat " * 30)]
    for items in (AWKWARD, pairs):
        inputs = tokenizer(items, padding=True, truncation=True, return_tensors="pt")
        assert_close(torch.from_numpy(model.logits(items)), stock(**inputs).logits)
    assert np.array_equal(model.logits([AWKWARD[0], list(pairs[9])])[0], model.logits(AWKWARD[0]))


def test_the_longer_of_two_long_texts_keeps_the_odd_token(tmp_path):
    classifier(tmp_path)
    model = load_classifier(tmp_path)
    found = model.logits([("on " * 9001, "cat " * 9000), ("on " * 9000, "cat " * 9000)])
    assert np.array_equal(found, model.logits([("on " * 6, "cat " * 5), ("on " * 5, "cat " * 6)]))


@pytest.mark.parametrize(
    "settings",
    [
        {"id2label": {0: "no", 1: "peut-être", 2: "yes"}},
        {"num_labels": 1},
        {"num_labels": 3, "problem_type": "multi_label_classification"},
        {"num_labels": 1, "problem_type": "regression"},
    ],
)
def test_classify_is_the_pipeline(tmp_path, settings):
    classifier(tmp_path, **settings)
    model = load_classifier(tmp_path)
    theirs = transformers.pipeline("text-classification", str(tmp_path), device="cpu")
    for texts in (AWKWARD, AWKWARD[0]):
        assert_same(model.classify(texts), theirs(texts, truncation=True))
    assert_same(model.classify([("cat", "sat")]), theirs([{"text": "cat", "text_pair": "sat"}]))
    assert model.classify([]) == []


@pytest.mark.parametrize("name", ["bert", "roberta"])
def test_tag_is_the_pipeline(tmp_path, name):
    stock = classifier(tmp_path, name, TOKEN, id2label=ENTITIES)
    nn.init.zeros_(stock.classifier.bias)
    stock.save_pretrained(tmp_path)
    (write_byte_pairs if name == "roberta" else write_word_pieces)(tmp_path, model_max_length=80)
    theirs = transformers.pipeline(
        "ner", str(tmp_path), aggregation_strategy="simple", device="cpu"
    )
    model, texts = load_classifier(tmp_path), AWKWARD[:5]
    for text, found in zip(texts, model.tag(texts), strict=True):
        assert_same(found, theirs(text))
    assert len({entity["entity_group"] for found in model.tag(texts) for entity in found}) > 1
    assert [len(rows) for rows in model.logits(texts)] == [
        len(ids) for ids in theirs.tokenizer(texts)["input_ids"]
    ]


def test_tag_reads_a_long_text_to_its_end(tmp_path):
    classifier(tmp_path, task=TOKEN, id2label={i: f"B-{i}" for i in range(4)})
    model, words = load_classifier(tmp_path), ["the", "cat", "sat", "on", "mat"] * 5
    text = " ".join(words)
    found = model.tag(text)
    assert [text[entity["start"] : entity["end"]] for entity in found] == words
    windows = model.probabilities([" ".join(words[start : start + 12]) for start in (0, 9, 18)])
    expected = np.concatenate([windows[0][1:-1], windows[1][4:-1], windows[2][4:-1]])
    assert [entity["score"] for entity in found] == expected.max(1).tolist()


def assert_rank_alike(ours, theirs, **options):
    documents = [*AWKWARD[3:], "the cat", "on the mat"]
    assert_same(
        ours.rank("a cat", documents, **options), theirs.rank("a cat", documents, **options)
    )


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity"},
        {"sentence_transformers": {"activation_fn": "torch.nn.modules.activation.Tanh"}},
    ],
)
def test_rank_is_a_cross_encoders(tmp_path, changes):
    package = pytest.importorskip("sentence_transformers")
    classifier(tmp_path, num_labels=1)
    edit_config(tmp_path, **changes)
    assert_rank_alike(load_classifier(tmp_path), package.CrossEncoder(str(tmp_path), device="cpu"))
    prompts = {"prompts": {"ask": "q: "}, "default_prompt_name": "ask"}
    theirs = package.CrossEncoder(str(tmp_path), device="cpu", max_length=11, **prompts)
    theirs.save(str(tmp_path / "saved"), create_model_card=False)
    ours = load_classifier(tmp_path / "saved")
    assert_rank_alike(ours, theirs, top_k=3, return_documents=True)
    assert ours.rank("cat", []) == []
    with pytest.raises(NotImplementedError, match=r"puts 'q: ' before it.* prepared_text"):
        ours([2, 7, 3])
    with pytest.raises(ArgumentError, match=r"cross-encoder.* load it as a classifier"):
        load_encoder(tmp_path / "saved").encode("cat")


def test_a_cross_encoder_whose_head_is_modules(tmp_path):
    package = pytest.importorskip("sentence_transformers")
    saved(tmp_path)
    write_word_pieces(tmp_path)
    parts = package.sentence_transformer.modules
    modules = [
        parts.Transformer(str(tmp_path), max_seq_length=14),
        parts.Pooling(16, "cls"),
        parts.Dense(16, 16, False, nn.GELU()),
        parts.LayerNorm(16),
        parts.Dense(16, 1, activation_function=nn.Identity(), module_output_name="scores"),
    ]
    theirs = package.CrossEncoder(modules=modules, device="cpu")
    theirs.save(str(tmp_path / "saved"), create_model_card=False)
    assert_rank_alike(load_classifier(tmp_path / "saved"), theirs)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"architectures": ["BertModel"]}, ArgumentError, r"\['BertModel'\].* as an encoder"),
        ({"architectures": None}, ArgumentError, r"architectures is \[\]"),
        ({"architectures": [f"BertCrfFor{SEQUENCE}"]}, NotImplementedError, "holds crf.moves"),
        ({"auto_map": {f"AutoModelFor{SEQUENCE}": "a.B"}}, NotImplementedError, "own code"),
        ({"id2label": {"0": "a"}}, ArgumentError, "id2label.1 is missing"),
        ({"id2label": dict.fromkeys("012", "a")}, ArgumentError, "more labels than the head's 2"),
    ],
)
def test_a_model_of_another_kind_is_refused(tmp_path, changes, error, message):
    classifier(tmp_path)
    file = tmp_path / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    save_file(tensors | {"crf.moves": torch.ones(2)}, file)
    assert not load_classifier(tmp_path).labels_tokens
    edit_config(tmp_path, **changes)
    with pytest.raises(error, match=message):
        load_classifier(tmp_path)


def test_bad_calls_are_named(tmp_path):
    classifier(tmp_path / "a")
    classifier(tmp_path / "b", task=TOKEN)
    classifier(tmp_path / "c", num_labels=1)
    model, tagger, ranker = (load_classifier(tmp_path / name) for name in "abc")
    calls = {
        "labels whole texts, so it cannot tag; call classify": lambda: model.tag("cat"),
        "labels each token, so it cannot classify; call tag": lambda: tagger.classify("cat"),
        "rank needs a model with one score": lambda: model.rank("cat", ["sat"]),
        r"texts\[0\]\[1\] must be a string": lambda: model.logits([("cat", None)]),
        r"texts\[0\] must be a string, got tuple": lambda: model.logits([("a", "b", "c")]),
        "documents must be a list of strings, got str": lambda: ranker.rank("cat", "sat"),
        r"documents\[1\] must be a string": lambda: ranker.rank("cat", ["sat", 4]),
        "query must be a string": lambda: ranker.rank(["cat"], ["sat"]),
        "top_k must be an integer": lambda: ranker.rank("cat", ["sat"], -1),
    }
    for message, call in calls.items():
        with pytest.raises(ArgumentError, match=message):
            call()
