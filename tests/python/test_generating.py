"""generate() and the caches of converted models against stock's, on tiny random models."""

import contextlib
import copy
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import cache as remembered
from unittest import mock

import pytest
import safetensors.torch
import torch
import transformers
from support import assert_close, stack_calls
from tiny_families import GENERATORS, LEFT, RIGHT, inputs_for, tiny
from transformers import DynamicCache, GenerationMixin, StaticCache

import seqfuse.torch as sf
from seqfuse import _native
from seqfuse.torch.convert.hugging_face import _scores
from seqfuse.torch.dispatch._stack import Stack

FULL = torch.ones_like(LEFT)
PROMPT = torch.tensor([[3, 4, 5] * 3])
WINDOWS = {
    "mistral": {"sliding_window": 4},
    "gemma3_text": {"sliding_window": 4},
    "phi3": {"sliding_window": 5},
    "qwen3": {"sliding_window": 4, "use_sliding_window": True, "max_window_layers": 1},
}


def new_pair(name, implementation="sdpa", **settings):
    stock = tiny(name, implementation, GENERATORS[name], **settings)
    return sf.freeze(copy.deepcopy(stock)), stock


@remembered
def pair(name, implementation="sdpa"):
    """Ours and stock, for tests that leave them as they are."""
    return new_pair(name, implementation, **WINDOWS.get(name, {}))


def contents(value):
    if isinstance(value, transformers.EncoderDecoderCache):
        return contents([value.self_attention_cache, value.cross_attention_cache])
    if isinstance(value, transformers.Cache):
        return [(torch.tensor(int(x.get_seq_length())), x.keys, x.values) for x in value.layers]
    if isinstance(value, dict):
        return {name: contents(item) for name, item in value.items()}
    return [contents(item) for item in value] if isinstance(value, list | tuple) else value


def generated(model, mask=None, tokens=6, **settings):
    """All that it returns, and the next number that PyTorch would draw."""
    inputs = {"input_ids": PROMPT} if mask is None else inputs_for(model, mask)
    inputs.pop("decoder_input_ids", None)
    asked = {"return_dict_in_generate": True, "output_scores": True, "max_new_tokens": tokens}
    torch.manual_seed(0)
    # Whisper's own generate() needs a real checkpoint's settings.
    with mock.patch.object(
        transformers.WhisperForConditionalGeneration, "generate", GenerationMixin.generate
    ):
        result = model.generate(**inputs | asked | settings)
    return type(result), result, torch.rand(1)


def assert_generates_alike(models, *arguments, **settings):
    """Returns the stacks that ran."""
    with stack_calls() as stacks:
        kind, *actual = generated(models[0], *arguments, **settings)
    expected_kind, *expected = generated(models[1], *arguments, **settings)
    assert kind is expected_kind
    assert_close(contents(actual), contents(expected))
    return stacks


def to_logits(stacks):
    return [stack for stack in stacks if stack.blocks[-1].operator.name == "linear"]


@contextlib.contextmanager
def copies_in():
    """The steps that had to copy earlier tokens into a new cache."""
    made, known, run = [], [], Stack.run

    def recording(self, tensors, cache):
        if cache is not None and not any(cache is one for one in known):
            known.append(cache)
            made.extend(cache.lengths[:1] if cache.lengths[0] else [])
        return run(self, tensors, cache)

    with mock.patch.object(Stack, "run", recording):
        yield made


@pytest.mark.parametrize("name", GENERATORS)
@pytest.mark.parametrize(
    "settings",
    [{}, {"num_beams": 3}, {"cache_implementation": "static"}],
    ids=["greedy", "beams", "static"],
)
def test_each_step_is_one_stack_to_the_logits(name, settings):
    for mask in (LEFT, FULL):
        with copies_in() as copies:
            stacks = assert_generates_alike(pair(name), mask, min_new_tokens=6, **settings)
        assert len(to_logits(stacks)) == 6 and not copies


