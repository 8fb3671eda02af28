"""load_generator on ids, beside transformers' generate()."""

import json
import pickle
import shutil
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import transformers
from repository import EXAMPLES
from tiny_decoders import PROMPTS, WORDS, saved_decoder, stock_tokens

from seqfuse import ArgumentError, load_generator

ORIGINAL = {"original_max_position_embeddings": 16}
SCALINGS = {
    "linear": {"factor": 4.0},
    "dynamic": {"factor": 4.0},
    "yarn": {"factor": 4.0} | ORIGINAL,
    "llama3": {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0} | ORIGINAL,
    "longrope": {"short_factor": [1.0, 1.2, 1.4, 1.6], "long_factor": [2.0, 3.0, 5.0, 8.0]}
    | {"factor": 4.0}
    | ORIGINAL,
}
VARIANTS = {
    **{family: (family, {}) for family in ("llama", "qwen2", "qwen3", "gpt2")},
    "tied": ("llama", {"tie_word_embeddings": True}),
    "mistral": ("mistral", {"sliding_window": 5}),
    "gemma3": ("gemma3_text", {"sliding_window": 5, "sliding_window_pattern": 2}),
    "phi3": ("phi3", {"partial_rotary_factor": 0.5, "sliding_window": 9}),
    "phi3 that reads a long sample again": (
        "phi3",
        {"rope_parameters": {"rope_type": "longrope"} | SCALINGS["longrope"]} | ORIGINAL,
    ),
    **{
        kind: ("llama", {"rope_parameters": {"rope_type": kind, "rope_theta": 100.0} | fields})
        for kind, fields in SCALINGS.items()
    },
}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    return folder, saved_decoder(folder)


@pytest.fixture(scope="module")
def model(llama):
    return load_generator(llama[0])


@pytest.fixture
def with_defaults(llama, tmp_path):
    def make(**defaults):
        shutil.copytree(llama[0], tmp_path, dirs_exist_ok=True)
        (tmp_path / "generation_config.json").write_text(json.dumps(defaults))
        return tmp_path

    return make


@pytest.mark.parametrize("variant", VARIANTS)
def test_greedy_tokens_are_those_of_transformers(variant, tmp_path):
    family, settings = VARIANTS[variant]
    stock = saved_decoder(tmp_path, family, **settings)
    expected = [stock_tokens(stock, prompt, max_new_tokens=16) for prompt in PROMPTS]
    model = load_generator(tmp_path)
    assert model.generate(PROMPTS, max_new_tokens=16) == expected
    # Each is the start of the next, and the last is past the length at which longrope changes.
    assert [model.generate(prompt, max_new_tokens=16) for prompt in PROMPTS] == expected


@pytest.mark.parametrize("precision", [None, "bfloat16", "int8"])
def test_a_conversation_past_a_window_is_as_if_read_afresh(precision, tmp_path):
    saved_decoder(tmp_path, "mistral", sliding_window=5, max_position_embeddings=2000)
    model = load_generator(tmp_path, precision)
    text = np.random.default_rng(0).integers(WORDS, size=1600).tolist()
    for length in (600, 1600, 1590, 300):
        options = {"max_new_tokens": 40, "temperature": 0.3, "seed": length}
        plain = model.generate(text[:length], **options, draft=False, reuse_prefix=False, threads=1)
        assert model.generate(text[:length], **options) == plain


def test_samples_come_as_often_as_transformers_filters_say(llama, model):
    options = {"temperature": 2.5, "top_k": 12, "top_p": 0.85, "min_p": 0.15}
    prompt, draws = PROMPTS[1], 4000
    scores = llama[1].generate(
        torch.tensor([prompt]),
        **options,
        repetition_penalty=1.4,
        do_sample=True,
        max_new_tokens=1,
        output_scores=True,
        return_dict_in_generate=True,
    )
    expected = scores.scores[0][0].softmax(-1).numpy() * draws
    tokens = model.generate(
        [prompt] * draws, **options, repetition_penalty=1.4, max_new_tokens=1, seed=range(draws)
    )
    counts = np.bincount(np.ravel(tokens), minlength=WORDS)
    assert 3 < np.count_nonzero(expected) < 12
    assert np.all(np.abs(counts - expected) <= 4 * np.sqrt(expected))


