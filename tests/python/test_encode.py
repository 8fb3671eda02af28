"""encode() against sentence-transformers, on folders that it saves and on older ones."""

import multiprocessing
import pty
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import transformers
from saved_encoders import saved
from tiny_families import tiny
from tiny_tokenizers import (
    AWKWARD,
    save_as_windows_does,
    write_byte_pairs,
    write_json,
    write_word_pieces,
)
from torch import nn

from seqfuse import ArgumentError, load_encoder
from seqfuse._models import _jobs

PROMPTS = {"query": "Q: the ", "passage": "cat"}


@pytest.fixture(scope="module")
def package():
    return pytest.importorskip("sentence_transformers")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")
    saved(folder)
    write_word_pieces(folder, model_max_length=12)
    return load_encoder(folder)


def assert_agree(ours, theirs, texts=AWKWARD, **options):
    expected = theirs.encode(texts, **options)
    np.testing.assert_allclose(ours.encode(texts, **options), expected, atol=2e-5, strict=True)


def assembled(package, folder, pooling, after=lambda parts: [], **settings):
    parts = package.sentence_transformer.modules
    first = parts.Transformer(str(folder), max_seq_length=24)
    theirs = package.SentenceTransformer(
        modules=[first, parts.Pooling(16, **pooling), *after(parts)], device="cpu", **settings
    )
    theirs.save(str(folder / "saved"), create_model_card=False)
    return theirs.eval()


@pytest.mark.parametrize("include_prompt", [True, False])
@pytest.mark.parametrize(
    "modes",
    [
        "cls",
        ["lasttoken", "cls"],
        ["weightedmean", "max", "mean", "cls", "lasttoken", "mean_sqrt_len_tokens"],
    ],
)
def test_modes_and_prompts(package, tmp_path, modes, include_prompt):
    saved(tmp_path)
    write_word_pieces(tmp_path)
    pooling = {"pooling_mode": modes, "include_prompt": include_prompt}
    theirs = assembled(package, tmp_path, pooling, prompts=PROMPTS, default_prompt_name="query")
    ours = load_encoder(tmp_path / "saved")
    for options in ({}, {"prompt_name": "passage"}, {"prompt_name": "document"}, {"prompt": "on "}):
        assert_agree(ours, theirs, **options)
    assert_agree(ours, theirs, "a lone text", prompt="")

    prepared, ids = load_encoder(tmp_path / "saved", prepared_text=True), [2, 15, 16, 5, 7, 3]
    assert np.array_equal(prepared.embed(ids, prompt_tokens=4), ours.encode(["cat"]))
    if not include_prompt:
        with pytest.raises(ArgumentError, match="give prompt_tokens"):
            prepared.embed(ids)


def test_modules_after_the_pooling(package, tmp_path):
    def after(parts):
        return [
            parts.Dense(16, 20),
            parts.Dropout(0.5),
            parts.Normalize(),
            parts.Dense(20, 20, False, nn.GELU(), use_residual=True),
            parts.LayerNorm(20),
            parts.Dense(20, 9, activation_function=nn.Identity(), use_residual=True),
            parts.Normalize(),
        ]

    saved(tmp_path, "roberta")
    write_byte_pairs(tmp_path)
    theirs = assembled(package, tmp_path, {}, after, truncate_dim=6)
    save_as_windows_does(tmp_path)
    ours = load_encoder(tmp_path / "saved")
    assert ours.embedding_size == 6 and ours.encode([]).shape == (0, 6)
    for size in (None, 3, 8, 100):
        assert_agree(ours, theirs, truncate_dim=size)
    assert_agree(ours, theirs, normalize_embeddings=True)

    dense = tmp_path / "saved/2_Dense"
    write_json(dense / "config.json", {"activation_function": "torch.nn.Mish"})
    with pytest.raises(NotImplementedError, match=r"activation_function is torch\.nn\.Mish"):
        load_encoder(tmp_path / "saved").encode("cat")
    write_json(dense / "config.json", {"bias": False})
    with pytest.raises(NotImplementedError, match=r"holds linear\.bias"):
        load_encoder(tmp_path / "saved").encode("cat")


@pytest.mark.parametrize(
    "settings",
    [
        {"max_seq_length": 9, "do_lower_case": True},
        {"max_seq_length": 9, "tokenizer_args": {"truncation_side": "left"}},
        {"max_seq_length": 64},
    ],
)
def test_a_folder_of_the_old_format(package, tmp_path, settings):
    saved(tmp_path, "mpnet")
    write_word_pieces(tmp_path, do_lower_case=False)
    listed = [("Transformer", ""), ("Pooling", "1_Pooling"), ("Normalize", "2_Normalize")]
    modules = [
        {"name": kind, "path": path, "type": f"sentence_transformers.models.{kind}"}
        for kind, path in listed
    ]
    flags = {f"pooling_mode_{mode}": True for mode in ("mean_tokens", "cls_token", "max_tokens")}
    write_json(tmp_path / "modules.json", modules)
    write_json(tmp_path / "1_Pooling/config.json", flags | {"word_embedding_dimension": 16})
    write_json(tmp_path / "sentence_bert_config.json", settings)
    assert_agree(load_encoder(tmp_path), package.SentenceTransformer(str(tmp_path), device="cpu"))