@pytest.mark.parametrize("precision", [None, "bfloat16", "int8"])
@pytest.mark.parametrize("name", ["llama", "mistral"])
def test_left_padding_changes_no_bit(name, precision):
    window = {"sliding_window": 70} if name == "mistral" else {}
    sizes = {"hidden_size": 64, "max_position_embeddings": 512}
    model = sf.freeze(tiny(name, "sdpa", GENERATORS[name], **sizes, **window), precision=precision)
    ids, pads = torch.randint(3, 30, (3, 300)), [0, 7, 261]
    mask = torch.arange(300) >= torch.tensor(pads)[:, None]
    asked = {"max_new_tokens": 4, "min_new_tokens": 4}
    asked |= {"return_dict_in_generate": True, "output_logits": True}
    together = torch.stack(model.generate(ids, attention_mask=mask.long(), **asked).logits, 1)
    for text, pad, logits in zip(ids, pads, together, strict=True):
        assert torch.equal(torch.cat(model.generate(text[None, pad:], **asked).logits), logits)


@pytest.mark.parametrize("cuts", [{}, {"top_p": 0.6}, {"top_p": 0.9, "min_p": 0.3}])
def test_cuts_after_a_top_k_see_only_its_tokens(cuts):
    widths, stock = set(), _scores.Processors._cut

    def recording(self, input_ids, scores):
        cut = stock(self, input_ids, scores)
        widths.update(cut.isfinite().sum(1).tolist())
        return cut

    with mock.patch.object(_scores.Processors, "_cut", recording):
        assert_generates_alike(pair("llama"), LEFT, do_sample=True, top_k=9, **cuts)
    assert widths and max(widths) <= 9 and (min(widths) < 9) == bool(cuts)


@pytest.mark.parametrize("name", GENERATORS)
def test_no_plan_is_made_after_the_first_steps(name):
    counts, run = [], Stack.run

    def counting(self, tensors, cache):
        y = run(self, tensors, cache)
        counts.append(_native.cached_plan_count())
        return y

    _native.clear_cache()
    with mock.patch.object(Stack, "run", counting):
        generated(pair(name)[0], LEFT, tokens=12, min_new_tokens=12)
    assert len(counts) >= 12 and len(set(counts[-11:])) == 1


@pytest.mark.parametrize("name", ["llama", "mistral", "gpt2", "bart"])
def test_eager_attention(name):
    for beams in (1, 2):
        stacks = assert_generates_alike(
            pair(name, "eager"), LEFT, min_new_tokens=6, num_beams=beams
        )
        assert len(to_logits(stacks)) >= 5  # A prompt's padding sees no key.


@pytest.mark.parametrize("name", ["qwen3", "t5"])
@pytest.mark.parametrize(
    "settings",
    [
        {"do_sample": True, "top_k": 5, "top_p": 0.9, "temperature": 0.7},
        {"do_sample": True, "num_return_sequences": 2, "output_logits": True, "min_length": 6},
        {"do_sample": True, "num_beams": 2},
        {"num_beams": 2, "cache_implementation": "static", "num_return_sequences": 2},
        {"eos_token_id": list(range(2, 30, 3)), "do_sample": True},
        {"suppress_tokens": [*range(3, 20), 99], "begin_suppress_tokens": [21, 22, 23]},
        {"repetition_penalty": 2.0, "no_repeat_ngram_size": 2, "output_logits": True},
        {"max_time": 100.0, "return_dict_in_generate": False, "output_scores": False},
        {"output_hidden_states": True},
        {"tokens": 1},
        {"tokens": 70, "min_new_tokens": 70},
    ],
    ids=lambda settings: " ".join(settings),
)
def test_settings(name, settings):
    assert_generates_alike(pair(name), LEFT, **settings)


@pytest.mark.parametrize("name", ["llama", "mistral", "qwen3", "t5"])
@pytest.mark.parametrize("drafts", ["prompt_lookup_num_tokens", "assistant_model"])
def test_drafted_tokens_are_cropped_in_place(name, drafts):
    results, is_lookup = [], drafts != "assistant_model"
    with copies_in() as copies:
        for model, assistant in zip(
            pair(name), pair("t5" if name == "t5" else "qwen2"), strict=True
        ):
            results.append(
                generated(model, tokens=12, **{drafts: 3 if is_lookup else assistant})[1]
            )
            assert not (is_lookup and copies)
    assert_close(*map(contents, results))