def test_a_seed_decides_the_tokens_and_none_is_a_new_one(model):
    options = {"max_new_tokens": 20, "temperature": 2}
    alone = [model.generate(prompt, **options, seed=2**64 - 1) for prompt in PROMPTS]
    assert model.generate(PROMPTS, **options, seed=2**64 - 1) == alone
    assert model.generate(PROMPTS[0], **options, seed=1) != alone[0]
    first, second = model.generate([PROMPTS[0]] * 2, **options)
    assert first != second


def test_the_folders_defaults_hold_until_the_caller_overrides_them(llama, model, with_defaults):
    prompt = PROMPTS[1]
    greedy = model.generate(prompt, max_new_tokens=20)
    for defaults in (
        {"repetition_penalty": 1.8, "max_new_tokens": 20},
        {"max_length": 15, "temperature": 3.0, "num_beams": 1, "suppress_tokens": []},
        {"eos_token_id": [greedy[9], greedy[5]], "max_new_tokens": 20},
    ):
        folder = with_defaults(**defaults)
        config = transformers.GenerationConfig.from_pretrained(folder)
        expected = stock_tokens(llama[1], prompt, generation_config=config)
        assert load_generator(folder).generate(prompt) == expected != greedy
        overrides = {"repetition_penalty": 1, "end_tokens": [], "max_new_tokens": 20}
        assert load_generator(folder).generate(prompt, **overrides) == greedy

    sampling = load_generator(with_defaults(do_sample=True, temperature=9, top_p=0.9, min_p=0.1))
    options = {"max_new_tokens": 20, "seed": 3}
    expected = model.generate(prompt, temperature=9, top_k=50, top_p=0.9, min_p=0.1, **options)
    assert sampling.generate(prompt, **options) == expected != greedy
    assert sampling.generate(prompt, temperature=0, **options) == greedy
    assert model.generate(prompt, top_p=0.99, **options) != greedy


@pytest.mark.parametrize(
    "default", [{"num_beams": 4}, {"no_repeat_ngram_size": 3}, {"bad_words_ids": [[3]]}]
)
def test_a_default_that_we_lack_is_refused(default, model, with_defaults):
    folder = with_defaults(**default, eos_token_id=7, repetition_penalty=2)
    with pytest.raises(NotImplementedError, match=f"{next(iter(default))}.*generation_defaults"):
        load_generator(folder)
    plain = load_generator(folder, generation_defaults=False)
    assert plain.generate(PROMPTS) == model.generate(PROMPTS, end_tokens=[7])


def test_prompts_may_be_any_sequences(model):
    expected = model.generate([3, 4, 5], max_new_tokens=4)
    assert len(expected) == 4 and all(type(token) is int for token in expected)
    for prompt in ((3, 4, 5), range(3, 6), np.arange(3, 6, dtype=np.uint8), torch.arange(3, 6)):
        assert model.generate(prompt, max_new_tokens=np.int64(4)) == expected
        assert model.generate(iter([prompt, prompt]), max_new_tokens=4) == [expected] * 2
        assert list(model.stream(prompt, max_new_tokens=4)) == expected
    assert model.generate(np.array([[3, 4, 5]]), max_new_tokens=4) == [expected]
    assert model.generate([3], max_new_tokens=0) == model.generate([]) == []


def test_the_context_ends_a_sample_and_refuses_a_prompt(model):
    assert model.max_tokens == 64
    assert [len(new) for new in model.generate([[1] * 63, [1]], max_new_tokens=99)] == [1, 63]
    with pytest.raises(IndexError, match=r"sample 1: a prompt has 64 tokens.*context of 64"):
        model.generate([[1], [1] * 64])