@pytest.mark.parametrize("name", ["bert", "qwen3"])
def test_a_plain_checkpoint(package, tmp_path, name):
    head = transformers.AutoModelForCausalLM if name == "qwen3" else transformers.AutoModel
    tiny(name, head=head).save_pretrained(tmp_path)
    settings = {"padding_side": "left"} if name == "qwen3" else {}
    write_word_pieces(tmp_path, model_max_length=20, **settings)
    assert_agree(load_encoder(tmp_path), package.SentenceTransformer(str(tmp_path), device="cpu"))
    write_word_pieces(tmp_path, chat_template="{{ messages }}")
    with pytest.raises(NotImplementedError, match=r"chat model .* load it with a pooling"):
        load_encoder(tmp_path).encode("cat")
    assert load_encoder(tmp_path, pooling="lasttoken").encode("cat").shape == (16,)


def many(count):
    return [f"{'the cat ' * (i % 5)}sat {'on mat ' * (i % 3)}" for i in range(count)]


def test_no_bit_depends_on_how_texts_are_batched(model):
    texts = many(1500)
    expected = np.tile([model.encode(text) for text in texts[:15]], (100, 1))
    for given, threads in ((texts, 1), (iter(texts), 2), (np.array(texts), 0), (texts[:700], 2)):
        found = model.encode(given, threads=threads)
        assert len(found) in (700, 1500) and np.array_equal(found, expected[: len(found)])
    with ThreadPoolExecutor(4) as pool:
        assert np.array_equal(list(pool.map(model.encode, texts[:60])), expected[:60])


def test_a_worker_process_is_handed_the_model(model):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        found = pool.apply_async(model.encode, [AWKWARD]).get(60)
    assert np.array_equal(found, model.encode(AWKWARD))


def test_memory_does_not_grow_with_the_texts(model):
    model.encode("cat")
    tracemalloc.start()
    try:
        model.encode(("the cat sat " * 5000 + str(i) for i in range(400)), threads=2)
        assert tracemalloc.get_traced_memory()[1] < 4e6  # The texts have 24e6.
    finally:
        tracemalloc.stop()


def test_progress_is_shown_only_at_a_terminal(model, monkeypatch, capsys):
    monkeypatch.setattr(_jobs, "_PROGRESS_SECONDS", 0)
    model.encode(many(1500), threads=1)
    assert capsys.readouterr() == ("", "")
    screen, terminal = pty.openpty()
    with open(screen, "rb", 0) as shown, open(terminal, "w") as stream:
        monkeypatch.setattr(sys, "stderr", stream)
        model.encode(many(1500), threads=1)
        monkeypatch.undo()
        assert b" texts of 1,500, 0:0" in shown.read(1000)


def test_an_interrupted_job_leaves_no_thread(model):
    def interrupted():
        yield from many(3000)
        raise KeyboardInterrupt

    before = set(threading.enumerate())
    with pytest.raises(KeyboardInterrupt):
        model.encode(interrupted(), threads=2)
    for thread in set(threading.enumerate()) - before:
        thread.join(10)
        assert not thread.is_alive()
    assert model.encode("cat").shape == (16,)


def test_ragged_lists_of_ids_are_a_batch(tmp_path):
    saved(tmp_path)
    model = load_encoder(tmp_path, pooling="mean")
    ids, types = [[3, 4, 5], [], np.array([6, 7])], [[0, 0, 1], [], [1, 1]]
    padded = [[3, 4, 5], [0, 0, 0], [6, 7, 0]], [[1, 1, 1], [0, 0, 0], [1, 1, 0]]
    assert np.array_equal(model(ids), model(*padded))
    assert np.array_equal(model.encode(ids), model.embed(*padded))
    expected = model.embed(*padded, [[0, 0, 1], [0, 0, 0], [1, 1, 0]])
    assert np.array_equal(model.embed(ids, [[1, 1, 1], [], [1, 1]], types), expected)
    with pytest.raises(ArgumentError, match="rows of token_type_ids must be as long"):
        model.embed(ids, token_type_ids=types[::-1])
    with pytest.raises(ArgumentError, match="input_ids must be integers"):
        model.embed([[3, 4], [5.5]])
    with pytest.raises(ArgumentError, match="pass texts to encode"):
        model.embed(["a cat", "sat"])


@pytest.mark.parametrize(
    ("texts", "options", "message"),
    [
        (["cat", None], {}, r"texts\[1\] must be a string, got NoneType"),
        (iter(["cat", float("nan")]), {}, r"texts\[1\] must be a string, got float"),
        ([b"cat"], {}, "got bytes; decode it first"),
        ([("cat", "sat")], {}, r"texts\[0\] must be a string, got tuple"),
        (["cat \ud83d"], {}, "character 4 is a lone surrogate"),
        ({"text": "cat"}, {}, "texts must be a list of strings, got dict"),
        (np.array("cat"), {}, "texts must be a list of strings, got ndarray"),
        (7, {}, "texts must be a list of strings, got int"),
        ("cat", {"prompt_name": "q"}, r"one of \['document', 'query'\], got 'q'"),
        ("cat", {"prompt": 3}, "prompt must be a string"),
        ("cat", {"truncate_dim": 0}, "truncate_dim must be an integer, at least 1"),
        ("cat", {"threads": -1}, "threads must be an integer, at least 0"),
    ],
)
def test_bad_input_is_named(model, texts, options, message):
    with pytest.raises(ArgumentError, match=message):
        model.encode(texts, **options)


def test_a_classifier_is_no_embedder(tmp_path):
    saved(tmp_path, head=transformers.AutoModelForSequenceClassification)
    write_word_pieces(tmp_path)
    with pytest.raises(ArgumentError, match="load it as a classifier, or with a pooling"):
        load_encoder(tmp_path).encode("cat")