@pytest.mark.parametrize(
    "scaling",
    [
        {"rope_type": "linear", "factor": 2.0},
        {"rope_type": "dynamic", "factor": 2.0},
        {"rope_type": "yarn", "factor": 2.0},
        {"rope_type": "llama3", "factor": 2.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
        {"rope_type": "longrope", "factor": 2.0, "short_factor": [1] * 3, "long_factor": [3] * 3},
    ],
    ids=lambda scaling: scaling["rope_type"],
)
def test_rotary_scalings(scaling):
    if scaling["rope_type"] not in ("linear", "dynamic"):
        scaling = scaling | {"original_max_position_embeddings": 11}
    longest = 11 if scaling["rope_type"] == "dynamic" else 22
    models = new_pair("llama", rope_parameters=scaling, max_position_embeddings=longest)
    for mask in (LEFT, FULL):
        stacks = assert_generates_alike(models, mask, min_new_tokens=6)
        assert len(to_logits(stacks[-6:])) == 6


def test_a_streamer_gets_each_token():
    puts = []
    for model in pair("llama"):
        streamer = mock.Mock(["put", "end"])
        generated(model, LEFT, streamer=streamer)
        puts.append([call.args for call in streamer.mock_calls])
    assert len(puts[0]) > 3
    assert_close(*puts)


@pytest.mark.parametrize("beams", [1, 2])
@pytest.mark.parametrize("change", ["hook", "weight"])
def test_a_logits_processor_may_change_the_model(change, beams):
    results = []
    for model in new_pair("llama"):

        def processor(ids, scores, model=model):
            mlp = model.model.layers[1].mlp
            if ids.shape[1] == 11 and change == "hook":
                mlp.register_forward_hook(lambda _, __, y: -y)
            elif ids.shape[1] == 11:
                mlp.up_proj.weight.data = -mlp.up_proj.weight.data
            return scores

        settings = {"logits_processor": [processor], "min_new_tokens": 6, "num_beams": beams}
        results.append(contents(generated(model, **settings)[1]))
    assert_close(*results)


@pytest.mark.parametrize(
    "path", ["", "model", "lm_head", "model.norm", "model.rotary_emb", "model.embed_tokens"]
)
def test_hooks_see_every_step(path):
    models, seen = new_pair("llama"), []
    for model in models:
        model.get_submodule(path).register_forward_hook(lambda *_, m=model: seen.append(m))
    assert_generates_alike(models, min_new_tokens=6)
    assert seen == [models[0]] * 6 + [models[1]] * 6


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (transformers.LlamaForCausalLM, "forward"),
        (transformers.LlamaModel, "forward"),
        (transformers.LlamaForCausalLM, "prepare_inputs_for_generation"),
        (transformers.models.llama.modeling_llama, "create_causal_mask"),
        (transformers.MinNewTokensLengthLogitsProcessor, "__call__"),
        (transformers.EosTokenCriteria, "__call__"),
    ],
)
def test_patches_see_every_step(owner, name):
    ours, original = pair("llama")[0], getattr(owner, name)
    with mock.patch.object(owner, name, autospec=True, side_effect=original) as patch:
        generated(ours, min_new_tokens=6)
    assert patch.call_count == 6


def test_positions_past_the_table_fail_as_in_stock():
    for model in new_pair("gpt2", n_positions=11):
        generated(model, tokens=3, min_new_tokens=3)
        with pytest.raises(IndexError):
            generated(model, tokens=4, min_new_tokens=4)


@pytest.mark.parametrize("name", ["llama", "mistral", "qwen3"])
@pytest.mark.parametrize("kind", ["dynamic", "without a config", "static"])
@torch.no_grad()
def test_a_prefix_can_be_reused(name, kind):
    results = []
    for model in pair(name):
        config = {} if kind == "without a config" else {"config": model.config}
        prefix = StaticCache(model.config, 20) if kind == "static" else DynamicCache(**config)
        logits = [model(PROMPT[:, part], cache=prefix).logits for part in (slice(5), slice(5, 7))]
        with ThreadPoolExecutor(2) as threads:
            copies = list(threads.map(copy.deepcopy, [prefix] * 2))
        used = [*copies, pickle.loads(pickle.dumps(prefix)), prefix]
        results.append(contents([logits, [generated(model, cache=c)[1] for c in used]]))
    assert_close(*results)