@pytest.mark.parametrize(
    ("prompt", "options", "error", "message"),
    [
        ([[1], []], {}, ArgumentError, "at least one token"),
        ([WORDS], {}, IndexError, f"from 0 to {WORDS - 1}, got {WORDS}"),
        ([-1], {}, IndexError, "got -1"),
        ([1.0], {}, ArgumentError, "must be integers"),
        ([1, [2]], {}, ArgumentError, "flat list"),
        ([[[1]]], {}, ArgumentError, "flat list"),
        (None, {}, ArgumentError, "got None"),
        (b"text", {}, ArgumentError, "decode it first"),
        ("text", {}, ArgumentError, "no tokenizer.json"),
        ([{"role": "user"}], {}, ArgumentError, r"chat\(\)"),
        ([1], {"temperature": -1}, ArgumentError, "temperature must"),
        ([1], {"temperature": float("nan")}, ArgumentError, "temperature must"),
        ([1], {"temperature": "hot"}, ArgumentError, "temperature must"),
        ([1], {"top_p": 1.5}, ArgumentError, "top_p must"),
        ([1], {"top_k": 0.5}, ArgumentError, "top_k must"),
        ([1], {"repetition_penalty": 0}, ArgumentError, "repetition_penalty must"),
        ([1], {"max_new_tokens": -1}, ArgumentError, "max_new_tokens must"),
        ([1], {"seed": -1}, ArgumentError, "seed must"),
        ([1], {"seed": [1, 2]}, ArgumentError, "list of 1"),
        ([1], {"end_tokens": [WORDS]}, IndexError, "end_tokens must"),
        ([1], {"stop": "."}, ArgumentError, "end_tokens"),
        ([1], {"do_sample": True}, TypeError, "no option do_sample.*temperature"),
    ],
)
def test_bad_input_is_named(model, prompt, options, error, message):
    with pytest.raises(error, match=message):
        model.generate(prompt, **options)


def test_bad_folders_are_named(with_defaults, tmp_path):
    with pytest.raises(ArgumentError, match=r"generation_config\.json: top_p must be from 0 to 1"):
        load_generator(with_defaults(top_p=2))
    with pytest.raises(IndexError, match="max_length is 3; give max_new_tokens"):
        load_generator(with_defaults(max_length=3)).generate([1, 2, 3])
    sizes = {"hidden_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1, "vocab_size": 9}
    transformers.BertModel(transformers.BertConfig(**sizes)).save_pretrained(tmp_path / "bert")
    with pytest.raises(ArgumentError, match="load_encoder"):
        load_generator(tmp_path / "bert")


def test_it_pickles_and_serves_threads(llama):
    model = load_generator(llama[0], "bfloat16")
    expected = model.generate(PROMPTS * 8)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(pickle.loads(pickle.dumps(model)).generate, PROMPTS * 8)) == expected


def test_ctrl_c_ends_a_call_and_the_next_one_is_right(model):
    expected = model.generate(PROMPTS[0])
    before = signal.signal(signal.SIGPROF, signal.default_int_handler)
    start = time.process_time()
    signal.setitimer(signal.ITIMER_PROF, 0.4)  # By CPU time, so a busy machine does not matter.
    try:
        with pytest.raises(KeyboardInterrupt):
            model.generate([[1]] * 20_000, temperature=1, seed=0, threads=1)
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, before)
    assert time.process_time() - start < 1.2
    assert model.generate(PROMPTS[0]) == expected


def test_the_c_example(llama, model):
    printed = subprocess.check_output([EXAMPLES / "generate_ids", llama[0], "3", "4"], text=True)
    assert list(map(int, printed.split())) == model.generate([3, 4], max_new_tokens=20)