@pytest.mark.parametrize("name", ["llama", "t5"])
def test_a_cache_can_be_saved_with_safetensors(name):
    loaded = []
    for model in pair(name):
        layers = enumerate(generated(model, RIGHT, num_beams=2)[1].cache)
        tensors = {f"{i}.{j}": t for i, x in layers for j, t in enumerate(x) if t is not None}
        loaded.append(safetensors.torch.load(safetensors.torch.save(tensors)))
    assert_close(*(dict(sorted(tensors.items())) for tensors in loaded))


EDITS = {
    "crop": lambda cache: cache.crop(-2),
    "reorder": lambda cache: cache.reorder_cache(torch.tensor([2, 0, 0])),
    "reorder one layer": lambda cache: (
        getattr(cache, "self_attention_cache", cache)
        .layers[1]
        .reorder_cache(torch.tensor([2, 0, 0]))
    ),
    "select": lambda cache: cache.batch_select_indices(torch.tensor([1, 1, 0])),
    "reset": lambda cache: cache.reset(),
}


@pytest.mark.parametrize("name", ["llama", "bart"])
@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("is_read", [False, True])
@torch.no_grad()
def test_a_loop_of_ones_own_may_edit_the_cache(name, edit, is_read):
    results = []
    for model in pair(name):
        inputs, cache = {"input_ids": inputs_for(model, FULL)["input_ids"]}, DynamicCache()
        if name == "bart":
            inputs = {"encoder_outputs": model.get_encoder()(**inputs)}
            inputs["decoder_input_ids"] = torch.arange(3, 15).view(3, 4)
            cache = transformers.EncoderDecoderCache(cache, DynamicCache())
        with copies_in() as copies:
            found = [model(**inputs, cache=cache).logits for _ in range(2)]
            assert not copies
        EDITS[edit](cache)
        found.append(contents(cache) if is_read else None)
        found += [model(**inputs, cache=cache).logits for _ in range(2)]
        results.append([found, contents(cache)])
    assert_close(*results)


@torch.no_grad()
def test_a_static_caches_tensors_stay_its_own():
    results = []
    for model in pair("llama"):
        model(PROMPT, cache=(cache := StaticCache(model.config, 20)))
        keys = cache.layers[0].keys
        model(PROMPT, cache=cache)
        keys[:, :, 0] = 0
        results.append([keys.clone(), model(PROMPT[:, :1], cache=cache).logits])
        with pytest.raises(IndexError):
            model(PROMPT, cache=cache)
    assert_close(*results)


def test_a_cache_and_its_model_go_with_their_last_references():
    model = new_pair("llama")[0]
    gc.collect()
    gc.disable()
    try:
        cache = model.generate(PROMPT, max_new_tokens=2, return_dict_in_generate=True).cache
        references = [weakref.ref(cache.layers[0]), weakref.ref(model), weakref.ref(model.model)]
        del cache, model
        assert not any(reference() for reference in references)
    finally:
        gc.enable()


@pytest.mark.parametrize("count", [50, 4096, 5003])
def test_the_best_tokens_are_those_of_a_log_softmax(count):
    logits = torch.randn(3, count, generator=torch.Generator().manual_seed(0))
    logits[1, -1], logits[2, 10:20] = 9, torch.arange(10) + 5
    forbidden = [19, 12, *logits[0].topk(8).indices.tolist()]
    scores, tokens = torch.empty(3, 6), torch.empty(3, 6, dtype=torch.int64)
    assert _native.best_tokens(logits, [*forbidden, -1, count], scores, tokens, 2)
    expected = logits.log_softmax(1).index_fill(1, torch.tensor(forbidden), -torch.inf).topk(6)
    assert_close([scores, tokens], list(expected))
    assert not _native.best_tokens(logits, list(range(5, count)), scores, tokens, 2)
    logits[1, 3] = torch.nan
    assert not _native.best_tokens(logits, [], scores, tokens, 2)


@pytest.mark.parametrize("name", ["t5", "whisper", "qwen3", "gpt2"])
@pytest.mark.parametrize(
    "settings",
    [
        {"length_penalty": 0.0},
        {"early_stopping": True, "num_return_sequences": 2, "min_new_tokens": 2},
        {"early_stopping": True, "repetition_penalty": 1.5, "forced_eos_token_id": 2},
        {"early_stopping": "never", "suppress_tokens": [4, 5]},
        {"early_stopping": True, "cache_implementation": "static"},
    ],
    ids=" ".join,
)
def test_a_beam_search_for_its_sequences_alone(name, settings):
    asked = {"return_dict_in_generate": False, "output_scores": False, "num_beams": 2}
    batches = []
    with stack_calls(lambda _, x: batches.append(len(x))), copies_in() as copies:
        for ends in (slice(2, 30, 4), slice(3, 30, 7), slice(5, 30, 3), slice(2, 3)):
            tokens = {"eos_token_id": list(range(30)[ends]), "tokens": 10}
            assert_generates_alike(pair(name), LEFT, **asked | settings | tokens)
    assert not copies
    if "num_return_sequences" in settings and name != "whisper":  # Whose sources all end alike.
        assert {2, 4} & set(batches)  # Some sources were done before the others.


@pytest.mark.parametrize("precision", [None, "int8"])
@torch.no_grad()
def test_a_token_has_the_same_bits_in_a_prompt_alone_and_in_a_batch(precision):
    stock = tiny("llama", head=GENERATORS["llama"], hidden_size=64, head_dim=16)
    model, ids = (
        sf.freeze(copy.deepcopy(stock), precision=precision),
        inputs_for(stock)["input_ids"],
    )
    whole, cache = model(ids, cache=DynamicCache()), DynamicCache()
    alone = torch.cat([model(token, cache=cache).logits for token in ids[1:2].split(1, 1)], 1)
    assert torch.equal(alone, whole.logits[1:2])
    actual, expected = (one.layers[0].keys for one in (whole.cache, stock(ids).cache))
    assert actual.dtype == expected.dtype and torch.equal(actual[1:2], cache.layers[0].keys)
    assert torch.cosine_similarity(actual.flatten(), expected.flatten(), 0) > 0.999
    assert torch.equal(actual, actual.half().float()) == (precision == "int8")


@pytest.mark.parametrize("name", WINDOWS)
@pytest.mark.parametrize("settings", [{"num_beams": 2}, {"cache_implementation": "static"}, None])
def test_a_cache_that_has_slid_far(name, settings):
    results = []
    for model in pair(name):
        given = settings or {"cache": DynamicCache()}  # Which keeps every token.
        results.append(generated(model, tokens=150, min_new_tokens=150, **given)[1])
    assert_close(*map(contents, results))


@pytest.mark.parametrize("settings", [{"top_k": 0}, {"top_k": 4, "top_p": 0.9}, {"min_p": 0.2}])
def test_sampling_for_its_sequences_alone_draws_as_stock_does(settings):
    asked = {"return_dict_in_generate": False, "output_scores": False, "do_sample": True}
    assert _scores._draws_alike()
    with mock.patch.object(_scores, "_draw", wraps=_scores._draw) as draw:
        assert_generates_alike(pair("llama"), LEFT, 20, min_new_tokens=20, **asked | settings)
    assert draw.call_count == 20


@pytest.mark.parametrize("is_hooked", [False, True])
def test_whisper_encodes_once_to_detect_a_language_and_to_transcribe(is_hooked):
    results = []
    for model in new_pair("whisper"):
        languages = {"lang_to_id": {"<|en|>": 5, "<|de|>": 6}, "is_multilingual": True}
        tokens = {"task_to_id": {"transcribe": 7}, "no_timestamps_token_id": 29}
        vars(model.generation_config).update(languages | tokens, _from_model_config=False)
        if is_hooked:
            model.model.encoder.conv1.register_forward_hook(lambda *_: None)
        with mock.patch.object(torch.nn.functional, "conv1d", wraps=torch.conv1d) as convolve:
            features = inputs_for(model)["input_features"]
            results.append((model.generate(features, max_new_tokens=4), convolve.call_count))
    assert torch.equal(results[0][0], results[1][0])
    assert [calls for _, calls in results] == [4 if is_hooked else 2, 4]


@torch.no_grad()
def test_a_compiled_model_goes_on_with_a_borrowed_cache():
    results = []
    for model in new_pair("llama", num_hidden_layers=1):
        cache = model(PROMPT).cache
        logits = torch.compile(model, backend="eager")(PROMPT[:, :2], cache=cache).logits
        results.append([logits, model(PROMPT[:, :1], cache=cache).logits, contents(cache)])
    assert_close(*results)
